//! Gemma 4: the largest size of the image's shape that stays within a number of tokens.

use perch_checkpoint::{Result, Section};

use crate::{Filter, ImageProcessor, Layout, Piece, Size};

#[derive(Debug)]
pub struct Budget {
    placeholder: u32,
    /// The tokens before and after an image.
    frame: [u32; 2],
    /// The side of what one token covers, in pixels.
    unit: u32,
    tokens: u32,
    filter: Filter,
}

impl Budget {
    pub fn new(processor: Section, placeholder: u32, frame: [u32; 2], unit: u32) -> Result<Self> {
        let tokens = processor.size("max_soft_tokens", 280)?.min(1 << 16) as u32;
        Ok(Self {
            placeholder,
            frame,
            unit,
            tokens,
            filter: super::filter(processor, Filter::Bicubic)?,
        })
    }
}

impl ImageProcessor for Budget {
    fn placeholder(&self) -> u32 {
        self.placeholder
    }

    fn layout(&self, size: Size, max_side: Option<u32>) -> Layout {
        let (unit, tokens) = (f64::from(self.unit), f64::from(self.tokens));
        let [width, height] = [size.width, size.height].map(f64::from);
        let zoom = (tokens * unit * unit / (width * height)).sqrt();
        let cells = match [width, height].map(|side| (zoom * side / unit).floor()) {
            [_, 0.0] => [(width / height).floor().min(tokens), 1.0],
            [0.0, _] => [1.0, (height / width).floor().min(tokens)],
            cells => cells,
        };
        let grid = super::capped(cells, self.unit, max_side);
        let pieces =
            vec![Piece::Token(self.frame[0]), Piece::Slots(grid), Piece::Token(self.frame[1])];
        super::single_view(grid, self.unit, self.filter, pieces)
    }
}
