//! Tells what a file is from its first bytes.

use std::fs::File;
use std::io::Read;
use std::os::unix::fs::FileExt;
use std::path::Path;

use perch_ledger::{GIB, MIB};
use serde::{Deserialize, Serialize};

use super::unreadable;
use crate::{Error, MAX_IMAGE_BYTES, Result, picture};

/// The limit of the largest formats.
pub const MAX_FILE_BYTES: u64 = 4 * GIB;
const MATROSKA_MARK: &[u8] = b"\x1A\x45\xDF\xA3";
const OGG_MARK: &[u8] = b"OggS\0";
const MAX_OGG_PAGE_BYTES: u64 = 27 + 255 * 256;
const CUT_SHORT: &str = "The file is cut short. Copy or download it again.";
const HEAD_BYTES: u64 = 1024;
/// A fragmented video has two boxes for each fragment.
const MAX_BOXES: usize = 100_000;
/// A file with one of these that holds text is not what its sender thinks: often an error page.
const BINARY_EXTENSIONS: [&str; 20] = [
    "aac", "avif", "bmp", "docx", "flac", "gif", "heic", "jpeg", "jpg", "m4a", "mov", "mp3", "mp4",
    "ogg", "opus", "pdf", "png", "tiff", "wav", "webp",
];

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum FileFormat {
    Image,
    Text,
    Pdf,
    Docx,
    Sound,
    /// MP4 or QuickTime. It may turn out to hold sound alone.
    Video,
}

impl FileFormat {
    pub(super) fn max_bytes(self) -> u64 {
        match self {
            Self::Image => MAX_IMAGE_BYTES as u64,
            Self::Text => 16 * MIB,
            Self::Pdf | Self::Docx => 200 * MIB,
            Self::Sound | Self::Video => MAX_FILE_BYTES,
        }
    }

    pub fn described(self) -> &'static str {
        match self {
            Self::Image => "an image",
            Self::Text => "a text file",
            Self::Pdf => "a PDF",
            Self::Docx => "a Word document",
            Self::Sound => "a recording",
            Self::Video => "a video",
        }
    }

    pub fn is_document(self) -> bool {
        matches!(self, Self::Text | Self::Pdf | Self::Docx)
    }
}

fn refused<T>(cause: impl Into<String>) -> Result<T> {
    Err(Error::InvalidAttachment(cause.into()))
}

pub(super) fn identify(file: &File, name: &str) -> Result<FileFormat> {
    let mut head = Vec::new();
    file.take(HEAD_BYTES).read_to_end(&mut head).map_err(unreadable)?;
    let extension = Path::new(name).extension().unwrap_or_default().to_string_lossy();
    let format = by_head(&head, &extension.to_lowercase())?;
    if matches!(format, FileFormat::Sound | FileFormat::Video) && starts_with_box(&head) {
        check_boxes(file)?;
    }
    if head.starts_with(OGG_MARK) {
        check_last_page(file)?;
    }
    Ok(format)
}

pub(super) fn by_head(head: &[u8], extension: &str) -> Result<FileFormat> {
    let holds = |mark: &[u8]| head.windows(mark.len()).any(|window| window == mark);
    let at = |start: usize, mark: &[u8]| head.get(start..).is_some_and(|own| own.starts_with(mark));
    let is_control = |byte: &u8| matches!(byte, 0..=6 | 14..=25 | 28..=31);
    let is_utf16 = matches!(head, [0xFF, 0xFE, ..] | [0xFE, 0xFF, ..]);
    let is_video = [b"V_MP", b"V_VP", b"V_AV"].iter().any(|codec| holds(*codec));
    let as_text = || match BINARY_EXTENSIONS.contains(&extension) {
        true => refused(format!(
            "The file is named .{extension}, and is not in that format. It may be damaged."
        )),
        false => Ok(FileFormat::Text),
    };
    match head {
        [] => refused("The file is empty."),
        b"%PDF" => refused("The PDF is damaged: it is cut short."),
        _ if head.trim_ascii().starts_with(b"%PDF-") || extension == "pdf" && holds(b"%PDF-") => {
            Ok(FileFormat::Pdf)
        }
        // Before the other marks, since a text may well begin with "BM" or "ID3".
        _ if is_utf16 || !head.iter().any(is_control) => as_text(),
        _ if picture::sniff(head).is_ok() => Ok(FileFormat::Image),
        _ if at(0, b"PK\x03\x04") => Ok(FileFormat::Docx),
        _ if at(0, b"\xD0\xCF\x11\xE0") => refused(
            "It is an Office file that is locked with a password, or in an old format such as .doc. Save it as DOCX or PDF, without a password.",
        ),
        _ if starts_with_box(head) && (at(8, b"M4A") || at(8, b"M4B") || extension == "m4a") => {
            Ok(FileFormat::Sound)
        }
        _ if starts_with_box(head) => Ok(FileFormat::Video),
        _ if at(8, b"AVI ")
            || at(0, b"OggS") && holds(b"theora")
            || at(0, MATROSKA_MARK) && is_video =>
        {
            refused("The video is not in MP4 or MOV format. Convert it to one of those.")
        }
        // An MP3 frame, or AAC's, begins with eleven set bits.
        [0xFF, 0xE0..=0xFF, ..] => Ok(FileFormat::Sound),
        _ if [&b"ID3"[..], b"fLaC", b"OggS", MATROSKA_MARK].iter().any(|own| at(0, own))
            || [b"WAVE", b"AIFF", b"AIFC"].iter().any(|own| at(8, *own))
            || extension == "mp3" =>
        {
            Ok(FileFormat::Sound)
        }
        // A log may hold a stray control character.
        _ if !head.contains(&0) => as_text(),
        _ => refused(
            "The file is not in a format that Perch reads, and its NUL bytes show that it is not text in UTF-8. Perch reads images, PDF, DOCX, text, WAV, MP3, M4A, FLAC, Ogg, MP4 and MOV.",
        ),
    }
}

/// MP4 and QuickTime files are a row of boxes, each of which begins with its size and its type.
pub fn starts_with_box(head: &[u8]) -> bool {
    matches!(head.get(4..8), Some(b"ftyp" | b"moov" | b"mdat" | b"wide" | b"free"))
}

/// Decoders play what there is of a file that is cut short, and say nothing of the rest.
fn check_boxes(file: &File) -> Result<()> {
    let (length, mut start) = (file.metadata().map_err(unreadable)?.len(), 0u64);
    for _ in 0..MAX_BOXES {
        let mut header = [[0; 4]; 4];
        if file.read_exact_at(header.as_flattened_mut(), start).is_err() {
            break;
        }
        let [size, kind, high, low] = header;
        let [size, high, low] = [size, high, low].map(|own| u64::from(u32::from_be_bytes(own)));
        let size = if size == 1 { high << 32 | low } else { size };
        if size > length - start && matches!(&kind, b"mdat" | b"moov" | b"moof") {
            return refused(CUT_SHORT);
        }
        // A size of 0 reaches the end of the file, and some cameras append data of their own.
        if !(8..=length - start).contains(&size) {
            break;
        }
        start += size;
    }
    Ok(())
}

/// An Ogg file states no length. Each page does: its 27th byte counts the sizes that follow it.
fn check_last_page(file: &File) -> Result<()> {
    let length = file.metadata().map_err(unreadable)?.len();
    let mut tail = vec![0; length.min(MAX_OGG_PAGE_BYTES) as usize];
    let start = length - tail.len() as u64;
    file.read_exact_at(&mut tail, start).map_err(unreadable)?;
    let body = |page: &[u8]| {
        let (sizes, body) = page.get(27..)?.split_at_checked(page[26].into())?;
        Some(body.len() >= sizes.iter().map(|&size| usize::from(size)).sum())
    };
    match tail.windows(OGG_MARK.len()).rposition(|own| own == OGG_MARK) {
        Some(last) if body(&tail[last..]) != Some(true) => refused(CUT_SHORT),
        _ => Ok(()),
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    proptest! {
        #[test]
        fn text_is_text_whatever_mark_it_begins_with(
            text in "(BM|ID3|GIF89a|OggS|fLaC|Our free|x = '%PDF-')[ -~é\t\r\n]{0,40}"
        ) {
            prop_assert_eq!(by_head(text.as_bytes(), "txt"), Ok(FileFormat::Text));
            prop_assert!(by_head(text.as_bytes(), "mp3").is_err());
        }

        #[test]
        fn any_bytes_get_a_format_or_a_refusal(start in "(\0\0\0.(ftyp|mdat))?", rest: Vec<u8>) {
            let file = crate::AttachedFile::from_reader(start.as_bytes().chain(&rest[..]), "a");
            prop_assert!(matches!(file, Ok(_) | Err(Error::InvalidAttachment(_))));
        }
    }
}
