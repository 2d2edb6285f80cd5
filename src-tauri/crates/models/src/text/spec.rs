//! A language model as plain numbers. Families fill this in from their configs.

use crate::layers::{Activation, AttentionSpec, DeltaSpec, ExpertsSpec, RopeSpec};
use crate::state::{Layout, TrackSpec};

#[derive(Debug, Clone)]
pub struct DecoderSpec {
    pub hidden: i32,
    pub vocabulary: i32,
    pub context_window: usize,
    pub(crate) layers: Vec<LayerSpec>,
    pub(crate) ropes: Vec<RopeSpec>,
    pub(crate) eps: f32,
    pub(crate) activation: Activation,
    pub(crate) attention_bias: bool,
    pub(crate) mlp_bias: bool,
    /// The embedding table is also the output head.
    pub(crate) tied: bool,
    /// Some part of the config says so, which settles it if no head is stored.
    pub(crate) tied_if_headless: bool,
    /// Norms are stored less one, until a converter rewrites them along with the convolutions.
    pub(crate) zero_centred_norms: bool,
    pub(crate) sandwich_norms: bool,
    /// Each layer's output is multiplied by a stored number.
    pub(crate) layer_scalars: bool,
    pub(crate) embedding_scale: Option<f32>,
    pub(crate) logit_cap: Option<f32>,
    pub(crate) per_layer_inputs: Option<PerLayerSpec>,
    /// What is looked up where an image's features go.
    pub(crate) padding_token: u32,
    /// The layers of the MTP head that the config declares.
    pub(crate) draft_layers: Vec<LayerSpec>,
}

#[derive(Debug, Clone, Copy)]
pub(crate) struct LayerSpec {
    pub mixer: MixerSpec,
    pub feed_forward: FeedForwardSpec,
}

/// What carries information between tokens.
#[derive(Debug, Clone, Copy)]
pub(crate) enum MixerSpec {
    Attention(SelfAttention),
    Delta(DeltaSpec),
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
}

#[derive(Debug, Clone, Copy)]
pub(crate) enum FeedForwardSpec {
    Dense {
        inner: i32,
    },
    /// Routed experts, and perhaps one gated expert that every token goes through.
    Routed {
        experts: ExpertsSpec,
        sum_to_one: bool,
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
        (!self.draft_layers.is_empty())
            .then(|| Self { layers: self.draft_layers.clone(), ..self.clone() })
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
                MixerSpec::Attention(SelfAttention {
                    heads, window, borrows_from: None, ..
                }) => {
                    layout.tracks.extend(
                        [TrackSpec { heads: heads.kv_heads, width: heads.head_dim, window }; 2],
                    );
                }
                MixerSpec::Attention(_) => {}
                MixerSpec::Delta(delta) => {
                    layout.recents.push([delta.kernel - 1, delta.channels()]);
                    layout.memories.push([delta.value_heads, delta.value_dim, delta.key_dim]);
                }
            }
        }
        layout
    }

    pub(crate) fn attention_layers(&self) -> impl Iterator<Item = &SelfAttention> {
        self.layers.iter().filter_map(|layer| match &layer.mixer {
            MixerSpec::Attention(attention) => Some(attention),
            MixerSpec::Delta(_) => None,
        })
    }

    pub(crate) fn delta_layers(&self) -> impl Iterator<Item = &DeltaSpec> {
        self.layers.iter().filter_map(|layer| match &layer.mixer {
            MixerSpec::Delta(delta) => Some(delta),
            MixerSpec::Attention(_) => None,
        })
    }

    pub(crate) fn has_image_axes(&self) -> bool {
        self.ropes.iter().any(RopeSpec::has_axes)
    }
}
