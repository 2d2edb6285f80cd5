//! Simple pictures with known answers.

use std::io::Cursor;

use font8x8::legacy::BASIC_LEGACY;
use image::{ImageFormat, Rgb, RgbImage, imageops};
use perch_pool::{Code, ImageFile, Message, Part, Result, Role};

const SIDE: u32 = 384;
const WHITE: Rgb<u8> = Rgb([255; 3]);
const BLACK: Rgb<u8> = Rgb([0; 3]);

pub(crate) const COLOURS: [(&str, [u8; 3]); 6] = [
    ("red", [225, 20, 20]),
    ("blue", [20, 50, 225]),
    ("green", [20, 165, 40]),
    ("yellow", [250, 230, 20]),
    ("purple", [130, 30, 170]),
    ("orange", [255, 140, 0]),
];

#[derive(Debug, Clone, PartialEq)]
pub(crate) enum Picture {
    Square([u8; 3]),
    /// Each in a cell of a grid of three by three.
    Dots(Vec<u32>),
    /// In ASCII.
    Word(String),
}

impl Picture {
    fn draw(&self) -> RgbImage {
        let inked = |ink: Rgb<u8>, covers: &dyn Fn(u32, u32) -> bool| {
            RgbImage::from_fn(SIDE, SIDE, |x, y| if covers(x, y) { ink } else { WHITE })
        };
        match self {
            Self::Square(colour) => inked(Rgb(*colour), &|x, y| {
                [x, y].iter().all(|at| at.abs_diff(SIDE / 2) < SIDE * 3 / 8)
            }),
            Self::Dots(cells) => inked(BLACK, &|x, y| {
                let cell = SIDE / 3;
                let distance: u32 =
                    [x, y].iter().map(|at| (at % cell).abs_diff(cell / 2).pow(2)).sum();
                cells.contains(&(y / cell * 3 + x / cell)) && distance < (cell / 3).pow(2)
            }),
            Self::Word(word) => {
                // A margin of one letter, and a little blur to round the font's steps off.
                let (letters, side) = (word.as_bytes(), 8 * (word.len() as u32 + 2));
                let small = RgbImage::from_fn(side, side, |x, y| {
                    let letter = letters.get(((x / 8) as usize).wrapping_sub(1));
                    let row = letter.and_then(|&letter| {
                        BASIC_LEGACY[usize::from(letter)].get(y.wrapping_sub(side / 2 - 4) as usize)
                    });
                    if row.is_some_and(|row| (row >> (x % 8)) & 1 == 1) { BLACK } else { WHITE }
                });
                imageops::resize(&small, SIDE, SIDE, imageops::FilterType::CatmullRom)
            }
        }
    }

    pub fn with_question(&self, question: &str) -> Result<Message> {
        let mut png = Cursor::new(Vec::new());
        self.draw()
            .write_to(&mut png, ImageFormat::Png)
            .map_err(|error| Code::InvalidImage.because(error.to_string()))?;
        Ok(Message::new(
            Role::User,
            vec![Part::Image(ImageFile::new(png.into_inner())?), Part::Text(question.into())],
        ))
    }

    /// Keeps a model that cuts images into tiles from scaling it up first.
    pub const MAX_SIDE: u32 = 512;
}
