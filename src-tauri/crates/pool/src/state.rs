//! What the pool knows of each model, under one lock that is never held across a wait.

use std::collections::BTreeMap;
use std::sync::{Arc, Weak};
use std::time::Instant;

use perch_prompt::Prompter;

use crate::admission::Waiter;
use crate::catalog::Model;
use crate::error::sentence;
use crate::part::Part;
use crate::{Kind, ModelSettings};

#[derive(Default)]
pub(crate) struct State {
    pub slots: BTreeMap<String, Slot>,
    /// Oldest first.
    pub queue: Vec<Waiter>,
    /// Running requests that may not cost any model its place.
    pub sparing: usize,
    /// Orders arrivals, loads and unloads.
    clock: u64,
}

pub(crate) struct Slot {
    pub model: Arc<Model>,
    pub residence: Option<Residence>,
    /// Faults in the files that only loading showed.
    pub fault: Option<String>,
    pub tower_fault: Option<String>,
    /// Why it did not come back at launch.
    pub left_off: Option<String>,
    /// When the user last turned it off.
    pub turned_off_at: u64,
}

/// A model in memory, or on its way there.
pub(crate) struct Residence {
    pub since: u64,
    /// `u64::MAX` while any part is loading.
    pub ready_at: u64,
    pub text: Arc<Part>,
    pub tower: Option<Arc<Part>>,
    /// A tower that was toggled off, and that a running request may still hold.
    pub detached: Weak<Part>,
    /// With what it was loaded from.
    pub drafter: Option<(Arc<Part>, Arc<perch_models::DraftBlueprint>)>,
    pub _prompter: Arc<Prompter>,
    /// Requests that are running on it.
    pub users: usize,
    pub last_used: Instant,
    /// It goes once the requests that came before it was turned off are served.
    pub is_leaving: bool,
}

impl State {
    pub fn tick(&mut self) -> u64 {
        self.clock += 1;
        self.clock
    }

    /// Lets go of the models that were turned off and are no longer in use.
    pub fn see_off(&mut self) {
        for (id, slot) in &mut self.slots {
            let is_awaited = || {
                let mut requests = self.queue.iter().filter(|waiter| waiter.is_request);
                requests.any(|waiter| waiter.model == *id && waiter.arrived < slot.turned_off_at)
            };
            slot.residence
                .take_if(|residence| residence.is_leaving && residence.users == 0 && !is_awaited());
        }
    }

    fn residences(&self) -> impl Iterator<Item = &Residence> {
        self.slots.values().filter_map(|slot| slot.residence.as_ref())
    }

    pub fn running(&self) -> usize {
        self.residences().map(|residence| residence.users).sum()
    }

    pub fn model_bytes(&self) -> u64 {
        self.residences().map(Residence::bytes).sum()
    }

    pub fn is_busy(&self) -> bool {
        self.residences().any(Residence::is_busy)
    }
}

impl Slot {
    pub fn new(model: Arc<Model>) -> Self {
        Self {
            model,
            residence: None,
            fault: None,
            tower_fault: None,
            left_off: None,
            turned_off_at: 0,
        }
    }

    pub fn is_on(&self) -> bool {
        self.residence.as_ref().is_some_and(|residence| !residence.is_leaving)
    }

    /// Why the tower that its files hold cannot be used.
    pub fn tower_problem(&self) -> Option<String> {
        let blueprint =
            self.model.blueprint.as_ref().ok().filter(|_| self.model.detection.has_tower)?;
        blueprint.tower.as_ref().err().map(sentence).or(self.tower_fault.clone())
    }

    /// Why it cannot be loaded as the kind that it is set to be.
    pub fn problem(&self, settings: &ModelSettings) -> Option<String> {
        let in_tower = || {
            let problem =
                self.tower_problem().filter(|_| self.model.kind(settings) == Kind::Vlm)?;
            Some(format!(
                "Its vision tower is broken. {problem} Choose Treat as LLM to use it for text."
            ))
        };
        self.model.blueprint.as_ref().err().or(self.fault.as_ref()).cloned().or_else(in_tower)
    }
}

impl Residence {
    pub fn parts(&self) -> impl Iterator<Item = &Arc<Part>> {
        [&self.text]
            .into_iter()
            .chain(&self.tower)
            .chain(self.drafter.iter().map(|drafter| &drafter.0))
    }

    pub fn bytes(&self) -> u64 {
        self.parts().map(|part| part.bytes).sum()
    }

    pub fn is_loading(&self) -> bool {
        self.ready_at == u64::MAX
    }

    pub fn is_busy(&self) -> bool {
        self.users > 0 || self.is_loading()
    }

    pub fn progress(&self) -> f32 {
        let done: f32 = self.parts().map(|part| part.progress() * part.bytes as f32).sum();
        done / self.bytes().max(1) as f32
    }

    /// Call after a part has come, gone or finished loading.
    pub fn review(&mut self, now: u64) {
        let is_ready = self.parts().all(|part| part.weights().is_some());
        self.ready_at = if is_ready { self.ready_at.min(now) } else { u64::MAX };
    }
}
