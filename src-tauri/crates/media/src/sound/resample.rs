//! Brings one channel of sound to the rate that Whisper hears.

use rubato::audioadapter_buffers::direct::InterleavedSlice;
use rubato::{
    Async, FixedAsync, Resampler as _, SincInterpolationParameters, SincInterpolationType,
    WindowFunction,
};

use super::SAMPLE_RATE;
use crate::{Error, Result, invalid};

const RATES: std::ops::RangeInclusive<u32> = 1000..=768_000;
const CHUNK: usize = 4096;
/// The filter's length, in samples at the lower of the two rates.
const TAPS: usize = 64;

pub(super) struct Resampler {
    pub rate: u32,
    /// `None` at Whisper's own rate.
    filter: Option<Async<f32>>,
    pending: Vec<f32>,
    samples_in: u64,
    /// With the filter's delay.
    samples_out: usize,
}

fn failed(error: impl std::fmt::Display) -> Error {
    Error::System(format!("The sound cannot be resampled: {error}."))
}

impl Resampler {
    pub fn new(rate: u32) -> Result<Self> {
        if !RATES.contains(&rate) {
            return Err(invalid(format!(
                "The sound's rate is {rate} Hz. Perch reads 1 to 768 kHz."
            )));
        }
        let taps = TAPS * rate.div_ceil(SAMPLE_RATE) as usize;
        let parameters = SincInterpolationParameters::new(taps, WindowFunction::BlackmanHarris)
            .interpolation(SincInterpolationType::Linear);
        let ratio = f64::from(SAMPLE_RATE) / f64::from(rate);
        let filter = || Async::new_sinc(ratio, 1.0, &parameters, CHUNK, 1, FixedAsync::Input);
        let filter = (rate != SAMPLE_RATE).then(filter).transpose().map_err(failed)?;
        Ok(Self { rate, filter, pending: Vec::new(), samples_in: 0, samples_out: 0 })
    }

    pub fn push(&mut self, samples: &[f32]) -> Result<Vec<f32>> {
        let Some(filter) = &mut self.filter else { return Ok(samples.to_vec()) };
        self.samples_in += samples.len() as u64;
        self.pending.extend(samples);
        let mut resampled = Vec::new();
        for chunk in self.pending.chunks_exact(CHUNK) {
            let input = InterleavedSlice::new(chunk, 1, CHUNK).map_err(failed)?;
            resampled.extend(filter.process(&input, None).map_err(failed)?.take_data());
        }
        self.pending.drain(..self.pending.len() / CHUNK * CHUNK);
        let delay = filter.output_delay().saturating_sub(self.samples_out);
        self.samples_out += resampled.len();
        Ok(resampled.split_off(delay.min(resampled.len())))
    }

    /// What the filter still holds.
    pub fn finish(mut self) -> Result<Vec<f32>> {
        let Some(filter) = &self.filter else { return Ok(Vec::new()) };
        let total = (self.samples_in * u64::from(SAMPLE_RATE) / u64::from(self.rate)) as usize;
        let given = self.samples_out.saturating_sub(filter.output_delay());
        let mut rest = self.push(&[0.0; 2 * CHUNK])?;
        rest.truncate(total.saturating_sub(given));
        Ok(rest)
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    proptest! {
        #![proptest_config(ProptestConfig::with_cases(16))]
        #[test]
        fn a_tone_keeps_its_length_pitch_and_loudness(rate in 4000..200_000u32, piece in 1..9000usize) {
            let tone = |rate: u32| {
                let phase = move |index| std::f64::consts::TAU * 100.0 * f64::from(index) / f64::from(rate);
                Vec::from_iter((0..rate).map(|index| phase(index).sin() as f32))
            };
            let (mut resampler, mut heard) = (Resampler::new(rate).unwrap(), Vec::new());
            tone(rate).chunks(piece).for_each(|piece| heard.extend(resampler.push(piece).unwrap()));
            heard.extend(resampler.finish().unwrap());
            prop_assert_eq!(heard.len(), SAMPLE_RATE as usize);
            let errors = heard.iter().zip(tone(SAMPLE_RATE)).map(|(own, exact)| (own - exact).abs());
            // The delay is known to within a sample, which shifts the phase a little.
            prop_assert!(errors.skip(200).take(15_000).fold(0.0, f32::max) < 0.1);
        }
    }
}
