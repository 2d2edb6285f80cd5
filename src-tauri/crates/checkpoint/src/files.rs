//! Which files of a folder make up the model, and a hash of their contents.

use std::fs::File;
use std::io;
use std::os::unix::fs::{FileExt, MetadataExt};
use std::path::{Path, PathBuf};

use crate::modules::{self, MODULE_CONFIG, MODULE_WEIGHTS};
use crate::{Checkpoint, SIDE_TABLE_FILE, shards};

const CONFIGS: [&str; 16] = [
    "config.json",
    "generation_config.json",
    "tokenizer.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "added_tokens.json",
    "chat_template.jinja",
    "chat_template.json",
    "processor_config.json",
    "preprocessor_config.json",
    "video_preprocessor_config.json",
    "modules.json",
    "sentence_bert_config.json",
    "config_sentence_transformers.json",
    "1_Pooling/config.json",
    shards::INDEX,
];
/// A model up to this size is hashed whole, in under a second.
const SMALL_MODEL_BYTES: u64 = 1 << 30;
const SMALL_FILE_BYTES: u64 = 64 << 20;
const SAMPLES: u64 = 64;
const SAMPLE_BYTES: usize = 4096;

/// The files that Perch reads to run the model. Of an unfinished download, the shards so far.
pub fn files_in_use(dir: &Path) -> Vec<PathBuf> {
    let weights = shards::find(dir).map(|shards| shards.files).unwrap_or_else(|_| {
        let is_shard = |name: &String| name.starts_with("model") && name.ends_with(".safetensors");
        shards::file_names(dir).into_iter().filter(is_shard).collect()
    });
    let of_modules: Vec<_> = modules::folders(dir)
        .into_iter()
        .flat_map(|folder| [MODULE_CONFIG, MODULE_WEIGHTS].map(|name| format!("{folder}/{name}")))
        .filter(|name| !CONFIGS.contains(&&**name) && !weights.contains(name))
        .collect();
    let listed = weights.iter().chain(&of_modules).map(|name| &**name);
    let names = CONFIGS.into_iter().chain([SIDE_TABLE_FILE]).chain(listed);
    names.map(|name| dir.join(name)).filter(|path| path.is_file()).collect()
}

/// Changes when the contents of [`files_in_use`] do. Reading all of a large model would take too
/// long, so there a large file counts by its size, its modification time and samples of it.
pub fn fingerprint(dir: &Path) -> io::Result<[u8; 32]> {
    let paths = files_in_use(dir);
    let total: u64 = paths.iter().flat_map(|path| path.metadata()).map(|file| file.len()).sum();
    let mut hasher = blake3::Hasher::new();
    for path in paths {
        let file = File::open(&path)?;
        let status = file.metadata()?;
        hasher.update(path.file_name().unwrap_or_default().as_encoded_bytes());
        hasher.update(&status.len().to_le_bytes());
        if total <= SMALL_MODEL_BYTES || status.len() <= SMALL_FILE_BYTES {
            hasher.update_reader(file)?;
            continue;
        }
        hasher.update(&status.mtime().to_le_bytes()).update(&status.mtime_nsec().to_le_bytes());
        let mut sample = [0; SAMPLE_BYTES];
        for index in 0..SAMPLES {
            file.read_exact_at(&mut sample, status.len() / SAMPLES * index)?;
            hasher.update(&sample);
        }
    }
    Ok(hasher.finalize().into())
}

impl Checkpoint {
    pub fn tensor_bytes(&self) -> u64 {
        self.tensors.iter().map(|tensor| tensor.bytes as u64).sum()
    }

    /// A hash of the config and the tensors, which is the same for every copy of the model on any
    /// machine. In a large model, a tensor counts by its first, middle and last bytes.
    pub fn digest(&self) -> crate::Result<String> {
        let (mut hasher, mut buffer) = (blake3::Hasher::new(), Vec::new());
        hasher.update(self.config.to_string().as_bytes());
        let is_small = self.tensor_bytes() <= SMALL_MODEL_BYTES;
        for (name, tensor) in self.tensors.names().zip(self.tensors.iter()) {
            hasher.update(format!("{name} {} {:?}", tensor.dtype, tensor.shape).as_bytes());
            let length = tensor.bytes.min(SAMPLE_BYTES);
            let sample = |start| tensor.piece(start..start + length);
            let pieces: Vec<_> = match tensor.bytes - length {
                last if !is_small => [0, last / 2, last].map(sample).into(),
                _ => tensor.pieces(1 << 20).collect(),
            };
            for piece in pieces {
                buffer.resize(piece.bytes, 0);
                piece.read_into(&mut buffer)?;
                hasher.update(&buffer);
            }
        }
        Ok(hasher.finalize().to_string())
    }
}
