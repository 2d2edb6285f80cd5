//! The Qwens' video form: the tower encodes neighbouring frames together, as one grid of tokens.

use perch_checkpoint::{Result, Section};

use super::{FRAMES_PER_SECOND, FramePosition, LABEL_TOKENS, MAX_FRAMES, VideoPlan, VideoTrack};
use crate::processors::{area_range, capped, within_area};
use crate::{Cut, Filter, Layout, Piece, Size};

/// Where the budget leaves fewer tokens than this for a group, there are fewer groups.
const MIN_GROUP_TOKENS: usize = 64;
const MAX_GROUP_FRAMES: u32 = 8;

/// How the model learns when each group of frames is.
#[derive(Debug, Clone, Copy, PartialEq)]
pub enum Timing {
    /// Qwen3-VL and later: its time is written before it, and it is placed like an image.
    Timestamps,
    /// Qwen2.5-VL: the time axis of M-RoPE moves this far in a second.
    Seconds(f32),
    /// Qwen2-VL: that axis counts the groups.
    Order,
}

#[derive(Debug)]
pub struct VideoForm {
    /// At the positions that features fill.
    pub(crate) token: u32,
    pub(crate) timing: Timing,
    /// The side of what one token covers, in pixels.
    unit: u32,
    group: u32,
    /// The least and the most area: of all frames together with timestamps, and otherwise of each.
    pixels: [f64; 2],
    frames_per_second: f64,
    min_frames: u32,
}

impl VideoForm {
    /// `group` is how many frames the tower encodes together.
    pub fn read(
        processor: Section,
        token: u32,
        [unit, group]: [u32; 2],
        timing: Timing,
    ) -> Result<Self> {
        let is_separate = processor.has("video_processor");
        let processor = if is_separate { processor.child("video_processor") } else { processor };
        let token_area = f64::from(unit).powi(2);
        Ok(Self {
            token,
            timing,
            unit,
            group: group.min(MAX_GROUP_FRAMES),
            pixels: area_range(processor, [128.0 * token_area, 768.0 * token_area])?,
            frames_per_second: processor.number("fps", FRAMES_PER_SECOND)?,
            min_frames: processor.size("min_frames", 4)? as u32,
        })
    }

    /// The frames that transformers samples, if `most` allows as many.
    fn sample(&self, track: &VideoTrack, most: u32) -> Vec<u32> {
        let wanted = (track.seconds() * self.frames_per_second) as u32;
        let count = wanted.max(self.min_frames).min(most).min(track.frames);
        if self.timing == Timing::Timestamps {
            return track.spread(count);
        }
        let count = (count / self.group * self.group).max(1);
        let step = f64::from(track.frames) / f64::from(count);
        let index = |number: u32| (f64::from(number) * step) as f32 as u32;
        (0..count).map(|number| index(number).min(track.frames - 1)).collect()
    }

    pub(super) fn plan(
        &self,
        track: VideoTrack,
        budget: usize,
        max_side: Option<u32>,
    ) -> VideoPlan {
        let most_groups = (budget / (MIN_GROUP_TOKENS + LABEL_TOKENS)) as u32;
        let mut frames =
            self.sample(&track, most_groups.clamp(1, MAX_FRAMES / self.group) * self.group);
        let group = self.group as usize;
        frames.resize(frames.len().next_multiple_of(group), frames[frames.len() - 1]);
        let (groups, unit) = (frames.len() / group, f64::from(self.unit));

        let sharing = if self.timing == Timing::Timestamps { frames.len() as f64 } else { 1.0 };
        let [least, most] = self.pixels.map(|area| area / sharing);
        let affordable = (budget / groups).saturating_sub(LABEL_TOKENS).max(1) as f64 * unit * unit;
        let range = [least.min(affordable / 2.0), most.min(affordable)];
        let rounded = [track.size.width, track.size.height]
            .map(|side| (f64::from(side) / unit).round_ties_even());
        let grid = capped(within_area(track.size, rounded, self.unit, range), self.unit, max_side);
        VideoPlan {
            track,
            frames,
            size: Size { width: grid.width * self.unit, height: grid.height * self.unit },
            group: Some(group),
            tokens: groups * (grid.area() as usize + LABEL_TOKENS),
        }
    }

    /// For a picture of this size that holds the group `index`, which lasts `seconds`.
    pub(crate) fn layout(
        &self,
        size: Size,
        (index, is_last, seconds): (u32, bool, f64),
    ) -> (Layout, Option<FramePosition>) {
        let grid =
            Size { width: size.width / self.unit, height: size.height / self.group / self.unit };
        let time = match self.timing {
            Timing::Timestamps => None,
            // In float32, as transformers has it, since the result is rounded down.
            Timing::Seconds(speed) => Some((index as f32 * (speed * seconds as f32)) as u32),
            Timing::Order => Some(index),
        };
        let advance = |time: u32| if is_last { grid.longest().max(time + 1) } else { 0 };
        let (cut, pieces) = (Cut::Frames(self.group), vec![Piece::Slots(grid)]);
        (
            Layout { via: None, size, cut, filter: Filter::Bicubic, pieces },
            time.map(|time| FramePosition { time, advance: advance(time) }),
        )
    }
}
