//! Devices: their memory, copies, streams and events.

use std::ffi::c_void;

use super::{PlugbayError, PlugbayHost, PlugbayStr};

/// `allocate` and `deallocate` are already cheap, so the host keeps no cache of freed memory.
pub const PLUGBAY_DEVICE_OWN_POOL: u64 = 1;

/// Describes one device. The plugin makes it.
#[repr(C)]
#[derive(Clone, Copy)]
#[cfg_attr(feature = "layout", derive(abi_stable::StableAbi))]
pub struct PlugbayDeviceInfo {
    /// `sizeof(PlugbayDeviceInfo)`.
    pub struct_size: u64,
    /// What people call it: the product's name, and anything else worth a few words.
    pub description: PlugbayStr,
    /// Its memory in bytes, or 0 if unknown.
    pub total_memory: u64,
    /// The host asks for no larger allocation. 0 for no limit.
    pub largest_allocation: u64,
    /// The host rounds the size of each allocation up to a multiple of this power of two, and the
    /// plugin aligns each to it. Offsets into an allocation are only element-aligned. 0 means 8.
    pub alignment: u64,
    /// `PLUGBAY_DEVICE_` flags.
    pub flags: u64,
}

/// Collects the answer to `PlugbayDeviceKind.list`. The host makes it.
#[repr(C)]
#[derive(Clone, Copy)]
#[cfg_attr(feature = "layout", derive(abi_stable::StableAbi))]
pub struct PlugbayDeviceSink {
    /// `sizeof(PlugbayDeviceSink)`.
    pub struct_size: u64,
    /// Adds the device with the next ordinal, and copies `info`. One call at a time, before `list`
    /// returns. Does not block; never null.
    pub add: Option<
        unsafe extern "C" fn(sink: *const PlugbayDeviceSink, info: *const PlugbayDeviceInfo),
    >,
}

/// The event will be passed to `event_elapsed`.
pub const PLUGBAY_EVENT_TIMED: u32 = 1;

/// A kind of device, such as `cuda`, whose devices are `cuda:0`, `cuda:1` and so on.
///
/// `list`, `open`, `allocate`, `deallocate`, `write` and `read` are required. Memory is a handle,
/// an offset and a length in bytes: the host never looks inside a handle, and never asks for an
/// empty or out-of-bounds range.
///
/// A device with no `stream_create` is synchronous: `stream` is always null, and work is done when
/// its call returns. A device with `stream_create` also needs `stream_destroy`, `stream_wait`,
/// `event_record`, `event_poll`, `event_wait` and `event_destroy`. Its copies and kernels are
/// queued on a stream, need not block, and take effect in the order that they were queued. The host
/// keeps all memory that they use, on either side, alive until an event shows them finished.
///
/// Every slot may be called from several threads at once, even with the same stream.
#[repr(C)]
#[derive(Clone, Copy)]
#[cfg_attr(feature = "layout", derive(abi_stable::StableAbi))]
pub struct PlugbayDeviceKind {
    /// `sizeof(PlugbayDeviceKind)`.
    pub struct_size: u64,
    /// Lower-case letters, digits, `-` and `_`, starting with a letter.
    pub name: PlugbayStr,
    /// Passed to `list` and `open`. The plugin owns it.
    pub state: *mut c_void,
    /// Tells `sink` of each device, without opening any. If the driver is absent or finds no
    /// device, return an error that says so: users see it when they ask for one. May block.
    pub list: Option<
        unsafe extern "C" fn(
            state: *mut c_void,
            host: *const PlugbayHost,
            sink: *const PlugbayDeviceSink,
        ) -> *mut PlugbayError,
    >,
    /// Makes an instance of a listed device, which owns all its threads, locks and driver state.
    /// `*device` may be any value, and is passed to the slots below. One device may be open
    /// several times. May block.
    pub open: Option<
        unsafe extern "C" fn(
            state: *mut c_void,
            host: *const PlugbayHost,
            ordinal: u32,
            device: *mut *mut c_void,
        ) -> *mut PlugbayError,
    >,
    /// Destroys an instance, after all its memory, streams, events and kernel states. May block.
    /// If null, nothing is called.
    pub close: Option<unsafe extern "C" fn(device: *mut c_void)>,
    /// Allocates `size` bytes, never 0, with any content, for use on any stream. `*handle` may be
    /// any value. Return RESOURCE_EXHAUSTED when memory is short: the host then frees its cache
    /// and tries again. May block.
    pub allocate: Option<
        unsafe extern "C" fn(
            device: *mut c_void,
            size: u64,
            handle: *mut *mut c_void,
        ) -> *mut PlugbayError,
    >,
    /// Frees an allocation that no queued work uses. May block.
    pub deallocate: Option<unsafe extern "C" fn(device: *mut c_void, handle: *mut c_void)>,
    /// Copies from host memory, which has any alignment, to the device.
    pub write: Option<
        unsafe extern "C" fn(
            device: *mut c_void,
            stream: *mut c_void,
            handle: *mut c_void,
            offset: u64,
            source: *const c_void,
            length: u64,
        ) -> *mut PlugbayError,
    >,
    /// Copies from the device to host memory, which has any alignment.
    pub read: Option<
        unsafe extern "C" fn(
            device: *mut c_void,
            stream: *mut c_void,
            handle: *mut c_void,
            offset: u64,
            target: *mut c_void,
            length: u64,
        ) -> *mut PlugbayError,
    >,
    /// Copies to `device` from `source_device`: the same instance, or another of this kind. The
    /// ranges do not overlap, and the source is ready in the order of `stream`, which is
    /// `device`'s. If null or UNIMPLEMENTED, the host copies through its own memory.
    pub copy: Option<
        unsafe extern "C" fn(
            device: *mut c_void,
            stream: *mut c_void,
            handle: *mut c_void,
            offset: u64,
            source_device: *mut c_void,
            source_handle: *mut c_void,
            source_offset: u64,
            length: u64,
        ) -> *mut PlugbayError,
    >,
    /// Makes a stream, which the host owns until `stream_destroy`. May block. If null, the device
    /// is synchronous.
    pub stream_create: Option<
        unsafe extern "C" fn(device: *mut c_void, stream: *mut *mut c_void) -> *mut PlugbayError,
    >,
    /// Destroys a stream whose work has finished, or whose device is lost. Once it returns, no work
    /// of the stream may touch any memory. May block.
    pub stream_destroy: Option<unsafe extern "C" fn(device: *mut c_void, stream: *mut c_void)>,
    /// Makes work queued on `stream` from now on wait for an event of the same instance. The host
    /// may destroy the event as soon as this returns. Should not block.
    pub stream_wait: Option<
        unsafe extern "C" fn(
            device: *mut c_void,
            stream: *mut c_void,
            event: *mut c_void,
        ) -> *mut PlugbayError,
    >,
    /// Makes an event that completes when all work queued on `stream` so far has, and sees to it
    /// that this work starts. `flags` are `PLUGBAY_EVENT_` flags. The host owns the event until
    /// `event_destroy`. Should not block.
    pub event_record: Option<
        unsafe extern "C" fn(
            device: *mut c_void,
            stream: *mut c_void,
            flags: u32,
            event: *mut *mut c_void,
        ) -> *mut PlugbayError,
    >,
    /// Sets `*complete` to 1 or 0. Does not block. Any error means that the device is lost; bad
    /// data is reported through `PlugbayCall.fault`.
    pub event_poll: Option<
        unsafe extern "C" fn(
            device: *mut c_void,
            event: *mut c_void,
            complete: *mut u32,
        ) -> *mut PlugbayError,
    >,
    /// Blocks until the event completes. Any error means that the device is lost. It has no context:
    /// queued work cannot be called back, and the host must wait for it before it frees memory.
    pub event_wait:
        Option<unsafe extern "C" fn(device: *mut c_void, event: *mut c_void) -> *mut PlugbayError>,
    /// Destroys an event, complete or not. Should not block.
    pub event_destroy: Option<unsafe extern "C" fn(device: *mut c_void, event: *mut c_void)>,
    /// Gives the device's time between two complete, timed events of one stream. Does not block.
    /// If null or UNIMPLEMENTED, traces show only when work was queued.
    pub event_elapsed: Option<
        unsafe extern "C" fn(
            device: *mut c_void,
            start: *mut c_void,
            end: *mut c_void,
            nanoseconds: *mut u64,
        ) -> *mut PlugbayError,
    >,
    /// Allocates host memory that the device copies to and from quickly. The host stages the
    /// transfers of a device with streams through it. May block. If null, or if it fails, `read`
    /// and `write` get ordinary memory.
    pub pinned_allocate: Option<
        unsafe extern "C" fn(
            device: *mut c_void,
            size: u64,
            address: *mut *mut c_void,
        ) -> *mut PlugbayError,
    >,
    /// Frees what `pinned_allocate` gave for `size` bytes, and is required with it. No queued work
    /// uses the memory. May block.
    pub pinned_deallocate:
        Option<unsafe extern "C" fn(device: *mut c_void, address: *mut c_void, size: u64)>,
    /// Gives the bytes that are free on the device, counting other processes' use. May block. If
    /// null or UNIMPLEMENTED, the host reports only its own use.
    pub free_memory:
        Option<unsafe extern "C" fn(device: *mut c_void, bytes: *mut u64) -> *mut PlugbayError>,
    /// Looks up a native interface or other extension by its versioned name, such as `host.v1`.
    /// Returns a table that lasts until `close`, or null. Does not block. If null, there are none.
    pub extension:
        Option<unsafe extern "C" fn(device: *mut c_void, name: PlugbayStr) -> *const c_void>,
    /// Readies the calling thread for the `create`, `compute` or `destroy` of a kernel that uses a
    /// native interface, for instance by making a driver context current. A device that publishes
    /// `record.v1` is also entered around a replay and its copies, so its calls may nest. Should not
    /// block. If null, nothing is called.
    pub enter: Option<unsafe extern "C" fn(device: *mut c_void) -> *mut PlugbayError>,
    /// Undoes a successful `enter`, on the same thread. If null, nothing is called.
    pub leave: Option<unsafe extern "C" fn(device: *mut c_void)>,
}

/// The native interface `host.v1`: the device's memory is ordinary memory of this process. The
/// host then fills in `PlugbayTensor.data`, and reads results with no copy. Any thread may call
/// either slot; neither blocks.
#[repr(C)]
#[derive(Clone, Copy)]
#[cfg_attr(feature = "layout", derive(abi_stable::StableAbi))]
pub struct PlugbayHostMemory {
    /// `sizeof(PlugbayHostMemory)`.
    pub struct_size: u64,
    /// Gives the address of an allocation, aligned to at least 8 bytes unless it was adopted. The
    /// address holds until the allocation is freed. Required.
    pub address:
        Option<unsafe extern "C" fn(device: *mut c_void, handle: *mut c_void) -> *mut c_void>,
    /// Makes a handle for element-aligned memory that the host owns, such as weights in a mapped
    /// file. It is only ever read. `deallocate` later frees the handle and leaves the memory. If
    /// null or UNIMPLEMENTED, the host copies the data.
    pub adopt: Option<
        unsafe extern "C" fn(
            device: *mut c_void,
            address: *const c_void,
            size: u64,
            handle: *mut *mut c_void,
        ) -> *mut PlugbayError,
    >,
}
