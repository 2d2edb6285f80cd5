//! The one order in which memory is won back: caches, then idle models, least recently used first.
//! Admission, pressure, a stalled reply and the window's "will it fit" all plan with it.

use std::time::Duration;

use crate::messages::{Action, Ask, Cause, Component, Need, Part, Shortage};
use crate::state::{Phase, State};

#[derive(Debug, Clone, PartialEq)]
pub(crate) enum Plan {
    Go,
    ShrinkCaches(u64),
    Evict(Vec<String>),
    Wait,
}

/// What loading a model would take.
#[derive(Debug, Clone, PartialEq)]
pub enum Forecast {
    /// Now, though the caches may have to shrink.
    Fits,
    Evicts(Vec<String>),
    /// Once the running requests are over.
    Waits,
    /// With the most that could be free for it.
    TooLarge(u64),
}

impl State {
    /// Answers as admission would, and changes nothing.
    pub fn forecast(&self, model: &str, parts: &[Part]) -> Forecast {
        let (model, parts, need) = (model.to_owned(), parts.to_vec(), Need::Load);
        let ask = Ask { id: 0, ticket: u64::MAX, model, need, parts, spares_models: false };
        if let Some(shortage) = self.shortage(&ask, self.capacity.sustained) {
            return Forecast::TooLarge(shortage.most);
        }
        match self.plan(&ask, Part::peak_of(&self.missing(&ask.parts)), self.reading.cached) {
            Plan::Go | Plan::ShrinkCaches(_) => Forecast::Fits,
            Plan::Evict(models) => Forecast::Evicts(models),
            Plan::Wait => Forecast::Waits,
        }
    }

    /// What is left for requests with all models in memory but those that `leave`.
    pub fn room_without(&self, leave: &[String]) -> u64 {
        let staying = self.parts.iter().filter(|(_, slot)| !leave.contains(&slot.model));
        let weights: u64 = staying.map(|(part, _)| part.resident).sum();
        self.capacity.idle_under(self.capacity.sustained).saturating_sub(weights)
    }

    /// The most that could be free for this model: all but what other, pinned models hold.
    pub fn most_for(&self, model: &str) -> u64 {
        let leaves = |own: &&String| *own == model || !self.is_pinned(own);
        let models = self.parts.values().map(|slot| &slot.model);
        self.room_without(&models.filter(leaves).cloned().collect::<Vec<_>>())
    }

    /// `None` if it fits once all other requests are over and all that may be unloaded is.
    pub(crate) fn shortage(&self, ask: &Ask, ceiling: perch_ledger::Ceiling) -> Option<Shortage> {
        let stays = |part: &Part, model: &str| match model == ask.model {
            true => ask.parts.contains(part) || self.configured_parts(model).contains(part),
            false => self.is_pinned(model) || ask.spares_models && self.is_on(model),
        };
        let staying = self.parts.iter().filter(|(part, slot)| stays(part, &slot.model));
        let held = staying.map(|(part, _)| part.resident).sum::<u64>() + self.inputs_of(ask.ticket);
        let most = self.capacity.idle_under(ceiling).saturating_sub(held);
        let (missing, work) = (self.missing(&ask.parts), ask.need.bytes());
        (Part::with_work(&missing, work) > most).then_some(Shortage {
            missing,
            work,
            most,
            ceiling,
        })
    }

    /// How to free `bytes` for the ask, if the caches can give up `cached`.
    pub(crate) fn plan(&self, ask: &Ask, bytes: u64, cached: u64) -> Plan {
        let total = (self.reading.reserved + self.earmarked()).saturating_add(bytes);
        let lack = |ceiling| total.saturating_sub(self.capacity.under(ceiling));
        match lack(self.capacity.current) {
            _ if bytes == 0 => Plan::Go,
            0 => Plan::Go,
            lack if lack <= cached => Plan::ShrinkCaches(lack),
            _ => self
                .victims(Some(ask), lack(self.capacity.sustained).saturating_sub(cached))
                .map_or(Plan::Wait, Plan::Evict),
        }
    }

    /// The idle models that were used longest ago and hold `bytes` between them, if there are enough.
    pub(crate) fn victims(&self, ask: Option<&Ask>, bytes: u64) -> Option<Vec<String>> {
        let mut idle = self.evictable(ask).into_iter();
        let (mut victims, mut freed) = (Vec::new(), 0);
        while freed < bytes {
            let victim = idle.next()?;
            freed += self.bytes_of(victim);
            victims.push(victim.to_owned());
        }
        // A large victim may make a small one before it unnecessary.
        for index in (0..victims.len()).rev() {
            if freed - self.bytes_of(&victims[index]) >= bytes {
                freed -= self.bytes_of(&victims.remove(index));
            }
        }
        (!victims.is_empty()).then_some(victims)
    }

    /// Least recently used first. A model stays for an earlier request whose prompt is being written.
    pub(crate) fn evictable(&self, ask: Option<&Ask>) -> Vec<&str> {
        let protects = |other: &Ask| match other.need {
            Need::Prepare => {
                (self.is_owed(other) || ask.is_some_and(|ask| other.ticket < ask.ticket))
                    && !self.is_waiting(other.ticket)
            }
            need => need.uses_weights(),
        };
        let is_idle = |model: &str| {
            !self.is_pinned(model)
                && !self.is_busy(model)
                && !ask.is_some_and(|ask| ask.model == model || ask.spares_models)
                && !self.granted().any(|other| other.model == model && protects(other))
        };
        let mut idle: Vec<_> = self.models.iter().filter(|(model, _)| is_idle(model)).collect();
        idle.sort_by_key(|(_, resident)| resident.last_used);
        idle.into_iter().map(|(model, _)| &**model).collect()
    }

    /// Plans count on memory that is back, so one is carried out at a time.
    pub(crate) fn reclaim(&mut self, plan: Plan, cause: Cause) {
        match plan {
            _ if self.reclaims > 0 => {}
            Plan::ShrinkCaches(bytes) => {
                self.reclaims += 1;
                self.actions.push(Action::ShrinkCaches { bytes, cause });
            }
            Plan::Evict(models) => models.iter().for_each(|model| self.evict(model, cause.clone())),
            Plan::Go | Plan::Wait => {}
        }
    }

    /// The tokenizer stays for as long as a request wants it.
    fn evict(&mut self, model: &str, cause: Cause) {
        let mut parts = self.parts_of(model);
        parts.retain(|part| part.component != Component::Tokenizer || !self.is_asked_for(part));
        self.unload(model, parts, cause);
    }

    fn is_asked_for(&self, part: &Part) -> bool {
        self.entries.values().any(|entry| entry.ask.parts.contains(part))
    }

    /// Unloads models that were turned off, have expired or have changed on disk, once their
    /// requests are over, and then any part that nothing calls for.
    pub(crate) fn unload_unwanted(&mut self) {
        let models = self.models.keys();
        let due: Vec<_> = models
            .filter_map(|model| Some((model.clone(), self.reason_to_unload(model)?)))
            .collect();
        due.into_iter().for_each(|(model, cause)| self.evict(&model, cause));

        let is_wanted = |part: &Part, model: &str| match self.models.contains_key(model) {
            true => {
                part.component == Component::Text
                    || self.configured_parts(model).contains(part)
                    || self.is_asked_for(part)
            }
            false => part.component == Component::Tokenizer && self.is_asked_for(part),
        };
        let spare = self.parts.iter().filter(|(part, slot)| !is_wanted(part, &slot.model));
        let spare: Vec<_> = spare.map(|(part, slot)| (slot.model.clone(), *part)).collect();
        spare
            .into_iter()
            .for_each(|(model, part)| self.unload(&model, vec![part], Cause::Unwanted));
    }

    fn reason_to_unload(&self, model: &str) -> Option<Cause> {
        let resident = &self.models[model];
        let mut asks =
            self.entries.values().map(|entry| &entry.ask).filter(|ask| ask.model == model);
        let is_outdated = |part: &Part| {
            part.component == Component::Text && !self.configured_parts(model).contains(part)
        };
        if self.granted().any(|ask| ask.model == model && ask.need.uses_weights()) {
            return None;
        }
        match resident.phase {
            Phase::Leaving { .. } => {
                let is_owed = asks.any(|ask| !ask.parts.is_empty() && self.is_owed(ask));
                (!is_owed || self.parts_of(model).iter().any(is_outdated))
                    .then_some(Cause::Unwanted)
            }
            _ if self.parts_of(model).iter().any(is_outdated) => Some(Cause::Outdated),
            Phase::Loaded { .. } if asks.next().is_none() => self
                .ttl(model)
                .filter(|_| self.time_left(model) == Some(Duration::ZERO))
                .map(Cause::Expired),
            Phase::Loading | Phase::Loaded { .. } => None,
        }
    }
}
