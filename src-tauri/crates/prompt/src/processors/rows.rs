//! Pixtral: shrunk to fit a square, rounded up to whole tokens, with a token after each row.

use perch_checkpoint::{Result, Section};

use crate::{Filter, ImageProcessor, Layout, Piece, Size};

#[derive(Debug)]
pub struct Rows {
    placeholder: u32,
    /// The side of what one token covers, in pixels.
    unit: u32,
    longest_edge: u32,
    filter: Filter,
}

impl Rows {
    pub fn new(processor: Section, placeholder: u32, unit: u32) -> Result<Self> {
        let longest_edge = processor.child("size").size("longest_edge", 1024)? as u32;
        Ok(Self {
            placeholder,
            unit,
            longest_edge,
            filter: super::filter(processor, Filter::Bicubic)?,
        })
    }
}

impl ImageProcessor for Rows {
    fn placeholder(&self) -> u32 {
        self.placeholder
    }

    fn layout(&self, size: Size, max_side: Option<u32>) -> Layout {
        let shrink = (f64::from(size.longest()) / f64::from(self.longest_edge)).max(1.0);
        let cells = [size.width, size.height]
            .map(|side| ((f64::from(side) / shrink).floor() / f64::from(self.unit)).ceil());
        let grid = super::capped(cells, self.unit, max_side);
        super::single_view(
            grid,
            self.unit,
            self.filter,
            vec![Piece::Rows(grid, "[IMG_BREAK]"), Piece::Text("[IMG_END]".into())],
        )
    }
}
