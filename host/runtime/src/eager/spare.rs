//! The storage of the last small tensor to be dropped, kept whole for the next elementwise op.
//!
//! Such ops mostly come in chains, in which each frees what the next needs. A trip through the
//! allocator would be a fifth of their cost.

use std::sync::Arc;

use crossbeam_utils::atomic::AtomicCell;

use crate::Result;
use crate::device::{Queue, Storage};

/// Beyond this, the op's own work outweighs the allocator's.
const MOST_BYTES: usize = 4096;

#[derive(Default)]
pub(super) struct Spare(AtomicCell<Option<Arc<Storage>>>);

impl Spare {
    /// Keeps a storage that the caller is about to drop, if it is then as good as a new one of `queue`.
    #[inline]
    pub(super) fn offer(&self, storage: &Arc<Storage>, queue: &Arc<Queue>) {
        if storage.size <= MOST_BYTES && storage.is_as_new(queue) {
            self.0.store(Some(Arc::clone(storage)));
        }
    }

    /// As [`Storage::new`].
    #[inline(always)]
    pub(super) fn take(&self, queue: &Arc<Queue>, size: usize) -> Result<Arc<Storage>> {
        self.0
            .take()
            .filter(|spare| spare.size == size)
            .map_or_else(|| Storage::new(queue, size), Ok)
    }

    pub(super) fn clear(&self) {
        self.0.store(None);
    }
}
