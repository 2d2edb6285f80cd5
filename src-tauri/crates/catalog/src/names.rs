//! From the name in a request to a model.

use std::sync::Arc;

use perch_settings::ModelSettings;

use crate::{Catalog, Model};

const NEAR_NAMES: usize = 5;
/// Names the model whose `is_default` is set, as an empty name does.
const DEFAULT_NAME: &str = "default";

pub struct Named {
    pub model: Arc<Model>,
    /// What follows the colon in `model:profile`. The profile may not exist.
    pub profile: Option<String>,
}

impl Catalog {
    /// A model whose own name holds a colon comes first.
    pub fn split(&self, name: &str) -> Option<Named> {
        self.by_name(name).map(|model| Named { model, profile: None }).or_else(|| {
            let (model, profile) = name.rsplit_once(':')?;
            Some(Named { model: self.by_name(model)?, profile: Some(profile.to_owned()) })
        })
    }

    /// By id, alias or `org/repo`, with or without one of its profiles.
    pub fn look_up(&self, name: &str) -> Option<Arc<Model>> {
        let Named { model, profile } = self.split(name)?;
        (profile.is_none() || self.profile(name).is_some()).then_some(model)
    }

    /// `id:profile` and its settings, if `name` names a profile.
    pub fn profile(&self, name: &str) -> Option<(String, ModelSettings)> {
        let Named { model, profile } = self.split(name)?;
        let (name, settings) = self.settings.get().profiles(&model.key).remove_entry(&profile?)?;
        Some((format!("{}:{name}", model.id), settings))
    }

    fn by_name(&self, name: &str) -> Option<Arc<Model>> {
        let (settings, models) = (self.settings.get(), self.models());
        let first = |matches: &dyn Fn(&Model, ModelSettings) -> bool| {
            models.values().find(|model| matches(model, settings.model(&model.key)))
        };
        let wants_default = name.is_empty() || name == DEFAULT_NAME;
        models
            .get(name)
            .or_else(|| first(&|_, own| own.model_alias.as_deref() == Some(name)))
            .or_else(|| first(&|model, _| model.long_name == name))
            .or_else(|| models.get(&name.replacen('/', "--", 1)))
            .or_else(|| first(&|_, own| wants_default && own.is_default == Some(true)))
            .cloned()
    }

    /// Says why `name` names nothing, and what does.
    pub fn explain_unknown(&self, name: &str) -> String {
        if let Some(Named { model, profile: Some(profile) }) = self.split(name) {
            let names: Vec<String> = self.settings.get().profiles(&model.key).into_keys().collect();
            let known = if names.is_empty() { "none".into() } else { names.join(", ") };
            return format!("{} has no profile \"{profile:.60}\". It has {known}.", model.id);
        }
        let name = format!("{name:.200}");
        let wanted = name.to_lowercase();
        let mut ids: Vec<String> = self.models().keys().cloned().collect();
        ids.sort_by_cached_key(|id| {
            let id = id.to_lowercase();
            (!id.contains(&wanted), strsim::levenshtein(&id, &wanted))
        });
        ids.truncate(NEAR_NAMES);
        let advice = match ids.is_empty() {
            true => "No model is installed; get one with `perch pull`.".to_owned(),
            false => format!("The nearest names are {}.", ids.join(", ")),
        };
        format!("There is no model named {name:?}. {advice}")
    }
}
