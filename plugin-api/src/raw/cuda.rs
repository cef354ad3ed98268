//! The native interface of CUDA devices.

use std::ffi::c_void;

use super::{PlugbayError, PlugbayStr};

/// The native interface `cuda.v1`: the device is an NVIDIA GPU, used through its primary context.
/// That context is current between the device's `enter` and `leave`, and so in the `create`,
/// `compute` and `destroy` of a kernel that names this interface. Such a kernel queues its work on
/// the call's stream, with the slots below or with any CUDA library, and does not wait for it.
///
/// `device`, `stream` and `handle` are those of a `PlugbayCall` and its tensors. No slot is null.
/// Any thread may call any, and several at once. Only `compile` blocks.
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
    /// Gives the `CUdeviceptr` of an allocation, aligned to 256 bytes. Add a tensor's `offset`.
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
}
