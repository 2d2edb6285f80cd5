//! Turns a conversation into one model's tokens.

mod dialect;
mod end_tokens;
mod passages;
mod reply_rules;
mod tools;

use std::ops::Range;
use std::sync::Arc;

use image::RgbImage;
use perch_checkpoint::Checkpoint;
use perch_ledger::Reservation;

pub use passages::{Passage, PassageLimit, RawInput};

use self::dialect::Dialect;
use crate::ReplyFormat;
use crate::constraint::Grammars;
use crate::escape::{Escaper, unused_guard};
use crate::{
    Conversation, Error, ImageFile, ImageProcessor, Layout, Piece, Result, Role, Size, Vocabulary,
};

const MAX_TEXT_BYTES: usize = 8 << 20;
/// Rendering and tokenizing take up to this many times the text's size in memory. The worst text
/// is one that the tokenizer splits at every byte.
const TEXT_EXPANSION: u64 = 600;
/// A rendered prompt may be this many times as long as its conversation and the template's own text.
const RENDER_GROWTH: usize = 2;
/// Room for the text that Perch adds, such as the instructions for calling tools.
const MIN_TEMPLATE_TEXT_BYTES: usize = 512;

/// Tokens do not merge across more text than this.
const MERGE_REACH_BYTES: usize = 128;

#[derive(Debug, Clone, Default)]
pub struct Prompt {
    pub tokens: Vec<u32>,
    pub images: Vec<PromptImage>,
    /// Where each message ends, as far as the tokens show.
    pub turn_ends: Vec<usize>,
    /// Where the generation prompt starts. Templates may rewrite what follows on the next turn.
    pub reply_start: usize,
    pub reply_format: ReplyFormat,
}

#[derive(Debug, Clone)]
pub struct PromptImage {
    pub file: ImageFile,
    pub layout: Layout,
    /// For each view, the positions that its features fill, and the grid that they form.
    pub slots: Vec<(Range<usize>, Size)>,
}

impl PromptImage {
    pub fn render_bytes(&self) -> u64 {
        self.file.decode_bytes() + self.layout.resize_bytes(self.file.size())
    }

    /// Decodes the file and makes the views for the tower.
    pub fn render(&self, reservation: &Reservation) -> Result<Vec<RgbImage>> {
        self.views(self.file.decode(reservation)?, reservation)
    }

    /// From the decoded file.
    pub fn views(&self, picture: RgbImage, reservation: &Reservation) -> Result<Vec<RgbImage>> {
        reservation.assert_covers(self.render_bytes());
        self.layout.views(picture)
    }
}

#[derive(Debug, Clone, Copy)]
pub struct PromptOptions {
    /// The prompt must leave room in this for one token of reply.
    pub context_window: usize,
    pub max_image_side: Option<u32>,
}

#[derive(Debug)]
pub struct Prompter {
    vocabulary: Arc<Vocabulary>,
    dialect: Option<Dialect>,
    grammars: Grammars,
    escaper: Escaper,
    processor: Option<Arc<dyn ImageProcessor>>,
    end_tokens: Vec<u32>,
}

impl Prompter {
    pub fn open(
        checkpoint: &Checkpoint,
        processor: Option<Arc<dyn ImageProcessor>>,
    ) -> perch_checkpoint::Result<Self> {
        let vocabulary = Vocabulary::open(&checkpoint.dir)?;
        let dialect = Dialect::open(checkpoint)?;
        let end_tokens = end_tokens::find(checkpoint, &vocabulary, dialect.as_ref())?;
        let placeholder = processor.as_ref().map(|processor| processor.placeholder());
        let reserved =
            vocabulary.special_ids().chain(end_tokens.iter().copied()).chain(placeholder);
        let escaper = Escaper::new(reserved.filter_map(|id| vocabulary.added_spelling(id)));
        Ok(Self {
            vocabulary: Arc::new(vocabulary),
            dialect,
            grammars: Grammars::default(),
            escaper,
            processor,
            end_tokens,
        })
    }

    pub fn vocabulary(&self) -> &Arc<Vocabulary> {
        &self.vocabulary
    }

    /// Every token that ends a reply.
    pub fn end_tokens(&self) -> &[u32] {
        &self.end_tokens
    }

    /// An upper bound on the memory that rendering and tokenizing use, for a plain text's length or
    /// [`Conversation::text_bytes`]. Refuses text that cannot fit the window.
    pub fn scratch_bytes(&self, text_bytes: usize, window: usize) -> Result<u64> {
        let most_bytes = MAX_TEXT_BYTES.min(window.saturating_mul(self.vocabulary.longest_token()));
        if text_bytes > most_bytes {
            return Err(Error::TooLong(format!(
                "The request makes a prompt of about {text_bytes} bytes, and at most {most_bytes} can fit this model's context. Shorten it."
            )));
        }
        Ok(self.with_template_text(text_bytes) as u64 * TEXT_EXPANSION)
    }

    /// A template adds text of its own, such as a default system prompt, out of its source.
    fn with_template_text(&self, text_bytes: usize) -> usize {
        let source_bytes = self.dialect.as_ref().map_or(0, |dialect| dialect.source_bytes);
        text_bytes + MIN_TEMPLATE_TEXT_BYTES.max(source_bytes / RENDER_GROWTH)
    }

    pub fn prompt(&self, conversation: &Conversation, options: PromptOptions) -> Result<Prompt> {
        let window = options.context_window;
        let text_bytes = conversation.text_bytes();
        self.scratch_bytes(text_bytes, window)?;
        let most_bytes = RENDER_GROWTH * self.with_template_text(text_bytes);
        let dialect = self.dialect.as_ref().ok_or_else(|| {
            Error::InvalidRequest("The model has no chat template. Use its instruction-tuned version, or /v1/completions.".into())
        })?;
        let guard = guard_for(conversation.messages.iter().flat_map(|message| message.texts()))?;
        let render = |open_reply| {
            let (text, calls) = dialect
                .render(conversation, open_reply, &|text| self.escaper.escape(text, guard))?;
            if text.len() > most_bytes {
                return Err(Error::InvalidRequest(format!(
                    "The model's chat template wrote {} bytes for this conversation, and the limit for one of its size is {most_bytes}.",
                    text.len()
                )));
            }
            Ok((self.with_margins(text), calls))
        };
        let (text, calls) = render(true)?;
        let tokens = self.vocabulary.encode_guarded(&text, Some(guard))?;
        let mut prompt = self.place_images(tokens, conversation.images().collect(), options)?;
        let opening = self.tokens_beyond(
            &text,
            render(false).as_ref().map_or(&text, |closed| &closed.0),
            guard,
        )?;
        prompt.reply_start = prompt.tokens.len().saturating_sub(opening);
        prompt.turn_ends = self.turn_ends(&prompt.tokens);
        if dialect.folds_system {
            prompt.turn_ends.extend(self.system_end(conversation, &text, &prompt.tokens, guard));
            prompt.turn_ends.sort_unstable();
        }
        prompt.reply_format = self.reply_format(conversation, &text, calls);
        match prompt.tokens.len() {
            0 => Err(Error::InvalidRequest("The conversation is empty.".into())),
            length if length >= window => Err(too_long(length, window)),
            _ => Ok(prompt),
        }
    }

    /// How many tokens at the end of `text` are not those of `other`.
    fn tokens_beyond(&self, text: &str, other: &str, guard: char) -> Result<usize> {
        let shared = shared_length(text.as_bytes(), other.as_bytes());
        let start = text.floor_char_boundary(shared.saturating_sub(MERGE_REACH_BYTES));
        let tail = |text: &str| self.vocabulary.encode_guarded(&text[start..], Some(guard));
        let (ours, theirs) = (tail(text)?, tail(other)?);
        Ok(ours.len() - shared_length(&ours, &theirs))
    }

    /// After each end token, and the line break that follows it.
    fn turn_ends(&self, tokens: &[u32]) -> Vec<usize> {
        let is_break = |index: usize| {
            tokens.get(index).is_some_and(|&token| self.vocabulary.bytes(token) == b"\n")
        };
        let ends = (1..=tokens.len()).filter(|&end| self.end_tokens.contains(&tokens[end - 1]));
        ends.map(|end| end + usize::from(is_break(end))).collect()
    }

    /// Found by its text, where no token marks it.
    fn system_end(
        &self,
        conversation: &Conversation,
        text: &str,
        tokens: &[u32],
        guard: char,
    ) -> Option<usize> {
        let system = conversation.messages.first().filter(|first| first.role == Role::System)?;
        let own = self.escaper.escape(system.texts().last()?.trim(), guard);
        let opening = &text[..text.find(&own)? + own.len()];
        Some(shared_length(&self.vocabulary.encode_guarded(opening, Some(guard)).ok()?, tokens))
    }

    fn image_token(&self, spelling: &str) -> Result<u32> {
        self.vocabulary.id(spelling).ok_or_else(|| {
            Error::VisionUnavailable(format!(
                "The model's tokenizer lacks {spelling}, which its images need."
            ))
        })
    }

    fn with_margins(&self, text: String) -> String {
        let processor = self.processor.as_ref().filter(|processor| !processor.margin().is_empty());
        match processor.and_then(|processor| {
            Some((processor.margin(), self.vocabulary.added_spelling(processor.placeholder())?))
        }) {
            Some((margin, placeholder)) => {
                text.replace(&placeholder, &[margin, &placeholder, margin].concat())
            }
            None => text,
        }
    }

    fn place_images(
        &self,
        tokens: Vec<u32>,
        files: Vec<&ImageFile>,
        options: PromptOptions,
    ) -> Result<Prompt> {
        if files.is_empty() {
            return Ok(Prompt { tokens, ..Prompt::default() });
        }
        let processor = self
            .processor
            .as_ref()
            .ok_or_else(|| Error::VisionUnavailable("This model cannot see images.".into()))?;
        let placeholder = processor.placeholder();
        let places = tokens.iter().filter(|&&token| token == placeholder).count();
        if places != files.len() {
            return Err(Error::InvalidRequest(format!(
                "The conversation has {} images, but the model's chat template made room for {places}. Put images in user messages.",
                files.len()
            )));
        }

        let mut prompt = Prompt::default();
        let mut files = files.into_iter();
        for between in tokens.split(|&token| token == placeholder) {
            prompt.tokens.extend(between);
            let Some(file) = files.next() else { break };
            let layout = processor.layout(file.size(), options.max_image_side);
            let mut slots = Vec::new();
            for piece in &layout.pieces {
                let start = prompt.tokens.len();
                match piece {
                    Piece::Text(text) => prompt.tokens.extend(self.vocabulary.encode(text)?),
                    Piece::Token(token) => prompt.tokens.push(*token),
                    Piece::Slots(grid) | Piece::Rows(grid, _) => {
                        let end = start + grid.area() as usize;
                        if end >= options.context_window {
                            return Err(too_long(end, options.context_window));
                        }
                        let separator = if let Piece::Rows(_, spelling) = piece {
                            Some(self.image_token(spelling)?)
                        } else {
                            None
                        };
                        for row in 0..grid.height {
                            prompt.tokens.extend(separator.filter(|_| row > 0));
                            prompt.tokens.extend(std::iter::repeat_n(
                                processor.slot_token(),
                                grid.width as usize,
                            ));
                        }
                        slots.push((start..prompt.tokens.len(), *grid));
                    }
                }
            }
            prompt.images.push(PromptImage { file: file.clone(), layout, slots });
        }
        Ok(prompt)
    }
}

fn shared_length<T: PartialEq>(ours: &[T], theirs: &[T]) -> usize {
    ours.iter().zip(theirs).take_while(|(ours, theirs)| ours == theirs).count()
}

fn guard_for<'a>(texts: impl Iterator<Item = &'a str>) -> Result<char> {
    unused_guard(texts)
        .ok_or_else(|| Error::InvalidRequest("The text holds every private-use character.".into()))
}

fn too_long(tokens: usize, window: usize) -> Error {
    Error::TooLong(format!(
        "The prompt has at least {tokens} tokens, and the context window is {window}, reply included. Shorten the conversation or send fewer images."
    ))
}
