//! Vision towers. Each cuts a *view* (a whole image, or one tile) into patches, runs them through a
//! stack of blocks, and merges each square of neighbours into one token for the language model.

mod costs;
mod embedder;
mod encoder;
mod gemma;
mod glm;
mod patches;
mod pixtral;
mod qwen;
mod qwen2;
mod siglip;

use std::fmt::Debug;
use std::ops::Range;
use std::sync::Arc;

use mlx_rs::error::Result;
use mlx_rs::{Array, Dtype};
use perch_checkpoint::Result as Declared;
use perch_ledger::Reservation;
use perch_prompt::{ImageProcessor, RgbImage, Size};

pub use costs::TowerCosts;
pub(crate) use embedder::EmbedderSpec;
pub(crate) use encoder::EncoderSpec;
pub(crate) use gemma::GemmaSpec;
pub(crate) use glm::GlmSpec;
pub(crate) use patches::Normalisation;
pub(crate) use pixtral::PixtralSpec;
pub(crate) use qwen::QwenSpec;
pub(crate) use qwen2::Qwen2Spec;
pub(crate) use siglip::{Connector, SiglipSpec};

use self::encoder::EncoderBlock;
use self::patches::PatchGrid;
use crate::Features;
use crate::bytes::take_array;
use crate::layers::Rotation;
use crate::pacer::Pacer;
use crate::weights::Manifest;

#[derive(Debug, Clone)]
pub(crate) struct VisionSpec {
    pub encoder: EncoderSpec,
    pub architecture: Arc<dyn TowerArchitecture>,
    pub normalisation: Normalisation,
    pub processor: Arc<dyn ImageProcessor>,
}

/// One kind of vision tower, which declares its weights.
pub(crate) trait TowerArchitecture: Debug + Send + Sync {
    fn declare(
        &self,
        manifest: &Manifest,
        encoder: &EncoderSpec,
    ) -> Declared<(Box<dyn OuterLayers>, Vec<EncoderBlock>)>;
}

/// A tower's layers outside its blocks: the patch embedding and the projector.
pub(crate) trait OuterLayers: Debug {
    /// From `[patches, pixels in a patch * 3]` to `[patches, hidden]`.
    fn embed(&self, patches: &Array, grid: &PatchGrid) -> Result<(Array, Option<Rotation>)>;

    /// The ranges of patches for window attention, or `None` if this block uses full attention.
    fn windows(&self, _block: usize, _grid: &PatchGrid) -> Option<Vec<Range<i32>>> {
        None
    }

    /// Deepstack features for an early layer of the language model, if this block gives any.
    fn deepstack_features(&self, _block: usize, _hidden: &Array) -> Result<Option<Array>> {
        Ok(None)
    }

    /// From `[patches, hidden]` to `[tokens, the language model's width]`.
    fn project(&self, hidden: &Array, grid: &PatchGrid) -> Result<Array>;
}

#[derive(Debug)]
pub struct Tower {
    outer: Box<dyn OuterLayers>,
    blocks: Vec<EncoderBlock>,
    spec: VisionSpec,
    dtype: Dtype,
    costs: TowerCosts,
}

/// A view part of the way through a tower.
pub struct Encoding {
    hidden: Array,
    rotation: Option<Rotation>,
    size: Size,
    grid: PatchGrid,
    next_block: usize,
    deepstack: Vec<Array>,
}

impl Tower {
    pub(crate) fn declare(
        manifest: &Manifest,
        spec: &VisionSpec,
        text_dtype: Dtype,
    ) -> Declared<Self> {
        let (outer, blocks) = spec.architecture.declare(manifest, &spec.encoder)?;
        let costs = TowerCosts::new(spec.encoder, manifest.device(), text_dtype);
        Ok(Self { outer, blocks, spec: spec.clone(), dtype: manifest.dtype, costs })
    }

    pub fn costs(&self) -> &TowerCosts {
        &self.costs
    }

    /// The reverse of [`Features::write`], for a view of this size.
    pub fn read_features(
        &self,
        mut bytes: &[u8],
        view: Size,
        reservation: &Reservation,
    ) -> Result<Features> {
        reservation.assert_covers(self.costs.features_bytes(view));
        let shape = [self.costs.tokens(view) as i32, self.spec.encoder.output];
        let depths = (0..self.spec.encoder.output_depths)
            .map(|_| take_array(&mut bytes, &shape, self.costs.features_dtype));
        Ok(Features { depths: depths.collect::<Result<_>>()? })
    }

    /// The view holds this many `frames` of a video, each below the one before, or one image.
    pub fn begin(&self, view: &RgbImage, frames: u32, scratch: &Reservation) -> Result<Encoding> {
        let size = Size { width: view.width(), height: view.height() / frames };
        scratch.assert_covers(self.costs.encode_frames_bytes(size, frames));
        let grid = PatchGrid::new(size, &self.spec.encoder);
        let patches = grid.cut(view, &self.spec.normalisation)?.as_dtype(self.dtype)?;
        let (hidden, rotation) = self.outer.embed(&patches, &grid)?;
        drop(patches);
        hidden.eval()?;
        Ok(Encoding { hidden, rotation, size, grid, next_block: 0, deepstack: Vec::new() })
    }

    /// Runs about a second's worth of blocks. Returns the features, evaluated, after the last.
    pub fn advance(
        &self,
        encoding: &mut Encoding,
        scratch: &Reservation,
    ) -> Result<Option<Features>> {
        scratch.assert_covers(self.costs.encode_bytes(encoding.size));
        let (pieces, mut pacer) =
            (self.costs.piece_bytes(encoding.size), Pacer::new(self.costs.device));
        let blocks = self.blocks.iter().enumerate().skip(encoding.next_block);
        for (index, block) in blocks.take(self.costs.blocks_per_step(encoding.size)) {
            let windows = self.outer.windows(index, &encoding.grid);
            encoding.hidden = block.apply(
                &encoding.hidden,
                encoding.rotation.as_ref(),
                windows,
                pieces,
                &mut pacer,
            )?;
            if let Some(features) = self.outer.deepstack_features(index, &encoding.hidden)? {
                pacer.begin(pieces[1])?;
                encoding
                    .deepstack
                    .push(pacer.add_result(features.as_dtype(self.costs.features_dtype)?));
            }
            encoding.next_block += 1;
        }
        crate::wait(encoding.deepstack.iter().chain([&encoding.hidden]))?;
        if encoding.next_block < self.blocks.len() {
            return Ok(None);
        }
        let embeddings = self.outer.project(&encoding.hidden, &encoding.grid)?;
        let embeddings = embeddings.as_dtype(self.costs.features_dtype)?;
        embeddings.eval()?;
        Ok(Some(Features {
            depths: [embeddings].into_iter().chain(encoding.deepstack.drain(..)).collect(),
        }))
    }
}
