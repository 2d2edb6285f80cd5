//! Cuts what Whisper wrote for one window into segments, at its timestamps.

use std::ops::Range;

const FRAMES_PER_TIMESTAMP: usize = 2;

#[derive(Debug, Clone, PartialEq, Eq)]
pub struct TimedTokens {
    /// With their timestamps.
    pub tokens: Vec<u32>,
    /// From the window's start.
    pub frames: Range<usize>,
}

/// Also returns where the next window starts, within this one's `frames`. A segment that the
/// window's end cut off is left out, since the next window starts with it.
pub fn split_window(
    tokens: &[u32],
    first_timestamp: u32,
    frames: usize,
) -> (Vec<TimedTokens>, usize) {
    let time = |token: &u32| {
        let steps = token.checked_sub(first_timestamp)? as usize;
        Some(frames.min(steps * FRAMES_PER_TIMESTAMP))
    };
    let is_time = |token: &u32| time(token).is_some();
    let mut pieces: Vec<_> = tokens.chunk_by(|a, b| !is_time(a) || !is_time(b)).collect();
    let is_closed = matches!(tokens, [.., before, last] if !is_time(before) && is_time(last));
    let is_cut_off = pieces.len() > 1 && !is_closed;
    pieces.truncate(pieces.len() - usize::from(is_cut_off));
    let segment = |tokens: &[u32]| {
        let start = tokens.first().and_then(time).unwrap_or(0);
        let end = tokens[1..].last().and_then(time).unwrap_or(frames);
        TimedTokens { tokens: tokens.to_vec(), frames: start..end }
    };
    let segments: Vec<_> = pieces.into_iter().map(segment).collect();
    let resumes_at = segments.last().filter(|_| is_cut_off).map(|last| last.frames.end);
    (segments, resumes_at.filter(|&end| end > 0).unwrap_or(frames))
}
