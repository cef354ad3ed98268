//! Counts the bytes that this process's Rust code has allocated. Shared libraries are not counted.

use std::alloc::{GlobalAlloc, Layout, System};
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

static LIVE: AtomicUsize = AtomicUsize::new(0);
static PEAK: AtomicUsize = AtomicUsize::new(0);

struct Counting;

#[global_allocator]
static ALLOCATOR: Counting = Counting;

fn count(block: *mut u8, layout: Layout) -> *mut u8 {
    if !block.is_null() {
        PEAK.fetch_max(LIVE.fetch_add(layout.size(), Relaxed) + layout.size(), Relaxed);
    }
    block
}

// SAFETY: every call is passed on to the system's allocator.
unsafe impl GlobalAlloc for Counting {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        // SAFETY: the caller's promise.
        count(unsafe { System.alloc(layout) }, layout)
    }

    unsafe fn alloc_zeroed(&self, layout: Layout) -> *mut u8 {
        // SAFETY: the caller's promise.
        count(unsafe { System.alloc_zeroed(layout) }, layout)
    }

    unsafe fn dealloc(&self, block: *mut u8, layout: Layout) {
        LIVE.fetch_sub(layout.size(), Relaxed);
        // SAFETY: the caller's promise.
        unsafe { System.dealloc(block, layout) }
    }
}

/// The bytes that are allocated now.
pub fn live() -> usize {
    LIVE.load(Relaxed)
}

/// What `work` gives, the most MiB that it added at any time, and those that it left. Use it in a
/// process of the test's own.
pub fn measure<T>(work: impl FnOnce() -> T) -> (T, usize, usize) {
    let before = live();
    PEAK.store(before, Relaxed);
    let result = work();
    let added = |count: &AtomicUsize| count.load(Relaxed).saturating_sub(before) >> 20;
    (result, added(&PEAK), added(&LIVE))
}
