//! The storage of the last small tensor to be dropped, kept whole for the next elementwise op.
//!
//! Such ops mostly come in chains, in which each frees what the next needs. A trip through the
//! allocator would be a fifth of their cost.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use crossbeam_utils::atomic::AtomicCell;

use crate::Result;
use crate::device::{Queue, Storage};

/// Beyond this, the op's own work outweighs the allocator's.
const MOST_BYTES: usize = 4096;
/// The allocator is told of this many reuses at a time.
const BATCH: u64 = 256;

#[derive(Default)]
pub(super) struct Spare {
    storage: AtomicCell<Option<Arc<Storage>>>,
    /// Threads may lose each other's counts, which only makes a round longer.
    reuses: AtomicU64,
}

impl Spare {
    /// Keeps a storage that the caller is about to drop, if it is then as good as a new one of `queue`.
    #[inline]
    pub(super) fn offer(&self, storage: &Arc<Storage>, queue: &Arc<Queue>) {
        if storage.size <= MOST_BYTES && storage.is_as_new(queue) {
            self.storage.store(Some(Arc::clone(storage)));
        }
    }

    /// As [`Storage::new`].
    #[inline(always)]
    pub(super) fn take(&self, queue: &Arc<Queue>, size: usize) -> Result<Arc<Storage>> {
        // The thread that offered it may not have let go yet.
        let suits = |spare: &Arc<Storage>| spare.size == size && Arc::strong_count(spare) == 1;
        let Some(spare) = self.storage.take().filter(suits) else {
            return Storage::new(queue, size);
        };
        let reuses = self.reuses.load(Relaxed) + 1;
        self.reuses.store(reuses, Relaxed);
        if reuses.is_multiple_of(BATCH) {
            queue.note_reuses(BATCH);
        }
        Ok(spare)
    }

    pub(super) fn clear(&self) {
        self.storage.store(None);
    }
}
