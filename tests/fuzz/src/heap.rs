//! Refuses every large allocation, as a machine that is short of memory would. One that an input
//! sizes is then either an error or an abort, which is a finding; and no input is slow for its size.

use std::alloc::{GlobalAlloc, Layout, System};
use std::ptr;

const LARGEST: usize = 3 << 20;

struct Stingy;

#[global_allocator]
static ALLOCATOR: Stingy = Stingy;

fn within(layout: Layout, allocate: impl FnOnce() -> *mut u8) -> *mut u8 {
    if layout.size() > LARGEST { ptr::null_mut() } else { allocate() }
}

// SAFETY: every call either fails or is passed on to the system's allocator.
unsafe impl GlobalAlloc for Stingy {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        // SAFETY: the caller's promise.
        within(layout, || unsafe { System.alloc(layout) })
    }

    unsafe fn alloc_zeroed(&self, layout: Layout) -> *mut u8 {
        // SAFETY: the caller's promise.
        within(layout, || unsafe { System.alloc_zeroed(layout) })
    }

    unsafe fn dealloc(&self, block: *mut u8, layout: Layout) {
        // SAFETY: the caller's promise.
        unsafe { System.dealloc(block, layout) }
    }
}
