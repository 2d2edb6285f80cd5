//! Changes to the settings. Each applies at once.

use std::path::PathBuf;
use std::sync::Arc;

use perch_catalog::{Model, Named, holds_models, omlx_model_settings};
use perch_residency::{Component, Part};
use perch_settings::{Settings, apply_changes};
use serde::Serialize;
use serde_json::{Map, Value};

use crate::{
    Code, HubSettings, Kind, ModelSettings, PeerSettings, Pool, ResourceSettings, Result, Ticket,
    Topic, blocking,
};

/// Parsing two vocabularies takes up to this many times their size.
const VOCABULARY_EXPANSION: u64 = 6;

type Patch = Map<String, Value>;

#[derive(Debug, Clone, Default, PartialEq, Serialize, specta::Type)]
pub struct Imported {
    pub settings: usize,
    pub models: usize,
    /// A sentence for each thing that was left out.
    pub skipped: Vec<String>,
}

impl Pool {
    /// `change` is applied to what is stored now, which another process may have written.
    pub async fn change_settings<T: Send + 'static>(
        &self,
        change: impl FnOnce(&mut Settings) -> perch_settings::Result<T> + Send + 'static,
    ) -> Result<T> {
        let store = self.guard.settings.clone();
        let saved = blocking(move || store.update(change)).await?;
        self.read_memory();
        self.notifier().dismiss(|notice| self.guard.settings.has_mended(&notice.text));
        self.notifier().changed();
        Ok(saved?)
    }

    /// The same, for a change that cannot fail.
    pub async fn edit_settings(
        &self,
        edit: impl FnOnce(&mut Settings) + Send + 'static,
    ) -> Result<()> {
        let change = |settings: &mut Settings| {
            edit(settings);
            Ok(())
        };
        self.change_settings(change).await
    }

    /// One with no models is added too, since it may be filled later, and a notice says so.
    pub async fn add_folder(&self, path: PathBuf) -> Result<()> {
        if let Some(problem) = self.catalog().problem_with_folder(&path) {
            return Err(Code::InvalidRequest.because(problem));
        }
        if self.catalog().folders().iter().all(|folder| folder.path != path) {
            let path = path.clone();
            self.edit_settings(|settings| settings.model_dirs.push(path)).await?;
        }
        if let Some(path) = blocking(move || (!holds_models(&path)).then_some(path)).await? {
            let text = format!(
                "No models were found in {}. Perch looks up to two folders deep for a config.json and its weights, and lists any that you put there.",
                path.display()
            );
            self.notifier().post_about(Topic::EmptyFolder(path), text);
        }
        self.rescan().await
    }

    pub async fn remove_folder(&self, path: PathBuf) -> Result<()> {
        self.edit_settings(move |settings| settings.model_dirs.retain(|dir| *dir != path)).await?;
        self.rescan().await
    }

    pub async fn set_hub_settings(&self, new: HubSettings) -> Result<()> {
        new.check()?;
        let old = self.settings();
        self.hub().check_change(&old.hub, &new)?;
        self.change_settings(move |stored| apply_changes(&mut stored.hub, &old.hub, &new)).await?;
        self.rescan().await
    }

    pub async fn set_resource_settings(&self, new: ResourceSettings) -> Result<()> {
        new.check()?;
        let old = self.settings().resources;
        self.change_settings(move |stored| apply_changes(&mut stored.resources, &old, &new)).await
    }

    pub async fn set_peer_settings(&self, new: PeerSettings) -> Result<()> {
        // The key may be a flag's, which is not stored.
        let key = new.key.clone().or(self.peer_flags().key.clone());
        let urls = PeerSettings { urls: new.urls, key }.checked()?.urls;
        self.notifier().dismiss(|notice| matches!(notice.topic, Some(Topic::Peer(_))));
        self.edit_settings(move |stored| stored.peers = PeerSettings { urls, key: new.key }).await
    }

    /// Of the model, or of the profile if `name` is `model:profile`.
    pub async fn model_settings(&self, name: &str) -> Result<ModelSettings> {
        let model = self.find(name).await?;
        let profile = self.catalog().profile(name).map(|(_, profile)| profile);
        Ok(profile.unwrap_or_else(|| self.settings().model(&model.key)))
    }

    /// What applies to a request for `name` that sets nothing itself.
    pub async fn settings_in_force(&self, name: &str) -> Result<ModelSettings> {
        let model = self.find(name).await?;
        Ok(self.merged_settings(&model, name))
    }

    pub(crate) fn merged_settings(&self, model: &Model, name: &str) -> ModelSettings {
        let profile = self.catalog().profile(name).map(|(_, own)| own).unwrap_or_default();
        profile.over(&self.settings().model(&model.key)).over(&model.defaults)
    }

    /// A change of kind or of drafter loads or frees that part alone. If that fails, nothing changes.
    pub async fn patch_model_settings(&self, name: &str, patch: Patch) -> Result<ModelSettings> {
        if let Some(Named { model, profile: Some(profile) }) = self.catalog().split(name) {
            return self.patch_profile(&model.id, profile, patch).await;
        }
        let model = self.find(name).await?;
        let (old, key) = (self.settings().model(&model.key), model.key.clone());
        let new = old.patched(&patch)?;
        self.check_change(&model, &old, &new).await?;
        self.choose_drafter(&model, &new).await?;
        let [before, after] =
            [&old, &new].map(|settings| self.guard.parts(&model, settings).list());
        let (is_on, loaded) = {
            let state = &self.guard.core().state;
            (state.is_on(&key), state.parts_of(&key))
        };
        let gains_tower = model.kind(&old) != Kind::Vlm && model.kind(&new) == Kind::Vlm;
        // A language model that is placed differently is loaded again, once its requests are over.
        let text =
            |parts: &[Part]| parts.iter().copied().find(|own| own.component == Component::Text);
        let is_newly_split = new.use_peers == Some(true) && old.use_peers != new.use_peers;
        let is_replaced = is_newly_split || text(&before) != text(&after);
        let new_parts = match is_on
            && !is_replaced
            && (gains_tower || after.iter().any(|part| !loaded.contains(part)))
        {
            true => Some(self.load_as(&model, &new, &Ticket::default()).await?),
            false => None,
        };
        let saved = self.change_settings(move |stored| stored.patch_model(&key, &patch)).await;
        drop(new_parts);
        if saved.is_ok() && model.problem(&old).is_some() && model.problem(&new).is_none() {
            self.notifier().resolve(&Topic::Model(model.id.clone()));
        }
        if is_on && is_newly_split && saved.is_ok() {
            self.guard.want_back(&mut self.guard.core(), &model.key);
            self.bring_back();
        }
        if is_on && before != after {
            self.guard.settle().await;
        }
        saved
    }

    async fn check_change(
        &self,
        model: &Arc<Model>,
        old: &ModelSettings,
        new: &ModelSettings,
    ) -> Result<()> {
        let kind =
            new.model_type_override.filter(|_| new.model_type_override != old.model_type_override);
        if let Some(kind) = kind.filter(|&kind| !model.can_be(kind)) {
            let code =
                if kind == Kind::Vlm { Code::VisionUnavailable } else { Code::InvalidRequest };
            let (id, reason) = (&model.id, &model.detection.reason);
            return Err(
                code.because(format!("{id} cannot be treated as {}. {reason}", kind.described()))
            );
        }
        let has_experts = model.blueprint.as_ref().map_or(true, |own| own.has_experts());
        if new.stream_experts == Some(true) && old.stream_experts != Some(true) && !has_experts {
            return Err(Code::InvalidRequest.because(format!(
                "{} is not a mixture of experts, so `stream_experts` would leave nothing on disk.",
                model.id
            )));
        }
        if new.use_peers == Some(true)
            && old.use_peers != Some(true)
            && self.peers().urls.is_empty()
        {
            return Err(Code::InvalidRequest
                .because("`use_peers` needs peers. Name them in Settings, or with --peer."));
        }
        let alias = new.model_alias.as_deref().filter(|_| new.model_alias != old.model_alias);
        let owner = alias.and_then(|alias| self.catalog().look_up(alias));
        if let Some(owner) = owner.filter(|owner| owner.key != model.key) {
            return Err(Code::InvalidRequest
                .because(format!("That `model_alias` already names {}.", owner.id)));
        }
        let Some(name) = new.draft_model.as_deref().filter(|_| new.draft_model != old.draft_model)
        else {
            return Ok(());
        };
        let (target, other) = (model.clone(), self.find(name).await?);
        let bytes =
            VOCABULARY_EXPANSION * (target.tokenizer_file_bytes + other.tokenizer_file_bytes);
        let checked = self
            .with_scratch(
                &Ticket::default(),
                Some(model),
                bytes,
                "Comparing the tokenizers",
                move |_| target.check_draft_model(&other),
            )
            .await?;
        checked.map_err(|reason| {
            Code::InvalidRequest
                .because(format!("{name} cannot be the `draft_model` of {}. {reason}", model.id))
        })
    }

    /// Creates the profile if there is none of that name.
    pub async fn patch_profile(
        &self,
        model: &str,
        name: String,
        patch: Patch,
    ) -> Result<ModelSettings> {
        let key = self.find(model).await?.key.clone();
        self.change_settings(move |stored| {
            stored.models.entry(key).or_default().patch_profile(&name, &patch)
        })
        .await
    }

    /// `name` is `model:profile`.
    pub async fn delete_profile(&self, name: &str) -> Result<()> {
        self.find(name).await?;
        let Some(Named { model, profile: Some(profile) }) = self.catalog().split(name) else {
            return Err(Code::InvalidRequest
                .because("Only a profile can be deleted: name it as `model:profile`."));
        };
        // `model:latest` is found even where there is no such profile.
        if self.catalog().profile(name).is_none() {
            return Err(Code::ModelNotFound.because(self.catalog().explain_unknown(name)));
        }
        self.edit_settings(move |stored| {
            stored.models.entry(model.key.clone()).or_default().profiles.remove(&profile);
        })
        .await
    }

    /// What has been set in Perch stays as it is.
    pub async fn import_omlx_settings(&self) -> Result<Imported> {
        let mut imported = Imported::default();
        for (name, fields) in
            omlx_model_settings().map_err(|cause| Code::InvalidRequest.because(cause))?
        {
            let by_folder =
                || self.catalog().models().values().find(|model| model.name == name).cloned();
            match (self.catalog().look_up(&name).or_else(by_folder), fields.as_object()) {
                (Some(model), Some(fields)) => {
                    self.import_model(&model, fields, &mut imported).await?
                }
                (None, _) => imported.skipped.push(format!(
                    "{name:.200}: Perch does not list it. Add its folder, and import again."
                )),
                (_, None) => imported
                    .skipped
                    .push(format!("{name:.200}: its settings are not a JSON object.")),
            }
        }
        Ok(imported)
    }

    /// A field at a time, so that a bad one costs no other.
    async fn import_model(
        &self,
        model: &Model,
        fields: &Patch,
        imported: &mut Imported,
    ) -> Result<()> {
        let (id, before, mut unknown) = (&model.id, imported.settings, Vec::new());
        let ours = self.settings().model(&model.key).fields();
        for (field, value) in fields.iter().filter(|(_, value)| !value.is_null()) {
            let is_off =
                *value == false && ["is_pinned", "is_default", "mtp_enabled"].contains(&&**field);
            match ours.get(field) {
                None => unknown.extend((*value != false).then(|| format!("{field:.60}"))),
                Some(own) if own == value || is_off => {}
                Some(Value::Null) => {
                    let patch = Map::from_iter([(field.clone(), value.clone())]);
                    match self.patch_model_settings(id, patch).await {
                        Ok(_) => imported.settings += 1,
                        Err(failure) if failure.code == Code::StorageError => return Err(failure),
                        Err(failure) => imported.skipped.push(failure.about(id).message),
                    }
                }
                Some(_) => {
                    imported.skipped.push(format!("{id}: `{field}` is set in Perch already."))
                }
            }
        }
        if !unknown.is_empty() {
            imported.skipped.push(format!("{id}: Perch has no {}.", unknown.join(", ")));
        }
        imported.models += usize::from(imported.settings > before);
        Ok(())
    }
}
