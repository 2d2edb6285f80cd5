//! Qwen3-VL: Qwen3 with three-axis rope (M-RoPE), and a tower with deepstack features.

use std::sync::Arc;

use perch_checkpoint::{Error, Result, Section};
use perch_prompt::processors::Area;
use perch_prompt::{Timing, VideoForm};

use super::common::{self, Defaults};
use super::qwen3;
use crate::DecoderSpec;
use crate::layers::{Activation, AttentionSpec, Projections, RopeSpec, Scoring};
use crate::text::RoutedSpec;
use crate::vision::{EncoderSpec, Normalisation, QwenSpec, VisionSpec};

const DENSE: Defaults = Defaults { context_window: 128_000, rope_theta: 500_000.0, ..qwen3::DENSE };
const MOE: Defaults =
    Defaults { hidden: 2048, intermediate: 5632, layers: 24, heads: 16, head_dim: None, ..DENSE };
const AXES: [i32; 3] = [24, 20, 20];

pub(super) fn text(config: Section) -> Result<DecoderSpec> {
    with_axes(config, qwen3::decoder(config, &DENSE)?, AXES)
}

pub(super) fn moe_text(config: Section) -> Result<DecoderSpec> {
    let mut spec = with_axes(config, qwen3::decoder(config, &MOE)?, AXES)?;
    let experts = qwen3::experts(config.text(), [60, 4, 1408])?;
    qwen3::route_layers(
        config.text(),
        &mut spec,
        RoutedSpec::new(experts, Scoring::softmax(true), None),
    )?;
    Ok(spec)
}

pub(super) fn with_axes(
    config: Section,
    mut spec: DecoderSpec,
    default: [i32; 3],
) -> Result<DecoderSpec> {
    spec.ropes[0].interleave_axes(axis_counts(config, default)?);
    Ok(spec)
}

pub(super) fn axis_counts(config: Section, default: [i32; 3]) -> Result<[i32; 3]> {
    let counts = common::rope_parameters(config.text())
        .counts("mrope_section")?
        .map_or(Ok(default), TryInto::try_into);
    counts
        .map_err(|_| Error::Broken("the config's `mrope_section` should have three numbers".into()))
}

/// The encoder settings that Qwen's and GLM's towers share. `depth` and `patch` are defaults.
pub(super) fn encoder(
    tower: Section,
    hidden: i32,
    [depth, patch]: [i32; 2],
    text: &DecoderSpec,
) -> Result<EncoderSpec> {
    let heads = tower.size("num_heads", 16)?;
    let attention = AttentionSpec {
        projections: Projections::Fused,
        ..AttentionSpec::new(heads, heads, hidden / heads)?
    };
    Ok(EncoderSpec {
        depth: tower.size("depth", depth)?,
        has_rope: true,
        patch: tower.size("patch_size", patch)?,
        merge: tower.size("spatial_merge_size", 2)?,
        ..EncoderSpec::new(hidden, attention, text)
    })
}

/// A fault in the video settings leaves the model able to take images, and frames as images.
pub(super) fn video_form(
    config: Section,
    processor: Section,
    encoder: &EncoderSpec,
    default_token: u32,
    timing: Timing,
) -> Option<VideoForm> {
    let token = common::token(config, "video_token_id", default_token).ok()?;
    let group = config.child("vision_config").size("temporal_patch_size", 2).ok()? as u32;
    VideoForm::read(processor, token, [encoder.token_side(), group], timing).ok()
}

pub(super) fn vision(
    config: Section,
    processor: Section,
    text: &DecoderSpec,
) -> Result<VisionSpec> {
    let deepstack = config
        .child("vision_config")
        .counts("deepstack_visual_indexes")?
        .unwrap_or(vec![8, 16, 24]);
    tower(config, processor, text, deepstack, [151_655, 151_656])
}

pub(super) fn tower(
    config: Section,
    processor: Section,
    text: &DecoderSpec,
    deepstack: Vec<i32>,
    [image_token, video_token]: [u32; 2],
) -> Result<VisionSpec> {
    let tower = config.child("vision_config");
    let encoder = EncoderSpec {
        intermediate: tower.size("intermediate_size", 4304)?,
        activation: Activation::read(tower, "hidden_act", Activation::GeluTanh)?,
        output_depths: 1 + deepstack.len(),
        ..encoder(tower, tower.size("hidden_size", 1152)?, [27, 16], text)?
    }
    .checked()?;
    let architecture = QwenSpec {
        frames: tower.size("temporal_patch_size", 2)?,
        positions: tower.size("num_position_embeddings", 2304)?,
        rope: RopeSpec::axial(
            tower.child("rope_parameters").number("rope_theta", 10_000.0)?,
            encoder.attention.head_dim,
            1,
        )?,
        deepstack,
    };
    let video = video_form(config, processor, &encoder, video_token, Timing::Timestamps);
    Ok(VisionSpec {
        architecture: Arc::new(architecture),
        normalisation: Normalisation::read(processor, true)?,
        processor: Arc::new(
            Area::new(
                processor,
                common::token(config, "image_token_id", image_token)?,
                encoder.token_side(),
                [65_536.0, 16_777_216.0],
            )?
            .with_video(video),
        ),
        encoder,
    })
}
