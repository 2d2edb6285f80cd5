//! The shapes of a sequence's state, for all layers together.

/// A KV cache grows by this many tokens at a time.
pub(super) const STEP: usize = 256;

#[derive(Debug, Clone, Copy)]
pub(crate) struct KvCacheSpec {
    pub heads: i32,
    pub width: i32,
    pub window: Option<usize>,
}

impl KvCacheSpec {
    pub fn elements_per_token(&self) -> u64 {
        self.heads as u64 * self.width as u64
    }

    /// The buffer's largest capacity at `length` tokens, added at most `chunk` at a time.
    pub fn capacity(&self, length: usize, chunk: usize) -> usize {
        match self.window {
            // The spare half step keeps a full window from being reallocated on every token.
            Some(window) => (length.min(window - 1 + chunk) + STEP / 2).next_multiple_of(STEP),
            None => length.next_multiple_of(STEP),
        }
    }
}

/// The three kinds of state that layers keep. Estimates, snapshots and rollbacks know only these,
/// and nothing of the layers.
#[derive(Debug, Clone, Default)]
pub(crate) struct Layout {
    pub kv_caches: Vec<KvCacheSpec>,
    pub conv_states: Vec<[i32; 2]>,
    pub recurrent_states: Vec<[i32; 3]>,
}

/// The index of a layer's first state of each kind, within the [`Layout`].
#[derive(Debug, Clone, Copy)]
pub(crate) struct Slots {
    pub kv_cache: usize,
    pub conv_state: usize,
    pub recurrent_state: usize,
}

impl Layout {
    pub fn end(&self) -> Slots {
        Slots {
            kv_cache: self.kv_caches.len(),
            conv_state: self.conv_states.len(),
            recurrent_state: self.recurrent_states.len(),
        }
    }
}
