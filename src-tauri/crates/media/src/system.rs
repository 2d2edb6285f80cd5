//! Video, and sound in the rarer codecs, through `ffprobe` and `ffmpeg`.

use std::ffi::OsString;
use std::io::{self, Read};
use std::path::Path;
use std::process::{Command, Stdio};

use image::RgbImage;
use perch_prompt::{Size, VideoTrack};
use serde_json::Value;

use crate::sound::{Container, SAMPLE_RATE, Sink, floats};
use crate::video::{self, MAX_PIXELS, VideoFacts, damaged};
use crate::{Error, Result, invalid};

/// To get farther than this, seeking is quicker than decoding what lies between.
const SEEK_SECONDS: f64 = 8.0;

/// Naming the format and the protocol keeps a file from passing for a playlist of other files or addresses.
fn command(program: &str, container: Container, before_input: &[&str], path: &Path) -> Command {
    let format = if container == Container::Wav { "wav" } else { "mov" };
    let mut input = OsString::from("file:");
    input.push(path);
    let mut command = Command::new(program);
    command.args(["-v", "error", "-f", format, "-protocol_whitelist", "file", "-threads", "2"]);
    command.args(["-max_pixels", &MAX_PIXELS.to_string()]).args(before_input).arg("-i").arg(input);
    command.stdin(Stdio::null()).stdout(Stdio::piped()).stderr(Stdio::null());
    command
}

fn not_started(error: io::Error) -> Error {
    invalid(format!(
        "On Linux, reading this file needs `ffmpeg`, which cannot be run ({error}). Install it."
    ))
}

/// ffprobe writes numbers as text, and ratios as `30000/1001` or `4:3`.
fn number(value: &Value) -> Option<f64> {
    let text = value.as_str()?;
    let (above, below) = text.split_once(['/', ':']).unwrap_or((text, "1"));
    Some(above.parse::<f64>().ok()? / below.parse::<f64>().ok()?).filter(|own| own.is_normal())
}

pub(crate) fn examine(path: &Path) -> Result<VideoFacts> {
    let arguments = ["-of", "json", "-show_streams", "-show_format"];
    let answer =
        command("ffprobe", Container::Mp4, &arguments, path).output().map_err(not_started)?;
    let report: Value = serde_json::from_slice(&answer.stdout).unwrap_or_default();
    let streams = report["streams"].as_array().filter(|_| answer.status.success());
    let streams = streams.ok_or_else(|| damaged("its tracks cannot be found"))?;
    let track = |stream: &Value| {
        let side = |name| stream[name].as_f64().unwrap_or(0.0);
        let width = side("width") * number(&stream["sample_aspect_ratio"]).unwrap_or(1.0);
        let (mut width, mut height) = (width.round() as u32, side("height") as u32);
        let mut side_data = stream["side_data_list"].as_array().into_iter().flatten();
        if side_data.any(|own| own["rotation"].as_i64().is_some_and(|own| own.abs() % 180 == 90)) {
            (width, height) = (height, width);
        }
        let seconds = number(&stream["duration"]).or(number(&report["format"]["duration"]));
        let rate = number(&stream["avg_frame_rate"]).or(number(&stream["r_frame_rate"]));
        video::track(Size { width, height }, seconds.unwrap_or(0.0), rate.unwrap_or(0.0))
    };
    let is_video =
        |own: &&Value| own["codec_type"] == "video" && own["disposition"]["attached_pic"] != 1;
    Ok(VideoFacts {
        track: streams.iter().find(is_video).map(track).transpose()?,
        has_sound: streams.iter().any(|own| own["codec_type"] == "audio"),
    })
}

/// An expression that holds for these frames. It is a balanced tree, since ffmpeg limits the depth.
fn any_of(indices: &[u32], first: u32) -> String {
    match indices.split_at(indices.len() / 2) {
        ([], [only]) => format!("eq(n,{})", only - first),
        (early, late) => format!("({}+{})", any_of(early, first), any_of(late, first)),
    }
}

/// Gives `take` the frame at each index, as if the video had a constant rate.
pub(crate) fn decode_frames(
    path: &Path,
    track: &VideoTrack,
    indices: &[u32],
    take: &mut dyn FnMut(RgbImage) -> Result<()>,
) -> Result<()> {
    let (Size { width, height }, rate) = (track.size, track.rate);
    for run in indices.chunk_by(|a, b| f64::from(b - a) < SEEK_SECONDS * rate) {
        // The frames from the key frame on are kept, since one of them may still be showing.
        let start = format!("{:.6}", f64::from(run[0]) / rate);
        let filters = format!(
            "tpad=stop_mode=clone:stop_duration={SEEK_SECONDS},fps=fps={rate}:start_time=0,select='{}',scale={width}:{height}",
            any_of(run, run[0])
        );
        let mut decoder = command(
            "ffmpeg",
            Container::Mp4,
            &["-xerror", "-noaccurate_seek", "-ss", &start],
            path,
        )
        .args(["-map", "0:V:0", "-vf", &filters, "-vsync", "passthrough", "-threads", "1"])
        .args(["-frames:v", &run.len().to_string(), "-f", "rawvideo", "-pix_fmt", "rgb24", "-"])
        .spawn()
        .map_err(not_started)?;
        let taken = run.iter().try_for_each(|index| {
            let mut frame = RgbImage::new(width, height);
            match decoder.stdout.as_mut().map(|pixels| pixels.read_exact(&mut frame)) {
                Some(Ok(())) => take(frame),
                _ => {
                    Err(damaged(format!("there is no frame at {:.1} s", f64::from(*index) / rate)))
                }
            }
        });
        drop(decoder.kill().and_then(|()| decoder.wait()));
        taken?;
    }
    Ok(())
}

/// Returns whether all of the sound was decoded.
pub(crate) fn decode_sound(path: &Path, container: Container, sink: Sink) -> Result<bool> {
    let mut decoder = command("ffmpeg", container, &["-xerror"], path)
        .args(["-map", "0:a:0", "-ac", "1", "-ar", &SAMPLE_RATE.to_string(), "-f", "f32le", "-"])
        .spawn()
        .map_err(not_started)?;
    let (mut samples, mut bytes) = (decoder.stdout.take(), Vec::new());
    let mut outcome = Ok(());
    while let Some(own) = samples.as_mut().filter(|_| outcome.is_ok())
        && own.take(1 << 16).read_to_end(&mut bytes).is_ok_and(|count| count > 0)
    {
        outcome = sink(&Vec::from_iter(floats(&std::mem::take(&mut bytes))), SAMPLE_RATE);
    }
    // With its output closed, it ends by itself.
    drop(samples);
    let is_whole = decoder.wait().is_ok_and(|status| status.success());
    outcome.map(|()| is_whole)
}
