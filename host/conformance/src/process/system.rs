//! The system calls that the standard library lacks.

use std::fs::File;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd};
use std::os::unix::net::UnixStream;
use std::panic::{self, AssertUnwindSafe};
use std::process::Child;
use std::time::Duration;
use std::{io, mem};

/// Prepares a child process, and returns the socket that was its standard input.
pub(super) fn become_child() -> io::Result<UnixStream> {
    let socket = UnixStream::from(io::stdin().as_fd().try_clone_to_owned()?);
    socket.local_addr()?;
    let nothing = File::open("/dev/null")?;
    let no_core_file = libc::rlimit { rlim_cur: 0, rlim_max: 0 };
    // SAFETY: these change only the process's own settings, before it has another thread.
    unsafe {
        libc::dup2(nothing.as_raw_fd(), libc::STDIN_FILENO);
        libc::setrlimit(libc::RLIMIT_CORE, &no_core_file);
        // A hung case must not outlive a parent that is killed.
        libc::prctl(libc::PR_SET_PDEATHSIG, libc::SIGKILL);
        // As in any Rust program once it has reached `main`.
        libc::signal(libc::SIGPIPE, libc::SIG_IGN);
    }
    Ok(socket)
}

/// Ends the process without running exit handlers.
pub(super) fn exit_at_once() -> ! {
    // SAFETY: it has no preconditions.
    unsafe { libc::_exit(0) }
}

/// Does `work` in a fork of this process, and says whether that got to its end.
pub(crate) fn in_fork(work: impl FnOnce()) -> io::Result<bool> {
    let mut status = 0;
    // SAFETY: the checker's only other thread is waiting for this one, and holds no lock. Whether
    // the plugin's threads do is what is being checked. The fork never returns from here.
    unsafe {
        match libc::fork() {
            0 => libc::_exit(panic::catch_unwind(AssertUnwindSafe(work)).is_err().into()),
            id if id > 0 && libc::waitpid(id, &mut status, 0) == id => Ok(status == 0),
            _ => Err(io::Error::last_os_error()),
        }
    }
}

/// Does not reap the child, so that its number still names its group.
pub(super) fn has_exited(child: &Child) -> io::Result<bool> {
    let flags = libc::WEXITED | libc::WNOHANG | libc::WNOWAIT;
    // SAFETY: zeroes are a valid `siginfo_t`, and `waitid` leaves them or describes a child.
    unsafe {
        let mut info: libc::siginfo_t = mem::zeroed();
        match libc::waitid(libc::P_PID, child.id(), &mut info, flags) {
            0 => Ok(info.si_pid() != 0),
            _ => Err(io::Error::last_os_error()),
        }
    }
}

/// Kills a child that leads a group and is not yet reaped, and whatever it started.
pub(super) fn kill_group(child: &Child) {
    let id = child.id().cast_signed();
    // SAFETY: no memory is involved. The second call is for a child that has left its group.
    unsafe {
        libc::kill(-id, libc::SIGKILL);
        libc::kill(id, libc::SIGKILL);
    }
}

/// Waits until any of `sources` can be read, and says which.
pub(super) fn readable<const N: usize>(
    sources: [Option<BorrowedFd<'_>>; N],
    patience: Duration,
) -> io::Result<[bool; N]> {
    let mut polled = sources.map(|source| libc::pollfd {
        fd: source.map_or(-1, |fd| fd.as_raw_fd()),
        events: libc::POLLIN,
        revents: 0,
    });
    // SAFETY: `polled` has `N` elements.
    while unsafe { libc::poll(polled.as_mut_ptr(), N as _, patience.as_millis() as _) } < 0 {
        let error = io::Error::last_os_error();
        if error.kind() != io::ErrorKind::Interrupted {
            return Err(error);
        }
    }
    Ok(polled.map(|source| source.revents != 0))
}
