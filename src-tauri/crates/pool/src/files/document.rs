//! A document's chosen pages, as text and pictures.

use perch_ledger::MIB;
use perch_media::{Block, Document, Picture, PictureKind};

use super::{Audience, Expansion, FileReading};
use crate::chat::MAX_IMAGES;
use crate::{AttachedFile, Code, Failure, FileFormat, ImageFile, Part, Result};

/// Memory is set aside for this many pictures at a time, since most are far smaller than they may be.
const PICTURES_AT_ONCE: usize = 8;

/// Each with its number.
pub(super) type Pages<'a> = Vec<(usize, &'a [Block])>;

pub(super) fn chosen<'a>(document: &'a Document, file: &AttachedFile) -> Result<Pages<'a>> {
    let count = document.pages.len();
    let numbers =
        file.options.pages.as_ref().map_or(Ok((1..=count).collect()), |own| own.numbers(count))?;
    Ok(numbers.into_iter().map(|number| (number, &document.pages[number - 1][..])).collect())
}

pub(super) fn pictures<'a>(
    blocks: impl IntoIterator<Item = &'a Block>,
) -> impl Iterator<Item = &'a Picture> {
    blocks
        .into_iter()
        .filter_map(|block| if let Block::Picture(own) = block { Some(own) } else { None })
}

impl Audience {
    pub(super) fn picture_tokens(&self, picture: &Picture) -> usize {
        self.processor
            .as_ref()
            .map_or(0, |own| own.layout(picture.size, self.max_image_side).tokens())
    }

    /// Why it cannot be shown all that is on these pages.
    pub(super) fn obstacle(&self, pages: &Pages, file: &AttachedFile) -> Option<Failure> {
        let blocks = || pages.iter().flat_map(|page| page.1).filter(|_| !file.options.is_text_only);
        if self.processor.is_none() && pictures(blocks()).next().is_some() {
            let has_scans = pictures(blocks()).any(|own| own.kind == PictureKind::Scan);
            return Some(self.cannot_see(if has_scans {
                "its scanned pages"
            } else {
                "its figures"
            }));
        }
        let remedy = match file.facts.format {
            FileFormat::Pdf => "Attach that by itself",
            _ => "Save it as PDF",
        };
        blocks().find_map(|block| match block {
            Block::Unreadable(what) => Some(Code::InvalidAttachment.because(format!(
                "It holds {what}, which no model can be shown. {remedy}, or send the text alone with `text_only`."
            ))),
            _ => None,
        })
    }
}

impl FileReading<'_> {
    pub(super) async fn document(&mut self) -> Result<Document> {
        let (pool, subject, facts) = (self.pool, (self.ticket, self.file), self.file.facts);
        let heap = match facts.format {
            FileFormat::Text => 2 * MIB + 6 * facts.size,
            _ => 24 * MIB + facts.size,
        };
        self.cached("document", pool.run_reader(subject, [heap, 0], |reader| reader.document()))
            .await
    }

    async fn draw(&mut self, pictures: &[&Picture]) -> Result<Vec<ImageFile>> {
        let (pool, subject, mut files) = (self.pool, (self.ticket, self.file), Vec::new());
        // The page's pixels twice over, and a scan at 300 to an inch.
        let heap = 64 * MIB + self.file.facts.size;
        for some in pictures.chunks(PICTURES_AT_ONCE) {
            let names: Vec<_> = some.iter().map(|picture| format!("{picture:?}")).collect();
            let draw = |missing: Vec<usize>| {
                let missing: Vec<_> = missing.iter().map(|&index| some[index].clone()).collect();
                pool.run_reader(subject, [heap, 0], move |reader| reader.pictures(missing.clone()))
            };
            let most_bytes = some.iter().map(|picture| picture.file_bytes()).sum();
            for bytes in self.cached_images(&names, most_bytes, draw).await? {
                files.push(ImageFile::new(bytes)?);
            }
        }
        Ok(files)
    }

    pub(super) async fn add_document(
        &mut self,
        audience: &Audience,
        out: &mut Expansion,
    ) -> Result<()> {
        let (file, document) = (self.file, self.document().await?);
        let pages = chosen(&document, file)?;
        if let Some(obstacle) = audience.obstacle(&pages, file) {
            out.omit(audience, obstacle)?;
        }
        let mut shown: Vec<_> = pictures(pages.iter().flat_map(|page| page.1)).collect();
        shown.retain(|_| audience.processor.is_some() && !file.options.is_text_only);
        let tokens: usize = shown.iter().map(|picture| audience.picture_tokens(picture)).sum();
        if tokens > audience.most_tokens || shown.len() > MAX_IMAGES {
            return Err(Code::ContextLengthExceeded.because(format!(
                "The prompt is too long: a document's {} pictures take {tokens} tokens, and the limits are {MAX_IMAGES} pictures and {} tokens. Choose fewer `pages`.",
                shown.len(),
                audience.most_tokens
            )));
        }
        let mut drawn = self.draw(&shown).await?.into_iter();
        let is_pdf = file.facts.format == FileFormat::Pdf;
        out.open("document", file);
        if let Some(own) =
            file.options.pages.as_ref().filter(|_| pages.len() < document.pages.len())
        {
            out.write(&format!("[Only pages {own} of {} are given.]\n", document.pages.len()));
        }
        for (number, blocks) in &pages {
            if is_pdf || pages.len() < document.pages.len() {
                out.write(&format!("[Page {number}]\n"));
            }
            for block in *blocks {
                match block {
                    Block::Text(text) => out.write(text),
                    Block::Picture(_) if let Some(image) = drawn.next() => {
                        out.parts.push(Part::Image(image))
                    }
                    Block::Picture(own) if own.kind == PictureKind::Scan => {
                        out.write("[The scan of this page is left out]\n");
                    }
                    Block::Picture(_) => out.write("[A figure is left out here]\n"),
                    Block::Unreadable(what) => out.write(&format!("[Left out here: {what}]")),
                }
            }
            out.write(if is_pdf { "\n" } else { "" });
        }
        out.close("document");
        Ok(())
    }
}
