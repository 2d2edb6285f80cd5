//! One entry as a file: the magic, the label's length, the label, the bytes, and a checksum.
//! The name is the label's hash, so the name checks the label, and the checksum covers the name.

use std::fs::File;
use std::io::{self, BufWriter, Read, Write};
use std::path::{Path, PathBuf};
use std::time::{Duration, UNIX_EPOCH};

use crate::{BLOCK_TOKENS, Key, Label};

/// Ends in the format's version.
const MAGIC: &[u8; 8] = b"PERCHKV1";
const EXTENSION: &str = "entry";
pub(crate) const PARTIAL_PREFIX: &str = "partial-";
const MAX_LABEL_BYTES: usize = 33 + 8 * BLOCK_TOKENS;
const FRAME_BYTES: u64 = 8 + 4 + 32;
const SECTOR_BYTES: u64 = 4096;

pub(crate) fn size_on_disk(label: &Label, bytes: u64) -> u64 {
    (FRAME_BYTES + 33 + 8 * label.symbols.len() as u64 + bytes).next_multiple_of(SECTOR_BYTES)
}

pub(crate) fn path(dir: &Path, key: Key) -> PathBuf {
    dir.join(format!("{}.{EXTENSION}", blake3::Hash::from(key.0).to_hex()))
}

pub(crate) fn key_of(name: &str) -> Option<Key> {
    let digits = name.strip_suffix(EXTENSION)?.strip_suffix('.')?;
    Some(Key(blake3::Hash::from_hex(digits).ok()?.into()))
}

fn damaged() -> io::Error {
    io::ErrorKind::InvalidData.into()
}

/// A file whose label has been read and checked.
pub(crate) struct Opened {
    file: File,
    key: Key,
    pub label: Label,
    pub bytes: u64,
    pub rank: u64,
}

pub(crate) fn open(dir: &Path, key: Key) -> io::Result<Opened> {
    let mut file = File::open(path(dir, key))?;
    let (mut magic, mut length) = ([0; 8], [0; 4]);
    file.read_exact(&mut magic)?;
    file.read_exact(&mut length)?;
    let length = u32::from_le_bytes(length) as usize;
    if magic != *MAGIC || length > MAX_LABEL_BYTES {
        return Err(damaged());
    }
    let mut label = vec![0; length];
    file.read_exact(&mut label)?;
    let label = Label::from_bytes(&label).filter(|label| label.key() == key).ok_or_else(damaged)?;
    let metadata = file.metadata()?;
    let bytes = metadata.len().checked_sub(FRAME_BYTES + length as u64).ok_or_else(damaged)?;
    let rank =
        metadata.modified()?.duration_since(UNIX_EPOCH).map_or(0, |time| time.as_nanos() as u64);
    Ok(Opened { file, key, label, bytes, rank })
}

impl Opened {
    pub fn read(mut self) -> io::Result<Vec<u8>> {
        let (mut bytes, mut checksum) = (vec![0; self.bytes as usize], [0; 32]);
        self.file.read_exact(&mut bytes)?;
        self.file.read_exact(&mut checksum)?;
        if blake3::keyed_hash(&self.key.0, &bytes) == checksum { Ok(bytes) } else { Err(damaged()) }
    }
}

/// Writes the file atomically, readable by its owner alone. It is not synced: the checksum catches
/// a file that a power cut left incomplete.
pub(crate) fn write(dir: &Path, label: &Label, pieces: &[&[u8]], rank: u64) -> io::Result<()> {
    let partial = tempfile::Builder::new().prefix(PARTIAL_PREFIX).tempfile_in(dir)?;
    // The lock tells other processes that this partial file is still being written.
    partial.as_file().lock()?;
    let (key, label) = (label.key(), label.to_bytes());
    let (mut file, mut checksum) =
        (BufWriter::new(partial.as_file()), blake3::Hasher::new_keyed(&key.0));
    file.write_all(&[&MAGIC[..], &(label.len() as u32).to_le_bytes(), &label].concat())?;
    for piece in pieces {
        file.write_all(piece)?;
        checksum.update(piece);
    }
    file.write_all(checksum.finalize().as_bytes())?;
    file.into_inner()?;
    set_rank(partial.as_file(), rank)?;
    partial.persist(path(dir, key))?;
    Ok(())
}

/// Stores an entry's LRU rank as its file's modification time, so that it survives a restart.
pub(crate) fn set_rank(file: &File, rank: u64) -> io::Result<()> {
    file.set_modified(UNIX_EPOCH + Duration::from_nanos(rank))
}
