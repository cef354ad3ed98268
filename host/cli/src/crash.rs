//! Says which plugin and op this process was in when it crashed, and then lets the crash go on.

use std::ffi::c_void;
use std::io::{Cursor, Write};
use std::sync::OnceLock;
use std::sync::atomic::{AtomicBool, Ordering};
use std::{mem, ptr};

use libc::{c_int, siginfo_t};
use plugbay::probe;

const SIGNALS: [c_int; 6] =
    [libc::SIGSEGV, libc::SIGBUS, libc::SIGILL, libc::SIGFPE, libc::SIGABRT, libc::SIGTRAP];

/// Rust's own actions, which report a stack overflow.
static BEFORE: OnceLock<[libc::sigaction; 6]> = OnceLock::new();
static IS_REPORTED: AtomicBool = AtomicBool::new(false);

/// Call it once, before any plugin is loaded.
pub fn report_crashes() {
    probe::record_activity();
    // SAFETY: zeros are a valid `sigaction`, and the handler makes only calls that a handler may.
    unsafe {
        let mut action: libc::sigaction = mem::zeroed();
        action.sa_sigaction = on_crash as *const () as usize;
        action.sa_flags = libc::SA_SIGINFO | libc::SA_ONSTACK;
        BEFORE.get_or_init(|| {
            SIGNALS.map(|signal| {
                let mut before = mem::zeroed();
                libc::sigaction(signal, &action, &mut before);
                before
            })
        });
    }
}

extern "C" fn on_crash(signal: c_int, info: *mut siginfo_t, _: *mut c_void) {
    if !IS_REPORTED.swap(true, Ordering::Relaxed) {
        report(signal);
    }
    // SAFETY: the system gives a valid `info`, and both calls may be made in a handler.
    unsafe {
        let is_bad_access = [libc::SIGSEGV, libc::SIGBUS].contains(&signal) && (*info).si_code > 0;
        let before = BEFORE.get().into_iter().flatten().zip(SIGNALS).find(|it| it.1 == signal);
        match before.filter(|_| is_bad_access) {
            // The instruction runs again, and faults again.
            Some((action, _)) => _ = libc::sigaction(signal, action, ptr::null_mut()),
            None => {
                libc::signal(signal, libc::SIG_DFL);
                libc::raise(signal);
            }
        }
    }
}

/// Allocates nothing and takes no lock.
fn report(signal: c_int) {
    let Some(activity) = probe::suspect_activity() else { return };
    let (name, mut line) = (probe::signal_name(signal).unwrap_or_default(), Cursor::new([0; 512]));
    _ = match activity.plugin() {
        "" => write!(line, "plugbay: a plugin crashed with {name} {activity}"),
        plugin if activity.is_inside() => write!(
            line,
            "plugbay: plugin {plugin} crashed with {name} {activity}; with --isolated-plugin, or \
             `plugbay install --isolated`, that would be only an error"
        ),
        plugin => write!(line, "plugbay: crashed with {name} {activity} of the plugin {plugin}"),
    };
    let end = (line.position() as usize).min(line.get_ref().len() - 1);
    let text = &mut line.get_mut()[..=end];
    text.iter_mut().filter(|byte| byte.is_ascii_control()).for_each(|byte| *byte = b'?');
    text[end] = b'\n';
    _ = rustix::io::write(rustix::stdio::stderr(), text);
}
