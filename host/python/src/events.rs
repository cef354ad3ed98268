//! Carries what the runtime and its plugins log to Python's `logging` and `warnings`.
//!
//! A plugin's thread must never wait for the GIL, whose holder may be waiting for that thread. So
//! events are queued, and the next call to return delivers them. A warning may be raised in place
//! of that call's result, so it waits for the thread whose work it is about.

use std::fmt::{Debug, Write};
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Mutex, MutexGuard};
use std::thread::{self, ThreadId};

use plugbay::escape;
use pyo3::ffi;
use pyo3::prelude::*;
use tracing::field::Field;
use tracing::{Event, Level};
use tracing_subscriber::filter::filter_fn;
use tracing_subscriber::layer::{Context, SubscriberExt};
use tracing_subscriber::{Layer, Registry};

use crate::invoke::Invoke;

/// More than this between two calls are dropped.
const MOST_QUEUED: usize = 10_000;

/// The targets that `_events.py` turns into warnings.
const WARNINGS: [&str; 4] =
    ["plugbay::fallback", "plugbay::gradient", "plugbay::placement", "plugbay::precision"];

/// The thread that each one waits for, if any; then its target, level in `logging`, and message.
type Events = Vec<(Option<ThreadId>, (&'static str, u8, String))>;

static QUEUE: Mutex<Events> = Mutex::new(Vec::new());
static ANY_QUEUED: AtomicBool = AtomicBool::new(false);

/// Starts queueing. The subscriber is this library's alone, since it has its own copy of `tracing`.
pub(crate) fn listen() {
    let wanted = filter_fn(|metadata| metadata.is_event() && *metadata.level() <= Level::DEBUG);
    let layer = Queueing.with_filter(wanted.with_max_level_hint(Level::DEBUG));
    // It fails only if the module is imported a second time, and then the first one serves.
    _ = tracing::subscriber::set_global_default(Registry::default().with(layer));
}

struct Queueing;

impl Layer<Registry> for Queueing {
    fn on_event(&self, event: &Event<'_>, _: Context<'_, Registry>) {
        let level = match *event.metadata().level() {
            Level::ERROR => 40,
            Level::WARN => 30,
            Level::INFO => 20,
            _ => 10,
        };
        let mut message = String::new();
        event.record(&mut |field: &Field, value: &dyn Debug| {
            if field.name() == "message" {
                _ = write!(message, "{value:?}");
            }
        });
        let target = event.metadata().target();
        // SAFETY: any thread may ask whether it is one of Python's, with or without the GIL.
        let is_pythons = || !unsafe { ffi::PyGILState_GetThisThreadState() }.is_null();
        let owner = (WARNINGS.contains(&target) && is_pythons()).then(|| thread::current().id());
        if let Some(mut queue) = queue().filter(|queue| queue.len() < MOST_QUEUED) {
            queue.push((owner, (target, level, escape::message(&message))));
            ANY_QUEUED.store(true, Ordering::Relaxed);
        }
    }
}

/// Gives up in the end, because a fork may have left the lock with a thread that is gone.
fn queue() -> Option<MutexGuard<'static, Events>> {
    (0..1000).find_map(|_| QUEUE.try_lock().inspect_err(|_| thread::yield_now()).ok())
}

/// Hands over whatever is queued for this thread, or for any.
#[inline]
pub(crate) fn deliver(py: Python<'_>) -> PyResult<()> {
    #[cold]
    fn all(py: Python<'_>) -> PyResult<()> {
        let Some(mut queue) = queue() else {
            ANY_QUEUED.store(false, Ordering::Relaxed);
            return Ok(());
        };
        let here = thread::current().id();
        let due = queue.extract_if(.., |(owner, _)| owner.is_none_or(|owner| owner == here));
        let events: Vec<_> = due.map(|(_, event)| event).collect();
        ANY_QUEUED.store(!queue.is_empty(), Ordering::Relaxed);
        drop(queue);
        if events.is_empty() {
            return Ok(());
        }
        py.import("plugbay._events")?.getattr("deliver")?.invoke((events,)).map(drop)
    }
    if ANY_QUEUED.load(Ordering::Relaxed) { all(py) } else { Ok(()) }
}
