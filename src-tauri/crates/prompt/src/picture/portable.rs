//! The formats that are decoded in Rust, on every system.

use std::io::Cursor;

use image::metadata::Orientation;
use image::{DynamicImage, ImageDecoder, ImageError, ImageFormat, ImageReader, Limits, RgbImage};

use super::tiff_palette::Paletted;
use super::{Header, MAX_PIXELS};
use crate::{Error, Result, Size};

/// Four channels of 32 bits.
const MAX_BYTES_PER_PIXEL: u64 = 16;

fn damaged(format: ImageFormat, error: impl std::fmt::Display) -> Error {
    let name = format!("{format:?}").to_uppercase();
    Error::InvalidImage(format!("The {name} image cannot be decoded: {}", error.to_string().trim()))
}

fn open(bytes: &[u8], format: ImageFormat) -> Result<(impl ImageDecoder, Orientation)> {
    let mut limits = Limits::no_limits();
    limits.max_alloc = Some(MAX_PIXELS * MAX_BYTES_PER_PIXEL);
    let mut reader = ImageReader::with_format(Cursor::new(bytes), format);
    reader.limits(limits);
    let mut decoder = reader.into_decoder().map_err(|error| match error {
        ImageError::Limits(_) => {
            Error::InvalidImage("The image is larger than the limit of 200 megapixels.".into())
        }
        error => damaged(format, error),
    })?;
    // Viewers show a photo with damaged metadata as it is stored.
    let orientation = decoder.orientation().unwrap_or(Orientation::NoTransforms);
    Ok((decoder, orientation))
}

pub(super) fn header(bytes: &[u8], format: ImageFormat) -> Result<Header> {
    use Orientation::*;
    // The PNG decoder refuses a huge size before it will tell it, and the error should name it.
    if let (ImageFormat::Png, Some(fields)) = (format, bytes.get(12..24))
        && let [b"IHDR", width, height] = fields.as_chunks().0.iter().collect::<Vec<_>>()[..]
    {
        super::check_size(Size {
            width: u32::from_be_bytes(*width),
            height: u32::from_be_bytes(*height),
        })?;
    }
    let paletted = Paletted::read(bytes);
    let (decoder, orientation) =
        open(paletted.as_ref().map_or(bytes, |file| &file.as_grey), format)?;
    let (width, height) = decoder.dimensions();
    let size = match orientation {
        Rotate90 | Rotate270 | Rotate90FlipH | Rotate270FlipH => {
            Size { width: height, height: width }
        }
        _ => Size { width, height },
    };
    Ok(Header { size, bytes_per_pixel: decoder.color_type().bytes_per_pixel().into() })
}

pub(super) fn decode(bytes: &[u8], format: ImageFormat) -> Result<RgbImage> {
    if format == ImageFormat::Jpeg && jpeg_is_cut_short(bytes) {
        return Err(damaged(format, "the file is cut short"));
    }
    let paletted = Paletted::read(bytes);
    let (decoder, orientation) =
        open(paletted.as_ref().map_or(bytes, |file| &file.as_grey), format)?;
    let decoded = DynamicImage::from_decoder(decoder).map_err(|error| damaged(format, error))?;
    let mut flat = on_white(decoded);
    paletted.iter().for_each(|file| file.colour(&mut flat));
    let mut picture = DynamicImage::ImageRgb8(flat);
    picture.apply_orientation(orientation);
    Ok(picture.into_rgb8())
}

/// The JPEG decoder would fill the missing part with grey, and the model would describe that.
fn jpeg_is_cut_short(bytes: &[u8]) -> bool {
    let mut rest = bytes.get(2..).unwrap_or_default();
    // Step over the segments before the first scan, since a thumbnail in them has its own end.
    while let [0xFF, marker, high, low, ..] = *rest {
        let length =
            if marker == 0xFF { 1 } else { 2 + usize::from(u16::from_be_bytes([high, low])) };
        rest = rest.get(length..).unwrap_or_default();
        if marker == 0xDA {
            break;
        }
    }
    !rest.windows(2).rev().any(|pair| pair == [0xFF, 0xD9])
}

fn on_white(decoded: DynamicImage) -> RgbImage {
    if !decoded.color().has_alpha() {
        return decoded.into_rgb8();
    }
    let clear = decoded.into_rgba8();
    let mut flat = RgbImage::new(clear.width(), clear.height());
    for (target, source) in flat.pixels_mut().zip(clear.pixels()) {
        let [red, green, blue, alpha] = source.0.map(u32::from);
        target.0 = [red, green, blue]
            .map(|value| ((value * alpha + 255 * (255 - alpha) + 127) / 255) as u8);
    }
    flat
}
