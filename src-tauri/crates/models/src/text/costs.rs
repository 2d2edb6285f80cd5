//! What a language model's work costs in memory and time, from its shapes alone.

use std::sync::Arc;

use super::{DecoderSpec, FeedForwardSpec, LayerSpec, MixerSpec, SelfAttention};
use crate::device::{AttentionShape, Device};
use crate::layers::DeltaSpec;
use crate::state::KvCache;

#[derive(Debug, Clone)]
pub struct TextCosts {
    spec: Arc<DecoderSpec>,
    pub(crate) device: Device,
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
    /// The most tokens in one step.
    pub const MAX_CHUNK: usize = 2048;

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

    fn recurrent_bytes(&self) -> u64 {
        self.spec
            .delta_layers()
            .map(|delta: &DeltaSpec| delta.state_bytes(self.device.element))
            .sum()
    }

    /// Of the layers for which `slots` gives a count.
    fn cache_bytes(
        &self,
        slots: impl Fn(Option<usize>) -> Option<usize>,
    ) -> impl Iterator<Item = u64> {
        let layers = self.spec.cached_layers();
        layers.filter_map(move |layer| {
            Some(slots(layer.window)? as u64 * layer.elements_per_token() * self.device.element)
        })
    }

    /// A sequence's state once `length` tokens have come, at most `chunk` at a time.
    pub fn state_bytes(&self, length: usize, chunk: usize) -> u64 {
        self.cache_bytes(|window| Some(KvCache::capacity(window, length, chunk))).sum::<u64>()
            + self.recurrent_bytes()
    }

    /// What is held beside the state while it goes from room for `from` tokens to room for `to`:
    /// one layer's old buffers, and the padding of its new ones. A window may move at any step.
    pub fn growth_bytes(&self, from: usize, to: usize, chunk: usize) -> u64 {
        let slots = |window| {
            let (old, new) =
                (KvCache::capacity(window, from, chunk), KvCache::capacity(window, to, chunk));
            if window.is_some() { Some(2 * new) } else { (new > old).then_some(new) }
        };
        self.cache_bytes(slots).max().unwrap_or(0)
    }

    pub fn block_bytes(&self, tokens: usize) -> u64 {
        self.cache_bytes(|window| window.is_none().then_some(tokens)).sum()
    }

    pub fn checkpoint_bytes(&self, tokens: usize) -> u64 {
        self.cache_bytes(|window| Some(tokens.min(window? - 1))).sum::<u64>()
            + self.recurrent_bytes()
    }

    /// What restoring holds beside the state: one layer of a block or of a checkpoint.
    pub fn restore_bytes(&self, block: usize, tokens: usize) -> u64 {
        self.cache_bytes(|window| Some(window.map_or(block, |window| tokens.min(window))))
            .max()
            .unwrap_or(0)
    }

    /// The temporaries of a block's two halves, for one sequence's `tokens`.
    pub(crate) fn piece_bytes(&self, layer: &LayerSpec, tokens: usize) -> [u64; 2] {
        let (hidden, count, element) =
            (self.spec.hidden as u64, tokens as u64, self.device.element);
        let mixing = match &layer.mixer {
            MixerSpec::Attention(attention) => {
                let by_table = self.spec.ropes[attention.rope].has_axes();
                count * attention.heads.temporary_bytes(element, by_table)
            }
            MixerSpec::Delta(delta) => delta.temporary_bytes(count, element),
        };
        let (inner, routed) = layer.feed_forward.widths();
        let gate = self.spec.per_layer_inputs.map_or(0, |inputs| 2 * inputs.width as u64 + hidden);
        let residual = 3 * hidden;
        [
            mixing + count * residual * element,
            count * (3 * inner + 3 * routed * hidden + gate + residual) * element,
        ]
    }

    /// What one step holds beside the state and the logits, to run `tokens` after `past` earlier ones.
    pub fn step_bytes(&self, tokens: usize, past: usize) -> u64 {
        let layers = self.spec.layers.iter().map(|layer| {
            let [mixing, feeding] = self.piece_bytes(layer, tokens);
            let scores = match &layer.mixer {
                MixerSpec::Attention(attention) => {
                    attention.shape(tokens, past).excess_score_bytes(self.device)
                }
                MixerSpec::Delta(_) => 0,
            };
            feeding.max(mixing + scores)
        });
        let masks = self
            .spec
            .attention_layers()
            .filter(|layer| layer.window.is_some())
            .map(|layer| layer.shape(tokens, past));
        let mask = masks.map(|shape| shape.queries * shape.keys).max().unwrap_or(0);
        let per_token = self.spec.hidden as u64 + self.per_layer_width();
        layers.max().unwrap_or(0).max(self.embedding_bytes(tokens))
            + mask
            + tokens as u64 * per_token * self.device.element
    }

    fn per_layer_width(&self) -> u64 {
        self.spec
            .per_layer_inputs
            .map_or(0, |inputs| inputs.width as u64 * self.spec.layers.len() as u64)
    }

    /// The temporaries before the first block.
    pub(crate) fn embedding_bytes(&self, tokens: usize) -> u64 {
        2 * tokens as u64 * (self.spec.hidden as u64 + self.per_layer_width()) * self.device.element
    }

    /// One row of logits in float32.
    pub fn logits_bytes(&self) -> u64 {
        4 * self.spec.vocabulary as u64
    }

    /// How many tokens take about a second after `past` earlier ones, with temporaries of at most
    /// twice the device's run-ahead.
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
        let pieces =
            self.spec.layers.iter().flat_map(|layer| self.piece_bytes(layer, Self::MAX_CHUNK));
        let per_token = pieces.max().unwrap_or(0).div_ceil(Self::MAX_CHUNK as u64);
        let tokens = tokens.min((2 * self.device.run_ahead_bytes() / per_token.max(1)) as usize);
        // A power of two fills the tiles of matrix kernels.
        1 << tokens.clamp(self.device.efficient_chunk(), Self::MAX_CHUNK).ilog2()
    }
}
