//! The queue: who goes next, who waits, and who is refused.

use std::collections::BTreeMap;
use std::time::Duration;

use crate::messages::{Action, Ask, Cause, Component, Need, Part, Refusal};
use crate::reclaim::Plan;
use crate::state::{Claim, Entry, Phase, Resident, Slot, State, Status};

/// Requests that may wait, beside those that run.
pub const MAX_WAITING: usize = 64;
/// No ask waits longer.
pub const DEADLINE: Duration = Duration::from_secs(600);
/// How long a request waits for other programs to give memory back.
const PATIENCE: Duration = Duration::from_secs(10);
/// Time for the engine and the caches to let go of what a finished request left.
const SETTLING: Duration = Duration::from_secs(3);
/// Apart from the largest, the inputs of requests that do not run yet share this fraction of the
/// memory. So a request with a large input finds nearly all the rest, and is served in its turn.
const INPUT_SHARE: u64 = 16;

enum Verdict {
    /// Grant this many bytes, or start the missing loads.
    Go(u64),
    /// It waits for something other than memory, and holds nobody up.
    Wait,
    /// It waits for memory, so later requests wait behind it.
    Blocked(Plan),
    Refuse(Refusal),
}

/// What the waiters ahead in the queue hold up.
#[derive(Default)]
struct Ahead {
    /// The first that waits for memory. All others wait behind it.
    blocked: Option<u64>,
    blocks_inputs: bool,
}

impl State {
    pub(crate) fn enqueue(&mut self, ask: Ask) {
        let is_new = self.entries.values().all(|entry| entry.ask.ticket != ask.ticket);
        let free_places = self.config.max_running.saturating_sub(self.running());
        if is_new && self.waiting() >= MAX_WAITING + free_places {
            return self.refuse(ask.id, Refusal::QueueFull);
        }
        self.newest_ticket = self.newest_ticket.max(ask.ticket);
        if ask.need == Need::Load && matches!(self.phase(&ask.model), Some(Phase::Leaving { .. })) {
            self.set_phase(&ask.model, Phase::Loading);
            self.settle_phase(&ask.model);
        }
        self.entries.insert(ask.id, Entry { ask, status: Status::New, claim: Claim::None });
    }

    /// In order of arrival, except that all who waited for a model's load go first. So requests
    /// that alternate between two large models are served in groups, and nobody starves.
    pub(crate) fn admit_waiters(&mut self) {
        let mut queue: Vec<Ask> = self.waiters().cloned().collect();
        queue.sort_by_cached_key(|ask| {
            (self.entries[&ask.id].claim, !self.is_owed(ask), ask.ticket)
        });
        let mut ahead = Ahead::default();
        for ask in queue {
            let since = match self.entries[&ask.id].status {
                Status::Waiting { since } => since,
                _ => self.reading.now,
            };
            self.set_status(ask.id, Status::Waiting { since });
            match self.judge(&ask, self.reading.now - since, &mut ahead) {
                Verdict::Go(bytes) => self.start(&ask, bytes),
                Verdict::Wait => {}
                Verdict::Blocked(plan) => {
                    ahead.blocked.get_or_insert(ask.id);
                    if matches!(plan, Plan::Evict(_)) && self.reclaims == 0 {
                        self.raise_claim(ask.id, Claim::Evicted);
                    }
                    self.reclaim(plan, Cause::Room(ask.id));
                }
                Verdict::Refuse(refusal) => self.refuse(ask.id, refusal),
            }
        }
        self.break_deadlock(ahead.blocked);
    }

    fn judge(&self, ask: &Ask, waited: Duration, ahead: &mut Ahead) -> Verdict {
        if let Some(refusal) = self.refusal(ask, waited) {
            return Verdict::Refuse(refusal);
        }
        // One that holds an input goes out of turn, since those ahead may be waiting for that memory.
        let keeps_turn = self.inputs_of(ask.ticket) == 0;
        let blocks_all = ahead.blocked.is_some();
        let is_behind = match ask.need {
            // What is being freed is for the one ahead.
            _ if blocks_all && self.reclaims > 0 => true,
            Need::Input(_) => keeps_turn && (blocks_all || ahead.blocks_inputs),
            Need::Load | Need::Run { .. } => keeps_turn && blocks_all && !self.is_owed(ask),
            Need::Scratch(_) | Need::Prepare => false,
        };
        let missing = self.missing(&ask.parts);
        let bytes = Part::with_work(&missing, ask.need.bytes());
        if is_behind && bytes > 0 || self.waits_for_model(ask) {
            return Verdict::Wait;
        }
        if ask.need.is_input() && !self.has_share_for(ask) {
            ahead.blocks_inputs = true;
            return Verdict::Wait;
        }
        if self.shortage(ask, self.capacity.sustained).is_some() {
            return Verdict::Wait;
        }
        let cached = self.reading.cached;
        let credit = match ask.need {
            Need::Run { credit, .. } if missing.is_empty() => credit.min(cached).min(bytes),
            _ => 0,
        };
        match (self.plan(ask, bytes - credit, cached - credit), ask.need.uses_weights()) {
            (Plan::Go, _) => Verdict::Go(bytes - credit),
            // Nothing is evicted to read a request that could never fit beside its model.
            (plan @ Plan::Evict(_), false) => {
                let parts = self.configured_parts(&ask.model).to_vec();
                let with_model = Ask { parts, ..ask.clone() };
                let shortage = self.shortage(&with_model, self.capacity.fixed);
                shortage
                    .map_or(Verdict::Blocked(plan), |own| Verdict::Refuse(Refusal::TooLarge(own)))
            }
            (plan, _) => Verdict::Blocked(plan),
        }
    }

    fn refusal(&self, ask: &Ask, waited: Duration) -> Option<Refusal> {
        let is_outdated = |part: &Part| {
            matches!(part.component, Component::Tokenizer | Component::Text)
                && !self.configured_parts(&ask.model).contains(part)
        };
        if ask.parts.iter().any(is_outdated) {
            return Some(Refusal::Outdated);
        }
        if ask.spares_models && ask.need.is_run() && !self.is_on(&ask.model) {
            return Some(Refusal::TurnedOff);
        }
        // Someone who turns a model on is watching, and is answered as soon as the figures are fresh.
        let patience = if ask.need == Need::Load { self.config.lag } else { PATIENCE };
        let crowded = || self.shortage(ask, self.capacity.sustained).filter(|_| waited >= patience);
        self.shortage(ask, self.capacity.fixed)
            .map(Refusal::TooLarge)
            .or_else(|| crowded().map(Refusal::Crowded))
            .or((waited >= DEADLINE).then_some(Refusal::TimedOut))
    }

    fn waits_for_model(&self, ask: &Ask) -> bool {
        let replaces = |theirs: &Part, component| {
            theirs.component == component
                && ask.parts.iter().any(|own| own.component == component && own != theirs)
        };
        let running: Vec<&Ask> = self.runs().filter(|other| other.model == ask.model).collect();
        self.awaits_load(ask)
            || self.parts_of(&ask.model).iter().any(|part| replaces(part, Component::Text))
            || ask.need.is_run()
                && (running.len() >= self.config.max_running
                    || matches!(self.phase(&ask.model), Some(Phase::Leaving { .. })) && !self.is_owed(ask)
                    // The requests of one batch share their drafter.
                    || running.iter().flat_map(|other| &other.parts).any(|part| replaces(part, Component::Drafter)))
    }

    /// The inputs of each request that does not run yet.
    pub(crate) fn idle_inputs(&self) -> BTreeMap<u64, u64> {
        let mut inputs = BTreeMap::new();
        for ask in self.granted().filter(|ask| ask.need.is_input()) {
            *inputs.entry(ask.ticket).or_default() += ask.need.bytes();
        }
        inputs.retain(|ticket, bytes| *bytes > 0 && self.runs().all(|run| run.ticket != *ticket));
        inputs
    }

    fn has_share_for(&self, ask: &Ask) -> bool {
        let mut inputs = self.idle_inputs();
        let largest_before = inputs.iter().max_by_key(|(_, bytes)| **bytes).map(|(own, _)| *own);
        *inputs.entry(ask.ticket).or_default() += ask.need.bytes();
        let rest = inputs.values().sum::<u64>() - inputs.values().max().unwrap_or(&0);
        largest_before == Some(ask.ticket)
            || rest <= self.capacity.idle_under(self.capacity.sustained) / INPUT_SHARE
    }

    /// The newest of the requests that wait with an input in hand: its ask that waits.
    pub(crate) fn newest_holder(&self) -> Option<u64> {
        let inputs = self.idle_inputs();
        let holders = self.waiters().filter(|ask| inputs.contains_key(&ask.ticket));
        holders.max_by_key(|ask| ask.ticket).map(|ask| ask.id)
    }

    /// If all who hold memory are waiting for more, the newest of them is refused. If nobody holds
    /// any, it is the one that the queue waits behind.
    fn break_deadlock(&mut self, blocked: Option<u64>) {
        let is_working = |ask: &Ask| ask.need.uses_weights() || !self.is_waiting(ask.ticket);
        let is_stuck = !self.is_moving_memory() && !self.granted().any(is_working);
        let Some(blocked) = blocked.filter(|_| is_stuck) else {
            self.stuck_since = None;
            return;
        };
        let since = *self.stuck_since.get_or_insert(self.reading.now);
        // A spike of pressure passes by itself, or else the sustained ceiling follows it down.
        let has_spike = self.capacity.current.bytes < self.capacity.sustained.bytes;
        let patience = if has_spike { PATIENCE } else { SETTLING + self.config.lag };
        if self.reading.now >= since + patience {
            self.refuse(self.newest_holder().unwrap_or(blocked), Refusal::Stuck);
        }
    }

    fn set_status(&mut self, id: u64, status: Status) {
        self.entries.entry(id).and_modify(|entry| entry.status = status);
    }

    fn raise_claim(&mut self, id: u64, claim: Claim) {
        self.entries.entry(id).and_modify(|entry| entry.claim = entry.claim.min(claim));
    }

    fn start(&mut self, ask: &Ask, bytes: u64) {
        let missing = self.missing(&ask.parts);
        if missing.is_empty() {
            self.reading.reserved += bytes;
            self.set_status(ask.id, Status::Granted);
            return self.actions.push(Action::Admit { ask: ask.id, bytes });
        }
        if ask.need.uses_weights() && !matches!(self.phase(&ask.model), Some(Phase::Leaving { .. }))
        {
            let keep_alive = self.models.get(&ask.model).and_then(|own| own.keep_alive);
            let resident =
                Resident { phase: Phase::Loading, last_used: self.reading.now, keep_alive };
            self.models.insert(ask.model.clone(), resident);
        }
        self.raise_claim(ask.id, Claim::StartedLoad);
        for part in missing {
            self.reading.reserved += part.peak;
            self.parts.insert(part, Slot { model: ask.model.clone(), is_loaded: false });
            self.actions.push(Action::Load { ask: ask.id, part });
        }
    }
}
