//! Moving bytes to, from and between devices.

use std::collections::VecDeque;
use std::ffi::c_void;
use std::ops::Range;
use std::slice;
use std::sync::Arc;
use std::sync::atomic::Ordering;

use bytes::Bytes;

use super::event::Event;
use super::staging::{CHUNK, Staging};
use super::{Faults, Queue, Storage, required};
use crate::plugin::cancellation;
use crate::{Code, Error, Result};

/// How many chunks of one transfer may be queued at once.
const IN_FLIGHT: usize = 2;

/// Part of a storage that the host can address, as the owner of a `Bytes`.
struct Lent(Arc<Storage>, Range<usize>);

impl Lent {
    fn new(storage: &Arc<Storage>, range: Range<usize>) -> Self {
        storage.sharing.arrays.fetch_add(1, Ordering::SeqCst);
        Self(Arc::clone(storage), range)
    }
}

impl Drop for Lent {
    fn drop(&mut self) {
        self.0.sharing.arrays.fetch_sub(1, Ordering::SeqCst);
    }
}

impl AsRef<[u8]> for Lent {
    fn as_ref(&self) -> &[u8] {
        // SAFETY: the range is in bounds and not empty, and nothing writes to a shared storage.
        unsafe { slice::from_raw_parts(self.0.address().add(self.1.start), self.1.len()) }
    }
}

fn span(from: &str, to: &str, bytes: usize) -> tracing::span::EnteredSpan {
    tracing::trace_span!(target: "plugbay::copy", "copy", name = format_args!("{from} to {to}"), bytes).entered()
}

impl Storage {
    /// A new storage with a copy of `source`, which is free again on return.
    pub(crate) fn copy_of(queue: &Arc<Queue>, source: &[u8]) -> Result<Arc<Self>> {
        let storage = Self::new(queue, source.len())?;
        storage.write(0, source).map(|()| storage)
    }

    /// Copies `source`, which is free again on return, to `start`. The caller alone has the storage.
    pub(crate) fn write(&self, start: usize, source: &[u8]) -> Result<()> {
        if source.is_empty() {
            return Ok(());
        }
        let (handle, queue) = (self.handle_for(start, source.len())?, &self.queue);
        let (instance, _span) = (&queue.instance, span("host", &queue.instance.name, source.len()));
        // SAFETY: callers below pass a range of the storage, and memory that outlives the copy.
        let write = |offset: usize, data: *const u8, length: usize| unsafe {
            let (write, _inside) = (required!(instance, write), instance.enter("write"));
            instance.check(write(
                instance.handle,
                queue.stream,
                handle,
                (start + offset) as u64,
                data.cast(),
                length as u64,
            ))
        };
        if !instance.has_streams() {
            return write(0, source.as_ptr(), source.len());
        }
        let mut queued: VecDeque<Arc<Event>> = VecDeque::new();
        for (index, chunk) in source.chunks(CHUNK).enumerate() {
            if queued.len() == IN_FLIGHT {
                queued.pop_front().map_or(Ok(()), |event| event.wait())?;
            }
            let staging = queue.staging(chunk.len())?;
            // SAFETY: the buffer is idle, and at least this long.
            unsafe { queue.copy_bytes(chunk.as_ptr(), staging.address(), chunk.len()) };
            let outcome = write(index * CHUNK, staging.address(), chunk.len());
            let event = queue.fence(false, |_| Box::new(move || drop(staging)));
            queued.push_back(outcome.and(event)?);
        }
        self.note_write(&Faults::default());
        Ok(())
    }

    /// Writes zeros over all of it, as [`write`](Self::write) would.
    pub(super) fn clear(&self) -> Result<()> {
        let zeros = vec![0; self.size.min(CHUNK / 4)];
        let mut starts = (0..self.size).step_by(zeros.len());
        starts.try_for_each(|start| self.write(start, &zeros[..zeros.len().min(self.size - start)]))
    }

    /// Waits for the content, and gives the error of any work that it depends on.
    pub(crate) fn check_written(&self) -> Result<()> {
        match self.queue.instance.remote {
            Some(_) if self.size > 0 => self.read(0, &mut [0]),
            _ => self.check_faults(),
        }
    }

    /// Checks a range that is not empty, and gives the handle that holds it.
    fn handle_for(&self, offset: usize, length: usize) -> Result<*mut c_void> {
        self.queue.instance.ready()?;
        (self.handle().filter(|_| offset.checked_add(length).is_some_and(|end| end <= self.size)))
            .ok_or_else(|| Error::new(Code::Internal, "a copy is out of its tensor's bounds"))
    }

    /// # Safety
    /// `target` is writable for `length` bytes until the copy has finished.
    unsafe fn read_into(&self, offset: usize, target: *mut u8, length: usize) -> Result<()> {
        let (handle, Queue { instance, stream, .. }) =
            (self.handle_for(offset, length)?, &*self.queue);
        let (read, _inside) = (required!(instance, read), instance.enter("read"));
        let (device, offset, length) = (instance.handle, offset as u64, length as u64);
        // SAFETY: the caller's promise, and the range was checked. The flag outlives the call.
        unsafe {
            instance.check(match instance.remote.and_then(|table| table.read) {
                Some(read) => {
                    read(device, cancellation().raw(), handle, offset, target.cast(), length)
                }
                None => read(device, *stream, handle, offset, target.cast(), length),
            })
        }
    }

    /// Queues a read of at most a chunk. The buffer holds the bytes once the event completes.
    pub(super) fn start_read(
        &self,
        offset: usize,
        length: usize,
    ) -> Result<(Arc<Staging>, Arc<Event>)> {
        let staging = Arc::new(self.queue.staging(length)?);
        // SAFETY: the fence below keeps the buffer until the copy has finished.
        let outcome = unsafe { self.read_into(offset, staging.address(), length) };
        let kept = Arc::clone(&staging);
        let event = self.queue.fence(false, |_| Box::new(move || drop(kept)));
        Ok((staging, outcome.and(event)?))
    }

    /// Fills `target`, which is not empty, from `offset`. Waits for the work that it depends on.
    pub(super) fn read(&self, offset: usize, target: &mut [u8]) -> Result<()> {
        let _span = span(&self.queue.instance.name, "host", target.len());
        if !self.queue.instance.has_streams() {
            // SAFETY: the copy has finished when the call returns.
            return unsafe { self.read_into(offset, target.as_mut_ptr(), target.len()) };
        }
        let finish = |(chunk, (staging, event)): (&mut [u8], (Arc<Staging>, Arc<Event>))| {
            // SAFETY: the read of this many bytes into the buffer has completed.
            event.wait().map(|()| unsafe {
                self.queue.copy_bytes(staging.address(), chunk.as_mut_ptr(), chunk.len())
            })
        };
        let mut queued = VecDeque::new();
        for (index, chunk) in target.chunks_mut(CHUNK).enumerate() {
            if queued.len() == IN_FLIGHT {
                queued.pop_front().map_or(Ok(()), finish)?;
            }
            let read = self.start_read(offset + index * CHUNK, chunk.len())?;
            queued.push_back((chunk, read));
        }
        queued.into_iter().try_for_each(finish)?;
        self.queue.collect();
        self.faults().check()
    }

    /// A range of the content in the host's memory, which never changes. There is no copy if it is
    /// there already, and no other library can write to it.
    pub(crate) fn to_bytes(self: &Arc<Self>, range: Range<usize>) -> Result<Bytes> {
        if range.is_empty() {
            return Ok(Bytes::new());
        }
        self.handle_for(range.start, range.len())?;
        if self.queue.instance.is_addressable() {
            let lent = Lent::new(self, range.clone());
            if !self.is_exposed() {
                return Ok(Bytes::from_owner(lent));
            }
        }
        // Words, so that the cpu can use the result in place whatever its element type.
        struct Words(Vec<u64>);
        impl AsRef<[u8]> for Words {
            fn as_ref(&self) -> &[u8] {
                bytemuck::cast_slice(&self.0)
            }
        }
        let mut words =
            bytemuck::allocation::try_zeroed_vec(range.len().div_ceil(8)).map_err(|()| {
                Error::new(
                    Code::ResourceExhausted,
                    format!("the host has no room for a copy of {} bytes", range.len()),
                )
            })?;
        self.read(range.start, &mut bytemuck::cast_slice_mut(&mut words)[..range.len()])?;
        Ok(Bytes::from_owner(Words(words)).slice(..range.len()))
    }

    /// Queues a copy of `length` bytes, never 0, within one instance that has `copy`.
    ///
    /// # Safety
    /// The ranges do not overlap. The caller may write to this one on its queue, and the source is
    /// ready in that queue's order and is kept until the copy has finished.
    pub(crate) unsafe fn copy_from(
        &self,
        offset: usize,
        (source, start): (&Self, usize),
        length: usize,
    ) -> Result<()> {
        let (to, from) = (self.handle_for(offset, length)?, source.handle_for(start, length)?);
        let Queue { instance, stream, .. } = &*self.queue;
        let (copy, device) = (required!(instance, copy), instance.handle);
        let [offset, start, length] = [offset, start, length].map(|bytes| bytes as u64);
        let _inside = instance.enter("copy");
        // SAFETY: the caller's promise, and both ranges were checked.
        unsafe { instance.check(copy(device, *stream, to, offset, device, from, start, length)) }
    }

    /// A range of the content, whose elements have this alignment, on another device.
    pub(crate) fn copy_to(
        self: &Arc<Self>,
        range: Range<usize>,
        queue: &Arc<Queue>,
        alignment: usize,
    ) -> Result<Arc<Self>> {
        let (from, to) = (&self.queue.instance, &queue.instance);
        let direct =
            to.kind.table.copy.filter(|_| Arc::ptr_eq(&from.kind, &to.kind) && !range.is_empty());
        if let Some(copy) = direct {
            let _span = span(&from.name, &to.name, range.len());
            let (source, target) =
                (self.handle_for(range.start, range.len())?, Self::new(queue, range.len())?);
            let handle = target.handle_for(0, range.len())?;
            let mut faults = Faults::default();
            if to.has_streams() {
                self.prepare_read(queue, &mut faults)?;
            }
            let (offset, length) = (range.start as u64, range.len() as u64);
            // SAFETY: both ranges were checked, the source is ready, and it outlasts the copy.
            let error = unsafe {
                let _inside = to.enter("copy");
                copy(to.handle, queue.stream, handle, 0, from.handle, source, offset, length)
            };
            from.used_by(queue);
            if !Arc::ptr_eq(&self.queue, queue) {
                queue.hold(Arc::clone(self));
            }
            // SAFETY: the plugin has just returned it.
            if unsafe { to.check_optional(Some(error))? } {
                target.note_write(&faults);
                return Ok(target);
            }
        }
        Self::from_bytes(queue, &self.to_bytes(range)?, alignment)
    }
}
