//! What a language model's work costs in memory and time, from its shapes alone.

use std::sync::Arc;

use super::{DecoderSpec, FeedForwardSpec, MixerSpec, SelfAttention};
use crate::device::{AttentionShape, Device};
use crate::layers::DeltaSpec;
use crate::state::KvCache;

/// How many arrays of a kind MLX has alive at once, while it runs ahead of the device.
const LIVE_ACTIVATIONS: u64 = 6;
const LIVE_SCORES: u64 = 3;
/// The logits in float32, and the sampler's copies.
const LIVE_LOGITS: u64 = 8;
const MAX_CHUNK: usize = 2048;
const MIN_CHUNK: usize = 4;

#[derive(Debug, Clone)]
pub struct TextCosts {
    spec: Arc<DecoderSpec>,
    device: Device,
}

impl SelfAttention {
    fn shape(&self, tokens: usize, past: usize) -> AttentionShape {
        let visible = self.window.map_or(past, |window| past.min(window - 1));
        self.heads.shape(tokens as u64, (visible + tokens) as u64)
    }

    /// Of a key and a value.
    pub(crate) fn elements_per_token(&self) -> u64 {
        2 * self.heads.kv_heads as u64 * self.heads.head_dim as u64
    }
}

impl DeltaSpec {
    fn memory_elements(&self) -> u64 {
        self.value_heads as u64 * self.value_dim as u64 * self.key_dim as u64
    }

    pub(crate) fn state_bytes(&self, element: u64) -> u64 {
        4 * self.memory_elements() + element * (self.kernel - 1) as u64 * self.channels() as u64
    }
}

impl FeedForwardSpec {
    /// The inner width that one token goes through, and how many copies of it are routed.
    fn widths(&self) -> (u64, u64) {
        let (dense, experts) = match *self {
            Self::Dense { inner } => (inner, None),
            Self::Routed { experts, shared_inner, .. } => {
                (shared_inner.unwrap_or(0), Some(experts))
            }
            Self::Both { inner, experts } => (inner, Some(experts)),
        };
        let (active, inner) =
            experts.map_or((0, 0), |experts| (experts.active as u64, experts.inner as u64));
        (dense as u64 + active * inner, active)
    }
}

impl TextCosts {
    pub(crate) fn new(spec: Arc<DecoderSpec>, device: Device) -> Self {
        Self { spec, device }
    }

    /// What the model costs on a Mac in half precision, whatever this machine is.
    pub fn on_metal(spec: Arc<DecoderSpec>) -> Self {
        Self::new(spec, Device::METAL)
    }

    pub fn spec(&self) -> &DecoderSpec {
        &self.spec
    }

    /// A sequence's state once `length` tokens have come, at most `chunk` at a time.
    pub fn state_bytes(&self, length: usize, chunk: usize) -> u64 {
        let recurrent =
            self.spec.delta_layers().map(|delta| delta.state_bytes(self.device.element));
        self.cache_bytes(length, chunk).chain(recurrent).sum()
    }

    /// What is held twice while the state grows to that size: one layer's buffers.
    pub fn growth_bytes(&self, length: usize, chunk: usize) -> u64 {
        self.cache_bytes(length, chunk).max().unwrap_or(0)
    }

    fn cache_bytes(&self, length: usize, chunk: usize) -> impl Iterator<Item = u64> {
        let layers = self.spec.cached_layers();
        layers.map(move |layer| {
            KvCache::capacity(layer.window, length, chunk) as u64
                * layer.elements_per_token()
                * self.device.element
        })
    }

    /// What one step holds beside the state, to run `tokens` after `past` earlier ones.
    pub fn step_bytes(&self, tokens: usize, past: usize) -> u64 {
        let (hidden, count) = (self.spec.hidden as u64, tokens as u64);
        let layers = self.spec.layers.iter().map(|layer| {
            let (inner, routed) = layer.feed_forward.widths();
            let mixing = match &layer.mixer {
                MixerSpec::Attention(attention) => {
                    LIVE_ACTIVATIONS * count * attention.heads.width() * self.device.element
                        + LIVE_SCORES * attention.shape(tokens, past).score_bytes(self.device)
                }
                MixerSpec::Delta(delta) => {
                    LIVE_ACTIVATIONS
                        * 4
                        * (4 * count * delta.channels() as u64 + delta.memory_elements())
                }
            };
            mixing.max(LIVE_ACTIVATIONS * count * (inner + routed * hidden) * self.device.element)
        });
        let per_layer = self
            .spec
            .per_layer_inputs
            .map_or(0, |inputs| inputs.width as u64 * self.spec.layers.len() as u64);
        layers.max().unwrap_or(0)
            + LIVE_ACTIVATIONS * count * (hidden + per_layer) * self.device.element
            + LIVE_LOGITS * 4 * self.spec.vocabulary as u64
    }

    /// How many tokens take about a second after `past` earlier ones.
    pub fn chunk_tokens(&self, past: usize) -> usize {
        let hidden = self.spec.hidden as u64;
        let layers = self.spec.layers.iter().map(|layer| {
            let mixing = match &layer.mixer {
                MixerSpec::Attention(attention) => {
                    2 * hidden * attention.heads.width() + attention.shape(1, past).flops()
                }
                MixerSpec::Delta(delta) => {
                    4 * hidden * delta.channels() as u64 + 8 * delta.memory_elements()
                }
            };
            mixing + 6 * hidden * layer.feed_forward.widths().0
        });
        let tokens = (self.device.flops_per_step() / layers.sum::<u64>().max(1)) as usize;
        // A power of two fills the tiles of matrix kernels.
        1 << tokens.clamp(MIN_CHUNK, MAX_CHUNK).ilog2()
    }
}
