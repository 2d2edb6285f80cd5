//! Images as requests carry them.

use perch_pool::{Code, ImageFile, Result, decode_base64};

/// A data URL, or bare base64.
pub(crate) fn from_url(url: &str) -> Result<ImageFile> {
    let scheme = url
        .trim_start()
        .split_once("://")
        .map(|(scheme, _)| scheme)
        .filter(|scheme| scheme.len() <= 16);
    if let Some(scheme) = scheme.filter(|scheme| !scheme.starts_with("data")) {
        return Err(Code::InvalidImage.because(format!(
            "Perch does not fetch {scheme}:// images. Send the image as a base64 data URL."
        )));
    }
    Ok(ImageFile::new(decode_base64(url)?)?)
}
