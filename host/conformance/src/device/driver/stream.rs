//! Streams, the copies that are queued on them, and events.

use std::ops::Range;
use std::sync::{Arc, Mutex};
use std::time::Duration;
use std::{mem, ptr};

use plugbay::{Error, Result};
use plugbay_api::raw::PLUGBAY_EVENT_TIMED;

use super::{Buffer, Device, Handle, Memory};

/// A stream, or the null one of a synchronous device.
pub(crate) struct Stream {
    pub device: Arc<Device>,
    pub handle: Handle,
    pub(super) in_use: Mutex<Vec<Arc<dyn Send + Sync>>>,
    /// The stream that kernels get in its place, while they are being recorded.
    pub(super) recording: Mutex<Option<Handle>>,
}

impl Stream {
    /// What a kernel's call has as its stream.
    pub fn for_kernels(&self) -> Handle {
        self.recording.lock().unwrap().unwrap_or(self.handle)
    }

    /// Keeps something alive until the work queued so far has finished.
    pub fn hold(&self, used: Arc<dyn Send + Sync>) {
        self.in_use.lock().unwrap().push(used);
    }

    /// Queues a copy of a range of `source` to `offset`.
    pub fn write_from(
        &self,
        (memory, offset): (&Arc<Memory>, usize),
        source: &Arc<Buffer>,
        range: Range<usize>,
    ) -> Result<()> {
        assert!(!range.is_empty() && range.end <= source.size);
        assert!(offset + range.len() <= memory.size);
        let (from, length) = (source.at(range.start), range.len() as u64);
        // SAFETY: both ranges are in bounds, and are held below.
        let queued = unsafe {
            call!(self.device, write(self.handle.0, memory.handle.0, offset as u64, from, length))
        };
        self.hold(Arc::new((memory.clone(), source.clone())));
        queued
    }

    /// Queues a copy from `offset` to a range of `target`.
    pub fn read_into(
        &self,
        (memory, offset): (&Arc<Memory>, usize),
        target: &Arc<Buffer>,
        range: Range<usize>,
    ) -> Result<()> {
        assert!(!range.is_empty() && range.end <= target.size);
        assert!(offset + range.len() <= memory.size);
        let (to, length) = (target.at(range.start), range.len() as u64);
        // SAFETY: both ranges are in bounds, and are held below.
        let queued = unsafe {
            call!(self.device, read(self.handle.0, memory.handle.0, offset as u64, to, length))
        };
        self.hold(Arc::new((memory.clone(), target.clone())));
        queued
    }

    /// Queues a copy between ranges that do not overlap.
    pub fn copy(
        &self,
        (target, to): (&Arc<Memory>, usize),
        (source, from): (&Arc<Memory>, usize),
        length: usize,
    ) -> Result<()> {
        assert!(length > 0 && to + length <= target.size && from + length <= source.size);
        let (stream, into, peer) = (self.handle.0, target.handle.0, source.device.handle.0);
        let (to, from, length) = (to as u64, from as u64, length as u64);
        // SAFETY: both ranges are in bounds, and are held below.
        let queued = unsafe {
            call!(self.device, copy(stream, into, to, peer, source.handle.0, from, length))
        };
        self.hold(Arc::new((target.clone(), source.clone())));
        queued
    }

    /// Queues a write of `bytes`.
    pub fn write(&self, memory: &Arc<Memory>, offset: usize, bytes: &[u8]) -> Result<()> {
        self.write_from((memory, offset), &Buffer::new(bytes), 0..bytes.len())
    }

    /// Queues a read into a new buffer, which starts as zeros.
    pub fn start_read(&self, memory: &Arc<Memory>, range: Range<usize>) -> Result<Arc<Buffer>> {
        let target = Buffer::new(vec![0; range.len()]);
        self.read_into((memory, range.start), &target, 0..range.len()).map(|()| target)
    }

    /// Reads a range, after all that is queued.
    pub fn read(&self, memory: &Arc<Memory>, range: Range<usize>) -> Result<Vec<u8>> {
        let target = self.start_read(memory, range)?;
        self.finish().map(|()| target.bytes())
    }

    /// Allocates memory, and queues a write of `bytes` to its start.
    pub fn upload(&self, bytes: &[u8]) -> Result<Arc<Memory>> {
        let memory = self.device.allocate(bytes.len())?;
        self.write(&memory, 0, bytes).map(|()| memory)
    }

    pub fn record(&self, timed: bool) -> Result<Event> {
        let (flags, mut event) = (if timed { PLUGBAY_EVENT_TIMED } else { 0 }, ptr::null_mut());
        // SAFETY: the stream is live.
        unsafe { call!(self.device, event_record(self.handle.0, flags, &mut event))? };
        Ok(Event { device: self.device.clone(), handle: Handle(event) })
    }

    pub fn wait_for(&self, event: &Event) -> Result<()> {
        assert!(Arc::ptr_eq(&self.device, &event.device));
        // SAFETY: the stream and the event are live, and of one instance.
        unsafe { call!(self.device, stream_wait(self.handle.0, event.handle.0)) }
    }

    /// Waits for all that is queued, and lets go of what it used.
    pub fn finish(&self) -> Result<()> {
        let used = mem::take(&mut *self.in_use.lock().unwrap());
        if self.device.has_streams()
            && let Err(error) = self.record(false).and_then(|event| event.wait())
        {
            // Nothing says that the work has stopped.
            mem::forget(used);
            return Err(error);
        }
        Ok(())
    }
}

impl Drop for Stream {
    fn drop(&mut self) {
        // A case that cares about this error has already called `finish`.
        let _ = self.finish();
        let destroy = self.device.table().stream_destroy.filter(|_| self.device.has_streams());
        // SAFETY: the stream's work has finished, or its device is lost.
        destroy.inspect(|destroy| unsafe { destroy(self.device.handle.0, self.handle.0) });
    }
}

/// A point in a stream.
pub(crate) struct Event {
    device: Arc<Device>,
    handle: Handle,
}

impl Event {
    /// What `event_poll` stored, or `u32::MAX` if it stored nothing.
    pub fn poll(&self) -> Result<u32> {
        let mut complete = u32::MAX;
        // SAFETY: the event is live.
        unsafe { call!(self.device, event_poll(self.handle.0, &mut complete)).map(|()| complete) }
    }

    pub fn wait(&self) -> Result<()> {
        // SAFETY: the event is live.
        unsafe { call!(self.device, event_wait(self.handle.0)) }
    }

    /// Both must be timed, complete, and of one stream.
    pub fn since(&self, start: &Self) -> Result<Duration> {
        let mut nanoseconds = 0;
        // SAFETY: both events are live.
        unsafe {
            call!(self.device, event_elapsed(start.handle.0, self.handle.0, &mut nanoseconds))?
        };
        Ok(Duration::from_nanos(nanoseconds))
    }
}

impl Drop for Event {
    fn drop(&mut self) {
        let (destroy, device) = (self.device.table().event_destroy, self.device.handle.0);
        // SAFETY: an event may be destroyed whether or not it is complete.
        destroy.inspect(|destroy| unsafe { destroy(device, self.handle.0) });
    }
}
