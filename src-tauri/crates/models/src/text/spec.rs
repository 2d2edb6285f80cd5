//! A language model as plain numbers. Families fill this in from their configs.

use mlx_rs::Dtype;

use super::layout::{Layout, TrackSpec};
use crate::layers::{
    Activation, AttentionSpec, DeltaSpec, ExpertsSpec, Gating, IndexSpec, LatentSpec, NgramSpec,
    RopeSpec, Scoring, StreamsSpec,
};
use crate::weights::Aliases;

#[derive(Debug, Clone)]
pub struct DecoderSpec {
    pub hidden: i32,
    pub vocabulary: i32,
    pub context_window: usize,
    pub(crate) layers: Vec<LayerSpec>,
    pub(crate) ropes: Vec<RopeSpec>,
    pub(crate) eps: f32,
    pub(crate) activation: Activation,
    pub(crate) activation_limit: Option<f32>,
    /// On the way into attention, and on the way out.
    pub(crate) attention_biases: [bool; 2],
    pub(crate) mlp_bias: bool,
    /// The embedding table is also the output head.
    pub(crate) tied: bool,
    /// Some part of the config says so, which settles it if no head is stored.
    pub(crate) tied_if_headless: bool,
    pub(crate) norm_offset: NormOffset,
    pub(crate) streams: Option<StreamsSpec>,
    pub(crate) aliases: Aliases,
    pub(crate) sandwich_norms: bool,
    /// Its residual stream outgrows float16. Only the norms of a sandwich may read and write it.
    pub(crate) has_large_residual: bool,
    /// Each layer's output is multiplied by a stored number.
    pub(crate) layer_scalars: bool,
    pub(crate) embedding_scale: Option<f32>,
    pub(crate) logit_cap: Option<f32>,
    pub(crate) per_layer_inputs: Option<PerLayerSpec>,
    /// What is looked up where an image's features go.
    pub(crate) padding_token: u32,
    /// The layers of the MTP head that the config declares.
    pub(crate) draft_layers: Vec<LayerSpec>,
    /// That head is stored as one more layer, has one residual stream, and ignores its first token.
    pub(crate) draft_head_is_a_layer: bool,
}

/// Whether the file holds each RMS norm's weight less one.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum NormOffset {
    Never,
    /// Until a converter rewrites them, along with the convolutions.
    UntilConverted,
    Always,
}

#[derive(Debug, Clone, Copy)]
pub(crate) struct LayerSpec {
    pub mixer: MixerSpec,
    pub feed_forward: FeedForwardSpec,
    pub ngrams: Option<NgramSpec>,
}

impl LayerSpec {
    /// The earlier layer whose KV cache it reads.
    fn lender(&self) -> Option<usize> {
        if let MixerSpec::Attention(attention) = self.mixer { attention.borrows_from } else { None }
    }
}

/// What carries information between tokens.
#[derive(Debug, Clone, Copy)]
pub(crate) enum MixerSpec {
    Attention(SelfAttention),
    Delta(DeltaSpec),
    Convolution { kernel: i32, has_bias: bool },
}

#[derive(Debug, Clone, Copy)]
pub(crate) struct SelfAttention {
    pub heads: AttentionSpec,
    /// An index into the decoder's ropes.
    pub rope: usize,
    pub window: Option<usize>,
    /// The earlier layer whose keys and values this one reads.
    pub borrows_from: Option<usize>,
    /// The tokens of an image all see each other.
    pub two_way_images: bool,
    pub latent: Option<LatentSpec>,
    pub index: Option<IndexSpec>,
}

impl SelfAttention {
    pub fn new(heads: AttentionSpec) -> Self {
        Self {
            heads,
            rope: 0,
            window: None,
            borrows_from: None,
            two_way_images: false,
            latent: None,
            index: None,
        }
    }

    /// Its KV cache: the keys' heads, and then the values' unless a latent vector is both.
    pub fn track(&self) -> Option<TrackSpec> {
        let AttentionSpec { kv_heads, head_dim, .. } = self.heads;
        let heads = if self.latent.is_some() { kv_heads } else { 2 * kv_heads };
        self.borrows_from.is_none().then_some(TrackSpec {
            heads,
            width: head_dim,
            window: self.window,
        })
    }
}

#[derive(Debug, Clone, Copy)]
pub(crate) enum FeedForwardSpec {
    Dense {
        inner: i32,
    },
    /// Routed experts, and perhaps one that every token goes through, gated if the scores are a softmax.
    Routed {
        experts: ExpertsSpec,
        scoring: Scoring,
        shared_inner: Option<i32>,
    },
    /// A dense layer and routed experts side by side, each with its own norms.
    Both {
        inner: i32,
        experts: ExpertsSpec,
    },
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

    /// Whether a prefill chunk must hold an image whole.
    pub fn keeps_images_whole(&self) -> bool {
        self.attention_layers().any(|attention| attention.two_way_images)
    }

    pub(crate) fn draft_head_spec(&self) -> Option<Self> {
        let streams = self.streams.filter(|_| !self.draft_head_is_a_layer);
        (!self.draft_layers.is_empty()).then(|| Self {
            layers: self.draft_layers.clone(),
            streams,
            ..self.clone()
        })
    }

    /// Whether the residual stream is multiplied by [`crate::layers::RESIDUAL_SHRINKAGE`].
    pub(crate) fn shrinks_residual(&self, dtype: Dtype) -> bool {
        self.has_large_residual && dtype == Dtype::Float16
    }

    pub(crate) fn gating(&self) -> Gating {
        Gating { activation: self.activation, limit: self.activation_limit }
    }

    pub(crate) fn stream_count(&self) -> i32 {
        self.streams.map_or(1, StreamsSpec::count)
    }

    /// Every token below this has its embeddings.
    pub fn known_tokens(&self) -> u32 {
        self.per_layer_inputs.map_or(i32::MAX, |inputs| inputs.vocabulary).min(self.vocabulary)
            as u32
    }

    /// The state that the first `layers` keep.
    pub(crate) fn layout_of(&self, layers: usize) -> Layout {
        let mut layout = Layout::default();
        for layer in &self.layers[..layers] {
            match layer.mixer {
                MixerSpec::Attention(attention @ SelfAttention { index, .. }) => {
                    layout.tracks.extend(attention.track());
                    layout.tracks.extend(index.map(|index| TrackSpec {
                        heads: 1,
                        width: index.width,
                        window: None,
                    }));
                    layout.recents.extend(index.map(|index| [index.pool - 1, index.channels()]));
                }
                MixerSpec::Convolution { kernel, .. } => {
                    layout.recents.push([kernel - 1, self.hidden])
                }
                MixerSpec::Delta(delta) => {
                    layout.recents.push([delta.kernel - 1, delta.channels()]);
                    layout.memories.push([delta.value_heads, delta.value_dim, delta.key_dim]);
                }
            }
            layout.recents.extend(
                layer.ngrams.map(|ngrams| [ngrams.reach(), self.stream_count() * self.hidden]),
            );
        }
        layout
    }

    /// The last layer that keeps any state. From there on, only outputs that are wanted matter.
    pub(crate) fn last_stateful_layer(&self) -> usize {
        self.layers.iter().rposition(|layer| layer.lender().is_none()).unwrap_or(0)
    }

    /// That layer then runs twice. Sparse and latent attention would read their cache in between,
    /// and the second write would have to copy it.
    pub(crate) fn skips_unwanted_outputs(&self) -> bool {
        match self.layers[self.last_stateful_layer()].mixer {
            MixerSpec::Attention(attention) => {
                attention.index.is_none() && attention.latent.is_none()
            }
            _ => true,
        }
    }

    /// Where a decode step's second submission starts. The next step's first one runs beside it, and
    /// could not write in place to a KV cache that it borrows.
    pub(crate) fn second_half(&self) -> usize {
        self.layers.iter().filter_map(LayerSpec::lender).fold(self.layers.len() / 2, usize::min)
    }

    /// Whether a token has to reach the host before the model can take it in.
    pub fn reads_tokens_on_host(&self) -> bool {
        self.layers.iter().any(|layer| layer.ngrams.is_some())
    }

    pub(crate) fn attention_layers(&self) -> impl Iterator<Item = &SelfAttention> {
        self.layers.iter().filter_map(|layer| match &layer.mixer {
            MixerSpec::Attention(attention) => Some(attention),
            _ => None,
        })
    }

    pub(crate) fn delta_layers(&self) -> impl Iterator<Item = &DeltaSpec> {
        self.layers.iter().filter_map(|layer| match &layer.mixer {
            MixerSpec::Delta(delta) => Some(delta),
            _ => None,
        })
    }

    pub(crate) fn has_image_axes(&self) -> bool {
        self.ropes.iter().any(RopeSpec::has_axes)
    }
}
