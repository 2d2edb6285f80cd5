//! Which drafter a model's settings ask for, and whether it can have it.

use std::collections::HashMap;
use std::path::Path;
use std::sync::Arc;

use perch_checkpoint::{Checkpoint, plain_cause, sentence};
use perch_models::DraftBlueprint;
use perch_settings::ModelSettings;
use serde::Deserialize;

use crate::model::new_version;
use crate::{Catalog, Model};

/// What proposes draft tokens in speculative decoding: a smaller model, or a model's own head.
#[derive(Clone)]
pub struct Drafter {
    pub version: u64,
    pub blueprint: Arc<DraftBlueprint>,
}

pub(crate) struct Choice {
    /// The version of the `draft_model` that it was made from.
    source: Option<u64>,
    /// Or a sentence that says why there is none.
    pub drafter: Result<Drafter, String>,
}

impl Model {
    /// What [`Catalog::choose_drafter`] last found for these settings.
    pub fn drafter(&self, settings: &ModelSettings) -> Option<Result<Drafter, String>> {
        let choices = self.drafters.lock();
        let choice = choices.get(&settings.draft_model).filter(|_| settings.wants_drafter());
        choice.map(|choice| choice.drafter.clone())
    }

    pub fn record_drafter_fault(&self, version: u64, reason: &str) {
        for choice in self.drafters.lock().values_mut() {
            if choice.drafter.as_ref().is_ok_and(|drafter| drafter.version == version) {
                choice.drafter = Err(reason.to_owned());
            }
        }
    }

    /// Why `other` cannot draft for it. Reads both tokenizers.
    pub fn check_draft_model(&self, other: &Self) -> Result<(), String> {
        let tokens = |model: &Self| Tokens::read(&model.dir.join("tokenizer.json"));
        if examine(self, Some(other))?.blueprint.is_model()
            && tokens(self)?.model != tokens(other)?.model
        {
            return Err("Their tokenizers differ.".to_owned());
        }
        Ok(())
    }
}

impl Catalog {
    /// Reads the drafter's files, unless they are known. One that cannot be had costs speed alone,
    /// so the model runs without it, and says why.
    pub fn choose_drafter(&self, model: &Model, settings: &ModelSettings) {
        let name = &settings.draft_model;
        let other = name.as_deref().and_then(|name| self.look_up(name));
        let source = other.as_ref().map(|other| other.version);
        let is_known = |choices: &HashMap<_, Choice>| {
            choices.get(name).is_some_and(|own| own.source == source)
        };
        if is_known(&model.drafters.lock()) {
            return;
        }
        let drafter = match (name, other) {
            (Some(name), None) => Err(format!("There is no model named {name:?}.")),
            (_, other) => examine(model, other.as_deref()),
        };
        if let Err(reason) = &drafter {
            tracing::warn!("{} has no drafter: {reason}", model.id);
        }
        let mut choices = model.drafters.lock();
        if !is_known(&choices) {
            choices.insert(name.clone(), Choice { source, drafter });
        }
    }
}

fn examine(target: &Model, other: Option<&Model>) -> Result<Drafter, String> {
    if other.is_some_and(|other| other.key == target.key) {
        return Err("A model cannot draft for itself; `mtp_enabled` uses its own head.".into());
    }
    let checkpoint =
        other.map(|other| Checkpoint::open(&other.dir)).transpose().map_err(sentence)?;
    let blueprint =
        DraftBlueprint::new(target.blueprint.as_ref()?, checkpoint).map_err(sentence)?;
    Ok(Drafter { version: new_version(), blueprint: Arc::new(blueprint) })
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
    fn read(path: &Path) -> Result<Self, String> {
        let unreadable = |error: &dyn std::fmt::Display| {
            format!("{} cannot be read: {}.", path.display(), plain_cause(error))
        };
        serde_json::from_slice(&std::fs::read(path).map_err(|error| unreadable(&error))?)
            .map_err(|error| unreadable(&error))
    }
}
