//! Memory that the engine can free when a step does not fit: first MLX's buffer cache, then cached
//! experts, then the prefix and image caches, then whatever the pool can unload.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::{Duration, Instant};

use perch_cache::Cache;
use perch_ledger::{Ledger, MIB, Reservation, Shortfall};
use perch_models::DeviceKind;

use crate::expert_cache::{ExpertCache, ExpertGauge};
use crate::{MlxMemory, device};

/// The usual reservation for MLX's buffer cache: freed buffers that it keeps for reuse.
const BUFFER_BYTES: u64 = 256 * MIB;
const BUFFER_STEP_BYTES: u64 = 16 * MIB;
/// How long a released cache does not grow, so that the memory's claimant can take it.
const HOLD_OFF: Duration = Duration::from_secs(1);
/// How long sequences wait for memory: `GRACE` if nothing more can be freed, else `LONGEST_STALL`.
const GRACE: Duration = Duration::from_secs(1);
const LONGEST_STALL: Duration = Duration::from_secs(30);

/// Called on the engine's thread to ask the pool to free this many bytes. Returns whether it may.
pub type ReclaimHook = Box<dyn Fn(u64) -> bool + Send>;

pub(crate) struct Headroom {
    ledger: Ledger,
    pub cache: Cache,
    pub experts: ExpertCache,
    relief: ReclaimHook,
    buffers: Option<Reservation>,
    /// The size of `buffers`, for other threads.
    published: Arc<AtomicU64>,
    hold_until: Instant,
    hold_experts_until: Instant,
    stalled_since: Option<Instant>,
}

impl Headroom {
    pub fn new(
        ledger: Ledger,
        cache: Cache,
        relief: ReclaimHook,
        published: Arc<AtomicU64>,
        expert_gauge: Arc<ExpertGauge>,
    ) -> Self {
        Self {
            experts: ExpertCache::new(ledger.clone(), expert_gauge),
            ledger,
            cache,
            relief,
            buffers: None,
            published,
            hold_until: Instant::now(),
            hold_experts_until: Instant::now(),
            stalled_since: None,
        }
    }

    /// Grows MLX's buffer cache, up to half of the free memory. On Metal allocating is slow, so the
    /// cache may grow to cover a step's `temporaries`, which each layer then reuses.
    pub fn adjust_buffer_cache(&mut self, temporaries: u64) {
        let limit = BUFFER_BYTES.max(4 * temporaries * u64::from(DeviceKind::current().is_metal()));
        let held = self.published.load(Ordering::Relaxed);
        let affordable =
            ((held + self.ledger.free()) / 2).min(limit) / BUFFER_STEP_BYTES * BUFFER_STEP_BYTES;
        if affordable > held && Instant::now() >= self.hold_until {
            self.set_buffer_cache(affordable);
        } else if MlxMemory::read().cache > held {
            device::drop_buffer_cache();
        }
    }

    pub fn set_buffer_cache(&mut self, bytes: u64) {
        self.buffers = None;
        self.buffers = self.ledger.reserve(bytes).ok();
        let bytes = self.buffers.as_ref().map_or(0, Reservation::bytes);
        // MLX overshoots its limit by the last buffer that it keeps.
        device::limit_buffer_cache(bytes / 2);
        self.published.store(bytes, Ordering::Relaxed);
    }

    pub fn release_buffer_cache(&mut self) {
        self.set_buffer_cache(0);
        self.hold_until = Instant::now() + HOLD_OFF;
    }

    /// Frees MLX's buffer cache and then cache entries, if that can make up the shortfall.
    pub fn shed_for(&mut self, shortfall: Shortfall) {
        let (missing, buffers) =
            (shortfall.needed - shortfall.free, self.published.load(Ordering::Relaxed));
        let experts = self.experts.bytes();
        if missing <= buffers + experts + self.cache.ram_bytes() {
            self.release_buffer_cache();
            self.shed_experts(missing.saturating_sub(buffers));
            self.cache.shed(missing.saturating_sub(buffers + experts));
        }
    }

    pub fn shed_experts(&mut self, bytes: u64) {
        if bytes > 0 && self.experts.bytes() > 0 {
            self.hold_experts_until = Instant::now() + HOLD_OFF;
        }
        self.experts.shed(bytes);
    }

    /// See [`ExpertCache::grow`].
    pub fn grow_expert_cache(&mut self, model: u64, running: &[u64]) {
        if Instant::now() >= self.hold_experts_until {
            self.experts.grow(model, running);
        }
    }

    pub fn clear_stall(&mut self) {
        self.stalled_since = None;
    }

    /// Called while every sequence waits for memory. Frees what it can, and returns `false` once
    /// they have waited too long and one has to be aborted.
    pub fn keep_waiting(&mut self, shortfall: Shortfall) -> bool {
        let stalled = self.stalled_since.get_or_insert_with(Instant::now).elapsed();
        self.release_buffer_cache();
        self.shed_experts(u64::MAX);
        self.cache.shed(u64::MAX);
        let may_free_more =
            self.cache.ram_bytes() > 0 || (self.relief)(shortfall.needed - shortfall.free);
        stalled < if may_free_more { LONGEST_STALL } else { GRACE }
    }
}
