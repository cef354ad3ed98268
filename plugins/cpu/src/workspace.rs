//! Working memory for one task. Each thread keeps its own, so that it is already in that core's
//! cache and its pages are not mapped afresh for every call.

use std::cell::Cell;

use bytemuck::Pod;

/// A cache line, which working memory starts on.
const ALIGNMENT: usize = 64;
/// The most bytes that a thread keeps between tasks.
const KEPT: usize = 8 << 20;

thread_local!(static MEMORY: Cell<Vec<u64>> = const { Cell::new(Vec::new()) });

/// Lends `body` this many elements, with any content.
pub fn with_workspace<T: Pod, R>(count: usize, body: impl FnOnce(&mut [T]) -> R) -> R {
    let words = (count * size_of::<T>() + ALIGNMENT).div_ceil(8);
    let mut memory = MEMORY.try_with(Cell::take).unwrap_or_default();
    if memory.len() < words {
        memory = vec![0; words];
    }
    let skip = memory.as_ptr().addr().wrapping_neg() % ALIGNMENT / 8;
    let result = body(&mut bytemuck::cast_slice_mut(&mut memory[skip..])[..count]);
    if memory.len() * 8 <= KEPT {
        // A thread that is ending has nowhere to keep it.
        _ = MEMORY.try_with(|kept| kept.set(memory));
    }
    result
}
