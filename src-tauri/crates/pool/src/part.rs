//! A language model, a tower or a drafter, loading or loaded. Dropping it cancels the load or frees it.

use std::sync::atomic::{AtomicU32, Ordering};
use std::sync::{Arc, OnceLock};
use std::time::Instant;

use perch_engine::{Component, Error as EngineError, Source, Weights};
use perch_ledger::{Bytes, Reservation};
use tokio::task::AbortHandle;

use crate::catalog::Model;
use crate::error::sentence;
use crate::{Failure, Kind, Pool};

pub(crate) struct Part {
    /// Once it is loaded.
    pub bytes: u64,
    /// The bits of a share from 0 to 1.
    progress: Arc<AtomicU32>,
    outcome: OnceLock<Result<Weights, Failure>>,
    task: OnceLock<AbortHandle>,
}

impl Part {
    pub fn progress(&self) -> f32 {
        f32::from_bits(self.progress.load(Ordering::Relaxed))
    }

    pub fn weights(&self) -> Option<&Weights> {
        self.outcome.get()?.as_ref().ok()
    }

    pub fn failure(&self) -> Option<&Failure> {
        self.outcome.get()?.as_ref().err()
    }
}

impl Drop for Part {
    fn drop(&mut self) {
        self.task.get().inspect(|task| task.abort());
    }
}

impl Pool {
    /// `reservation` covers the peak of the load.
    pub(crate) fn start_load(
        &self,
        model: Arc<Model>,
        source: Source,
        reservation: Reservation,
    ) -> Arc<Part> {
        let (component, bytes) = (source.component(), source.estimate().resident);
        let progress = Arc::new(AtomicU32::new(0));
        let part = Arc::new(Part {
            bytes,
            progress: progress.clone(),
            outcome: OnceLock::new(),
            task: OnceLock::new(),
        });
        let (pool, changes, weak) = (self.clone(), self.0.changes.clone(), Arc::downgrade(&part));
        let report = move |share: f32| {
            progress.store(share.to_bits(), Ordering::Relaxed);
            changes.send_replace(());
        };
        let task = self.0.runtime.spawn(async move {
            pool.remember();
            let started = Instant::now();
            let outcome = pool.0.engine.load(source, reservation, report).await;
            let (id, seconds) = (&model.id, started.elapsed().as_secs_f32());
            match &outcome {
                Ok(_) => tracing::info!(
                    "loaded {id} ({component:?}, {}) in {seconds:.1} s",
                    Bytes(bytes)
                ),
                Err(error) => tracing::warn!("{id} ({component:?}) did not load: {error}"),
            }
            if let Some(part) = weak.upgrade() {
                pool.finish_load(&model, component, &part, outcome);
            }
            pool.remember();
            pool.changed();
        });
        part.task.get_or_init(|| task.abort_handle());
        part
    }

    /// Only a fault in the files is remembered.
    fn finish_load(
        &self,
        model: &Arc<Model>,
        component: Component,
        part: &Arc<Part>,
        outcome: Result<Weights, EngineError>,
    ) {
        let (settings, mut state) = (self.0.settings.get().model(&model.id), self.state());
        let now = state.tick();
        let mut slot =
            state.slots.get_mut(&model.id).filter(|slot| Arc::ptr_eq(&slot.model, model));
        let outcome = outcome.map_err(|error| {
            let (EngineError::Files(cause), Some(slot)) = (&error, &mut slot) else {
                return error.into();
            };
            match component {
                Component::Text => slot.fault = Some(sentence(cause)),
                Component::Tower => slot.tower_fault = Some(sentence(cause)),
                Component::Drafter => model
                    .draft_choice
                    .lock()
                    .iter_mut()
                    .for_each(|choice| choice.drafter = Err(sentence(cause))),
            }
            Failure::broken_model(&model.id, &slot.problem(&settings).unwrap_or(sentence(cause)))
        });
        let failed = part.outcome.get_or_init(|| outcome).is_err();

        let Some(slot) = slot else { return };
        let holds_part = |residence: &&mut crate::state::Residence| {
            residence.parts().any(|own| Arc::ptr_eq(own, part))
        };
        let Some(residence) = slot.residence.as_mut().filter(holds_part) else { return };
        let is_needed = component == Component::Text
            || component == Component::Tower && model.kind(&settings) == Kind::Vlm;
        if failed && is_needed {
            slot.residence = None;
            return;
        }
        residence.tower.take_if(|tower| tower.failure().is_some());
        residence.drafter.take_if(|drafter| drafter.0.failure().is_some());
        residence.last_used = Instant::now();
        residence.review(now);
    }
}
