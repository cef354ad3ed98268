//! Points in a stream.

use std::ffi::c_void;
use std::ptr;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use plugbay_api::raw::{PLUGBAY_EVENT_TIMED, PlugbayError};

use super::{Instance, required};
use crate::Result;

/// Completes when the work queued before it has.
pub(crate) struct Event {
    instance: Arc<Instance>,
    handle: *mut c_void,
    seen_complete: AtomicBool,
}

// SAFETY: the ABI lets any thread use an event, and several at once.
unsafe impl Send for Event {}
// SAFETY: as above.
unsafe impl Sync for Event {}

impl Event {
    /// # Safety
    /// `stream` is a live stream of `instance`.
    pub(super) unsafe fn record(
        instance: &Arc<Instance>,
        stream: *mut c_void,
        timed: bool,
    ) -> Result<Arc<Self>> {
        instance.ready()?;
        let (mut handle, flags) = (ptr::null_mut(), if timed { PLUGBAY_EVENT_TIMED } else { 0 });
        let _inside = instance.enter("event_record");
        // SAFETY: the caller's promise.
        unsafe {
            instance.check(required!(instance, event_record)(
                instance.handle,
                stream,
                flags,
                &mut handle,
            ))?
        };
        Ok(Arc::new(Self {
            instance: Arc::clone(instance),
            handle,
            seen_complete: AtomicBool::new(false),
        }))
    }

    /// Whether a poll or a wait has found it complete. Calls no plugin.
    pub(super) fn seen_complete(&self) -> bool {
        self.seen_complete.load(Ordering::Acquire)
    }

    pub(super) fn poll(&self) -> Result<bool> {
        let mut complete = 0;
        // SAFETY: the event is alive.
        self.ask(|| unsafe {
            (
                required!(self.instance, event_poll)(
                    self.instance.handle,
                    self.handle,
                    &mut complete,
                ),
                complete != 0,
            )
        })
    }

    pub(crate) fn wait(&self) -> Result<()> {
        // SAFETY: the event is alive.
        self.ask(|| unsafe {
            (required!(self.instance, event_wait)(self.instance.handle, self.handle), true)
        })
        .map(drop)
    }

    /// Calls a slot that finds out whether the event is complete, unless that is known.
    fn ask(&self, slot: impl FnOnce() -> (*mut PlugbayError, bool)) -> Result<bool> {
        if self.seen_complete() {
            return Ok(true);
        }
        self.instance.ready()?;
        let inside = self.instance.enter("event_wait or event_poll");
        let (error, complete) = slot();
        drop(inside);
        // SAFETY: the plugin has just returned it.
        unsafe { self.instance.kind.plugin.check(error) }
            .map_err(|error| self.instance.note(error.device_lost()))?;
        self.seen_complete.fetch_or(complete, Ordering::Release);
        Ok(complete)
    }

    /// Makes later work on `stream` wait for this event.
    ///
    /// # Safety
    /// `stream` is a live stream of the event's instance.
    pub(super) unsafe fn precede(&self, stream: *mut c_void) -> Result<()> {
        let (instance, _inside) = (&self.instance, self.instance.enter("stream_wait"));
        // SAFETY: the caller's promise.
        unsafe {
            instance.check(required!(instance, stream_wait)(instance.handle, stream, self.handle))
        }
    }

    /// The device's time since `start`, if it keeps time. Both are timed events of one stream, and
    /// are complete.
    pub(super) fn since(&self, start: &Self) -> Option<Duration> {
        let (instance, mut nanoseconds) = (&self.instance, 0);
        // SAFETY: both events are alive.
        let known = unsafe {
            let elapsed = instance.kind.table.event_elapsed;
            instance.check_optional(
                elapsed
                    .map(|ask| ask(instance.handle, start.handle, self.handle, &mut nanoseconds)),
            )
        };
        known.unwrap_or(false).then(|| Duration::from_nanos(nanoseconds))
    }
}

impl Drop for Event {
    fn drop(&mut self) {
        if self.instance.is_ours() {
            // SAFETY: the host owns the event, and may destroy it complete or not.
            unsafe { required!(self.instance, event_destroy)(self.instance.handle, self.handle) }
        }
    }
}
