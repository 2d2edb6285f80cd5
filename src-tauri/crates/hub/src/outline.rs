//! A model's folder without its weights, so that it can be checked before they are downloaded.

use std::io::{self, Write};
use std::path::Path;

use futures_util::{StreamExt, stream};
use perch_checkpoint::{NPZ_FILE, is_whisper, read_config, read_processor_config, sentence};
use perch_models::{check_config, is_drafter_only};
use tempfile::TempDir;

use crate::listing::{Listing, RemoteFile};
use crate::repository::Repository;
use crate::retry::RetryLimits;
use crate::{Result, transfer, unwritable};

const HEADERS_AT_ONCE: usize = 4;
/// A safetensors file starts with the length of its header, in this many bytes.
const LENGTH_BYTES: u64 = 8;
/// A longer header is not read ahead of its file.
const MAX_HEADER_BYTES: u64 = 16 << 20;
const EMPTY_HEADER: &[u8] = b"\x02\0\0\0\0\0\0\0{}";

/// A temporary folder with the configs and the tokenizer. Each weight file is its header and then a
/// hole, which takes no space and reads as zeros.
pub struct Outline {
    dir: TempDir,
    /// Otherwise the hub did not send some header, and that file lists no tensors.
    pub has_all_headers: bool,
}

/// Why Perch cannot use the model, as far as the configs in `dir` and the names of its files show.
pub(crate) fn problem_in_configs(dir: &Path, listing: &Listing) -> Option<String> {
    let checked = read_config(dir)
        .and_then(|config| check_config(&config, || read_processor_config(dir)).map(|()| config));
    match checked {
        // It uses the tokenizer of the model that it drafts for.
        Ok(config) if is_drafter_only(&config) => None,
        // Perch carries its tokenizer.
        Ok(config) if is_whisper(&config) => None,
        Ok(_) => listing.lack_of_tokenizer.clone(),
        Err(cause) => Some(sentence(cause)),
    }
}

impl Outline {
    pub fn dir(&self) -> &Path {
        self.dir.path()
    }

    /// Of files that are in the cache.
    pub(crate) fn new(remote: &Repository, files: &[&RemoteFile]) -> io::Result<Self> {
        let dir = tempfile::tempdir()?;
        for file in files {
            let path = dir.path().join(&file.path);
            std::fs::create_dir_all(path.parent().unwrap_or(&path))?;
            let blob = std::path::absolute(remote.cache.blob_path(&file.blob))?;
            std::os::unix::fs::symlink(blob, path)?;
        }
        Ok(Self { dir, has_all_headers: true })
    }

    pub(crate) async fn add_weights(
        &mut self,
        remote: &Repository,
        files: &[&RemoteFile],
    ) -> Result<()> {
        let reads: Vec<_> = files.iter().map(|file| read_header(remote, file)).collect();
        let mut headers = stream::iter(reads).buffered(HEADERS_AT_ONCE);
        for file in files {
            // One that is missing rules out checking the tensors, so no more are asked for.
            let header = if self.has_all_headers { headers.next().await.flatten() } else { None };
            self.has_all_headers = header.is_some();
            self.write(file, header.as_deref()).map_err(unwritable)?;
        }
        Ok(())
    }

    fn write(&self, file: &RemoteFile, header: Option<&[u8]>) -> io::Result<()> {
        let path = self.dir().join(&file.path);
        std::fs::create_dir_all(path.parent().unwrap_or(&path))?;
        let mut output = std::fs::File::create(path)?;
        output.write_all(header.unwrap_or(EMPTY_HEADER))?;
        if header.is_some() { output.set_len(file.size) } else { Ok(()) }
    }
}

/// With the length that precedes it. A fault in the connection is left for the download to report.
async fn read_header(remote: &Repository, file: &RemoteFile) -> Option<Vec<u8>> {
    // An archive lists its contents at its end.
    if file.path == NPZ_FILE {
        return None;
    }
    let read = |count| async move {
        let attempt = || transfer::read_start(remote, file, count);
        let bytes = remote.retrying(RetryLimits::QUESTION, attempt).await;
        bytes
            .inspect_err(|error| tracing::warn!("{} is not checked first: {error}", file.path))
            .ok()
    };
    let start = read(LENGTH_BYTES).await?;
    let length = start.first_chunk().map_or(u64::MAX, |bytes| u64::from_le_bytes(*bytes));
    match length {
        // It is no safetensors file, which these bytes are enough to show.
        _ if length > file.size => Some(start),
        0..=MAX_HEADER_BYTES => read(LENGTH_BYTES + length).await,
        _ => None,
    }
}
