//! The shapes of a sequence's state, for all layers together.

use mlx_rs::Dtype;

use crate::ops::QuantScheme;

/// A KV cache grows by this many tokens at a time.
pub(super) const STEP: usize = 256;
/// How many values share a scale and a bias: the first of these that divides a head's width.
const GROUPS: [i32; 2] = [64, 32];

/// The width of each value in a quantized KV cache.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum KvBits {
    Eight = 8,
    Four = 4,
}

impl KvBits {
    /// The more exact one first.
    pub const ALL: [Self; 2] = [Self::Eight, Self::Four];

    pub fn new(bits: u32) -> Option<Self> {
        Self::ALL.into_iter().find(|&own| own as u32 == bits)
    }
}

#[derive(Debug, Clone, Copy)]
pub(crate) struct KvCacheSpec {
    pub heads: i32,
    pub width: i32,
    pub window: Option<usize>,
    pub scheme: Option<QuantScheme>,
}

impl KvCacheSpec {
    pub fn new(heads: i32, width: i32, window: Option<usize>) -> Self {
        Self { heads, width, window, scheme: None }
    }

    /// It stays unquantized if no group size divides its width.
    pub fn with_bits(self, bits: Option<KvBits>) -> Self {
        let group = GROUPS.into_iter().find(|group| self.width % group == 0);
        let scheme = bits.zip(group).map(|(bits, group)| QuantScheme {
            bits: bits as i32,
            group,
            mode: c"affine",
        });
        Self { scheme, ..self }
    }

    /// The width and type of each of [`crate::layers::Kv::parts`], in a model of this type.
    pub fn parts(&self, dtype: Dtype) -> Vec<(i32, Dtype)> {
        let Some(QuantScheme { bits, group, .. }) = self.scheme else {
            return vec![(self.width, dtype)];
        };
        let per_group = (self.width / group, dtype);
        vec![(self.width * bits / 32, Dtype::Uint32), per_group, per_group]
    }

    /// `element` is the bytes of one value in the model's type.
    pub fn bytes_per_token(&self, element: u64) -> u64 {
        let values = self.heads as u64 * self.width as u64;
        self.scheme.map_or(values * element, |QuantScheme { bits, group, .. }| {
            values * bits as u64 / 8 + 2 * element * values / group as u64
        })
    }

    /// One token's temporaries while it is quantized: a contiguous copy, and the result.
    pub fn quantizing_bytes(&self, element: u64) -> u64 {
        let plain = self.with_bits(None).bytes_per_token(element);
        self.scheme.map_or(0, |_| plain + self.bytes_per_token(element))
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
    /// Whether the state at an earlier token is a part of the state at a later one.
    pub fn can_be_sliced(&self) -> bool {
        self.conv_states.is_empty()
            && self.recurrent_states.is_empty()
            && self.kv_caches.iter().all(|kv_cache| kv_cache.window.is_none())
    }

    pub fn end(&self) -> Slots {
        Slots {
            kv_cache: self.kv_caches.len(),
            conv_state: self.conv_states.len(),
            recurrent_state: self.recurrent_states.len(),
        }
    }
}
