//! The Qwens: as near the image's own size as whole tokens allow, within a range of areas.

use perch_checkpoint::{Result, Section};

use crate::{Filter, ImageProcessor, Layout, Piece, Size};

#[derive(Debug)]
pub struct Area {
    placeholder: u32,
    /// The side of what one token covers, in pixels.
    unit: u32,
    least_pixels: f64,
    most_pixels: f64,
    filter: Filter,
}

impl Area {
    pub fn new(processor: Section, placeholder: u32, unit: u32) -> Result<Self> {
        let size = processor.child("size");
        // The `size` keys are misnamed: they hold areas.
        let bound = |key, edge, default| {
            processor.number(key, size.number(edge, size.number(key, default)?)?)
        };
        Ok(Self {
            placeholder,
            unit,
            least_pixels: bound("min_pixels", "shortest_edge", 65_536.0)?.clamp(1.0, 1e8),
            most_pixels: bound("max_pixels", "longest_edge", 16_777_216.0)?.max(1.0),
            filter: super::filter(processor, Filter::Bicubic)?,
        })
    }
}

impl ImageProcessor for Area {
    fn placeholder(&self) -> u32 {
        self.placeholder
    }

    fn layout(&self, size: Size, max_side: Option<u32>) -> Layout {
        let (unit, area) = (f64::from(self.unit), size.area() as f64);
        let sides = [size.width, size.height].map(f64::from);
        let mut cells = sides.map(|side| (side / unit).round_ties_even());
        let rounded_area = cells[0] * cells[1] * unit * unit;
        if rounded_area > self.most_pixels {
            cells = sides.map(|side| (side / (area / self.most_pixels).sqrt() / unit).floor());
        } else if rounded_area < self.least_pixels {
            cells = sides.map(|side| (side * (self.least_pixels / area).sqrt() / unit).ceil());
        }
        let grid = super::capped(cells, self.unit, max_side);
        super::single_view(grid, self.unit, self.filter, vec![Piece::Slots(grid)])
    }
}
