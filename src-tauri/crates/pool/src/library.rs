//! The models on disk: scanning, and finding one by name.

use std::path::PathBuf;
use std::sync::Arc;

use perch_catalog::{Model, Named};

use crate::{Code, Pool, Result, Starter, blocking};

/// What Ollama's clients add to a name that has no tag.
pub const LATEST_TAG: &str = ":latest";

impl Pool {
    /// Brings the list up to date. A model that was on, and whose files changed, is loaded again.
    pub async fn rescan(&self) -> Result<()> {
        self.scan(None).await
    }

    /// The model whose key is `reread` is examined anew even if its files have not changed.
    pub(crate) async fn scan(&self, reread: Option<String>) -> Result<()> {
        let pool = self.clone();
        blocking(move || {
            let before = pool.catalog().models();
            let differs = pool.catalog().scan(reread.as_deref());
            pool.withdraw_mended(&before);
            pool.hub().find_unfinished();
            if differs {
                pool.guard.tick();
                pool.notifier().changed();
            }
        })
        .await
    }

    /// As of the last scan. `model:latest` is the model itself, unless it has a profile of that name.
    pub(crate) fn look_up(&self, name: &str) -> Option<Arc<Model>> {
        self.catalog().look_up(name).or_else(|| self.by_address(name)).or_else(|| {
            let untagged = name.strip_suffix(LATEST_TAG).filter(|rest| !rest.is_empty())?;
            let Named { model, profile } = self.catalog().split(untagged)?;
            profile.is_none().then_some(model)
        })
    }

    /// By id, alias, `org/repo` or address on the Hub, as the files are now.
    pub(crate) async fn find(&self, name: &str) -> Result<Arc<Model>> {
        if let Some(model) = self.look_up(name)
            && let Some(model) = blocking(move || model.looks_unchanged().then_some(model)).await?
        {
            return Ok(model);
        }
        self.rescan().await?;
        self.look_up(name).ok_or_else(|| match self.missing_named(name) {
            Some(model) => Code::ModelNotFound.because(model.missing_notice()),
            None if name.is_empty() => Code::InvalidRequest
                .because("Name a `model`, or make one the default with `is_default`."),
            None => Code::ModelNotFound.because(self.catalog().explain_unknown(name)),
        })
    }

    /// The same, but an unknown name stands for the default model if the settings say so.
    pub(crate) async fn find_or_default(&self, name: &str) -> Result<Arc<Model>> {
        let falls_back =
            self.shared.options.falls_back_to_default || self.settings().fallback_to_default;
        self.find(name).await.or_else(|failure| {
            let default = self.catalog().look_up("");
            default.filter(|_| falls_back && failure.code == Code::ModelNotFound).ok_or(failure)
        })
    }

    /// Pinned models that are on, and whose folders are away.
    pub(crate) fn missing(&self) -> Vec<Arc<Model>> {
        let keys: Vec<String> = self.guard.core().session.wanted_back.keys().cloned().collect();
        keys.iter().filter_map(|key| self.catalog().missing(key)).map(Arc::new).collect()
    }

    pub(crate) fn missing_named(&self, name: &str) -> Option<Arc<Model>> {
        let name = name.strip_suffix(LATEST_TAG).unwrap_or(name);
        let alias = |model: &Model| self.settings().model(&model.key).model_alias;
        self.missing()
            .into_iter()
            .find(|model| model.id == name || alias(model).as_deref() == Some(name))
    }

    /// What to move to the Trash for the model to be gone.
    pub async fn model_files(&self, name: &str) -> Result<Vec<PathBuf>> {
        let (pool, model) = (self.clone(), self.find(name).await?);
        blocking(move || pool.catalog().own_files(&model)).await
    }

    /// The speech model to offer here.
    pub fn speech_starter(&self) -> Starter {
        perch_hub::speech_starter(self.guard.core().reading.system.working_set.unwrap_or(0))
    }

    /// A few models that run well here. The first is a small vision model.
    pub fn starters(&self) -> Vec<Starter> {
        perch_hub::starters(self.guard.core().reading.system.working_set.unwrap_or(0))
    }
}
