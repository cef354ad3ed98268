//! Synchronous mode, in which the host waits for each op.

use std::cell::Cell;

thread_local! {
    /// This thread's override of its runtimes' setting.
    pub(crate) static SYNCHRONOUS: Cell<Option<bool>> = const { Cell::new(None) };
}

/// Runs `body` with synchronous mode on or off, on this thread only. In that mode the host waits for
/// each op, eager or planned, so an error comes from the op that caused it. It is for debugging.
pub fn synchronous<T>(on: bool, body: impl FnOnce() -> T) -> T {
    let _undo = scopeguard::guard(SYNCHRONOUS.replace(Some(on)), |before| SYNCHRONOUS.set(before));
    body()
}
