//! Image files: what they are, from their bytes, and the picture that a viewer would show.

mod encoding;
mod portable;
#[cfg_attr(target_os = "macos", path = "system_macos.rs")]
mod system;
mod tiff_palette;

use std::io::{Cursor, Read};
use std::path::Path;
use std::sync::Arc;

use image::{ImageFormat, RgbImage};
use perch_ledger::{Bytes, MIB, Reservation};

pub use encoding::{decode_base64, decode_base64_file};
#[cfg(target_os = "macos")]
pub use system::pixels_of;

use crate::layout::resize;
use crate::{Error, Filter, Frames, Result, Size};

pub const MAX_IMAGE_BYTES: usize = 50 << 20;
const MAX_PIXELS: u64 = 200_000_000;

#[derive(Debug, Clone, Copy)]
pub(crate) enum Format {
    Portable(ImageFormat),
    /// Only the operating system can decode it.
    System(&'static str),
}

struct Header {
    /// After the EXIF orientation is applied.
    size: Size,
    bytes_per_pixel: u64,
}

/// An image whose header has been checked against the limits.
#[derive(Clone)]
pub struct ImageFile {
    bytes: Arc<Vec<u8>>,
    format: Format,
    size: Size,
    bytes_per_pixel: u64,
    pub(crate) frames: Option<Frames>,
}

impl std::fmt::Debug for ImageFile {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "{:?} image of {}x{}", self.format, self.size.width, self.size.height)
    }
}

fn too_large() -> Error {
    Error::InvalidImage(format!(
        "The image file is larger than the limit of {}.",
        Bytes(MAX_IMAGE_BYTES as u64)
    ))
}

fn check_size(size: Size) -> Result<()> {
    let Size { width, height } = size;
    match size.area() {
        0 => Err(Error::InvalidImage("The image has no pixels.".into())),
        1..=MAX_PIXELS => size.check_aspect_ratio(),
        _ => Err(Error::InvalidImage(format!(
            "The image is {width}x{height} pixels. The limit is 200 megapixels."
        ))),
    }
}

impl ImageFile {
    pub fn new(bytes: Vec<u8>) -> Result<Self> {
        if bytes.len() > MAX_IMAGE_BYTES {
            return Err(too_large());
        }
        let format = sniff(&bytes)?;
        let Header { size, bytes_per_pixel } = match format {
            Format::Portable(format) => portable::header(&bytes, format)?,
            Format::System(name) => system::header(&bytes, name)?,
        };
        check_size(size)?;
        Ok(Self { bytes: Arc::new(bytes), format, size, bytes_per_pixel, frames: None })
    }

    pub(crate) fn of_video(self, frames: Frames) -> Self {
        Self { frames: Some(frames), ..self }
    }

    pub fn read(path: &Path) -> Result<Self> {
        let unreadable =
            |error| Error::InvalidImage(format!("The image file cannot be read: {error}."));
        let file = std::fs::File::open(path).map_err(unreadable)?;
        let mut bytes = Vec::new();
        file.take(MAX_IMAGE_BYTES as u64 + 1).read_to_end(&mut bytes).map_err(unreadable)?;
        Self::new(bytes)
    }

    pub fn size(&self) -> Size {
        self.size
    }

    pub fn bytes(&self) -> &[u8] {
        &self.bytes
    }

    /// The decoder's output and its own buffers, the picture in RGB, and a rotated copy.
    pub fn decode_bytes(&self) -> u64 {
        self.size.area() * (2 * self.bytes_per_pixel + 6) + self.bytes.len() as u64 + MIB
    }

    /// Upright, in 8-bit RGB, on white; the first frame of an animation.
    pub fn decode(&self, reservation: &Reservation) -> Result<RgbImage> {
        reservation.assert_covers(self.decode_bytes());
        match self.format {
            Format::Portable(format) => portable::decode(&self.bytes, format),
            Format::System(name) => system::decode(&self.bytes, name, self.size),
        }
    }

    /// A PNG data URL whose longer side is at most `side`.
    pub fn thumbnail(&self, side: u32, reservation: &Reservation) -> Result<String> {
        let mut png = Cursor::new(Vec::new());
        resize(&self.decode(reservation)?, self.size.within(side), Filter::Bicubic)?
            .write_to(&mut png, ImageFormat::Png)
            .map_err(|error| {
                Error::InvalidImage(format!("No preview can be made of the image: {error}"))
            })?;
        Ok(encoding::png_data_url(png.get_ref()))
    }
}

pub(crate) fn sniff(bytes: &[u8]) -> Result<Format> {
    use ImageFormat::*;
    if let Some(name) = container_brand(bytes) {
        return Ok(Format::System(name));
    }
    match image::guess_format(bytes) {
        Ok(format @ (Png | Jpeg | WebP | Gif | Tiff | Bmp)) => Ok(Format::Portable(format)),
        _ if bytes.is_empty() => Err(Error::InvalidImage("The image file is empty.".into())),
        _ => Err(Error::InvalidImage(
            "The file is not an image that Perch can read. Use PNG, JPEG, WebP, GIF, TIFF or BMP."
                .into(),
        )),
    }
}

/// HEIC and AVIF share a container, whose first box lists brands.
fn container_brand(bytes: &[u8]) -> Option<&'static str> {
    let (length, rest) = bytes.split_first_chunk::<4>()?;
    let brands = rest
        .strip_prefix(b"ftyp")?
        .chunks(4)
        .take((u32::from_be_bytes(*length) as usize / 4).saturating_sub(2));
    let names = brands.filter_map(|brand| match brand {
        b"avif" | b"avis" => Some("AVIF"),
        b"heic" | b"heix" | b"heim" | b"heis" | b"hevc" | b"hevx" => Some("HEIC"),
        b"mif1" | b"msf1" => Some("HEIF"),
        _ => None,
    });
    // The generic HEIF sorts last.
    names.min()
}
