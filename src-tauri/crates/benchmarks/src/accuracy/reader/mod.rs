//! The user's own questions: JSONL, JSON or CSV, in the form of MMLU or of GSM8K.

mod answers;
mod columns;
mod json;
mod table;
#[cfg(test)]
mod tests;

use encoding_rs::{UTF_8, WINDOWS_1252};
use perch_pool::{Bytes, Code, Failure};

use super::Question;

pub const MAX_FILE_BYTES: usize = 32 << 20;
const MAX_QUESTIONS: usize = 50_000;
/// The text as it is decoded, split into cells, made into prompts and written in the report.
const TEXT_COPIES: u64 = 12;
/// What a cell, a row or a JSON value takes, however short it is.
const BYTES_PER_CELL: u64 = 300;

/// The error is a sentence.
type Result<T> = std::result::Result<T, String>;

#[derive(Debug)]
pub(super) struct QuestionSet {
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

fn refusal(name: &str, cause: String) -> Failure {
    Code::InvalidRequest.because(format!("{name:.200}: {cause}"))
}

pub(super) fn check_size(name: &str, bytes: usize) -> perch_pool::Result<()> {
    if bytes > MAX_FILE_BYTES {
        let limit = Bytes(MAX_FILE_BYTES as u64);
        return Err(refusal(name, format!("it is larger than the limit of {limit}.")));
    }
    Ok(())
}

/// An upper bound on the memory of reading a file and reporting on its questions.
pub(super) fn memory_bytes(file: &[u8]) -> u64 {
    let cells = file.iter().filter(|byte| b",;\t|\r\n[:'".contains(byte)).count();
    file.len() as u64 * TEXT_COPIES + cells as u64 * BYTES_PER_CELL
}

pub(super) fn read(name: &str, bytes: &[u8]) -> perch_pool::Result<QuestionSet> {
    check_size(name, bytes.len())?;
    parse(bytes).map_err(|cause| refusal(name, cause))
}

fn parse(bytes: &[u8]) -> Result<QuestionSet> {
    let mut notes = Vec::new();
    let text = decode(bytes, &mut notes)?.replace("\r\n", "\n").replace('\r', "\n");
    let (entries, has_semicolons) = match json::looks_like(&text) {
        true => (json::entries(&text)?, false),
        false => table::entries(&text, &mut notes)?,
    };
    match entries.len() {
        0 => Err("it holds no questions.".into()),
        1..=MAX_QUESTIONS => {
            Ok(QuestionSet { questions: answers::questions(entries, has_semicolons)?, notes })
        }
        count => Err(format!("it holds {count} questions, and the limit is {MAX_QUESTIONS}.")),
    }
}

fn decode(bytes: &[u8], notes: &mut Vec<String>) -> Result<String> {
    // Excel's plain "CSV" is Windows-1252. A byte-order mark overrides either encoding.
    let unmarked = if str::from_utf8(bytes).is_ok() { UTF_8 } else { WINDOWS_1252 };
    let (text, encoding, is_damaged) = unmarked.decode(bytes);
    if is_damaged || text.contains('\0') {
        let name = encoding.name();
        return Err(format!("it is not {name} text. If it is a table, save it as CSV (UTF-8)."));
    }
    if encoding == WINDOWS_1252 {
        notes.push("The file is not UTF-8, and was read as Windows-1252.".into());
    }
    if text.trim().is_empty() {
        return Err("it is empty.".into());
    }
    Ok(text.replace('\u{feff}', ""))
}
