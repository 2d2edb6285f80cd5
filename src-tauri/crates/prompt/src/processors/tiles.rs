//! Idefics 3 and SmolVLM: square tiles, then an overview of the whole image.

use perch_checkpoint::{Result, Section};

use crate::{Cut, Filter, ImageProcessor, Layout, Overview, Piece, Size};

const FRAME: &str = "<fake_token_around_image>";
/// The reference processor's own cap.
const MAX_EDGE: u32 = 4096;

#[derive(Debug)]
pub struct Tiles {
    placeholder: u32,
    tile: u32,
    /// Slots along one side of a tile.
    slots: u32,
    longest_edge: u32,
    splits: bool,
    filter: Filter,
}

impl Tiles {
    pub fn new(processor: Section, placeholder: u32, tile: u32, slots: u32) -> Result<Self> {
        Ok(Self {
            placeholder,
            tile,
            slots,
            longest_edge: processor.child("size").size("longest_edge", 4 * tile as i32)? as u32,
            splits: processor.flag("do_image_splitting", true)?,
            filter: super::filter(processor, Filter::Lanczos)?,
        })
    }

    fn pieces(&self, rows: u32, columns: u32) -> Vec<Piece> {
        let slots = Piece::Slots(Size::square(self.slots));
        let mut pieces = Vec::new();
        let mut line_break = "";
        for row in 1..=rows {
            for column in 1..=columns {
                let label =
                    format!("{}{FRAME}<row_{row}_col_{column}>", std::mem::take(&mut line_break));
                pieces.extend([Piece::Text(label), slots.clone()]);
            }
            line_break = "\n";
        }
        let overview = format!("{line_break}{line_break}{FRAME}<global-img>");
        pieces.extend([Piece::Text(overview), slots, Piece::Text(FRAME.into())]);
        pieces
    }
}

/// Gives the longer side the length `long`, and the shorter what `round` makes of its share.
fn scale(size: Size, long: u32, round: impl Fn(u32) -> u32) -> Size {
    let aspect = f64::from(size.width) / f64::from(size.height);
    if size.width >= size.height {
        Size { width: long, height: round((f64::from(long) / aspect) as u32) }
    } else {
        Size { width: round((f64::from(long) * aspect) as u32), height: long }
    }
}

impl ImageProcessor for Tiles {
    fn placeholder(&self) -> u32 {
        self.placeholder
    }

    fn layout(&self, size: Size, max_side: Option<u32>) -> Layout {
        let edge = self.longest_edge.min(max_side.unwrap_or(MAX_EDGE)).clamp(1, MAX_EDGE);
        let via = scale(size, edge, |short| short.next_multiple_of(2).max(1));
        let whole_tiles = |side: u32| side.max(1).next_multiple_of(self.tile);
        let tiled = scale(via, whole_tiles(via.longest()), whole_tiles);
        let (size, cut, pieces) = if self.splits && tiled.longest() > self.tile {
            (
                tiled,
                Cut::Tiles(self.tile, Some(Overview::OfTiles)),
                self.pieces(tiled.height / self.tile, tiled.width / self.tile),
            )
        } else {
            (Size::square(self.tile), Cut::Whole, self.pieces(0, 0))
        };
        Layout { via: Some(via), size, cut, filter: self.filter, pieces }
    }
}
