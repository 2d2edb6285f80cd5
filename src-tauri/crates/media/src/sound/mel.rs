//! The log-mel spectrogram, computed as samples arrive.

use std::f64::consts::TAU;
use std::sync::Arc;

use perch_prompt::WINDOW_FRAMES;
use realfft::{RealFftPlanner, RealToComplex};

use super::SAMPLE_RATE;

const FFT: usize = 400;
pub(super) const HOP: usize = 160;
const MIN_POWER: f32 = 1e-10;

pub(super) struct MelAnalyser {
    fft: Arc<dyn RealToComplex<f32>>,
    hann: Vec<f32>,
    /// Each mel bin's first FFT bin, and its weights from there on.
    filters: Vec<(usize, Vec<f32>)>,
    /// From the start of the next frame.
    pending: Vec<f32>,
    has_started: bool,
    /// How many have been pushed.
    pub samples: u64,
    /// `[frames, mels]`, for the caller to drain.
    pub frames: Vec<f32>,
}

/// Triangles of equal area on Slaney's mel scale, which is linear up to 1 kHz and logarithmic above.
fn filters(mels: usize) -> Vec<(usize, Vec<f32>)> {
    let (nyquist, log_step) = (f64::from(SAMPLE_RATE) / 2.0, 6.4f64.ln() / 27.0);
    let top = 15.0 + (nyquist / 1000.0).ln() / log_step;
    let hertz = |index: usize| match top * index as f64 / (mels + 1) as f64 {
        mel @ ..15.0 => mel * 200.0 / 3.0,
        mel => 1000.0 * ((mel - 15.0) * log_step).exp(),
    };
    let filter = |index| {
        let [low, peak, high] = [index, index + 1, index + 2].map(hertz);
        let weight = |bin: usize| {
            let at = bin as f64 * nyquist / (FFT / 2) as f64;
            (((at - low) / (peak - low)).min((high - at) / (high - peak)) * 2.0 / (high - low))
                as f32
        };
        let first = (0..=FFT / 2).find(|&bin| weight(bin) > 0.0).unwrap_or(0);
        (first, (first..=FFT / 2).map(weight).take_while(|&own| own > 0.0).collect())
    };
    (0..mels).map(filter).collect()
}

impl MelAnalyser {
    pub fn new(mels: usize) -> Self {
        let hann = |index: usize| (0.5 - 0.5 * (TAU * index as f64 / FFT as f64).cos()) as f32;
        Self {
            fft: RealFftPlanner::new().plan_fft_forward(FFT),
            hann: (0..FFT).map(hann).collect(),
            filters: filters(mels),
            pending: Vec::new(),
            has_started: false,
            samples: 0,
            frames: Vec::new(),
        }
    }

    pub fn push(&mut self, samples: &[f32]) {
        self.samples += samples.len() as u64;
        self.pending.extend(samples);
        // Frames are centred on their samples, so the sound is mirrored at both ends.
        if !self.has_started && self.pending.len() > FFT / 2 {
            let mirrored: Vec<_> = self.pending[1..=FFT / 2].iter().rev().copied().collect();
            self.pending.splice(..0, mirrored);
            self.has_started = true;
        }
        self.analyse();
    }

    /// Pads a recording that is shorter than a window. There is then one frame for each hop.
    pub fn finish(&mut self) {
        let samples = self.samples;
        self.push(&vec![0.0; (WINDOW_FRAMES * HOP).saturating_sub(samples as usize)]);
        let mirrored = self.pending.iter().rev().skip(1).take(FFT / 2 - HOP);
        self.pending.extend(mirrored.copied().collect::<Vec<_>>());
        self.analyse();
        self.samples = samples;
    }

    fn analyse(&mut self) {
        let (mut input, mut spectrum) = (self.fft.make_input_vec(), self.fft.make_output_vec());
        let (mut scratch, mut used) = (self.fft.make_scratch_vec(), 0);
        for frame in self.pending.windows(FFT).step_by(HOP) {
            for (tapered, (sample, weight)) in input.iter_mut().zip(frame.iter().zip(&self.hann)) {
                *tapered = sample * weight;
            }
            self.fft
                .process_with_scratch(&mut input, &mut spectrum, &mut scratch)
                .expect("the plan made the buffers");
            self.frames.extend(self.filters.iter().map(|(first, weights)| {
                let powers = spectrum[*first..]
                    .iter()
                    .zip(weights)
                    .map(|(own, weight)| own.norm_sqr() * weight);
                powers.sum::<f32>().max(MIN_POWER).log10()
            }));
            used += HOP;
        }
        self.pending.drain(..used);
    }
}

#[cfg(test)]
pub(super) mod tests {
    use proptest::prelude::*;

    use super::*;

    pub fn spectrogram(samples: &[f32], piece: usize) -> Vec<f32> {
        let mut analyser = MelAnalyser::new(80);
        samples.chunks(piece).for_each(|piece| analyser.push(piece));
        analyser.finish();
        analyser.frames
    }

    proptest! {
        #![proptest_config(ProptestConfig::with_cases(6))]
        #[test]
        fn the_frames_do_not_depend_on_how_the_samples_arrive(
            length in prop_oneof![0..900usize, 479_000..481_000usize],
            piece in 1..5000usize,
        ) {
            let samples: Vec<_> = (0..length).map(|index| (index as f32 * 0.3).sin()).collect();
            let whole = spectrogram(&samples, usize::MAX);
            prop_assert_eq!(whole.len(), 80 * WINDOW_FRAMES.max(length / HOP));
            prop_assert!(spectrogram(&samples, piece) == whole);
        }
    }
}
