//! The Pixtral tower, with Mistral 3's merging of patches or without.

use mlx_rs::Array;
use mlx_rs::error::Result;
use perch_checkpoint::Result as Declared;

use super::encoder::EncoderBlock;
use super::patches::{PatchGrid, patch_embedding};
use super::{EncoderSpec, OuterLayers, TowerArchitecture};
use crate::layers::{Activation, Linear, Mlp, Norm, RmsStyle, RopeSpec, Rotation};
use crate::weights::{Aliases, Manifest};

const ROOTS: [&str; 3] = ["vision_tower", "model.vision_tower", "vision_tower.vision_model"];
const ALIASES: Aliases = &[
    ("norm1", "attention_norm"),
    ("norm2", "ffn_norm"),
    ("attn", "attention"),
    ("proj", "o_proj"),
    ("mlp", "feed_forward"),
];

#[derive(Debug)]
pub(crate) struct PixtralSpec {
    pub rope: RopeSpec,
    /// The epsilon of the norm before the patch merger, if there is one.
    pub merger_eps: Option<f32>,
    pub activation: Activation,
}

#[derive(Debug)]
struct Pixtral {
    rope: RopeSpec,
    patch_embedding: Linear,
    norm: Norm,
    merger: Option<(Norm, Linear)>,
    projector: Mlp,
}

impl TowerArchitecture for PixtralSpec {
    fn declare(
        &self,
        manifest: &Manifest,
        spec: &EncoderSpec,
    ) -> Declared<(Box<dyn OuterLayers>, Vec<EncoderBlock>)> {
        let tower = manifest.root(&ROOTS, "transformer").with_aliases(ALIASES);
        let projector =
            manifest.root(&["", "model"], "multi_modal_projector").at("multi_modal_projector");
        let merger = |eps| {
            Ok((
                RmsStyle::plain(eps).declare(&projector.at("norm"), spec.hidden)?,
                Linear::declare(
                    &projector.at("patch_merger.merging_layer"),
                    spec.merged_width(),
                    spec.hidden,
                    false,
                )?,
            ))
        };
        let outer = Pixtral {
            rope: self.rope.clone(),
            patch_embedding: patch_embedding(&tower.at("patch_conv"), spec, None)?,
            norm: RmsStyle::plain(spec.eps).declare(&tower.at("ln_pre"), spec.hidden)?,
            merger: self.merger_eps.map(merger).transpose()?,
            projector: Mlp::plain(
                &projector,
                ["linear_1", "linear_2"],
                [spec.hidden, spec.output, spec.output],
                self.activation,
            )?,
        };
        Ok((Box::new(outer), EncoderBlock::stack(&tower.at("transformer.layers"), spec)?))
    }
}

impl OuterLayers for Pixtral {
    fn embed(&self, patches: &Array, grid: &PatchGrid) -> Result<(Array, Option<Rotation>)> {
        Ok((
            self.norm.apply(&self.patch_embedding.apply(patches)?)?,
            Some(self.rope.at(&grid.cells())),
        ))
    }

    fn project(&self, hidden: &Array, grid: &PatchGrid) -> Result<Array> {
        let Some((norm, merger)) = &self.merger else { return self.projector.apply(hidden) };
        // Channel by channel, and within each, the token's patches.
        let squares = norm
            .apply(hidden)?
            .reshape(&[-1, grid.merge.pow(2) as i32, hidden.dim(1)])?
            .swap_axes(1, 2)?;
        self.projector.apply(&merger.apply(&squares.reshape(&[squares.dim(0), -1])?)?)
    }
}
