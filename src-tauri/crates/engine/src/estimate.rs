//! What a request needs reserved at each point of its life. No MLX, and no weights.

use perch_cache::BLOCK_TOKENS;
use perch_models::{TextCosts, TowerCosts};
use perch_prompt::Prompt;

use crate::{Sampling, schedule};

/// Chunks shrink to this before a request waits or is refused.
const SMALLEST_CHUNK: usize = 16;

#[derive(Debug, Clone)]
pub struct RequestEstimate {
    costs: TextCosts,
    prompt_tokens: usize,
    /// The tokens that a state which it took over has room for.
    pub(crate) inherited_room: usize,
    /// No smaller chunk can be counted on, because an image may have to stay whole.
    smallest_chunk: usize,
    features_bytes: u64,
    encode_bytes: u64,
    sampling_bytes: u64,
}

impl RequestEstimate {
    pub fn new(
        prompt: &Prompt,
        sampling: &Sampling,
        costs: &TextCosts,
        tower: Option<&TowerCosts>,
    ) -> Self {
        let views =
            || prompt.images.iter().flat_map(|image| &image.slots).map(|(slots, _)| slots.len());
        let largest = views().max().unwrap_or(0);
        // Only the views that one chunk touches are held.
        let held = views().sum::<usize>().min(TextCosts::MAX_CHUNK + 2 * largest);
        let encodings = prompt
            .images
            .iter()
            .flat_map(|image| image.layout.view_sizes())
            .filter_map(|size| Some(tower?.encode_bytes(size)));
        let whole = if costs.spec().keeps_images_whole() { largest } else { 0 };
        Self {
            costs: costs.clone(),
            prompt_tokens: prompt.tokens.len(),
            inherited_room: 0,
            smallest_chunk: SMALLEST_CHUNK.max(whole).min(prompt.tokens.len()),
            features_bytes: held as u64 * tower.map_or(0, TowerCosts::bytes_per_token),
            encode_bytes: encodings.max().unwrap_or(0),
            sampling_bytes: sampling.logit_copies() * costs.logits_bytes(),
        }
    }

    /// For a greedy reply to a prompt of this many tokens, with no images.
    pub fn of_text(prompt_tokens: usize, costs: &TextCosts) -> Self {
        Self {
            costs: costs.clone(),
            prompt_tokens,
            inherited_room: 0,
            smallest_chunk: SMALLEST_CHUNK.min(prompt_tokens),
            features_bytes: 0,
            encode_bytes: 0,
            sampling_bytes: Sampling::default().logit_copies() * costs.logits_bytes(),
        }
    }

    /// Enough to read the whole prompt in the smallest chunks, whatever else is admitted later.
    /// The reply is not in it: its growth is reserved as it happens.
    pub fn admission(&self) -> u64 {
        self.floor(0, 0)
    }

    pub fn prompt_tokens(&self) -> usize {
        self.prompt_tokens
    }

    /// How much of [`Self::admission`] a finished state of this size stands in for. While it grows,
    /// one old buffer is held beside it.
    pub fn credit_for(&self, state_bytes: u64) -> u64 {
        let own = self.costs.state_bytes(self.prompt_tokens, 1);
        state_bytes.min(own).saturating_sub(self.taking_over())
    }

    pub(crate) fn taking_over(&self) -> u64 {
        self.costs.growth_bytes(0, self.prompt_tokens, 1)
    }

    /// The chunk that follows `done` tokens, if the request may hold `bytes` in all.
    pub fn chunk_within(&self, done: usize, bytes: u64) -> Option<usize> {
        let wanted = self.costs.chunk_tokens(done).min(self.prompt_tokens - done);
        schedule::shrinking(wanted).find(|&tokens| self.chunk(done, tokens, 0) <= bytes)
    }

    /// What it reserves to run `tokens` after `done`. A wider chunk leaves larger windows behind,
    /// which the later steps must carry too.
    pub(crate) fn chunk(&self, done: usize, tokens: usize, widest: usize) -> u64 {
        self.step(done, tokens, widest).max(self.floor(done, widest.max(tokens)))
    }

    /// The tokens that the state has room for, once it holds these.
    fn room(&self, tokens: usize) -> usize {
        tokens.max(self.prompt_tokens).max(self.inherited_room)
    }

    /// The longest prompt, shorter than this one and with its images, that `bytes` would admit.
    pub fn most_tokens(&self, bytes: u64) -> Option<usize> {
        let (mut fits, mut too_long) = (self.smallest_chunk - 1, self.prompt_tokens);
        while too_long - fits > 1 {
            let prompt_tokens = fits.midpoint(too_long);
            match (Self { prompt_tokens, ..self.clone() }).admission() <= bytes {
                true => fits = prompt_tokens,
                false => too_long = prompt_tokens,
            }
        }
        (fits >= self.smallest_chunk).then_some(fits)
    }

    /// What a sequence keeps between steps: enough for its smallest next one. `widest` is the
    /// largest chunk that it has run.
    pub(crate) fn floor(&self, done: usize, widest: usize) -> u64 {
        if done >= self.prompt_tokens {
            return self.step(done - 1, 1, widest);
        }
        self.step(self.prompt_tokens - self.smallest_chunk, self.smallest_chunk, widest)
    }

    /// What it needs while `tokens` run after `done` earlier ones.
    fn step(&self, done: usize, tokens: usize, widest: usize) -> u64 {
        let running = self.with_state(done, tokens, widest);
        if done >= self.prompt_tokens {
            return running;
        }
        let state = self.costs.state_bytes(self.room(0), widest.max(tokens));
        self.features_bytes + running.max(state + self.encode_bytes).max(self.restoring())
    }

    /// The state after a step of the language model, and what the step holds beside it.
    pub(crate) fn with_state(&self, done: usize, tokens: usize, widest: usize) -> u64 {
        let guesses = if done >= self.prompt_tokens { tokens - 1 } else { 0 };
        self.costs.state_bytes(self.room(done + tokens), widest.max(tokens))
            + self.growth(done, tokens, widest)
            + self.costs.step_bytes(tokens, done)
            + self.sampling_bytes * (1 + guesses as u64)
            + if guesses > 0 { self.costs.undo_bytes(tokens) } else { 0 }
    }

    /// The part of that which is held only while a buffer moves.
    pub(crate) fn growth(&self, done: usize, tokens: usize, widest: usize) -> u64 {
        self.costs.growth_bytes(self.room(done), self.room(done + tokens), widest.max(tokens))
    }

    /// The state, and what a step of a restore holds beside it.
    pub(crate) fn restoring(&self) -> u64 {
        self.costs.state_bytes(self.room(0), 1)
            + self.costs.restore_bytes(BLOCK_TOKENS, self.prompt_tokens)
    }
}
