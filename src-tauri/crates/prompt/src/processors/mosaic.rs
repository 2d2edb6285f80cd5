//! LFM2-VL: a small image goes whole. A large one is stretched over the grid of tiles that is
//! nearest its shape, and followed by a thumbnail.

use perch_checkpoint::{Result, Section};

use crate::{Cut, Filter, ImageProcessor, Layout, Overview, Piece, Size};

/// The vocabulary names the rows and columns up to this.
const MAX_TILES: i32 = 10;

#[derive(Debug)]
pub struct Mosaic {
    placeholder: u32,
    /// The side of what one token covers, in pixels.
    unit: u32,
    /// The fewest and the most tokens for an image that is not cut into tiles.
    tokens: [f64; 2],
    /// An image of more tokens than this is cut up.
    whole_up_to: f64,
    tile: u32,
    /// Fewest tiles first. Empty if images are never cut.
    grids: Vec<Size>,
    has_thumbnail: bool,
    has_labels: bool,
    filter: Filter,
}

impl Mosaic {
    pub fn new(config: Section, processor: Section, placeholder: u32, unit: u32) -> Result<Self> {
        let most_tiles = if processor.flag("do_image_splitting", true)? {
            processor.size("max_tiles", 10)?
        } else {
            0
        };
        let counts =
            processor.size("min_tiles", 2)?.max(2) as u32..=most_tiles.min(MAX_TILES) as u32;
        let shapes = |count: u32| {
            (1..=count)
                .filter(move |&width| count.is_multiple_of(width))
                .map(move |width| Size { width, height: count / width })
        };
        let tokens =
            [processor.size("min_image_tokens", 64)?, processor.size("max_image_tokens", 256)?]
                .map(|count| f64::from(count.min(1 << 16)));
        Ok(Self {
            placeholder,
            unit,
            tokens,
            whole_up_to: tokens[1] * processor.number("max_pixels_tolerance", 2.0)?,
            tile: (processor.size("tile_size", 512)?.min(4096) as u32).next_multiple_of(unit),
            grids: counts.flat_map(shapes).collect(),
            has_thumbnail: processor.flag("use_thumbnail", true)?,
            has_labels: config.flag("use_image_special_tokens", true)?,
            filter: super::filter(processor, Filter::Bilinear)?,
        })
    }

    /// Of two grids that match its shape equally, the larger wins if the image fills half of it.
    fn nearest_grid(&self, size: Size, max_side: Option<u32>) -> Option<Size> {
        let shape = |size: Size| f64::from(size.width) / f64::from(size.height);
        let misfit = |grid: Size| (shape(size) - shape(grid)).abs();
        let allowed = self
            .grids
            .iter()
            .copied()
            .filter(|grid| max_side.is_none_or(|side| grid.longest() * self.tile <= side));
        allowed.reduce(|best, grid| {
            let fills = 2 * size.area() > grid.area() * u64::from(self.tile).pow(2);
            if misfit(grid) < misfit(best) || misfit(grid) == misfit(best) && fills {
                grid
            } else {
                best
            }
        })
    }
}

impl ImageProcessor for Mosaic {
    fn placeholder(&self) -> u32 {
        self.placeholder
    }

    fn layout(&self, size: Size, max_side: Option<u32>) -> Layout {
        let unit = f64::from(self.unit);
        let rounded =
            [size.width, size.height].map(|side| (f64::from(side) / unit).round_ties_even());
        let cells = super::within_area(
            size,
            rounded.map(|cells| cells.max(1.0)),
            self.unit,
            self.tokens.map(|tokens| tokens * unit * unit),
        );
        let label = |text: String| Some(Piece::Text(text)).filter(|_| self.has_labels);
        let whole = super::capped(cells, self.unit, max_side);
        let mut layout = super::single_view(
            whole,
            self.unit,
            self.filter,
            label("<|image_start|>".into()).into_iter().collect(),
        );
        let grid = self
            .nearest_grid(size, max_side)
            .filter(|_| rounded[0].max(0.5) * rounded[1].max(0.5) > self.whole_up_to);
        if let Some(grid) = grid {
            for tile in 0..grid.area() as u32 {
                layout.pieces.extend(label(format!(
                    "<|img_row_{}_col_{}|>",
                    tile / grid.width + 1,
                    tile % grid.width + 1
                )));
                layout.pieces.push(Piece::Slots(Size::square(self.tile / self.unit)));
            }
            layout.pieces.extend(label("<|img_thumbnail|>".into()).filter(|_| self.has_thumbnail));
            layout.cut = Cut::Tiles(
                self.tile,
                self.has_thumbnail.then_some(Overview::OfOriginal(layout.size)),
            );
            layout.size = Size { width: grid.width * self.tile, height: grid.height * self.tile };
        }
        layout.pieces.extend((grid.is_none() || self.has_thumbnail).then_some(Piece::Slots(whole)));
        layout.pieces.extend(label("<|image_end|>".into()));
        layout
    }
}
