//! Base64 as people paste it.

use base64::Engine;
use base64::engine::DecodePaddingMode;
use base64::engine::general_purpose::{GeneralPurpose, GeneralPurposeConfig, STANDARD};

use super::{MAX_IMAGE_BYTES, too_large};
use crate::{Error, Result};

const LENIENT: GeneralPurpose = GeneralPurpose::new(
    &base64::alphabet::STANDARD,
    GeneralPurposeConfig::new()
        .with_decode_padding_mode(DecodePaddingMode::RequireNone)
        .with_decode_allow_trailing_bits(true),
);

/// Takes a data URL or bare base64: in either alphabet, wrapped, percent-encoded, padded or not.
pub fn decode_base64(text: &str) -> Result<Vec<u8>> {
    let symbols = symbols(text);
    if symbols.len() / 4 * 3 > MAX_IMAGE_BYTES {
        return Err(too_large());
    }
    LENIENT
        .decode(symbols)
        .map_err(|error| Error::InvalidImage(format!("The image is not valid base64: {error}")))
}

/// The same, for any file.
pub fn decode_base64_file(text: &str) -> Result<Vec<u8>> {
    LENIENT
        .decode(symbols(text))
        .map_err(|error| Error::InvalidAttachment(format!("The file is not valid base64: {error}")))
}

fn symbols(text: &str) -> Vec<u8> {
    // Base64 has no comma, so this also drops a `data:` prefix that was added twice.
    let payload = text.rsplit_once(',').map_or(text, |(_, payload)| payload).trim();
    let mut symbols = Vec::with_capacity(payload.len());
    for byte in percent_encoding::percent_decode_str(payload) {
        match byte {
            b'-' => symbols.push(b'+'),
            b'_' => symbols.push(b'/'),
            b'=' => {}
            _ if byte.is_ascii_whitespace() => {}
            _ => symbols.push(byte),
        }
    }
    symbols
}

pub(super) fn png_data_url(png: &[u8]) -> String {
    format!("data:image/png;base64,{}", STANDARD.encode(png))
}

#[cfg(test)]
mod tests {
    use base64::engine::general_purpose::URL_SAFE_NO_PAD;
    use proptest::prelude::*;

    use super::*;

    proptest! {
        #[test]
        fn every_way_of_pasting_gives_the_same_bytes(bytes: Vec<u8>) {
            let plain = STANDARD.encode(&bytes);
            let lines: Vec<_> = plain.as_bytes().chunks(7).map(String::from_utf8_lossy).collect();
            for pasted in [
                png_data_url(&bytes),
                format!(" DATA:image/jpg;charset=utf-8;base64, {}\n", lines.join("\r\n")),
                format!("data:image/png;base64,{}", png_data_url(&bytes)),
                plain.replace('+', "%2B").replace('/', "%2f").replace('=', "%3D"),
                URL_SAFE_NO_PAD.encode(&bytes),
                format!("{plain}=="),
            ] {
                prop_assert_eq!(&decode_base64(&pasted).unwrap(), &bytes);
            }
        }
    }
}
