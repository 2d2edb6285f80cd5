//! A video's frames. The operating system's decoder gives them at full size, and they are resized here.

use std::path::Path;

use image::RgbImage;
use perch_ledger::MIB;
use perch_prompt::{Filter, Size, VideoPlan, VideoTrack, resize};
use serde::{Deserialize, Serialize};

use crate::reader::Output;
use crate::sound::too_long;
use crate::{Error, MAX_SECONDS, Result, invalid, picture, system};

/// 8K has 35 million.
pub(crate) const MAX_PIXELS: u64 = 36_000_000;
const MAX_RATE: f64 = 1000.0;

#[derive(Debug, Clone, Copy, Serialize, Deserialize)]
pub struct VideoFacts {
    /// `None` if the file holds sound alone.
    pub track: Option<VideoTrack>,
    pub has_sound: bool,
}

/// What the system's decoder takes for frames of this size, beside the reader's own heap.
pub fn decoder_bytes(size: Size) -> u64 {
    64 * MIB + 32 * size.area()
}

pub(crate) fn damaged(cause: impl std::fmt::Display) -> Error {
    invalid(format!(
        "The video is damaged, or in a codec that cannot be decoded here ({cause:.200})."
    ))
}

pub(crate) fn track(size: Size, seconds: f64, rate: f64) -> Result<VideoTrack> {
    match () {
        _ if size.area() == 0 || !(seconds > 0.0 && rate > 0.0) => Err(damaged("it has no frames")),
        _ if size.area() > MAX_PIXELS || rate > MAX_RATE => Err(invalid(format!(
            "The video has {}x{} pixels at {rate:.0} frames a second. The limits are 36 megapixels and {MAX_RATE}.",
            size.width, size.height
        ))),
        _ if seconds > MAX_SECONDS => Err(too_long()),
        _ => Ok(VideoTrack { size, frames: ((seconds * rate).round() as u32).max(1), rate }),
    }
}

pub(crate) fn examine(path: &Path) -> Result<VideoFacts> {
    let facts = system::examine(path)?;
    match facts.track.is_some() || facts.has_sound {
        true => Ok(facts),
        false => Err(damaged("it has neither pictures nor sound")),
    }
}

/// Writes a PNG of each of the plan's frames, or of each group with one frame below the other.
pub(crate) fn take_frames(path: &Path, plan: &VideoPlan, output: Output) -> Result<()> {
    let mut distinct = plan.frames.clone();
    distinct.dedup();
    let (mut repeats, mut stacked) = (plan.frames.chunk_by(|a, b| a == b), Vec::new());
    let height = plan.size.height * plan.frames_per_picture() as u32;
    system::decode_frames(path, &plan.track, &distinct, &mut |frame| {
        let frame = resize(&frame, plan.size, Filter::Bicubic).map_err(damaged)?;
        for _ in repeats.next().unwrap_or_default() {
            stacked.extend_from_slice(&frame);
            if stacked.len() == frame.len() * plan.frames_per_picture() {
                let group =
                    RgbImage::from_raw(plan.size.width, height, std::mem::take(&mut stacked));
                output(&picture::png(&group.unwrap_or_default())?);
            }
        }
        output(&[]);
        Ok(())
    })
}
