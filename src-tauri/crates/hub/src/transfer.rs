//! Brings one file into the cache: resumed where it broke off, and checked before it counts.

use std::path::{Path, PathBuf};
use std::time::Duration;

use perch_ledger::Bytes;
use reqwest::StatusCode;
use reqwest::header::RANGE;
use sha2::{Digest, Sha256};
use tokio::fs;
use tokio::io::AsyncWriteExt;

use crate::repository::{RemoteFile, Repository, network_failure};
use crate::{Result, failed, unwritable};

const SHA256_DIGITS: usize = 64;
/// How long a file that has begun to arrive may stall.
const STALL_TIMEOUT: Duration = Duration::from_secs(60);
/// A download leaves this much of its volume free.
const SPARE_DISK_BYTES: u64 = 256 << 20;

/// What earlier downloads have brought.
pub(crate) fn bytes_here(remote: &Repository, files: &[RemoteFile]) -> u64 {
    let here = |file: &RemoteFile| {
        let blob = remote.cache.blob_path(&file.blob);
        let found = blob.metadata().or_else(|_| blob.with_added_extension("incomplete").metadata());
        found.map_or(0, |found| found.len().min(file.size))
    };
    files.iter().map(here).sum()
}

pub(crate) fn total_bytes(files: &[RemoteFile]) -> u64 {
    files.iter().fold(0, |total, file| total.saturating_add(file.size))
}

/// A sentence, if the rest of the files cannot be stored.
pub(crate) fn lack_of_space(remote: &Repository, files: &[RemoteFile]) -> Option<String> {
    let needed = total_bytes(files) - bytes_here(remote, files);
    let blob = remote.cache.blob_path("any");
    let (folder, volume) =
        blob.ancestors().find_map(|dir| Some((dir, rustix::fs::statvfs(dir).ok()?)))?;
    let free = volume.f_bavail.saturating_mul(volume.f_frsize).saturating_sub(SPARE_DISK_BYTES);
    (needed > free).then(|| {
        format!(
            "It needs {} of disk space, and {} has {} to spare. Free some space, or choose another cache folder.",
            Bytes(needed),
            folder.display(),
            Bytes(free)
        )
    })
}

/// In a repair, a copy that is here counts only if it has a checksum and matches it. It stays
/// until its replacement is whole.
pub(crate) async fn fetch(
    remote: &Repository,
    file: &RemoteFile,
    is_repair: bool,
    report: &(impl Fn(u64) + Sync),
) -> Result<()> {
    let blob = remote.cache.blob_path(&file.blob);
    let is_here = fs::metadata(&blob).await.is_ok_and(|found| found.len() == file.size);
    if is_here && (!is_repair || matches_checksum(blob.clone(), file).await == Some(true)) {
        report(file.size);
        return Ok(());
    }
    fs::create_dir_all(blob.parent().unwrap_or(&blob)).await.map_err(unwritable)?;
    let partial = blob.with_added_extension("incomplete");
    let output =
        std::fs::File::options().create(true).append(true).open(&partial).map_err(unwritable)?;
    output
        .try_lock()
        .map_err(|_| failed(format!("Another program is downloading {}.", file.path)))?;
    let mut output = fs::File::from_std(output);
    let received = receive(remote, file, &mut output, report).await;
    output.flush().await.map_err(unwritable)?;
    let size = received?;
    if size < file.size {
        return Err(failed(format!("{} broke off. Try again to resume.", file.path)));
    }
    output.sync_all().await.map_err(unwritable)?;

    if size > file.size || matches_checksum(partial.clone(), file).await == Some(false) {
        fs::remove_file(&partial).await.map_err(unwritable)?;
        return Err(failed(format!(
            "{} does not match its checksum, and was discarded. Try again.",
            file.path
        )));
    }
    fs::rename(partial, blob).await.map_err(unwritable)
}

/// Gives the size of the output afterwards.
async fn receive(
    remote: &Repository,
    file: &RemoteFile,
    output: &mut fs::File,
    report: &(impl Fn(u64) + Sync),
) -> Result<u64> {
    let mut size = output.metadata().await.map_err(unwritable)?.len();
    if size >= file.size {
        return Ok(size);
    }
    let request = remote.get(&file.path);
    let mut response = remote
        .send(if size > 0 { request.header(RANGE, format!("bytes={size}-")) } else { request })
        .await?;
    if response.status() != StatusCode::PARTIAL_CONTENT {
        output.set_len(0).await.map_err(unwritable)?;
        size = 0;
    }
    while size <= file.size
        && let Ok(chunk) = tokio::time::timeout(STALL_TIMEOUT, response.chunk()).await
        && let Some(chunk) = chunk.map_err(network_failure)?
    {
        output.write_all(&chunk).await.map_err(unwritable)?;
        size += chunk.len() as u64;
        report(size);
    }
    Ok(size)
}

/// `None` if the Hub gave none.
async fn matches_checksum(path: PathBuf, file: &RemoteFile) -> Option<bool> {
    let expected = Some(file.blob.clone()).filter(|blob| blob.len() == SHA256_DIGITS)?;
    let matches = move || sha256(&path).is_ok_and(|found| found == expected);
    Some(tokio::task::spawn_blocking(matches).await.unwrap_or(false))
}

fn sha256(path: &Path) -> std::io::Result<String> {
    let mut hasher = Sha256::new();
    std::io::copy(&mut std::fs::File::open(path)?, &mut hasher)?;
    Ok(format!("{:x}", hasher.finalize()))
}
