//! GLM: the image keeps its shape, and black fills it out to whole tokens.

use perch_checkpoint::{Result, Section};

use crate::{Cut, Filter, ImageProcessor, Layout, Piece, Size};

#[derive(Debug)]
pub struct Padded {
    placeholder: u32,
    /// The side of what one token covers, in pixels.
    unit: u32,
    least_tokens: u64,
    most_tokens: u64,
    filter: Filter,
}

impl Padded {
    pub fn new(processor: Section, placeholder: u32, unit: u32) -> Result<Self> {
        Ok(Self {
            placeholder,
            unit,
            least_tokens: processor.size("min_image_tokens", 16)?.min(1 << 16) as u64,
            most_tokens: processor.size("max_image_tokens", 8000)? as u64,
            filter: super::filter(processor, Filter::Bicubic)?,
        })
    }

    fn covering(&self, width: f64, height: f64) -> Size {
        let [width, height] =
            [width, height].map(|side| (side.max(1.0) / f64::from(self.unit)).ceil() as u32);
        Size { width, height }
    }
}

impl ImageProcessor for Padded {
    fn placeholder(&self) -> u32 {
        self.placeholder
    }

    fn layout(&self, size: Size, max_side: Option<u32>) -> Layout {
        let [width, height] = [size.width, size.height].map(f64::from);
        let least_pixels = (self.least_tokens * u64::from(self.unit).pow(2)) as f64;
        let mut grid = self.covering(width, height);
        if grid.area() < self.least_tokens {
            let zoom = (least_pixels / (width * height)).sqrt();
            grid = self.covering((width * zoom).ceil(), (height * zoom).ceil());
        }
        if grid.area() > self.most_tokens {
            let shrunk = (1..=size.height)
                .rev()
                .map(|rows| self.covering((width * f64::from(rows) / height).floor(), rows.into()));
            grid = shrunk
                .into_iter()
                .find(|grid| grid.area() <= self.most_tokens)
                .unwrap_or(Size::square(1));
        }
        let grid = super::capped([grid.width, grid.height].map(f64::from), self.unit, max_side);
        let whole = super::single_view(grid, self.unit, self.filter, vec![Piece::Slots(grid)]);
        let most_zoom = if width * height >= least_pixels { 1.0 } else { f64::INFINITY };
        let zoom = (f64::from(whole.size.width) / width)
            .min(f64::from(whole.size.height) / height)
            .min(most_zoom);
        let fitted = |side: f64, room: u32| ((side * zoom).floor() as u32).clamp(1, room);
        let size = Size {
            width: fitted(width, whole.size.width),
            height: fitted(height, whole.size.height),
        };
        Layout { size, cut: Cut::Padded(whole.size), ..whole }
    }
}
