//! Text from a pipe or a file on standard input: UTF-8, or UTF-16 with a byte-order mark.

use std::io::{self, BufRead, StdinLock};
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use encoding_rs::{Decoder, UTF_8};
use perch_pool::{Bytes, MAX_TEXT_BYTES};
use tokio::time::timeout;

use crate::output::note;

const QUIET_WAIT: Duration = Duration::from_secs(1);
const LONGEST_WAIT: Duration = Duration::from_secs(10);

/// Whether standard input gives its first byte, or ends, before the wait is over. ssh, CI runners
/// and other programs often leave a pipe open that they will never write to.
pub async fn starts_in_time() -> Result<bool> {
    // An error is reported by the read that follows.
    let mut started = tokio::task::spawn_blocking(|| drop(io::stdin().lock().fill_buf()));
    if let Ok(joined) = timeout(QUIET_WAIT, &mut started).await {
        return Ok(joined.map(|()| true)?);
    }
    note("Waiting for text on standard input. If there is none, add `< /dev/null`.");
    let has_started = timeout(LONGEST_WAIT - QUIET_WAIT, started).await.is_ok();
    if !has_started {
        note(&format!(
            "warning: standard input was silent for {} seconds, so only the prompt is sent. \
             To wait for a slow command, add --wait-for-stdin.",
            LONGEST_WAIT.as_secs()
        ));
    }
    Ok(has_started)
}

pub struct PipedText<R> {
    source: R,
    /// `None` once the source has ended.
    decoder: Option<Decoder>,
    /// Decoded, and not yet handed out.
    unread: String,
}

impl PipedText<StdinLock<'static>> {
    pub fn of_stdin() -> Self {
        Self::new(io::stdin().lock())
    }
}

impl<R: BufRead> PipedText<R> {
    fn new(source: R) -> Self {
        Self { source, decoder: Some(UTF_8.new_decoder()), unread: String::new() }
    }

    pub fn all(mut self) -> Result<String> {
        while self.decode_more()? {}
        Ok(self.unread.replace("\r\n", "\n"))
    }

    /// Without its line ending.
    pub fn next_line(&mut self) -> Result<Option<String>> {
        let mut searched = 0;
        while !self.unread[searched..].contains('\n') {
            searched = self.unread.len();
            if !self.decode_more()? {
                break;
            }
        }
        let end = self.unread.find('\n').map_or(self.unread.len(), |newline| newline + 1);
        Ok(self.unread.drain(..end).as_str().lines().next().map(String::from))
    }

    /// Waits for more input. False if it had already ended.
    fn decode_more(&mut self) -> Result<bool> {
        let Some(decoder) = &mut self.decoder else { return Ok(false) };
        let bytes = self.source.fill_buf().context("standard input cannot be read")?;
        let (start, has_ended) = (self.unread.len(), bytes.is_empty());
        self.unread.reserve(decoder.max_utf8_buffer_length(bytes.len()).unwrap_or_default());
        let (_, used, is_damaged) = decoder.decode_to_string(bytes, &mut self.unread, has_ended);
        self.source.consume(used);
        self.decoder.take_if(|_| has_ended);
        ensure!(
            !is_damaged && !self.unread[start..].contains('\0'),
            "standard input is not text in UTF-8, or in UTF-16 with a byte-order mark. Send an \
             image with --image, and convert other text first, as with `iconv -f latin1 -t utf-8`."
        );
        ensure!(
            self.unread.len() <= MAX_TEXT_BYTES,
            "the text on standard input is over {}, which is the limit for a message",
            Bytes(MAX_TEXT_BYTES as u64)
        );
        Ok(true)
    }
}

#[cfg(test)]
mod tests {
    use std::io::BufReader;

    use proptest::prelude::*;

    use super::*;

    fn encodings(text: &str) -> [Vec<u8>; 4] {
        let marked = format!("\u{feff}{text}");
        let utf_16 = |order: fn(u16) -> [u8; 2]| marked.encode_utf16().flat_map(order).collect();
        [text.into(), marked.clone().into(), utf_16(u16::to_le_bytes), utf_16(u16::to_be_bytes)]
    }

    #[test]
    fn what_is_not_text_or_never_ends_is_refused() {
        for bytes in [&b"\x89PNG\r\n"[..], b"a\0b\0", b"caf\xe9", b"\xff\xfea"] {
            assert!(PipedText::new(bytes).all().unwrap_err().to_string().contains("not text"));
        }
        let endless = PipedText::new(BufReader::new(io::repeat(b'y'))).next_line();
        assert!(endless.unwrap_err().to_string().contains("limit"));
    }

    proptest! {
        #[test]
        fn text_is_the_same_in_any_encoding_line_ending_and_pieces(
            lines in prop::collection::vec("[a é語🦜]{1,5}", 0..4),
            ending in "\r?\n",
            piece in 1..9usize,
        ) {
            for bytes in encodings(&lines.join(&ending)) {
                let open = || PipedText::new(BufReader::with_capacity(piece, &bytes[..]));
                prop_assert_eq!(open().all().unwrap(), lines.join("\n"));
                let mut text = open();
                let read: Vec<_> = std::iter::from_fn(|| text.next_line().unwrap()).collect();
                prop_assert_eq!(&read, &lines);
            }
        }
    }
}
