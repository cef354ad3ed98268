//! A stream, and what must stay alive until the work queued on it has finished.

use std::collections::VecDeque;
use std::ffi::c_void;
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, OnceLock};
use std::time::{Duration, Instant};
use std::{mem, ptr};

use parking_lot::Mutex;

use super::cache::Cache;
use super::event::Event;
use super::recording::{self, Recordings};
use super::staging::StagingPool;
use super::{Instance, required};
use crate::Result;
use crate::plugin::{PerProcess, cancellation};

/// One stream of a device. On a synchronous device there is no stream, and nothing is ever pending.
pub(crate) struct Queue {
    pub instance: Arc<Instance>,
    /// Null on a synchronous device.
    pub stream: *mut c_void,
    pub(super) cache: PerProcess<Mutex<Cache>>,
    pub(super) staging: Arc<StagingPool>,
    pub(super) recordings: Recordings,
    /// Numbers the writes to memory as they are queued.
    issued: AtomicU64,
    /// Every write up to this number is known to have finished.
    finished: AtomicU64,
    fences: Mutex<VecDeque<Fence>>,
    /// A timed event, and when the host saw it complete.
    epoch: OnceLock<(Arc<Event>, Instant)>,
}

// SAFETY: the ABI lets any thread use a stream, and several at once.
unsafe impl Send for Queue {}
// SAFETY: as above.
unsafe impl Sync for Queue {}

/// Something to do, or merely to drop, once earlier work has finished.
struct Fence {
    /// If none could be recorded, only a later wait for the whole stream passes the fence.
    event: Option<Arc<Event>>,
    then: Box<dyn FnOnce() + Send>,
}

impl Queue {
    pub(crate) fn new(instance: &Arc<Instance>) -> Result<Arc<Self>> {
        instance.ready()?;
        let mut stream = ptr::null_mut();
        if let Some(create) = instance.kind.table.stream_create {
            let _inside = instance.enter("stream_create");
            // SAFETY: the instance is open.
            unsafe { instance.check(create(instance.handle, &mut stream))? };
        }
        let (cache, staging, recordings, issued, finished, fences, epoch) = Default::default();
        let queue = Arc::new(Self {
            instance: Arc::clone(instance),
            stream,
            cache,
            staging,
            recordings,
            issued,
            finished,
            fences,
            epoch,
        });
        instance.used_by(&queue);
        Ok(queue)
    }

    fn record(&self, timed: bool) -> Result<Arc<Event>> {
        // SAFETY: the stream is alive. Only devices with streams come here.
        unsafe { Event::record(&self.instance, self.stream, timed) }
    }

    /// An event after the work queued so far, if the device has streams and can record one.
    pub(crate) fn mark(&self) -> Option<Arc<Event>> {
        self.instance.has_streams().then(|| self.record(false).ok())?
    }

    /// Numbers a write that has just been queued.
    pub(super) fn issue(&self) -> u64 {
        self.issued.fetch_add(1, Ordering::AcqRel) + 1
    }

    /// Whether the write with this number is known to have finished.
    pub(super) fn has_finished(&self, write: u64) -> bool {
        write <= self.finished.load(Ordering::Acquire)
    }

    /// Makes later work here wait for what `other`, a stream of the same instance, has queued.
    pub(super) fn follow(&self, other: &Self) -> Result<()> {
        debug_assert!(Arc::ptr_eq(&self.instance, &other.instance));
        // SAFETY: the stream is alive, and of the event's instance.
        unsafe { other.record(false)?.precede(self.stream) }
    }

    /// Keeps `value` until the work queued so far has finished.
    pub(crate) fn hold(&self, value: impl Send + 'static) {
        if self.instance.has_streams() && self.instance.is_ours() {
            // If no event can be recorded, the next use of the device reports why.
            let _ = self.fence(false, move |_| Box::new(move || drop(value)));
        }
    }

    /// Records an event, and runs what `then` makes of it once that has completed.
    pub(super) fn fence(
        &self,
        timed: bool,
        then: impl FnOnce(Option<&Arc<Event>>) -> Box<dyn FnOnce() + Send>,
    ) -> Result<Arc<Event>> {
        self.collect();
        let event = self.record(timed);
        let fence = Fence { event: event.as_ref().ok().cloned(), then: then(event.as_ref().ok()) };
        self.fences.lock().push_back(fence);
        event
    }

    /// Runs `then` once an event that was recorded here has completed.
    pub(super) fn after(&self, event: &Arc<Event>, then: impl FnOnce() + Send + 'static) {
        let fence = Fence { event: Some(Arc::clone(event)), then: Box::new(then) };
        self.fences.lock().push_back(fence);
    }

    /// Passes the fences whose work has finished, without waiting.
    pub(super) fn collect(&self) {
        // A synchronous device may be used after a fork, when this lock could be held for ever.
        while self.instance.has_streams() && !recording::is_under_way() {
            let Some(event) = self.fences.lock().front().and_then(|fence| fence.event.clone())
            else {
                return;
            };
            if !event.poll().unwrap_or(false) {
                return;
            }
            let is_same = |fence: &mut Fence| {
                fence.event.as_ref().is_some_and(|front| Arc::ptr_eq(front, &event))
            };
            let passed = self.fences.lock().pop_front_if(is_same);
            if let Some(fence) = passed {
                (fence.then)();
            }
        }
    }

    /// Waits until the queued work needs none of this host's memory or state. Another host's never
    /// does, so nothing that is dropped waits for that.
    pub(crate) fn drain(&self) -> Result<()> {
        if self.instance.remote.is_some() { self.instance.ready() } else { self.synchronize() }
    }

    /// Waits for all the work queued so far.
    pub(crate) fn synchronize(&self) -> Result<()> {
        self.instance.ready()?;
        if let Some(synchronize) = self.instance.remote.and_then(|table| table.synchronize) {
            // SAFETY: the instance is open, and the flag outlives the call.
            return unsafe {
                self.instance.check(synchronize(self.instance.handle, cancellation().raw()))
            };
        } else if !self.instance.has_streams() {
            return Ok(());
        }
        let issued = self.issued.load(Ordering::Acquire);
        let mut fences = mem::take(&mut *self.fences.lock());
        if let Err(error) = self.record(false).and_then(|event| event.wait()) {
            // The device may still touch that memory, until the stream is destroyed.
            self.fences.lock().append(&mut fences);
            return Err(error);
        }
        self.finished.fetch_max(issued, Ordering::AcqRel);
        for Fence { event, then } in fences {
            // This does not block now, and lets whoever shares the event see that it is complete.
            event.inspect(|event| _ = event.poll());
            then();
        }
        Ok(())
    }

    /// Runs `enqueue`, waits for its work, and gives the device's time for that if it keeps time.
    pub(crate) fn wait_timed(
        &self,
        enqueue: impl FnOnce() -> Result<()>,
    ) -> Result<Option<Duration>> {
        if !self.instance.has_streams() {
            return enqueue().map(|()| None);
        }
        let start = self.record(true)?;
        enqueue()?;
        let end = self.record(true)?;
        end.wait().map(|()| end.since(&start))
    }

    /// Runs `enqueue`. If a trace is being taken, also reports when the device did that work.
    pub(crate) fn timed<T>(
        &self,
        name: &Arc<str>,
        enqueue: impl FnOnce() -> Result<T>,
    ) -> Result<T> {
        let wanted = tracing::enabled!(target: "plugbay::device", tracing::Level::TRACE);
        if !wanted || self.instance.kind.table.event_elapsed.is_none() {
            return enqueue();
        }
        if self.epoch.get().is_none() {
            let event = self.record(true)?;
            event.wait()?;
            self.epoch.get_or_init(|| (event, Instant::now()));
        }
        let (epoch, epoch_time) = self.epoch.get().cloned().expect("it was just set");
        let start = self.record(true)?;
        let result = enqueue()?;
        let (name, device) = (Arc::clone(name), self.instance.name.clone());
        // A failure here costs only a span of the trace.
        let _ = self.fence(true, |end| {
            let end = end.cloned();
            Box::new(move || {
                if let (Some(offset), Some(duration)) = (start.since(&epoch), end.and_then(|end| end.since(&start))) {
                    let ago_ns = epoch_time.elapsed().saturating_sub(offset).as_nanos() as u64;
                    let duration_ns = duration.as_nanos() as u64;
                    tracing::trace!(target: "plugbay::device", name = &*name, device, ago_ns, duration_ns);
                }
            })
        });
        Ok(result)
    }
}

impl Drop for Queue {
    fn drop(&mut self) {
        // One failure may be a passing one.
        if (0..2).all(|_| self.drain().is_err()) && self.instance.ready().is_ok() {
            // The device works but cannot be waited for, so nothing that it may be using can go.
            return mem::forget((
                mem::take(&mut self.fences),
                mem::take(&mut self.cache),
                Arc::clone(&self.instance),
            ));
        }
        // Fences and cached blocks go with the fields, after the stream of a lost device has.
        if self.instance.has_streams() && self.instance.is_ours() {
            let _inside = self.instance.enter("stream_destroy");
            // SAFETY: the stream's work has finished, or the device is lost.
            unsafe { required!(self.instance, stream_destroy)(self.instance.handle, self.stream) }
        }
    }
}
