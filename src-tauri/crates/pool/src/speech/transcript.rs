//! What was said in a recording.

use std::io::{self, Write};

use flate2::write::ZlibEncoder;
use perch_engine::WindowTokens;
use perch_prompt::{FRAMES_PER_SECOND, SpeechTokenizer, TimedTokens, clock, split_window};
use serde::{Deserialize, Serialize};

/// A window is dropped if the model doubts both that anyone speaks, and what it wrote.
const MAX_NO_SPEECH: f32 = 0.6;
const MIN_LOGPROB: f32 = -1.0;

#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Transcript {
    /// The speech model's id.
    pub model: String,
    /// The English name of the language that is spoken.
    pub language: String,
    pub seconds: f64,
    pub segments: Vec<Segment>,
}

/// As OpenAI's API has it. The last three figures are those of its whole window.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Segment {
    /// The frame at which its window starts.
    pub seek: usize,
    pub start: f64,
    pub end: f64,
    pub text: String,
    pub tokens: Vec<u32>,
    pub avg_logprob: f32,
    /// Text that repeats itself has a high one.
    pub compression_ratio: f32,
    pub no_speech_prob: f32,
}

impl Transcript {
    pub fn text(&self) -> String {
        self.segments.iter().map(|segment| &*segment.text).collect::<String>().trim().into()
    }

    /// A line for each segment, after its time.
    pub(super) fn timed_text(&self) -> String {
        let line = |own: &Segment| format!("[{}] {}\n", clock(own.start), own.text.trim());
        self.segments.iter().map(line).collect()
    }
}

fn compression_ratio(text: &str) -> f32 {
    let mut encoder = ZlibEncoder::new(io::sink(), Default::default());
    let done = encoder.write_all(text.as_bytes()).and_then(|()| encoder.try_finish());
    done.map_or(0.0, |()| text.len() as f32 / encoder.total_out() as f32)
}

/// The segments of the window that has these `frames` from `seek` on, and how far to move on.
pub(super) fn segments_of(
    window: &WindowTokens,
    tokenizer: &SpeechTokenizer,
    (seek, frames): (usize, usize),
) -> (Vec<Segment>, usize) {
    let avg_logprob = window.logprob / (window.tokens.len() + 1) as f32;
    if window.no_speech_probability > MAX_NO_SPEECH && avg_logprob < MIN_LOGPROB {
        return (Vec::new(), frames);
    }
    let (pieces, advance) = split_window(&window.tokens, tokenizer.special.first_timestamp, frames);
    let compression_ratio = compression_ratio(&tokenizer.decode(&window.tokens));
    let seconds = |frame: usize| (seek + frame) as f64 / FRAMES_PER_SECOND as f64;
    let segment = |TimedTokens { tokens, frames }| Segment {
        seek,
        start: seconds(frames.start),
        end: seconds(frames.end),
        text: tokenizer.decode(&tokens),
        tokens,
        avg_logprob,
        compression_ratio,
        no_speech_prob: window.no_speech_probability,
    };
    (pieces.into_iter().map(segment).filter(|own| !own.text.trim().is_empty()).collect(), advance)
}
