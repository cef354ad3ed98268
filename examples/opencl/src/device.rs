//! One OpenCL device. Memory is a buffer, a stream is an in-order queue, and an event is a marker.

use std::ptr;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use opencl3::command_queue::{self as cl, CL_QUEUE_PROFILING_ENABLE, CommandQueue};
use opencl3::context::Context;
use opencl3::event::{CL_COMPLETE, Event};
use opencl3::memory::{Buffer, CL_MEM_READ_WRITE, ClMem};
use opencl3::program::Program;
use opencl3::types::{CL_NON_BLOCKING, cl_event, cl_int};
use plugbay_api::device::{At, Device, DeviceInfo, HostRange, StreamDevice};
use plugbay_api::{Code, Error, Host, Result};

use crate::driver::{devices, failure};

pub struct OpenCl {
    /// The kernels, compiled when the first is needed.
    pub program: OnceLock<Result<Program>>,
    pub context: Context,
    /// How many more bytes may be allocated.
    room: Arc<AtomicU64>,
}

/// A buffer has no address. The host pairs it with an offset, and never looks inside.
pub struct Memory {
    pub buffer: Buffer<u8>,
    size: u64,
    room: Arc<AtomicU64>,
}

impl Drop for Memory {
    fn drop(&mut self) {
        self.room.fetch_add(self.size, Relaxed);
    }
}

pub struct Queue(pub CommandQueue);

impl Drop for Queue {
    /// After an error there may be work left, which must not outlive the memory that it uses.
    fn drop(&mut self) {
        let _ = self.0.finish();
    }
}

impl Device for OpenCl {
    type Memory = Memory;

    fn list(_: &Host) -> Result<Vec<DeviceInfo>> {
        let describe = |device: &opencl3::device::Device| {
            let mut info = DeviceInfo::new(device.name().map_err(failure)?);
            info.total_memory = device.global_mem_size().map_err(failure)?;
            info.largest_allocation = device.max_mem_alloc_size().map_err(failure)?;
            Ok(info)
        };
        devices()?.iter().map(describe).collect()
    }

    fn open(_: &Host, ordinal: u32) -> Result<Self> {
        let device = devices()?.into_iter().nth(ordinal as usize);
        let device = device.ok_or_else(|| Error::new(Code::NotFound, "the device has gone"))?;
        Ok(Self {
            program: OnceLock::new(),
            context: Context::from_device(&device).map_err(failure)?,
            room: Arc::new(device.global_mem_size().map_err(failure)?.into()),
        })
    }

    fn allocate(&self, size: u64) -> Result<Memory> {
        // SAFETY: no host memory is given.
        let buffer = unsafe {
            Buffer::create(&self.context, CL_MEM_READ_WRITE, size as usize, ptr::null_mut())
        };
        let buffer = buffer.map_err(failure)?;
        // Drivers find the memory only at a buffer's first use, too late for the host to empty
        // its cache and try again. So the plugin keeps count.
        (self.room.fetch_update(Relaxed, Relaxed, |room| room.checked_sub(size))).map_err(
            |room| Error::new(Code::ResourceExhausted, format!("only {room} bytes are left")),
        )?;
        Ok(Memory { buffer, size, room: Arc::clone(&self.room) })
    }
}

impl StreamDevice for OpenCl {
    type Stream = Queue;
    type Event = Event;

    fn stream(&self) -> Result<Queue> {
        let queue = CommandQueue::create_default(&self.context, CL_QUEUE_PROFILING_ENABLE);
        queue.map(Queue).map_err(failure)
    }

    // The copies use the C functions, as opencl3's methods want a `&mut` to a buffer that is shared.
    fn write(&self, Queue(queue): &Queue, target: At<'_, Self>, source: HostRange) -> Result<()> {
        let (buffer, offset) = (target.memory.buffer.get(), target.offset as usize);
        let (address, length) = (source.as_ptr().cast(), source.as_ptr().len());
        let (queue, mode, after) = (queue.get(), CL_NON_BLOCKING, ptr::null());
        // SAFETY: the host keeps both ends alive until an event shows that the copy is done.
        queued(unsafe {
            cl::enqueue_write_buffer(queue, buffer, mode, offset, length, address, 0, after)
        })
    }

    fn read(&self, Queue(queue): &Queue, source: At<'_, Self>, target: HostRange) -> Result<()> {
        let (buffer, offset) = (source.memory.buffer.get(), source.offset as usize);
        let (address, length) = (target.as_ptr().cast(), target.as_ptr().len());
        let (queue, mode, after) = (queue.get(), CL_NON_BLOCKING, ptr::null());
        // SAFETY: as in `write`.
        queued(unsafe {
            cl::enqueue_read_buffer(queue, buffer, mode, offset, length, address, 0, after)
        })
    }

    fn copy(
        &self,
        Queue(queue): &Queue,
        target: At<'_, Self>,
        peer: &Self,
        source: At<'_, Self>,
        length: u64,
    ) -> Result<()> {
        if !ptr::eq(self, peer) {
            return Err(Error::unimplemented("the buffers belong to different contexts"));
        }
        let [(from, start), (to, offset)] =
            [source, target].map(|at| (at.memory.buffer.get(), at.offset as usize));
        let (queue, length, after) = (queue.get(), length as usize, ptr::null());
        // SAFETY: as in `write`.
        queued(unsafe { cl::enqueue_copy_buffer(queue, from, to, start, offset, length, 0, after) })
    }

    fn record(&self, Queue(queue): &Queue, _timed: bool) -> Result<Event> {
        // SAFETY: the list of events is empty.
        let marker = unsafe { queue.enqueue_marker_with_wait_list(&[]) }.map_err(failure)?;
        // A driver may hold work back until it is flushed, and polling would then never end.
        queue.flush().map_err(failure)?;
        Ok(marker)
    }

    fn poll(&self, event: &Event) -> Result<bool> {
        match event.command_execution_status().map_err(failure)?.0 {
            error @ ..0 => Err(failure(error)),
            status => Ok(status == CL_COMPLETE),
        }
    }

    fn wait(&self, event: &Event) -> Result<()> {
        event.wait().map_err(failure)
    }

    fn stream_wait(&self, Queue(queue): &Queue, event: &Event) -> Result<()> {
        // SAFETY: the event is alive, and the driver keeps it so for as long as the barrier needs.
        unsafe { queue.enqueue_barrier_with_wait_list(&[event.get()]) }.map(drop).map_err(failure)
    }

    fn elapsed(&self, start: &Event, end: &Event) -> Result<Duration> {
        let [start, end] = [start, end].map(|event| event.profiling_command_end().map_err(failure));
        Ok(Duration::from_nanos(end?.saturating_sub(start?)))
    }
}

/// Releases a command's own event: the host waits only for markers.
fn queued(event: Result<cl_event, cl_int>) -> Result<()> {
    event.map(|event| drop(Event::new(event))).map_err(failure)
}
