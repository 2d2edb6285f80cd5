//! Holds a reader to its memory limit. macOS does not enforce `setrlimit` for memory.

use std::alloc::{GlobalAlloc, Layout, System};
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicIsize};

/// A reader's exit status when it reaches its limit.
pub(super) const OVER_LIMIT: i32 = 77;

static IS_CAPPED: AtomicBool = AtomicBool::new(false);
static BYTES_LEFT: AtomicIsize = AtomicIsize::new(0);

/// The system's allocator. A program that starts readers makes it its `#[global_allocator]`. It
/// counts only in a reader.
pub struct CappedAllocator;

pub(super) fn cap(bytes: u64) {
    BYTES_LEFT.store(bytes as isize, Relaxed);
    IS_CAPPED.store(true, Relaxed);
}

#[inline(always)]
fn spend(bytes: isize) {
    if IS_CAPPED.load(Relaxed) && BYTES_LEFT.fetch_sub(bytes, Relaxed) < bytes.max(0) {
        // SAFETY: it has no preconditions. Unlike a failed allocation, it leaves no crash report.
        unsafe { libc::_exit(OVER_LIMIT) }
    }
}

// SAFETY: each call goes to the system's allocator unchanged.
unsafe impl GlobalAlloc for CappedAllocator {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        spend(layout.size() as isize);
        // SAFETY: the caller's contract is the same.
        unsafe { System.alloc(layout) }
    }

    unsafe fn alloc_zeroed(&self, layout: Layout) -> *mut u8 {
        spend(layout.size() as isize);
        // SAFETY: the caller's contract is the same.
        unsafe { System.alloc_zeroed(layout) }
    }

    unsafe fn realloc(&self, block: *mut u8, layout: Layout, size: usize) -> *mut u8 {
        spend(size as isize - layout.size() as isize);
        // SAFETY: the caller's contract is the same.
        unsafe { System.realloc(block, layout, size) }
    }

    unsafe fn dealloc(&self, block: *mut u8, layout: Layout) {
        spend(-(layout.size() as isize));
        // SAFETY: the caller's contract is the same.
        unsafe { System.dealloc(block, layout) }
    }
}
