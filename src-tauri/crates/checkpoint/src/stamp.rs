//! Notices any change to a model's files without reading them.

use std::fs;
use std::os::unix::fs::MetadataExt;
use std::path::Path;

/// Shards may sit in a subfolder.
const DEPTH: usize = 2;
const EXTENSIONS: [&str; 6] = ["safetensors", "npz", "json", "jinja", "gguf", "bin"];

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Stamp {
    pub hash: [u8; 32],
    pub size_bytes: u64,
}

impl Stamp {
    pub fn of(dir: &Path) -> Self {
        let mut hasher = blake3::Hasher::new();
        let size_bytes = visit(dir, DEPTH, &mut hasher);
        Self { hash: hasher.finalize().into(), size_bytes }
    }
}

fn visit(dir: &Path, depth: usize, hasher: &mut blake3::Hasher) -> u64 {
    let mut entries: Vec<_> = fs::read_dir(dir).into_iter().flatten().flatten().collect();
    entries.sort_by_key(fs::DirEntry::file_name);
    let mut size_bytes = 0;
    for entry in entries {
        let (name, path) = (entry.file_name(), entry.path());
        let Ok(file) = fs::metadata(&path) else { continue };
        if name.as_encoded_bytes().starts_with(b".") {
            continue;
        }
        if file.is_dir() && depth > 0 {
            size_bytes += visit(&path, depth - 1, hasher);
        } else if path
            .extension()
            .is_some_and(|found| EXTENSIONS.iter().any(|known| found == *known))
        {
            hasher.update(name.as_encoded_bytes());
            // The status time moves even when a copy keeps the modification time.
            for number in [
                file.len() as i64,
                file.mtime(),
                file.mtime_nsec(),
                file.ctime(),
                file.ctime_nsec(),
            ] {
                hasher.update(&number.to_le_bytes());
            }
            size_bytes += file.len();
        }
    }
    size_bytes
}
