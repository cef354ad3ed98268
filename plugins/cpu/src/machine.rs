//! What a kernel computes with, and how it shares work among the host's threads.

use std::ops::Range;

use plugbay_api::Host;

use crate::disjoint::Disjoint;
use crate::simd::Simd;

/// The least work that is worth a task, where 1 is the cost of adding two floats in cache. It is a
/// few microseconds, which is what handing work to another thread takes.
pub const TASK_COST: usize = 1 << 15;

/// More tasks than threads, so that a thread that starts late does not hold the others up.
const TASKS_PER_THREAD: usize = 4;
/// Where a task costs next to nothing to set up, shorter ones let the threads end closer together.
const SHORT_TASKS_PER_THREAD: usize = 64;

/// The host's thread pool, or a test's.
pub trait Pool: Sync {
    fn threads(&self) -> usize;

    /// Calls `task` once for each index below `count`, and returns when all have finished.
    fn run(&self, count: usize, task: &(dyn Fn(usize) + Sync));
}

impl Pool for Host {
    fn threads(&self) -> usize {
        self.thread_count()
    }

    fn run(&self, count: usize, task: &(dyn Fn(usize) + Sync)) {
        self.parallel_for(count, task);
    }
}

/// Passed by reference: copying one that was just built stalls the CPU for longer than a small
/// op takes.
pub struct Machine<'a> {
    pub simd: Simd,
    pub pool: &'a dyn Pool,
}

/// No threads but the caller's.
struct Alone;

impl Pool for Alone {
    fn threads(&self) -> usize {
        1
    }

    fn run(&self, count: usize, task: &(dyn Fn(usize) + Sync)) {
        (0..count).for_each(task);
    }
}

impl Machine<'_> {
    /// For work within one task.
    pub fn alone(&self) -> Machine<'static> {
        Machine { simd: self.simd, pool: &Alone }
    }

    /// How many tasks to cut this much work into. Small work is one, and does not touch the pool.
    pub fn task_count(&self, cost: usize) -> usize {
        self.tasks_up_to(TASKS_PER_THREAD, cost)
    }

    fn tasks_up_to(&self, each: usize, cost: usize) -> usize {
        if cost < 2 * TASK_COST {
            return 1;
        }
        match self.pool.threads() {
            0 | 1 => 1,
            threads => match (cost / TASK_COST).min(threads * each) {
                tasks if tasks > threads => tasks - tasks % threads,
                tasks => tasks,
            },
        }
    }

    /// The most tasks that are under way together when this much work on `count` items is shared out.
    pub fn tasks_at_once(&self, count: usize, cost: usize) -> usize {
        match self.task_count(cost).min(count) {
            ..=1 => 1,
            tasks => tasks.min(self.pool.threads()),
        }
    }

    /// Calls `task` with disjoint, non-empty ranges that cover `0..count`. `cost` is of the whole.
    pub fn for_ranges(&self, count: usize, cost: usize, task: &(dyn Fn(Range<usize>) + Sync)) {
        self.run(count, self.task_count(cost), task);
    }

    /// As [`Self::for_ranges`], with more and shorter ranges.
    pub fn for_short_ranges(
        &self,
        count: usize,
        cost: usize,
        task: &(dyn Fn(Range<usize>) + Sync),
    ) {
        self.run(count, self.tasks_up_to(SHORT_TASKS_PER_THREAD, cost), task);
    }

    fn run(&self, count: usize, tasks: usize, task: &(dyn Fn(Range<usize>) + Sync)) {
        match tasks.min(count) {
            0 => {}
            1 => task(0..count),
            tasks => self.pool.run(tasks, &|index| task(share(count, tasks, index))),
        }
    }

    /// Cuts `output` between rows of `row` elements, and calls `task` with each part and the index
    /// of its first row. `cost` is of the whole.
    pub fn for_rows<T: Send>(
        &self,
        output: &mut [T],
        row: usize,
        cost: usize,
        task: &(dyn Fn(usize, &mut [T]) + Sync),
    ) {
        let rows = output.len().checked_div(row).unwrap_or(0);
        let output = Disjoint::new(output);
        self.for_ranges(rows, cost, &|rows| {
            // SAFETY: the ranges are disjoint.
            task(rows.start, unsafe { output.slice(rows.start * row, rows.len() * row) });
        });
    }
}

/// Part `index` of `0..count` cut into `parts` whose sizes differ by at most one.
pub fn share(count: usize, parts: usize, index: usize) -> Range<usize> {
    let start = |index: usize| count / parts * index + index.min(count % parts);
    start(index)..start(index + 1)
}

/// Part `index` of `0..count`, cut into `parts` at multiples of `unit`.
pub fn share_in_units(count: usize, unit: usize, parts: usize, index: usize) -> Range<usize> {
    let units = share(count.div_ceil(unit), parts, index);
    units.start * unit..count.min(units.end * unit)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::testing::machines;

    #[test]
    fn every_row_is_visited_once() {
        for machine in machines() {
            for rows in [0, 1, 2, 7, 100] {
                let mut output = vec![0; rows * 3];
                machine.for_rows(&mut output, 3, usize::MAX, &|first, part| {
                    part.iter_mut().zip(first * 3..).for_each(|(y, index)| *y += index + 1);
                });
                assert!(output.into_iter().eq(1..=rows * 3));
            }
        }
    }

    #[test]
    fn small_work_does_not_touch_the_pool() {
        struct Untouchable;
        impl Pool for Untouchable {
            fn threads(&self) -> usize {
                panic!("the pool was asked")
            }
            fn run(&self, _: usize, _: &(dyn Fn(usize) + Sync)) {
                panic!("the pool was used")
            }
        }
        let machine = &Machine { simd: Simd::best(), pool: &Untouchable };
        machine.for_ranges(1000, 1000, &|range| assert_eq!(range, 0..1000));
    }
}
