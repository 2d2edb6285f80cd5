//! Reads how much memory there is, and keeps the ledger's ceiling up to date.

mod ceiling;
mod decisions;
#[cfg_attr(target_os = "macos", path = "system_macos.rs")]
mod system;
mod watcher;

use std::io;
use std::sync::atomic::{AtomicU64, Ordering};

use parking_lot::Mutex;
use perch_engine::MlxMemory;
use serde::Serialize;
use tokio::sync::watch;

pub use ceiling::Tier;
pub use decisions::Decision;
pub(crate) use decisions::Decisions;

use crate::Pool;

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
}

#[derive(Debug, Clone, Serialize)]
pub struct Status {
    pub memory: MemoryReading,
    pub running: usize,
    pub waiting: usize,
    pub decisions: Vec<Decision>,
}

pub(crate) struct Meter {
    probe: Mutex<system::Probe>,
    /// What the process uses outside MLX: now, and when it last had nothing to do.
    overhead: AtomicU64,
    quiet_overhead: AtomicU64,
    readings: watch::Sender<MemoryReading>,
}

impl Meter {
    pub fn new() -> io::Result<Self> {
        Ok(Self {
            probe: Mutex::new(system::Probe::new()?),
            overhead: AtomicU64::new(0),
            quiet_overhead: AtomicU64::new(0),
            readings: watch::Sender::default(),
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
            let residences = state.slots.values().filter_map(|slot| slot.residence.as_ref());
            (state.is_busy(), residences.map(|residence| residence.bytes()).sum::<u64>())
        };
        let is_quiet = !is_busy && ledger.reserved() <= weights + self.0.engine.cached_bytes();
        let mut probe = meter.probe.lock();
        probe.keep_awake(is_busy);
        if is_quiet {
            probe.trim();
        }
        // MLX may free a buffer while the system is read, which must not pass for overhead.
        let (before, system, mlx) = (MlxMemory::read(), probe.read(), MlxMemory::read());
        let overhead = system
            .footprint
            .saturating_sub((before.active + before.cache).max(mlx.active + mlx.cache));
        meter.overhead.store(overhead, Ordering::Relaxed);
        if is_quiet {
            meter.quiet_overhead.store(overhead, Ordering::Relaxed);
        }
        let settings = self.0.settings.get();
        let limit = self.0.options.memory_limit.or(settings.memory.limit_bytes);
        let ceiling = system.ceiling(settings.memory.tier.unwrap_or_default(), limit);
        ledger.update(ceiling, overhead);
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
        };
        meter.readings.send_replace(reading.clone());
        reading
    }

    pub fn status(&self) -> Status {
        let memory = self.read_memory();
        let state = self.state();
        Status {
            memory,
            running: state.running(),
            waiting: state.queue.len(),
            decisions: self.0.decisions.list(),
        }
    }
}
