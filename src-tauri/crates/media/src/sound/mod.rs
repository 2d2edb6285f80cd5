//! A recording as Whisper hears it: a log-mel spectrogram of its sound, in mono at 16 kHz. That is
//! kept in a temporary file, so a long recording takes no more memory than a short one.

mod decode;
mod mel;
mod opus;
mod resample;
mod silence;

use std::fs::File;
use std::io::{self, Write};
use std::os::unix::fs::FileExt;
use std::path::Path;

use perch_prompt::{FRAMES_PER_SECOND, WINDOW_FRAMES};

pub(crate) use decode::{Container, Sink};

use self::mel::MelAnalyser;
use self::resample::Resampler;
use crate::reader::Output;
use crate::{Error, Result, invalid};

pub const MAX_SECONDS: f64 = 6.0 * 3600.0;
pub(crate) const SAMPLE_RATE: u32 = 16_000;
/// In powers of ten. Whisper sees nothing quieter than this, below a recording's loudest value.
const DYNAMIC_RANGE: f32 = 8.0;

pub(crate) fn too_long() -> Error {
    invalid(format!("It is longer than {} hours, which is the limit.", MAX_SECONDS / 3600.0))
}

/// Writes pieces that each begin with the count of samples so far, and go on with whole frames.
pub(crate) fn analyse(path: &Path, mels: usize, output: Output) -> Result<()> {
    let (mut analyser, mut resampler) = (MelAnalyser::new(mels), None::<Resampler>);
    let mut send = |analyser: &mut MelAnalyser| {
        let values = analyser.frames.drain(..).flat_map(f32::to_le_bytes);
        output(&analyser.samples.to_le_bytes().into_iter().chain(values).collect::<Vec<_>>());
    };
    decode::decode(path, &mut |samples, rate| {
        if let Some(old) = resampler.take_if(|own| own.rate != rate) {
            analyser.push(&old.finish()?);
        }
        let own = match &mut resampler {
            Some(own) => own,
            None => resampler.insert(Resampler::new(rate)?),
        };
        analyser.push(&own.push(samples)?);
        if analyser.frames.len() >= 5 * FRAMES_PER_SECOND * mels {
            send(&mut analyser);
        }
        match analyser.samples as f64 > MAX_SECONDS * f64::from(SAMPLE_RATE) {
            true => Err(too_long()),
            false => Ok(()),
        }
    })?;
    analyser.push(&resampler.map(Resampler::finish).transpose()?.unwrap_or_default());
    analyser.finish();
    send(&mut analyser);
    Ok(())
}

#[derive(Debug)]
pub struct Spectrogram {
    /// `[frames, mels]`, as powers of ten. A short recording is padded with silence to one window.
    file: File,
    mels: usize,
    stored_frames: usize,
    samples: u64,
    loudest: f32,
}

fn unsaved(error: io::Error) -> Error {
    Error::System(format!("The recording cannot be buffered on disk: {error}."))
}

pub(crate) fn floats(bytes: &[u8]) -> impl Iterator<Item = f32> {
    bytes.as_chunks().0.iter().copied().map(f32::from_le_bytes)
}

impl Spectrogram {
    pub(crate) fn new(mels: usize) -> Result<Self> {
        let file = tempfile::tempfile().map_err(unsaved)?;
        Ok(Self { file, mels, stored_frames: 0, samples: 0, loudest: f32::MIN })
    }

    pub(crate) fn append(&mut self, piece: &[u8]) -> Result<()> {
        let Some((samples, values)) = piece.split_first_chunk() else { return Ok(()) };
        self.samples = u64::from_le_bytes(*samples);
        self.stored_frames += values.len() / 4 / self.mels;
        self.loudest = floats(values).fold(self.loudest, f32::max);
        self.file.write_all(values).map_err(unsaved)
    }

    pub fn seconds(&self) -> f64 {
        self.samples as f64 / f64::from(SAMPLE_RATE)
    }

    pub fn frames(&self) -> usize {
        self.samples as usize / mel::HOP
    }

    /// The model's input for the window from this frame on, or `None` if that is silent.
    pub fn window(&self, start: usize) -> Result<Option<Vec<f32>>> {
        let frames_within = |total: usize| total.saturating_sub(start).min(WINDOW_FRAMES);
        let mut bytes = vec![0; 4 * self.mels * frames_within(self.stored_frames)];
        self.file.read_exact_at(&mut bytes, (4 * self.mels * start) as u64).map_err(unsaved)?;
        let floor = self.loudest - DYNAMIC_RANGE;
        let mut values: Vec<f32> = floats(&bytes).map(|value| value.max(floor)).collect();
        if silence::is_silent(&values[..self.mels * frames_within(self.frames())], self.mels) {
            return Ok(None);
        }
        values.iter_mut().for_each(|value| *value = (*value + 4.0) / 4.0);
        values.resize(self.mels * WINDOW_FRAMES, 0.0);
        Ok(Some(values))
    }
}
