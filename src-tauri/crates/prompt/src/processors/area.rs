//! The Qwens: as near the image's own size as whole tokens allow, within a range of areas.

use perch_checkpoint::{Result, Section};

use crate::{Filter, ImageProcessor, Layout, Piece, Size, VideoForm};

#[derive(Debug)]
pub struct Area {
    placeholder: u32,
    /// The side of what one token covers, in pixels.
    unit: u32,
    least_pixels: f64,
    most_pixels: f64,
    filter: Filter,
    video: Option<VideoForm>,
}

impl Area {
    /// The range of areas applies where the processor names none.
    pub fn new(processor: Section, placeholder: u32, unit: u32, range: [f64; 2]) -> Result<Self> {
        let [least_pixels, most_pixels] = area_range(processor, range)?;
        let filter = super::filter(processor, Filter::Bicubic)?;
        Ok(Self { placeholder, unit, least_pixels, most_pixels, filter, video: None })
    }

    pub fn with_video(self, video: Option<VideoForm>) -> Self {
        Self { video, ..self }
    }
}

/// The least and the most pixels, with defaults for each.
pub(crate) fn area_range(processor: Section, [least, most]: [f64; 2]) -> Result<[f64; 2]> {
    let size = processor.child("size");
    // The `size` keys are misnamed: they hold areas.
    let bound =
        |key, edge, default| processor.number(key, size.number(edge, size.number(key, default)?)?);
    Ok([
        bound("min_pixels", "shortest_edge", least)?.clamp(1.0, 1e8),
        bound("max_pixels", "longest_edge", most)?.max(1.0),
    ])
}

impl ImageProcessor for Area {
    fn placeholder(&self) -> u32 {
        self.placeholder
    }

    fn video_form(&self) -> Option<&VideoForm> {
        self.video.as_ref()
    }

    fn layout(&self, size: Size, max_side: Option<u32>) -> Layout {
        let rounded = [size.width, size.height]
            .map(|side| (f64::from(side) / f64::from(self.unit)).round_ties_even());
        let cells =
            super::within_area(size, rounded, self.unit, [self.least_pixels, self.most_pixels]);
        let grid = super::capped(cells, self.unit, max_side);
        super::single_view(grid, self.unit, self.filter, vec![Piece::Slots(grid)])
    }
}
