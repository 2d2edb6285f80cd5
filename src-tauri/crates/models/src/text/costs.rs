//! What a language model's work costs in memory and time, from its shapes alone.

use std::sync::Arc;

use super::layout::{Layout, TrackSpec};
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
        Self { layout: Arc::new(spec.layout_of(spec.layers.len())), spec, device }
    }

    /// What the model costs on a Mac in half precision, whatever this machine is.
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

    /// Whether some of a sequence's state holds only for the position where it is.
    pub fn needs_checkpoints(&self) -> bool {
        self.recurrent_bytes() > 0 || self.layout.tracks.iter().any(|track| track.window.is_some())
    }

    fn recurrent_bytes(&self) -> u64 {
        let elements = |shape: &[i32]| shape.iter().map(|&size| size as u64).product::<u64>();
        self.layout.memories.iter().map(|shape| 4 * elements(shape)).sum::<u64>()
            + self
                .layout
                .recents
                .iter()
                .map(|shape| self.device.element * elements(shape))
                .sum::<u64>()
    }

    /// Of the tracks for which `slots` gives a count.
    fn track_bytes(
        &self,
        slots: impl Fn(&TrackSpec) -> Option<usize>,
    ) -> impl Iterator<Item = u64> {
        self.layout.tracks.iter().filter_map(move |track| {
            Some(slots(track)? as u64 * track.elements_per_token() * self.device.element)
        })
    }

    /// A sequence's state once `length` tokens have come, at most `chunk` at a time.
    pub fn state_bytes(&self, length: usize, chunk: usize) -> u64 {
        self.track_bytes(|track| Some(track.capacity(length, chunk))).sum::<u64>()
            + self.recurrent_bytes()
    }

    /// What is held beside the state while it goes from room for `from` tokens to room for `to`:
    /// one track's old buffer. A window may move at any step, in each submission.
    pub fn growth_bytes(&self, from: usize, to: usize, chunk: usize) -> u64 {
        let slots = |track: &TrackSpec| {
            let (old, new) = (track.capacity(from, chunk), track.capacity(to, chunk));
            let at_once = if track.window.is_some() { self.device.submissions() } else { 1 };
            (track.window.is_some() || new > old).then_some(new * at_once as usize)
        };
        self.track_bytes(slots).max().unwrap_or(0)
    }

    pub fn block_bytes(&self, tokens: usize) -> u64 {
        self.track_bytes(|track| track.window.is_none().then_some(tokens)).sum()
    }

    pub fn checkpoint_bytes(&self, tokens: usize) -> u64 {
        self.track_bytes(|track| Some(tokens.min(track.window? - 1))).sum::<u64>()
            + self.recurrent_bytes()
    }

    /// What restoring holds beside the state: one track of a block or of a checkpoint.
    pub fn restore_bytes(&self, block: usize, tokens: usize) -> u64 {
        self.track_bytes(|track| Some(track.window.map_or(block, |window| tokens.min(window))))
            .max()
            .unwrap_or(0)
    }

    /// What a tentative step of `tokens` keeps, so that it can be taken back.
    pub fn undo_bytes(&self, tokens: usize) -> u64 {
        let inputs = self.spec.delta_layers().map(|delta| delta.bytes_per_token(self.device));
        let rows =
            self.layout.recents.iter().map(|&[_, channels]| channels as u64 * self.device.element);
        self.recurrent_bytes() + tokens as u64 * inputs.chain(rows).sum::<u64>()
    }

    /// What the delta rule holds for `tokens`, in one layer.
    pub(crate) fn rule_bytes(&self, tokens: usize) -> u64 {
        self.spec
            .delta_layers()
            .map(|delta| delta.run_bytes(tokens as u64, self.device))
            .max()
            .unwrap_or(0)
    }

    /// For each token, around either half of a block.
    fn residual_bytes(&self) -> u64 {
        let (hidden, norms) = (
            self.spec.hidden as u64,
            self.device.norm_copies() * (1 + u64::from(self.spec.sandwich_norms)),
        );
        self.spec.streams.map_or((1 + norms) * hidden * self.device.element, |streams| {
            streams.temporary_bytes(hidden, self.device)
        })
    }

    /// Of all the residual streams of one token.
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

    /// The temporaries of a block's first half, for one sequence's `tokens`.
    pub(crate) fn mixing_bytes(&self, layer: &LayerSpec, tokens: usize) -> u64 {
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

    /// The same for its second half.
    pub(crate) fn feeding_bytes(&self, layer: &LayerSpec, tokens: usize) -> u64 {
        let (hidden, (inner, routed)) = (self.spec.hidden as u64, layer.feed_forward.widths());
        let gate = self.spec.per_layer_inputs.map_or(0, |inputs| 2 * inputs.width as u64 + hidden);
        self.widening_bytes(layer)
            + tokens as u64
                * ((self.spec.gating().copies() * inner + 3 * routed * hidden + gate)
                    * self.device.element
                    + self.residual_bytes())
    }

    /// Standing in for Metal, the CPU back end widens a half-precision stack of experts to gather from it.
    fn widening_bytes(&self, layer: &LayerSpec) -> u64 {
        let (FeedForwardSpec::Routed { experts, .. } | FeedForwardSpec::Both { experts, .. }) =
            layer.feed_forward
        else {
            return 0;
        };
        let is_widened = self.device.kind == DeviceKind::MetalOnCpu && self.device.element == 2;
        u64::from(is_widened)
            * 12
            * experts.count as u64
            * experts.inner as u64
            * self.spec.hidden as u64
    }

    /// What one step holds beside the state and the logits, to run `tokens` after `past` earlier ones.
    pub fn step_bytes(&self, tokens: usize, past: usize) -> u64 {
        let mixing = |layer: &LayerSpec| {
            let scores = match &layer.mixer {
                MixerSpec::Attention(attention) => {
                    let choosing = |index: crate::layers::IndexSpec| {
                        index.choosing_bytes(
                            &attention.heads,
                            tokens as u64,
                            (past + tokens) as u64,
                        )
                    };
                    attention.shape(tokens, past).excess_score_bytes(self.device)
                        + attention.index.map_or(0, choosing)
                }
                MixerSpec::Delta(delta) => {
                    let run = delta.tokens_at_once(self.device).min(tokens as u64);
                    self.device.excess(delta.run_bytes(run, self.device))
                }
                MixerSpec::Convolution { .. } => 0,
            };
            self.mixing_bytes(layer, tokens) + scores
        };
        let most = |bytes: &dyn Fn(&LayerSpec) -> u64| {
            self.spec.layers.iter().map(bytes).max().unwrap_or(0)
        };
        let pieces = self.device.peak_of([
            most(&mixing),
            most(&|layer| self.feeding_bytes(layer, tokens)),
            most(&|layer| self.ngram_bytes(layer, tokens)),
            self.embedding_bytes(tokens),
        ]);
        let mask = |is_windowed: bool| {
            let mut masked = self.spec.attention_layers().filter(|layer| {
                layer.window.is_some() == is_windowed && (is_windowed || layer.two_way_images)
            });
            masked
                .next()
                .map(|layer| layer.shape(tokens, past))
                .map_or(0, |shape| shape.queries * shape.keys)
        };
        let per_token = self.streams_width() + self.per_layer_width();
        // On Metal any step can be taken back, so the recurrent state before it stays alive.
        let bookmark = if self.device.is_metal() { self.recurrent_bytes() } else { 0 };
        pieces * if self.device.widens_products { 3 } else { 1 }
            + bookmark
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

    /// Of what a draft head reads.
    pub fn hidden_bytes(&self, tokens: usize) -> u64 {
        let is_raw = matches!(self.spec.streams, Some(StreamsSpec::Gated { .. }));
        tokens as u64
            * self.device.element
            * if is_raw { self.streams_width() } else { self.spec.hidden as u64 }
    }

    /// The most guesses that one step checks. On Metal, more would leave the fused attention kernel.
    pub fn most_guesses(&self) -> usize {
        let keeps_kernel = |guesses: &usize| {
            let is_fused = |layer: &SelfAttention, tokens| {
                layer.shape(tokens, 0).is_fused(self.device.is_metal())
            };
            self.spec
                .attention_layers()
                .all(|layer| is_fused(layer, 1 + guesses) || !is_fused(layer, 1))
        };
        (1..=7).rfind(keeps_kernel).unwrap_or(1)
    }

    /// One row of logits in float32.
    pub fn logits_bytes(&self) -> u64 {
        4 * self.spec.vocabulary as u64
    }

    /// The largest prefill chunk after `past` earlier tokens. Metal can stop between layers, so it
    /// takes the most. On a CPU it is about a second of work, with temporaries of at most twice the
    /// working room.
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
                    4 * hidden * delta.channels() as u64 + 8 * delta.memory_elements()
                }
            };
            mixing + 6 * hidden * layer.feed_forward.widths().0
        });
        let tokens = (self.device.flops_per_step() / layers.sum::<u64>().max(1)) as usize;
        let pieces = self.spec.layers.iter().flat_map(|layer| {
            [self.mixing_bytes(layer, Self::MAX_CHUNK), self.feeding_bytes(layer, Self::MAX_CHUNK)]
        });
        let per_token = (pieces.max().unwrap_or(0) + self.rule_bytes(Self::MAX_CHUNK))
            .div_ceil(Self::MAX_CHUNK as u64);
        let tokens = tokens.min((2 * self.device.working_room() / per_token.max(1)) as usize);
        // A power of two fills the tiles of matrix kernels.
        1 << tokens.clamp(MIN_CPU_CHUNK, Self::MAX_CHUNK).ilog2()
    }
}
