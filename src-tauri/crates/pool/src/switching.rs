//! Turning models on and off.

use std::sync::Arc;

use perch_catalog::Model;
use perch_residency::{Event, Phase};

use crate::guard::{Parts, Purpose};
use crate::{Code, Failure, Hold, ModelSettings, Pool, Result, Ticket, Topic, blocking, checks};

impl Pool {
    /// Answers once the model is loaded. For one that failed, it reads the files again first.
    pub async fn load(&self, name: &str) -> Result<()> {
        let loaded = self.turn_on(name, Ticket::default()).await;
        loaded.inspect_err(|failure| self.alert_if_load_failed(failure))
    }

    /// Is refused where `load` would unload another model.
    pub async fn load_beside_others(&self, name: &str) -> Result<()> {
        self.turn_on(name, Ticket::default().sparing()).await
    }

    async fn turn_on(&self, name: &str, ticket: Ticket) -> Result<()> {
        let mut model = self.find(name).await?;
        let settings = self.settings().model(&model.key);
        if model.problem(&settings).is_some() {
            self.scan(Some(model.key.clone())).await?;
            model = self.find(name).await?;
        }
        model.forget_faults();
        self.load_as(&model, &settings, &ticket).await.map(drop)
    }

    /// The parts that `settings` call for stay loaded while the result is held.
    pub(crate) async fn load_as(
        &self,
        model: &Arc<Model>,
        settings: &ModelSettings,
        ticket: &Ticket,
    ) -> Result<Hold> {
        self.guard.ask(ticket, self.parts(model, settings).await?, Purpose::Load).await
    }

    /// All that `settings` call for, unless the model is known to be broken.
    pub(crate) async fn parts(
        &self,
        model: &Arc<Model>,
        settings: &ModelSettings,
    ) -> Result<Parts> {
        checks::runnable(model, settings)?;
        self.choose_drafter(model, settings).await?;
        let _split = self.choose_split(model, settings).await?;
        Ok(self.guard.parts(model, settings))
    }

    pub(crate) async fn choose_drafter(
        &self,
        model: &Arc<Model>,
        settings: &ModelSettings,
    ) -> Result<()> {
        if !settings.wants_drafter() {
            return Ok(());
        }
        let (pool, model, settings) = (self.clone(), model.clone(), settings.clone());
        blocking(move || pool.catalog().choose_drafter(&model, &settings)).await
    }

    /// Cancels a load, or waits for the model's requests to end. Answers once the memory is back.
    pub async fn unload(&self, name: &str) -> Result<()> {
        let model = match self.look_up(name).or_else(|| self.missing_named(name)) {
            Some(model) => model,
            None => self.find(name).await?,
        };
        self.notifier().resolve(&Topic::Model(model.id.clone()));
        let key = &model.key;
        let mut changes = self.notifier().changes();
        self.guard.core().session.wanted_back.remove(key);
        self.guard.report(Event::TurnedOff(key.clone()));
        let is_leaving =
            || matches!(self.guard.core().state.phase(key), Some(Phase::Leaving { .. }));
        while is_leaving() && changes.changed().await.is_ok() {}
        self.guard.settle().await;
        Ok(())
    }

    /// Brings back the models that were on when Perch last ran.
    pub fn resume(&self) {
        self.guard.resume(self.home());
        self.guard.tick();
        self.bring_back();
    }

    /// Starts to load each model that should be on and whose files are here.
    pub(crate) fn bring_back(&self) {
        for (key, is_started) in &mut self.guard.core().session.wanted_back {
            if let Some(model) = self.catalog().by_key(key).filter(|_| !*is_started) {
                *is_started = true;
                self.guard.runtime.spawn(self.clone().load_again(model));
            }
        }
    }

    /// Nobody waits for the answer, so a failure becomes a notice.
    async fn load_again(self, model: Arc<Model>) {
        let load = async {
            let parts = self.parts(&model, &self.settings().model(&model.key)).await?;
            if self.guard.core().session.wanted_back.contains_key(&model.key) {
                self.guard.ask(&Ticket::default(), parts, Purpose::Load).await?;
            }
            Result::Ok(())
        };
        let failure = load.await.err().filter(|failure| failure.code != Code::Cancelled);
        let is_current =
            self.catalog().by_key(&model.key).is_some_and(|own| own.version == model.version);
        // If its files changed or went away meanwhile, it is still wanted.
        self.guard.core().session.wanted_back.retain(|key, is_started| {
            *key != model.key || !std::mem::take(is_started) || !is_current
        });
        self.guard.tick();
        self.notifier().dismiss(|notice| is_current && notice.text == model.missing_notice());
        if let Some(failure) = failure.filter(|_| is_current && self.is_healthy()) {
            self.alert_if_load_failed(&failure);
            self.notifier().post_about(Topic::Model(model.id.clone()), failure.message);
        }
    }

    pub(crate) fn alert_if_load_failed(&self, failure: &Failure) {
        if matches!(failure.code, Code::ModelLoadFailed | Code::InsufficientMemory) {
            self.notifier().alert("A model did not load", failure.message.clone());
        }
    }
}
