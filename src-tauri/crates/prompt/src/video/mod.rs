//! Which frames of a video a model gets, at what size, and how they enter its prompt.

mod qwen;

use serde::{Deserialize, Serialize};

pub use qwen::{Timing, VideoForm};

use crate::{ImageFile, ImageProcessor, Part, Size};

pub const MAX_FRAMES: u32 = 128;
const FRAMES_PER_SECOND: f64 = 2.0;
/// The longer side of a frame that goes as an image. A model that tiles would take many tiles for
/// a larger one.
pub(crate) const STILL_SIDE: u32 = 512;
/// For the time that goes before each frame or group.
const LABEL_TOKENS: usize = 10;

/// A video's picture track.
#[derive(Debug, Clone, Copy, PartialEq, Serialize, Deserialize)]
pub struct VideoTrack {
    /// As a player shows it.
    pub size: Size,
    /// At least one.
    pub frames: u32,
    /// Frames a second, on average.
    pub rate: f64,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct VideoPlan {
    pub track: VideoTrack,
    /// The indices of the frames to take, in order. The last may repeat, to fill its group.
    pub frames: Vec<u32>,
    pub size: Size,
    /// How many frames the tower encodes together, if the model has a video form.
    pub group: Option<usize>,
    /// About how many it takes in the prompt.
    pub tokens: usize,
}

/// What a picture that comes from a video holds.
#[derive(Debug, Clone, Copy, PartialEq)]
pub enum Frames {
    /// One frame, which the model takes as an image.
    Still,
    /// Frames that are encoded together, each below the one before, at their final size.
    Group {
        index: u32,
        is_last: bool,
        /// From the start of one group to the start of the next.
        seconds: f64,
    },
}

/// Where a group of frames stands in M-RoPE, if the video's groups all count from one position.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct FramePosition {
    /// On the time axis.
    pub time: u32,
    /// How far the position moves on after the group.
    pub advance: u32,
}

impl FramePosition {
    pub fn of_image(grid: Size) -> Self {
        Self { time: 0, advance: grid.longest() }
    }
}

impl VideoTrack {
    pub fn seconds(&self) -> f64 {
        f64::from(self.frames) / self.rate
    }

    /// `count` indices from the first frame to the last.
    fn spread(&self, count: u32) -> Vec<u32> {
        let step = f64::from(self.frames - 1) / f64::from((count - 1).max(1));
        (0..count).map(|index| (f64::from(index) * step).round_ties_even() as u32).collect()
    }
}

/// As in `1:05` or `1:02:05`.
pub fn clock(seconds: f64) -> String {
    let whole = seconds as u64;
    match (whole / 3600, whole / 60 % 60, whole % 60) {
        (0, minutes, seconds) => format!("{minutes}:{seconds:02}"),
        (hours, minutes, seconds) => format!("{hours}:{minutes:02}:{seconds:02}"),
    }
}

impl VideoPlan {
    /// It keeps within `budget` tokens, unless one frame takes more.
    pub fn new(
        processor: &dyn ImageProcessor,
        track: VideoTrack,
        budget: usize,
        max_side: Option<u32>,
    ) -> Self {
        if let Some(form) = processor.video_form() {
            return form.plan(track, budget, max_side);
        }
        let side = STILL_SIDE.min(max_side.unwrap_or(u32::MAX));
        let size = track.size.within(side);
        let each = processor.layout(size, Some(side)).tokens() + LABEL_TOKENS;
        let wanted = ((track.seconds() * FRAMES_PER_SECOND) as u32).clamp(2, MAX_FRAMES);
        let count = wanted.min((budget / each) as u32).clamp(1, track.frames);
        Self {
            track,
            frames: track.spread(count),
            size,
            group: None,
            tokens: count as usize * each,
        }
    }

    pub fn frames_per_picture(&self) -> usize {
        self.group.unwrap_or(1)
    }

    /// `pictures` hold the plan's frames: one each, or a group each.
    pub fn parts(&self, processor: &dyn ImageProcessor, pictures: Vec<ImageFile>) -> Vec<Part> {
        let groups = self.frames.chunks(self.frames_per_picture());
        let (count, mut parts) = (groups.len(), Vec::new());
        for ((index, frames), picture) in (0..).zip(groups).zip(pictures) {
            let [first, last] =
                [frames[0], frames[frames.len() - 1]].map(|own| f64::from(own) / self.track.rate);
            let Some(form) = processor.video_form() else {
                parts.push(Part::Text(format!("[Frame at {first:.1} s]")));
                parts.push(Part::Image(picture.of_video(Frames::Still)));
                continue;
            };
            if form.timing == Timing::Timestamps {
                parts.push(Part::Text(format!("<{:.1} seconds>", (first + last) / 2.0)));
            }
            let sampled_rate =
                self.frames.len() as f64 / f64::from(self.track.frames) * self.track.rate;
            let (is_last, seconds) =
                (index as usize + 1 == count, frames.len() as f64 / sampled_rate);
            parts.push(Part::Image(picture.of_video(Frames::Group { index, is_last, seconds })));
        }
        parts
    }
}

#[cfg(test)]
mod tests {
    use perch_checkpoint::Section;
    use proptest::prelude::*;
    use serde_json::json;

    use super::*;
    use crate::processors::Area;

    proptest! {
        #[test]
        fn a_plan_keeps_to_its_budget_and_to_the_video(
            (width, height) in (64..4000u32, 64..4000u32),
            (frames, rate) in (1..200_000u32, 0.5..120.0),
            budget in 600..13_000usize,
            timing in prop::option::of(prop::sample::select(&[Timing::Timestamps, Timing::Seconds(2.0)][..])),
        ) {
            let config = json!({"size": {"shortest_edge": 4096, "longest_edge": 25_165_824}});
            let form = timing.map(|timing| VideoForm::read(Section(&config), 1, [32, 2], timing).unwrap());
            let processor = Area::new(Section(&config), 0, 32, [1.0; 2]).unwrap().with_video(form);
            let track = VideoTrack { size: Size { width, height }, frames, rate };
            let plan = VideoPlan::new(&processor, track, budget, None);
            prop_assert!(plan.tokens <= budget, "{plan:?}");
            prop_assert!((1..=MAX_FRAMES as usize).contains(&plan.frames.len()));
            prop_assert!(plan.frames.len().is_multiple_of(plan.frames_per_picture()));
            prop_assert!(plan.frames.is_sorted() && plan.frames.iter().all(|&own| own < frames));
        }
    }
}
