//! SigLIP towers, and the three ways in which their patches become tokens.

use mlx_rs::Array;
use mlx_rs::error::Result;
use perch_checkpoint::Result as Declared;

use super::encoder::EncoderBlock;
use super::patches::{PatchGrid, patch_embedding};
use super::{EncoderSpec, OuterLayers, TowerArchitecture};
use crate::layers::{Activation, Linear, Matrix, Mlp, Norm, RmsStyle, Rotation};
use crate::ops::array_1d;
use crate::weights::{Aliases, Manifest};

const ROOTS: [&str; 6] = [
    "model.vision_model",
    "vision_model",
    "vision_tower.vision_model",
    "model.vision_tower.vision_model",
    "model.vision_tower",
    "vision_tower",
];
const ALIASES: Aliases = &[
    ("norm1", "layer_norm1"),
    ("norm2", "layer_norm2"),
    ("attn", "self_attn"),
    ("proj", "out_proj"),
];

#[derive(Debug)]
pub(crate) struct SiglipSpec {
    /// The side of the square table of learned positions.
    pub side: i32,
    /// The table is interpolated to the image's size, and not read at the nearest entry.
    pub blends_positions: bool,
    pub connector: Connector,
}

#[derive(Debug, Clone, Copy)]
pub(crate) enum Connector {
    /// Pixel shuffle: a token's patches, concatenated, through one linear layer.
    Shuffle,
    /// A token's patches, concatenated, through an MLP.
    Mlp { intermediate: i32, activation: Activation, has_norm: bool },
    /// The mean of a token's patches, normalised, through one linear layer.
    Average,
}

#[derive(Debug)]
enum Projection {
    Linear(Linear),
    Mlp(Mlp),
}

#[derive(Debug)]
struct Siglip {
    patch_embedding: Linear,
    positions: Matrix,
    side: u32,
    blends_positions: bool,
    norm: Norm,
    patches_per_token: i32,
    averages: bool,
    token_norm: Option<Norm>,
    projection: Projection,
}

impl TowerArchitecture for SiglipSpec {
    fn declare(
        &self,
        manifest: &Manifest,
        spec: &EncoderSpec,
    ) -> Declared<(Box<dyn OuterLayers>, Vec<EncoderBlock>)> {
        let tower = manifest.root(&ROOTS, "encoder").with_aliases(ALIASES);
        let beside = |name| manifest.root(&["model", ""], name).at(name);
        let (projector, merged) = (beside("multi_modal_projector"), spec.merged_width());
        let (token_norm, projection) = match self.connector {
            Connector::Shuffle => (
                None,
                Projection::Linear(Linear::declare(
                    &beside("connector").at("modality_projection.proj"),
                    merged,
                    spec.output,
                    false,
                )?),
            ),
            Connector::Mlp { intermediate, activation, has_norm } => (
                has_norm
                    .then(|| Norm::layer(&projector.at("layer_norm"), merged, 1e-5))
                    .transpose()?,
                Projection::Mlp(Mlp::plain(
                    &projector,
                    ["linear_1", "linear_2"],
                    [merged, intermediate, spec.output],
                    activation,
                )?),
            ),
            Connector::Average => {
                let weight = projector.prepared(
                    "mm_input_projection_weight",
                    &[spec.hidden, spec.output],
                    |weight| weight.swap_axes(0, 1)?.contiguous(),
                )?;
                let norm = RmsStyle { eps: spec.eps, zero_centred: true }
                    .declare(&projector.at("mm_soft_emb_norm"), spec.hidden)?;
                (Some(norm), Projection::Linear(Linear::new(Matrix::Dense(weight), None)))
            }
        };
        let outer = Siglip {
            patch_embedding: patch_embedding(&tower.at("embeddings.patch_embedding"), spec, None)?,
            positions: Matrix::declare(
                &tower.at("embeddings.position_embedding"),
                &[self.side.saturating_mul(self.side), spec.hidden],
            )?,
            side: self.side as u32,
            blends_positions: self.blends_positions,
            norm: Norm::layer(&tower.at("post_layernorm"), spec.hidden, spec.eps)?,
            patches_per_token: spec.merge * spec.merge,
            averages: matches!(self.connector, Connector::Average),
            token_norm,
            projection,
        };
        Ok((Box::new(outer), EncoderBlock::stack(&tower.at("encoder.layers"), spec)?))
    }
}

/// The weights for resizing `side` entries to `count` patches: linear interpolation, with
/// antialiasing where the table shrinks.
fn shares(side: u32, count: u32) -> Vec<Vec<f32>> {
    let step = side as f32 / count as f32;
    let around = |patch: u32| {
        let centre = (patch as f32 + 0.5) * step - 0.5;
        let heights: Vec<f32> = (0..side)
            .map(|entry| (1.0 - (entry as f32 - centre).abs() / step.max(1.0)).max(0.0))
            .collect();
        let total: f32 = heights.iter().sum();
        heights.iter().map(|height| height / total).collect()
    };
    (0..count).map(around).collect()
}

impl OuterLayers for Siglip {
    fn embed(&self, patches: &Array, grid: &PatchGrid) -> Result<(Array, Option<Rotation>)> {
        let (side, cells) = (self.side, grid.cells());
        let learned = if self.blends_positions {
            let (down, across) = (shares(side, grid.rows), shares(side, grid.columns));
            let blend = cells.iter().flat_map(|&[row, column]| {
                let across = &across[column as usize];
                down[row as usize]
                    .iter()
                    .flat_map(move |down| across.iter().map(move |across| down * across))
            });
            let table = self.positions.rows(&array_1d(&Vec::from_iter(0..side * side)))?;
            Array::from_iter(blend, &[cells.len() as i32, table.dim(0)])
                .matmul(table)?
                .as_dtype(patches.dtype())?
        } else {
            let nearest = |&[row, column]: &[u32; 2]| {
                row * side / grid.rows * side + column * side / grid.columns
            };
            self.positions.rows(&array_1d(&Vec::from_iter(cells.iter().map(nearest))))?
        };
        Ok((self.patch_embedding.apply(patches)?.add(learned)?, None))
    }

    fn project(&self, hidden: &Array, _: &PatchGrid) -> Result<Array> {
        let squares =
            self.norm.apply(hidden)?.reshape(&[-1, self.patches_per_token, hidden.dim(1)])?;
        let tokens = if self.averages {
            squares.mean_axes(&[1], false)?
        } else {
            squares.reshape(&[squares.dim(0), -1])?
        };
        let tokens = Norm::apply_if(&self.token_norm, tokens)?;
        match &self.projection {
            Projection::Linear(linear) => linear.apply(&tokens),
            Projection::Mlp(mlp) => mlp.apply(&tokens),
        }
    }
}
