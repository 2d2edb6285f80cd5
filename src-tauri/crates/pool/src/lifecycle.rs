//! Turning models on and off, and changing what they are treated as.

use std::sync::Arc;

use perch_models::Blueprint;
use perch_prompt::Prompter;
use serde_json::{Map, Value};

use crate::admission::{Demand, Place, Purpose};
use crate::catalog::Model;
use crate::error::{blocking, sentence};
use crate::state::Residence;
use crate::{Code, Failure, Kind, ModelSettings, Pool, Result};

/// Parsing `tokenizer.json` takes up to this many times its size.
const TOKENIZER_EXPANSION: u64 = 14;

impl Model {
    pub(crate) fn runnable(&self) -> Result<Arc<Blueprint>> {
        self.blueprint.clone().map_err(|reason| Failure::broken_model(&self.id, &reason))
    }

    pub(crate) fn check_serves(&self, settings: &ModelSettings, kinds: &[Kind]) -> Result<()> {
        match self.kind(settings) {
            kind if kinds.contains(&kind) => Ok(()),
            kind => Err(Code::InvalidRequest.because(format!(
                "{} is {}, and this request needs {}.",
                self.id,
                kind.described(),
                kinds[0].described()
            ))),
        }
    }

    pub(crate) fn check_sees(&self, settings: &ModelSettings) -> Result<()> {
        let why = match (self.kind(settings), self.detection.has_tower) {
            (Kind::Vlm, _) => return Ok(()),
            (_, true) => {
                "It is set to be treated as an LLM. Treat it as a VLM, or leave the images out."
                    .to_owned()
            }
            (_, false) => {
                format!("{} Use a vision model, or leave the images out.", self.detection.reason)
            }
        };
        Err(Code::VisionUnavailable.because(format!("{} cannot see images. {why}", self.id)))
    }
}

impl Pool {
    /// Answers once the model is loaded. It is also how a user retries one that failed.
    pub async fn load(&self, name: &str) -> Result<()> {
        self.turn_on(name, false).await.inspect_err(|failure| self.alert_if_load_failed(failure))
    }

    /// Is refused where `load` would unload another model.
    pub async fn load_beside_others(&self, name: &str) -> Result<()> {
        self.turn_on(name, true).await
    }

    async fn turn_on(&self, name: &str, spares_models: bool) -> Result<()> {
        let model = self.find(name).await?;
        if let Some(slot) = self.state().slots.get_mut(&model.id) {
            (slot.fault, slot.tower_fault) = (None, None);
            slot.residence.iter_mut().for_each(|residence| residence.is_leaving = false);
        }
        let settings = self.0.settings.get().model(&model.id);
        let place = self.queue_up(&model.id, false)?.sparing(spares_models);
        self.bring_up_at(place, model, &settings, Purpose::Load).await
    }

    pub(crate) fn load_in_background(&self, id: String) {
        let pool = self.clone();
        self.0.runtime.spawn(async move { pool.load_or_notify(&id).await });
    }

    /// Nobody waits for the answer, so a failure becomes a notice.
    pub(crate) async fn load_or_notify(&self, id: &str) {
        match self.load(id).await {
            Err(failure) if failure.code != Code::Cancelled => self.notify(failure.message),
            _ => {}
        }
    }

    async fn bring_up(
        &self,
        model: Arc<Model>,
        settings: &ModelSettings,
        purpose: Purpose,
    ) -> Result<()> {
        self.bring_up_at(self.queue_up(&model.id, false)?, model, settings, purpose).await
    }

    async fn bring_up_at(
        &self,
        place: Place,
        model: Arc<Model>,
        settings: &ModelSettings,
        purpose: Purpose,
    ) -> Result<()> {
        let prompter = self.prompter(&model, &place).await?;
        let drafter = self.drafter(&model, settings).await?;
        place.admit(&Demand { model, prompter, drafter, purpose }).await.map(drop)
    }

    /// Cancels a load, or waits for the model's requests to end. Answers once the memory is back.
    pub async fn unload(&self, name: &str) -> Result<()> {
        let id = match self.look_up(name) {
            Some(model) => model.id.clone(),
            None => self.find(name).await?.id.clone(),
        };
        let mut changes = self.changes();
        {
            let mut state = self.state();
            let now = state.tick();
            if let Some(slot) = state.slots.get_mut(&id) {
                slot.turned_off_at = now;
                slot.residence.iter_mut().for_each(|residence| residence.is_leaving = true);
            }
            state.see_off();
        }
        self.changed();
        let is_leaving = || {
            self.state()
                .slots
                .get(&id)
                .is_some_and(|slot| slot.residence.is_some() && !slot.is_on())
        };
        while is_leaving() && changes.changed().await.is_ok() {}
        self.remember();
        self.0.engine.catch_up().await;
        self.read_memory();
        Ok(())
    }

    pub(crate) async fn prompter(
        &self,
        model: &Arc<Model>,
        place: &Place,
    ) -> Result<Arc<Prompter>> {
        let settings = self.0.settings.get().model(&model.id);
        if let Some(problem) =
            self.state().slots.get(&model.id).and_then(|slot| slot.problem(&settings))
        {
            return Err(Failure::broken_model(&model.id, &problem));
        }
        let blueprint = model.runnable()?;
        let mut shared = model.prompter.lock().await;
        if let Some(prompter) = shared.upgrade() {
            return Ok(prompter);
        }
        let size =
            std::fs::metadata(model.found.dir.join("tokenizer.json")).map_or(0, |file| file.len());
        let scratch = place
            .scratch(size * TOKENIZER_EXPANSION, &format!("The tokenizer of {}", model.id))
            .await
            .map_err(|failure| Failure { code: Code::InsufficientMemory, ..failure })?;
        let opened = blocking(move || {
            let _scratch = scratch;
            Prompter::open(&blueprint.checkpoint, blueprint.image_processor())
        });
        let prompter = Arc::new(opened.await?.map_err(sentence).map_err(|reason| {
            let mut state = self.state();
            if let Some(slot) =
                state.slots.get_mut(&model.id).filter(|slot| Arc::ptr_eq(&slot.model, model))
            {
                slot.fault = Some(reason.clone());
            }
            Failure::broken_model(&model.id, &reason)
        })?);
        *shared = Arc::downgrade(&prompter);
        Ok(prompter)
    }

    pub async fn model_settings(&self, name: &str) -> Result<ModelSettings> {
        let model = self.find(name).await?;
        let profile = self.profile_named(name).map(|(_, profile)| profile);
        Ok(profile.unwrap_or_else(|| self.0.settings.get().model(&model.id)))
    }

    /// A change of kind or of drafter loads or frees that part alone. If that fails, nothing changes.
    pub async fn patch_model_settings(
        &self,
        name: &str,
        patch: Map<String, Value>,
    ) -> Result<ModelSettings> {
        if let Some((model, profile)) = self.split_profile(name) {
            return self.patch_profile(&model.id, profile, patch).await;
        }
        let (pool, model) = (self.clone(), self.find(name).await?);
        // In a task of its own, so that a caller who leaves cannot stop it half way.
        let change = self.0.runtime.spawn(async move {
            let _alone = model.editing.lock().await;
            let saved = pool.apply_patch(&model, &patch).await;
            pool.detach_unwanted_tower(&model).await;
            pool.detach_unwanted_drafter(&model).await;
            saved
        });
        change.await.unwrap_or(Err(perch_engine::Error::Stopped.into()))
    }

    async fn apply_patch(
        &self,
        model: &Arc<Model>,
        patch: &Map<String, Value>,
    ) -> Result<ModelSettings> {
        let old = self.0.settings.get().model(&model.id);
        let new = old.patched(patch)?;
        if let Some(kind) = new
            .model_type_override
            .filter(|&kind| patch.contains_key("model_type_override") && !model.can_be(kind))
        {
            let code =
                if kind == Kind::Vlm { Code::VisionUnavailable } else { Code::InvalidRequest };
            return Err(code.because(format!(
                "{} cannot be treated as {}. {}",
                model.id,
                kind.described(),
                model.detection.reason
            )));
        }
        let alias = new.model_alias.as_deref().filter(|_| new.model_alias != old.model_alias);
        if let Some(owner) =
            alias.and_then(|alias| self.look_up(alias)).filter(|owner| owner.id != model.id)
        {
            return Err(Code::InvalidRequest
                .because(format!("That `model_alias` already names {}.", owner.id)));
        }
        if let Some(name) =
            new.draft_model.as_deref().filter(|_| new.draft_model != old.draft_model)
        {
            self.check_draft_model(model, name).await?;
        }
        let is_on = self.state().slots.get(&model.id).is_some_and(|slot| slot.is_on());
        if is_on && model.kind(&old) != Kind::Vlm && model.kind(&new) == Kind::Vlm {
            self.bring_up(model.clone(), &new, Purpose::Attach).await?;
        } else if self.drafter(model, &new).await?.is_some() && is_on {
            self.bring_up(model.clone(), &new, Purpose::Load).await?;
        }
        let (id, stored) = (model.id.clone(), new.clone());
        self.change_settings(move |settings| settings.set_model(&id, stored)).await?;
        Ok(new)
    }

    async fn detach_unwanted_tower(&self, model: &Model) {
        if model.kind(&self.0.settings.get().model(&model.id)) != Kind::Vlm {
            let take = |residence: &mut Residence| {
                let tower = residence.tower.take();
                tower.map(|tower| residence.detached = Arc::downgrade(&tower)).is_some()
            };
            self.detach(model, take).await;
        }
    }

    /// If `take` takes a part from the loaded model, waits until it is freed.
    pub(crate) async fn detach(&self, model: &Model, take: impl FnOnce(&mut Residence) -> bool) {
        {
            let mut state = self.state();
            let now = state.tick();
            let slot = state.slots.get_mut(&model.id);
            let Some(residence) = slot.and_then(|slot| slot.residence.as_mut()) else { return };
            if !take(residence) {
                return;
            }
            residence.review(now);
        }
        self.changed();
        self.0.engine.catch_up().await;
        self.read_memory();
    }
}
