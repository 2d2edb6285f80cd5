//! A document as pages of text and pictures. Pictures are drawn later, for the pages that are chosen.

mod docx;
mod pdf;
mod text;

use std::path::Path;

use perch_ledger::{Bytes, MIB};
use perch_prompt::{FileFormat, Size};
use serde::{Deserialize, Serialize};

use crate::reader::{Output, to_json};
use crate::{Result, invalid, picture};

const MAX_TEXT_BYTES: u64 = 16 * MIB;
/// The longer side of a picture. Print on a whole page stays legible at it.
const MAX_SIDE: u32 = 1568;

#[derive(Debug, Clone, Default, Serialize, Deserialize)]
pub struct Document {
    /// A PDF's own. Other formats are cut into pages of about the same length.
    pub pages: Vec<Vec<Block>>,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub enum Block {
    Text(String),
    Picture(Picture),
    /// Names something that no model can be shown, such as "a chart".
    Unreadable(String),
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub enum PictureKind {
    /// A whole page whose text is in its pixels.
    Scan,
    Figure,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Picture {
    pub kind: PictureKind,
    /// As it will be drawn.
    pub size: Size,
    source: Source,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
enum Source {
    /// A PDF page's index, and the left, top, right and bottom of a part of it, in points.
    Region(usize, [i32; 4]),
    /// A file in a Word document's archive.
    Entry(String),
}

impl Picture {
    /// The most that its image file takes.
    pub fn file_bytes(&self) -> u64 {
        self.size.area() + 4096
    }
}

/// Writes each page as JSON.
pub(crate) fn read(path: &Path, format: FileFormat, output: Output) -> Result<()> {
    let mut total = 0;
    let mut add_page = |page: Vec<Block>| {
        let length = |block: &Block| if let Block::Text(text) = block { text.len() } else { 64 };
        total += page.iter().map(length).sum::<usize>() as u64;
        if total > MAX_TEXT_BYTES {
            return Err(too_much_text());
        }
        output(&to_json(&page));
        Ok(())
    };
    let blocks = match format {
        FileFormat::Pdf => return pdf::read(path, &mut add_page),
        FileFormat::Docx => docx::read(path)?,
        _ => vec![Block::Text(text::read(path)?)],
    };
    text::paginate(blocks).into_iter().try_for_each(add_page)
}

fn too_much_text() -> crate::Error {
    invalid(format!(
        "The file expands to more than {} of text, which is the limit.",
        Bytes(MAX_TEXT_BYTES)
    ))
}

/// Writes each picture as an image file.
pub(crate) fn draw(
    path: &Path,
    format: FileFormat,
    pictures: &[Picture],
    output: Output,
) -> Result<()> {
    let pdf = (format == FileFormat::Pdf).then(|| pdf::open(path)).transpose()?;
    for own in pictures {
        let pixels = match (&own.source, &pdf) {
            (Source::Region(page, region), Some(pdf)) => pdf::draw(pdf, *page, *region, own.size)?,
            (Source::Entry(name), None) => docx::draw(path, name, own.size)?,
            _ => return Err(invalid("The file has changed. Attach it again.")),
        };
        output(&picture::compact(&pixels, own.file_bytes())?);
    }
    Ok(())
}
