//! Finding a model on the Hub, and judging it before any of it is stored.

use std::time::Duration;

use perch_checkpoint::{family_of, read_config};
use perch_models::{ModelSpec, Precision, bytes_left_on_disk};
use serde::Serialize;
use serde_json::Value;

use crate::listing::RemoteFile;
use crate::outline::problem_in_configs;
use crate::repository::{Repository, silent};
use crate::{Error, Hub, Result, Source, failed, transfer, unwritable};

const MAX_HITS: usize = 40;
const MAX_QUERY_BYTES: usize = 200;
const CONFIGS: [&str; 3] = ["config.json", "preprocessor_config.json", "processor_config.json"];
const MAX_CONFIG_BYTES: u64 = 16 << 20;
/// For all of a preview's requests together.
const PREVIEW_TIMEOUT: Duration = Duration::from_secs(45);

#[derive(Debug, Clone, PartialEq, Serialize, specta::Type)]
pub struct HubHit {
    pub repo: String,
    /// Such as `text-generation`.
    pub task: Option<String>,
    pub downloads: Option<u64>,
    pub is_gated: bool,
}

#[derive(Debug, Clone, PartialEq, Serialize, specta::Type)]
pub struct RepoPreview {
    pub repo: String,
    pub family: String,
    pub has_vision: bool,
    pub has_experts: bool,
    /// Why Perch cannot run it.
    pub unsupported: Option<String>,
    pub size_bytes: u64,
    /// Of those, what an earlier download brought.
    pub bytes_here: u64,
    pub lack_of_space: Option<String>,
    /// Estimated from the sizes of the files.
    pub memory_bytes: u64,
}

fn hit(entry: &Value) -> Option<HubHit> {
    Some(HubHit {
        repo: Source::parse(entry["id"].as_str().or(entry["modelId"].as_str())?).ok()?.repo,
        task: entry["pipeline_tag"].as_str().map(|task| format!("{task:.60}")),
        downloads: entry["downloads"].as_u64(),
        // `false`, or how access is granted.
        is_gated: entry["gated"].is_string() || entry["gated"] == true,
    })
}

async fn read_configs(remote: &Repository, files: &[RemoteFile]) -> Result<tempfile::TempDir> {
    let dir = tempfile::tempdir().map_err(unwritable)?;
    for file in files.iter().filter(|file| CONFIGS.contains(&&*file.path)) {
        if file.size > MAX_CONFIG_BYTES {
            return Err(failed(format!("{} is too large to be a config.", file.path)));
        }
        let read = || transfer::read_start(remote, file, file.size);
        let bytes = remote.retrying(remote.limits(), read).await?;
        tokio::fs::write(dir.path().join(&file.path), bytes).await.map_err(unwritable)?;
    }
    Ok(dir)
}

/// How many times their size on disk the weights take in memory.
fn widening(config: &Value, precision: Precision) -> u64 {
    let mut types = [config, &config["text_config"]]
        .into_iter()
        .flat_map(|part| [&part["dtype"], &part["torch_dtype"]]);
    let is_half = types.any(|name| name == "bfloat16" || name == "float16");
    1 + u64::from(precision == Precision::Float32 && is_half && config["quantization"].is_null())
}

impl Hub {
    /// Models with safetensors weights, or MLX conversions alone, the most downloaded first.
    pub async fn search_hub(&self, text: &str, only_mlx: bool) -> Result<Vec<HubHit>> {
        if text.len() > MAX_QUERY_BYTES {
            return Err(Error::Invalid(format!(
                "A search may be at most {MAX_QUERY_BYTES} bytes long."
            )));
        }
        let tag = if only_mlx { "mlx" } else { "safetensors" };
        let remote = self.repository(Source::default(), &self.cache(), None)?;
        let found = remote.search(text.trim(), tag, MAX_HITS).await?;
        let entries =
            found.as_array().ok_or_else(|| failed("The Hub's answer is not a list of models."))?;
        Ok(entries.iter().filter_map(hit).take(MAX_HITS).collect())
    }

    /// Reads the repository's list of files and its configs, and stores nothing.
    pub async fn preview(&self, address: &str, precision: Precision) -> Result<RepoPreview> {
        let remote = self.repository(Source::parse(address)?, &self.cache(), None)?;
        let read = async {
            let listing = remote.list().await?;
            read_configs(&remote, &listing.files).await.map(|dir| (listing, dir))
        };
        let (listing, dir) =
            tokio::time::timeout(PREVIEW_TIMEOUT, read).await.map_err(|_| silent())??;
        let unsupported = problem_in_configs(dir.path(), &listing);
        let (config, files) = (read_config(dir.path()).unwrap_or_default(), listing.files);
        let weights = files
            .iter()
            .filter(|file| file.is_weights())
            .fold(0, |sum: u64, file| sum.saturating_add(file.size));
        let loaded = weights.saturating_sub(bytes_left_on_disk(&config));
        let memory_bytes = loaded.saturating_mul(widening(&config, precision));
        Ok(RepoPreview {
            family: format!("{:.60}", family_of(&config)),
            has_vision: config["vision_config"].is_object(),
            has_experts: ModelSpec::read(&config, || Ok(Value::Null))
                .is_ok_and(|own| own.text.has_experts()),
            unsupported,
            size_bytes: transfer::total_bytes(&files),
            bytes_here: transfer::bytes_here(&remote, &files),
            lack_of_space: transfer::lack_of_space(&remote, &files),
            memory_bytes,
            repo: remote.source.to_string(),
        })
    }
}
