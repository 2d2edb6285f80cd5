//! A language model as plain numbers. Families fill this in from their configs.

use crate::layers::{Activation, AttentionSpec, DeltaSpec, ExpertsSpec, RopeSpec};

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
    /// In windowed layers, the tokens of an image all see each other.
    pub(crate) two_way_images: bool,
    /// What is looked up where an image's features go.
    pub(crate) padding_token: u32,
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
        self.two_way_images
    }

    /// Whether some of a sequence's state holds only for the position where it is.
    pub fn needs_checkpoints(&self) -> bool {
        self.delta_layers().next().is_some()
            || self.cached_layers().any(|layer| layer.window.is_some())
    }

    pub(crate) fn attention_layers(&self) -> impl Iterator<Item = &SelfAttention> {
        self.layers.iter().filter_map(|layer| match &layer.mixer {
            MixerSpec::Attention(attention) => Some(attention),
            MixerSpec::Delta(_) => None,
        })
    }

    /// The attention layers that keep keys and values.
    pub(crate) fn cached_layers(&self) -> impl Iterator<Item = &SelfAttention> {
        self.attention_layers().filter(|attention| attention.borrows_from.is_none())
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
