//! Memory as Linux reports it.

use std::io;
use std::time::Duration;

use perch_residency::SystemReading;
use sysinfo::{Pid, ProcessRefreshKind, ProcessesToUpdate, System};

/// Linux's figures are current.
pub(super) const LAG: Duration = Duration::ZERO;

/// Blocks of this size or more go back to the system as soon as they are freed. OpenBLAS takes half
/// as much for every product, which must not cost a system call.
#[cfg(target_env = "gnu")]
const MAPPED_BLOCK_BYTES: i32 = 1 << 20;
/// A heap may keep this much that is free. With less, each step unmaps and maps its graph again.
#[cfg(target_env = "gnu")]
const SPARE_HEAP_BYTES: i32 = 8 << 20;

pub(super) struct Probe {
    system: System,
    pid: Pid,
}

impl Probe {
    pub fn new() -> io::Result<Self> {
        // Left alone, glibc raises its threshold to 32 MB and keeps freed tensors in its heaps.
        #[cfg(target_env = "gnu")]
        // SAFETY: `mallopt` takes two integers, and may be called at any time.
        unsafe {
            libc::mallopt(libc::M_MMAP_THRESHOLD, MAPPED_BLOCK_BYTES);
            libc::mallopt(libc::M_TRIM_THRESHOLD, SPARE_HEAP_BYTES);
        }
        Ok(Self {
            system: System::new().map_err(io::Error::other)?,
            pid: Pid::from_u32(std::process::id()),
        })
    }

    pub fn read(&mut self) -> SystemReading {
        self.system.refresh_memory();
        let wanted = ProcessRefreshKind::nothing().with_memory().without_tasks();
        self.system.refresh_processes_specifics(
            ProcessesToUpdate::Some(&[self.pid]),
            false,
            wanted,
        );
        let (total, process) = (self.system.total_memory(), self.system.process(self.pid));
        let group = process
            .and_then(|process| process.cgroup_limits())
            .filter(|group| group.total_memory < total);
        // A group's page cache is given up on demand, so only its anonymous memory counts as taken.
        let free_in_group =
            group.as_ref().map_or(u64::MAX, |group| group.total_memory.saturating_sub(group.rss));
        SystemReading {
            footprint: process.map_or(0, |process| process.memory()),
            total,
            available: self.system.available_memory().min(free_in_group),
            working_set: None,
            group_limit: group.map(|group| group.total_memory),
            is_critical: false,
        }
    }

    /// Linux throttles no program for lacking a window.
    pub fn keep_awake(&mut self, _is_busy: bool) {}

    /// Hands freed heap pages back to the system.
    pub fn trim(&self) {
        #[cfg(target_env = "gnu")]
        // SAFETY: `malloc_trim` only releases pages that nothing uses.
        unsafe {
            libc::malloc_trim(0);
        }
    }
}
