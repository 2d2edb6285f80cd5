//! What a file holds and what it will cost, for the window to show before it is sent.

use perch_media::Block;
use serde::Serialize;

use super::FileReading;
use super::document::{chosen, pictures};
use crate::{AttachedFile, Failure, FileFormat, ModelSettings, Pool, Result, Ticket};

/// Beyond this much text, tokens are estimated at the rate so far.
const COUNTED_BYTES: usize = 1 << 20;
/// For the tags around a file, and for a page's number.
const FILE_TOKENS: usize = 24;
const PAGE_TOKENS: usize = 7;

#[derive(Debug, Clone, Default)]
pub struct FileContents {
    /// Of a document.
    pub pages: Option<usize>,
    /// Of a video.
    pub seconds: Option<f64>,
    /// Scanned pages, figures or frames.
    pub has_pictures: bool,
    pub has_sound: bool,
}

#[derive(Debug, Clone, Default, Serialize, specta::Type)]
pub struct FileCost {
    /// Sound counts once it has a transcript.
    pub tokens: usize,
    /// Each chosen page's number and tokens.
    pub pages: Vec<(usize, usize)>,
    /// Why the model cannot be shown all of it.
    pub obstacle: Option<Failure>,
}

impl Pool {
    /// Parses a document or a video's header, and so shows that it can be read.
    pub async fn examine_file(&self, file: &AttachedFile) -> Result<FileContents> {
        let ticket = Ticket::default();
        let (mut reading, mut contents) =
            (FileReading::new(self, &ticket, file), FileContents::default());
        match file.facts.format {
            FileFormat::Image => contents.has_pictures = true,
            FileFormat::Sound => contents.has_sound = true,
            FileFormat::Video => {
                let facts = reading.video_facts().await?;
                contents.seconds = facts.track.map(|track| track.seconds());
                (contents.has_pictures, contents.has_sound) =
                    (facts.track.is_some(), facts.has_sound);
            }
            _ => {
                let pages = reading.document().await?.pages;
                contents.pages = Some(pages.len());
                contents.has_pictures =
                    pages.iter().flatten().any(|own| !matches!(own, Block::Text(_)));
            }
        }
        Ok(contents)
    }

    /// It draws no picture, transcribes nothing, and unloads no model.
    pub async fn file_cost(&self, name: &str, file: &AttachedFile) -> Result<FileCost> {
        let (audience, ticket) =
            (self.audience(name, &ModelSettings::default()).await?, Ticket::default().sparing());
        let (mut reading, mut cost) = (FileReading::new(self, &ticket, file), FileCost::default());
        let mut texts = Vec::from_iter(file.options.transcript.clone());
        if file.facts.format.is_document() {
            let document = reading.document().await?;
            let pages = chosen(&document, file)?;
            cost.obstacle = audience.obstacle(&pages, file);
            for (number, blocks) in pages {
                let shown = pictures(blocks).filter(|_| !file.options.is_text_only);
                let label = if file.facts.format == FileFormat::Pdf { PAGE_TOKENS } else { 0 };
                cost.pages.push((
                    number,
                    label + shown.map(|own| audience.picture_tokens(own)).sum::<usize>(),
                ));
                texts.push(
                    blocks
                        .iter()
                        .map(|own| if let Block::Text(text) = own { text } else { "" })
                        .collect(),
                );
            }
        } else if file.facts.format == FileFormat::Video
            && !file.options.is_text_only
            && let Some(track) = reading.video_facts().await?.track
        {
            match audience.plan(track) {
                Some(plan) => cost.tokens = plan.tokens,
                None => cost.obstacle = Some(audience.cannot_see("a video's frames")),
            }
        }
        let tokenizer = self.hold_tokenizer(&ticket, &audience.model).await?;
        let prompter = tokenizer.prompter()?;
        let scratch =
            prompter.scratch_bytes(texts.iter().map(String::len).max().unwrap_or(0), usize::MAX)?;
        let count = move |_: &_| {
            let (mut bytes, mut tokens) = (0, 0);
            let count = |text: &String| {
                if bytes > COUNTED_BYTES {
                    return Ok(text.len() * tokens / bytes);
                }
                let own = prompter.vocabulary().encode(text)?.len();
                (bytes, tokens) = (bytes + text.len(), tokens + own);
                Ok(own)
            };
            texts.iter().map(count).collect::<Result<Vec<_>>>()
        };
        let counts = self
            .with_scratch(&ticket, Some(&audience.model), scratch, "Reading the text", count)
            .await??;
        cost.tokens +=
            FILE_TOKENS + counts.iter().chain(cost.pages.iter().map(|page| &page.1)).sum::<usize>();
        cost.pages.iter_mut().zip(counts).for_each(|(page, tokens)| page.1 += tokens);
        Ok(cost)
    }
}
