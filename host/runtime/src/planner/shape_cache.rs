//! What a plan has worked out for the input shapes that it saw last.

use std::collections::VecDeque;
use std::sync::Arc;

use parking_lot::Mutex;

use crate::dispatch::Memo;
use crate::plugin::PerProcess;

const MOST_SHAPES: usize = 32;
/// Masks and the like follow from shapes alone, and can be large.
const MOST_BYTES: usize = 64 << 20;

/// The most recently used first.
#[derive(Default)]
pub(super) struct ShapeCache(PerProcess<Mutex<VecDeque<Entry>>>);

struct Entry {
    shapes: Vec<i64>,
    memo: Arc<Memo>,
    bytes: usize,
}

impl ShapeCache {
    pub(super) fn get(&self, shapes: &[i64]) -> Option<Arc<Memo>> {
        let mut entries = self.0.get().lock();
        let position = entries.iter().position(|entry| entry.shapes == shapes)?;
        let entry = entries.remove(position)?;
        Some(Arc::clone(&entries.push_front_mut(entry).memo))
    }

    pub(super) fn insert(&self, shapes: Vec<i64>, memo: Memo) {
        let bytes = memo.bytes();
        if bytes > MOST_BYTES {
            return;
        }
        let mut entries = self.0.get().lock();
        entries.push_front(Entry { shapes, memo: Arc::new(memo), bytes });
        let totals = entries.iter().scan(0, |total, entry| {
            *total += entry.bytes;
            Some(*total)
        });
        let kept = totals.take_while(|&total| total <= MOST_BYTES).take(MOST_SHAPES).count();
        let evicted = entries.split_off(kept);
        // Freeing memory can call a plugin, which must not happen under the lock.
        drop(entries);
        drop(evicted);
    }
}
