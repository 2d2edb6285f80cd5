//! What a server may take and send. docs/tools.md lists these.

use std::time::Duration;

pub const START_TIME: Duration = Duration::from_secs(30);
/// Each progress notification starts it again.
pub const CALL_TIME: Duration = Duration::from_secs(60);
/// A call that keeps reporting progress ends after this many times its time limit.
pub const CALL_EXTENSIONS: u32 = 10;
pub const MAX_TIMEOUT_SECONDS: u32 = 3600;
/// For a server to end by itself, before it is killed.
pub const EXIT_TIME: Duration = Duration::from_secs(2);

pub const MESSAGE_BYTES: usize = 16 << 20;
pub const FLOOD_WINDOW: Duration = Duration::from_secs(30);
pub const MESSAGES_PER_WINDOW: usize = 10_000;
pub const STDOUT_BYTES_PER_WINDOW: usize = 256 << 20;
pub const STDERR_BYTES_PER_WINDOW: usize = 16 << 20;
/// Messages that wait for the server to read them.
pub const UNREAD_MESSAGES: usize = 256;

/// These two are also what a chat request may hold.
pub const TOOLS: usize = 512;
pub const SCHEMA_BYTES: usize = 128 << 10;
pub const TOOL_PAGES: usize = 100;
pub const TOOL_NAME_BYTES: usize = 128;
pub const DESCRIPTION_BYTES: usize = 8 << 10;

pub const RESULT_TEXT_BYTES: usize = 32 << 10;
pub const RESULT_IMAGES: usize = 8;

/// The start of a text, within `bytes`.
pub fn cut(text: &str, bytes: usize) -> &str {
    &text[..text.floor_char_boundary(bytes)]
}

/// A server's own words, short enough to go in a message.
pub fn excerpt(text: impl ToString) -> String {
    let text = text.to_string();
    let start = cut(&text, 300);
    let line = start.split_whitespace().collect::<Vec<_>>().join(" ");
    line.trim_end_matches('.').to_owned() + if start.len() < text.len() { "…" } else { "" }
}

pub fn seconds(time: Duration) -> String {
    match time.as_secs() {
        1 => "1 second".to_owned(),
        count => format!("{count} seconds"),
    }
}

pub fn message_too_large() -> String {
    format!("sent a message of more than {} MB and was stopped", MESSAGE_BYTES >> 20)
}
