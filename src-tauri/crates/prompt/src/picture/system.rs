//! Systems other than macOS have no decoder for HEIC and AVIF.

use image::RgbImage;

use super::Header;
use crate::{Error, Result, Size};

fn no_decoder(format: &str) -> Error {
    Error::InvalidImage(format!(
        "This system has no decoder for {format} images. Convert the image to JPEG or PNG."
    ))
}

pub(super) fn header(_: &[u8], format: &str) -> Result<Header> {
    Err(no_decoder(format))
}

pub(super) fn decode(_: &[u8], format: &str, _: Size) -> Result<RgbImage> {
    Err(no_decoder(format))
}
