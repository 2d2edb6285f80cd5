//! A language model as plain numbers. Families fill this in from their configs.

use std::ops::Range;

use mlx_rs::Dtype;

use super::layout::Layout;
use super::{FeedForwardSpec, LayerSpec, MixerSpec, SelfAttention};
use crate::layers::{DeltaSpec, Gating, RopeSpec, StreamsSpec};
use crate::weights::Aliases;

#[derive(Debug, Clone)]
pub struct DecoderSpec {
    pub hidden: i32,
    pub vocabulary: i32,
    pub context_window: usize,
    pub(crate) layers: Vec<LayerSpec>,
    pub(crate) ropes: Vec<RopeSpec>,
    pub(crate) eps: f32,
    pub(crate) gating: Gating,
    /// Whether the query, key and value projections have biases, and whether the output projection
    /// does.
    pub(crate) attention_biases: [bool; 2],
    pub(crate) mlp_bias: bool,
    /// The embedding table is also the output head.
    pub(crate) tied: bool,
    /// Use the embedding table as the output head if the checkpoint stores none.
    pub(crate) tied_if_headless: bool,
    pub(crate) norm_offset: NormOffset,
    pub(crate) streams: Option<StreamsSpec>,
    pub(crate) aliases: Aliases,
    pub(crate) sandwich_norms: bool,
    /// The residual stream overflows float16, so it is scaled in that type. This needs sandwich
    /// norms.
    pub(crate) has_large_residual: bool,
    /// Each layer's output is multiplied by a stored number.
    pub(crate) layer_scalars: bool,
    pub(crate) embedding_scale: Option<f32>,
    pub(crate) logit_softcap: Option<f32>,
    pub(crate) per_layer_inputs: Option<PerLayerSpec>,
    /// The token whose embedding is looked up at an image's positions.
    pub(crate) padding_token: u32,
    /// The layers of the MTP head that the config declares.
    pub(crate) mtp_layers: Vec<LayerSpec>,
    /// The MTP head is stored as one more layer, has one residual stream, and ignores its first
    /// token's embedding.
    pub(crate) mtp_is_extra_layer: bool,
    /// The experts stay on disk, and are read as they are chosen.
    pub(crate) streams_experts: bool,
    /// The layers that this Mac runs, if the model is split over several.
    pub(crate) stage: Option<Range<usize>>,
}

/// Whether the checkpoint stores each RMS norm's weight minus one.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum NormOffset {
    Never,
    /// Only in the original checkpoint. A conversion for MLX adds the one, and also transposes the
    /// convolutions, which is how it is recognised.
    UntilConverted,
    Always,
    /// In some conversions and not in others, with nothing but the values to tell them apart.
    ByValue,
}

impl LayerSpec {
    /// The earlier layer whose KV cache it reads.
    fn kv_source(&self) -> Option<usize> {
        if let MixerSpec::Attention(attention) = self.mixer {
            attention.shares_kv_with
        } else {
            None
        }
    }
}

/// A second, small embedding of each token for each layer.
#[derive(Debug, Clone, Copy)]
pub(crate) struct PerLayerSpec {
    pub width: i32,
    pub vocabulary: i32,
}

impl DecoderSpec {
    pub fn layer_count(&self) -> usize {
        self.layers.len()
    }

    pub(crate) fn own_layers(&self) -> Range<usize> {
        self.stage.clone().unwrap_or(0..self.layers.len())
    }

    /// Whether a stage may begin at this layer. Layers that share a KV cache stay together, and so do
    /// those that run only for tokens that need an output.
    pub(crate) fn can_cut_before(&self, layer: usize) -> bool {
        (1..=self.last_stateful_layer()).contains(&layer)
            && self.layers[layer..].iter().filter_map(LayerSpec::kv_source).all(|own| own >= layer)
    }

    pub fn has_experts(&self) -> bool {
        self.layers.iter().any(|layer| {
            matches!(layer.feed_forward, FeedForwardSpec::Routed(_) | FeedForwardSpec::Parallel(_))
        })
    }

    /// Whether a prefill chunk must hold an image whole.
    pub fn keeps_images_whole(&self) -> bool {
        self.attention_layers().any(|attention| attention.bidirectional_images)
    }

    pub(crate) fn mtp_spec(&self) -> Option<Self> {
        let streams = self.streams.filter(|_| !self.mtp_is_extra_layer);
        (!self.mtp_layers.is_empty()).then(|| Self {
            layers: self.mtp_layers.clone(),
            streams,
            ..self.clone()
        })
    }

    /// Whether the residual stream is multiplied by [`crate::layers::RESIDUAL_SCALE`].
    pub(crate) fn scales_residual(&self, dtype: Dtype) -> bool {
        self.has_large_residual && dtype == Dtype::Float16
    }

    pub(crate) fn stream_count(&self) -> i32 {
        self.streams.map_or(1, StreamsSpec::count)
    }

    /// The number of token ids that every embedding table covers.
    pub fn embedding_rows(&self) -> u32 {
        self.per_layer_inputs.map_or(i32::MAX, |inputs| inputs.vocabulary).min(self.vocabulary)
            as u32
    }

    /// The state that this Mac keeps for the first `layers`.
    pub(crate) fn layout_of(&self, layers: usize) -> Layout {
        self.layout_in(self.own_layers().start..layers)
    }

    pub(crate) fn layout_in(&self, layers: Range<usize>) -> Layout {
        let mut layout = Layout::default();
        for layer in &self.layers[layers] {
            if let Some(mixer) = layer.mixer.kind() {
                mixer.add_state(&mut layout, self);
            }
            layout.conv_states.extend(
                layer
                    .ngrams
                    .map(|ngrams| [ngrams.conv_context(), self.stream_count() * self.hidden]),
            );
        }
        layout
    }

    /// The last layer that keeps any state. From there on, only tokens that need an output are
    /// computed.
    pub(crate) fn last_stateful_layer(&self) -> usize {
        let keeps_state = |own: &LayerSpec| own.mixer.kind().is_some() && own.kv_source().is_none();
        self.layers.iter().rposition(keeps_state).unwrap_or(0)
    }

    /// Whether prefill may skip those outputs. The last stateful layer then runs twice. Sparse
    /// attention would read its cache in between, and the second write would have to copy it.
    pub(crate) fn skips_unwanted_outputs(&self) -> bool {
        match self.layers[self.last_stateful_layer()].mixer {
            MixerSpec::Attention(attention) => attention.index.is_none(),
            _ => true,
        }
    }

    /// The layer at which a decode step's second submission starts. The next step's first
    /// submission runs beside it, and could not write in place to a KV cache that these layers
    /// share.
    pub(crate) fn second_half(&self) -> usize {
        self.layers.iter().filter_map(LayerSpec::kv_source).fold(self.layers.len() / 2, usize::min)
    }

    /// Whether the host must know a token's id to run it, as n-gram layers need.
    pub fn reads_tokens_on_host(&self) -> bool {
        self.layers.iter().any(|layer| layer.ngrams.is_some())
    }

    pub(crate) fn attention_layers(&self) -> impl Iterator<Item = &SelfAttention> {
        self.layers.iter().filter_map(|layer| match &layer.mixer {
            MixerSpec::Attention(attention) => Some(attention),
            _ => None,
        })
    }

    pub(crate) fn recurrences(&self) -> impl Iterator<Item = &DeltaSpec> {
        self.layers.iter().filter_map(|layer| layer.mixer.kind()?.recurrence())
    }

    pub(crate) fn has_image_axes(&self) -> bool {
        self.ropes.iter().any(RopeSpec::has_axes)
    }
}
