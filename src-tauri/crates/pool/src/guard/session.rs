//! Models that should be on and are not: after a launch, a change in their files, or a disk's absence.

use std::collections::BTreeMap;

use perch_residency::State;
use perch_settings::{Home, LastSession, SessionFile};

use super::{Core, Guard};
use crate::notifier::{Notifier, Topic};
use crate::sharing::is_loan;

const SAVING: Topic = Topic::Feature("last session");

#[derive(Default)]
pub(crate) struct Session {
    /// By key, with whether a load has been started for it.
    pub wanted_back: BTreeMap<String, bool>,
    /// By key, why a model did not come back at launch.
    pub left_off: BTreeMap<String, String>,
    file: Option<SessionFile>,
    has_failed: bool,
}

impl Session {
    pub(super) fn save(&mut self, state: &State, notifier: &Notifier) {
        let Some(file) = &mut self.file else { return };
        let models = |keep: fn(&State, &str) -> bool| {
            state
                .models_in_play()
                .into_iter()
                .filter(move |key| !is_loan(key) && keep(state, key))
                .map(String::from)
        };
        let on = models(State::is_on).chain(self.wanted_back.keys().cloned()).collect();
        let session = LastSession { on, busy: models(State::is_busy).collect() };
        // Only a change is written, so only a change shows that saving works again.
        let is_change = session != file.saved;
        match file.save(session) {
            Err(error) => self.warn_once(&error, notifier),
            Ok(()) if is_change && std::mem::take(&mut self.has_failed) => {
                notifier.resolve(&SAVING)
            }
            Ok(()) => {}
        }
    }

    fn warn_once(&mut self, error: &std::io::Error, notifier: &Notifier) {
        if !std::mem::replace(&mut self.has_failed, true) {
            let text = format!("Which models are on cannot be saved for the next launch: {error}.");
            notifier.post_about(SAVING, text);
        }
    }

    /// Records a clean exit.
    pub fn close(&mut self) {
        let Some(mut file) = self.file.take() else { return };
        let session = LastSession { on: file.saved.on.clone(), ..LastSession::default() };
        file.save(session)
            .unwrap_or_else(|error| tracing::warn!("the exit was not recorded: {error}"));
    }
}

impl Guard {
    /// Wants back the models that were on, except any that was at work when Perch died.
    pub fn resume(&self, home: &Home) {
        let core = &mut *self.core();
        match SessionFile::open(home) {
            Ok(file) => core.session.file = file,
            Err(error) => core.session.warn_once(&error, &self.notifier),
        }
        let Some(last) = core.session.file.as_ref().map(|file| file.saved.clone()) else { return };
        for key in &last.busy {
            let text = format!(
                "Perch stopped unexpectedly while it was loading or running {}, so that model was left off.",
                self.id_of(key)
            );
            core.session.left_off.insert(key.clone(), text.clone());
            self.notifier.post_about(Topic::Model(self.id_of(key)), text);
        }
        last.on.difference(&last.busy).for_each(|key| self.want_back(core, key));
    }

    pub fn want_back(&self, core: &mut Core, key: &str) {
        core.session.wanted_back.insert(key.to_owned(), false);
        core.session.save(&core.state, &self.notifier);
        if let Some(model) = self.catalog.missing(key) {
            self.notifier.post_about(Topic::Model(model.id.clone()), model.missing_notice());
        }
    }

    pub fn id_of(&self, key: &str) -> String {
        if is_loan(key) {
            return "the layers that are lent to another Mac".into();
        }
        self.catalog.by_key(key).map_or(key.to_owned(), |model| model.id.clone())
    }
}
