//! Loads and frees the parts of models, as the state machine asks.

use std::sync::Arc;
use std::sync::atomic::{AtomicU32, Ordering};
use std::time::Instant;

use perch_catalog::{Fault, Model};
use perch_checkpoint::sentence;
use perch_engine::{Error as EngineError, Source, Weights};
use perch_ledger::{Bytes, Reservation};
use perch_models::Costs;
use perch_prompt::{Prompter, SpeechTokenizer};
use perch_residency::{Cause, Component, Event, Part};
use perch_settings::ModelSettings;
use tokio::task::JoinHandle;

use super::parts::{Contents, Parts, Placement};
use super::{Core, Guard};
use crate::error::{Failure, Result, blocking};
use crate::notifier::Topic;
use crate::sharing::Split;

pub(super) struct Slot {
    /// Once it is loaded.
    pub contents: Option<Contents>,
    model: Arc<Model>,
    /// The bits of a share from 0 to 1.
    progress: Arc<AtomicU32>,
    task: JoinHandle<()>,
    _split: Option<Arc<Split>>,
}

impl Core {
    /// From 0 to 1.
    pub fn load_progress(&self, key: &str) -> f32 {
        let share = |slot: &Slot| f32::from_bits(slot.progress.load(Ordering::Relaxed));
        let parts = self.state.parts_of(key);
        let done = |part: &Part| self.slots.get(part).map_or(0.0, share) * part.resident as f32;
        parts.iter().map(done).sum::<f32>() / Part::resident_of(&parts).max(1) as f32
    }
}

impl Guard {
    pub fn parts(&self, model: &Arc<Model>, settings: &ModelSettings) -> Parts {
        Parts::all(model, settings, self.engine.restarts(), self.split_of(model, settings))
    }

    /// Those that it has if it is not split.
    pub fn whole_parts(&self, model: &Arc<Model>, settings: &ModelSettings) -> Parts {
        Parts::all(model, settings, self.engine.restarts(), None)
    }

    /// `reservation` covers the peak of the load.
    pub(super) fn load(
        self: &Arc<Self>,
        core: &mut Core,
        ask: u64,
        part: Part,
        reservation: Reservation,
    ) {
        let Some(Parts { model: Some(model), sources, placement }) =
            core.waiters.get(&ask).map(|own| &own.parts)
        else {
            return;
        };
        let source = sources.iter().find(|own| own.0 == part).and_then(|own| own.1.clone());
        let (guard, model, progress) = (self.clone(), model.clone(), Arc::<AtomicU32>::default());
        let (own_model, own_progress) = (model.clone(), progress.clone());
        let split = match placement {
            Placement::First(split) if part.component == Component::Text => Some(split.clone()),
            _ => None,
        };
        let own_split = split.clone();
        let task = self.runtime.spawn(async move {
            let outcome = match source {
                Some(source) => {
                    let weights =
                        guard.load_weights(&own_model, part, source, reservation, own_progress);
                    let loaded = match &own_split {
                        Some(split) => guard.load_split(split, weights).await,
                        None => weights.await,
                    };
                    loaded.map(Contents::Weights)
                }
                None => open_tokenizer(own_model, reservation).await,
            };
            guard.finish_load(part, outcome);
        });
        core.session
            .left_off
            .retain(|key, _| *key != model.key || part.component != Component::Text);
        core.slots.insert(part, Slot { contents: None, model, progress, task, _split: split });
    }

    async fn load_weights(
        &self,
        model: &Arc<Model>,
        part: Part,
        source: Source,
        reservation: Reservation,
        progress: Arc<AtomicU32>,
    ) -> Result<Weights> {
        let (notifier, started, hashed) = (self.notifier.clone(), Instant::now(), model.clone());
        let report = move |share: f32| {
            progress.store(share.to_bits(), Ordering::Relaxed);
            notifier.changed();
        };
        // The key is of the files as they are loaded. Both read the same pages.
        let (loaded, _) = tokio::join!(
            self.engine.load(source, reservation, report),
            blocking(move || hashed.cache_key())
        );
        let (id, component, seconds) = (&model.id, part.component, started.elapsed().as_secs_f32());
        match &loaded {
            Ok(_) => tracing::info!(
                "loaded {id} ({component:?}, {}) in {seconds:.1} s",
                Bytes(part.resident)
            ),
            Err(error) => tracing::warn!("{id} ({component:?}) did not load: {error}"),
        }
        // Only a fault in the files is remembered.
        loaded.map_err(|error| {
            let EngineError::Files(cause) = error else { return error.into() };
            let reason = sentence(cause);
            match component {
                Component::Drafter => {
                    model.record_drafter_fault(Parts::drafter_version(part), &reason)
                }
                Component::Tower => model.record_fault(Fault::Tower, reason.clone()),
                _ => model.record_fault(Fault::Text, reason.clone()),
            }
            let problem = model.problem(&self.settings.get().model(&model.key));
            Failure::broken_model(id, &problem.unwrap_or(reason))
        })
    }

    fn finish_load(self: &Arc<Self>, part: Part, outcome: Result<Contents>) {
        let core = &mut *self.core();
        // The load may have been cancelled, and even begun again, while this task was ending.
        let Some(slot) =
            core.slots.get_mut(&part).filter(|slot| slot.task.id() == tokio::task::id())
        else {
            return;
        };
        let event = match outcome {
            Ok(contents) => {
                slot.contents = Some(contents);
                if matches!(part.component, Component::Text | Component::Tower) {
                    self.notifier.resolve(&Topic::Model(slot.model.id.clone()));
                }
                Event::Loaded(part)
            }
            Err(failure) => {
                let waiters =
                    core.waiters.values_mut().filter(|own| own.parts.list().contains(&part));
                waiters.for_each(|waiter| waiter.failure = Some(failure.clone()));
                Event::LoadFailed(part)
            }
        };
        self.dispatch(core, Some(event));
        self.notifier.changed();
    }

    pub(super) fn unload(self: &Arc<Self>, core: &mut Core, parts: &[Part], cause: Cause) {
        let slots: Vec<Slot> = parts.iter().filter_map(|part| core.slots.remove(part)).collect();
        if let Some(slot) = slots.first() {
            self.announce_unload(core, &slot.model, Part::resident_of(parts), cause);
        }
        let tasks: Vec<_> = slots.into_iter().map(|slot| slot.task).collect();
        tasks.iter().for_each(JoinHandle::abort);
        let (guard, has_weights) =
            (self.clone(), parts.iter().any(|part| part.component != Component::Tokenizer));
        self.runtime.spawn(async move {
            futures_util::future::join_all(tasks).await;
            if has_weights {
                guard.engine.wait_until_freed().await;
            }
            guard.report(Event::Freed);
        });
        self.notifier.changed();
    }

    fn announce_unload(&self, core: &mut Core, model: &Model, bytes: u64, cause: Cause) {
        let why = match cause {
            Cause::Room(ask) => {
                format!(
                    "to make room for {}",
                    core.waiters.get(&ask).map_or("a request", |own| own.parts.id())
                )
            }
            Cause::Pressure => "because memory was short".into(),
            Cause::StalledReply => "to let a reply go on".into(),
            Cause::Expired(ttl) if ttl.is_zero() => "because a request's `keep_alive` was 0".into(),
            Cause::Expired(ttl) => format!("after {} s without a request", ttl.as_secs()),
            Cause::Outdated if self.catalog.is_searched(&model.dir) => {
                return self.want_back(core, &model.key);
            }
            Cause::Outdated | Cause::Unwanted => return,
        };
        let text = format!("Unloaded {} ({}) {why}.", model.id, Bytes(bytes));
        self.notifier.record(text.clone());
        if !matches!(cause, Cause::Expired(_)) {
            self.notifier.alert("A model was unloaded", text);
        }
    }
}

async fn open_tokenizer(model: Arc<Model>, reservation: Reservation) -> Result<Contents> {
    let open = move || {
        let _reservation = reservation;
        let opened = model.blueprint.clone().and_then(|blueprint| {
            let checkpoint = &blueprint.checkpoint;
            let contents = match &blueprint.costs {
                Costs::Speech(costs) => {
                    SpeechTokenizer::open(checkpoint, costs.special_tokens().clone())
                        .map(|tokenizer| Contents::SpeechTokenizer(Arc::new(tokenizer)))
                }
                _ => Prompter::open(checkpoint, blueprint.image_processor())
                    .map(|prompter| Contents::Tokenizer(Arc::new(prompter))),
            };
            contents.map_err(sentence)
        });
        opened.map_err(|reason| {
            model.record_fault(Fault::Text, reason.clone());
            Failure::broken_model(&model.id, &reason)
        })
    };
    blocking(open).await?
}
