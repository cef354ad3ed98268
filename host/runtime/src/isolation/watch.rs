//! Watches a child until it ends, kills it if it hangs, and says what became of it.

use std::collections::BTreeSet;
use std::io;
use std::net::Shutdown;
use std::os::unix::net::UnixStream;
use std::os::unix::process::ExitStatusExt;
use std::process::{Child, ExitStatus};
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicU64};
use std::sync::{Arc, OnceLock, Weak};
use std::thread;
use std::time::{Duration, Instant};

use parking_lot::{Condvar, Mutex};
use rustix::event::{PollFd, PollFlags, Timespec};
use rustix::process::{Pid, Signal, WaitId, WaitIdOptions};

use super::{Logged, TIMEOUT_OPTION, TIMEOUT_VARIABLE, socket};
use crate::plugin::activity::{Activity, Board, signal_name};
use crate::{Code, Error, escape};

/// How often a child is looked at, and shows that it is alive.
pub(crate) const PULSE: Duration = Duration::from_millis(100);
/// How long a child may take to exit once it has been asked to, or has closed its sockets.
const GRACE: Duration = Duration::from_secs(3);

/// What has become of a child.
pub(super) struct Fate {
    timeout_ms: Arc<AtomicU64>,
    plugin: OnceLock<String>,
    is_retired: AtomicBool,
    is_closing: AtomicBool,
    end: Mutex<Option<Error>>,
    ended: Condvar,
    /// This side's sockets to it. A process that it started may keep their other ends open.
    sockets: Mutex<Vec<Weak<UnixStream>>>,
}

impl Fate {
    pub(super) fn new(timeout_ms: &Arc<AtomicU64>) -> Self {
        let (plugin, is_retired, is_closing, end, ended, sockets) = Default::default();
        Self {
            timeout_ms: Arc::clone(timeout_ms),
            plugin,
            is_retired,
            is_closing,
            end,
            ended,
            sockets,
        }
    }

    /// Has the socket shut down once the child has ended.
    pub(super) fn tie(&self, socket: UnixStream) -> Arc<UnixStream> {
        let (socket, mut all) = (Arc::new(socket), self.sockets.lock());
        all.retain(|known| known.strong_count() > 0);
        all.push(Arc::downgrade(&socket));
        if self.end.lock().is_some() {
            _ = socket.shutdown(Shutdown::Both);
        }
        socket
    }

    pub(super) fn name_plugin(&self, name: &str) {
        self.plugin.get_or_init(|| name.into());
    }

    /// Says that new sessions are to go to another child.
    pub(super) fn retire(&self) {
        self.is_retired.store(true, Relaxed);
    }

    pub(super) fn begin_closing(&self) {
        self.is_closing.store(true, Relaxed);
    }

    pub(super) fn is_sound(&self) -> bool {
        !self.is_retired.load(Relaxed) && self.end.lock().is_none()
    }

    /// Why a session's socket gave this error: as a rule, because the child is about to be found dead.
    pub(super) fn cause_of_end(&self, error: &io::Error) -> Error {
        let mut end = self.end.lock();
        self.ended.wait_while_for(&mut end, |end| end.is_none(), 2 * GRACE);
        end.clone().unwrap_or_else(|| {
            self.retire();
            Error::new(Code::Unavailable, format!("its process cannot be reached: {error}"))
        })
    }

    /// The calls that some threads were in, as in ` in the MatMul kernel`.
    fn place(&self, suspects: impl Iterator<Item = Activity>) -> String {
        let is_own = |it: &Activity| {
            it.plugin().is_empty() || self.plugin.get().is_none_or(|own| own == it.plugin())
        };
        let phrase = |it: Activity| match is_own(&it) {
            true => format!(" {it}"),
            false => format!(" {it} of the plugin {}", it.plugin()),
        };
        escape::name(&Vec::from_iter(BTreeSet::from_iter(suspects.map(phrase))).join(" or"))
    }
}

/// How long each thread of a child, and then its pulse, has shown no change.
#[derive(Default)]
struct Stillness(Vec<(Option<u64>, Duration)>);

impl Stillness {
    /// The position of one that has been still for this long.
    fn update(&mut self, board: &Board, passed: Duration, limit: Duration) -> Option<usize> {
        let states = board.states().chain([Some(board.pulse.load(Relaxed))]);
        for (index, state) in states.enumerate() {
            self.0.resize(self.0.len().max(index + 1), (None, Duration::ZERO));
            let (before, time) = self.0[index];
            let is_still = state.is_some() && state == before;
            self.0[index] = (state, if is_still { time + passed } else { Duration::ZERO });
        }
        // A pulse that is a little late is no hang, however short the limit.
        let pulse = self.0.len() - 1;
        let limit = |index| if index == pulse { limit.max(10 * PULSE) } else { limit };
        (0..=pulse).rev().find(|&index| self.0[index].1 >= limit(index))
    }
}

/// Returns once the child, and whatever it started, is gone.
pub(super) fn watch(mut child: Child, control: &UnixStream, board: &Board, fate: &Fate) {
    let id = Pid::from_child(&child);
    // It is not reaped yet, so that its number still names its group.
    let flags = WaitIdOptions::EXITED | WaitIdOptions::NOHANG | WaitIdOptions::NOWAIT;
    let look = || rustix::io::retry_on_intr(|| rustix::process::waitid(WaitId::Pid(id), flags));
    let (mut stillness, mut last) = (Stillness::default(), Instant::now());
    let (mut is_open, mut leaving, mut hang) = (true, Duration::ZERO, None);
    // A child that stops in the middle of a line must not stop this thread too.
    _ = control.set_read_timeout(Some(GRACE));
    while hang.is_none() && leaving < GRACE && matches!(look(), Ok(None)) {
        if is_open {
            is_open = pass_on_log(control, PULSE).is_ok();
        } else {
            thread::sleep(Duration::from_micros(200));
        }
        // Time in which this process was stopped as well does not count.
        let passed = std::mem::replace(&mut last, Instant::now()).elapsed().min(2 * PULSE);
        let limit = Duration::from_millis(fate.timeout_ms.load(Relaxed));
        hang = stillness.update(board, passed, limit).map(|index| {
            let place = match index + 1 < stillness.0.len() {
                true => fate.place([board.activity(index)].into_iter()),
                false => fate.place(board.suspects()),
            };
            // Until the plugin has loaded, nothing says which options are for it.
            let option = |plugin| format!("the option {plugin}.{TIMEOUT_OPTION}");
            let limiter = fate.plugin.get().map_or(TIMEOUT_VARIABLE.into(), option);
            format!(
                "was killed with SIGKILL after {limit:?} with no progress{place}; if that was no \
                 hang, raise {limiter}"
            )
        });
        if !is_open || fate.is_closing.load(Relaxed) {
            leaving += passed;
        }
    }
    // If the program has reaped it, its number may be another's by now.
    if look().is_ok() {
        _ = rustix::process::kill_process_group(id, Signal::KILL);
        _ = child.kill();
    }
    let how = |status| format!("{}{}", ending(status), fate.place(board.suspects()));
    let status = child.wait().ok();
    while is_open && pass_on_log(control, Duration::ZERO).is_ok_and(|had_one| had_one) {}
    let remedy =
        if fate.plugin.get().is_some() { "; it starts again when it is next opened" } else { "" };
    let message = format!("its process {}{remedy}", hang.unwrap_or_else(|| how(status)));
    *fate.end.lock() = Some(Error::new(Code::Unavailable, message));
    fate.ended.notify_all();
    fate.sockets
        .lock()
        .iter()
        .filter_map(Weak::upgrade)
        .for_each(|it| _ = it.shutdown(Shutdown::Both));
}

fn ending(status: Option<ExitStatus>) -> String {
    let name = |signal| signal_name(signal).map_or_else(|| format!("signal {signal}"), Into::into);
    match status.map(|status| (status.signal(), status.code())) {
        Some((Some(signal @ (libc::SIGKILL | libc::SIGTERM | libc::SIGINT | libc::SIGHUP)), _)) => {
            format!("was killed by {}", name(signal))
        }
        Some((Some(signal), _)) => format!("crashed with {}", name(signal)),
        Some((_, Some(code))) => format!("exited with status {code}"),
        _ => "ended".into(),
    }
}

/// Logs a line of the child's, and says whether one came in time.
fn pass_on_log(control: &UnixStream, patience: Duration) -> io::Result<bool> {
    let patience = Timespec::try_from(patience).map_err(io::Error::other)?;
    match rustix::event::poll(&mut [PollFd::new(control, PollFlags::IN)], Some(&patience)) {
        Ok(0) | Err(rustix::io::Errno::INTR) => return Ok(false),
        polled => polled?,
    };
    let (Logged(level, line), _) = socket::receive_json(control)?;
    let line = escape::message(&line);
    match level {
        1 => tracing::error!("{line}"),
        2 => tracing::warn!("{line}"),
        3 => tracing::info!("{line}"),
        _ => tracing::debug!("{line}"),
    }
    Ok(true)
}
