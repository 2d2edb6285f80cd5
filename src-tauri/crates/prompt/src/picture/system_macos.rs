//! HEIC and AVIF through Image I/O.

use image::{DynamicImage, RgbImage, RgbaImage};
use objc2_core_foundation::{
    CFBoolean, CFData, CFDictionary, CFNumber, CFRetained, CFString, CFType, CGPoint, CGRect,
    CGSize,
};
use objc2_core_graphics::{
    CGBitmapContextCreate, CGColorSpace, CGContext, CGImage, CGImageAlphaInfo, kCGColorSpaceSRGB,
};
use objc2_image_io::{
    CGImageSource, kCGImagePropertyOrientation, kCGImagePropertyPixelHeight,
    kCGImagePropertyPixelWidth, kCGImageSourceCreateThumbnailFromImageAlways,
    kCGImageSourceCreateThumbnailWithTransform, kCGImageSourceThumbnailMaxPixelSize,
};

use super::Header;
use crate::{Error, Result, Size};

fn undecodable(format: &str) -> Error {
    Error::InvalidImage(format!("macOS cannot decode this {format} image. It may be damaged."))
}

/// The file, and the index of the image in it that a viewer shows.
fn open(bytes: &[u8]) -> Option<(CFRetained<CGImageSource>, usize)> {
    // SAFETY: no options are passed, and the source retains the data.
    let source = unsafe { CGImageSource::with_data(&CFData::from_bytes(bytes), None) }?;
    // SAFETY: the source is live.
    let index = unsafe { source.primary_image_index() };
    Some((source, index))
}

fn upright_size(bytes: &[u8]) -> Option<Size> {
    let (source, index) = open(bytes)?;
    // SAFETY: no options are passed; a bad index gives `None`.
    let properties = unsafe { source.properties_at_index(index, None) }?;
    // SAFETY: image properties are Core Foundation values keyed by strings.
    let properties: &CFDictionary<CFString, CFType> = unsafe { properties.cast_unchecked() };
    // SAFETY: these are constants of the framework.
    let keys = unsafe {
        [kCGImagePropertyPixelWidth, kCGImagePropertyPixelHeight, kCGImagePropertyOrientation]
    };
    let [width, height, orientation] = keys
        .map(|key| u32::try_from(properties.get(key)?.downcast_ref::<CFNumber>()?.as_i64()?).ok());
    // Orientations 5 to 8 turn the image on its side.
    let (width, height) =
        if orientation >= Some(5) { (height?, width?) } else { (width?, height?) };
    Some(Size { width, height })
}

fn draw(bytes: &[u8], size: Size) -> Option<RgbImage> {
    let (source, index) = open(bytes)?;
    // A thumbnail at full size is the one call that applies the orientation.
    // SAFETY: these are constants of the framework.
    let keys = unsafe {
        [
            kCGImageSourceCreateThumbnailFromImageAlways,
            kCGImageSourceCreateThumbnailWithTransform,
            kCGImageSourceThumbnailMaxPixelSize,
        ]
    };
    let side = CFNumber::new_i64(size.longest().into());
    let values: [&CFType; 3] = [CFBoolean::new(true), CFBoolean::new(true), &side];
    let options = CFDictionary::from_slices(&keys, &values);
    // SAFETY: each option has the type that its key documents.
    let image = unsafe { source.thumbnail_at_index(index, Some(options.as_opaque())) }?;
    pixels_of(&image, size)
}

/// The image on white, in sRGB, stretched to this size.
pub fn pixels_of(image: &CGImage, size: Size) -> Option<RgbImage> {
    let (width, height) = (size.width as usize, size.height as usize);
    let mut white = vec![u8::MAX; width * height * 4];
    // SAFETY: this is a constant of the framework.
    let space = CGColorSpace::with_name(Some(unsafe { kCGColorSpaceSRGB }))?;
    let layout = CGImageAlphaInfo::NoneSkipLast.0;
    // SAFETY: `white` holds `height` rows of `width * 4` bytes, and outlives the context.
    let context = unsafe {
        CGBitmapContextCreate(
            white.as_mut_ptr().cast(),
            width,
            height,
            8,
            width * 4,
            Some(&space),
            layout,
        )
    }?;
    let frame = CGRect::new(CGPoint::ZERO, CGSize::new(width as f64, height as f64));
    CGContext::draw_image(Some(&context), frame, Some(image));
    drop(context);
    Some(DynamicImage::ImageRgba8(RgbaImage::from_raw(size.width, size.height, white)?).into_rgb8())
}

pub(super) fn header(bytes: &[u8], format: &str) -> Result<Header> {
    // Ten-bit photos decode to four channels of 16 bits.
    upright_size(bytes)
        .map(|size| Header { size, bytes_per_pixel: 8 })
        .ok_or_else(|| undecodable(format))
}

pub(super) fn decode(bytes: &[u8], format: &str, size: Size) -> Result<RgbImage> {
    draw(bytes, size).ok_or_else(|| undecodable(format))
}
