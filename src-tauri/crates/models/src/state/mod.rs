//! All that a sequence remembers. Models hold only weights.

mod bytes;
mod kv;
mod snapshot;

use mlx_rs::Array;

pub(crate) use bytes::{take_array, with_bytes};
pub(crate) use kv::KvCache;

/// The state of a delta-net layer, whose size does not depend on the length.
#[derive(Debug, Clone)]
pub(crate) struct Recurrent {
    /// The convolution's last inputs: `[kernel - 1, channels]`.
    pub recent: Array,
    /// `[value_heads, value_dim, key_dim]`, in float32.
    pub memory: Array,
}

#[derive(Debug)]
pub struct SequenceState {
    /// One for each attention layer that makes its own keys.
    pub(crate) caches: Vec<KvCache>,
    /// One for each delta-net layer; `None` before the first token.
    pub(crate) recurrent: Vec<Option<Recurrent>>,
    pub(crate) tokens: usize,
    /// Of the next text token. With three-axis rope, an image takes fewer positions than tokens.
    pub(crate) position: usize,
}

impl SequenceState {
    /// How many tokens have gone through the model.
    pub fn tokens(&self) -> usize {
        self.tokens
    }

    pub fn bytes(&self) -> u64 {
        self.arrays().map(|array| array.nbytes() as u64).sum()
    }

    pub fn keys_and_values(&self) -> impl Iterator<Item = &Array> {
        self.caches.iter().flat_map(KvCache::arrays)
    }

    /// What must be evaluated for a step to be done.
    pub fn arrays(&self) -> impl Iterator<Item = &Array> {
        let recurrent =
            self.recurrent.iter().flatten().flat_map(|state| [&state.recent, &state.memory]);
        self.keys_and_values().chain(recurrent)
    }
}
