//! An allocator that counts. The count is the whole process's, so the tests take turns.

use std::alloc::{GlobalAlloc, Layout, System};
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::sync::{Mutex, MutexGuard, PoisonError};

static LIVE: AtomicU64 = AtomicU64::new(0);
static PEAK: AtomicU64 = AtomicU64::new(0);

struct Counting;

#[global_allocator]
static ALLOCATOR: Counting = Counting;

/// With `malloc`'s header and rounding.
fn block(size: usize) -> u64 {
    (size + 8).next_multiple_of(16).max(32) as u64
}

fn grow(size: usize) {
    let live = LIVE.fetch_add(block(size), Relaxed) + block(size);
    PEAK.fetch_max(live, Relaxed);
    // An estimate that misses an explosion must fail the tests, and not the machine.
    if live > 2 << 30 {
        std::process::abort();
    }
}

// SAFETY: every call goes to the system's allocator unchanged.
unsafe impl GlobalAlloc for Counting {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        grow(layout.size());
        // SAFETY: the caller keeps the same contract.
        unsafe { System.alloc(layout) }
    }

    unsafe fn dealloc(&self, pointer: *mut u8, layout: Layout) {
        LIVE.fetch_sub(block(layout.size()), Relaxed);
        // SAFETY: the caller keeps the same contract.
        unsafe { System.dealloc(pointer, layout) }
    }

    unsafe fn realloc(&self, pointer: *mut u8, layout: Layout, size: usize) -> *mut u8 {
        LIVE.fetch_sub(block(layout.size()), Relaxed);
        grow(size);
        // SAFETY: the caller keeps the same contract.
        unsafe { System.realloc(pointer, layout, size) }
    }
}

/// Held for the whole of a test.
pub fn take_turn() -> MutexGuard<'static, ()> {
    static TURN: Mutex<()> = Mutex::new(());
    TURN.lock().unwrap_or_else(PoisonError::into_inner)
}

/// Measures from when it is made.
pub struct Meter(u64);

impl Meter {
    pub fn start() -> Self {
        let live = LIVE.load(Relaxed);
        PEAK.store(live, Relaxed);
        Self(live)
    }

    pub fn peak(&self) -> u64 {
        PEAK.load(Relaxed).saturating_sub(self.0)
    }

    /// Forgets the peak, but not what is still allocated.
    pub fn forget_peak(&self) {
        PEAK.store(LIVE.load(Relaxed), Relaxed);
    }
}
