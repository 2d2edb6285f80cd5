//! Giving way when memory runs short after admission: other programs took it, or replies grew.

use std::time::Duration;

use perch_ledger::Shortfall;

use crate::messages::{Action, Cause, Refusal};
use crate::reclaim::Plan;
use crate::state::State;

/// How long memory must stay short, with nothing else left to give, before each abort.
const ABORT_AFTER: Duration = Duration::from_secs(2);

impl State {
    /// The mildest remedy first: caches, idle models, a pause, and then the newest request.
    pub(crate) fn relieve_pressure(&mut self) {
        let (now, ceiling) = (self.reading.now, self.capacity.sustained);
        let excess = self.capacity.used.saturating_sub(ceiling.bytes);
        let shortfall = Shortfall { needed: excess, free: 0, ceiling };
        if excess == 0 {
            self.actions.extend(self.paused_since.take().map(|_| Action::Resume));
        } else if self.reclaims > 0 || self.reading.cached > 0 {
            self.reclaim(Plan::ShrinkCaches(excess), Cause::Pressure);
        } else if let Some(model) = self.evictable(None).first() {
            self.reclaim(Plan::Evict(vec![model.to_string()]), Cause::Pressure);
        } else if self.paused_since.is_none() {
            self.paused_since = Some(now);
            self.actions.push(Action::Pause(shortfall));
        } else if self.running() > 0
            && self.paused_since.is_some_and(|since| now >= since + ABORT_AFTER)
        {
            self.paused_since = Some(now);
            self.actions.push(Action::AbortNewest(shortfall));
        }
    }

    /// The engine has emptied the caches already.
    pub(crate) fn relieve_reply(&mut self, bytes: u64) {
        let may_evict = self.runs().any(|ask| !ask.spares_models);
        let holder =
            self.newest_holder().filter(|_| self.idle_inputs().values().sum::<u64>() >= bytes);
        match (self.victims(None, bytes).filter(|_| may_evict), holder) {
            (Some(models), _) => self.reclaim(Plan::Evict(models), Cause::StalledReply),
            (None, Some(holder)) if self.reclaims == 0 => self.refuse(holder, Refusal::Stuck),
            (None, _) => {}
        }
    }

    /// Whether memory is on its way back, so that a reply which lacks `bytes` should wait.
    pub fn may_recover(&self, bytes: u64) -> bool {
        self.reclaims > 0
            || self.granted().any(|ask| {
                !ask.need.is_run()
                    && self.runs().all(|run| run.ticket != ask.ticket)
                    && ask.need.bytes() > 0
            })
            || self.capacity.overhead - self.capacity.idle_overhead >= bytes
    }
}
