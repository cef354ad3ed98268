//! Recording a device's launches once, and replaying them.

use std::ffi::c_void;

use super::PlugbayError;

/// Since 1.1. The extension `record.v1`: the device can record launches and queue them again as one,
/// as CUDA graphs and command buffers do. It needs streams, `copy` within one instance, and every
/// slot here; without one of those the host records nothing.
///
/// When a model keeps getting inputs of one shape, the host calls `begin`, then `compute` for a run
/// of kernels that have `PLUGBAY_KERNEL_RECORDABLE`, then `end`, all on one thread. Those calls
/// must have no effect but to be recorded. A replay does their work with the same memory, shapes,
/// attributes and host-valued inputs, on whatever that memory holds by then. So a recording must
/// copy all but the memory, and must not need the stream that made it. Scratch from
/// `PlugbayCall.allocate` lasts as long as the recording, and its later calls may get the same. The
/// host copies each run's inputs to the recorded memory, and its results from it. If any of this
/// fails, and the device is not lost, the host launches the kernels one by one as before.
///
/// Any thread may call any slot, and several at once. During a recording the host may allocate, free
/// and wait, on that thread too, but gives the recording's stream to no other slot. On CUDA, that
/// takes the relaxed mode of capture.
#[repr(C)]
#[derive(Clone, Copy)]
#[cfg_attr(feature = "layout", derive(abi_stable::StableAbi))]
pub struct PlugbayRecorder {
    /// `sizeof(PlugbayRecorder)`.
    pub struct_size: u64,
    /// The host records only where that saves it this many launches for each copy in or out that
    /// it adds. With 0 it records all that it can.
    pub launches_per_copy: u64,
    /// Makes a stream that records. The host passes it only as `PlugbayCall.stream`, and to `end`.
    /// May block.
    pub begin: Option<
        unsafe extern "C" fn(device: *mut c_void, stream: *mut *mut c_void) -> *mut PlugbayError,
    >,
    /// Makes a recording of a stream from `begin`, and destroys that stream even if this fails. It
    /// is also called after a kernel has failed, and its result is then destroyed unused. The host
    /// owns the recording until `destroy`. May block.
    pub end: Option<
        unsafe extern "C" fn(
            device: *mut c_void,
            stream: *mut c_void,
            recording: *mut *mut c_void,
        ) -> *mut PlugbayError,
    >,
    /// Queues the recorded work, in its order, on a stream from `stream_create`. One recording is
    /// always replayed on one stream, one call at a time, perhaps while earlier replays are still
    /// queued. Should not block.
    pub replay: Option<
        unsafe extern "C" fn(
            device: *mut c_void,
            stream: *mut c_void,
            recording: *mut c_void,
        ) -> *mut PlugbayError,
    >,
    /// Destroys a recording whose replays have finished, or whose device is lost. The memory and
    /// the node states that it names may be gone already. May block.
    pub destroy: Option<unsafe extern "C" fn(device: *mut c_void, recording: *mut c_void)>,
}
