//! The cancellations that a thread's work is under.

use std::cell::RefCell;
use std::mem::ManuallyDrop;

use super::Cancellation;
use crate::Result;

thread_local! {
    /// The flags of every scope that the thread is in. Outside them all it owns no memory. It has
    /// no destructor, so that a program's exit handlers can still use it.
    static CANCELLATIONS: RefCell<ManuallyDrop<Vec<Cancellation>>> =
        const { RefCell::new(ManuallyDrop::new(Vec::new())) };
}

pub(crate) fn flags() -> Vec<Cancellation> {
    CANCELLATIONS.with_borrow(|flags| flags.to_vec())
}

pub(crate) fn replace_flags(flags: Vec<Cancellation>) -> Vec<Cancellation> {
    ManuallyDrop::into_inner(CANCELLATIONS.replace(ManuallyDrop::new(flags)))
}

impl Cancellation {
    /// Runs `body` so that, once this is cancelled, the models and functions that it runs on this
    /// thread stop before their next op. So do gradients, planning with its downloads, and saving.
    pub fn scope<T>(&self, body: impl FnOnce() -> T) -> T {
        let mut flags = flags();
        flags.push(self.clone());
        let _undo = scopeguard::guard(replace_flags(flags), |before| drop(replace_flags(before)));
        body()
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
