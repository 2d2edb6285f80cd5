//! Runs the worker on the engine's thread, and replaces it if it panics outside a guarded step.

use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, mpsc};
use std::time::Duration;

use tokio::sync::watch;

use crate::command::Command;
use crate::headroom::Headroom;
use crate::options::catch_panic;
use crate::status::Status;
use crate::worker::Worker;
use crate::{EngineOptions, device};

/// Keeps a panic that repeats from spinning.
const RESTART_DELAY: Duration = Duration::from_millis(500);

/// What outlives each worker.
pub(crate) struct Supervisor {
    pub options: EngineOptions,
    pub inbox: mpsc::Receiver<Command>,
    pub outbox: mpsc::Sender<Command>,
    pub headroom: Headroom,
    pub is_stopping: Arc<AtomicBool>,
    pub status: watch::Sender<Status>,
}

impl Supervisor {
    /// Returns once the engine is shut down.
    pub fn run(mut self) {
        loop {
            let mut worker =
                Worker::new(&self.options, &self.outbox, &mut self.headroom, &self.is_stopping);
            let Err(error) = catch_panic(|| worker.run(&self.inbox)) else { return };
            self.status.send_modify(|status| status.is_running = false);
            tracing::error!("the engine failed and will restart: {error}");
            // The worker's state cannot be trusted, so even dropping it may panic.
            drop(catch_panic(|| drop(worker)));
            drop(catch_panic(|| self.release_all()));
            if self.is_stopping.load(Ordering::Relaxed) {
                return;
            }
            // Callers hear of the failure through this count, so by then their memory is free.
            self.status.send_modify(|status| status.restarts += 1);
            std::thread::sleep(RESTART_DELAY);
            self.status.send_modify(|status| status.is_running = true);
        }
    }

    /// Frees what a failed worker leaves in its queue, in the cache and in MLX.
    fn release_all(&mut self) {
        self.inbox.try_iter().for_each(drop);
        self.headroom.experts.retain(|_| false);
        self.headroom.cache.drop_held();
        self.headroom.cache.set_busy(false);
        // Wait for any step in flight, so that its buffers are freed.
        drop(perch_models::wait([]));
        perch_models::clear_compiled();
        self.headroom.set_buffer_cache(0);
        self.headroom.clear_stall();
        device::drop_buffer_cache();
    }
}
