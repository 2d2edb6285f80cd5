//! Turns pixels into the image files that a prompt takes.

use image::codecs::jpeg::JpegEncoder;
use image::codecs::png::{CompressionType, FilterType, PngEncoder};
use image::{ExtendedColorType, ImageEncoder, RgbImage};

use crate::{Error, Result};

fn encode(picture: &RgbImage, encoder: impl ImageEncoder) -> Result<()> {
    encoder
        .write_image(picture, picture.width(), picture.height(), ExtendedColorType::Rgb8)
        .map_err(|error| Error::System(format!("A picture cannot be encoded: {error}.")))
}

pub(crate) fn png(picture: &RgbImage) -> Result<Vec<u8>> {
    let mut file = Vec::new();
    let encoder = PngEncoder::new_with_quality(&mut file, CompressionType::Fast, FilterType::Sub);
    encode(picture, encoder).map(|()| file)
}

/// A PNG or, if that is larger than `most_bytes`, as a photo's is, the best JPEG that fits.
pub(crate) fn compact(picture: &RgbImage, most_bytes: u64) -> Result<Vec<u8>> {
    let mut file = png(picture)?;
    for quality in [92, 70, 30] {
        if file.len() as u64 > most_bytes {
            file.clear();
            encode(picture, JpegEncoder::new_with_quality(&mut file, quality))?;
        }
    }
    Ok(file)
}
