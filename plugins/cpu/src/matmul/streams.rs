//! How a product with few rows goes through its panels. Its time is that of reading them, and a core
//! reads several streams from memory a third faster than one.

use std::array::from_fn;
use std::ops::Range;

use super::CACHE_LINE;
use crate::machine::{Machine, share};

/// How many panels are read side by side.
pub const STREAMS: usize = 4;
/// How far ahead of each stream its bytes are asked for. It has to cover the wait for a busy memory
/// and for a page's address, and all the streams' leads stay in the L1 cache.
pub const LEAD: usize = 3072;
/// Streams take a while to gather speed, so a thread gets a further task only for this many bytes.
const TASK_BYTES: usize = 1 << 20;

/// Shares out the panels, which come to `bytes`. `cost` is of the whole.
pub fn share_panels(
    machine: &Machine,
    panels: usize,
    [bytes, cost]: [usize; 2],
    task: &(dyn Fn(Range<usize>) + Sync),
) {
    let most = machine.task_count(cost).min(panels);
    if most <= 1 {
        return task(0..panels);
    }
    let threads = machine.pool.threads();
    let tasks = most.min((bytes / TASK_BYTES / threads).max(1) * threads);
    machine.pool.run(tasks, &|index| task(share(panels, tasks, index)));
}

/// The panels in groups, and how many each group has. Its other places repeat its last. Each panel
/// follows in memory the one that had its place in the group before.
#[inline(always)]
pub fn abreast(panels: Range<usize>) -> impl Iterator<Item = ([usize; STREAMS], usize)> {
    let turns = panels.len().div_ceil(STREAMS);
    (0..turns).map(move |turn| {
        let count = (panels.len() - turn).div_ceil(turns);
        (from_fn(|place| panels.start + turn + place.min(count - 1) * turns), count)
    })
}

/// Asks for the first bytes of some streams, which reading ahead passes over.
pub fn start_streams(starts: &[*const u8]) {
    for behind in (1..=LEAD / CACHE_LINE).rev().map(|lines| lines * CACHE_LINE) {
        starts.iter().for_each(|start| read_ahead(start.wrapping_sub(behind)));
    }
}

/// Asks for the cache line that a stream will soon come to.
#[inline(always)]
pub fn read_ahead(position: *const u8) {
    let address = position.wrapping_add(LEAD);
    // SAFETY: a prefetch cannot fault.
    #[cfg(target_arch = "x86_64")]
    unsafe {
        std::arch::x86_64::_mm_prefetch::<{ std::arch::x86_64::_MM_HINT_T0 }>(address.cast());
    }
    #[cfg(not(target_arch = "x86_64"))]
    let _ = address;
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_panel_is_in_one_group() {
        for end in 3..40 {
            let groups = abreast(3..end).flat_map(|(group, count)| group.into_iter().take(count));
            let mut seen: Vec<_> = groups.collect();
            seen.sort_unstable();
            assert!(seen.into_iter().eq(3..end));
        }
    }
}
