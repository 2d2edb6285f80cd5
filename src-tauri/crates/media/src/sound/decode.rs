//! Decodes a file's sound, packet by packet, and mixes its channels into one.

use std::fs::File;
use std::io::ErrorKind;
use std::os::unix::fs::FileExt;
use std::path::Path;

use perch_prompt::starts_with_box;
use symphonia::core::codecs::audio::well_known::{CODEC_ID_MP3, CODEC_ID_OPUS};
use symphonia::core::codecs::audio::{AudioCodecParameters, AudioDecoder, AudioDecoderOptions};
use symphonia::core::errors::Error as SoundError;
use symphonia::core::formats::{FormatReader, Track, TrackType};
use symphonia::core::io::MediaSourceStream;
use symphonia::core::packet::Packet;

use super::opus::OpusDecoder;
use super::{MAX_SECONDS, SAMPLE_RATE, too_long};
use crate::{Error, Result, invalid, system, unreadable};

/// Takes one channel's samples, and their rate.
pub(crate) type Sink<'a> = &'a mut dyn FnMut(&[f32], u32) -> Result<()>;

/// Those that the operating system's decoder is given.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Container {
    Mp4,
    Wav,
}

enum Decoder {
    Opus(OpusDecoder),
    Other(Box<dyn AudioDecoder>),
}

fn damaged(cause: impl std::fmt::Display) -> Error {
    invalid(format!("The sound is damaged ({cause})."))
}

fn unsupported(cause: impl std::fmt::Display) -> Error {
    invalid(format!(
        "The sound is damaged, or in a form that Perch does not read ({cause}). Convert it to WAV, MP3, M4A, FLAC or Ogg."
    ))
}

impl Decoder {
    fn new(parameters: &AudioCodecParameters) -> Result<Self> {
        if parameters.codec == CODEC_ID_OPUS {
            let decoder = parameters.extra_data.as_deref().and_then(OpusDecoder::new);
            return decoder.map(Self::Opus).ok_or_else(|| damaged("its Opus header is malformed"));
        }
        // An MP3 is often longer than it states, and all past that would be trimmed as padding.
        let options = AudioDecoderOptions::default().gapless(parameters.codec != CODEC_ID_MP3);
        let decoder = symphonia::default::get_codecs().make_audio_decoder(parameters, &options);
        decoder.map(Self::Other).map_err(unsupported)
    }

    /// Fills `samples` with the channels interleaved. Returns how many there are, and the rate.
    fn decode(&mut self, packet: &Packet, samples: &mut Vec<f32>) -> Option<(usize, u32)> {
        match self {
            Self::Opus(own) => {
                own.decode(&packet.data, samples).map(|()| (own.channels, SAMPLE_RATE))
            }
            Self::Other(own) => {
                let decoded = own.decode(packet).ok()?;
                decoded.copy_to_vec_interleaved(samples);
                Some((decoded.spec().channels().count().max(1), decoded.spec().rate()))
            }
        }
    }
}

/// How long the track says that it is, where that can be trusted.
fn stated_seconds(track: &Track, parameters: &AudioCodecParameters) -> Option<f64> {
    // Without its encoder's tag, an MP3's length is a guess from its first frames.
    if parameters.codec == CODEC_ID_MP3 && track.delay.is_none() {
        return None;
    }
    // A WAV that was written to a pipe states the largest size that there is.
    let frame_bits = parameters.bits_per_sample.zip(parameters.channels.as_ref());
    let frame_bytes = frame_bits.map_or(0, |(bits, own)| u64::from(bits / 8) * own.count() as u64);
    if track.num_frames.is_some_and(|own| own.saturating_mul(frame_bytes) >= 0x7FFF_0000) {
        return None;
    }
    Some(track.time_base?.calc_duration(track.duration?)?.as_secs_f64())
}

pub(super) fn decode(path: &Path, sink: Sink) -> Result<()> {
    let mut has_begun = false;
    let failure = match decode_here(path, &mut |samples, rate| {
        has_begun = true;
        sink(samples, rate)
    }) {
        Err(failure) if !has_begun && failure != too_long() => failure,
        outcome => return outcome,
    };
    // These also hold codecs that only the system has, such as AAC in surround sound, and Dolby's.
    let mut head = [0; 12];
    File::open(path)
        .and_then(|file| file.read_exact_at(&mut head, 0))
        .map_err(|_| failure.clone())?;
    let container = match &head[8..] {
        b"WAVE" => Container::Wav,
        _ if starts_with_box(&head) => Container::Mp4,
        _ => return Err(failure),
    };
    if system::decode_sound(path, container, sink)? { Ok(()) } else { Err(failure) }
}

fn decode_here(path: &Path, sink: Sink) -> Result<()> {
    let source =
        MediaSourceStream::new(Box::new(File::open(path).map_err(unreadable)?), Default::default());
    let (hint, options, metadata) = Default::default();
    let mut format = symphonia::default::get_probe()
        .probe(&hint, source, options, metadata)
        .map_err(unsupported)?;
    if format.format_info().short_name == "matroska"
        && format.first_track(TrackType::Video).is_some()
    {
        return Err(invalid("The video is not in MP4 or MOV format. Convert it to one of those."));
    }
    while decode_stream(&mut *format, sink)? {}
    Ok(())
}

/// Returns whether another stream follows, as one may in Ogg.
fn decode_stream(format: &mut dyn FormatReader, sink: Sink) -> Result<bool> {
    let track = format.default_track(TrackType::Audio);
    let parameters = track.and_then(|own| own.codec_params.as_ref()?.audio());
    let (track, parameters) = track.zip(parameters).ok_or_else(|| {
        invalid("The file has no sound track, or none in a codec that Perch reads.")
    })?;
    let (id, stated) = (track.id, stated_seconds(track, parameters).unwrap_or(0.0));
    if stated > MAX_SECONDS {
        return Err(too_long());
    }
    let (mut decoder, mut samples) = (Decoder::new(parameters)?, Vec::new());
    let (mut seconds, mut good, mut bad) = (0.0, 0u64, 0u64);
    let has_more = loop {
        let packet = match format.next_packet() {
            Ok(Some(packet)) if packet.track_id == id => packet,
            Ok(Some(_)) => continue,
            Ok(None) => break false,
            Err(SoundError::IoError(error)) if error.kind() == ErrorKind::UnexpectedEof => {
                break false;
            }
            Err(SoundError::ResetRequired) => break true,
            Err(error) => return Err(damaged(error)),
        };
        let Some((channels, rate)) = decoder.decode(&packet, &mut samples) else {
            bad += 1;
            continue;
        };
        let mix = |frame: &[f32]| frame.iter().sum::<f32>() / channels as f32;
        let mono = samples.chunks_exact(channels).map(mix);
        let mono: Vec<_> =
            mono.map(|own| if own.is_finite() { own.clamp(-1e5, 1e5) } else { 0.0 }).collect();
        sink(&mono, rate)?;
        (seconds, good) = (seconds + mono.len() as f64 / f64::from(rate), good + 1);
    };
    // A stream that was cut from a longer one begins with a few packets that cannot be decoded.
    if bad > 3 + good / 100 || good == 0 && bad > 0 {
        return Err(damaged(format!("{bad} of its {} packets cannot be decoded", good + bad)));
    }
    if seconds < 0.98 * stated - 0.3 {
        return Err(damaged(format!(
            "it is cut short, with {seconds:.1} of its {stated:.1} seconds"
        )));
    }
    Ok(has_more)
}
