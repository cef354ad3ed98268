//! The driver: its functions, its errors, and the devices that it lists.

use std::ffi::{c_char, c_int, c_uint, c_void};
use std::{fmt, ptr};

use cudarc::driver::sys::{self, CUdevice_attribute as Attribute, CUresult as Status};
use cudarc::driver::sys::{CUcontext, CUdevice, CUevent, CUfunction, CUmodule, CUstream};
use plugbay_api::{Code, Error, Result};

use super::search::Library;
use super::{functions, missing, text};

functions! {
    Functions in sys {
        cuInit(c_uint);
        cuDriverGetVersion(*mut c_int);
        cuDeviceGetCount(*mut c_int);
        cuDeviceGet(*mut CUdevice, c_int);
        cuDeviceGetName(*mut c_char, c_int, CUdevice);
        cuDeviceTotalMem_v2(*mut usize, CUdevice);
        cuDeviceGetAttribute(*mut c_int, Attribute, CUdevice);
        cuDeviceCanAccessPeer(*mut c_int, CUdevice, CUdevice);
        cuDevicePrimaryCtxRetain(*mut CUcontext, CUdevice);
        cuDevicePrimaryCtxRelease_v2(CUdevice);
        cuCtxPushCurrent_v2(CUcontext);
        cuCtxPopCurrent_v2(*mut CUcontext);
        cuCtxSynchronize();
        cuCtxEnablePeerAccess(CUcontext, c_uint);
        cuMemAlloc_v2(*mut u64, usize);
        cuMemFree_v2(u64);
        cuMemGetInfo_v2(*mut usize, *mut usize);
        cuMemHostAlloc(*mut *mut c_void, usize, c_uint);
        cuMemFreeHost(*mut c_void);
        cuMemcpyHtoDAsync_v2(u64, *const c_void, usize, CUstream);
        cuMemcpyDtoHAsync_v2(*mut c_void, u64, usize, CUstream);
        cuMemcpyDtoDAsync_v2(u64, u64, usize, CUstream);
        cuMemcpyPeerAsync(u64, CUcontext, u64, CUcontext, usize, CUstream);
        cuStreamCreate(*mut CUstream, c_uint);
        cuStreamSynchronize(CUstream);
        cuStreamDestroy_v2(CUstream);
        cuStreamWaitEvent(CUstream, CUevent, c_uint);
        cuStreamBeginCapture_v2(CUstream, sys::CUstreamCaptureMode);
        cuStreamEndCapture(CUstream, *mut sys::CUgraph);
        cuGraphInstantiateWithFlags(*mut sys::CUgraphExec, sys::CUgraph, u64);
        cuGraphDestroy(sys::CUgraph);
        cuGraphLaunch(sys::CUgraphExec, CUstream);
        cuGraphExecDestroy(sys::CUgraphExec);
        cuEventCreate(*mut CUevent, c_uint);
        cuEventRecord(CUevent, CUstream);
        cuEventQuery(CUevent);
        cuEventSynchronize(CUevent);
        cuEventElapsedTime(*mut f32, CUevent, CUevent);
        cuEventDestroy_v2(CUevent);
        cuModuleLoadData(*mut CUmodule, *const c_void);
        cuModuleGetFunction(*mut CUfunction, CUmodule, *const c_char);
        cuModuleUnload(CUmodule);
        cuFuncSetAttribute(CUfunction, sys::CUfunction_attribute, c_int);
        cuLaunchKernelEx(*const sys::CUlaunchConfig, CUfunction, *mut *mut c_void, *mut *mut c_void);
    }
}

/// Calls a function of a [`Driver`], and turns its status into a result that names it.
macro_rules! call {
    ($driver:expr, $name:ident($($argument:expr),* $(,)?)) => {
        $driver.check(stringify!($name), ($driver.functions.$name)($($argument),*))
    };
}
pub(super) use call;

/// After one of these the context takes no more work, for as long as the process lives.
const FATAL: &[u32] = &[
    Status::CUDA_ERROR_ECC_UNCORRECTABLE as u32,
    Status::CUDA_ERROR_NVLINK_UNCORRECTABLE as u32,
    Status::CUDA_ERROR_ILLEGAL_ADDRESS as u32,
    Status::CUDA_ERROR_LAUNCH_TIMEOUT as u32,
    Status::CUDA_ERROR_CONTEXT_IS_DESTROYED as u32,
    Status::CUDA_ERROR_ASSERT as u32,
    Status::CUDA_ERROR_HARDWARE_STACK_ERROR as u32,
    Status::CUDA_ERROR_ILLEGAL_INSTRUCTION as u32,
    Status::CUDA_ERROR_MISALIGNED_ADDRESS as u32,
    Status::CUDA_ERROR_INVALID_ADDRESS_SPACE as u32,
    Status::CUDA_ERROR_INVALID_PC as u32,
    Status::CUDA_ERROR_LAUNCH_FAILED as u32,
    Status::CUDA_ERROR_MPS_CLIENT_TERMINATED as u32,
    Status::CUDA_ERROR_EXTERNAL_DEVICE as u32,
    // CONTAINED and TENSOR_MEMORY_LEAK, which are newer than CUDA 12.0.
    226,
    721,
];

/// What to do about the usual reasons for `cuInit` to fail.
const REMEDIES: &[(Status, &str)] = &[
    (Status::CUDA_ERROR_NO_DEVICE, "see what `nvidia-smi` lists, and CUDA_VISIBLE_DEVICES"),
    (Status::CUDA_ERROR_STUB_LIBRARY, "take the toolkit's `stubs` folder off the library path"),
    (Status::CUDA_ERROR_SYSTEM_DRIVER_MISMATCH, "restart the machine after updating the driver"),
    (
        Status::CUDA_ERROR_NOT_INITIALIZED,
        "CUDA does not work in a fork of a process that used it, so start the child with `spawn`",
    ),
];

type Describe = unsafe extern "C" fn(u32, *mut *const c_char) -> u32;

pub struct Driver {
    pub(super) functions: Functions,
    /// A status's name and its meaning. They are not in the table, where a status is an enum.
    describe: [Describe; 2],
    /// The CUDA version that it is for, as 12040 for 12.4, once it has started.
    pub(super) version: i32,
}

/// One GPU.
pub struct Card {
    pub(super) handle: CUdevice,
    pub name: String,
    pub memory: u64,
    /// The compute capability, as 90 for 9.0.
    pub capability: i32,
    pub multiprocessors: i64,
}

impl fmt::Display for Card {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (major, minor) = (self.capability / 10, self.capability % 10);
        write!(f, "{}, compute capability {major}.{minor}", self.name)
    }
}

impl Driver {
    pub(super) fn new(library: &Library) -> Result<Self> {
        // SAFETY: both take a status, and the place for a string.
        let describe = unsafe {
            [
                library.function("cuGetErrorName").map_err(super::too_old)?,
                library.function("cuGetErrorString").map_err(super::too_old)?,
            ]
        };
        Ok(Self { functions: Functions::new(library)?, describe, version: 0 })
    }

    #[inline]
    pub(super) fn check(&self, function: &str, status: u32) -> Result<()> {
        if status == 0 { Ok(()) } else { Err(self.error(function, status)) }
    }

    #[cold]
    fn error(&self, function: &str, status: u32) -> Error {
        let [name, meaning] = self.describe.map(|describe| {
            let mut description = ptr::null();
            // SAFETY: the driver gives a static string, or null for a status that it lacks.
            unsafe {
                describe(status, &mut description);
                text(description)
            }
        });
        let name = name.unwrap_or(format!("error {status}"));
        let meaning = meaning.map(|meaning| format!(" ({meaning})")).unwrap_or_default();
        let message = format!("{function} gave {name}{meaning}");
        if status == Status::CUDA_ERROR_OUT_OF_MEMORY as u32 {
            Error::new(Code::ResourceExhausted, message)
        } else if FATAL.contains(&status) {
            Error::new(Code::Internal, message).device_lost()
        } else {
            Error::new(Code::Internal, message)
        }
    }

    /// Initialises the driver, and gives its version.
    pub(super) fn start(&mut self) -> Result<i32> {
        // SAFETY: it may be called any number of times.
        let status = unsafe { (self.functions.cuInit)(0) };
        self.check("cuInit", status).map_err(|error| {
            let remedy = REMEDIES.iter().find(|(known, _)| *known as u32 == status);
            let remedy = remedy.map_or("see whether `nvidia-smi` works", |(_, remedy)| remedy);
            missing(format!("NVIDIA's driver does not start: {}; {remedy}", error.message()))
        })?;
        let mut version = 0;
        // SAFETY: the result has a place.
        unsafe { call!(self, cuDriverGetVersion(&mut version))? };
        self.version = version;
        Ok(version)
    }

    pub fn cards(&self) -> Result<Vec<Card>> {
        let mut count = 0;
        // SAFETY: the result has a place.
        unsafe { call!(self, cuDeviceGetCount(&mut count))? };
        (0..count).map(|ordinal| self.card(ordinal)).collect()
    }

    pub fn card(&self, ordinal: i32) -> Result<Card> {
        let (mut handle, mut name, mut memory) = (0, [0; 256], 0);
        // SAFETY: each result has a place, and the last byte of the name stays a NUL.
        unsafe {
            call!(self, cuDeviceGet(&mut handle, ordinal))?;
            call!(self, cuDeviceGetName(name.as_mut_ptr(), 255, handle))?;
            call!(self, cuDeviceTotalMem_v2(&mut memory, handle))?;
            let attribute = |which| {
                let mut value = 0;
                call!(self, cuDeviceGetAttribute(&mut value, which, handle)).map(|()| value)
            };
            Ok(Card {
                handle,
                name: text(name.as_ptr()).unwrap_or_default(),
                memory: memory as u64,
                capability: 10
                    * attribute(Attribute::CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR)?
                    + attribute(Attribute::CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR)?,
                multiprocessors: attribute(Attribute::CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT)?
                    .into(),
            })
        }
    }
}
