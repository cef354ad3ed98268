//! Who beside the runtime can reach a storage's memory, and whether a write by them would do harm.
//!
//! Another library may write to whatever it is lent: PyTorch ignores DLPack's read-only flag, and
//! NumPy's. So memory that the runtime relies on is never lent, and whatever keeps a tensor's values
//! takes a copy of memory that another library can reach.

use std::sync::Arc;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::sync::atomic::{AtomicBool, AtomicU8, AtomicUsize, fence};

use super::Storage;

/// What is known of where memory came from. Of a model's weights and constants, nothing is.
#[derive(Clone, Copy)]
pub(crate) enum Provenance {
    /// It began as one tensor's, and nothing else had it.
    Private = 1,
    /// Another library lent it to be read, and may itself be able to write to it.
    ReadOnlyImport,
    /// Another library lent it with no such restriction.
    WritableImport,
}

#[derive(Default)]
pub(super) struct Sharing {
    provenance: AtomicU8,
    /// Each loan also holds the storage.
    pub loans: AtomicUsize,
    /// The `Array`s that share it.
    pub arrays: AtomicUsize,
    /// A function or a tape has kept a tensor of it, and may still have that.
    was_kept: AtomicBool,
}

impl Storage {
    /// To be called before the storage is shared.
    pub(crate) fn set_provenance(&self, provenance: Provenance) {
        self.sharing.provenance.store(provenance as u8, Relaxed);
    }

    /// Notes that a tensor is being made of it.
    #[inline]
    pub(crate) fn note_tensor(self: &Arc<Self>) {
        if Arc::strong_count(self) == 1 && !self.is_adopted() {
            self.set_provenance(Provenance::Private);
        }
    }

    /// Notes that its values are being kept, unless another library can write to it. Says which.
    #[inline]
    pub(crate) fn try_keep(&self) -> bool {
        let can_keep = !self.is_exposed();
        if can_keep {
            self.sharing.was_kept.store(true, Relaxed);
        }
        can_keep
    }

    #[inline]
    pub(crate) fn is(&self, provenance: Provenance) -> bool {
        self.sharing.provenance.load(Relaxed) == provenance as u8
    }

    /// Whether another library can write to it. Ask while holding it: no loan begins after that.
    #[inline]
    pub(crate) fn is_exposed(&self) -> bool {
        self.sharing.loans.load(SeqCst) > 0
            || self.is(Provenance::ReadOnlyImport)
            || self.is(Provenance::WritableImport)
    }

    /// Whether it is known that only users' tensors and their loans have the memory.
    pub(crate) fn has_only_users(&self) -> bool {
        let Sharing { arrays, was_kept, .. } = &self.sharing;
        self.is(Provenance::Private)
            && !was_kept.load(SeqCst)
            && arrays.load(SeqCst) == 0
            && !self.shares_buffer()
    }

    /// Whether nothing but the caller and its loans has the memory.
    pub(crate) fn has_one_holder(self: &Arc<Self>) -> bool {
        // Another thread's loan may begin or end meanwhile.
        let before = self.sharing.loans.load(SeqCst);
        fence(SeqCst);
        let holders = Arc::strong_count(self);
        fence(SeqCst);
        let loans = before.min(self.sharing.loans.load(SeqCst));
        holders == 1 + loans
            && !self.shares_buffer()
            && (!self.is_adopted() || self.is(Provenance::Private))
    }
}
