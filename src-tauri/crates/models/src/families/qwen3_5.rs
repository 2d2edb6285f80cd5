//! Qwen3.5, 3.6 and 3.8: gated delta-net layers, with gated attention in every few layers.

use perch_checkpoint::{Result, Section};

use super::common::{self, Defaults};
use super::{qwen3, qwen3_vl};
use crate::DecoderSpec;
use crate::layers::{Decay, DeltaSpec, Scoring};
use crate::text::{DeltaNetSpec, FeedForwardSpec, MixerSpec, NormOffset, RoutedSpec};
use crate::vision::VisionSpec;

const DENSE: Defaults = Defaults {
    vocabulary: 248_320,
    intermediate: 12_288,
    heads: 16,
    kv_heads: Some(4),
    head_dim: Some(256),
    partial_rotary_factor: 0.25,
    ..qwen3::DENSE
};
pub(super) const MOE: Defaults = Defaults { hidden: 2048, layers: 40, kv_heads: Some(2), ..DENSE };

pub(super) fn text(config: Section) -> Result<DecoderSpec> {
    with_axes(config, &DENSE)
}

pub(super) fn moe_text(config: Section) -> Result<DecoderSpec> {
    let (mut spec, text) = (with_axes(config, &MOE)?, config.text());
    let shared_intermediate = Some(text.size("shared_expert_intermediate_size", 512)?);
    let experts = qwen3::experts(text, [256, 8, 512])?;
    let routed = FeedForwardSpec::Routed(RoutedSpec::new(
        experts,
        Scoring::softmax(true),
        shared_intermediate,
    ));
    spec.layers
        .iter_mut()
        .chain(&mut spec.mtp_layers)
        .for_each(|layer| layer.feed_forward = routed);
    Ok(spec)
}

fn with_axes(config: Section, defaults: &Defaults) -> Result<DecoderSpec> {
    qwen3_vl::with_axes(config, hybrid(config, defaults, 0)?, [11, 11, 10])
}

/// `mtp_depth` is the MTP head's number of layers, if the config states none.
pub(super) fn hybrid(config: Section, defaults: &Defaults, mtp_depth: i32) -> Result<DecoderSpec> {
    let text = config.text();
    let mut attention = common::attention(text, defaults)?;
    attention.heads.norms_queries_and_keys = true;
    attention.heads.gated = true;
    let rule = DeltaSpec {
        key_heads: text.size("linear_num_key_heads", 16)?,
        value_heads: text.size("linear_num_value_heads", 32)?,
        key_dim: text.size("linear_key_head_dim", 128)?,
        value_dim: text.size("linear_value_head_dim", 128)?,
        kernel: text.size("linear_conv_kernel_dim", 4)?,
        decay: Decay::ByHead,
        is_mamba: false,
    }
    .checked()?;

    let mut spec = DecoderSpec {
        norm_offset: NormOffset::UntilConverted,
        ..common::decoder(config, defaults, attention)?
    };
    let depth = text.count("mtp_num_hidden_layers")?.unwrap_or(mtp_depth) as usize;
    spec.mtp_layers = vec![spec.layers[0]; depth.min(spec.layers.len())];
    let full = common::full_attention_layers(
        text,
        spec.layers.len(),
        "linear_attention",
        text.size("full_attention_interval", 4)?,
    )?;
    for (layer, _) in spec.layers.iter_mut().zip(full).filter(|(_, full)| !full) {
        layer.mixer = MixerSpec::Delta(DeltaNetSpec { rule, sigmoid_gate: false });
    }
    Ok(spec)
}

pub(super) fn vision(
    config: Section,
    processor: Section,
    text: &DecoderSpec,
) -> Result<VisionSpec> {
    qwen3_vl::tower(config, processor, text, Vec::new(), [248_056, 248_057])
}
