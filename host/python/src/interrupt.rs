//! Turns Ctrl-C into a cancellation.
//!
//! Python's own handler only notes a signal, for the main thread to act on once it is back in the
//! interpreter. So while that thread is in the runtime, a handler of ours stands in front of it.

use std::ffi::{c_int, c_void};
use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::{AtomicPtr, AtomicUsize};
use std::{mem, ptr, thread};

use plugbay::Cancellation;
use pyo3::prelude::*;
use pyo3::sync::PyOnceLock;

use crate::invoke::Invoke;

/// That of the main thread's innermost call.
static FLAG: AtomicPtr<Cancellation> = AtomicPtr::new(ptr::null_mut());
/// How many handlers may be using what `FLAG` has pointed to.
static READERS: AtomicUsize = AtomicUsize::new(0);
/// The address of the handler that ours stands in front of.
static NEXT: AtomicUsize = AtomicUsize::new(0);

type Handler = extern "C" fn(c_int, *mut libc::siginfo_t, *mut c_void);

extern "C" fn on_interrupt(signal: c_int, info: *mut libc::siginfo_t, context: *mut c_void) {
    // Python's goes first, so that a call that ends as cancelled always finds the signal noted.
    // SAFETY: it was installed under the flags that ours is, so it takes these arguments, or the first.
    unsafe { mem::transmute::<usize, Handler>(NEXT.load(SeqCst))(signal, info, context) };
    READERS.fetch_add(1, SeqCst);
    // SAFETY: `cancelling` keeps a flag alive until it is withdrawn and there is no reader.
    unsafe { FLAG.load(SeqCst).as_ref() }.inspect(|flag| flag.cancel());
    READERS.fetch_sub(1, SeqCst);
}

/// Runs `body`, and sets `flag` at a Ctrl-C that will raise `KeyboardInterrupt` on this thread. A
/// program with a handler of its own may mean to carry on, so its work is left to finish.
pub(crate) fn cancelling<T>(
    py: Python<'_>,
    flag: &Cancellation,
    body: impl FnOnce() -> T,
) -> PyResult<T> {
    static IS_RAISED_HERE: PyOnceLock<Py<PyAny>> = PyOnceLock::new();
    let is_raised_here = IS_RAISED_HERE.import(py, "plugbay._events", "ctrl_c_raises_here")?;
    if !is_raised_here.invoke(())?.is_truthy()? {
        return Ok(body());
    }
    let outer = FLAG.swap(ptr::from_ref(flag).cast_mut(), SeqCst);
    let _withdrawal = scopeguard::guard(stand_in_front(), |before| {
        // SAFETY: this is the action that the system gave.
        before.inspect(|it| _ = unsafe { libc::sigaction(libc::SIGINT, it, ptr::null_mut()) });
        FLAG.store(outer, SeqCst);
        while READERS.load(SeqCst) != 0 {
            thread::yield_now();
        }
    });
    py.check_signals()?;
    Ok(body())
}

/// Gives the action to put back, unless there was no handler or ours was there already.
fn stand_in_front() -> Option<libc::sigaction> {
    let ours = on_interrupt as Handler as usize;
    // SAFETY: zeros are a valid `sigaction`, and our handler does only what a handler may.
    unsafe {
        let mut before: libc::sigaction = mem::zeroed();
        libc::sigaction(libc::SIGINT, ptr::null(), &mut before);
        if [libc::SIG_DFL, libc::SIG_IGN, ours].contains(&before.sa_sigaction) {
            return None;
        }
        NEXT.store(before.sa_sigaction, SeqCst);
        let action = libc::sigaction { sa_sigaction: ours, ..before };
        libc::sigaction(libc::SIGINT, &action, ptr::null_mut());
        Some(before)
    }
}
