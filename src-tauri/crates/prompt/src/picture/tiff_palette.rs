//! The TIFF decoder refuses palettes. Relabelled as grey, such a file decodes to its indices.

const PHOTOMETRIC: usize = 262;
const COLOUR_MAP: usize = 320;
const PALETTE: usize = 3;
const BLACK_IS_ZERO: u16 = 1;

pub(super) struct Paletted {
    pub as_grey: Vec<u8>,
    colours: Vec<[u8; 3]>,
}

impl Paletted {
    /// `None` for any other file.
    pub fn read(bytes: &[u8]) -> Option<Self> {
        let is_big_endian = match bytes.first_chunk()? {
            b"MM\0*" => true,
            b"II*\0" => false,
            _ => return None,
        };
        let number = |at: usize, width: usize| {
            let (digits, append) =
                (bytes.get(at..at + width)?.iter(), |value, &byte| value << 8 | usize::from(byte));
            Some(if is_big_endian { digits.fold(0, append) } else { digits.rfold(0, append) })
        };
        // An entry of the first directory is a tag, a type, a count, and a value or its offset.
        let directory = number(4, 4)?;
        let entries = (0..number(directory, 2)?).map(|index| directory + 2 + 12 * index);
        let entry = |tag| entries.clone().find(|&at| number(at, 2) == Some(tag));
        let photometric =
            entry(PHOTOMETRIC).map(|at| at + 8).filter(|&at| number(at, 2) == Some(PALETTE))?;

        // All reds, then all greens, then all blues, in 16 bits each.
        let map = entry(COLOUR_MAP)?;
        let (count, start) = (
            Some(number(map + 4, 4)? / 3).filter(|count| (1..=256).contains(count))?,
            number(map + 8, 4)?,
        );
        let level = |channel: usize, index| {
            Some((number(start + 2 * (channel * count + index), 2)? >> 8) as u8)
        };
        let colours =
            (0..count).map(|index| Some([level(0, index)?, level(1, index)?, level(2, index)?]));
        let colours = colours.collect::<Option<_>>()?;

        let mut as_grey = bytes.to_vec();
        let label =
            if is_big_endian { BLACK_IS_ZERO.to_be_bytes() } else { BLACK_IS_ZERO.to_le_bytes() };
        as_grey[photometric..photometric + 2].copy_from_slice(&label);
        Some(Self { as_grey, colours })
    }

    /// The decoder spreads indices of fewer than 8 bits over the whole range.
    pub fn colour(&self, grey: &mut image::RgbImage) {
        for pixel in grey.pixels_mut() {
            pixel.0 = self.colours[usize::from(pixel[0]) * (self.colours.len() - 1) / 255];
        }
    }
}
