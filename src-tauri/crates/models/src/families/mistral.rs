//! Mistral and Ministral, alone or behind a Pixtral tower.

use std::sync::Arc;

use perch_checkpoint::{Error, Result, Section};
use perch_prompt::processors::Rows;

use super::common::{self, Defaults};
use crate::DecoderSpec;
use crate::layers::{Activation, AttentionSpec, RopeSpec};
use crate::text::SelfAttention;
use crate::vision::{EncoderSpec, Normalisation, PixtralSpec, VisionSpec};

const DEFAULTS: Defaults = Defaults {
    vocabulary: 32_000,
    hidden: 4096,
    intermediate: 14_336,
    layers: 32,
    heads: 32,
    kv_heads: Some(8),
    head_dim: None,
    context_window: 131_072,
    eps: 1e-6,
    rope_theta: 10_000.0,
    partial_rotary_factor: 1.0,
    tied: false,
};
const MINISTRAL: Defaults = Defaults {
    vocabulary: 131_072,
    layers: 34,
    head_dim: Some(128),
    context_window: 262_144,
    eps: 1e-5,
    rope_theta: 1e6,
    ..DEFAULTS
};

pub(super) fn text(config: Section) -> Result<DecoderSpec> {
    let text = config.text();
    let (defaults, window) = match text.name("model_type")? {
        None | Some("mistral") => (&DEFAULTS, Some(4096)),
        Some("ministral3") => (&MINISTRAL, None),
        Some(other) => return Err(common::foreign_language_model(other)),
    };
    // Here `null` turns the window off, and only a missing field takes the default.
    let window = if text.0.get("sliding_window").is_some() {
        text.optional_size("sliding_window")?
    } else {
        window
    };
    let attention = SelfAttention {
        window: window.map(|window| window as usize),
        ..common::attention(text, defaults)?
    };
    let spec = common::decoder(config, defaults, attention)?;
    Ok(DecoderSpec {
        tied_if_headless: spec.tied_if_headless || config.has("vision_config"),
        ..spec
    })
}

pub(super) fn vision(
    config: Section,
    processor: Section,
    text: &DecoderSpec,
) -> Result<VisionSpec> {
    let (tower, merges) = (config.child("vision_config"), config.0["model_type"] == "mistral3");
    if let Some(other) = tower.name("model_type")?.filter(|&kind| kind != "pixtral") {
        return Err(Error::Unsupported(format!(
            "a `{other:.60}` tower is not supported in this family"
        )));
    }
    if config.has("vision_feature_layer") && config.0["vision_feature_layer"] != -1 {
        return Err(Error::Unsupported(
            "features from any but the tower's last layer are not supported".into(),
        ));
    }
    let (hidden, heads) =
        (tower.size("hidden_size", 1024)?, tower.size("num_attention_heads", 16)?);
    let encoder = EncoderSpec {
        depth: tower.size("num_hidden_layers", 24)?,
        intermediate: tower.size("intermediate_size", 4096)?,
        is_gated: true,
        has_rope: true,
        activation: Activation::read(tower, "hidden_act", Activation::Gelu)?,
        eps: 1e-5,
        patch: tower.size("patch_size", 16)?,
        merge: if merges { config.size("spatial_merge_size", 2)? } else { 1 },
        ..EncoderSpec::new(hidden, AttentionSpec::new(heads, heads, hidden / heads)?, text)
    }
    .checked()?;
    let theta = tower
        .child("rope_parameters")
        .number("rope_theta", tower.number("rope_theta", 10_000.0)?)?;
    let architecture = PixtralSpec {
        rope: RopeSpec::axial(theta, hidden / heads, 1)?.staggered(),
        merger_eps: merges.then_some(text.eps),
        activation: Activation::read(config, "projector_hidden_act", Activation::Gelu)?,
    };
    let placeholder =
        common::token(config, "image_token_index", common::token(config, "image_token_id", 10)?)?;
    Ok(VisionSpec {
        architecture: Arc::new(architecture),
        normalisation: Normalisation::read_clip(processor)?,
        processor: Arc::new(Rows::new(processor, placeholder, encoder.token_side())?),
        encoder,
    })
}
