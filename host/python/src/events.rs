//! Carries what the runtime and its plugins log to Python's `logging` and `warnings`.
//!
//! A plugin's thread must never wait for the GIL, whose holder may be waiting for that thread. So
//! events are queued, and the next call to return delivers them.

use std::fmt::{Debug, Write};
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Mutex, MutexGuard};
use std::{mem, thread};

use pyo3::prelude::*;
use tracing::field::Field;
use tracing::{Event, Level};
use tracing_subscriber::filter::filter_fn;
use tracing_subscriber::layer::{Context, SubscriberExt};
use tracing_subscriber::{Layer, Registry};

/// More than this between two calls are dropped.
const MOST_QUEUED: usize = 10_000;

/// Each one's target, its level in `logging`, and its message.
type Events = Vec<(&'static str, u8, String)>;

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
        if let Some(mut queue) = queue().filter(|queue| queue.len() < MOST_QUEUED) {
            queue.push((event.metadata().target(), level, message));
            ANY_QUEUED.store(true, Ordering::Relaxed);
        }
    }
}

/// Gives up in the end, because a fork may have left the lock with a thread that is gone.
fn queue() -> Option<MutexGuard<'static, Events>> {
    (0..1000).find_map(|_| QUEUE.try_lock().inspect_err(|_| thread::yield_now()).ok())
}

/// Hands over whatever is queued.
#[inline]
pub(crate) fn deliver(py: Python<'_>) -> PyResult<()> {
    #[cold]
    fn all(py: Python<'_>) -> PyResult<()> {
        ANY_QUEUED.store(false, Ordering::Relaxed);
        let events = queue().map(|mut queue| mem::take(&mut *queue)).unwrap_or_default();
        py.import("plugbay._events")?.call_method1("deliver", (events,)).map(drop)
    }
    if ANY_QUEUED.load(Ordering::Relaxed) { all(py) } else { Ok(()) }
}
