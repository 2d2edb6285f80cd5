//! The background task that watches memory, and gives way when other programs take it.

use std::sync::atomic::Ordering;
use std::time::{Duration, Instant};

use perch_ledger::{Bytes, Shortfall};

use crate::admission::Scene;
use crate::{MemoryReading, Pool};

const WHILE_BUSY: Duration = Duration::from_millis(100);
const WHILE_IDLE: Duration = Duration::from_secs(2);
/// How long memory must stay short, with nothing else left to give, before each abort.
const ABORT_AFTER: Duration = Duration::from_secs(2);
const WHY: &str = "because memory was short";

/// What is done about being over the ceiling, mildest first.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
enum Remedy {
    Nothing,
    ShedCaches,
    EvictIdleModel,
    Pause,
    AbortNewest,
}

#[derive(Debug, Clone, Copy)]
struct Situation {
    excess: u64,
    has_caches: bool,
    has_idle_model: bool,
    has_requests: bool,
    paused_for: Option<Duration>,
}

impl Situation {
    fn remedy(self) -> Remedy {
        match self {
            Self { excess: 0, .. } => Remedy::Nothing,
            Self { has_caches: true, .. } => Remedy::ShedCaches,
            Self { has_idle_model: true, .. } => Remedy::EvictIdleModel,
            Self { has_requests: true, paused_for: Some(time), .. } if time >= ABORT_AFTER => {
                Remedy::AbortNewest
            }
            _ => Remedy::Pause,
        }
    }
}

impl Pool {
    pub(crate) async fn watch_memory(self) {
        let (mut changes, mut paused_since) = (self.changes(), None);
        loop {
            let reading = self.read_memory();
            self.0.meter.history.record(&reading);
            let remedy = self.give_way(&reading, &mut paused_since).await;
            self.unload_expired();
            self.remember();
            tokio::time::sleep(WHILE_BUSY).await;
            if remedy == Remedy::Nothing && !self.state().is_busy() {
                drop(tokio::time::timeout(WHILE_IDLE - WHILE_BUSY, changes.changed()).await);
            }
        }
    }

    async fn give_way(
        &self,
        reading: &MemoryReading,
        paused_since: &mut Option<Instant>,
    ) -> Remedy {
        let excess = reading.process_bytes.saturating_sub(reading.ceiling_bytes);
        let idlest =
            |scene: &Scene| scene.evictable(None).first().map(|idle| vec![idle.model.clone()]);
        let has_idle_model = excess > 0 && self.with_scene(&self.state(), idlest).is_some();
        let has_requests = self.state().running() > 0;
        let situation = Situation {
            excess,
            has_caches: self.sheddable_bytes() > 0,
            has_idle_model,
            has_requests,
            paused_for: paused_since.map(|since| since.elapsed()),
        };
        let (remedy, ceiling) = (situation.remedy(), self.0.ledger.ceiling());
        match remedy {
            Remedy::Nothing if paused_since.take().is_some() => {
                self.0.decisions.record("Memory recovered; requests are admitted again.".into())
            }
            Remedy::ShedCaches => self.shed_caches(excess, WHY).await,
            Remedy::EvictIdleModel => {
                self.evict_idle(&mut self.state(), idlest, WHY);
                self.0.engine.catch_up().await;
            }
            Remedy::Pause if paused_since.is_none() => {
                *paused_since = Some(Instant::now());
                let (over, source) = (Bytes(excess), ceiling.source);
                self.0.decisions.record(format!(
                    "Paused new requests: Perch is {over} over its ceiling, set by {source}."
                ));
            }
            Remedy::AbortNewest => {
                self.0.engine.abort_newest(Shortfall { needed: excess, free: 0, ceiling });
                self.0.engine.catch_up().await;
                *paused_since = Some(Instant::now());
            }
            Remedy::Nothing | Remedy::Pause => {}
        }
        self.0.meter.is_paused.store(paused_since.is_some(), Ordering::Relaxed);
        remedy
    }

    /// A running reply cannot grow by `bytes`. Says whether waiting may help.
    pub(crate) fn relieve(&self, bytes: u64) -> bool {
        self.read_memory();
        let mut state = self.state();
        let may_evict = state.running() > state.sparing;
        let choose = |scene: &Scene| scene.victims(None, bytes).filter(|_| may_evict);
        self.evict_idle(&mut state, choose, "to let a reply go on")
            || self.0.meter.passing_overhead() >= bytes
    }

    fn unload_expired(&self) {
        let (settings, mut state) = (self.0.settings.get(), self.state());
        let expired: Vec<_> = self.with_scene(&state, |scene| {
            let idle = scene.evictable(None).into_iter().filter_map(|resident| {
                let ttl = settings.model(&resident.model).ttl_seconds?;
                let is_awaited = scene.queue.iter().any(|waiter| waiter.model == resident.model);
                (!is_awaited && resident.last_used.elapsed().as_secs() >= ttl.into())
                    .then(|| (resident.model.clone(), ttl))
            });
            idle.collect()
        });
        for (id, ttl) in expired {
            self.put_away(&mut state, &id, &format!("after {ttl} s without a request"));
        }
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    proptest! {
        #[test]
        fn a_request_is_aborted_last_of_all(
            (excess, has_caches, has_idle_model, has_requests) in (0..3u64, any::<bool>(), any::<bool>(), any::<bool>()),
            paused_for in prop::option::of((0..5u64).prop_map(Duration::from_secs)),
        ) {
            let remedy = Situation { excess, has_caches, has_idle_model, has_requests, paused_for }.remedy();
            prop_assert_eq!(remedy == Remedy::Nothing, excess == 0);
            prop_assert!(remedy != Remedy::EvictIdleModel || !has_caches);
            prop_assert!(remedy != Remedy::AbortNewest || !has_caches && !has_idle_model && paused_for >= Some(ABORT_AFTER));
        }
    }
}
