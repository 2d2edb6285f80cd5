//! Gemma 3: every image is squeezed into the same square.

use perch_checkpoint::{Result, Section};

use crate::{Filter, ImageProcessor, Layout, Piece, Size};

#[derive(Debug)]
pub struct Fixed {
    /// The tokens before and after an image. The template writes the first.
    frame: [u32; 2],
    slot_token: u32,
    /// In tokens, and the side of what one covers in pixels.
    side: u32,
    unit: u32,
    filter: Filter,
}

impl Fixed {
    pub fn new(
        processor: Section,
        frame: [u32; 2],
        slot_token: u32,
        side: u32,
        unit: u32,
    ) -> Result<Self> {
        Ok(Self {
            frame,
            slot_token,
            side,
            unit,
            filter: super::filter(processor, Filter::Bilinear)?,
        })
    }
}

impl ImageProcessor for Fixed {
    fn placeholder(&self) -> u32 {
        self.frame[0]
    }

    fn slot_token(&self) -> u32 {
        self.slot_token
    }

    fn margin(&self) -> &'static str {
        "\n\n"
    }

    fn layout(&self, _: Size, _: Option<u32>) -> Layout {
        let grid = Size::square(self.side);
        super::single_view(
            grid,
            self.unit,
            self.filter,
            vec![Piece::Token(self.frame[0]), Piece::Slots(grid), Piece::Token(self.frame[1])],
        )
    }
}
