//! The memory that a node keeps its rearranged weights in. Large weights go on huge pages where the
//! system has them, which saves a fault for each 4 KiB at load, and a TLB miss for each in a run.

use plugbay_api::{Element, Result};

use crate::kernels::{Call, Setup};

const HUGE_PAGE: usize = 2 << 20;

/// How many elements of the memory come before the weights. Those are never touched, so they take
/// only addresses.
fn lead<T>(memory: &[T]) -> usize {
    let is_large = size_of_val(memory) >= HUGE_PAGE;
    if is_large { memory.as_ptr().addr().wrapping_neg() % HUGE_PAGE / size_of::<T>() } else { 0 }
}

/// Allocates the node's weights.
pub fn retain<'a, T: Element>(setup: &Setup<'a>, count: usize) -> Result<&'a mut [T]> {
    let whole_pages = count * size_of::<T>() / HUGE_PAGE;
    let slack = if whole_pages > 0 { HUGE_PAGE / size_of::<T>() } else { 0 };
    let memory = setup.retain(T::DTYPE, count + slack)?.values::<T>()?;
    let lead = lead(memory);
    let weights = &mut memory[lead..][..count];
    #[cfg(target_os = "linux")]
    if whole_pages > 0 {
        // SAFETY: the pages are ours, and the advice changes no content. It may be refused.
        unsafe {
            libc::madvise(weights.as_mut_ptr().cast(), whole_pages * HUGE_PAGE, libc::MADV_HUGEPAGE)
        };
    }
    Ok(weights)
}

/// Memory that starts with the node's weights.
pub fn retained<'a, T: Element>(call: &Call<'a>) -> Result<&'a [T]> {
    let memory = call.retained(0)?.values()?;
    Ok(&memory[lead(memory)..])
}
