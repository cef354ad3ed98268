//! Keeping SIGPIPE from the program that holds the plugin.
//!
//! The HTTP client sends with `writev`, which raises that signal once a server has hung up. Rust and
//! Python programs ignore it, but it ends a C program. How to handle it is the program's choice, so
//! it is only blocked, and only on a thread that may be sending.

use std::{mem, ptr};

fn only_sigpipe() -> libc::sigset_t {
    // SAFETY: zeros are a valid set, and the signal exists.
    unsafe {
        let mut set = mem::zeroed();
        libc::sigemptyset(&mut set);
        libc::sigaddset(&mut set, libc::SIGPIPE);
        set
    }
}

/// Blocks it on this thread, and says whether that changed anything.
pub fn block() -> bool {
    let mut before = only_sigpipe();
    // SAFETY: both sets are valid.
    unsafe {
        libc::pthread_sigmask(libc::SIG_BLOCK, &only_sigpipe(), &mut before);
        libc::sigismember(&before, libc::SIGPIPE) == 0
    }
}

/// Runs `body` on one of the program's threads, and discards any SIGPIPE that it raises.
pub fn discarding<T>(body: impl FnOnce() -> T) -> T {
    struct Unblock;
    impl Drop for Unblock {
        fn drop(&mut self) {
            let (set, no_time) = (only_sigpipe(), libc::timespec { tv_sec: 0, tv_nsec: 0 });
            // SAFETY: the set and the time are valid, and neither result is asked for.
            unsafe {
                libc::sigtimedwait(&set, ptr::null_mut(), &no_time);
                libc::pthread_sigmask(libc::SIG_UNBLOCK, &set, ptr::null_mut());
            }
        }
    }
    let _unblock = block().then(|| Unblock);
    body()
}
