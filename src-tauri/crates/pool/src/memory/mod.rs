//! Reads how much memory there is, and keeps the ledger's ceiling up to date.

mod caches;
mod ceiling;
mod decisions;
mod history;
#[cfg_attr(target_os = "macos", path = "system_macos.rs")]
mod system;
mod watcher;

use std::io;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};

use parking_lot::Mutex;
use perch_engine::MlxMemory;
use perch_models::DeviceKind;
use serde::Serialize;
use tokio::sync::watch;

pub(crate) use caches::Tally;
pub use caches::{CacheKind, CacheSettings, CacheStatus};
pub use ceiling::Tier;
pub use decisions::Decision;
pub(crate) use decisions::Decisions;
pub use history::Sample;

use crate::{Notice, Pool};

/// For what the process takes between two readings and nothing estimates: stacks, code as it is
/// paged in, connections.
const UNCOUNTED_BYTES: u64 = 24 << 20;

#[derive(Debug, Clone, Default, PartialEq, Serialize, specta::Type)]
pub struct MemoryReading {
    pub mlx_active_bytes: u64,
    pub mlx_cache_bytes: u64,
    pub mlx_peak_bytes: u64,
    /// The whole process, with MLX's bytes inside it.
    pub process_bytes: u64,
    pub system_total_bytes: u64,
    pub system_available_bytes: u64,
    /// Metal's recommended working set, on macOS.
    pub working_set_bytes: Option<u64>,
    pub ceiling_bytes: u64,
    /// Which limit binds.
    pub ceiling_source: String,
    pub reserved_bytes: u64,
    /// Of that, the keys, values and working memory of running requests.
    pub request_bytes: u64,
    pub caches: CacheStatus,
}

#[derive(Debug, Clone, Serialize)]
pub struct Status {
    pub device: DeviceKind,
    pub memory: MemoryReading,
    pub tier: Tier,
    pub running: usize,
    pub waiting: usize,
    pub is_admission_paused: bool,
    /// What is reserved for weights, and for all else but the caches.
    pub model_bytes: u64,
    pub request_bytes: u64,
    pub decisions: Vec<Decision>,
    pub notices: Vec<Notice>,
}

pub(crate) struct Meter {
    probe: Mutex<system::Probe>,
    pub is_paused: AtomicBool,
    /// What the process uses outside MLX and the caches: now, and when it last had nothing to do.
    overhead: AtomicU64,
    quiet_overhead: AtomicU64,
    readings: watch::Sender<MemoryReading>,
    history: history::History,
}

impl Meter {
    pub fn new() -> io::Result<Self> {
        Ok(Self {
            probe: Mutex::new(system::Probe::new()?),
            is_paused: AtomicBool::new(false),
            overhead: AtomicU64::new(0),
            quiet_overhead: AtomicU64::new(0),
            readings: watch::Sender::default(),
            history: history::History::default(),
        })
    }

    pub fn working_set(&self) -> Option<u64> {
        self.probe.lock().read().working_set
    }

    /// The part of the overhead that will go when the work in flight is over.
    pub fn passing_overhead(&self) -> u64 {
        self.overhead
            .load(Ordering::Relaxed)
            .saturating_sub(self.quiet_overhead.load(Ordering::Relaxed))
    }
}

impl Pool {
    pub fn memory_readings(&self) -> watch::Receiver<MemoryReading> {
        self.0.meter.readings.subscribe()
    }

    /// Takes a reading, and tells the ledger.
    pub fn read_memory(&self) -> MemoryReading {
        let (meter, ledger) = (&self.0.meter, &self.0.ledger);
        let (is_busy, weights) = {
            let state = self.state();
            (state.is_busy(), state.model_bytes())
        };
        let is_quiet = !is_busy && ledger.reserved() <= weights + self.sheddable_bytes();
        let mut probe = meter.probe.lock();
        probe.keep_awake(is_busy);
        if is_quiet {
            probe.trim();
        }
        // A buffer may be freed while the system is read, and must not pass for overhead.
        let accounted = |mlx: MlxMemory| mlx.active + mlx.cache + self.0.cache.entry_bytes();
        let (before, system, mlx) = (accounted(MlxMemory::read()), probe.read(), MlxMemory::read());
        let overhead = system.footprint.saturating_sub(before.max(accounted(mlx)));
        meter.overhead.store(overhead, Ordering::Relaxed);
        if is_quiet {
            meter.quiet_overhead.store(overhead, Ordering::Relaxed);
        }
        let (flags, stored) = (self.0.options.resources, self.resource_settings());
        let limit = flags.memory.limit_bytes.or(stored.memory.limit_bytes);
        let ceiling = system.ceiling(self.tier(), limit);
        // MLX counts a buffer before its pages are touched, which hides overhead for a while.
        let steady = overhead.max(meter.quiet_overhead.load(Ordering::Relaxed));
        ledger.update(ceiling, steady + perch_engine::working_bytes() + UNCOUNTED_BYTES);
        let memory = [limit, system.group_limit].into_iter().flatten().fold(system.total, u64::min);
        self.0.cache.set_budgets(flags.cache.budgets(stored.cache, memory));
        let reading = MemoryReading {
            mlx_active_bytes: mlx.active,
            mlx_cache_bytes: mlx.cache,
            mlx_peak_bytes: mlx.peak,
            process_bytes: system.footprint,
            system_total_bytes: system.total,
            system_available_bytes: system.available,
            working_set_bytes: system.working_set,
            ceiling_bytes: ceiling.bytes,
            ceiling_source: ceiling.source.into(),
            reserved_bytes: ledger.reserved(),
            request_bytes: ledger.reserved().saturating_sub(weights + self.sheddable_bytes()),
            caches: self.cache_status(),
        };
        meter.readings.send_replace(reading.clone());
        reading
    }

    fn tier(&self) -> Tier {
        self.0
            .options
            .resources
            .memory
            .tier
            .or(self.resource_settings().memory.tier)
            .unwrap_or_default()
    }

    /// Oldest first.
    pub fn memory_history(&self) -> Vec<Sample> {
        self.0.meter.history.list()
    }

    /// Newest first.
    pub fn decisions(&self) -> Vec<Decision> {
        self.0.decisions.list()
    }

    pub fn status(&self) -> Status {
        let memory = self.read_memory();
        let state = self.state();
        Status {
            device: DeviceKind::current(),
            memory,
            tier: self.tier(),
            running: state.running(),
            waiting: state.queue.len(),
            is_admission_paused: self.0.meter.is_paused.load(Ordering::Relaxed),
            model_bytes: state.model_bytes(),
            request_bytes: self
                .0
                .ledger
                .reserved()
                .saturating_sub(state.model_bytes() + self.sheddable_bytes()),
            decisions: self.decisions(),
            notices: self.notices(),
        }
    }
}
