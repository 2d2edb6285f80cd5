//! The SigLIP tower of Idefics 3, with its pixel-shuffle connector.

use mlx_rs::Array;
use mlx_rs::error::Result;
use perch_checkpoint::Result as Declared;

use super::encoder::{BlockNames, EncoderBlock};
use super::patches::{PatchGrid, patch_embedding};
use super::{Design, EncoderSpec, Ends};
use crate::layers::{Linear, Matrix, Norm, Rotation};
use crate::ops::list;
use crate::weights::Manifest;

const BLOCK: BlockNames = BlockNames {
    norms: ["layer_norm1", "layer_norm2"],
    attention: "self_attn",
    attention_output: "out_proj",
    mlp: ["fc1", "fc2"],
};

#[derive(Debug)]
pub(crate) struct SiglipSpec {
    /// Of the square table of learned positions.
    pub side: i32,
}

#[derive(Debug)]
struct Siglip {
    patch_embedding: Linear,
    positions: Matrix,
    side: u32,
    norm: Norm,
    connector: Linear,
    merged_width: i32,
}

impl Design for SiglipSpec {
    fn declare(
        &self,
        manifest: &Manifest,
        spec: &EncoderSpec,
    ) -> Declared<(Box<dyn Ends>, Vec<EncoderBlock>)> {
        let root = manifest.root(&["model", ""], "vision_model");
        let (tower, connector) =
            (root.at("vision_model"), root.at("connector.modality_projection.proj"));
        let ends = Siglip {
            patch_embedding: patch_embedding(&tower.at("embeddings.patch_embedding"), spec, None)?,
            positions: Matrix::declare(
                &tower.at("embeddings.position_embedding"),
                &[self.side.saturating_mul(self.side), spec.hidden],
            )?,
            side: self.side as u32,
            norm: Norm::layer(&tower.at("post_layernorm"), spec.hidden, spec.eps)?,
            connector: Linear::declare(&connector, spec.merged_width(), spec.output, false)?,
            merged_width: spec.merged_width(),
        };
        let blocks = (0..spec.depth).map(|index| {
            EncoderBlock::classic(&tower.at("encoder.layers").at(index), spec, &BLOCK)
        });
        Ok((Box::new(ends), blocks.collect::<Declared<_>>()?))
    }
}

impl Ends for Siglip {
    fn embed(&self, patches: &Array, grid: &PatchGrid) -> Result<(Array, Option<Rotation>)> {
        let side = self.side;
        let nearest =
            |[row, column]: [u32; 2]| row * side / grid.rows * side + column * side / grid.columns;
        let ids: Vec<u32> = grid.cells().into_iter().map(nearest).collect();
        Ok((self.patch_embedding.apply(patches)?.add(self.positions.rows(&list(&ids))?)?, None))
    }

    fn project(&self, hidden: &Array) -> Result<Array> {
        self.connector.apply(&self.norm.apply(hidden)?.reshape(&[-1, self.merged_width])?)
    }
}
