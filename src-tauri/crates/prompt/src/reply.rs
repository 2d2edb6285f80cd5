//! Tokens back to text, a whole character at a time.

use std::sync::Arc;

use crate::Vocabulary;

#[derive(Debug)]
pub struct Detokenizer {
    vocabulary: Arc<Vocabulary>,
    /// The start of a character whose other bytes have not come yet.
    pending: Vec<u8>,
    at_start: bool,
    /// Special tokens whose text is kept, such as `<tool_call>`.
    markers: Vec<u32>,
}

impl Detokenizer {
    /// A continuation of other text keeps its leading space.
    pub fn new(vocabulary: Arc<Vocabulary>, markers: &[&str], is_continuation: bool) -> Self {
        let markers = markers
            .iter()
            .flat_map(|marker| vocabulary.encode(marker).unwrap_or_default())
            .collect();
        Self { vocabulary, pending: Vec::new(), at_start: !is_continuation, markers }
    }

    /// The text that `token` completes. Special tokens have none, and neither has a character
    /// that the reply ends in the middle of.
    pub fn push(&mut self, token: u32) -> String {
        if self.vocabulary.is_special(token) && !self.markers.contains(&token) {
            return String::new();
        }
        let bytes = self.vocabulary.bytes(token);
        let strip = std::mem::take(&mut self.at_start) && self.vocabulary.strips_leading_space();
        self.pending.extend(bytes.strip_prefix(b" ").filter(|_| strip).unwrap_or(&bytes));
        take_whole_characters(&mut self.pending)
    }
}

fn take_whole_characters(bytes: &mut Vec<u8>) -> String {
    let tail = bytes.utf8_chunks().last().map_or(&[][..], |chunk| chunk.invalid());
    let may_continue = str::from_utf8(tail).is_err_and(|error| error.error_len().is_none());
    let end = bytes.len() - if may_continue { tail.len() } else { 0 };
    let text = String::from_utf8_lossy(&bytes[..end]).into_owned();
    bytes.drain(..end);
    text
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    fn stream(bytes: &[u8], size: usize) -> String {
        let mut pending = Vec::new();
        let pieces = bytes.chunks(size).map(|chunk| {
            pending.extend(chunk);
            take_whole_characters(&mut pending)
        });
        pieces.collect()
    }

    proptest! {
        #[test]
        fn characters_are_never_split(text in "\\PC*", size in 1..5usize) {
            prop_assert_eq!(stream(text.as_bytes(), size), text);
        }

        #[test]
        fn stray_bytes_read_as_they_do_in_one_piece(mut bytes: Vec<u8>, size in 1..5usize) {
            bytes.push(b'.');
            prop_assert_eq!(stream(&bytes, size), String::from_utf8_lossy(&bytes));
        }
    }
}
