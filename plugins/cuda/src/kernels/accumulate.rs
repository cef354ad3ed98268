//! A Scatter that combines. Many updates are sorted by index and summed as runs, which takes no
//! atomics, and no longer when they all meet at one target.

use std::mem;

use plugbay_api::{DType, Result};

use super::job::{Job, WARP, div_ceil};
use super::sequence;
use super::view::View;
use crate::modules::catalog::File;
use crate::modules::parameters::{
    Accumulate, BLOCK, CHUNK, COMBINE_ADD, DIGIT_BITS, Indexed, POSITION_BITS, SORT_TILE, Scan,
    Sort,
};

/// One thread applies this many updates in less time than a sort takes to launch.
const FEW_UPDATES: i64 = 64;

pub fn accumulate(job: &Job, dtype: DType, scatter: &Indexed) -> Result<()> {
    let &Indexed { whole, n, count, inner, combination, .. } = scatter;
    let (module, columns) = (File::Accumulate.of(dtype), scatter.items / count);
    if count <= FEW_UPDATES || 2 * columns >= job.resident_threads() {
        return job.launch_loop((module, "by_columns"), columns, scatter);
    }
    let (at_once, chunk) = (count.min(1 << POSITION_BITS), i64::from(CHUNK));
    let sorter = Sorter::new(job, at_once)?;
    let level = |values| job.scratch(columns * div_ceil(values, chunk) * dtype.size() as i64);
    let levels = [level(at_once)?, level(div_ceil(at_once, chunk))?];
    for first in (0..count).step_by(at_once as usize) {
        let entry_count = at_once.min(count - first) as u32;
        let mut runs = Accumulate {
            whole,
            entries: sorter.sort(job, scatter, first, entry_count)?,
            values: View { address: scatter.picked, dtype, ..View::ABSENT }.after(first * inner),
            n,
            inner,
            pitch: count,
            entry_count,
            count: entry_count,
            span: 1,
            combination,
            ..Accumulate::default()
        };
        for carries in levels.into_iter().cycle() {
            let chunks = runs.count.div_ceil(CHUNK);
            runs = Accumulate { carries, chunks, items: columns * i64::from(chunks), ..runs };
            job.launch_loop((module, "by_runs"), runs.items, &runs)?;
            if chunks == 1 {
                break;
            }
            (runs.values, runs.count, runs.pitch) = (carries, chunks, chunks.into());
            runs.span *= CHUNK;
        }
    }
    Ok(())
}

/// The scratch memory of a radix sort.
struct Sorter {
    entries: [u64; 2],
    counts: u64,
    places: u64,
}

impl Sorter {
    fn new(job: &Job, most: i64) -> Result<Self> {
        let table_bytes = (div_ceil(most, SORT_TILE.into()) << DIGIT_BITS) * 4;
        Ok(Self {
            entries: [job.scratch(most * 8)?, job.scratch(most * 8)?],
            counts: job.scratch(table_bytes)?,
            places: job.scratch(table_bytes)?,
        })
    }

    /// Queues the sort of some of a scatter's indices, and gives the address of the entries.
    fn sort(&self, job: &Job, scatter: &Indexed, first: i64, count: u32) -> Result<u64> {
        let &Indexed { n, fault, .. } = scatter;
        let (module, tiles) = (File::Sort.untyped(), count.div_ceil(SORT_TILE));
        let indices = scatter.indices + first as u64 * 8;
        let (mut source, [mut target, mut spare]) = (indices, self.entries);
        let places = Scan {
            x: self.counts,
            y: self.places,
            rows: 1,
            n: i64::from(tiles) << DIGIT_BITS,
            inner: 1,
            combination: COMBINE_ADD,
            exclusive: 1,
            ..Scan::default()
        };
        let threads = i64::from(tiles) * WARP;
        for digit in 0..=n.max(1).ilog2() / DIGIT_BITS {
            let shift = POSITION_BITS + digit * DIGIT_BITS;
            let pass = Sort { source, target, counts: self.counts, fault, n, count, tiles, shift };
            job.launch((module, "count_digits"), threads, BLOCK, &pass)?;
            sequence::scan(job, DType::I32, places)?;
            let pass = Sort { counts: self.places, ..pass };
            job.launch((module, "move_by_digit"), threads, BLOCK, &pass)?;
            source = target;
            mem::swap(&mut target, &mut spare);
        }
        Ok(source)
    }
}
