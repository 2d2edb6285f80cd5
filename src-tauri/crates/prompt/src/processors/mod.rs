//! The ways in which model families size an image.

mod area;
mod budget;
mod fixed;
mod mosaic;
mod padded;
mod rows;
mod tiles;

use perch_checkpoint::{Error, Result, Section};

pub use area::Area;
pub(crate) use area::area_range;
pub use budget::Budget;
pub use fixed::Fixed;
pub use mosaic::Mosaic;
pub use padded::Padded;
pub use rows::Rows;
pub use tiles::Tiles;

use crate::{Cut, Filter, Layout, Piece, Size};

/// A grid of at least one cell, shrunk in proportion until it is at most `max_side` pixels long.
pub(crate) fn capped(cells: [f64; 2], unit: u32, max_side: Option<u32>) -> Size {
    let longest = cells[0].max(cells[1]).max(1.0);
    let allowed = max_side.map_or(longest, |side| longest.min(f64::from(side / unit)));
    let [width, height] = cells.map(|count| (count * allowed / longest).round().max(1.0) as u32);
    Size { width, height }
}

/// `rounded`, unless its area is out of the range: then a grid of the image's shape just within it.
pub(crate) fn within_area(
    size: Size,
    rounded: [f64; 2],
    unit: u32,
    [least, most]: [f64; 2],
) -> [f64; 2] {
    let (unit, area, sides) =
        (f64::from(unit), size.area() as f64, [size.width, size.height].map(f64::from));
    match rounded[0] * rounded[1] * unit * unit {
        pixels if pixels > most => sides.map(|side| (side / (area / most).sqrt() / unit).floor()),
        pixels if pixels < least => sides.map(|side| (side * (least / area).sqrt() / unit).ceil()),
        _ => rounded,
    }
}

fn single_view(grid: Size, unit: u32, filter: Filter, pieces: Vec<Piece>) -> Layout {
    let size = Size { width: grid.width * unit, height: grid.height * unit };
    Layout { via: None, size, cut: Cut::Whole, filter, pieces }
}

/// Reads `resample`, which holds Pillow's number for a filter.
fn filter(processor: Section, default: Filter) -> Result<Filter> {
    use Filter::*;
    let Some(number) = processor.count("resample")? else { return Ok(default) };
    let known = [Nearest, Lanczos, Bilinear, Bicubic, Box, Hamming].get(number as usize).copied();
    known.ok_or_else(|| Error::Unsupported(format!("resampling filter {number} is not supported")))
}
