//! The towers of Qwen2-VL and Qwen2.5-VL: rope alone gives the positions.

use std::ops::Range;

use mlx_rs::Array;
use mlx_rs::error::Result;
use perch_checkpoint::Result as Declared;

use super::encoder::EncoderBlock;
use super::patches::{PatchGrid, VideoEmbedding};
use super::qwen::{Merger, ROOTS};
use super::{EncoderSpec, OuterLayers, TowerArchitecture};
use crate::layers::{RopeSpec, Rotation};
use crate::ops::array_1d;
use crate::weights::{Aliases, Manifest};

const ALIASES: Aliases = &[("norm", "ln_q"), ("linear_fc1", "mlp.0"), ("linear_fc2", "mlp.2")];

#[derive(Debug, Clone)]
pub(crate) struct Qwen2Spec {
    pub frames: i32,
    pub rope: RopeSpec,
    /// The side of an attention window in tokens, and the blocks that use full attention.
    pub windows: Option<(u32, Vec<i32>)>,
}

#[derive(Debug)]
struct Qwen2 {
    spec: Qwen2Spec,
    patch_embedding: VideoEmbedding,
    merger: Merger,
}

impl TowerArchitecture for Qwen2Spec {
    fn declare(
        &self,
        manifest: &Manifest,
        spec: &EncoderSpec,
    ) -> Declared<(Box<dyn OuterLayers>, Vec<EncoderBlock>)> {
        let tower = manifest.root(&ROOTS, "blocks").with_aliases(ALIASES);
        let outer = Qwen2 {
            spec: self.clone(),
            patch_embedding: VideoEmbedding::declare(
                &tower.at("patch_embed.proj"),
                spec,
                self.frames,
            )?,
            merger: Merger::declare(&tower.at("merger"), spec, spec.hidden)?,
        };
        Ok((Box::new(outer), EncoderBlock::stack(&tower.at("blocks"), spec)?))
    }
}

impl Qwen2 {
    /// The tokens window by window, each with the number of its window.
    fn order(&self, grid: &PatchGrid) -> Vec<(u32, u32)> {
        let side = self.spec.windows.as_ref().map_or(u32::MAX, |windows| windows.0);
        let (across, count) =
            (grid.columns / grid.merge, grid.rows * grid.columns / grid.merge.pow(2));
        let mut tokens: Vec<_> = (0..count)
            .map(|token| (token / across / side * across + token % across / side, token))
            .collect();
        tokens.sort_unstable();
        tokens
    }
}

impl OuterLayers for Qwen2 {
    fn embed(&self, patches: &Array, grid: &PatchGrid) -> Result<(Array, Option<Rotation>)> {
        let (each, cells) = (grid.merge.pow(2), grid.cells());
        let order: Vec<u32> = self
            .order(grid)
            .into_iter()
            .flat_map(|(_, token)| token * each..(token + 1) * each)
            .collect();
        let places: Vec<_> = order.iter().map(|&patch| cells[patch as usize]).collect();
        Ok((
            self.patch_embedding.apply(patches)?.take_axis(array_1d(&order), 0)?,
            Some(self.spec.rope.at(&places)),
        ))
    }

    fn windows(&self, block: usize, grid: &PatchGrid) -> Option<Vec<Range<i32>>> {
        self.spec.windows.as_ref().filter(|(_, whole)| !whole.contains(&(block as i32)))?;
        let (order, mut end) = (self.order(grid), 0);
        let span = |tokens: &[_]| {
            let start = end;
            end += (tokens.len() as u32 * grid.merge.pow(2)) as i32;
            start..end
        };
        Some(order.chunk_by(|a, b| a.0 == b.0).map(span).collect())
    }

    fn project(&self, hidden: &Array, grid: &PatchGrid) -> Result<Array> {
        let order = self.order(grid);
        let mut back = Vec::from_iter(0..order.len() as u32);
        back.sort_unstable_by_key(|&place| order[place as usize].1);
        self.merger.apply(hidden)?.take_axis(array_1d(&back), 0)
    }
}
