//! Idefics 3 and SmolVLM: a SigLIP tower over tiles, in front of a Llama.

use std::sync::Arc;

use perch_checkpoint::{Error, Result, Section};
use perch_prompt::processors::Tiles;

use super::common;
use crate::DecoderSpec;
use crate::layers::{Activation, AttentionSpec};
use crate::vision::{Connector, EncoderSpec, Normalisation, SiglipSpec, VisionSpec};

/// Any SigLIP tower, with the width, heads and patch size that its config class assumes.
pub(super) fn encoder(
    tower: Section,
    [hidden, heads, patch]: [i32; 3],
    merge: i32,
    text: &DecoderSpec,
) -> Result<EncoderSpec> {
    let (hidden, heads) =
        (tower.size("hidden_size", hidden)?, tower.size("num_attention_heads", heads)?);
    let base = EncoderSpec::new(hidden, AttentionSpec::new(heads, heads, hidden / heads)?, text);
    EncoderSpec {
        depth: tower.size("num_hidden_layers", base.depth)?,
        intermediate: tower.size("intermediate_size", base.intermediate)?,
        activation: Activation::read(tower, "hidden_act", base.activation)?,
        eps: tower.number("layer_norm_eps", 1e-6)? as f32,
        patch: tower.size("patch_size", patch)?,
        merge,
        ..base
    }
    .checked()
}

pub(super) fn vision(
    config: Section,
    processor: Section,
    text: &DecoderSpec,
) -> Result<VisionSpec> {
    let tower = config.child("vision_config");
    let encoder = encoder(tower, [1152, 16, 32], config.size("scale_factor", 2)?, text)?;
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
        architecture: Arc::new(SiglipSpec {
            side: (trained_side / encoder.patch).max(1),
            blends_positions: false,
            connector: Connector::Shuffle,
        }),
        normalisation: Normalisation::read(processor, true)?,
        processor: Arc::new(Tiles::new(processor, placeholder, tile, tile / encoder.token_side())?),
        encoder,
    })
}
