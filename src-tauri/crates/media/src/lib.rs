//! Reads attached files: a document's text and pictures, a recording's spectrogram, a video's frames.
//!
//! Every parser runs in a *reader*, a child process with a limit on its memory and its time. So a
//! file that crashes a parser, or expands without end, costs one error and nothing else.

mod document;
mod picture;
mod reader;
mod sound;
#[cfg_attr(target_os = "macos", path = "system_macos.rs")]
mod system;
mod video;

use perch_ledger::Bytes;
use serde::{Deserialize, Serialize};

pub use document::{Block, Document, Picture, PictureKind};
pub use reader::{CappedAllocator, READER_BYTES, Reader, serve_if_asked};
pub use sound::{MAX_SECONDS, Spectrogram};
pub use video::{VideoFacts, decoder_bytes};

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize, thiserror::Error)]
pub enum Error {
    /// The file is at fault.
    #[error("{0}")]
    Invalid(String),
    /// The reader reached this limit.
    #[error("The file expands to more than {} as it is read, which is the limit.", Bytes(*.0))]
    Expands(u64),
    /// The machine is at fault.
    #[error("{0}")]
    System(String),
}

pub type Result<T> = std::result::Result<T, Error>;

fn invalid(cause: impl Into<String>) -> Error {
    Error::Invalid(cause.into())
}

fn unreadable(error: std::io::Error) -> Error {
    invalid(format!("The file cannot be read ({error})."))
}
