//! A language model's memory and time estimates, from its shapes alone.

mod state;

use std::sync::Arc;

use super::layout::Layout;
use super::{DecoderSpec, FeedForwardSpec, LayerSpec, MixerSpec, SelfAttention};
use crate::device::{AttentionShape, Device, DeviceKind};
use crate::layers::{NgramSpec, StreamsSpec};

/// Below this many tokens, a prefill on the CPU mostly waits for the weights to be read.
const MIN_CPU_CHUNK: usize = 4;

#[derive(Debug, Clone)]
pub struct TextCosts {
    spec: Arc<DecoderSpec>,
    layout: Arc<Layout>,
    pub(crate) device: Device,
}

impl SelfAttention {
    fn shape(&self, tokens: usize, past: usize) -> AttentionShape {
        let visible = self.window.map_or(past, |window| past.min(window - 1));
        self.heads.shape(tokens as u64, (visible + tokens) as u64)
    }
}

impl FeedForwardSpec {
    /// The total intermediate size for one token, and how many experts it is routed to.
    fn widths(&self) -> (u64, u64) {
        let (dense, experts) = match *self {
            Self::Dense { intermediate } => (intermediate, None),
            Self::Routed { experts, shared_intermediate, .. } => {
                (shared_intermediate.unwrap_or(0), Some(experts))
            }
            Self::Both { intermediate, experts } => (intermediate, Some(experts)),
        };
        let (top_k, intermediate) =
            experts.map_or((0, 0), |experts| (experts.top_k as u64, experts.intermediate as u64));
        (dense as u64 + top_k * intermediate, top_k)
    }
}

impl TextCosts {
    /// The most tokens in one step.
    pub const MAX_CHUNK: usize = 2048;

    pub(crate) fn new(spec: Arc<DecoderSpec>, device: Device) -> Self {
        Self { layout: Arc::new(spec.layout_of(spec.layers.len())), spec, device }
    }

    /// The estimates for Metal in half precision, on any machine.
    pub fn on_metal(spec: Arc<DecoderSpec>) -> Self {
        Self::new(spec, Device::METAL)
    }

    /// Whether a step is left running on the device while the next is built.
    pub fn overlaps_steps(&self) -> bool {
        self.device.is_metal()
    }

    pub fn spec(&self) -> &DecoderSpec {
        &self.spec
    }

    pub(crate) fn shared_spec(&self) -> Arc<DecoderSpec> {
        self.spec.clone()
    }

    pub(crate) fn layout(&self) -> &Layout {
        &self.layout
    }

    /// The delta rule's temporaries for `tokens`, in one layer.
    pub(crate) fn delta_rule_bytes(&self, tokens: usize) -> u64 {
        self.spec
            .delta_layers()
            .map(|delta| delta.run_bytes(tokens as u64, self.device))
            .max()
            .unwrap_or(0)
    }

    /// One token's temporaries for the norms and the residual connection around half a block.
    fn residual_bytes(&self) -> u64 {
        let (hidden, norms) = (
            self.spec.hidden as u64,
            self.device.norm_copies() * (1 + u64::from(self.spec.sandwich_norms)),
        );
        self.spec.streams.map_or((1 + norms) * hidden * self.device.element, |streams| {
            streams.temporary_bytes(hidden, self.device)
        })
    }

    /// The width of all residual streams together.
    fn streams_width(&self) -> u64 {
        self.spec.hidden as u64 * self.spec.stream_count() as u64
    }

    /// The temporaries of a block's n-gram layer. The table itself takes no memory.
    pub(crate) fn ngram_bytes(&self, layer: &LayerSpec, tokens: usize) -> u64 {
        let each = |ngrams: NgramSpec| {
            (3 * self.device.norm_copies() + 6) * self.streams_width() + 2 * ngrams.width as u64
        };
        layer.ngrams.map_or(0, each) * tokens as u64 * self.device.element
    }

    /// The temporaries of a block's attention or other mixer, for one sequence's `tokens`.
    pub(crate) fn mixer_bytes(&self, layer: &LayerSpec, tokens: usize) -> u64 {
        let count = tokens as u64;
        count * self.residual_bytes()
            + match &layer.mixer {
                MixerSpec::Attention(attention) => {
                    let around = attention
                        .latent
                        .map_or(0, |latent| latent.temporary_elements(&attention.heads))
                        * self.device.element;
                    count
                        * (attention.heads.temporary_bytes(self.device, attention.latent.is_none())
                            + around
                            + attention.index.map_or(0, |index| index.bytes_per_token()))
                }
                MixerSpec::Convolution { kernel, .. } => {
                    count
                        * (8 + self.device.convolution_copies(*kernel))
                        * self.spec.hidden as u64
                        * self.device.element
                }
                MixerSpec::Delta(delta) => count * delta.bytes_per_token(self.device),
            }
    }

    /// The temporaries of a block's feed-forward layer, for one sequence's `tokens`.
    pub(crate) fn feed_forward_bytes(&self, layer: &LayerSpec, tokens: usize) -> u64 {
        let (hidden, (intermediate, routed)) =
            (self.spec.hidden as u64, layer.feed_forward.widths());
        let gate = self.spec.per_layer_inputs.map_or(0, |inputs| 2 * inputs.width as u64 + hidden);
        self.upcast_bytes(layer)
            + tokens as u64
                * ((self.spec.gating().copies() * intermediate + 3 * routed * hidden + gate)
                    * self.device.element
                    + self.residual_bytes())
    }

    /// When it emulates Metal, the CPU back end copies half-precision experts to float32.
    fn upcast_bytes(&self, layer: &LayerSpec) -> u64 {
        let (FeedForwardSpec::Routed { experts, .. } | FeedForwardSpec::Both { experts, .. }) =
            layer.feed_forward
        else {
            return 0;
        };
        let is_upcast = self.device.kind == DeviceKind::MetalOnCpu && self.device.element == 2;
        u64::from(is_upcast)
            * 12
            * experts.count as u64
            * experts.intermediate as u64
            * self.spec.hidden as u64
    }

    /// The temporaries of running `tokens` after `past` earlier ones, without the state and the
    /// logits.
    pub fn step_bytes(&self, tokens: usize, past: usize) -> u64 {
        let mixing = |layer: &LayerSpec| {
            let scores = match &layer.mixer {
                MixerSpec::Attention(attention) => {
                    let selection = |index: crate::layers::IndexSpec| {
                        index.selection_bytes(
                            &attention.heads,
                            tokens as u64,
                            (past + tokens) as u64,
                        )
                    };
                    attention.shape(tokens, past).excess_score_bytes(self.device)
                        + attention.index.map_or(0, selection)
                }
                MixerSpec::Delta(delta) => {
                    let run = delta.tokens_at_once(self.device).min(tokens as u64);
                    self.device.excess(delta.run_bytes(run, self.device))
                }
                MixerSpec::Convolution { .. } => 0,
            };
            self.mixer_bytes(layer, tokens) + scores
        };
        let most = |bytes: &dyn Fn(&LayerSpec) -> u64| {
            self.spec.layers.iter().map(bytes).max().unwrap_or(0)
        };
        let pieces = self.device.peak_of([
            most(&mixing),
            most(&|layer| self.feed_forward_bytes(layer, tokens)),
            most(&|layer| self.ngram_bytes(layer, tokens)),
            self.embedding_bytes(tokens),
        ]);
        let mask = |is_windowed: bool| {
            let mut masked = self.spec.attention_layers().filter(|layer| {
                layer.window.is_some() == is_windowed && (is_windowed || layer.bidirectional_images)
            });
            masked
                .next()
                .map(|layer| layer.shape(tokens, past))
                .map_or(0, |shape| shape.queries * shape.keys)
        };
        let per_token = self.streams_width() + self.per_layer_width();
        // On Metal any step can be rolled back, so the recurrent state before it stays alive.
        let savepoint = if self.device.is_metal() { self.recurrent_bytes() } else { 0 };
        pieces * if self.device.upcasts_matmuls { 3 } else { 1 }
            + savepoint
            + mask(true)
            + mask(false)
            + tokens as u64 * per_token * self.device.element
    }

    fn per_layer_width(&self) -> u64 {
        self.spec
            .per_layer_inputs
            .map_or(0, |inputs| inputs.width as u64 * self.spec.layers.len() as u64)
    }

    /// The temporaries before the first block.
    pub(crate) fn embedding_bytes(&self, tokens: usize) -> u64 {
        2 * tokens as u64 * (self.streams_width() + self.per_layer_width()) * self.device.element
    }

    /// The size of the hidden states that an MTP head takes for `tokens`.
    pub fn hidden_bytes(&self, tokens: usize) -> u64 {
        let is_raw = matches!(self.spec.streams, Some(StreamsSpec::Gated { .. }));
        tokens as u64
            * self.device.element
            * if is_raw { self.streams_width() } else { self.spec.hidden as u64 }
    }

    /// The most draft tokens that one step verifies. On Metal, more would make attention unfused.
    pub fn max_draft_tokens(&self) -> usize {
        let keeps_kernel = |draft_tokens: &usize| {
            let is_fused = |layer: &SelfAttention, tokens| {
                layer.shape(tokens, 0).is_fused(self.device.is_metal())
            };
            self.spec
                .attention_layers()
                .all(|layer| is_fused(layer, 1 + draft_tokens) || !is_fused(layer, 1))
        };
        (1..=7).rfind(keeps_kernel).unwrap_or(1)
    }

    /// One row of logits in float32.
    pub fn logits_bytes(&self) -> u64 {
        4 * self.spec.vocabulary as u64
    }

    /// The largest prefill chunk after `past` earlier tokens. On Metal a step can be cancelled
    /// between layers, so it is [`Self::MAX_CHUNK`]. On the CPU it is about a second of work, with
    /// temporaries of at most twice the working room.
    pub fn chunk_tokens(&self, past: usize) -> usize {
        if self.device.is_metal() {
            return Self::MAX_CHUNK;
        }
        let hidden = self.spec.hidden as u64;
        let layers = self.spec.layers.iter().map(|layer| {
            let mixing = match &layer.mixer {
                MixerSpec::Attention(attention) => {
                    2 * hidden * attention.heads.width() + attention.shape(1, past).flops()
                }
                MixerSpec::Convolution { .. } => 8 * hidden * hidden,
                MixerSpec::Delta(delta) => {
                    4 * hidden * delta.channels() as u64 + 8 * delta.state_elements()
                }
            };
            mixing + 6 * hidden * layer.feed_forward.widths().0
        });
        let tokens = (self.device.flops_per_step() / layers.sum::<u64>().max(1)) as usize;
        let pieces = self.spec.layers.iter().flat_map(|layer| {
            [
                self.mixer_bytes(layer, Self::MAX_CHUNK),
                self.feed_forward_bytes(layer, Self::MAX_CHUNK),
            ]
        });
        let per_token = (pieces.max().unwrap_or(0) + self.delta_rule_bytes(Self::MAX_CHUNK))
            .div_ceil(Self::MAX_CHUNK as u64);
        let tokens = tokens.min((2 * self.device.working_room() / per_token.max(1)) as usize);
        // A power of two fills the tiles of matrix kernels.
        1 << tokens.clamp(MIN_CPU_CHUNK, Self::MAX_CHUNK).ilog2()
    }
}
