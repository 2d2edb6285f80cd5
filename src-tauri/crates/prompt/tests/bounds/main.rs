//! The crate's memory estimates, against what is really allocated.

mod grammars;
mod heap;
mod prompts;

use std::path::{Path, PathBuf};

use perch_checkpoint::Checkpoint;
use perch_prompt::Prompter;

fn tiny_model() -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("../../../tests/fixtures/tiny/qwen3")
}

fn open(dir: &Path) -> Prompter {
    Prompter::open(&Checkpoint::open(dir).unwrap(), None).unwrap()
}
