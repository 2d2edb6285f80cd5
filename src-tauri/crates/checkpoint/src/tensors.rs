//! Where each tensor lies on disk.

use std::collections::BTreeMap;
use std::fs::File;
use std::io::Read;
use std::ops::Range;
use std::os::unix::fs::FileExt;
use std::path::Path;
use std::sync::Arc;

use safetensors::Dtype;
use safetensors::tensor::Metadata;
use serde_json::Value;

use crate::{Error, NPZ_FILE, Result, modules, npz, shards};

/// The format's own limit.
const MAX_HEADER_BYTES: u64 = 100_000_000;
/// The config's key for a table in a file of its own, and the prefix that its tensors are given.
pub const SIDE_TABLE: &str = "ngram_table";
pub const SIDE_TABLE_FILE: &str = "ngram_table.bin";

#[derive(Debug, Clone)]
pub struct Tensor {
    pub dtype: Dtype,
    pub shape: Vec<usize>,
    pub bytes: usize,
    pub(crate) file: Arc<Path>,
    pub(crate) offset: u64,
}

impl Tensor {
    /// Fills `buffer`, which is `self.bytes` long.
    pub fn read_into(&self, buffer: &mut [u8]) -> Result<()> {
        File::open(&self.file)
            .and_then(|file| file.read_exact_at(buffer, self.offset))
            .map_err(|error| self.unreadable(error))
    }

    pub fn file(&self) -> &Arc<Path> {
        &self.file
    }

    /// Its bytes as flat tensors of at most `bytes` each.
    pub fn pieces(&self, bytes: usize) -> impl Iterator<Item = Self> + '_ {
        let starts = (0..self.bytes).step_by(bytes.max(1));
        starts.map(move |start| self.piece(start..self.bytes.min(start + bytes)))
    }

    pub(crate) fn piece(&self, bytes: Range<usize>) -> Self {
        let (shape, offset) =
            (vec![8 * bytes.len() / self.dtype.bitsize()], self.offset + bytes.start as u64);
        Self { dtype: self.dtype, shape, bytes: bytes.len(), file: self.file.clone(), offset }
    }

    /// The part of it at these indices of its first axis.
    pub fn rows(&self, rows: Range<usize>) -> Self {
        let (each, mut part) = (self.bytes / self.shape[0], self.clone());
        (part.shape[0], part.bytes) = (rows.len(), rows.len() * each);
        part.offset += (rows.start * each) as u64;
        part
    }

    /// Fills each buffer, which is one row long, with the row of that number.
    pub fn read_rows<'a>(&self, mut rows: impl Iterator<Item = (u64, &'a mut [u8])>) -> Result<()> {
        File::open(&self.file)
            .and_then(|file| {
                rows.try_for_each(|(row, buffer)| {
                    file.read_exact_at(buffer, self.offset + row * buffer.len() as u64)
                })
            })
            .map_err(|error| self.unreadable(error))
    }

    fn unreadable(&self, error: std::io::Error) -> Error {
        match error.kind() {
            std::io::ErrorKind::UnexpectedEof => Error::in_file(&self.file, "it ends too soon"),
            _ => Error::in_file(&self.file, error),
        }
    }
}

#[derive(Debug, Default)]
pub struct Tensors(BTreeMap<String, Tensor>);

impl Tensors {
    pub(crate) fn read(dir: &Path, config: &Value) -> Result<Self> {
        let shards = shards::find(dir)?;
        let mut tensors = BTreeMap::new();
        for file in &shards.files {
            let read = if file == NPZ_FILE { npz::read_headers } else { read_header };
            for (name, tensor) in read(&dir.join(file))? {
                if shards.owners.get(&name) == Some(file) || !tensors.contains_key(&name) {
                    tensors.insert(name, tensor);
                }
            }
        }
        // A sentence-transformers module's tensors are given its folder's name as a prefix.
        for folder in modules::folders(dir) {
            let path = dir.join(&folder).join(modules::MODULE_WEIGHTS);
            if path.exists() {
                let own = read_header(&path).map_err(|error| error.in_folder(&folder))?;
                tensors
                    .extend(own.into_iter().map(|(name, own)| (format!("{folder}.{name}"), own)));
            }
        }
        if config[SIDE_TABLE].is_object() {
            tensors.extend(read_side_table(dir, &config[SIDE_TABLE]["file"])?);
        }
        Ok(Self(tensors))
    }

    pub fn get(&self, name: &str) -> Option<&Tensor> {
        self.0.get(name)
    }

    pub fn names(&self) -> impl Iterator<Item = &str> {
        self.0.keys().map(String::as_str)
    }

    pub fn iter(&self) -> impl Iterator<Item = &Tensor> {
        self.0.values()
    }

    pub fn names_under(&self, prefix: &str) -> impl Iterator<Item = &str> {
        let later = self.0.range(prefix.to_owned()..).map(|(name, _)| name.as_str());
        later.take_while(move |name| name.starts_with(prefix))
    }

    pub fn any_under(&self, prefix: &str) -> bool {
        self.names_under(prefix).next().is_some()
    }
}

/// It is a safetensors file, under a name that other loaders pass over.
fn read_side_table(dir: &Path, file: &Value) -> Result<impl Iterator<Item = (String, Tensor)>> {
    let path = dir.join(SIDE_TABLE_FILE);
    if file != SIDE_TABLE_FILE {
        return Err(Error::Unsupported(format!("an n-gram table in {file} is not supported")));
    }
    if !path.exists() {
        return Err(Error::Unfinished(format!("{SIDE_TABLE_FILE} is missing")));
    }
    let tensors = read_header(&path)?.into_iter();
    Ok(tensors.map(|(name, tensor)| (format!("{SIDE_TABLE}.{name}"), tensor)))
}

fn read_header(path: &Path) -> Result<Vec<(String, Tensor)>> {
    let unreadable = |error: std::io::Error| Error::in_file(path, error);
    let mut file = File::open(path).map_err(unreadable)?;
    let file_bytes = file.metadata().map_err(unreadable)?.len();
    let cut_short = || {
        let name = path.file_name().unwrap_or_default().to_string_lossy();
        Error::Unfinished(format!("{name} is cut short at {file_bytes} bytes"))
    };

    let mut length = [0; 8];
    file.read_exact(&mut length).map_err(|_| cut_short())?;
    if &length == b"version " {
        return Err(Error::in_file(path, "it is a Git LFS pointer; run `git lfs pull`"));
    }
    let header_bytes = u64::from_le_bytes(length);
    if header_bytes > MAX_HEADER_BYTES {
        return Err(Error::in_file(path, "it is not a safetensors file"));
    }
    let mut header = vec![0; header_bytes as usize];
    file.read_exact(&mut header).map_err(|_| cut_short())?;
    let metadata: Metadata = serde_json::from_slice(&header)
        .map_err(|_| Error::in_file(path, "its list of weights is damaged"))?;

    let data_start = 8 + header_bytes;
    if file_bytes - data_start < metadata.data_len() as u64 {
        return Err(cut_short());
    }
    let file: Arc<Path> = path.into();
    let tensors = metadata.tensors().into_iter().map(|(name, info)| {
        let (start, end) = info.data_offsets;
        let tensor = Tensor {
            dtype: info.dtype,
            shape: info.shape.clone(),
            bytes: end - start,
            file: file.clone(),
            offset: data_start + start as u64,
        };
        (name, tensor)
    });
    Ok(tensors.collect())
}
