//! No damage to a file makes the decoders panic.

use std::io::Cursor;

use image::{ImageFormat, RgbImage};
use perch_ledger::{Ceiling, Ledger, MIB};
use perch_prompt::ImageFile;
use proptest::prelude::*;

proptest! {
    #[test]
    fn a_damaged_file_is_refused_or_decodes_to_its_declared_size(
        format in prop::sample::select(&["png", "jpg", "gif", "webp", "tiff", "bmp"][..]),
        damage in prop::collection::vec(any::<(prop::sample::Index, u8)>(), 1..4),
    ) {
        let mut file = Cursor::new(Vec::new());
        let picture = RgbImage::from_fn(9, 6, |x, y| [x as u8 * 20, y as u8 * 40, 7].into());
        picture.write_to(&mut file, ImageFormat::from_extension(format).unwrap()).unwrap();
        let mut bytes = file.into_inner();
        for (place, byte) in damage {
            *place.get_mut(&mut bytes) = byte;
        }
        let ledger = Ledger::new(Ceiling { bytes: 64 * MIB, source: "the test" });
        if let Ok(file) = ImageFile::new(bytes)
            && let Ok(reservation) = ledger.reserve(file.decode_bytes())
            && let Ok(decoded) = file.decode(&reservation)
        {
            prop_assert_eq!(decoded.dimensions(), (file.size().width, file.size().height));
        }
    }
}
