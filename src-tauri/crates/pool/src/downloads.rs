//! Downloads from the Hub, and the checks that come before a model's weights.

use std::path::Path;
use std::sync::Arc;

use perch_catalog::{Model, choose_revision};
use perch_checkpoint::{Checkpoint, Error as FileError, is_whisper, read_config, sentence};
use perch_hub::{Outline, Source};
use perch_models::{Blueprint, Precision, is_drafter_only};
use perch_prompt::Prompter;

use crate::guard::TOKENIZER_EXPANSION;
use crate::{Code, LATEST_TAG, Pool, Result, Ticket, Topic, blocking};

/// If the model is in a Hugging Face cache: what it is a download of, and that cache.
pub(crate) fn source_of(model: &Model) -> Option<(Source, &Path)> {
    let (repo, cache) = model.hub_source()?;
    Some((Source { repo, revision: model.revision.clone()? }, cache))
}

/// What a load does before it reads weights. A fault in the tower alone passes, because the model
/// still runs as an LLM.
fn check(
    outline: &Outline,
    precision: Precision,
    with_tokenizer: bool,
) -> perch_checkpoint::Result<()> {
    let is_whisper = is_whisper(&read_config(outline.dir())?);
    if is_whisper && !outline.has_all_headers {
        return Ok(());
    }
    let checkpoint = Checkpoint::open(outline.dir())?;
    // Its tensors can be checked only against the model that it drafts for.
    if is_drafter_only(&checkpoint.config) {
        return Ok(());
    }
    if with_tokenizer && !is_whisper {
        Prompter::open(&checkpoint, None)?;
    }
    if outline.has_all_headers {
        Blueprint::new(checkpoint, precision)?;
    }
    Ok(())
}

impl Pool {
    /// The model that was downloaded from this address, if that revision is the one listed.
    pub(crate) fn by_address(&self, address: &str) -> Option<Arc<Model>> {
        let source = Source::parse(address.strip_suffix(LATEST_TAG).unwrap_or(address)).ok()?;
        let is_copy = |model: &&Arc<Model>| source_of(model).is_some_and(|(own, _)| own == source);
        self.catalog().models().values().find(is_copy).cloned()
    }

    /// Gives the model's id. The address's revision becomes the one that is listed. A copy of it that
    /// is here and is known to be damaged is repaired.
    pub async fn download(&self, address: &str) -> Result<String> {
        self.notifier().resolve(&Topic::Download(address.into()));
        let (source, cache) = (Source::parse(address)?, self.hub().cache());
        if let Some(model) = self.by_address(address).filter(|model| model.is_damaged()) {
            return self.download_again(&model.id).await;
        }
        self.hub().download(&source, &cache, false, |outline| self.find_problem(outline)).await?;
        let id = source.repo.replace('/', "--");
        let chosen = blocking(move || choose_revision(&cache, &source.repo, &source.revision));
        chosen.await?.map_err(|error| {
            Code::DownloadFailed.because(format!("The download cannot be saved: {error}."))
        })?;
        self.rescan().await?;
        match self.by_address(address) {
            Some(model) => Ok(model.id.clone()),
            None => Ok(self.find(&id).await?.id.clone()),
        }
    }

    /// Checks a model's files against the Hub's, and replaces those that differ. Gives its id.
    pub async fn download_again(&self, name: &str) -> Result<String> {
        let model = self.find(name).await?;
        let (source, cache) = source_of(&model).ok_or_else(|| {
            Code::InvalidRequest.because(format!("{} was not downloaded from the Hub.", model.id))
        })?;
        self.hub().download(&source, cache, true, |outline| self.find_problem(outline)).await?;
        self.scan(model.is_damaged().then(|| model.key.clone())).await?;
        let model = self.find(&model.id).await?;
        match model.problem(&self.settings().model(&model.key)) {
            Some(problem) => Err(Code::DownloadFailed.because(format!(
                "The files of {source} match the Hub's, so the fault is in the model as published. {problem}"
            ))),
            None => Ok(model.id.clone()),
        }
    }

    /// Deletes the bytes of an unfinished download.
    pub async fn discard_download(&self, repo: String) -> Result<()> {
        let (pool, topic) = (self.clone(), Topic::Download(repo.clone()));
        blocking(move || pool.hub().discard(&repo)).await??;
        self.notifier().resolve(&topic);
        Ok(())
    }

    /// Why the model could not be loaded. No model is unloaded to find that out, so the tokenizer is
    /// parsed only if there is room.
    async fn find_problem(&self, outline: Outline) -> Option<String> {
        let tokenizer = tokio::fs::metadata(outline.dir().join("tokenizer.json")).await;
        let bytes = tokenizer.map_or(0, |file| file.len()) * TOKENIZER_EXPANSION;
        let ticket = Ticket::default().sparing();
        let hold = self.reserve(&ticket, bytes, "Checking the tokenizer").await.ok();
        let precision = self.shared.options.precision;
        let checked = blocking(move || check(&outline, precision, hold.is_some())).await;
        Some(match checked.ok()?.err()? {
            FileError::Unfinished(cause) => format!("The repository is incomplete: {cause}."),
            cause => sentence(cause),
        })
    }
}
