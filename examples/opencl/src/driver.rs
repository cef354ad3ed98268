//! Finds the drivers' devices, and puts their errors in Plugbay's terms.

use std::sync::{Mutex, PoisonError};

use opencl3::device::{CL_DEVICE_TYPE_ALL, Device, get_all_devices};
use opencl3::error_codes::*;
use plugbay_api::{Code, Error, Result};

/// Every device, or why there is none. The first call loads the OpenCL library.
pub fn devices() -> Result<Vec<Device>> {
    // While one thread starts PoCL, it tells the others that it has no devices.
    static ASKING: Mutex<()> = Mutex::new(());
    let _turn = ASKING.lock().unwrap_or_else(PoisonError::into_inner);
    let why = match get_all_devices(CL_DEVICE_TYPE_ALL) {
        Ok(ids) if !ids.is_empty() => return Ok(ids.into_iter().map(Device::new).collect()),
        Ok(_) => "the OpenCL drivers found no device; `clinfo` shows what they see",
        Err(ClError(DLOPEN_RUNTIME_LOAD_FAILED)) => {
            "libOpenCL.so.1 cannot be loaded; install it (ocl-icd-libopencl1) and a driver"
        }
        Err(ClError(CL_PLATFORM_NOT_FOUND_KHR)) => {
            "no OpenCL driver is installed; install your hardware's, or pocl-opencl-icd for the CPU"
        }
        Err(error) => return Err(failure(error)),
    };
    Err(Error::new(Code::Unavailable, why))
}

pub fn failure(error: impl Into<ClError>) -> Error {
    let error = error.into();
    let code = match error.0 {
        CL_MEM_OBJECT_ALLOCATION_FAILURE
        | CL_INVALID_BUFFER_SIZE
        | CL_OUT_OF_RESOURCES
        | CL_OUT_OF_HOST_MEMORY => Code::ResourceExhausted,
        _ => Code::Internal,
    };
    Error::new(code, format!("the OpenCL driver reported {error}"))
}
