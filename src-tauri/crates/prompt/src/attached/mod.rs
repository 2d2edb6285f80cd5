//! A file that is attached to a message, before it has been read. It stays on disk, because a
//! recording or a video can be larger than the memory that is free.

mod format;
mod pages;

use std::fs::File;
use std::io::{self, Read};
use std::path::{Path, PathBuf};
use std::sync::Arc;

use perch_ledger::Bytes;
use serde::{Deserialize, Serialize};
use tempfile::{NamedTempFile, TempPath};

pub use format::{FileFormat, MAX_FILE_BYTES, starts_with_box};
pub use pages::PageRanges;

use crate::{Error, Result};

const MAX_NAME_LENGTH: usize = 200;

/// What is known of a file without parsing it.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub struct FileFacts {
    pub format: FileFormat,
    pub size: u64,
    /// Of its bytes.
    pub hash: [u8; 32],
}

/// Which of a file's contents the model is to get.
#[derive(Debug, Clone, Default)]
pub struct FileOptions {
    /// Of a document. `None` is all of them.
    pub pages: Option<PageRanges>,
    /// Leaves out scanned pages, figures and a video's frames.
    pub is_text_only: bool,
    /// Stands for the sound, which is then not transcribed.
    pub transcript: Option<String>,
}

#[derive(Debug, Clone)]
pub struct AttachedFile {
    /// One line.
    pub name: String,
    pub facts: FileFacts,
    pub options: FileOptions,
    path: PathBuf,
    /// Deletes a temporary file with the last clone.
    _temporary: Option<Arc<TempPath>>,
}

fn unreadable(error: io::Error) -> Error {
    Error::InvalidAttachment(format!("The file cannot be read ({error})."))
}

fn one_line(name: &str) -> String {
    let name = name.rsplit(['/', '\\']).next().unwrap_or(name).replace(char::is_control, " ");
    format!("{:.MAX_NAME_LENGTH$}", name.trim())
}

impl FileFormat {
    /// From a file's first bytes alone.
    pub fn of_start(bytes: &[u8]) -> Result<Self> {
        format::by_head(bytes, "")
    }

    /// Also checks the file's size against the format's limit.
    pub fn of(path: &Path, name: &str) -> Result<Self> {
        // Opening a named pipe would never return.
        let metadata = path.metadata().map_err(unreadable)?;
        if !metadata.is_file() {
            return Err(Error::InvalidAttachment(
                "It is a folder or a device, and not a file. Attach files one by one.".into(),
            ));
        }
        let format = format::identify(&File::open(path).map_err(unreadable)?, name)?;
        match metadata.len() <= format.max_bytes() {
            true => Ok(format),
            false => Err(Error::InvalidAttachment(format!(
                "The file is larger than {}, the limit for {}.",
                Bytes(format.max_bytes()),
                format.described()
            ))),
        }
    }
}

impl AttachedFile {
    /// Reads the whole file once, to hash it.
    pub fn open(path: &Path, name: &str) -> Result<Self> {
        let (format, mut hasher) = (FileFormat::of(path, name)?, blake3::Hasher::new());
        File::open(path).and_then(|file| hasher.update_reader(file)).map_err(unreadable)?;
        let facts = FileFacts { format, size: hasher.count(), hash: hasher.finalize().into() };
        Ok(Self::known(path.to_owned(), name, facts))
    }

    /// A file that has been opened before, and has not changed.
    pub fn known(path: PathBuf, name: &str, facts: FileFacts) -> Self {
        let options = FileOptions::default();
        Self { name: one_line(name), facts, options, path, _temporary: None }
    }

    pub fn from_temporary(path: TempPath, name: &str) -> Result<Self> {
        let file = Self::open(&path, name)?;
        Ok(Self { _temporary: Some(Arc::new(path)), ..file })
    }

    /// Copies `contents` to a temporary file.
    pub fn from_reader(mut contents: impl Read, name: &str) -> Result<Self> {
        let mut copy = Self::temporary()?;
        io::copy(&mut contents, &mut copy).map_err(Self::unsaved)?;
        Self::from_temporary(copy.into_temp_path(), name)
    }

    /// An empty file that only this user can read.
    pub fn temporary() -> Result<NamedTempFile> {
        NamedTempFile::with_prefix("perch-").map_err(Self::unsaved)
    }

    pub fn unsaved(error: io::Error) -> Error {
        Error::Storage(format!("The file cannot be buffered on disk: {error}."))
    }

    pub fn path(&self) -> &Path {
        &self.path
    }
}
