//! What encoding a view costs in memory and time, from its size alone.

use perch_ledger::MIB;
use perch_prompt::Size;

use super::EncoderSpec;
use crate::device::Device;

/// Where MLX has no fused attention, queries go in runs whose scores are at most this large.
const MAX_SCORE_BYTES: u64 = 16 * MIB;
const MIN_QUERIES: u64 = 32;
/// How many arrays of a kind MLX has alive at once, while it runs ahead of the device.
const LIVE_ACTIVATIONS: u64 = 5;
const LIVE_SCORES: u64 = 2;

#[derive(Debug, Clone)]
pub struct TowerCosts {
    spec: EncoderSpec,
    device: Device,
}

impl TowerCosts {
    pub(super) fn new(spec: EncoderSpec, device: Device) -> Self {
        Self { spec, device }
    }

    fn patches(&self, view: Size) -> u64 {
        view.area() / (self.spec.patch as u64).pow(2)
    }

    pub fn features_bytes(&self, view: Size) -> u64 {
        let tokens = view.area() / u64::from(self.spec.token_side()).pow(2);
        tokens * self.spec.output as u64 * self.spec.output_depths as u64 * self.device.element
    }

    /// What encoding holds beside the features.
    pub fn encode_bytes(&self, view: Size) -> u64 {
        let patches = self.patches(view);
        let scores = self
            .spec
            .attention
            .shape(self.queries_at_once(view) as u64, patches)
            .score_bytes(self.device);
        let width =
            (self.spec.inner as u64).max(self.spec.attention.width()) + self.spec.hidden as u64;
        let pixels = 3 * view.area() * (2 + 2 * 4);
        pixels + LIVE_ACTIVATIONS * patches * width * self.device.element + LIVE_SCORES * scores
    }

    pub(super) fn queries_at_once(&self, view: Size) -> usize {
        let patches = self.patches(view);
        let runs = self
            .spec
            .attention
            .shape(patches, patches)
            .score_bytes(self.device)
            .div_ceil(MAX_SCORE_BYTES);
        patches.div_ceil(runs.max(1)).max(MIN_QUERIES).min(patches).max(1) as usize
    }

    pub(super) fn blocks_per_step(&self, view: Size) -> usize {
        let (patches, attention) = (self.patches(view), &self.spec.attention);
        let per_patch =
            2 * self.spec.hidden as u64 * (attention.width() + 2 * self.spec.inner as u64);
        let per_block = patches * per_patch + attention.shape(patches, patches).flops();
        (self.device.flops_per_step() / per_block.max(1)).max(1) as usize
    }
}
