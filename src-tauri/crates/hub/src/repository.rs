//! Asks a Hugging Face endpoint what a repository holds.

use std::collections::BTreeSet;
use std::error::Error as Cause;
use std::path::Path;
use std::time::Duration;

use hf_hub::api::tokio::{Api, ApiBuilder, ApiRepo};
use hf_hub::{Cache, CacheRepo};
use perch_checkpoint::SIDE_TABLE_FILE;
use reqwest::header::{CONTENT_LENGTH, ETAG};
use reqwest::{RequestBuilder, Response, StatusCode};
use serde_json::Value;

use crate::{Error, Result, failed};

const DEFAULT_ENDPOINT: &str = "https://huggingface.co";
/// How long the Hub may take over a search, or over a question about a repository.
const ANSWER_TIMEOUT: Duration = Duration::from_secs(15);
/// A mirror may have to fetch a file before it sends it. It is given this long, provided that it
/// answers questions meanwhile.
const FILE_TIMEOUT: Duration = Duration::from_secs(300);
const INDEX: &str = "model.safetensors.index.json";

#[derive(Debug)]
pub(crate) struct RemoteFile {
    pub path: String,
    pub size: u64,
    /// Its name in the cache: the SHA-256 of a large file, or a small file's Git id.
    pub blob: String,
}

impl RemoteFile {
    pub fn is_weights(&self) -> bool {
        self.path.ends_with(".safetensors") || self.path == SIDE_TABLE_FILE
    }
}

pub(crate) struct Repository {
    api: Api,
    remote: ApiRepo,
    pub cache: CacheRepo,
    endpoint: String,
    repo: String,
}

/// Safe as one part of a path and of a URL.
pub(crate) fn is_plain(name: &str) -> bool {
    let is_allowed = |letter: char| letter.is_ascii_alphanumeric() || "-_.".contains(letter);
    (1..=200).contains(&name.len()) && !name.starts_with('.') && name.chars().all(is_allowed)
}

pub(crate) fn silent() -> Error {
    failed(
        "The model hub does not answer. Check your connection and the Hub settings, then try again.",
    )
}

/// With the innermost cause, since the outer ones only name layers of the HTTP client.
pub(crate) fn network_failure(error: reqwest::Error) -> Error {
    if error.is_timeout() {
        return silent();
    }
    let error = error.without_url();
    let causes = std::iter::successors(Some(&error as &dyn Cause), |error| (*error).source());
    let cause = causes.last().map(ToString::to_string).unwrap_or_default();
    let cause = cause.split(" (os error").next().unwrap_or_default();
    failed(format!(
        "The connection to the model hub failed: {cause}. Try again; a download resumes."
    ))
}

impl Repository {
    pub fn new(
        repo: &str,
        endpoint: Option<String>,
        token: Option<String>,
        cache: &Path,
    ) -> Result<Self> {
        let endpoint =
            endpoint.as_deref().unwrap_or(DEFAULT_ENDPOINT).trim_end_matches('/').to_owned();
        let cache = Cache::new(cache.to_owned());
        let api = ApiBuilder::from_cache(cache.clone())
            .with_endpoint(endpoint.clone())
            .with_token(
                token.map(|token| token.trim().to_owned()).filter(|token| !token.is_empty()),
            )
            .with_user_agent("perch", env!("CARGO_PKG_VERSION"))
            .build()
            .map_err(|error| {
                failed(format!("The Hugging Face settings are not usable: {error}."))
            })?;
        Ok(Self {
            remote: api.model(repo.into()),
            cache: cache.model(repo.into()),
            api,
            endpoint,
            repo: repo.into(),
        })
    }

    pub fn get(&self, path: &str) -> RequestBuilder {
        self.api.client().get(self.remote.url(path))
    }

    pub async fn send(&self, request: RequestBuilder) -> Result<Response> {
        let (repo, endpoint) = (&self.repo, &self.endpoint);
        let response = tokio::select! {
            response = request.send() => response.map_err(network_failure)?,
            _ = tokio::time::timeout(FILE_TIMEOUT, self.falls_silent()) => return Err(silent()),
        };
        match response.status() {
            status if status.is_success() => Ok(response),
            StatusCode::NOT_FOUND => {
                Err(failed(format!("{repo} was not found at {endpoint}. Check its spelling.")))
            }
            StatusCode::UNAUTHORIZED | StatusCode::FORBIDDEN => Err(failed(format!(
                "{repo} does not exist at {endpoint}, or is private or gated. Check its spelling, or accept its terms and set a token (in Settings, or HF_TOKEN)."
            ))),
            status => Err(failed(format!("{endpoint} answered {status}. Try again later."))),
        }
    }

    /// Ends once the Hub leaves a question unanswered.
    async fn falls_silent(&self) {
        loop {
            tokio::time::sleep(ANSWER_TIMEOUT).await;
            if self.remote.info_request().timeout(ANSWER_TIMEOUT).send().await.is_err() {
                return;
            }
        }
    }

    /// The most downloaded models with `text` in their names and `tag` among their tags.
    pub async fn search(&self, text: &str, tag: &str, limit: usize) -> Result<Value> {
        let request = self.api.client().get(format!("{}/api/models", self.endpoint));
        let query = [("search", text), ("filter", tag), ("sort", "downloads"), ("direction", "-1")];
        let request = request.query(&query).query(&[("limit", limit)]).timeout(ANSWER_TIMEOUT);
        let response = request.send().await.map_err(network_failure)?;
        match response.status() {
            status if status.is_success() => self.parse(response).await,
            status => Err(failed(format!(
                "{} answered the search with {status}. Check the Hub settings, or paste a repository's id.",
                self.endpoint
            ))),
        }
    }

    async fn json(&self, request: RequestBuilder) -> Result<Value> {
        self.parse(self.send(request).await?).await
    }

    async fn parse(&self, response: Response) -> Result<Value> {
        serde_json::from_slice(&response.bytes().await.map_err(network_failure)?).map_err(|_| {
            failed(format!(
                "{} did not answer as a model hub does. Check the Hub settings, and whether this network asks you to sign in.",
                self.endpoint
            ))
        })
    }

    /// The commit that `main` names, and the files of it that Perch reads.
    pub async fn list(&self) -> Result<(String, Vec<RemoteFile>)> {
        let info = self.json(self.remote.info_request().timeout(ANSWER_TIMEOUT)).await?;
        let commit = info["sha"].as_str().filter(|sha| is_plain(sha));
        let commit = commit.ok_or_else(|| failed(format!("{} named no commit.", self.endpoint)))?;
        let siblings = info["siblings"].as_array().into_iter().flatten();
        let names: BTreeSet<&str> =
            siblings.filter_map(|file| file["rfilename"].as_str()).collect();
        let index = match names.contains(INDEX) {
            true => self.json(self.get(INDEX).timeout(FILE_TIMEOUT)).await?,
            false => Value::Null,
        };
        let wanted = choose(&names, &index);
        if !wanted.iter().any(|name| name.ends_with(".safetensors")) {
            return Err(failed(format!(
                "{} has no safetensors weights. Use a safetensors or MLX version of it.",
                self.repo
            )));
        }

        // Not every mirror lists the tree.
        let tree_url =
            format!("{}/api/models/{}/tree/main?recursive=true", self.endpoint, self.repo);
        let tree = self.api.client().get(tree_url).timeout(ANSWER_TIMEOUT);
        let tree = self.json(tree).await.unwrap_or_default();
        let mut files = Vec::new();
        for path in wanted {
            let listed = tree.as_array().into_iter().flatten().find(|entry| entry["path"] == path);
            let known = listed.and_then(|entry| {
                Some((
                    entry["size"].as_u64()?,
                    entry["lfs"]["oid"].as_str().or(entry["oid"].as_str())?.to_owned(),
                ))
            });
            let (size, blob) = match known {
                Some(known) => known,
                None => self.ask_about(path).await?,
            };
            let blob =
                if is_plain(&blob) { blob } else { format!("{commit}-{}", path.replace('/', "-")) };
            files.push(RemoteFile { path: path.to_owned(), size, blob });
        }
        Ok((commit.to_owned(), files))
    }

    async fn ask_about(&self, path: &str) -> Result<(u64, String)> {
        let response = self.send(self.api.client().head(self.remote.url(path))).await?;
        let header =
            |name: &str| response.headers().get(name).and_then(|value| value.to_str().ok());
        let size = header(CONTENT_LENGTH.as_str()).and_then(|size| size.parse().ok());
        let size =
            size.ok_or_else(|| failed(format!("{} gave no size for {path}.", self.endpoint)))?;
        // After a redirect, the tag is a storage server's own, and no checksum.
        let is_direct = response.url().as_str() == self.remote.url(path);
        let tag = header("x-linked-etag").or(header(ETAG.as_str()).filter(|_| is_direct));
        Ok((size, tag.unwrap_or_default().trim_matches('"').to_owned()))
    }
}

/// Configs, the tokenizer and one set of weights: repositories often hold other exports too.
fn choose<'a>(names: &BTreeSet<&'a str>, index: &Value) -> Vec<&'a str> {
    let shards = index["weight_map"].as_object().into_iter().flat_map(|map| map.values());
    let indexed: BTreeSet<&str> = shards.filter_map(Value::as_str).collect();
    let index_holds = !indexed.is_empty() && indexed.iter().all(|name| names.contains(name));
    let has_usual =
        names.iter().any(|name| name.starts_with("model") && name.ends_with(".safetensors"));
    let is_wanted = |name: &&str| match name.rsplit_once('.') {
        Some((_, "safetensors")) if index_holds => indexed.contains(name),
        Some((_, "safetensors")) => {
            !name.contains('/') && (name.starts_with("model") || !has_usual)
        }
        Some((_, "json" | "jinja" | "txt")) => {
            !name.contains('/') || name.ends_with("_Pooling/config.json")
        }
        _ => *name == SIDE_TABLE_FILE,
    };
    names.iter().copied().filter(is_wanted).filter(|name| name.split('/').all(is_plain)).collect()
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn one_set_of_weights_is_chosen() {
        let names = [
            "config.json",
            "consolidated.safetensors",
            "model.safetensors",
            "onnx/config.json",
            "w/a.safetensors",
            "../x.json",
        ]
        .into();
        assert_eq!(
            choose(&names, &json!({"weight_map": {"t": "gone.safetensors"}})),
            ["config.json", "model.safetensors"]
        );
        assert_eq!(
            choose(&names, &json!({"weight_map": {"t": "w/a.safetensors"}})),
            ["config.json", "w/a.safetensors"]
        );
    }
}
