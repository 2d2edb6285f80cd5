//! One attempt at getting a model loaded and a request let in.

use std::sync::{Arc, Weak};
use std::time::Instant;

use perch_cache::Claim;
use perch_engine::Source;
use perch_ledger::Reservation;
use perch_models::{Blueprint, LoadEstimate};

use super::policy::Verdict;
use super::{Demand, Lease, Next, Place, Purpose};
use crate::part::Part;
use crate::state::{Residence, Slot, State};
use crate::{Code, Failure, Kind, ModelSettings, Result};

/// The parts that have yet to be loaded.
#[derive(Debug, Clone, Copy)]
pub(super) struct Missing {
    pub text: Option<LoadEstimate>,
    pub tower: Option<LoadEstimate>,
    pub drafter: Option<LoadEstimate>,
}

impl Missing {
    fn estimates(self) -> impl Iterator<Item = LoadEstimate> {
        self.text.into_iter().chain(self.tower).chain(self.drafter)
    }

    pub fn peak(self) -> u64 {
        self.estimates().map(|estimate| estimate.peak).sum()
    }

    pub fn resident(self) -> u64 {
        self.estimates().map(|estimate| estimate.resident).sum()
    }

    /// The most that is held, first to load them and then to do `work`.
    pub fn with_work(self, work: u64) -> u64 {
        self.peak().max(self.resident() + work)
    }
}

impl Purpose {
    pub(super) fn work_bytes(&self) -> u64 {
        match self {
            Self::Request { estimate, pixel_bytes, .. } => estimate.admission() + pixel_bytes,
            Self::Reading(bytes) => *bytes,
            Self::Load | Self::Attach => 0,
        }
    }
}

impl Place {
    /// `awaited` holds the parts that were loading at the last attempt, to learn how they ended.
    pub(super) fn attempt(
        &self,
        state: &mut State,
        demand: &Demand,
        awaited: &mut Vec<Arc<Part>>,
    ) -> Result<Next<Option<(Lease, Reservation)>>> {
        if let Some(failure) = std::mem::take(awaited).iter().find_map(|part| part.failure()) {
            return Err(failure.clone());
        }
        let now = state.tick();
        let slot = slot_of(state, demand)?;
        let mut settings = self.pool.0.settings.get().model(&self.model);
        if matches!(demand.purpose, Purpose::Attach) {
            settings.model_type_override = Some(Kind::Vlm);
        }
        let blueprint = self.check(slot, demand, &settings)?;
        let wants_tower = demand.model.kind(&settings) == Kind::Vlm;
        if let Some(residence) =
            slot.residence.as_mut().filter(|residence| wants_tower && residence.tower.is_none())
        {
            residence.tower =
                residence.detached.upgrade().filter(|tower| tower.failure().is_none());
            residence.review(now);
        }

        let residence = slot.residence.as_ref();
        let has_tower = residence.is_some_and(|residence| residence.tower.is_some());
        let attached = residence.and_then(|residence| residence.drafter.as_ref());
        let missing = Missing {
            text: residence.is_none().then_some(blueprint.text_estimate),
            tower: blueprint
                .tower
                .as_ref()
                .ok()
                .map(|tower| tower.0)
                .filter(|_| wants_tower && !has_tower),
            drafter: demand
                .drafter
                .as_ref()
                .filter(|wanted| !attached.is_some_and(|own| Arc::ptr_eq(&own.1, wanted)))
                .map(|wanted| wanted.estimate),
        };
        let is_request = matches!(demand.purpose, Purpose::Request { .. } | Purpose::Reading(_));
        if self.spares_models && is_request && !slot.is_on() {
            return Err(Code::Cancelled.because(format!("{} was unloaded meanwhile.", self.model)));
        }
        let must_wait = residence.is_some_and(|residence| {
            awaited.extend(residence.parts().filter(|part| part.weights().is_none()).cloned());
            residence.is_loading()
                || residence.is_leaving && slot.turned_off_at < self.arrived
                // A model has one drafter at a time, so another waits until that is out of use.
                || missing.drafter.is_some() && attached.is_some() && residence.users > 0
                || is_request && residence.users >= self.pool.max_running()
        });
        let is_complete = missing.estimates().next().is_none();
        if is_complete && !must_wait && !is_request {
            return Ok(Next::Enter(None));
        }

        let judge = |work| {
            self.with_scene(state, |scene| scene.judge(&self.waiter(), missing.with_work(work)))
        };
        let (mut work, mut claim) = (demand.purpose.work_bytes(), None);
        let mut verdict = match judge(work) {
            Verdict::Refuse(most) => {
                return Err(self.excuse(self.pool.refuse(state, demand, missing, most)));
            }
            _ if must_wait => Verdict::WaitForTurn,
            verdict => verdict,
        };
        if let Purpose::Request { estimate, tokens, .. } = &demand.purpose
            && is_complete
            && !must_wait
            && let Some(finished) = self.pool.0.cache.claim(demand.model.key, tokens)
        {
            // Unless the request goes in now, the claim is dropped, and the state is cache again.
            let rest = work - estimate.credit_for(finished.bytes());
            if let with_claim @ (Verdict::Go | Verdict::ShedCaches(_)) = judge(rest) {
                (work, verdict, claim) = (rest, with_claim, Some(finished));
            }
        }
        let reservation =
            match self.follow(state, verdict, if is_complete { work } else { missing.peak() }) {
                Next::Enter(reservation) => reservation,
                Next::ShedCaches(bytes) => return Ok(Next::ShedCaches(bytes)),
                Next::CatchUp => return Ok(Next::CatchUp),
                Next::Wait => return Ok(Next::Wait),
            };
        let slot = slot_of(state, demand)?;
        if is_complete {
            let lease = slot.residence.as_mut().and_then(|residence| self.lease(residence, claim));
            state.sparing += usize::from(self.spares_models && lease.is_some());
            return Ok(lease.map_or(Next::Wait, |lease| Next::Enter(Some((lease, reservation)))));
        }
        *awaited = self.load_missing(slot, (demand, blueprint), missing, reservation, now);
        Ok(Next::Wait)
    }

    /// What may have changed while it waited.
    fn check(
        &self,
        slot: &Slot,
        demand: &Demand,
        settings: &ModelSettings,
    ) -> Result<Arc<Blueprint>> {
        if let Some(problem) = slot.problem(settings) {
            return Err(Failure::broken_model(&self.model, &problem));
        }
        match demand.purpose {
            Purpose::Request { pixel_bytes: 1.., .. } => demand.model.check_sees(settings)?,
            Purpose::Load | Purpose::Attach if slot.turned_off_at > self.arrived => {
                return Err(Code::Cancelled
                    .because(format!("{} was turned off while it loaded.", self.model)));
            }
            _ => {}
        }
        demand.model.runnable()
    }

    fn load_missing(
        &self,
        slot: &mut Slot,
        (demand, blueprint): (&Demand, Arc<Blueprint>),
        missing: Missing,
        mut reservation: Reservation,
        now: u64,
    ) -> Vec<Arc<Part>> {
        let mut start = |source: Source| {
            let own = reservation.split_off(source.estimate().peak);
            self.pool.start_load(demand.model.clone(), source, own)
        };
        if missing.text.is_some() {
            slot.left_off = None;
            slot.residence = Some(Residence {
                since: now,
                ready_at: u64::MAX,
                text: start(Source::Text(blueprint.clone())),
                drafter: None,
                tower: None,
                detached: Weak::new(),
                _prompter: demand.prompter.clone(),
                users: 0,
                last_used: Instant::now(),
                is_leaving: false,
            });
        }
        let Some(residence) = &mut slot.residence else { return Vec::new() };
        if missing.tower.is_some() {
            residence.tower = Some(start(Source::Tower(blueprint)));
        }
        if let Some(drafter) = demand.drafter.clone().filter(|_| missing.drafter.is_some()) {
            residence.drafter = Some((start(Source::Drafter(drafter.clone())), drafter));
        }
        residence.review(now);
        self.pool.changed();
        residence.parts().cloned().collect()
    }

    fn lease(&self, residence: &mut Residence, claim: Option<Claim>) -> Option<Lease> {
        let text = residence.text.weights()?.clone();
        residence.users += 1;
        Some(Lease {
            pool: self.pool.clone(),
            model: self.model.clone(),
            since: residence.since,
            spares_models: self.spares_models,
            text,
            tower: residence.tower.as_ref().and_then(|tower| tower.weights().cloned()),
            drafter: residence.drafter.as_ref().and_then(|drafter| drafter.0.weights().cloned()),
            claim,
            _parts: residence.parts().skip(1).cloned().collect(),
        })
    }
}

fn slot_of<'a>(state: &'a mut State, demand: &Demand) -> Result<&'a mut Slot> {
    let id = &demand.model.id;
    state.slots.get_mut(id).filter(|slot| Arc::ptr_eq(&slot.model, &demand.model)).ok_or_else(
        || {
            Code::Overloaded
                .because(format!("The files of {id} changed while the request waited. Try again."))
        },
    )
}
