//! Turns Ctrl-C and `kill` into a cancellation, so that uploads are aborted and moves undone.

use std::sync::LazyLock;
use std::sync::atomic::{AtomicI32, Ordering};
use std::{mem, ptr};

use plugbay::fs::Files;
use plugbay::{Cancellation, Result};

const SIGNALS: [libc::c_int; 3] = [libc::SIGINT, libc::SIGTERM, libc::SIGHUP];

static STOP: LazyLock<Cancellation> = LazyLock::new(Cancellation::default);
static CAUGHT: AtomicI32 = AtomicI32::new(0);

extern "C" fn on_signal(signal: libc::c_int) {
    CAUGHT.store(signal, Ordering::Relaxed);
    STOP.cancel();
}

/// Fails once a signal has been caught.
pub fn check() -> Result<()> {
    STOP.check()
}

/// Runs `work` on filesystems that a signal cancels, and then lets that signal end the process.
/// A second one ends it at once.
pub fn guard<T>(files: &Files, work: impl FnOnce(&Files) -> T) -> T {
    let files = files.with_cancellation(STOP.clone());
    // SAFETY: zeros are a valid `sigaction`. The handler only sets atomics, and `STOP` now exists.
    let before = SIGNALS.map(|signal| unsafe {
        let (mut action, mut before): (libc::sigaction, libc::sigaction) = mem::zeroed();
        action.sa_sigaction = on_signal as *const () as usize;
        action.sa_flags = libc::SA_RESETHAND;
        libc::sigaction(signal, ptr::null(), &mut before);
        // What `nohup` or a shell has set aside stays so.
        if before.sa_sigaction != libc::SIG_IGN {
            libc::sigaction(signal, &action, ptr::null_mut());
        }
        before
    });
    let outcome = work(&files);
    // SAFETY: these are the actions that the system gave.
    unsafe {
        for (signal, before) in SIGNALS.into_iter().zip(&before) {
            libc::sigaction(signal, before, ptr::null_mut());
        }
        if let signal @ 1.. = CAUGHT.load(Ordering::Relaxed) {
            libc::raise(signal);
        }
    }
    outcome
}
