//! What the engine can give up when a step does not fit, in the order that it does.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::{Duration, Instant};

use perch_cache::Cache;
use perch_ledger::{Ledger, MIB, Reservation, Shortfall};
use perch_models::DeviceKind;

use crate::{MlxMemory, device};

/// What is set aside for freed buffers that MLX keeps for reuse, unless a step needs more.
const BUFFER_BYTES: u64 = 256 * MIB;
const BUFFER_STEP_BYTES: u64 = 16 * MIB;
/// After giving the buffers up, time for whoever needed the memory to take it.
const HOLD_OFF: Duration = Duration::from_secs(1);
/// How long a stall may last: with no help in sight, and with some.
const GRACE: Duration = Duration::from_secs(1);
const LONGEST_STALL: Duration = Duration::from_secs(30);

/// Asked, on the engine's thread, to free this many bytes. Says whether it is worth waiting.
pub type Relief = Box<dyn Fn(u64) -> bool + Send>;

pub(crate) struct Headroom {
    ledger: Ledger,
    pub cache: Cache,
    relief: Relief,
    buffers: Option<Reservation>,
    /// The size of `buffers`, for other threads.
    published: Arc<AtomicU64>,
    hold_until: Instant,
    stalled_since: Option<Instant>,
}

impl Headroom {
    pub fn new(ledger: Ledger, cache: Cache, relief: Relief, published: Arc<AtomicU64>) -> Self {
        Self {
            ledger,
            cache,
            relief,
            buffers: None,
            published,
            hold_until: Instant::now(),
            stalled_since: None,
        }
    }

    /// Lets MLX keep buffers in half of the memory that nothing else has reserved. On Metal a fresh
    /// buffer is dear, so that may cover all the `temporaries` of a step, for each layer to reuse.
    pub fn tend(&mut self, temporaries: u64) {
        let most = BUFFER_BYTES.max(4 * temporaries * u64::from(DeviceKind::current().is_metal()));
        let held = self.published.load(Ordering::Relaxed);
        let affordable =
            ((held + self.ledger.free()) / 2).min(most) / BUFFER_STEP_BYTES * BUFFER_STEP_BYTES;
        if affordable > held && Instant::now() >= self.hold_until {
            self.set_buffers(affordable);
        } else if MlxMemory::read().cache > held {
            device::drop_buffer_cache();
        }
    }

    pub fn set_buffers(&mut self, bytes: u64) {
        self.buffers = None;
        self.buffers = self.ledger.reserve(bytes).ok();
        let bytes = self.buffers.as_ref().map_or(0, Reservation::bytes);
        // MLX overshoots its limit by the last buffer that it keeps.
        device::limit_buffer_cache(bytes / 2);
        self.published.store(bytes, Ordering::Relaxed);
    }

    pub fn give_up_buffers(&mut self) {
        self.set_buffers(0);
        self.hold_until = Instant::now() + HOLD_OFF;
    }

    /// Gives up MLX's buffers and then cache entries, if that can make up the shortfall.
    pub fn shed_for(&mut self, shortfall: Shortfall) {
        let (lack, buffers) =
            (shortfall.needed - shortfall.free, self.published.load(Ordering::Relaxed));
        if lack <= buffers + self.cache.ram_bytes() {
            self.give_up_buffers();
            self.cache.shed(lack.saturating_sub(buffers));
        }
    }

    pub fn moved(&mut self) {
        self.stalled_since = None;
    }

    /// No sequence can move. `false` once there is no more hope, and one has to make way.
    pub fn endure(&mut self, shortfall: Shortfall) -> bool {
        let stalled = self.stalled_since.get_or_insert_with(Instant::now).elapsed();
        self.give_up_buffers();
        self.cache.shed(u64::MAX);
        let has_hope =
            self.cache.ram_bytes() > 0 || (self.relief)(shortfall.needed - shortfall.free);
        stalled < if has_hope { LONGEST_STALL } else { GRACE }
    }
}
