//! The user's own questions: JSONL, JSON or CSV, in the form of MMLU or of GSM8K.

mod answers;
mod columns;
mod json;
mod table;
#[cfg(test)]
mod tests;

use encoding_rs::{Encoding, UTF_8, UTF_16BE, UTF_16LE, WINDOWS_1252};
use perch_pool::{Bytes, Code};

use super::Question;

pub const MAX_FILE_BYTES: usize = 32 << 20;
const MAX_QUESTIONS: usize = 50_000;

/// The error is a sentence.
type Result<T> = std::result::Result<T, String>;

#[derive(Debug)]
pub(super) struct Sheet {
    pub questions: Vec<Question>,
    /// What was assumed or passed over.
    pub notes: Vec<String>,
}

/// One question as it was written.
#[derive(Debug, Default)]
struct Entry {
    /// Such as "line 3".
    place: String,
    category: String,
    question: String,
    choices: Vec<String>,
    /// The choices came as one list, whose answers count from 0 by MMLU's custom.
    has_list: bool,
    answer: String,
}

pub(super) fn read(name: &str, bytes: &[u8]) -> perch_pool::Result<Sheet> {
    sheet(bytes).map_err(|cause| Code::InvalidRequest.because(format!("{name:.200}: {cause}")))
}

fn sheet(bytes: &[u8]) -> Result<Sheet> {
    if bytes.len() > MAX_FILE_BYTES {
        return Err(format!("it is larger than the limit of {}.", Bytes(MAX_FILE_BYTES as u64)));
    }
    let mut notes = Vec::new();
    let text = decode(bytes, &mut notes)?.replace("\r\n", "\n").replace('\r', "\n");
    let (entries, has_semicolons) = match json::looks_like(&text) {
        true => (json::entries(&text)?, false),
        false => table::entries(&text, &mut notes)?,
    };
    match entries.len() {
        0 => Err("it holds no questions.".into()),
        1..=MAX_QUESTIONS => {
            Ok(Sheet { questions: answers::questions(entries, has_semicolons)?, notes })
        }
        count => Err(format!("it holds {count} questions, and the limit is {MAX_QUESTIONS}.")),
    }
}

fn decode(bytes: &[u8], notes: &mut Vec<String>) -> Result<String> {
    let unmarked = match bytes {
        [_, 0, ..] => UTF_16LE,
        [0, ..] => UTF_16BE,
        _ if std::str::from_utf8(bytes).is_ok() || Encoding::for_bom(bytes).is_some() => UTF_8,
        _ => WINDOWS_1252,
    };
    let (text, encoding, is_damaged) = unmarked.decode(bytes);
    if is_damaged || text.contains('\0') {
        return Err("it is not text. If it is a workbook, save it as CSV (UTF-8).".into());
    }
    if encoding == WINDOWS_1252 {
        notes.push("The file is not UTF-8, and was read as Windows-1252.".into());
    }
    if text.trim().is_empty() {
        return Err("it is empty.".into());
    }
    Ok(text.replace('\u{feff}', ""))
}
