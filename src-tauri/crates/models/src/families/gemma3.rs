//! Gemma 3: five windowed layers to each full one, and a SigLIP tower whose patches are averaged.

use std::sync::Arc;

use perch_checkpoint::{Error, Result, Section};
use perch_prompt::processors::Fixed;

use super::common::{self, Defaults};
use super::{gemma4, idefics3};
use crate::DecoderSpec;
use crate::layers::RopeSpec;
use crate::text::{MixerSpec, NormOffset, SelfAttention};
use crate::vision::{Connector, Normalisation, SiglipSpec, VisionSpec};

const DEFAULTS: Defaults =
    Defaults { vocabulary: 262_208, layers: 26, rope_theta: 1e6, ..gemma4::DEFAULTS };

pub(super) fn text(config: Section) -> Result<DecoderSpec> {
    let text = config.text();
    if text.flag("use_bidirectional_attention", false)? {
        return Err(Error::Unsupported(gemma4::ALL_BIDIRECTIONAL.into()));
    }
    let mut global = SelfAttention {
        bidirectional_images: config.has("vision_config"),
        ..common::attention(text, &DEFAULTS)?
    };
    global.heads.norms_queries_and_keys = true;
    global.heads.scale = (text.size("query_pre_attn_scalar", 256)? as f32).sqrt().recip();
    let sliding = SelfAttention {
        rope: 1,
        window: Some(text.size("sliding_window", 4096)? as usize),
        ..global
    };

    let mut spec = common::decoder(config, &DEFAULTS, global)?;
    let period = text.size("sliding_window_pattern", text.size("_sliding_window_pattern", 6)?)?;
    let full = common::full_attention_layers(text, spec.layers.len(), "sliding_attention", period)?;
    for (layer, _) in spec.layers.iter_mut().zip(full).filter(|(_, full)| !full) {
        layer.mixer = MixerSpec::Attention(sliding);
    }
    let (by_kind, width) = (text.child("rope_parameters"), global.heads.head_dim);
    if by_kind.has("full_attention") && !text.has("rope_scaling") {
        spec.ropes[0] =
            RopeSpec::read(text, by_kind.child("full_attention"), width, DEFAULTS.rope_theta, 1.0)?;
    }
    let local = by_kind.child("sliding_attention");
    spec.ropes.push(RopeSpec::read(
        local,
        local,
        width,
        text.number("rope_local_base_freq", 10_000.0)?,
        1.0,
    )?);
    Ok(DecoderSpec {
        norm_offset: NormOffset::Always,
        has_large_residual: true,
        ..gemma4::styled(text, spec)?
    })
}

pub(super) fn vision(
    config: Section,
    processor: Section,
    text: &DecoderSpec,
) -> Result<VisionSpec> {
    let tower = config.child("vision_config");
    let (side, tokens) = (
        tower.size("image_size", 224)? / tower.size("patch_size", 16)?,
        config.size("mm_tokens_per_image", 256)?.isqrt(),
    );
    if side == 0 || side % tokens != 0 || side > 256 {
        return Err(Error::Broken(format!(
            "{side} patches a side cannot be pooled into {tokens} tokens"
        )));
    }
    let encoder = idefics3::encoder(tower, [768, 12, 16], side / tokens, text)?;
    let token = |name: &str, default| {
        common::token(
            config,
            &format!("{name}_token_id"),
            common::token(config, &format!("{name}_token_index"), default)?,
        )
    };
    let frame = [token("boi", 255_999)?, token("eoi", 256_000)?];
    Ok(VisionSpec {
        architecture: Arc::new(SiglipSpec {
            side,
            blends_positions: false,
            connector: Connector::Average,
        }),
        normalisation: Normalisation::read(processor, true)?,
        processor: Arc::new(Fixed::new(
            processor,
            frame,
            token("image", 262_144)?,
            tokens as u32,
            encoder.token_side(),
        )?),
        encoder,
    })
}
