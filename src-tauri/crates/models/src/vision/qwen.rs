//! The tower of Qwen3-VL and Qwen3.5: any size of image, learned positions stretched to fit.

use mlx_rs::Array;
use mlx_rs::error::Result;
use perch_checkpoint::Result as Declared;

use super::encoder::EncoderBlock;
use super::patches::{PatchGrid, VideoEmbedding};
use super::{EncoderSpec, OuterLayers, TowerArchitecture};
use crate::layers::{Activation, Matrix, Mlp, Norm, RopeSpec, Rotation};
use crate::ops::array_1d;
use crate::weights::{Aliases, Manifest, Scope};

pub(super) const ROOTS: [&str; 5] =
    ["model.visual", "vision_tower", "visual", "model.language_model.visual", "model.vision_tower"];
const ALIASES: Aliases = &[("fc1", "linear_fc1"), ("fc2", "linear_fc2")];

#[derive(Debug, Clone)]
pub(crate) struct QwenSpec {
    pub frames: i32,
    /// How many learned positions there are. They form a square.
    pub positions: i32,
    pub rope: RopeSpec,
    /// The blocks whose outputs go to the first layers of the language model.
    pub deepstack: Vec<i32>,
}

#[derive(Debug)]
pub(super) struct Merger {
    norm: Norm,
    norm_width: i32,
    mlp: Mlp,
    merged_width: i32,
}

impl Merger {
    pub fn declare(scope: &Scope, spec: &EncoderSpec, norm_width: i32) -> Declared<Self> {
        let merged_width = spec.merged_width();
        Ok(Self {
            norm: spec.norm(&scope.at("norm"), norm_width)?,
            norm_width,
            mlp: Mlp::plain(
                scope,
                ["linear_fc1", "linear_fc2"],
                [merged_width, merged_width, spec.output],
                Activation::Gelu,
            )?,
            merged_width,
        })
    }

    pub fn apply(&self, hidden: &Array) -> Result<Array> {
        self.mlp.apply(
            &self
                .norm
                .apply(&hidden.reshape(&[-1, self.norm_width])?)?
                .reshape(&[-1, self.merged_width])?,
        )
    }
}

#[derive(Debug)]
struct Qwen {
    spec: QwenSpec,
    patch_embedding: VideoEmbedding,
    positions: Matrix,
    deepstack: Vec<Merger>,
    merger: Merger,
}

impl TowerArchitecture for QwenSpec {
    fn declare(
        &self,
        manifest: &Manifest,
        spec: &EncoderSpec,
    ) -> Declared<(Box<dyn OuterLayers>, Vec<EncoderBlock>)> {
        let tower = manifest.root(&ROOTS, "blocks").with_aliases(ALIASES);
        let deep = |index| {
            Merger::declare(&tower.at("deepstack_merger_list").at(index), spec, spec.merged_width())
        };
        let outer = Qwen {
            spec: self.clone(),
            patch_embedding: VideoEmbedding::declare(
                &tower.at("patch_embed.proj"),
                spec,
                self.frames,
            )?,
            positions: Matrix::declare(&tower.at("pos_embed"), &[self.positions, spec.hidden])?,
            deepstack: (0..self.deepstack.len()).map(deep).collect::<Declared<_>>()?,
            merger: Merger::declare(&tower.at("merger"), spec, spec.hidden)?,
        };
        Ok((Box::new(outer), EncoderBlock::stack(&tower.at("blocks"), spec)?))
    }
}

impl OuterLayers for Qwen {
    fn embed(&self, patches: &Array, grid: &PatchGrid) -> Result<(Array, Option<Rotation>)> {
        let side = (self.spec.positions as u32).isqrt();
        // Bilinear interpolation with aligned corners: a patch's two table entries, and their
        // weights.
        let neighbours = |index: u32, count: u32| {
            let place = (index * (side - 1)) as f32 / (count - 1).max(1) as f32;
            [(place as u32, 1.0 - place.fract()), ((place as u32 + 1).min(side - 1), place.fract())]
        };
        let cells = grid.cells();
        let mut hidden = self.patch_embedding.apply(patches)?;
        for (vertical, horizontal) in [(0, 0), (0, 1), (1, 0), (1, 1)] {
            let corners = cells.iter().map(|&[row, column]| {
                let (row, column) = (
                    neighbours(row, grid.rows)[vertical],
                    neighbours(column, grid.columns)[horizontal],
                );
                (row.0 * side + column.0, row.1 * column.1)
            });
            let (ids, shares): (Vec<u32>, Vec<f32>) = corners.unzip();
            hidden = hidden.add(
                self.positions
                    .rows(&array_1d(&ids))?
                    .multiply(array_1d(&shares).expand_dims(1)?)?,
            )?;
        }
        Ok((hidden.as_dtype(patches.dtype())?, Some(self.spec.rope.at(&cells))))
    }

    fn deepstack_features(&self, block: usize, hidden: &Array) -> Result<Option<Array>> {
        let merger = self.spec.deepstack.iter().position(|&tapped| tapped as usize == block);
        merger.map(|index| self.deepstack[index].apply(hidden)).transpose()
    }

    fn project(&self, hidden: &Array, _: &PatchGrid) -> Result<Array> {
        self.merger.apply(hidden)
    }
}
