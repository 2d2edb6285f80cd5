//! JSON as Python and Windows editors write it.

use std::fs;
use std::io;
use std::path::Path;

use serde_json::Value;

use crate::{Error, Result};

const MAX_BYTES: u64 = 256 << 20;

/// `None` if there is no such file.
pub fn read_json(path: &Path) -> Result<Option<Value>> {
    match fs::metadata(path) {
        Err(error) if error.kind() == io::ErrorKind::NotFound => return Ok(None),
        Ok(file) if !file.is_file() || file.len() > MAX_BYTES => {
            return Err(Error::in_file(path, "it is not a file of at most 256 MB"));
        }
        _ => {}
    }
    let bytes = fs::read(path).map_err(|error| Error::in_file(path, error))?;
    let text = decode_text(&bytes);
    parse(&text).map(Some).map_err(|error| {
        match text.contains(['\0', char::REPLACEMENT_CHARACTER]) {
            true => Error::in_file(path, "it is not UTF-8 text; save it as UTF-8"),
            false => Error::in_file(path, error),
        }
    })
}

/// Rewords a JSON parser's complaint, keeping its place. Any other cause is given as it is.
/// It goes by the text, because libraries such as `tokenizers` hand the error on as a string.
pub fn plain_cause(cause: impl std::fmt::Display) -> String {
    let text = cause.to_string();
    let place = text.rsplit_once(" at line ").and_then(|(_, place)| {
        let (line, column) = place.split_once(" column ")?;
        Some((line.parse::<u64>().ok()?, column.parse::<u64>().ok()?))
    });
    match place {
        Some(_) if text.starts_with("EOF ") => "it ends too soon".into(),
        Some((line, column)) => format!("it has a mistake on line {line}, at character {column}"),
        None => text,
    }
}

/// UTF-8, or UTF-16 with a byte-order mark. Invalid bytes become U+FFFD.
pub fn decode_text(bytes: &[u8]) -> String {
    encoding_rs::UTF_8.decode(bytes).0.into_owned()
}

fn parse(text: &str) -> serde_json::Result<Value> {
    serde_json::from_str(text).or_else(|_| serde_json::from_str(&null_non_finite(text)))
}

/// Python writes `NaN` and `Infinity`, which JSON lacks. They become `null`: no value, no bound.
fn null_non_finite(text: &str) -> String {
    let mut output = String::with_capacity(text.len());
    let (mut rest, mut in_string, mut escaped) = (text, false, false);
    while let Some(next) = rest.chars().next() {
        let after_word =
            ["NaN", "Infinity", "-Infinity"].iter().find_map(|word| rest.strip_prefix(word));
        if let Some(after) = after_word.filter(|_| !in_string) {
            output.push_str("null");
            rest = after;
            continue;
        }
        in_string ^= next == '"' && !escaped;
        escaped = in_string && next == '\\' && !escaped;
        output.push(next);
        rest = &rest[next.len_utf8()..];
    }
    output
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use serde_json::json;

    use super::*;

    #[test]
    fn a_file_in_an_unknown_encoding_is_named_as_such() {
        let file = tempfile::NamedTempFile::new().unwrap();
        fs::write(&file, b"{\0}\0").unwrap();
        assert!(read_json(file.path()).unwrap_err().to_string().contains("not UTF-8"));
    }

    #[test]
    fn a_parsers_complaint_is_reworded() {
        let cause = |text| plain_cause(parse(text).unwrap_err());
        assert_eq!(cause("{\n !"), "it has a mistake on line 2, at character 2");
        assert_eq!(cause("{"), "it ends too soon");
        assert_eq!(plain_cause("the disk is away"), "the disk is away");
    }

    proptest! {
        #[test]
        fn strings_survive_beside_non_finite_numbers(text in r#"(NaN|-?Infinity|["\\é a])*"#) {
            let source = format!(r#"{{"a": NaN, "b": {}, "c": [-Infinity, Infinity]}}"#, json!(text));
            prop_assert_eq!(parse(&source).unwrap(), json!({"a": null, "b": text, "c": [null, null]}));
        }

        #[test]
        fn every_windows_encoding_reads_back(text in "[a-zé鳥🐦\r\n]*") {
            let marked = format!("\u{feff}{text}");
            let little: Vec<u8> = marked.encode_utf16().flat_map(u16::to_le_bytes).collect();
            let big: Vec<u8> = marked.encode_utf16().flat_map(u16::to_be_bytes).collect();
            for bytes in [marked.as_bytes(), &little, &big] {
                prop_assert_eq!(&decode_text(bytes), &text);
            }
        }
    }
}
