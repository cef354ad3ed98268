//! Working memory for one task. It is kept between tasks, so that it is already in that core's cache
//! and its pages are not mapped afresh for every call.
//!
//! Each thread keeps a small one. The large ones are in a pool, from which they can be freed while
//! the threads that used them sleep.

use std::cell::Cell;
use std::sync::{Mutex, MutexGuard};
use std::{hint, mem};

use bytemuck::Pod;

/// A cache line, which working memory starts on.
const ALIGNMENT: usize = 64;
/// The most bytes that a thread keeps, and that one in the pool may have.
const SMALL: usize = 1 << 20;
const LARGE: usize = 8 << 20;
/// A large one is freed if it stays idle while one thread does this many small tasks.
const PATIENCE: u32 = 1 << 12;

thread_local! {
    static MEMORY: Cell<Vec<u64>> = const { Cell::new(Vec::new()) };
    static TASKS: Cell<u32> = const { Cell::new(0) };
}

static POOL: Mutex<Vec<Large>> = Mutex::new(Vec::new());

struct Large {
    memory: Vec<u64>,
    /// The thread that used it last.
    user: usize,
    /// The threads that have found it idle, each of which looks once in [`PATIENCE`] tasks.
    seen_idle_by: Vec<usize>,
}

impl Drop for Large {
    /// The allocator would keep the pages.
    fn drop(&mut self) {
        const UNIT: usize = 64 << 10;
        let start = self.memory.as_mut_ptr().cast::<u8>();
        let skipped = start.addr().wrapping_neg() % UNIT;
        let whole = size_of_val(&self.memory[..]).saturating_sub(skipped) / UNIT * UNIT;
        if whole > 0 {
            // SAFETY: the pages lie in the memory, whose content is not needed.
            unsafe { libc::madvise(start.add(skipped).cast(), whole, libc::MADV_DONTNEED) };
        }
    }
}

/// Never waits for long: after a fork, the lock may be held for ever.
fn pool() -> Option<MutexGuard<'static, Vec<Large>>> {
    (0..256).find_map(|_| POOL.try_lock().inspect_err(|_| hint::spin_loop()).ok())
}

fn this_thread() -> usize {
    TASKS.with(|tasks| std::ptr::from_ref(tasks).addr())
}

/// Held by a node whose tasks may need large workspaces. Dropping it frees the idle ones.
pub struct Lease;

impl Drop for Lease {
    fn drop(&mut self) {
        let idle = pool().map(|mut pool| mem::take(&mut *pool));
        drop(idle);
    }
}

/// Lends `body` this many elements, with any content.
pub fn with_workspace<T: Pod, R>(count: usize, body: impl FnOnce(&mut [T]) -> R) -> R {
    let mut memory = borrow((count * size_of::<T>() + ALIGNMENT).div_ceil(8));
    let skip = memory.as_ptr().addr().wrapping_neg() % ALIGNMENT / 8;
    let result = body(&mut bytemuck::cast_slice_mut(&mut memory[skip..])[..count]);
    give_back(memory);
    result
}

fn borrow(words: usize) -> Vec<u64> {
    let kept = match words * 8 {
        ..=SMALL => MEMORY.try_with(Cell::take).ok(),
        bytes if bytes > LARGE => None,
        _ => pool().and_then(|mut pool| {
            let own = pool.iter().position(|large| large.user == this_thread());
            let index = own.or(pool.len().checked_sub(1))?;
            Some(mem::take(&mut pool.swap_remove(index).memory))
        }),
    };
    kept.filter(|memory| memory.len() >= words).unwrap_or_else(|| vec![0; words])
}

fn give_back(memory: Vec<u64>) {
    let bytes = size_of_val(&memory[..]);
    if bytes > SMALL {
        let large = Large { memory, user: this_thread(), seen_idle_by: Vec::new() };
        if let Some(mut pool) = pool().filter(|_| bytes <= LARGE) {
            pool.push(large);
        }
        return;
    }
    // A thread that is ending has nowhere to keep it.
    _ = MEMORY.try_with(|kept| kept.set(memory));
    if TASKS.replace((TASKS.get() + 1) % PATIENCE) == 0 {
        let is_stale = |large: &mut Large| {
            let seen = large.seen_idle_by.contains(&this_thread());
            large.seen_idle_by.push(this_thread());
            seen
        };
        let stale = pool().map(|mut pool| pool.extract_if(.., is_stale).collect::<Vec<_>>());
        drop(stale);
    }
}
