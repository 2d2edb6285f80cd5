//! Tells silence, hiss and hum from speech, since Whisper invents words for them. Speech rises and
//! falls with each syllable, and they do not.

/// Levels are averaged over this many frames, a tenth of a second, and over bands of mel bins.
const SLOT_FRAMES: usize = 10;
const BANDS: usize = 6;
/// In powers of ten: 6 dB.
const MIN_RISE: f32 = 0.6;
/// About that of a 16-bit recording's last few bits.
const MIN_LEVEL: f32 = -6.0;

/// `values` is `[frames, mels]`, as powers of ten.
pub(super) fn is_silent(values: &[f32], mels: usize) -> bool {
    let width = mels / BANDS;
    (0..BANDS).all(|band| {
        let level = |slot: &[f32]| {
            let own = slot.chunks(mels).flat_map(|frame| &frame[band * width..][..width]);
            (own.map(|value| 10f32.powf(*value)).sum::<f32>() / (SLOT_FRAMES * width) as f32)
                .log10()
        };
        let mut levels: Vec<f32> = values.chunks_exact(SLOT_FRAMES * mels).map(level).collect();
        levels.sort_by(f32::total_cmp);
        // One loud slot is a click.
        let [.., second_loudest, _] = levels[..] else { return true };
        second_loudest < MIN_LEVEL || second_loudest - levels[levels.len() / 4] < MIN_RISE
    })
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;
    use crate::sound::mel::tests::spectrogram;

    proptest! {
        #![proptest_config(ProptestConfig::with_cases(6))]
        #[test]
        fn steady_noise_is_silent_and_a_syllable_in_it_is_not(
            mut seed: u64,
            loudness in 0.002..0.3f32,
            hum in 0.0..0.1f32,
            start in 0..470_000usize,
        ) {
            let mut samples = Vec::from_iter((0..480_000).map(|index| {
                seed = seed.wrapping_mul(6_364_136_223_846_793_005).wrapping_add(1);
                loudness * ((seed >> 40) as f32 / (1 << 24) as f32 - 0.5) + hum * (index as f32 * 0.02).sin()
            }));
            prop_assert!(is_silent(&spectrogram(&samples, usize::MAX), 80));
            for (index, sample) in samples[start..start + 4000].iter_mut().enumerate() {
                *sample += loudness * (index as f32 * 0.3).sin();
            }
            prop_assert!(!is_silent(&spectrogram(&samples, usize::MAX), 80));
        }
    }
}
