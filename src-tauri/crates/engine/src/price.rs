//! What a request needs reserved at each point of its life. No MLX, and no weights.

use perch_models::{TextCosts, TowerCosts};
use perch_prompt::Prompt;

/// Chunks shrink to this before a request waits or is refused.
const SMALLEST_CHUNK: usize = 16;

#[derive(Debug, Clone)]
pub struct RequestPrice {
    costs: TextCosts,
    prompt_tokens: usize,
    /// No smaller chunk can be counted on, because an image may have to stay whole.
    smallest_chunk: usize,
    features_bytes: u64,
    encode_bytes: u64,
}

impl RequestPrice {
    pub fn new(prompt: &Prompt, costs: &TextCosts, tower: Option<&TowerCosts>) -> Self {
        let (mut features_bytes, mut encode_bytes, mut smallest_chunk) = (0, 0, SMALLEST_CHUNK);
        for (image, tower) in prompt.images.iter().zip(tower.into_iter().cycle()) {
            let view = image.layout.view_size();
            features_bytes += tower.features_bytes(view) * image.slots.len() as u64;
            encode_bytes = tower.encode_bytes(view).max(encode_bytes);
            if costs.spec().keeps_images_whole() {
                smallest_chunk = image
                    .slots
                    .iter()
                    .map(|(slots, _)| slots.len())
                    .fold(smallest_chunk, usize::max);
            }
        }
        let prompt_tokens = prompt.tokens.len();
        Self {
            costs: costs.clone(),
            prompt_tokens,
            smallest_chunk: smallest_chunk.min(prompt_tokens),
            features_bytes,
            encode_bytes,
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

    /// What a sequence keeps between steps. `widest` is the largest chunk that it has run.
    pub(crate) fn floor(&self, done: usize, widest: usize) -> u64 {
        if done >= self.prompt_tokens {
            return self.costs.state_bytes(done, widest);
        }
        self.step(self.prompt_tokens - self.smallest_chunk, self.smallest_chunk, widest)
    }

    /// What it needs while `tokens` run after `done` earlier ones.
    pub(crate) fn step(&self, done: usize, tokens: usize, widest: usize) -> u64 {
        let (length, widest) = (self.prompt_tokens.max(done + tokens), widest.max(tokens));
        let scratch = self.costs.step_bytes(tokens, done) + self.costs.growth_bytes(length, widest);
        let beside_state = match done < self.prompt_tokens {
            true => self.features_bytes + scratch.max(self.encode_bytes),
            false => scratch,
        };
        self.costs.state_bytes(length, widest) + beside_state
    }
}
