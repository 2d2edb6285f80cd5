//! A transcript in each `response_format`.

use perch_pool::{Segment, Transcript};
use serde_json::{Value, json};

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(super) enum Format {
    Json,
    Text,
    VerboseJson,
    Srt,
    Vtt,
}

impl Format {
    pub fn named(name: &str) -> Option<Self> {
        Some(match name {
            "json" => Self::Json,
            "text" => Self::Text,
            "verbose_json" => Self::VerboseJson,
            "srt" => Self::Srt,
            "vtt" => Self::Vtt,
            _ => return None,
        })
    }

    pub fn has_times(self) -> bool {
        !matches!(self, Self::Json | Self::Text)
    }

    pub fn content_type(self) -> &'static str {
        match self {
            Self::Json | Self::VerboseJson => "application/json",
            Self::Text | Self::Srt => "text/plain; charset=utf-8",
            Self::Vtt => "text/vtt; charset=utf-8",
        }
    }

    pub fn write(self, transcript: &Transcript, task: &str, temperature: f32) -> String {
        let segments = transcript.segments.iter();
        let usage = json!({"type": "duration", "seconds": transcript.seconds.ceil() as u64});
        match self {
            Self::Text => transcript.text().lines().map(|line| format!("{line}\n")).collect(),
            Self::Json => json!({"text": transcript.text(), "usage": usage}).to_string(),
            Self::VerboseJson => {
                let entry = |(id, segment): (usize, &Segment)| {
                    let mut entry = json!(segment);
                    (entry["id"], entry["temperature"]) = (id.into(), temperature.into());
                    entry
                };
                let whole = json!({
                    "task": task,
                    "language": transcript.language,
                    "duration": transcript.seconds,
                    "text": transcript.text(),
                    "segments": segments.enumerate().map(entry).collect::<Value>(),
                    "usage": usage,
                });
                whole.to_string()
            }
            Self::Srt => segments
                .zip(1..)
                .map(|(own, number)| format!("{number}\n{}", self.cue(own)))
                .collect(),
            Self::Vtt => {
                ["WEBVTT\n\n".into()].into_iter().chain(segments.map(|own| self.cue(own))).collect()
            }
        }
    }

    /// A blank line or an arrow in the text would end the cue, and WebVTT reads tags.
    fn cue(self, segment: &Segment) -> String {
        let time = |seconds: f64| {
            let (whole, mark) =
                ((seconds * 1000.0).round() as u64, if self == Self::Srt { ',' } else { '.' });
            format!(
                "{:02}:{:02}:{:02}{mark}{:03}",
                whole / 3_600_000,
                whole / 60_000 % 60,
                whole / 1000 % 60,
                whole % 1000
            )
        };
        let line = segment.text.split_whitespace().collect::<Vec<_>>().join(" ");
        let text = match self {
            Self::Srt => line.replace("-->", "→"),
            _ => line.replace('&', "&amp;").replace('<', "&lt;").replace('>', "&gt;"),
        };
        format!("{} --> {}\n{text}\n\n", time(segment.start), time(segment.end))
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    proptest! {
        #[test]
        fn no_text_breaks_out_of_its_cue(text in "a[-<>&\n\r a]{0,12}", is_srt: bool) {
            let (start, end, tokens) = (3599.996, 3725.5, Vec::new());
            let segment = Segment { seek: 0, start, end, text, tokens, avg_logprob: 0.0, compression_ratio: 0.0, no_speech_prob: 0.0 };
            let cue = if is_srt { Format::Srt } else { Format::Vtt }.cue(&segment);
            let lines: Vec<_> = cue.lines().collect();
            prop_assert_eq!(lines[0].replace(',', "."), "00:59:59.996 --> 01:02:05.500");
            prop_assert!(lines.len() == 3 && !lines[1].contains("-->") && (is_srt || !lines[1].contains('<')));
        }
    }
}
