//! Idefics 3 and SmolVLM: a SigLIP tower over tiles, in front of a Llama.

use std::sync::Arc;

use perch_checkpoint::{Error, Result, Section};
use perch_prompt::processors::Tiles;

use super::common;
use crate::DecoderSpec;
use crate::layers::{Activation, AttentionSpec};
use crate::vision::{EncoderSpec, Normalisation, SiglipSpec, VisionSpec};

pub(super) fn vision(
    config: Section,
    processor: Section,
    text: &DecoderSpec,
) -> Result<VisionSpec> {
    let tower = config.child("vision_config");
    let (hidden, heads) =
        (tower.size("hidden_size", 1152)?, tower.size("num_attention_heads", 16)?);
    let encoder = EncoderSpec {
        depth: tower.size("num_hidden_layers", 12)?,
        inner_copies: 2,
        has_rope: false,
        hidden,
        inner: tower.size("intermediate_size", 3072)?,
        attention: AttentionSpec::new(heads, heads, hidden / heads)?,
        activation: Activation::read(tower, "hidden_act", Activation::GeluTanh)?,
        eps: tower.number("layer_norm_eps", 1e-6)? as f32,
        patch: tower.size("patch_size", 32)?,
        merge: config.size("scale_factor", 2)?,
        output: text.hidden,
        output_depths: 1,
    }
    .checked()?;

    let trained_side = tower.size("image_size", 224)?;
    let tile = processor.child("max_image_size").size("longest_edge", trained_side)? as u32;
    if !tile.is_multiple_of(encoder.token_side()) || !(16..=4096).contains(&tile) {
        return Err(Error::Broken(format!(
            "tiles of {tile} pixels do not divide into tokens of {}",
            encoder.token_side()
        )));
    }
    let placeholder = common::token(config, "image_token_id", 128_257)?;
    Ok(VisionSpec {
        design: Arc::new(SiglipSpec { side: (trained_side / encoder.patch).max(1) }),
        normalisation: Normalisation::read(processor, true)?,
        processor: Arc::new(Tiles::new(processor, placeholder, tile, tile / encoder.token_side())?),
        encoder,
    })
}
