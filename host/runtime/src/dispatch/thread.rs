//! What each thread has of its own: its overrides of the runtime's settings, its cancellation, and
//! its supply of tensor ids.

use std::cell::{Cell, RefCell};
use std::mem::ManuallyDrop;
use std::sync::atomic::{AtomicU64, Ordering};

use super::Placement;
use crate::{Cancellation, Result};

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
    static SYNCHRONOUS: Cell<Option<bool>> = const { Cell::new(None) };
    /// The flags of every scope that the thread is in. Outside them all it owns no memory. It has
    /// no destructor, so that a program's exit handlers can still use it.
    static CANCELLATIONS: RefCell<ManuallyDrop<Vec<Cancellation>>> =
        const { RefCell::new(ManuallyDrop::new(Vec::new())) };
}

fn flags() -> Vec<Cancellation> {
    CANCELLATIONS.with_borrow(|flags| flags.to_vec())
}

fn replace_flags(flags: Vec<Cancellation>) -> Vec<Cancellation> {
    ManuallyDrop::into_inner(CANCELLATIONS.replace(ManuallyDrop::new(flags)))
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

    pub(super) fn synchronous(self) -> bool {
        SYNCHRONOUS.get().unwrap_or(self.synchronous)
    }
}

impl Placement {
    /// Runs `body` with this policy, on this thread only.
    pub fn scope<T>(self, body: impl FnOnce() -> T) -> T {
        let before = PLACEMENT.replace(Some(self));
        restoring(|| PLACEMENT.set(before), body)
    }
}

/// Runs `body` with synchronous mode on or off, on this thread only. In that mode the host waits for
/// each op, eager or planned, so an error comes from the op that caused it. It is for debugging.
pub fn synchronous<T>(on: bool, body: impl FnOnce() -> T) -> T {
    let before = SYNCHRONOUS.replace(Some(on));
    restoring(|| SYNCHRONOUS.set(before), body)
}

impl Cancellation {
    /// Runs `body` so that, once this is cancelled, the models and functions that it runs on this
    /// thread stop before their next op. So do gradients, planning with its downloads, and saving.
    pub fn scope<T>(&self, body: impl FnOnce() -> T) -> T {
        let mut flags = flags();
        flags.push(self.clone());
        let before = replace_flags(flags);
        restoring(|| drop(replace_flags(before)), body)
    }
}

/// A flag that is set with that of any scope that the thread is in, for other threads and plugins.
pub(crate) fn cancellation() -> Cancellation {
    Cancellation::any(flags())
}

/// Fails if a scope that the thread is in has been cancelled.
#[inline]
pub(crate) fn check_cancellation() -> Result<()> {
    CANCELLATIONS.with_borrow(|flags| flags.iter().try_for_each(Cancellation::check))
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
