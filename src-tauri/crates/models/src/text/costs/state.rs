//! The size of a sequence's state, and of its entries in the prefix cache.

use super::TextCosts;
use crate::text::layout::KvCacheSpec;

impl TextCosts {
    /// Whether the model has sliding-window, convolution or recurrent state, which cannot be
    /// sliced. It is the same for all its stages, so that they can resume at the same tokens.
    pub fn needs_checkpoints(&self) -> bool {
        self.needs_checkpoints
    }

    pub(super) fn recurrent_bytes(&self) -> u64 {
        let elements = |shape: &[i32]| shape.iter().map(|&size| size as u64).product::<u64>();
        self.layout.recurrent_states.iter().map(|shape| 4 * elements(shape)).sum::<u64>()
            + self
                .layout
                .conv_states
                .iter()
                .map(|shape| self.device.element * elements(shape))
                .sum::<u64>()
    }

    pub(crate) fn kv_caches(&self) -> impl Iterator<Item = KvCacheSpec> {
        self.layout.kv_caches.iter().map(|kv_cache| kv_cache.with_bits(self.kv_bits))
    }

    /// The size of each KV cache for which `slots` returns a token count.
    fn kv_bytes(&self, slots: impl Fn(&KvCacheSpec) -> Option<usize>) -> impl Iterator<Item = u64> {
        self.kv_caches().filter_map(move |kv_cache| {
            Some(slots(&kv_cache)? as u64 * kv_cache.bytes_per_token(self.device.element))
        })
    }

    /// The size of a sequence's state at `length` tokens, prefilled at most `chunk` at a time.
    pub fn state_bytes(&self, length: usize, chunk: usize) -> u64 {
        self.kv_bytes(|kv_cache| Some(kv_cache.capacity(length, chunk))).sum::<u64>()
            + self.recurrent_bytes()
    }

    /// The extra memory while the state grows from `from` tokens to `to`: one layer's old KV
    /// buffer. A sliding-window buffer may be reallocated at any step, once in each live
    /// submission.
    pub fn growth_bytes(&self, from: usize, to: usize, chunk: usize) -> u64 {
        let slots = |kv_cache: &KvCacheSpec| {
            let (old, new) = (kv_cache.capacity(from, chunk), kv_cache.capacity(to, chunk));
            let at_once = if kv_cache.window.is_some() { self.device.submissions() } else { 1 };
            (kv_cache.window.is_some() || new > old).then_some(new * at_once as usize)
        };
        self.kv_bytes(slots).max().unwrap_or(0)
    }

    pub fn block_bytes(&self, tokens: usize) -> u64 {
        self.kv_bytes(|kv_cache| kv_cache.window.is_none().then_some(tokens)).sum()
    }

    pub fn checkpoint_bytes(&self, tokens: usize) -> u64 {
        self.kv_bytes(|kv_cache| Some(tokens.min(kv_cache.window? - 1))).sum::<u64>()
            + self.recurrent_bytes()
    }

    /// The extra memory while restoring: one layer's part of a block or of a checkpoint.
    pub fn restore_bytes(&self, block: usize, tokens: usize) -> u64 {
        self.kv_bytes(|kv_cache| Some(kv_cache.window.map_or(block, |window| tokens.min(window))))
            .max()
            .unwrap_or(0)
    }

    /// What a speculative step of `tokens` keeps, so that it can be rolled back.
    pub fn undo_bytes(&self, tokens: usize) -> u64 {
        let inputs = self.spec.recurrences().map(|delta| delta.bytes_per_token(self.device));
        let rows = self
            .layout
            .conv_states
            .iter()
            .map(|&[_, channels]| channels as u64 * self.device.element);
        self.recurrent_bytes() + tokens as u64 * inputs.chain(rows).sum::<u64>()
    }
}
