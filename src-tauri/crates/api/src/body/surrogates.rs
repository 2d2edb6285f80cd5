//! A JavaScript client that cuts a string in the middle of an emoji sends half of a UTF-16
//! surrogate pair, which serde_json refuses.

use memchr::memchr;

const ESCAPE_BYTES: usize = 6;
const REPLACEMENT: &[u8; ESCAPE_BYTES] = br"\ufffd";

/// The code unit of the `\uXXXX` escape at `at`, if there is one.
fn code_unit(json: &[u8], at: usize) -> Option<u32> {
    let digits = json.get(at..at + ESCAPE_BYTES)?.strip_prefix(br"\u")?;
    digits.iter().try_fold(0, |unit, &digit| Some(unit << 4 | char::from(digit).to_digit(16)?))
}

/// Turns each unpaired surrogate's escape into that of U+FFFD, which is as long.
pub(super) fn replace_unpaired(json: &mut [u8]) {
    let mut at = 0;
    while let Some(offset) = json.get(at..).and_then(|rest| memchr(b'\\', rest)) {
        at += offset;
        let is_low = |at| matches!(code_unit(json, at), Some(0xDC00..=0xDFFF));
        at += match code_unit(json, at) {
            Some(0xD800..=0xDBFF) if is_low(at + ESCAPE_BYTES) => 2 * ESCAPE_BYTES,
            Some(0xD800..=0xDFFF) => {
                json[at..at + ESCAPE_BYTES].copy_from_slice(REPLACEMENT);
                ESCAPE_BYTES
            }
            // The escaped character may be a backslash itself.
            _ => 2,
        };
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    proptest! {
        #[test]
        fn a_string_reads_as_its_lossy_utf16(
            pieces in prop::collection::vec(prop::sample::select(vec![
                (r"\ud83d", vec![0xD83D]),
                (r"\uDE00", vec![0xDE00]),
                (r"\u00e9", vec![0xE9]),
                (r"\\", vec![0x5C]),
                ("ud83d", "ud83d".encode_utf16().collect()),
            ]), 0..8),
        ) {
            let (escapes, units): (String, Vec<Vec<u16>>) = pieces.into_iter().unzip();
            let mut json = format!("\"{escapes}\"").into_bytes();
            replace_unpaired(&mut json);
            let text: String = serde_json::from_slice(&json).unwrap();
            prop_assert_eq!(text, String::from_utf16_lossy(&units.concat()));
        }

        #[test]
        fn broken_escapes_are_left_to_the_parser(text in r"(\\|u|d8|é){0,8}") {
            let mut json = text.clone().into_bytes();
            replace_unpaired(&mut json);
            prop_assert!(json == text.as_bytes() || text.contains(r"\ud8d8"));
        }
    }
}
