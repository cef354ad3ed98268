//! Telling what this process made from what it inherited through a fork.

use std::marker::PhantomData;
use std::ptr;
use std::sync::Once;
use std::sync::atomic::{AtomicPtr, AtomicU64, Ordering};

static FORKS: AtomicU64 = AtomicU64::new(0);

/// Names one process in a line of forks. Cheaper to check than a process id.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Generation(u64);

impl Generation {
    /// This process.
    pub(crate) fn current() -> Self {
        extern "C" fn in_child() {
            FORKS.fetch_add(1, Ordering::Relaxed);
        }
        static WATCH: Once = Once::new();
        // SAFETY: the handler only touches an atomic, which is allowed in a forked child.
        WATCH.call_once(|| unsafe {
            libc::pthread_atfork(None, None, Some(in_child));
        });
        Self(FORKS.load(Ordering::Relaxed))
    }

    /// Whether this is still the process that `current` was called in.
    #[inline]
    pub(crate) fn is_current(self) -> bool {
        self.0 == FORKS.load(Ordering::Relaxed)
    }
}

/// A value that each process makes afresh. A forked child leaks the inherited one: its threads are
/// gone, and its locks may be held for ever.
pub(crate) struct PerProcess<T> {
    slot: AtomicPtr<Made<T>>,
    owns: PhantomData<T>,
}

struct Made<T> {
    by: Generation,
    value: T,
    /// Never followed. It shows a leak checker that the parent's value is kept on purpose.
    _inherited: *const Made<T>,
}

impl<T> Default for PerProcess<T> {
    fn default() -> Self {
        Self { slot: AtomicPtr::new(ptr::null_mut()), owns: PhantomData }
    }
}

impl<T: Default + Send + Sync> PerProcess<T> {
    /// This process's value.
    #[inline]
    pub(crate) fn get(&self) -> &T {
        let seen = self.slot.load(Ordering::Acquire);
        // SAFETY: what the slot has held is freed only when `self` is dropped.
        match unsafe { seen.as_ref() } {
            Some(made) if made.by.is_current() => &made.value,
            _ => self.replace(seen),
        }
    }

    #[cold]
    fn replace(&self, seen: *mut Made<T>) -> &T {
        let made = Made { by: Generation::current(), value: T::default(), _inherited: seen };
        let fresh = Box::into_raw(Box::new(made));
        if self.slot.compare_exchange(seen, fresh, Ordering::AcqRel, Ordering::Acquire).is_err() {
            // SAFETY: another thread won, so nobody else has seen `fresh`.
            drop(unsafe { Box::from_raw(fresh) });
        }
        self.get()
    }
}

impl<T> Drop for PerProcess<T> {
    fn drop(&mut self) {
        let held = *self.slot.get_mut();
        // SAFETY: the pointer is null or came from a box, and nothing borrows it any more.
        unsafe {
            if held.as_ref().is_some_and(|made| made.by.is_current()) {
                drop(Box::from_raw(held));
            }
        }
    }
}
