//! Turns a conversation into one model's tokens.

mod end_tokens;
mod episodes;
mod history;
mod images;
mod passages;
mod probes;
mod reasoning;
mod reply_rules;
mod schemas;
mod template_format;
mod token_cache;
mod tools;

use std::ops::Range;
use std::sync::Arc;

use image::RgbImage;
use perch_checkpoint::Checkpoint;
use perch_ledger::Reservation;

pub use passages::{Passage, PassageLimit, RawInput};

use self::template_format::{Rendered, TemplateFormat};
use self::token_cache::TokenCache;
use crate::constraint::Grammars;
use crate::escape::{Escaper, unused_guard};
use crate::{
    Conversation, Error, FramePosition, ImageFile, ImageProcessor, Layout, ReplyFormat, Result,
    Role, Size, Vocabulary, harmony,
};

pub const MAX_TEXT_BYTES: usize = 8 << 20;
/// Rendering and tokenizing take up to this many times the text's size in memory. The worst text
/// is one that the tokenizer splits at every byte, and that the template makes half as long again.
const TEXT_EXPANSION: u64 = 640;
/// Room for the text that Perch adds, such as the instructions for calling tools.
const MIN_TEMPLATE_TEXT_BYTES: usize = 1024;

/// A change in the text does not alter the tokens more than this far before it.
const MERGE_REACH_BYTES: usize = 128;

#[derive(Debug, Clone, Default)]
pub struct Prompt {
    pub tokens: Vec<u32>,
    pub images: Vec<PromptImage>,
    /// The token position at which each message ends. The prefix cache saves state at these.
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
    pub frame_position: Option<FramePosition>,
}

impl PromptImage {
    pub fn render_bytes(&self) -> u64 {
        self.file.decode_bytes() + self.layout.resize_bytes(self.file.size())
    }

    /// Decodes the file and makes the views for the tower.
    pub fn render(&self, reservation: &Reservation) -> Result<Vec<RgbImage>> {
        self.views(self.file.decode(reservation)?, reservation)
    }

    /// Like [`Self::render`], for a file that is already decoded.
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
    template: Option<TemplateFormat>,
    grammars: Grammars,
    escaper: Escaper,
    token_cache: TokenCache,
    processor: Option<Arc<dyn ImageProcessor>>,
    end_tokens: Vec<u32>,
}

impl Prompter {
    pub fn open(
        checkpoint: &Checkpoint,
        processor: Option<Arc<dyn ImageProcessor>>,
    ) -> perch_checkpoint::Result<Self> {
        let vocabulary = Vocabulary::open(&checkpoint.dir)?;
        let template = TemplateFormat::open(checkpoint, &vocabulary)?;
        let end_tokens = end_tokens::find(checkpoint, &vocabulary, template.as_ref())?;
        let placeholder = processor.as_ref().map(|processor| processor.placeholder());
        let reserved =
            vocabulary.special_ids().chain(end_tokens.iter().copied()).chain(placeholder);
        let is_harmony = template.as_ref().is_some_and(|template| template.is_harmony);
        let markers = harmony::MARKERS.into_iter().filter(|_| is_harmony).map(String::from);
        let escaper =
            Escaper::new(reserved.filter_map(|id| vocabulary.added_spelling(id)).chain(markers));
        Ok(Self {
            vocabulary: Arc::new(vocabulary),
            template,
            grammars: Grammars::default(),
            escaper,
            token_cache: TokenCache::default(),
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
                "The prompt is too long: it has about {text_bytes} bytes, and at most {most_bytes} can fit this model's context. Shorten it."
            )));
        }
        Ok(self.with_template_text(text_bytes) as u64 * TEXT_EXPANSION)
    }

    /// A template adds text of its own, such as a default system prompt, out of its source.
    fn with_template_text(&self, text_bytes: usize) -> usize {
        let source_bytes = self.template.as_ref().map_or(0, |template| template.source_bytes);
        text_bytes + MIN_TEMPLATE_TEXT_BYTES.max(source_bytes / 2)
    }

    pub fn prompt(&self, conversation: &Conversation, options: PromptOptions) -> Result<Prompt> {
        let window = options.context_window;
        let text_bytes = conversation.text_bytes();
        self.scratch_bytes(text_bytes, window)?;
        let most_bytes = self.with_template_text(text_bytes) * 3 / 2;
        let template = self.template.as_ref().ok_or_else(|| {
            Error::InvalidRequest("The model has no chat template. Use its instruction-tuned version, or /v1/completions.".into())
        })?;
        let guard = guard_for(conversation.messages.iter().flat_map(|message| message.texts()))?;
        let escape = |text: &str| self.escaper.escape(text, guard);
        let Rendered { mut text, closed, calls } = template.render(conversation, &escape)?;
        let mut reply_format = self.reply_format(conversation, &text, calls);
        if let Some(begun) = conversation.begun_reply() {
            text += &reply_rules::opening(begun, &mut reply_format, &escape);
        }
        if text.len() > most_bytes {
            return Err(Error::InvalidRequest(format!(
                "The model's chat template wrote {} bytes for this conversation, and the limit for one of its size is {most_bytes}.",
                text.len()
            )));
        }
        let closed = (closed.len() <= most_bytes).then(|| self.with_margins(closed));
        let text = self.with_margins(text);
        let tokens = self.token_cache.encode(&self.vocabulary, &text, guard)?;
        let mut prompt = self.place_images(tokens, conversation.images().collect(), options)?;
        let opening = self.tokens_beyond(&text, closed.as_ref().unwrap_or(&text), guard)?;
        prompt.reply_start = prompt.tokens.len().saturating_sub(opening);
        prompt.turn_ends = match template.is_harmony {
            true => self.message_ends(&text, &prompt.tokens),
            false => self.turn_ends(&prompt.tokens),
        };
        if template.folds_system {
            prompt.turn_ends.extend(self.system_end(conversation, &text, &prompt.tokens, guard));
            prompt.turn_ends.sort_unstable();
        }
        prompt.reply_format = reply_format;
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

    /// The position after each end token, and after its line break if it has one.
    fn turn_ends(&self, tokens: &[u32]) -> Vec<usize> {
        let is_break = |index: usize| {
            tokens.get(index).is_some_and(|&token| self.vocabulary.bytes(token) == b"\n")
        };
        let ends = (1..=tokens.len()).filter(|&end| self.end_tokens.contains(&tokens[end - 1]));
        ends.map(|end| end + usize::from(is_break(end))).collect()
    }

    /// The same for the harmony format. Its system prompt is two messages, which count as one.
    fn message_ends(&self, text: &str, tokens: &[u32]) -> Vec<usize> {
        let closers = [harmony::END, harmony::CALL].map(|marker| self.vocabulary.id(marker));
        let ends = (1..=tokens.len()).filter(|&end| closers.contains(&Some(tokens[end - 1])));
        let after_first = text.split_once(harmony::END).unwrap_or_default().1;
        ends.skip(usize::from(after_first.starts_with("<|start|>developer"))).collect()
    }

    /// Where the system message ends, for templates that write no end token after it.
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
}

fn shared_length<T: PartialEq>(ours: &[T], theirs: &[T]) -> usize {
    // Whole chunks compare many times faster than their items do.
    const CHUNK: usize = 1024;
    let chunks = ours.chunks_exact(CHUNK).zip(theirs.chunks_exact(CHUNK));
    let start = CHUNK * chunks.take_while(|(ours, theirs)| ours == theirs).count();
    start + ours[start..].iter().zip(&theirs[start..]).take_while(|(a, b)| a == b).count()
}

fn guard_for<'a>(texts: impl Iterator<Item = &'a str>) -> Result<char> {
    unused_guard(texts)
        .ok_or_else(|| Error::InvalidRequest("The text holds every private-use character.".into()))
}

fn too_long(tokens: usize, window: usize) -> Error {
    // Claude Code reads the two numbers from these very words, and compacts its history.
    Error::TooLong(format!(
        "The prompt is too long: {tokens} tokens > {} maximum. The context window is {window}, reply included. Shorten the conversation or send fewer images.",
        window.saturating_sub(1)
    ))
}
