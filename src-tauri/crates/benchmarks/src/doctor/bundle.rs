//! Three tiny checkpoints with transformers' answers, carried inside the program.

use std::path::Path;
use std::{fs, io};

pub(super) const FAMILIES: [&str; 3] = ["llama", "qwen3_5", "gemma4"];

macro_rules! files {
    ($($folder:literal: [$($name:literal),*]),*) => {
        &[$($((
            concat!($folder, "/", $name),
            include_bytes!(concat!(env!("CARGO_MANIFEST_DIR"), "/../../../tests/fixtures/tiny/", $folder, "/", $name)),
        )),*),*]
    };
}

const FILES: &[(&str, &[u8])] = files! {
    "llama": [
        "chat_template.jinja", "config.json", "expected.json", "generation_config.json",
        "model.safetensors", "tokenizer.json", "tokenizer_config.json"
    ],
    "qwen3_5": [
        "chat_template.jinja", "config.json", "expected.json", "generation_config.json",
        "model.safetensors", "preprocessor_config.json", "tokenizer.json", "tokenizer_config.json"
    ],
    "gemma4": [
        "chat_template.jinja", "config.json", "expected.json", "generation_config.json",
        "model.safetensors", "processor_config.json", "tokenizer.json", "tokenizer_config.json"
    ],
    "images": ["192x128-0.png", "211x137-0.png", "333x251-0.png", "480x336-0.png", "67x101-0.png"]
};

pub(super) fn unpack(dir: &Path) -> io::Result<()> {
    FILES.iter().try_for_each(|(name, bytes)| {
        let path = dir.join(name);
        fs::create_dir_all(path.parent().unwrap_or(dir))?;
        fs::write(path, bytes)
    })
}
