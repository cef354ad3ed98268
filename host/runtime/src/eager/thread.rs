//! What each thread has of its own: its overrides of the runtime's settings, and its supply of
//! tensor ids.

use std::cell::Cell;
use std::sync::atomic::{AtomicU64, Ordering};

use super::Placement;
use crate::Cancellation;
use crate::kernels::SYNCHRONOUS;
use crate::plugin::cancellation_scope::{flags, replace_flags};

/// A runtime's defaults for the threads that do not override them.
#[derive(Clone, Copy, Default)]
pub(crate) struct Settings {
    pub placement: Placement,
    pub synchronous: bool,
}

/// A thread takes this many ids at a time.
const IDS: u64 = 1 << 20;

thread_local! {
    static NEXT_ID: Cell<u64> = const { Cell::new(0) };
    static PLACEMENT: Cell<Option<Placement>> = const { Cell::new(None) };
}

/// The ids that threads have taken, a block at a time.
static TAKEN: AtomicU64 = AtomicU64::new(0);

/// A time, as told by tensors' ids.
#[derive(Clone, Copy)]
pub(crate) struct Moment {
    own: u64,
    taken: u64,
}

impl Moment {
    pub(crate) fn now() -> Self {
        Self { own: NEXT_ID.get(), taken: TAKEN.load(Ordering::Relaxed) }
    }

    /// Whether a tensor was surely made later. Of one from another thread, that may not be known.
    pub(crate) fn precedes(self, id: u64) -> bool {
        id >= self.taken || (self.own..self.own.next_multiple_of(IDS)).contains(&id)
    }
}

/// An id that no other tensor of this process has had.
#[inline]
pub(super) fn new_id() -> u64 {
    let mut id = NEXT_ID.get();
    if id.is_multiple_of(IDS) {
        id = TAKEN.fetch_add(IDS, Ordering::Relaxed);
    }
    NEXT_ID.set(id + 1);
    id
}

/// Runs `body` and then `undo`, even if `body` panics.
pub(super) fn restoring<T>(undo: impl FnOnce(), body: impl FnOnce() -> T) -> T {
    let _undo = scopeguard::guard((), |()| undo());
    body()
}

impl Settings {
    pub(super) fn placement(self) -> Placement {
        PLACEMENT.get().unwrap_or(self.placement)
    }
}

impl Placement {
    /// Runs `body` with this policy, on this thread only.
    pub fn scope<T>(self, body: impl FnOnce() -> T) -> T {
        let before = PLACEMENT.replace(Some(self));
        restoring(|| PLACEMENT.set(before), body)
    }
}

/// A thread's overrides and cancellations, for another thread that works on its behalf.
pub(crate) struct Inheritance(Option<Placement>, Option<bool>, Vec<Cancellation>);

impl Inheritance {
    pub(crate) fn of_this_thread() -> Self {
        Self(PLACEMENT.get(), SYNCHRONOUS.get(), flags())
    }

    pub(crate) fn scope<T>(&self, body: impl FnOnce() -> T) -> T {
        let swap = |placement, synchronous, flags| {
            (PLACEMENT.replace(placement), SYNCHRONOUS.replace(synchronous), replace_flags(flags))
        };
        let before = swap(self.0, self.1, self.2.clone());
        restoring(|| drop(swap(before.0, before.1, before.2)), body)
    }
}
