//! The models in memory and the asks, and how events other than readings change them.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use crate::gauge::{Capacity, Gauge};
use crate::messages::{
    Action, Ask, Cause, Component, Config, KeepAlive, Need, Part, Reading, Refusal,
};

/// The state of a model that is in memory. Requests up to `last_ticket` were there when it entered
/// that state, and are served before it is unloaded.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Phase {
    Loading,
    Loaded {
        last_ticket: u64,
    },
    /// It was turned off.
    Leaving {
        last_ticket: u64,
    },
}

pub(crate) struct Resident {
    pub phase: Phase,
    pub last_used: Duration,
    pub keep_alive: Option<KeepAlive>,
}

pub(crate) struct Slot {
    pub model: String,
    pub is_loaded: bool,
}

#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Status {
    /// No reading has come since it was asked.
    New,
    Waiting {
        since: Duration,
    },
    Granted,
}

/// What has been done for a waiter. The more, the earlier it goes, so that the work is not undone.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Claim {
    StartedLoad,
    Evicted,
    None,
}

pub(crate) struct Entry {
    pub ask: Ask,
    pub status: Status,
    pub claim: Claim,
}

impl Entry {
    pub fn is_granted(&self) -> bool {
        self.status == Status::Granted
    }
}

#[derive(Default)]
pub struct State {
    pub(crate) config: Config,
    pub(crate) models: BTreeMap<String, Resident>,
    /// Loading or loaded.
    pub(crate) parts: BTreeMap<Part, Slot>,
    pub(crate) entries: BTreeMap<u64, Entry>,
    pub(crate) newest_ticket: u64,
    /// Unloads and cache shrinks whose memory is not back yet.
    pub(crate) reclaims: usize,
    gauge: Gauge,
    /// The latest, with what has been granted since.
    pub(crate) reading: Reading,
    pub(crate) capacity: Capacity,
    /// When admission paused, or a request was last aborted.
    pub(crate) paused_since: Option<Duration>,
    /// Since when requests have waited for memory with nothing under way that would free any.
    pub(crate) stuck_since: Option<Duration>,
    pub(crate) actions: Vec<Action>,
}

impl State {
    pub fn capacity(&self) -> Capacity {
        self.capacity
    }

    pub fn is_paused(&self) -> bool {
        self.paused_since.is_some()
    }

    pub fn phase(&self, model: &str) -> Option<Phase> {
        self.models.get(model).map(|resident| resident.phase)
    }

    pub fn is_on(&self, model: &str) -> bool {
        matches!(self.phase(model), Some(Phase::Loading | Phase::Loaded { .. }))
    }

    /// Those that are in memory or are asked for.
    pub fn models_in_play(&self) -> BTreeSet<&str> {
        let asked = self.entries.values().map(|entry| &*entry.ask.model);
        self.parts.values().map(|slot| &*slot.model).chain(asked).collect()
    }

    /// Whether it is loading or running.
    pub fn is_busy(&self, model: &str) -> bool {
        let mut weights =
            self.parts.iter().filter(|(part, _)| part.component != Component::Tokenizer);
        weights.any(|(_, slot)| slot.model == model && !slot.is_loaded)
            || self.runs().any(|ask| ask.model == model)
    }

    /// Whether no request, load or unload is under way or waiting.
    pub fn is_idle(&self) -> bool {
        self.entries.is_empty() && !self.is_moving_memory()
    }

    /// Whether memory that was given up is not back yet.
    pub fn is_reclaiming(&self) -> bool {
        self.reclaims > 0
    }

    pub fn running(&self) -> usize {
        self.runs().count()
    }

    /// Requests that have arrived and do not run yet.
    pub fn waiting(&self) -> usize {
        let tickets = |keep: &dyn Fn(&Entry) -> bool| -> BTreeSet<u64> {
            self.entries
                .values()
                .filter(|entry| keep(entry))
                .map(|entry| entry.ask.ticket)
                .collect()
        };
        tickets(&|_| true).len()
            - tickets(&|entry| entry.is_granted() && entry.ask.need.uses_weights()).len()
    }

    /// The weights of all models.
    pub fn weight_bytes(&self) -> u64 {
        self.parts.keys().map(|part| part.resident).sum()
    }

    /// Each pinned model that is on, with its size.
    pub fn pinned(&self) -> Vec<(&str, u64)> {
        let pinned = self.models.keys().filter(|model| self.is_pinned(model));
        pinned.map(|model| (&**model, self.bytes_of(model))).collect()
    }

    pub fn parts_of(&self, model: &str) -> Vec<Part> {
        self.parts.iter().filter(|(_, slot)| slot.model == model).map(|(part, _)| *part).collect()
    }

    /// How much longer it stays if no request comes. `None` if it does not expire.
    pub fn time_left(&self, model: &str) -> Option<Duration> {
        let idle = self.reading.now.saturating_sub(self.models.get(model)?.last_used);
        Some(self.ttl(model)?.saturating_sub(if self.is_busy(model) {
            Duration::ZERO
        } else {
            idle
        }))
    }

    /// A pin beats a client's keep-alive, which beats the model's setting.
    pub(crate) fn ttl(&self, model: &str) -> Option<Duration> {
        match self.models.get(model)?.keep_alive {
            _ if self.is_pinned(model) => None,
            Some(KeepAlive::For(ttl)) => Some(ttl),
            Some(KeepAlive::Forever) => None,
            None => self.config.models.get(model)?.ttl,
        }
    }

    pub(crate) fn bytes_of(&self, model: &str) -> u64 {
        Part::resident_of(&self.parts_of(model))
    }

    pub(crate) fn is_pinned(&self, model: &str) -> bool {
        self.is_on(model) && self.config.models.get(model).is_some_and(|config| config.is_pinned)
    }

    pub(crate) fn configured_parts(&self, model: &str) -> &[Part] {
        self.config.models.get(model).map_or(&[], |config| &config.parts)
    }

    pub(crate) fn missing(&self, parts: &[Part]) -> Vec<Part> {
        parts.iter().filter(|part| !self.parts.contains_key(part)).copied().collect()
    }

    pub(crate) fn granted(&self) -> impl Iterator<Item = &Ask> {
        self.entries.values().filter(|entry| entry.is_granted()).map(|entry| &entry.ask)
    }

    pub(crate) fn waiters(&self) -> impl Iterator<Item = &Ask> {
        self.entries.values().filter(|entry| !entry.is_granted()).map(|entry| &entry.ask)
    }

    pub(crate) fn runs(&self) -> impl Iterator<Item = &Ask> {
        self.granted().filter(|ask| ask.need.is_run())
    }

    pub(crate) fn is_waiting(&self, ticket: u64) -> bool {
        self.waiters().any(|ask| ask.ticket == ticket)
    }

    pub(crate) fn inputs_of(&self, ticket: u64) -> u64 {
        let own = self.granted().filter(|ask| ask.ticket == ticket && ask.need.is_input());
        own.map(|ask| ask.need.bytes()).sum()
    }

    pub(crate) fn awaits_load(&self, ask: &Ask) -> bool {
        ask.parts.iter().any(|part| self.parts.get(part).is_some_and(|slot| !slot.is_loaded))
    }

    /// What is kept free for requests to run in once the loads that they started have ended.
    pub(crate) fn earmarked(&self) -> u64 {
        let loading = self
            .entries
            .values()
            .filter(|own| own.claim == Claim::StartedLoad && self.awaits_load(&own.ask));
        loading.map(|entry| entry.ask.need.bytes()).sum()
    }

    pub(crate) fn is_moving_memory(&self) -> bool {
        self.reclaims > 0 || self.parts.values().any(|slot| !slot.is_loaded)
    }

    /// Whether the model was loaded for this request, or must stay for it.
    pub(crate) fn is_owed(&self, ask: &Ask) -> bool {
        self.phase(&ask.model).is_some_and(|phase| match phase {
            Phase::Loading => true,
            Phase::Loaded { last_ticket } | Phase::Leaving { last_ticket } => {
                ask.ticket <= last_ticket
            }
        })
    }

    pub(crate) fn measure(&mut self, reading: Reading) {
        let outside_mlx = self.granted().filter(|ask| !ask.need.is_run());
        let tokenizers = self
            .parts
            .iter()
            .filter(|(part, slot)| part.component == Component::Tokenizer && !slot.is_loaded);
        let inputs =
            outside_mlx.map(|ask| ask.need.bytes()).chain(tokenizers.map(|(part, _)| part.peak));
        // A place in the queue holds no memory.
        let is_idle = self.granted().all(|ask| ask.need == Need::Scratch(0))
            && !self.is_moving_memory()
            && reading.reserved <= self.weight_bytes() + reading.cached;
        self.capacity = self.gauge.measure(&reading, &self.config, inputs.sum(), is_idle);
        self.reading = reading;
    }

    pub(crate) fn shrink_input(&mut self, id: u64, bytes: u64) {
        self.entries.entry(id).and_modify(|entry| entry.ask.need = Need::Input(bytes));
    }

    pub(crate) fn release(&mut self, id: u64) {
        let Some(entry) = self.entries.remove(&id) else { return };
        if entry.is_granted() && entry.ask.need.uses_weights() {
            self.models.entry(entry.ask.model).and_modify(|own| own.last_used = self.reading.now);
        }
    }

    pub(crate) fn refuse(&mut self, id: u64, refusal: Refusal) {
        self.entries.remove(&id);
        self.actions.push(Action::Refuse { ask: id, refusal });
    }

    fn refuse_waiters(&mut self, refusal: Refusal, is_affected: impl Fn(&Ask) -> bool) {
        let ids: Vec<u64> =
            self.waiters().filter(|ask| is_affected(ask)).map(|ask| ask.id).collect();
        ids.into_iter().for_each(|id| self.refuse(id, refusal.clone()));
    }

    pub(crate) fn finish_load(&mut self, part: Part) {
        let Some(slot) = self.parts.get_mut(&part) else { return };
        slot.is_loaded = true;
        let model = slot.model.clone();
        self.models.entry(model.clone()).and_modify(|own| own.last_used = self.reading.now);
        self.settle_phase(&model);
    }

    pub(crate) fn fail_load(&mut self, part: Part) {
        let Some(model) = self.parts.get(&part).map(|slot| slot.model.clone()) else { return };
        self.refuse_waiters(Refusal::LoadFailed(part), |ask| ask.parts.contains(&part));
        self.unload(&model, vec![part], Cause::Unwanted);
        // A VLM never carries on without its tower, lest it answer as if it had seen an image.
        if part.component != Component::Drafter && self.configured_parts(&model).contains(&part) {
            self.set_phase(&model, Phase::Leaving { last_ticket: 0 });
        }
    }

    pub(crate) fn turn_off(&mut self, model: &str) {
        self.refuse_waiters(Refusal::TurnedOff, |ask| ask.model == model && ask.need == Need::Load);
        if self.is_on(model) {
            self.set_phase(model, Phase::Leaving { last_ticket: self.newest_ticket });
        }
    }

    pub(crate) fn keep_alive(&mut self, model: String, keep_alive: KeepAlive) {
        self.models.entry(model).and_modify(|resident| resident.keep_alive = Some(keep_alive));
    }

    pub(crate) fn set_phase(&mut self, model: &str, phase: Phase) {
        self.models.get_mut(model).into_iter().for_each(|resident| resident.phase = phase);
    }

    /// Call after a part has finished loading, or has gone.
    pub(crate) fn settle_phase(&mut self, model: &str) {
        let is_whole = self.parts.values().all(|slot| slot.model != model || slot.is_loaded);
        if is_whole && self.phase(model) == Some(Phase::Loading) {
            self.set_phase(model, Phase::Loaded { last_ticket: self.newest_ticket });
        }
    }

    pub(crate) fn unload(&mut self, model: &str, parts: Vec<Part>, cause: Cause) {
        self.parts.retain(|part, _| !parts.contains(part));
        if parts.iter().any(|part| part.component == Component::Text) {
            self.models.remove(model);
        }
        self.settle_phase(model);
        self.reclaims += 1;
        self.actions.push(Action::Unload { model: model.to_owned(), parts, cause });
    }
}
