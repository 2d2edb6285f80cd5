//! The documents, recordings and videos that the user names, after `--file` or `/file`.

use std::path::PathBuf;

use anyhow::{Context, Result};
use perch_pool::{FileFormat, PageRanges};
use serde_json::{Value, json};

use crate::client::Client;

#[derive(clap::Args)]
pub struct FileChoice {
    /// Take only these pages of each document, as in 1-5,8
    #[arg(long, value_name = "RANGES")]
    pages: Option<PageRanges>,
    /// Leave out scanned pages, figures and a video's frames
    #[arg(long)]
    text_only: bool,
}

pub fn check(paths: &[PathBuf]) -> Result<Vec<FileFormat>> {
    let format = |path: &PathBuf| {
        let name = path.display().to_string();
        FileFormat::of(path, &name).context(name)
    };
    paths.iter().map(format).collect()
}

/// As the content parts of a message. Each is uploaded once, however long the conversation gets.
pub async fn upload(client: &Client, paths: &[PathBuf], choice: &FileChoice) -> Result<Vec<Value>> {
    let mut parts = Vec::new();
    for (path, format) in paths.iter().zip(check(paths)?) {
        let id = client.upload(path).await.with_context(|| path.display().to_string())?;
        let pages =
            choice.pages.as_ref().filter(|_| format.is_document()).map(PageRanges::to_string);
        parts.push(json!({"type": "file", "file": {"file_id": id, "pages": pages, "text_only": choice.text_only}}));
    }
    Ok(parts)
}
