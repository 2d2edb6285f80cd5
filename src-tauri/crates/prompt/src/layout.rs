//! How an image is sized and cut for a tower. A layout needs only the image's size, so an image is
//! priced before it is decoded.

use fast_image_resize::images::{Image, ImageRef};
use fast_image_resize::{FilterType, PixelType, ResizeAlg, ResizeOptions, Resizer};
use image::RgbImage;

use crate::{Error, Result};

/// The longer side may be this many times the shorter.
const MAX_ASPECT_RATIO: u32 = 200;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Size {
    pub width: u32,
    pub height: u32,
}

impl Size {
    pub fn square(side: u32) -> Self {
        Self { width: side, height: side }
    }

    pub fn area(self) -> u64 {
        u64::from(self.width) * u64::from(self.height)
    }

    pub fn longest(self) -> u32 {
        self.width.max(self.height)
    }

    pub(crate) fn check_aspect_ratio(self) -> Result<()> {
        if self.longest() <= self.width.min(self.height).saturating_mul(MAX_ASPECT_RATIO) {
            return Ok(());
        }
        Err(Error::InvalidImage(format!(
            "The image is {}x{} pixels. One side may be at most {MAX_ASPECT_RATIO} times the other; crop it.",
            self.width, self.height
        )))
    }
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Filter {
    Nearest,
    Lanczos,
    Bilinear,
    Bicubic,
    Box,
    Hamming,
}

/// A stretch of what stands for an image in the prompt.
#[derive(Debug, Clone, PartialEq, Eq)]
pub enum Piece {
    Text(String),
    Token(u32),
    /// The positions that the features of the next view fill: one for each cell of this grid.
    Slots(Size),
}

#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Layout {
    /// A size that the image passes through first, where the reference resamples twice.
    pub via: Option<Size>,
    pub size: Size,
    /// Cut into squares of this side, row by row, followed by an overview of the same size.
    pub tile: Option<u32>,
    pub filter: Filter,
    pub pieces: Vec<Piece>,
}

pub trait ImageProcessor: std::fmt::Debug + Send + Sync {
    /// The token that the chat template writes for an image.
    fn placeholder(&self) -> u32;

    /// `max_side` caps the longer side that the model sees.
    fn layout(&self, size: Size, max_side: Option<u32>) -> Layout;
}

impl Layout {
    /// Each view goes through the tower by itself, and all have this size.
    pub fn view_size(&self) -> Size {
        self.tile.map_or(self.size, Size::square)
    }

    pub fn view_count(&self) -> usize {
        self.pieces.iter().filter(|piece| matches!(piece, Piece::Slots(_))).count()
    }

    pub fn views_bytes(&self) -> u64 {
        3 * self.view_size().area() * self.view_count() as u64
    }

    /// The most that resizing holds beside the decoded picture.
    pub(crate) fn resize_bytes(&self, original: Size) -> u64 {
        let first = self.via.unwrap_or(self.size);
        let one_axis_done = u64::from(first.width) * u64::from(original.height);
        3 * (one_axis_done + first.area() + 2 * self.size.area()) + self.views_bytes()
    }

    pub(crate) fn views(&self, picture: RgbImage) -> Result<Vec<RgbImage>> {
        let sized = self
            .via
            .into_iter()
            .chain([self.size])
            .try_fold(picture, |picture, size| resize(picture, size, self.filter))?;
        let Some(tile) = self.tile else { return Ok(vec![sized]) };
        let mut views = Vec::new();
        for top in (0..self.size.height).step_by(tile as usize) {
            for left in (0..self.size.width).step_by(tile as usize) {
                views.push(image::imageops::crop_imm(&sized, left, top, tile, tile).to_image());
            }
        }
        views.push(resize(sized, Size::square(tile), self.filter)?);
        Ok(views)
    }
}

/// Width first, then height, rounding to 8 bits in between, as Pillow does.
pub(crate) fn resize(picture: RgbImage, size: Size, filter: Filter) -> Result<RgbImage> {
    let algorithm = match filter {
        Filter::Nearest => ResizeAlg::Nearest,
        Filter::Lanczos => ResizeAlg::Convolution(FilterType::Lanczos3),
        Filter::Bilinear => ResizeAlg::Convolution(FilterType::Bilinear),
        Filter::Bicubic => ResizeAlg::Convolution(FilterType::CatmullRom),
        Filter::Box => ResizeAlg::Convolution(FilterType::Box),
        Filter::Hamming => ResizeAlg::Convolution(FilterType::Hamming),
    };
    let options = ResizeOptions::new().resize_alg(algorithm);
    let pass = |source: RgbImage, width: u32, height: u32| {
        if source.dimensions() == (width, height) {
            return Some(source);
        }
        let view = ImageRef::new(source.width(), source.height(), &source, PixelType::U8x3).ok()?;
        let mut target = Image::new(width, height, PixelType::U8x3);
        Resizer::new().resize(&view, &mut target, &options).ok()?;
        RgbImage::from_raw(width, height, target.into_vec())
    };
    let height = picture.height();
    pass(picture, size.width, height)
        .and_then(|narrowed| pass(narrowed, size.width, size.height))
        .ok_or_else(|| {
            Error::InvalidImage(format!(
                "The image cannot be resized to {}x{}.",
                size.width, size.height
            ))
        })
}
