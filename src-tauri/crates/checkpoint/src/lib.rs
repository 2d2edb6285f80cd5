//! What a model folder holds: configs, tensor headers and whether it can see. No MLX.

mod config;
mod dense;
mod detect;
mod files;
mod json;
mod modules;
mod npz;
mod pooling;
mod shards;
mod stamp;
mod tensors;

use std::fs;
use std::io;
use std::path::{Path, PathBuf};

use serde_json::{Map, Value};

pub use config::{Section, quant_method};
pub use dense::{DenseActivation, DenseModule};
pub use detect::{Detection, family_of, is_classifier, is_whisper};
pub use files::{files_in_use, fingerprint};
pub use json::{decode_text, plain_cause, read_json};
pub use npz::NPZ_FILE;
pub use pooling::{Pooling, SentenceSettings};
pub use safetensors::Dtype;
pub use shards::has_extension;
pub use stamp::Stamp;
pub use tensors::{SIDE_TABLE, SIDE_TABLE_FILE, Tensor, Tensors};

#[derive(Debug, Clone, PartialEq, Eq, thiserror::Error)]
pub enum Error {
    #[error("{0}")]
    Broken(String),
    #[error("{0}")]
    Unsupported(String),
    #[error("the download is unfinished: {0}")]
    Unfinished(String),
}

pub type Result<T> = std::result::Result<T, Error>;

impl Error {
    pub fn in_file(path: &Path, cause: impl std::fmt::Display) -> Self {
        let name = path.file_name().unwrap_or_default().to_string_lossy();
        Self::Broken(format!("{name} cannot be read: {}", plain_cause(cause)))
    }

    /// For an error that begins with the name of a file in this subfolder.
    fn in_folder(mut self, folder: &str) -> Self {
        let (Self::Broken(text) | Self::Unsupported(text) | Self::Unfinished(text)) = &mut self;
        text.insert_str(0, &format!("{folder}/"));
        self
    }
}

#[derive(Debug)]
pub struct Checkpoint {
    pub dir: PathBuf,
    pub config: Value,
    pub tensors: Tensors,
}

/// Makes a sentence of an error's text, which is a fragment by Rust's convention.
pub fn sentence(cause: impl std::fmt::Display) -> String {
    let mut text = cause.to_string();
    let is_word = text.split(' ').next().is_some_and(|word| word.chars().all(char::is_alphabetic));
    if let Some(initial) = text.get_mut(..1).filter(|_| is_word) {
        initial.make_ascii_uppercase();
    }
    if !text.ends_with('.') {
        text.push('.');
    }
    text
}

/// The folder's `config.json`.
pub fn read_config(dir: &Path) -> Result<Value> {
    match read_json(&dir.join("config.json"))? {
        Some(config) if config.is_object() => Ok(config),
        Some(_) => Err(Error::Broken("config.json is not a JSON object".into())),
        None => Err(shards::foreign_format(dir)
            .unwrap_or_else(|| Error::Broken("config.json is missing".into()))),
    }
}

/// The image processor's settings, which may be spread over two files, with the video processor's
/// under `video_processor`.
pub fn read_processor_config(dir: &Path) -> Result<Value> {
    let processor = read_json(&dir.join("processor_config.json"))?.unwrap_or_default();
    let preprocessor = read_json(&dir.join("preprocessor_config.json"))?.unwrap_or_default();
    // Images do not depend on it, so a fault in it is no reason to refuse them.
    let video = read_json(&dir.join("video_preprocessor_config.json")).ok().flatten();
    let video = serde_json::json!({"video_processor": video.unwrap_or_default()});
    let sources = [&video, &processor, &preprocessor, &processor["image_processor"]];
    let fields = sources.into_iter().filter_map(Value::as_object).flat_map(Map::clone);
    Ok(Value::Object(fields.filter(|(_, value)| !value.is_null()).collect()))
}

impl Checkpoint {
    /// Reads the config and the tensor headers, and no weights.
    pub fn open(dir: &Path) -> Result<Self> {
        let config = read_config(dir)?;
        let tensors = Tensors::read(dir, &config)?;
        Ok(Self { dir: dir.to_owned(), config, tensors })
    }

    /// A JSON file of the folder, or `null` if there is none.
    pub fn sidecar(&self, name: &str) -> Result<Value> {
        Ok(read_json(&self.dir.join(name))?.unwrap_or_default())
    }

    pub fn chat_template(&self) -> Result<Option<String>> {
        let path = self.dir.join("chat_template.jinja");
        match fs::read(&path) {
            // Python reads the file with universal newlines.
            Ok(bytes) => return Ok(Some(json::decode_text(&bytes).replace("\r\n", "\n"))),
            Err(error) if error.kind() == io::ErrorKind::NotFound => {}
            Err(error) => return Err(Error::in_file(&path, error)),
        }
        for name in ["chat_template.json", "tokenizer_config.json", "processor_config.json"] {
            let file = self.sidecar(name)?;
            let template = match &file["chat_template"] {
                Value::Array(named) => {
                    let default = named.iter().find(|entry| entry["name"] == "default");
                    default.or(named.first()).and_then(|entry| entry["template"].as_str())
                }
                single => single.as_str(),
            };
            if let Some(template) = template {
                return Ok(Some(template.to_owned()));
            }
        }
        Ok(None)
    }
}
