//! A language model's memory and time estimates. Each layer estimates itself, and they are put
//! together here.

mod state;

use std::sync::Arc;

use super::layout::Layout;
use super::{DecoderSpec, KvBits, LayerSpec, SelfAttention};
use crate::device::Device;
use crate::layers::StreamsSpec;

/// Below this many tokens, a prefill on the CPU mostly waits for the weights to be read.
const MIN_CPU_CHUNK: usize = 4;
/// A stage's input and its output, each as an array and as bytes on the network.
const STAGE_COPIES: u64 = 4;

#[derive(Debug, Clone)]
pub struct TextCosts {
    spec: Arc<DecoderSpec>,
    layout: Arc<Layout>,
    needs_checkpoints: bool,
    kv_bits: Option<KvBits>,
    pub(crate) device: Device,
}

impl TextCosts {
    /// The most tokens in one step.
    pub const MAX_CHUNK: usize = 2048;

    pub(crate) fn new(spec: Arc<DecoderSpec>, device: Device) -> Self {
        let layout = Arc::new(spec.layout_of(spec.own_layers().end));
        let needs_checkpoints = !spec.layout_in(0..spec.layers.len()).can_be_sliced();
        Self { layout, needs_checkpoints, spec, kv_bits: None, device }
    }

    /// The estimates for sequences whose KV cache is quantized to this width.
    pub fn with_kv_bits(&self, kv_bits: Option<KvBits>) -> Self {
        Self { kv_bits, ..self.clone() }
    }

    pub fn kv_bits(&self) -> Option<KvBits> {
        self.kv_bits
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
            .recurrences()
            .map(|delta| delta.run_bytes(tokens as u64, self.device))
            .max()
            .unwrap_or(0)
    }

    /// The width of all residual streams together.
    pub(super) fn streams_width(&self) -> u64 {
        self.spec.hidden as u64 * self.spec.stream_count() as u64
    }

    /// The temporaries of running `tokens` after `past` earlier ones, without the state and the
    /// logits.
    pub fn step_bytes(&self, tokens: usize, past: usize) -> u64 {
        let mixing = |layer: &LayerSpec| {
            layer.mixer_bytes(self, tokens)
                + layer.mixer.kind().map_or(0, |mixer| mixer.excess_bytes(self, tokens, past))
        };
        let most = |bytes: &dyn Fn(&LayerSpec) -> u64| {
            self.spec.layers.iter().map(bytes).max().unwrap_or(0)
        };
        let pieces = self.device.peak_of([
            most(&mixing),
            most(&|layer| layer.feed_forward_bytes(self, tokens)),
            most(&|layer| layer.ngram_bytes(self, tokens)),
            self.embedding_bytes(tokens),
        ]);
        let mask = |is_windowed: bool| {
            let mut masked = self.spec.attention_layers().filter(|layer| {
                layer.window.is_some() == is_windowed && (is_windowed || layer.bidirectional_images)
            });
            masked
                .next()
                .map(|layer| layer.shape(tokens, past, None))
                .map_or(0, |shape| shape.queries * shape.keys)
        };
        let copies = if self.spec.stage.is_some() { STAGE_COPIES } else { 1 };
        let per_token = copies * self.activation_width();
        // On Metal any step can be rolled back, so the recurrent state before it stays alive.
        let savepoint = if self.device.is_metal() { self.recurrent_bytes() } else { 0 };
        pieces * if self.device.upcasts_matmuls { 3 } else { 1 }
            + savepoint
            + mask(true)
            + mask(false)
            + tokens as u64 * per_token * self.device.element
    }

    /// What a token carries from one block to the next.
    pub(super) fn activation_width(&self) -> u64 {
        self.streams_width() + self.per_layer_width()
    }

    fn per_layer_width(&self) -> u64 {
        self.spec
            .per_layer_inputs
            .map_or(0, |inputs| inputs.width as u64 * self.spec.layers.len() as u64)
    }

    /// The temporaries before the first block.
    pub(crate) fn embedding_bytes(&self, tokens: usize) -> u64 {
        2 * tokens as u64 * self.activation_width() * self.device.element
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
                layer.shape(tokens, 0, self.kv_bits).is_fused(self.device.is_metal())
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
        let layers =
            self.spec.layers.iter().map(|layer| layer.flops(self.spec.hidden as u64, past));
        let tokens = (self.device.flops_per_step() / layers.sum::<u64>().max(1)) as usize;
        let pieces = self.spec.layers.iter().flat_map(|layer| {
            [
                layer.mixer_bytes(self, Self::MAX_CHUNK),
                layer.feed_forward_bytes(self, Self::MAX_CHUNK),
            ]
        });
        let per_token = (pieces.max().unwrap_or(0) + self.delta_rule_bytes(Self::MAX_CHUNK))
            .div_ceil(Self::MAX_CHUNK as u64);
        let tokens = tokens.min((2 * self.device.working_room() / per_token.max(1)) as usize);
        // A power of two fills the tiles of matrix kernels.
        1 << tokens.clamp(MIN_CPU_CHUNK, Self::MAX_CHUNK).ilog2()
    }
}
