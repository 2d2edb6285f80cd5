//! A client's wish for how long a model stays in memory. It is never stored.

use std::sync::Arc;
use std::time::Duration;

use perch_residency::{Event, KeepAlive};

use crate::guard::Guard;
use crate::{Pool, Result};

/// Sets the keep-alive when it is dropped. Hold it while the request loads its model, so that it
/// also applies if the request then fails or its client leaves.
pub struct KeepAliveGuard {
    guard: Arc<Guard>,
    key: String,
    keep_alive: KeepAlive,
}

impl Drop for KeepAliveGuard {
    fn drop(&mut self) {
        self.guard.report(Event::KeptAlive(std::mem::take(&mut self.key), self.keep_alive));
    }
}

impl Pool {
    /// It takes the place of `ttl_seconds` until the model is unloaded or another is set.
    pub async fn keep_alive(
        &self,
        name: &str,
        keep_alive: Option<KeepAlive>,
    ) -> Result<Option<KeepAliveGuard>> {
        let Some(keep_alive) = keep_alive else { return Ok(None) };
        let key = self.find_or_default(name).await?.key.clone();
        Ok(Some(KeepAliveGuard { guard: self.guard.clone(), key, keep_alive }))
    }

    /// How much longer a loaded model stays if no request comes. `None` if it does not expire.
    pub fn time_left(&self, name: &str) -> Option<Duration> {
        let model = self.look_up(name)?;
        self.guard.tick();
        self.guard.core().state.time_left(&model.key)
    }
}
