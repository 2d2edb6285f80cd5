//! Which files of a repository Perch needs, with their sizes and checksums.

use std::collections::BTreeSet;

use perch_checkpoint::{NPZ_FILE, SIDE_TABLE_FILE};
use reqwest::StatusCode;
use reqwest::header::{CONTENT_LENGTH, ETAG};
use serde_json::Value;

use crate::repository::{ANSWER_TIMEOUT, FILE_TIMEOUT, Repository};
use crate::source::is_plain;
use crate::{Result, failed, refusal};

const INDEX: &str = "model.safetensors.index.json";
const TOKENIZER: &str = "tokenizer.json";
const OTHER_TOKENIZERS: [&str; 7] = [
    "tekken.json",
    "tokenizer.model",
    "tiktoken.model",
    "spiece.model",
    "sentencepiece.bpe.model",
    "vocab.json",
    "vocab.txt",
];

#[derive(Debug)]
pub(crate) struct RemoteFile {
    pub path: String,
    pub size: u64,
    /// Its name in the cache: the SHA-256 of a large file, or a small file's Git id.
    pub blob: String,
    /// Its name in Xet, the Hub's storage.
    pub xet_hash: Option<String>,
}

impl RemoteFile {
    pub fn is_weights(&self) -> bool {
        is_weights(&self.path)
    }
}

fn is_weights(path: &str) -> bool {
    path.ends_with(".safetensors") || [SIDE_TABLE_FILE, NPZ_FILE].contains(&path)
}

pub(crate) struct Listing {
    /// That the revision names.
    pub commit: String,
    pub files: Vec<RemoteFile>,
    /// A sentence, if there is no tokenizer that Perch reads.
    pub lack_of_tokenizer: Option<String>,
}

impl Repository {
    pub async fn list(&self) -> Result<Listing> {
        let info = self.json(|| self.remote.info_request().timeout(ANSWER_TIMEOUT)).await?;
        let commit = info["sha"].as_str().filter(|sha| is_plain(sha));
        let commit = commit.ok_or_else(|| failed(format!("{} named no commit.", self.endpoint)))?;
        let siblings = info["siblings"].as_array().into_iter().flatten();
        let names: BTreeSet<&str> =
            siblings.filter_map(|file| file["rfilename"].as_str()).collect();
        let index = match names.contains(INDEX) {
            true => self.json(|| self.get(INDEX).timeout(FILE_TIMEOUT)).await?,
            false => Value::Null,
        };
        let wanted = choose(&names, &index);
        if !wanted.iter().any(|name| name.ends_with(".safetensors") || *name == NPZ_FILE) {
            return Err(failed(format!(
                "{} has no safetensors weights. Use a safetensors or MLX version of it.",
                self.source
            )));
        }

        // Not every mirror lists the tree.
        let tree_url = format!("{}?recursive=true", self.api_url("tree"));
        let tree = self.json(|| self.client().get(&tree_url).timeout(ANSWER_TIMEOUT)).await;
        let tree = tree.unwrap_or_default();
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
                // A mirror may name the Hub's files, and have only those in its tree.
                None => match self.ask_about(path, tree.is_array() && !is_weights(path)).await? {
                    Some(found) => found,
                    None => continue,
                },
            };
            let blob =
                if is_plain(&blob) { blob } else { format!("{commit}-{}", path.replace('/', "-")) };
            let xet_hash = listed.and_then(|entry| entry["xetHash"].as_str()).map(String::from);
            files.push(RemoteFile { path: path.to_owned(), size, blob, xet_hash });
        }
        let lack_of_tokenizer = lack_of_tokenizer(&names);
        Ok(Listing { commit: commit.to_owned(), files, lack_of_tokenizer })
    }

    /// A file's size and its name in the cache. `None` if it is optional and is not there.
    async fn ask_about(&self, path: &str, is_optional: bool) -> Result<Option<(u64, String)>> {
        let ask = || async {
            let response = self.exchange(self.client().head(self.remote.url(path))).await?;
            match response.status() {
                StatusCode::NOT_FOUND if is_optional => Ok(None),
                _ => refusal::check(self, response).map(Some),
            }
        };
        let Some(response) = self.retrying(self.limits(), ask).await? else {
            tracing::warn!("{} does not have {path} of {}", self.endpoint, self.source);
            return Ok(None);
        };
        let header =
            |name: &str| response.headers().get(name).and_then(|value| value.to_str().ok());
        let size = header(CONTENT_LENGTH.as_str()).and_then(|size| size.parse().ok());
        let size =
            size.ok_or_else(|| failed(format!("{} gave no size for {path}.", self.endpoint)))?;
        // After a redirect, the tag is a storage server's own, and no checksum.
        let is_direct = response.url().as_str() == self.remote.url(path);
        let tag = header("x-linked-etag").or(header(ETAG.as_str()).filter(|_| is_direct));
        Ok(Some((size, tag.unwrap_or_default().trim_matches('"').to_owned())))
    }
}

fn lack_of_tokenizer(names: &BTreeSet<&str>) -> Option<String> {
    let other = OTHER_TOKENIZERS.iter().find(|name| names.contains(*name));
    let other = other.map(|name| format!("{name} and ")).unwrap_or_default();
    (!names.contains(TOKENIZER)).then(|| {
        format!(
            "It has {other}no {TOKENIZER}, the only tokenizer that Perch reads. Use a version that has one, as MLX conversions do."
        )
    })
}

/// Whether the file is at the top, or in the folder of a sentence-transformers module: `2_Dense`.
fn is_of_model(path: &str) -> bool {
    let Some((folder, file)) = path.split_once('/') else { return true };
    let is_module = |(number, class): (&str, &str)| {
        number.parse::<u8>().is_ok() && class.starts_with(char::is_uppercase)
    };
    folder.split_once('_').is_some_and(is_module)
        && matches!(file, "config.json" | "model.safetensors")
}

/// Configs, the tokenizer and one set of weights: repositories often hold other exports too.
fn choose<'a>(names: &BTreeSet<&'a str>, index: &Value) -> Vec<&'a str> {
    let shards = index["weight_map"].as_object().into_iter().flat_map(|map| map.values());
    let indexed: BTreeSet<&str> = shards.filter_map(Value::as_str).collect();
    let index_holds = !indexed.is_empty() && indexed.iter().all(|name| names.contains(name));
    let has_usual =
        names.iter().any(|name| name.starts_with("model") && name.ends_with(".safetensors"));
    let is_wanted = |name: &&str| match name.rsplit_once('.') {
        Some((_, "safetensors")) if index_holds && indexed.contains(name) => true,
        Some((_, "safetensors")) if name.contains('/') => is_of_model(name),
        Some((_, "safetensors")) => !index_holds && (name.starts_with("model") || !has_usual),
        Some((_, "json" | "jinja" | "txt")) => is_of_model(name),
        _ if *name == NPZ_FILE => !names.iter().any(|other| other.ends_with(".safetensors")),
        _ => *name == SIDE_TABLE_FILE,
    };
    names.iter().copied().filter(is_wanted).filter(|name| name.split('/').all(is_plain)).collect()
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn one_set_of_weights_is_chosen_with_the_modules_that_follow_it() {
        let modules = ["1_Pooling/config.json", "2_Dense/config.json", "2_Dense/model.safetensors"];
        let others = [
            "2_Dense/pytorch_model.bin",
            "4_bit/model.safetensors",
            "config.json",
            "consolidated.safetensors",
            "model.safetensors",
            "onnx/config.json",
            "original/model.safetensors",
            "w/a.safetensors",
            "../x.json",
        ];
        let names = modules.into_iter().chain(others).collect();
        for (indexed, chosen) in
            [("gone.safetensors", "model.safetensors"), ("w/a.safetensors", "w/a.safetensors")]
        {
            assert_eq!(
                choose(&names, &json!({"weight_map": {"t": indexed}})),
                [&modules[..], &["config.json", chosen]].concat()
            );
        }
    }
}
