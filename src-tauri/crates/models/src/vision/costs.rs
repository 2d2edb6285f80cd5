//! A vision tower's memory and time estimates for one view (an image or a tile), from its size
//! alone.

use mlx_rs::Dtype;
use perch_prompt::Size;

use super::EncoderSpec;
use crate::device::{Device, element_bytes};

#[derive(Debug, Clone)]
pub struct TowerCosts {
    spec: EncoderSpec,
    pub(super) device: Device,
    /// Features are handed over, and cached, in the language model's type.
    pub(super) features_dtype: Dtype,
}

impl TowerCosts {
    pub(crate) fn new(spec: EncoderSpec, device: Device, features_dtype: Dtype) -> Self {
        Self { spec, device, features_dtype }
    }

    fn patches(&self, view: Size) -> u64 {
        view.area() / (self.spec.patch as u64).pow(2)
    }

    pub(super) fn tokens(&self, view: Size) -> u64 {
        view.area() / u64::from(self.spec.token_side()).pow(2)
    }

    /// How many of the language model's first layers have features added after them.
    pub(crate) fn deepstack_layers(&self) -> usize {
        self.spec.output_depths - 1
    }

    pub fn bytes_per_token(&self) -> u64 {
        self.spec.output as u64
            * self.spec.output_depths as u64
            * element_bytes(self.features_dtype)
    }

    pub fn features_bytes(&self, view: Size) -> u64 {
        self.tokens(view) * self.bytes_per_token()
    }

    /// The temporaries of the patch embedding: the pixels, reordered and converted, and the
    /// positions.
    pub(super) fn embedding_bytes(&self, view: Size) -> u64 {
        self.pixel_bytes(view) + 5 * 4 * self.patches(view) * self.spec.hidden as u64
    }

    fn pixel_bytes(&self, view: Size) -> u64 {
        let narrowed = if self.device.element == 4 { 0 } else { self.device.element };
        3 * view.area() * (2 + 4 + narrowed)
    }

    /// [`Self::encode_bytes`] for a view that holds this many frames of a video.
    pub fn encode_frames_bytes(&self, view: Size, frames: u32) -> u64 {
        self.encode_bytes(view) + u64::from(frames - 1) * self.pixel_bytes(view)
    }

    /// The temporaries of a block's attention and of its MLP. The second also covers a patch
    /// merger.
    pub(super) fn piece_bytes(&self, view: Size) -> [u64; 2] {
        let (patches, element, hidden) =
            (self.patches(view), self.device.element, self.spec.hidden as u64);
        let intermediate = if self.spec.is_gated { self.spec.gating().copies() } else { 2 }
            * self.spec.intermediate as u64;
        let attention = self.spec.attention.temporary_bytes(self.device, self.spec.has_rope);
        let residual = (2 + self.device.norm_copies() / 2) * hidden;
        [patches * (attention + residual * element), patches * (intermediate + residual) * element]
    }

    /// The memory to encode a view, without its features.
    pub fn encode_bytes(&self, view: Size) -> u64 {
        let (patches, attention) = (self.patches(view), &self.spec.attention);
        if self.spec.depth == 0 {
            // Its pixels go through a norm, and its patches through the projection.
            let normed = 3 * view.area() * self.device.norm_copies() * self.device.element;
            return self.embedding_bytes(view) + normed;
        }
        let [attention_bytes, feed_forward] = self.piece_bytes(view);
        let scores = attention.shape(patches, patches).excess_score_bytes(self.device);
        // The hidden state, and rope's cosines and sines, twice.
        let kept = patches
            * (self.spec.hidden as u64 * self.device.element + 10 * attention.head_dim as u64);
        kept + self
            .embedding_bytes(view)
            .max(self.device.peak_of([attention_bytes + scores, feed_forward]))
    }

    pub(super) fn blocks_per_step(&self, view: Size) -> usize {
        let (patches, attention) = (self.patches(view), &self.spec.attention);
        let per_patch =
            2 * self.spec.hidden as u64 * (attention.width() + 2 * self.spec.intermediate as u64);
        let per_block = patches * per_patch + attention.shape(patches, patches).flops();
        (self.device.flops_per_step() / per_block.max(1)).max(1) as usize
    }
}
