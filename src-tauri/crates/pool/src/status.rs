//! Memory and the queue, as the window and `/v1/status` show them.

use serde::Serialize;
use tokio::sync::watch;

use crate::{CacheStatus, Decision, DeviceKind, Loan, Notice, Pool, Sample, Tier};

/// Memory counts as short above this share of the ceiling.
const PRESSURE_PERCENT: u64 = 95;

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
    /// Of that, what requests hold: their bodies, KV caches and activations.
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
    /// Layers that it runs for other Macs.
    pub loans: Vec<Loan>,
    pub decisions: Vec<Decision>,
    pub notices: Vec<Notice>,
    /// Those of `--model-dir`.
    pub model_dirs: Vec<String>,
}

/// The most pressing thing that the pool is doing.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Activity {
    Idle,
    Loading,
    Generating,
    Pressure,
}

impl Pool {
    pub fn memory_readings(&self) -> watch::Receiver<MemoryReading> {
        self.shared.readings.subscribe()
    }

    /// Takes a fresh reading.
    pub fn read_memory(&self) -> MemoryReading {
        self.guard.tick();
        let core = self.guard.core();
        let (latest, ceiling) = (core.reading, core.state.capacity().current);
        let reading = MemoryReading {
            mlx_active_bytes: core.mlx.active,
            mlx_cache_bytes: core.mlx.cache,
            mlx_peak_bytes: core.mlx.peak,
            process_bytes: latest.system.footprint,
            system_total_bytes: latest.system.total,
            system_available_bytes: latest.system.available,
            working_set_bytes: latest.system.working_set,
            ceiling_bytes: ceiling.bytes,
            ceiling_source: ceiling.source.into(),
            reserved_bytes: latest.reserved,
            request_bytes: latest
                .reserved
                .saturating_sub(core.state.weight_bytes() + latest.cached),
            caches: self.cache_status(),
        };
        self.shared.readings.send_replace(reading.clone());
        reading
    }

    /// Oldest first.
    pub fn memory_history(&self) -> Vec<Sample> {
        self.guard.history.list()
    }

    /// A sentence, if the pinned models leave no memory for any request.
    pub fn pin_warning(&self) -> Option<String> {
        self.guard.pin_warning(&self.guard.core().state)
    }

    pub fn status(&self) -> Status {
        let (memory, state) = (self.read_memory(), &self.guard.core().state);
        Status {
            device: DeviceKind::current(),
            tier: self.guard.resources().memory.tier.unwrap_or_default(),
            running: state.running(),
            waiting: state.waiting(),
            is_admission_paused: state.is_paused(),
            model_bytes: state.weight_bytes(),
            request_bytes: memory.request_bytes,
            loans: self.loans(),
            decisions: self.notifier().decisions(),
            notices: self.notifier().notices(),
            model_dirs: self
                .shared
                .options
                .model_dirs
                .iter()
                .map(|dir| dir.display().to_string())
                .collect(),
            memory,
        }
    }

    pub fn activity(&self) -> Activity {
        let state = &self.guard.core().state;
        let capacity = state.capacity();
        let is_short = capacity.used > capacity.sustained.bytes / 100 * PRESSURE_PERCENT;
        match () {
            _ if is_short || state.is_paused() => Activity::Pressure,
            _ if state.running() > 0 => Activity::Generating,
            _ if state.models_in_play().iter().any(|key| state.is_busy(key)) => Activity::Loading,
            _ => Activity::Idle,
        }
    }
}
