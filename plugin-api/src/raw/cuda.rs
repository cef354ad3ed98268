//! The native interface of CUDA devices.

use std::ffi::c_void;

use super::{PlugbayError, PlugbayStr};

/// The native interface `cuda.v1`: the device is an NVIDIA GPU, used through its primary context.
/// That context is current between the device's `enter` and `leave`, and so in the `create`,
/// `compute` and `destroy` of a kernel that names this interface. Such a kernel queues its work on
/// the call's stream, with the slots below or with any CUDA library, and does not wait for it.
///
/// `device`, `stream` and `handle` are those of a `PlugbayCall` and its tensors. No slot is null.
/// Any thread may call any, and several at once. Only `compile` and `synchronize` block. The last
/// three are how the host shares tensors with other libraries, by DLPack.
#[repr(C)]
#[derive(Clone, Copy)]
#[cfg_attr(feature = "layout", derive(abi_stable::StableAbi))]
pub struct PlugbayCuda {
    /// `sizeof(PlugbayCuda)`.
    pub struct_size: u64,
    /// Gives the device's number, as `cuDeviceGet` and `cudaSetDevice` take it.
    pub ordinal: Option<unsafe extern "C" fn(device: *mut c_void) -> u32>,
    /// Gives the `CUcontext`, which lasts until the device is closed.
    pub context: Option<unsafe extern "C" fn(device: *mut c_void) -> *mut c_void>,
    /// Gives a stream's `CUstream`, which lasts as long as it. It is non-blocking: work on CUDA's
    /// default stream is not ordered with it.
    pub stream:
        Option<unsafe extern "C" fn(device: *mut c_void, stream: *mut c_void) -> *mut c_void>,
    /// Gives the `CUdeviceptr` of an allocation, aligned to 256 bytes unless it was adopted. Add a
    /// tensor's `offset`.
    pub address: Option<unsafe extern "C" fn(device: *mut c_void, handle: *mut c_void) -> u64>,
    /// Compiles CUDA C++17, which includes no header, and gives the `CUfunction` of the `extern "C"`
    /// kernel `name`. The device owns the function, which lasts until it is closed. One source is
    /// compiled once. If it does not compile, the error has the compiler's log.
    pub compile: Option<
        unsafe extern "C" fn(
            device: *mut c_void,
            source: PlugbayStr,
            name: PlugbayStr,
            function: *mut *mut c_void,
        ) -> *mut PlugbayError,
    >,
    /// Queues a `CUfunction` of this context, as `cuLaunchKernel` does. `grid` and `block` have
    /// three sizes each, and `arguments` has the address of each of the kernel's arguments. All are
    /// copied before this returns.
    pub launch: Option<
        unsafe extern "C" fn(
            device: *mut c_void,
            stream: *mut c_void,
            function: *mut c_void,
            grid: *const u32,
            block: *const u32,
            shared_bytes: u32,
            arguments: *mut *mut c_void,
        ) -> *mut PlugbayError,
    >,
    /// Makes a handle for `size` bytes, never 0, that another library owns in this context.
    /// `address` has any alignment, but kernels see only element-aligned tensors. The memory is only
    /// ever read. `deallocate` later frees the handle and leaves the memory.
    pub adopt: Option<
        unsafe extern "C" fn(
            device: *mut c_void,
            address: u64,
            size: u64,
            handle: *mut *mut c_void,
        ) -> *mut PlugbayError,
    >,
    /// Makes work queued on `later` from now on wait for the work queued on `earlier` so far. Each
    /// is a `CUstream` of this context, whoever made it, or `CU_STREAM_LEGACY` or
    /// `CU_STREAM_PER_THREAD`. Neither is used after this returns.
    pub order: Option<
        unsafe extern "C" fn(
            device: *mut c_void,
            earlier: *mut c_void,
            later: *mut c_void,
        ) -> *mut PlugbayError,
    >,
    /// Waits for all the work queued in this context so far, other libraries' included.
    pub synchronize: Option<unsafe extern "C" fn(device: *mut c_void) -> *mut PlugbayError>,
}
