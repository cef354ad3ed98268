//! What a plan has worked out for the input shapes that it saw last.

use std::collections::VecDeque;
use std::sync::Arc;

use parking_lot::Mutex;

use crate::executor::ShapeConstants;
use crate::plugin::PerProcess;

const MOST_SHAPES: usize = 32;
/// Masks and the like follow from shapes alone, and can be large.
const MOST_BYTES: usize = 64 << 20;
/// Of the entries that so many runs have not used, only small ones stay.
const MOST_IDLE_RUNS: u64 = 64;
const SMALL: usize = 64 << 10;

#[derive(Default)]
pub(super) struct ShapeCache(PerProcess<Mutex<State>>);

#[derive(Default)]
struct State {
    /// The most recently used first.
    entries: VecDeque<Entry>,
    runs: u64,
}

struct Entry {
    shapes: Vec<i64>,
    memo: Arc<ShapeConstants>,
    bytes: usize,
    /// The last run that used it.
    run: u64,
}

impl ShapeCache {
    /// Called once for each run.
    pub(super) fn get(&self, shapes: &[i64]) -> Option<Arc<ShapeConstants>> {
        let mut state = self.0.get().lock();
        state.runs += 1;
        let State { entries, runs } = &mut *state;
        let position = entries.iter().position(|entry| entry.shapes == shapes);
        let found = position
            .and_then(|position| entries.remove(position))
            .map(|entry| Arc::clone(&entries.push_front_mut(Entry { run: *runs, ..entry }).memo));
        let is_stale = |entry: &Entry| entry.bytes > SMALL && entry.run + MOST_IDLE_RUNS < *runs;
        let evicted = entries.iter().position(is_stale).and_then(|stale| entries.remove(stale));
        drop(state);
        drop(evicted);
        found
    }

    pub(super) fn insert(&self, shapes: Vec<i64>, bytes: usize, memo: ShapeConstants) {
        if bytes > MOST_BYTES {
            return;
        }
        let mut state = self.0.get().lock();
        let State { entries, runs } = &mut *state;
        entries.push_front(Entry { shapes, memo: Arc::new(memo), bytes, run: *runs });
        let totals = entries.iter().scan(0, |total, entry| {
            *total += entry.bytes;
            Some(*total)
        });
        let kept = totals.take_while(|&total| total <= MOST_BYTES).take(MOST_SHAPES).count();
        let evicted = entries.split_off(kept);
        // Freeing memory can call a plugin, which must not happen under the lock.
        drop(state);
        drop(evicted);
    }
}
