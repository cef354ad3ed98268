//! The files that TensorFlow has open for writing: when each is published, and that none is lost.
//!
//! A rewrite costs as much as the whole file, and a summary is flushed every few steps. So past a
//! burst, a flush is put off: until its turn, until this process looks at the file, or until the
//! file is closed, freed, or still open at exit.

use std::io::{self, Write};
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, LazyLock};
use std::time::{Duration, Instant};
use std::{mem, process, thread};

use arc_swap::ArcSwap;
use parking_lot::Mutex;
use plugbay::fs::Uri;
use plugbay::{Code, Error, Result};

use super::writer::Writer;

/// Each rewrite uses up a second, and another for this many bytes.
const BYTES_A_SECOND: u64 = 4 << 20;
/// How much a file may use up ahead of time.
const BURST: Duration = Duration::from_secs(10);

/// Reading it takes no lock, so a fork cannot leave one held.
static OPEN: LazyLock<ArcSwap<Vec<Arc<Output>>>> = LazyLock::new(ArcSwap::default);

pub struct Output {
    uri: Uri,
    /// A forked child must leave the file to its parent.
    process: u32,
    /// Whether a flush has been put off. It changes only under the lock.
    is_overdue: AtomicBool,
    state: Mutex<State>,
}

struct State {
    /// `None` once it is closed. After a failure, every call repeats it.
    writer: Result<Option<Writer>>,
    /// Whether TensorFlow has been given that failure.
    is_reported: bool,
    /// When the time that its rewrites used up will have passed.
    paid_at: Instant,
}

impl State {
    fn attempt(&mut self, step: impl FnOnce(&mut Option<Writer>) -> Result<()>) -> Result<()> {
        let writer = self.writer.as_mut().map_err(|error| error.clone())?;
        step(writer).inspect_err(|error| self.writer = Err(error.clone()))
    }

    /// How long a flush must wait.
    fn wait(&self) -> Duration {
        match &self.writer {
            Ok(Some(writer)) if writer.would_rewrite() => {
                self.paid_at.saturating_duration_since(Instant::now() + BURST)
            }
            _ => Duration::ZERO,
        }
    }

    fn publish(&mut self) -> Result<()> {
        if let Ok(Some(writer)) = &self.writer
            && writer.would_rewrite()
        {
            let cost = Duration::from_secs(1 + writer.size / BYTES_A_SECOND);
            let now = Instant::now();
            // Rewrites that could not wait for their turn do not push the next one further off.
            self.paid_at = self.paid_at.clamp(now, now + BURST) + cost;
        }
        self.attempt(|writer| writer.as_mut().map_or(Ok(()), Writer::publish))
    }

    fn close(&mut self) -> Result<()> {
        self.attempt(|writer| writer.take().map_or(Ok(()), |mut writer| writer.commit()))
    }
}

impl Output {
    pub fn track(writer: Writer) -> Arc<Self> {
        let uri = writer.uri.clone();
        let state = State { writer: Ok(Some(writer)), is_reported: false, paid_at: Instant::now() };
        let (process, is_overdue) = (process::id(), AtomicBool::new(false));
        let output = Arc::new(Self { uri, process, is_overdue, state: Mutex::new(state) });
        OPEN.rcu(|open| [&open[..], &[Arc::clone(&output)]].concat());
        output
    }

    fn is_ours(&self) -> bool {
        self.process == process::id()
    }

    fn refusal(&self, why: &str) -> Error {
        Error::new(Code::FailedPrecondition, why).context(&self.uri)
    }

    /// Runs one of TensorFlow's calls.
    fn call<T>(&self, body: impl FnOnce(&mut State) -> Result<T>) -> Result<T> {
        if !self.is_ours() {
            return Err(self.refusal("was opened before a fork; open it again in this process"));
        }
        let mut state = self.state.lock();
        let outcome = body(&mut state);
        state.is_reported = state.writer.is_err();
        outcome
    }

    fn while_open<T>(&self, body: impl FnOnce(&mut State, u64) -> Result<T>) -> Result<T> {
        self.call(|state| match &state.writer {
            Ok(Some(writer)) => body(state, writer.size),
            Ok(None) => Err(self.refusal("is closed")),
            Err(error) => Err(error.clone()),
        })
    }

    pub fn write(&self, data: &[u8]) -> Result<()> {
        self.while_open(|state, _| {
            state.attempt(|writer| writer.as_mut().map_or(Ok(()), |writer| writer.write(data)))
        })
    }

    pub fn position(&self) -> Result<u64> {
        self.while_open(|_, size| Ok(size))
    }

    /// Does nothing after a close.
    pub fn flush(self: &Arc<Self>) -> Result<()> {
        self.call(|state| {
            let wait = state.wait();
            let is_put_off = !wait.is_zero()
                && (self.is_overdue.load(Ordering::Relaxed) || self.publish_after(wait).is_ok());
            self.is_overdue.store(is_put_off, Ordering::Relaxed);
            if is_put_off { Ok(()) } else { state.publish() }
        })
    }

    fn publish_after(self: &Arc<Self>, wait: Duration) -> io::Result<()> {
        let output = Arc::downgrade(self);
        let timer = thread::Builder::new().name("plugbay-flush".into()).spawn(move || {
            thread::sleep(wait);
            output.upgrade().inspect(|output| output.catch_up(|state| state.wait().is_zero()));
        });
        timer.map(drop)
    }

    /// Carries out a flush that was put off, if it `is_time`. The next call gets any failure.
    fn catch_up(&self, is_time: impl FnOnce(&State) -> bool) {
        let mut state = self.state.lock();
        if self.is_overdue.load(Ordering::Relaxed) && is_time(&state) {
            let _ = state.publish();
            self.is_overdue.store(false, Ordering::Relaxed);
        }
    }

    /// Does nothing the second time.
    pub fn close(&self) -> Result<()> {
        self.call(State::close)
    }

    /// Closes a file whose owner will not hear of a failure.
    fn close_unattended(&self) {
        let mut state = self.state.lock();
        if let Err(error) = state.close()
            && !mem::replace(&mut state.is_reported, true)
        {
            let _ =
                writeln!(io::stderr(), "plugbay: a file that was never closed is lost: {error}");
        }
    }

    /// Closes the file and forgets it. A forked child leaks what it inherited.
    pub fn release(self: &Arc<Self>) {
        if self.is_ours() {
            self.close_unattended();
            OPEN.rcu(|open| {
                Vec::from_iter(open.iter().filter(|it| !Arc::ptr_eq(it, self)).cloned())
            });
        }
    }
}

/// Carries out the flushes that were put off for `uri` and the files below it.
pub fn publish_overdue(uri: &Uri) {
    let is_below = |output: &Output| {
        let rest = output.uri.as_bytes().strip_prefix(uri.as_bytes());
        matches!(rest, Some([] | [b'/', ..])) || rest.is_some() && uri.as_bytes().ends_with(b"/")
    };
    for output in OPEN.load().iter() {
        if output.is_overdue.load(Ordering::Relaxed) && is_below(output) && output.is_ours() {
            output.catch_up(|_| true);
        }
    }
}

/// C's exit writes out TensorFlow's local files, so these are written out too. That comes before
/// the exit handlers and static destructors that are registered by now.
pub fn close_at_exit() {
    // SAFETY: neither TensorFlow nor Python unloads this library.
    unsafe { libc::atexit(close_all) };
}

extern "C" fn close_all() {
    // This thread's thread-locals are gone by now, and plugins use theirs.
    let closer = thread::Builder::new().spawn(|| {
        OPEN.load().iter().filter(|it| it.is_ours()).for_each(|it| it.close_unattended());
    });
    let _ = closer.map(thread::JoinHandle::join);
}
