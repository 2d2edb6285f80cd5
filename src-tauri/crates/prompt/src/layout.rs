//! How an image is sized and cut for a tower. A layout needs only the image's size, so its memory
//! is estimated before it is decoded.

use std::borrow::Cow;

use fast_image_resize::images::{TypedImage, TypedImageRef};
use fast_image_resize::pixels::U8x3;
use fast_image_resize::{FilterType, ResizeAlg, ResizeOptions, Resizer};
use image::RgbImage;
use serde::{Deserialize, Serialize};

use crate::{Error, Result, VideoForm};

/// The longer side may be this many times the shorter.
const MAX_ASPECT_RATIO: u32 = 200;

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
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

    /// Shrunk in proportion, if need be, until no side is longer than `side`.
    pub fn within(self, side: u32) -> Self {
        let longest = u64::from(self.longest().max(side));
        let shrink = |length: u32| (u64::from(length) * u64::from(side) / longest).max(1) as u32;
        Self { width: shrink(self.width), height: shrink(self.height) }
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

/// One part of an image's tokens in the prompt.
#[derive(Debug, Clone, PartialEq, Eq)]
pub enum Piece {
    Text(String),
    Token(u32),
    /// The positions that the features of the next view fill: one for each cell of this grid.
    Slots(Size),
    /// The same, with this token between the rows.
    Rows(Size, &'static str),
}

/// How the resized image is cut into views: the pictures that the vision tower encodes.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Cut {
    Whole,
    /// In the top left corner of a black view of this size.
    Padded(Size),
    /// Squares of this side, row by row, and perhaps an overview.
    Tiles(u32, Option<Overview>),
    /// This many frames of a video, each below the one before, which make one view together.
    Frames(u32),
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Overview {
    /// All the tiles, shrunk to the size of one.
    OfTiles,
    OfOriginal(Size),
}

#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Layout {
    /// A size that the image passes through first, where the reference resamples twice.
    pub via: Option<Size>,
    pub size: Size,
    pub cut: Cut,
    pub filter: Filter,
    pub pieces: Vec<Piece>,
}

pub trait ImageProcessor: std::fmt::Debug + Send + Sync {
    /// The token that the chat template writes for an image.
    fn placeholder(&self) -> u32;

    /// The token at the positions that features fill.
    fn slot_token(&self) -> u32 {
        self.placeholder()
    }

    /// Text on both sides of the placeholder, which is tokenized with its neighbours.
    fn margin(&self) -> &'static str {
        ""
    }

    /// `None` if the model takes a video's frames as images.
    fn video_form(&self) -> Option<&VideoForm> {
        None
    }

    /// `max_side` caps the longer side that the model sees.
    fn layout(&self, size: Size, max_side: Option<u32>) -> Layout;
}

impl Layout {
    /// Each view goes through the tower by itself.
    pub fn view_sizes(&self) -> Vec<Size> {
        match self.cut {
            Cut::Whole => vec![self.size],
            Cut::Padded(size) => vec![size],
            Cut::Frames(count) => vec![Size { height: self.size.height / count, ..self.size }],
            Cut::Tiles(side, overview) => {
                let tile = Size::square(side);
                let overview = overview.map(|overview| {
                    if let Overview::OfOriginal(size) = overview { size } else { tile }
                });
                std::iter::repeat_n(tile, (self.size.area() / tile.area()) as usize)
                    .chain(overview)
                    .collect()
            }
        }
    }

    /// How many frames each view holds.
    pub fn frames(&self) -> u32 {
        if let Cut::Frames(count) = self.cut { count } else { 1 }
    }

    pub fn views_bytes(&self) -> u64 {
        let area: u64 = self.view_sizes().into_iter().map(Size::area).sum();
        3 * area * u64::from(self.frames())
    }

    /// How many tokens it takes in a prompt, if each piece of text is one.
    pub fn tokens(&self) -> usize {
        let tokens = |piece: &Piece| match piece {
            Piece::Text(_) | Piece::Token(_) => 1,
            Piece::Slots(grid) => grid.area() as usize,
            Piece::Rows(grid, _) => grid.area() as usize + grid.height as usize - 1,
        };
        self.pieces.iter().map(tokens).sum()
    }

    /// The most that resizing holds beside the decoded picture.
    pub(crate) fn resize_bytes(&self, original: Size) -> u64 {
        let first = self.via.unwrap_or(self.size);
        let one_axis_done = u64::from(first.width) * u64::from(original.height);
        3 * (one_axis_done + first.area() + 2 * self.size.area()) + self.views_bytes()
    }

    pub(crate) fn views(&self, picture: RgbImage) -> Result<Vec<RgbImage>> {
        let thumbnail = match self.cut {
            Cut::Tiles(_, Some(Overview::OfOriginal(size))) => {
                Some(resize(&picture, size, self.filter)?)
            }
            _ => None,
        };
        let sized =
            self.via.into_iter().chain([self.size]).try_fold(picture, |picture, size| {
                if picture.dimensions() == (size.width, size.height) {
                    Ok(picture)
                } else {
                    resize(&picture, size, self.filter)
                }
            })?;
        match self.cut {
            Cut::Whole | Cut::Frames(_) => Ok(vec![sized]),
            Cut::Padded(size) => {
                let mut view = RgbImage::new(size.width, size.height);
                image::imageops::replace(&mut view, &sized, 0, 0);
                Ok(vec![view])
            }
            Cut::Tiles(side, overview) => {
                let mut views = Vec::new();
                for top in (0..self.size.height).step_by(side as usize) {
                    for left in (0..self.size.width).step_by(side as usize) {
                        views.push(
                            image::imageops::crop_imm(&sized, left, top, side, side).to_image(),
                        );
                    }
                }
                let shrunk = (overview == Some(Overview::OfTiles))
                    .then(|| resize(&sized, Size::square(side), self.filter));
                views.extend(shrunk.transpose()?.or(thumbnail));
                Ok(views)
            }
        }
    }
}

/// Width first, then height, rounding to 8 bits in between, as Pillow does.
pub fn resize(picture: &RgbImage, size: Size, filter: Filter) -> Result<RgbImage> {
    let algorithm = match filter {
        Filter::Nearest => ResizeAlg::Nearest,
        Filter::Lanczos => ResizeAlg::Convolution(FilterType::Lanczos3),
        Filter::Bilinear => ResizeAlg::Convolution(FilterType::Bilinear),
        Filter::Bicubic => ResizeAlg::Convolution(FilterType::CatmullRom),
        Filter::Box => ResizeAlg::Convolution(FilterType::Box),
        Filter::Hamming => ResizeAlg::Convolution(FilterType::Hamming),
    };
    let options = ResizeOptions::new().resize_alg(algorithm);
    let pass = |source: &RgbImage, width: u32, height: u32| {
        // The untyped form would compile the kernels of every pixel type, which takes minutes.
        let view = TypedImageRef::<U8x3>::from_buffer(source.width(), source.height(), source);
        let mut resized = RgbImage::new(width, height);
        let mut target = TypedImage::from_buffer(width, height, &mut resized).ok()?;
        Resizer::new().resize_typed(&view.ok()?, &mut target, &options).ok()?;
        Some(resized)
    };
    let narrowed = match picture.width() == size.width {
        true => Some(Cow::Borrowed(picture)),
        false => pass(picture, size.width, picture.height()).map(Cow::Owned),
    };
    narrowed
        .and_then(|narrowed| {
            if narrowed.height() == size.height {
                Some(narrowed.into_owned())
            } else {
                pass(&narrowed, size.width, size.height)
            }
        })
        .ok_or_else(|| {
            Error::InvalidImage(format!(
                "The image cannot be resized to {}x{}.",
                size.width, size.height
            ))
        })
}
