//! A request's memory estimate at each point of its life, from shapes alone.
//!
//! Throughout, `computed` is the number of tokens already in the KV cache, and `max_chunk` is the
//! largest prefill chunk so far, which sets the size of sliding-window buffers.

use perch_cache::BLOCK_TOKENS;
use perch_models::{KvBits, TextCosts, TowerCosts};
use perch_prompt::Prompt;

use crate::{Lent, Sampling, schedule};

/// Chunks shrink to this before a request waits or is refused.
const SMALLEST_CHUNK: usize = 16;

#[derive(Debug, Clone)]
pub struct RequestEstimate {
    costs: TextCosts,
    prompt_tokens: usize,
    /// The token capacity of a held state that the request took over from the cache.
    pub(crate) inherited_capacity: usize,
    /// The smallest prefill chunk. It is larger if the model needs each image in one chunk.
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
        // Features are kept only for the views that one chunk can overlap.
        let held_tokens = views().sum::<usize>().min(TextCosts::MAX_CHUNK + 2 * largest);
        let encodings = prompt.images.iter().flat_map(|image| {
            let sizes = image.layout.view_sizes().into_iter();
            sizes.filter_map(|size| Some(tower?.encode_frames_bytes(size, image.layout.frames())))
        });
        let whole_image = if costs.spec().keeps_images_whole() { largest } else { 0 };
        Self {
            costs: costs.clone(),
            prompt_tokens: prompt.tokens.len(),
            inherited_capacity: 0,
            smallest_chunk: SMALLEST_CHUNK.max(whole_image).min(prompt.tokens.len()),
            features_bytes: held_tokens as u64 * tower.map_or(0, TowerCosts::bytes_per_token),
            encode_bytes: encodings.max().unwrap_or(0),
            sampling_bytes: sampling.logit_copies() * costs.logits_bytes(),
        }
    }

    /// For a greedy reply to a prompt of this many tokens, with no images.
    pub fn of_text(prompt_tokens: usize, costs: &TextCosts) -> Self {
        Self {
            costs: costs.clone(),
            prompt_tokens,
            inherited_capacity: 0,
            smallest_chunk: SMALLEST_CHUNK.min(prompt_tokens),
            features_bytes: 0,
            encode_bytes: 0,
            sampling_bytes: Sampling::default().logit_copies() * costs.logits_bytes(),
        }
    }

    /// For a lender, which neither sees images nor samples.
    pub fn of_later_stage(prompt_tokens: usize, lent: &Lent, costs: &TextCosts) -> Self {
        let whole = lent.images.iter().filter(|_| costs.spec().keeps_images_whole());
        let smallest = whole.map(|(slots, _)| slots.len()).fold(SMALLEST_CHUNK, usize::max);
        let smallest_chunk = smallest.min(prompt_tokens);
        Self { smallest_chunk, sampling_bytes: 0, ..Self::of_text(prompt_tokens, costs) }
    }

    /// What a request must reserve to start: enough to prefill the whole prompt in the smallest
    /// chunks. The reply's KV cache is reserved later, as it grows.
    pub fn admission(&self) -> u64 {
        self.min_bytes(0, 0)
    }

    /// The widest KV cache, narrower than its own, with which `bytes` would admit it.
    pub fn kv_bits_within(&self, bytes: u64) -> Option<KvBits> {
        let fits = |&bits: &KvBits| {
            let admission =
                Self { costs: self.costs.with_kv_bits(Some(bits)), ..self.clone() }.admission();
            admission <= bytes && admission < self.admission()
        };
        KvBits::ALL.into_iter().find(fits)
    }

    pub fn kv_bits(&self) -> Option<KvBits> {
        self.costs.kv_bits()
    }

    pub fn prompt_tokens(&self) -> usize {
        self.prompt_tokens
    }

    /// How much less than [`Self::admission`] is needed when taking over a held state of this size.
    /// It allows for one old KV buffer that is still alive while the state grows.
    pub fn saved_by_takeover(&self, state_bytes: u64) -> u64 {
        let own = self.costs.state_bytes(self.prompt_tokens, 1);
        state_bytes.min(own).saturating_sub(self.costs.growth_bytes(0, self.prompt_tokens, 1))
    }

    /// The extra memory while a state that was taken over grows to hold the prompt, if it must.
    pub(crate) fn takeover_bytes(&self) -> u64 {
        self.costs.growth_bytes(self.inherited_capacity, self.capacity(0), 1)
    }

    /// The largest prefill chunk after `computed` tokens that fits in `bytes`.
    pub fn chunk_within(&self, computed: usize, bytes: u64) -> Option<usize> {
        let wanted = self.costs.chunk_tokens(computed).min(self.prompt_tokens - computed);
        schedule::chunk_sizes(wanted).find(|&tokens| self.chunk_bytes(computed, tokens, 0) <= bytes)
    }

    /// The reservation for running `tokens` after `computed`. It also covers the later steps,
    /// because a larger chunk leaves larger sliding-window buffers behind.
    pub(crate) fn chunk_bytes(&self, computed: usize, tokens: usize, max_chunk: usize) -> u64 {
        self.step_bytes(computed, tokens, max_chunk)
            .max(self.min_bytes(computed, max_chunk.max(tokens)))
    }

    /// The KV cache's capacity in tokens, once it holds `tokens`.
    fn capacity(&self, tokens: usize) -> usize {
        tokens.max(self.prompt_tokens).max(self.inherited_capacity)
    }

    /// The longest prompt, shorter than this one and with its images, that `bytes` would admit.
    pub fn max_prompt_tokens(&self, bytes: u64) -> Option<usize> {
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

    /// What a sequence keeps reserved between steps, so that it can always finish its prefill.
    pub(crate) fn min_bytes(&self, computed: usize, max_chunk: usize) -> u64 {
        if computed >= self.prompt_tokens {
            return self.step_bytes(computed - 1, 1, max_chunk);
        }
        self.step_bytes(self.prompt_tokens - self.smallest_chunk, self.smallest_chunk, max_chunk)
    }

    /// The most that any one step needs at this point: a forward pass, an image or a restore.
    fn step_bytes(&self, computed: usize, tokens: usize, max_chunk: usize) -> u64 {
        let running = self.forward_bytes(computed, tokens, max_chunk);
        if computed >= self.prompt_tokens {
            return running;
        }
        let state = self.costs.state_bytes(self.capacity(0), max_chunk.max(tokens));
        self.features_bytes + running.max(state + self.encode_bytes).max(self.restore_bytes())
    }

    /// The state after a forward pass, plus that pass's temporaries and sampling.
    pub(crate) fn forward_bytes(&self, computed: usize, tokens: usize, max_chunk: usize) -> u64 {
        let draft_count = if computed >= self.prompt_tokens { tokens - 1 } else { 0 };
        self.costs.state_bytes(self.capacity(computed + tokens), max_chunk.max(tokens))
            + self.growth_bytes(computed, tokens, max_chunk)
            + self.costs.step_bytes(tokens, computed)
            + self.sampling_bytes * (1 + draft_count as u64)
            + if draft_count > 0 { self.costs.undo_bytes(tokens) } else { 0 }
    }

    /// The part of [`Self::forward_bytes`] that is needed only while a KV buffer is reallocated.
    pub(crate) fn growth_bytes(&self, computed: usize, tokens: usize, max_chunk: usize) -> u64 {
        self.costs.growth_bytes(
            self.capacity(computed),
            self.capacity(computed + tokens),
            max_chunk.max(tokens),
        )
    }

    /// The state, plus the temporaries of restoring it from the cache.
    pub(crate) fn restore_bytes(&self) -> u64 {
        self.costs.state_bytes(self.capacity(0), 1)
            + self.costs.restore_bytes(BLOCK_TOKENS, self.prompt_tokens)
    }
}
