//! Qwen2 and 2.5, and their VL forms: a Llama with biases on its queries, keys and values.

use std::sync::Arc;

use perch_checkpoint::{Result, Section};
use perch_prompt::Timing;
use perch_prompt::processors::Area;

use super::common::{self, Defaults};
use super::{qwen3, qwen3_vl};
use crate::DecoderSpec;
use crate::layers::{Activation, RopeSpec};
use crate::vision::{EncoderSpec, Normalisation, Qwen2Spec, VisionSpec};

const DEFAULTS: Defaults = Defaults { head_dim: None, ..qwen3::DENSE };
const VL: Defaults = Defaults {
    vocabulary: 152_064,
    hidden: 8192,
    intermediate: 29_568,
    layers: 80,
    heads: 64,
    kv_heads: Some(8),
    eps: 1e-5,
    rope_theta: 1e6,
    ..DEFAULTS
};

fn decoder(config: Section, defaults: &Defaults) -> Result<DecoderSpec> {
    let text = config.text();
    let plain = common::decoder(config, defaults, common::attention(text, defaults)?)?;
    let spec = DecoderSpec { attention_biases: [true, false], ..plain };
    qwen3::with_window(text, spec, text.count("max_window_layers")?.unwrap_or(28))
}

pub(super) fn text(config: Section) -> Result<DecoderSpec> {
    decoder(config, &DEFAULTS)
}

pub(super) fn vl_text(config: Section) -> Result<DecoderSpec> {
    let mut spec = decoder(config, &VL)?;
    spec.ropes[0].section_axes(qwen3_vl::axis_counts(config, [16, 24, 24])?);
    Ok(spec)
}

pub(super) fn vision(
    config: Section,
    processor: Section,
    text: &DecoderSpec,
) -> Result<VisionSpec> {
    let tower = config.child("vision_config");
    let hidden = tower.size("embed_dim", 1280)?;
    let encoder = EncoderSpec {
        intermediate: (f64::from(hidden) * tower.number("mlp_ratio", 4.0)?) as i32,
        activation: Activation::read(tower, "hidden_act", Activation::QuickGelu)?,
        ..qwen3_vl::encoder(tower, hidden, [32, 14], text)?
    };
    assemble(config, processor, encoder, None, Timing::Order)
}

/// Qwen2.5-VL's blocks are gated, and most of them attend within windows.
pub(super) fn windowed_vision(
    config: Section,
    processor: Section,
    text: &DecoderSpec,
) -> Result<VisionSpec> {
    let tower = config.child("vision_config");
    let encoder = EncoderSpec {
        intermediate: tower.size("intermediate_size", 3420)?,
        activation: Activation::read(tower, "hidden_act", Activation::Silu)?,
        is_gated: true,
        ..qwen3_vl::encoder(tower, tower.size("hidden_size", 1280)?, [32, 14], text)?
    };
    let side = (tower.size("window_size", 112)? as u32 / encoder.token_side()).max(1);
    assemble(
        config,
        processor,
        encoder,
        Some((side, tower.counts("fullatt_block_indexes")?.unwrap_or(vec![7, 15, 23, 31]))),
        Timing::Seconds(tower.number("tokens_per_second", 4.0)? as f32),
    )
}

fn assemble(
    config: Section,
    processor: Section,
    encoder: EncoderSpec,
    windows: Option<(u32, Vec<i32>)>,
    timing: Timing,
) -> Result<VisionSpec> {
    let architecture = Qwen2Spec {
        frames: config.child("vision_config").size("temporal_patch_size", 2)?,
        rope: RopeSpec::axial(10_000.0, encoder.attention.head_dim, 1)?,
        windows,
    };
    let placeholder = common::token(config, "image_token_id", 151_655)?;
    let video = qwen3_vl::video_form(config, processor, &encoder, 151_656, timing);
    Ok(VisionSpec {
        architecture: Arc::new(architecture),
        normalisation: Normalisation::read_clip(processor)?,
        processor: Arc::new(
            Area::new(processor, placeholder, encoder.token_side(), [3136.0, 1_003_520.0])?
                .with_video(video),
        ),
        encoder: encoder.checked()?,
    })
}
