//! Which drafter a model's settings ask for, and whether it can have it.

use std::collections::HashMap;
use std::path::Path;
use std::sync::Arc;

use perch_checkpoint::Checkpoint;
use perch_models::DraftBlueprint;
use serde::Deserialize;

use crate::catalog::Model;
use crate::error::{blocking, sentence};
use crate::{Code, ModelSettings, Pool, Result};

/// What a model's settings came to when they were last looked at.
pub(crate) struct Choice {
    /// The `draft_model` and its files, or `None` for the model's own head.
    source: Option<(String, Option<perch_cache::Key>)>,
    /// Or a sentence that says why not.
    pub drafter: std::result::Result<Arc<DraftBlueprint>, String>,
}

impl ModelSettings {
    pub(crate) fn wants_drafter(&self) -> bool {
        self.draft_model.is_some() || self.mtp_enabled == Some(true)
    }
}

impl Model {
    /// Why the drafter that `settings` ask for is not used.
    pub(crate) fn draft_problem(&self, settings: &ModelSettings) -> Option<String> {
        let choice = self.draft_choice.lock();
        let problem =
            choice.as_ref().filter(|_| settings.wants_drafter())?.drafter.as_ref().err()?;
        Some(format!("It runs without a drafter. {problem}"))
    }

    pub(crate) fn draft_bytes(&self, settings: &ModelSettings) -> u64 {
        let choice = self.draft_choice.lock();
        let drafter = choice
            .as_ref()
            .filter(|_| settings.wants_drafter())
            .and_then(|choice| choice.drafter.as_ref().ok());
        drafter.map_or(0, |drafter| drafter.estimate.resident)
    }
}

impl Pool {
    /// A drafter that cannot be had costs speed alone, so the model runs without it, and says why.
    pub(crate) async fn drafter(
        &self,
        model: &Arc<Model>,
        settings: &ModelSettings,
    ) -> Result<Option<Arc<DraftBlueprint>>> {
        if !settings.wants_drafter() {
            return Ok(None);
        }
        let other = settings.draft_model.as_deref().and_then(|name| self.look_up(name));
        let source =
            settings.draft_model.clone().map(|name| (name, other.as_ref().map(|other| other.key)));
        if let Some(choice) =
            model.draft_choice.lock().as_ref().filter(|choice| choice.source == source)
        {
            return Ok(choice.drafter.clone().ok());
        }
        let (target, name) = (model.clone(), settings.draft_model.clone());
        let drafter = blocking(move || match (name, other) {
            (Some(name), None) => Err(format!("There is no model named {name:?}.")),
            (_, other) => examine(&target, other.as_deref()),
        })
        .await?;
        if let Err(reason) = &drafter {
            tracing::warn!("{} has no drafter: {reason}", model.id);
        }
        let mut choice = model.draft_choice.lock();
        choice.take_if(|choice| choice.source != source);
        Ok(choice.get_or_insert(Choice { source, drafter }).drafter.clone().ok())
    }

    pub(crate) async fn detach_unwanted_drafter(&self, model: &Arc<Model>) {
        let wanted =
            self.drafter(model, &self.0.settings.get().model(&model.id)).await.ok().flatten();
        let is_wanted = |own: &_| wanted.as_ref().is_some_and(|wanted| Arc::ptr_eq(own, wanted));
        self.detach(model, |residence| {
            residence.drafter.take_if(|own| !is_wanted(&own.1)).is_some()
        })
        .await;
    }

    pub(crate) async fn check_draft_model(&self, model: &Arc<Model>, name: &str) -> Result<()> {
        let (target, other) = (model.clone(), self.find(name).await?);
        let tokenizers = [&target, &other].map(|model| model.found.dir.join("tokenizer.json"));
        let size = tokenizers
            .iter()
            .filter_map(|path| path.metadata().ok())
            .map(|file| file.len())
            .sum::<u64>();
        let scratch = self.reserve(6 * size, "Comparing the tokenizers").await?;
        let checked = blocking(move || {
            let _scratch = scratch;
            let needs_match = examine(&target, Some(&other))?.is_model();
            if needs_match
                && !Tokens::read(&tokenizers[0])?.agree_with(&Tokens::read(&tokenizers[1])?)
            {
                return Err("Their tokenizers differ.".to_owned());
            }
            Ok(())
        });
        checked.await?.map_err(|reason| {
            Code::InvalidRequest
                .because(format!("{name} cannot be the `draft_model` of {}. {reason}", model.id))
        })
    }
}

fn examine(
    target: &Model,
    other: Option<&Model>,
) -> std::result::Result<Arc<DraftBlueprint>, String> {
    if other.is_some_and(|other| other.id == target.id) {
        return Err("A model cannot draft for itself; `mtp_enabled` uses its own head.".into());
    }
    let checkpoint =
        other.map(|other| Checkpoint::open(&other.found.dir)).transpose().map_err(sentence)?;
    DraftBlueprint::new(target.blueprint.as_ref()?, checkpoint).map(Arc::new).map_err(sentence)
}

/// The learned vocabulary. Added tokens may differ between the sizes of one family.
#[derive(Deserialize)]
struct Tokens {
    model: Learned,
}

#[derive(Deserialize, PartialEq)]
struct Learned {
    vocab: Vocabulary,
}

#[derive(Deserialize, PartialEq)]
#[serde(untagged)]
enum Vocabulary {
    Numbered(HashMap<String, u32>),
    Scored(Vec<(String, f64)>),
}

impl Tokens {
    fn read(path: &Path) -> std::result::Result<Self, String> {
        let unreadable =
            |error: &dyn std::fmt::Display| format!("{} cannot be read: {error}.", path.display());
        serde_json::from_slice(&std::fs::read(path).map_err(|error| unreadable(&error))?)
            .map_err(|error| unreadable(&error))
    }

    fn agree_with(&self, other: &Self) -> bool {
        self.model == other.model
    }
}
