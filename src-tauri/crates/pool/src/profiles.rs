//! Named sets of settings, served as `model:profile` by the model as it is loaded.

use std::sync::Arc;

use serde_json::{Map, Value};

use crate::catalog::Model;
use crate::{Code, Failure, ModelSettings, Pool, Result};

const MAX_PROFILES: usize = 32;
const MAX_NAME_LENGTH: usize = 40;
/// These decide what is loaded or what it is called, so they belong to the model.
const MODEL_FIELDS: [&str; 7] = [
    "model_type_override",
    "model_alias",
    "is_pinned",
    "is_default",
    "ttl_seconds",
    "mtp_enabled",
    "draft_model",
];

impl Pool {
    /// A model whose own name holds a colon comes first. The profile may not exist.
    pub(crate) fn split_profile<'a>(&self, name: &'a str) -> Option<(Arc<Model>, &'a str)> {
        let (model, profile) =
            name.rsplit_once(':').filter(|_| self.look_up_plain(name).is_none())?;
        Some((self.look_up_plain(model)?, profile))
    }

    /// `id:profile` and its settings, if `name` names a profile.
    pub fn profile_named(&self, name: &str) -> Option<(String, ModelSettings)> {
        let (model, profile) = self.split_profile(name)?;
        let settings = self.0.settings.get().profiles(&model.id).remove(profile)?;
        Some((format!("{}:{profile}", model.id), settings))
    }

    pub(crate) fn no_such_profile(&self, id: &str, profile: &str) -> Failure {
        let names: Vec<String> = self.0.settings.get().profiles(id).into_keys().collect();
        let known = if names.is_empty() { "none".into() } else { names.join(", ") };
        Code::ModelNotFound
            .because(format!("{id} has no profile \"{profile:.60}\". It has {known}."))
    }

    /// Makes the profile if there is none of that name.
    pub async fn patch_profile(
        &self,
        model: &str,
        name: &str,
        patch: Map<String, Value>,
    ) -> Result<ModelSettings> {
        let model = self.find(model).await?;
        let _alone = model.editing.lock().await;
        let profiles = self.0.settings.get().profiles(&model.id);
        let is_plain = |letter: char| letter.is_alphanumeric() || "-_.".contains(letter);
        let is_set = |field: &&&str| patch.get(**field).is_some_and(|value| !value.is_null());
        let problem = if !(1..=MAX_NAME_LENGTH).contains(&name.chars().count())
            || !name.chars().all(is_plain)
        {
            format!("A profile's name is 1 to {MAX_NAME_LENGTH} letters, digits and any of -_.")
        } else if profiles.len() >= MAX_PROFILES && !profiles.contains_key(name) {
            format!("A model may have at most {MAX_PROFILES} profiles.")
        } else if let Some(field) = MODEL_FIELDS.iter().find(is_set) {
            format!("A profile shares the model as it is loaded, so it cannot set `{field}`.")
        } else {
            let profile = profiles.get(name).cloned().unwrap_or_default().patched(&patch)?;
            let (id, name, stored) = (model.id.clone(), name.to_owned(), profile.clone());
            self.change_settings(|settings| {
                settings.models.entry(id).or_default().profiles.insert(name, stored);
            })
            .await?;
            return Ok(profile);
        };
        Err(Code::InvalidRequest.because(problem))
    }

    /// `name` is `model:profile`.
    pub async fn delete_profile(&self, name: &str) -> Result<()> {
        self.find(name).await?;
        let Some((model, profile)) = self.split_profile(name) else {
            return Err(Code::InvalidRequest
                .because("Only a profile can be deleted: name it as `model:profile`."));
        };
        let profile = profile.to_owned();
        self.change_settings(move |settings| {
            settings.models.entry(model.id.clone()).or_default().profiles.remove(&profile);
        })
        .await
    }
}
