//! A speech model's memory and time estimates. Every window is the same size, so they do not depend
//! on the recording.

use perch_prompt::{SpecialTokens, WINDOW_FRAMES};

use super::SpeechSpec;
use crate::device::Device;

const POSITIONS: u64 = super::encoder::POSITIONS as u64;
/// Chats wait for each turn, so it is a small share of a usual step.
const TURNS_PER_STEP: u64 = 20;
/// Choosing a token makes this many arrays of the vocabulary's size, and two choices overlap.
const LOGIT_COPIES: u64 = 2 * 10;

#[derive(Debug, Clone)]
pub struct SpeechCosts {
    spec: SpeechSpec,
    pub(super) device: Device,
}

impl SpeechCosts {
    pub(super) fn new(spec: SpeechSpec, device: Device) -> Self {
        Self { spec, device }
    }

    pub fn mels(&self) -> usize {
        self.spec.mels as usize
    }

    pub fn special_tokens(&self) -> &SpecialTokens {
        &self.spec.special
    }

    /// The most tokens that the decoder holds for one window.
    pub fn context_window(&self) -> usize {
        self.spec.text_positions as usize
    }

    fn row_bytes(&self) -> u64 {
        self.spec.width as u64 * self.device.element
    }

    /// The temporaries of an encoder block's attention and of its MLP.
    pub(super) fn piece_bytes(&self) -> [u64; 2] {
        let (stack, residual) = (self.spec.encoder, 3 * self.row_bytes());
        let mlp = 3 * stack.intermediate as u64 * self.device.element;
        [stack.attention.temporary_bytes(self.device, false), mlp]
            .map(|own| POSITIONS * (own + residual))
    }

    pub(super) fn decoder_block_bytes(&self, tokens: u64) -> u64 {
        let stack = self.spec.decoder;
        let attention = stack.attention.temporary_bytes(self.device, false);
        let mlp = 3 * stack.intermediate as u64 * self.device.element;
        tokens * (2 * attention + mlp + 9 * self.row_bytes())
    }

    /// All the memory that one window takes, on the host and on the device.
    pub fn window_bytes(&self) -> u64 {
        let (spec, frames, text) = (&self.spec, WINDOW_FRAMES as u64, self.context_window() as u64);
        let spectrogram = frames * spec.mels as u64 * 4;
        let convolutions = 6 * spectrogram + 7 * frames * self.row_bytes();
        let [attention, mlp] = self.piece_bytes();
        let scores = spec.encoder.attention.shape(POSITIONS, POSITIONS);
        let block = self.device.peak_of([attention + scores.excess_score_bytes(self.device), mlp]);
        let state = 2 * spec.decoder.depth as u64 * (POSITIONS + text) * self.row_bytes();
        let logits = LOGIT_COPIES * 4 * spec.vocabulary as u64;
        // A prompt's pass is shorter than the encoder's blocks, and takes less than they do.
        let encoded = POSITIONS * self.row_bytes();
        spectrogram + convolutions.max(encoded + state + block + logits)
    }

    pub(super) fn flops_per_turn(&self) -> u64 {
        self.device.flops_per_step() / TURNS_PER_STEP
    }

    pub(super) fn block_flops(&self) -> u64 {
        let (width, stack) = (self.spec.width as u64, self.spec.encoder);
        2 * POSITIONS * width * (4 * width + 2 * stack.intermediate as u64)
            + stack.attention.shape(POSITIONS, POSITIONS).flops()
    }

    /// Of one decoder block's keys and values for the sound.
    pub(super) fn projection_flops(&self) -> u64 {
        4 * POSITIONS * (self.spec.width as u64).pow(2)
    }
}
