//! Devices. There are three ways to register one, from least work to most:
//!
//! - [`Registrar::host_device`](crate::Registrar::host_device), if it computes on ordinary memory,
//!   or [`Registrar::host_memory_device`](crate::Registrar::host_memory_device) if it also has state;
//! - [`Device`] and [`BlockingDevice`], if it has its own memory and finishes work before returning;
//! - [`Device`] and [`StreamDevice`], if it queues work. With [`Recorder`] it can replay a run.
//!
//! Methods may be called from several threads at once, even with the same stream. The host never
//! asks for an empty or out-of-bounds range.

mod host_memory;
mod recorder;
mod vtable;

use std::ffi::c_void;
use std::marker::PhantomData;
use std::ptr::NonNull;
use std::time::Duration;

pub use host_memory::{HostDevice, HostMemory};
pub use recorder::Recorder;

use crate::{Error, Host, Result};

/// Describes one device.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct DeviceInfo {
    /// What people call it.
    pub description: String,
    /// Its memory in bytes, or 0 if unknown.
    pub total_memory: u64,
    /// The host asks for no larger allocation. 0 for no limit.
    pub largest_allocation: u64,
    /// The power of two that allocations are aligned to, and their sizes rounded up to. 0 means 8.
    pub alignment: u64,
    /// Allocating is already cheap, so the host keeps no cache of freed memory.
    pub own_pool: bool,
}

impl DeviceInfo {
    /// A device with no stated limits.
    pub fn new(description: impl Into<String>) -> Self {
        Self { description: description.into(), ..Self::default() }
    }
}

fn missing<T>(method: &str) -> Result<T> {
    Err(Error::unimplemented(format!("the device does not implement {method}")))
}

/// An open device, which owns all its threads, locks and driver state.
#[allow(unused_variables)]
pub trait Device: Sized + Send + Sync + 'static {
    /// One allocation. Dropping it frees it, and the host does so only when no queued work uses it.
    type Memory: Send + Sync + 'static;

    /// Describes each device, without opening any. If the driver is absent or finds no device, say
    /// so in an error: users see it when they ask for one.
    fn list(host: &Host) -> Result<Vec<DeviceInfo>>;

    /// Opens the device at this position in the list.
    fn open(host: &Host, ordinal: u32) -> Result<Self>;

    /// Allocates `size` bytes, never 0. On `ResourceExhausted` the host frees its cache and retries.
    fn allocate(&self, size: u64) -> Result<Self::Memory>;

    /// The bytes that are free, counting other processes' use.
    fn free_memory(&self) -> Result<u64> {
        missing("free_memory")
    }

    /// A native interface or other extension, by its versioned name.
    fn extension(&self, name: &str) -> Option<Extension<'_, Self>> {
        None
    }

    /// Readies this thread for a kernel that uses a native interface, or for a [`Recorder`]'s replay
    /// and its copies. With a recorder, calls may nest.
    fn enter(&self) -> Result<()> {
        Ok(())
    }

    /// Undoes a successful [`enter`](Self::enter).
    fn leave(&self) {}
}

/// A place in a device's memory.
pub struct At<'a, D: Device> {
    /// The allocation.
    pub memory: &'a D::Memory,
    /// The offset into it, in bytes.
    pub offset: u64,
}

/// A device whose work is done when the call returns.
#[allow(unused_variables)]
pub trait BlockingDevice: Device {
    /// Copies to the device.
    fn write(&self, target: At<'_, Self>, source: &[u8]) -> Result<()>;

    /// Copies from the device.
    fn read(&self, source: At<'_, Self>, target: &mut [u8]) -> Result<()>;

    /// Copies from `peer`, which is this device or another of its kind. On `Unimplemented` the host
    /// copies through its own memory.
    fn copy(
        &self,
        target: At<'_, Self>,
        peer: &Self,
        source: At<'_, Self>,
        length: u64,
    ) -> Result<()> {
        missing("copy")
    }
}

/// A device that queues work on streams, where it takes effect in order.
#[allow(unused_variables)]
pub trait StreamDevice: Device {
    /// A queue of work. The host drops it only when its work has finished, or the device is lost.
    type Stream: Send + Sync + 'static;
    /// A point in a stream. The host may drop it before it completes.
    type Event: Send + Sync + 'static;

    /// Makes a stream.
    fn stream(&self) -> Result<Self::Stream>;

    /// Queues a copy to the device.
    fn write(&self, stream: &Self::Stream, target: At<'_, Self>, source: HostRange) -> Result<()>;

    /// Queues a copy from the device.
    fn read(&self, stream: &Self::Stream, source: At<'_, Self>, target: HostRange) -> Result<()>;

    /// Makes an event that completes when all work queued so far has, and sees to it that this work
    /// starts. Only `timed` events are passed to [`elapsed`](Self::elapsed).
    fn record(&self, stream: &Self::Stream, timed: bool) -> Result<Self::Event>;

    /// Whether the event has completed. An error means that the device is lost.
    fn poll(&self, event: &Self::Event) -> Result<bool>;

    /// Blocks until the event completes. An error means that the device is lost.
    fn wait(&self, event: &Self::Event) -> Result<()>;

    /// Makes work queued on `stream` from now on wait for `event`.
    fn stream_wait(&self, stream: &Self::Stream, event: &Self::Event) -> Result<()>;

    /// Queues a copy from `peer`, which is this device or another of its kind. On `Unimplemented`
    /// the host copies through its own memory.
    fn copy(
        &self,
        stream: &Self::Stream,
        target: At<'_, Self>,
        peer: &Self,
        source: At<'_, Self>,
        length: u64,
    ) -> Result<()> {
        missing("copy")
    }

    /// The device's time between two complete, timed events of one stream.
    fn elapsed(&self, start: &Self::Event, end: &Self::Event) -> Result<Duration> {
        missing("elapsed")
    }

    /// Allocates host memory that the device copies quickly. The host stages transfers through it.
    fn allocate_pinned(&self, size: usize) -> Result<Pinned> {
        missing("allocate_pinned")
    }

    /// Frees what [`allocate_pinned`](Self::allocate_pinned) gave.
    fn free_pinned(&self, memory: Pinned) {}
}

/// The host's end of a queued copy. It stays valid, and the host leaves it alone, until an event
/// recorded after the copy completes. The source of a write must only be read.
#[derive(Debug)]
pub struct HostRange(*mut [u8]);

// SAFETY: it is only an address; using it takes `unsafe`.
unsafe impl Send for HostRange {}

impl HostRange {
    /// The address and the length.
    pub fn as_ptr(&self) -> *mut [u8] {
        self.0
    }
}

/// Host memory that a driver has pinned.
#[derive(Debug)]
pub struct Pinned(NonNull<[u8]>);

impl Pinned {
    /// # Safety
    /// The memory may be read and written, by the host alone, until `free_pinned` receives it.
    pub unsafe fn new(memory: NonNull<[u8]>) -> Self {
        Self(memory)
    }

    /// The address and the length.
    pub fn as_ptr(&self) -> NonNull<[u8]> {
        self.0
    }
}

/// A C table that a device `D` publishes under a name. Its functions take that type's handles, so a
/// device that wraps another cannot pass the inner one's table on.
pub struct Extension<'a, D>(*const c_void, PhantomData<&'a D>);

impl<'a, D> Extension<'a, D> {
    /// # Safety
    /// `table` has the layout that its name stands for, keeps that name's contract, and stays as it
    /// is until the device is dropped. Its functions get the device as a pointer to the [`Device`],
    /// and handles as pointers to its `Memory`, `Stream` and `Event`.
    pub unsafe fn new<T>(table: &'a T) -> Self {
        Self((&raw const *table).cast(), PhantomData)
    }
}
