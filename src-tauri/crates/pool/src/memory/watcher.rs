//! The background task that watches memory.

use std::time::Duration;

use crate::Pool;

const WHILE_BUSY: Duration = Duration::from_millis(200);
const WHILE_IDLE: Duration = Duration::from_secs(2);

impl Pool {
    pub(crate) async fn watch_memory(self) {
        let mut changes = self.changes();
        loop {
            self.read_memory();
            self.unload_expired();
            tokio::time::sleep(WHILE_BUSY).await;
            if !self.state().is_busy() {
                drop(tokio::time::timeout(WHILE_IDLE - WHILE_BUSY, changes.changed()).await);
            }
        }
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
            self.evict(&mut state, &id, &format!("after {ttl} s without a request"));
        }
    }

    pub(crate) async fn shed_caches(&self, _bytes: u64, _why: &str) {
        self.0.engine.catch_up().await;
    }
}
