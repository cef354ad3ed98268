//! DLPack's capsules. The runtime does the sharing, and `_tensors.py` talks to a producer.

use std::ffi::CStr;
use std::ptr::{self, NonNull};

use plugbay::Code;
use plugbay::dlpack::{self, Copying, ExportOptions, Format, Location, Managed, Stream};
use pyo3::exceptions::{PyBufferError, PyValueError};
use pyo3::ffi;
use pyo3::prelude::*;
use pyo3::types::PyCapsule;

use crate::call;
use crate::device::Device;
use crate::failure::Failure;
use crate::runtime::Runtime;
use crate::tensor::Tensor;

/// Each format, with its capsule's name before and after a consumer has taken the tensor.
const NAMES: [(Format, &CStr, &CStr); 2] = [
    (Format::Versioned, c"dltensor_versioned", c"used_dltensor_versioned"),
    (Format::Legacy, c"dltensor", c"used_dltensor"),
];

/// DLPack's `kDLExtDev`, for a device whose memory no other library can reach.
const OTHER_DEVICE: i32 = 12;

/// Takes the tensor out of a capsule that still has it.
///
/// # Safety
/// The thread is attached, and `capsule` is an object. A capsule with DLPack's name keeps its contract.
unsafe fn take(capsule: *mut ffi::PyObject) -> Option<Managed> {
    // SAFETY: the caller's promise. None of these fails on a valid capsule, whose new name says
    // that the tensor has another owner.
    unsafe {
        let (format, name, used) =
            NAMES.into_iter().find(|it| ffi::PyCapsule_IsValid(capsule, it.1.as_ptr()) != 0)?;
        let tensor = NonNull::new(ffi::PyCapsule_GetPointer(capsule, name.as_ptr()))?;
        ffi::PyCapsule_SetName(capsule, used.as_ptr());
        Some(Managed::from_raw(tensor, format))
    }
}

unsafe extern "C" fn destroy(capsule: *mut ffi::PyObject) {
    let [mut kind, mut value, mut traceback] = [ptr::null_mut(); 3];
    // SAFETY: Python calls this attached, with our capsule. An exception may be on its way, and
    // the tensor may be the last owner of another library's, whose deleter runs Python code.
    #[allow(deprecated, reason = "what replaces these is not in Python 3.11")]
    unsafe {
        ffi::PyErr_Fetch(&mut kind, &mut value, &mut traceback);
        drop(take(capsule));
        ffi::PyErr_Restore(kind, value, traceback);
    }
}

fn copying(copy: Option<bool>) -> Copying {
    copy.map_or(Copying::IfNeeded, |copy| if copy { Copying::Always } else { Copying::Never })
}

fn refusal(failure: Failure) -> PyErr {
    match failure {
        Failure::Runtime(error)
            if matches!(
                error.code(),
                Code::FailedPrecondition | Code::Unimplemented | Code::NotFound
            ) =>
        {
            PyBufferError::new_err(error.to_string())
        }
        other => other.into(),
    }
}

#[pymethods]
impl Tensor {
    /// Lends the tensor to another library, as the array API standard describes.
    #[pyo3(signature = (*, stream = None, max_version = None, dl_device = None, copy = None))]
    fn __dlpack__<'py>(
        &self,
        py: Python<'py>,
        stream: Option<i64>,
        max_version: Option<(u32, u32)>,
        dl_device: Option<(i32, i32)>,
        copy: Option<bool>,
    ) -> PyResult<Bound<'py, PyCapsule>> {
        let (format, name, _) = NAMES[usize::from(max_version.is_none_or(|(major, _)| major < 1))];
        let mut options = ExportOptions::default();
        (options.format, options.copying) = (format, copying(copy));
        options.location =
            dl_device.map(|(device_type, device_id)| Location { device_type, device_id });
        // SAFETY: by the protocol, the number is a stream of the consumer's.
        let stream = stream.map(|stream| unsafe { Stream::from_raw(stream) });
        options.stream = stream.transpose().map_err(Failure::from)?;
        let tensor =
            call::detached(py, || dlpack::export(&self.inner, &options)).map_err(refusal)?;
        // SAFETY: the pointer is what this name promises, and `destroy` frees it unless it is taken.
        unsafe {
            PyCapsule::new_with_pointer_and_destructor(py, tensor.into_raw(), name, Some(destroy))
        }
    }

    /// DLPack's type and number of its device.
    fn __dlpack_device__(&self) -> (i32, i32) {
        dlpack::location(self.inner.device())
            .map_or((OTHER_DEVICE, 0), |it| (it.device_type, it.device_id))
    }
}

#[pymethods]
impl Runtime {
    /// The device that can use the memory of one of DLPack's.
    fn _device_at(slf: &Bound<'_, Self>, device_type: i32, device_id: i32) -> PyResult<Py<Device>> {
        let (runtime, location) = (&slf.get().inner, Location { device_type, device_id });
        Device::new(
            slf,
            call::detached(slf.py(), || dlpack::device(runtime, location)).map_err(refusal)?,
        )
    }
}

#[pymethods]
impl Device {
    /// The stream that a producer must make wait for its work.
    fn _stream(&self) -> Option<i64> {
        dlpack::stream(&self.inner).map(Stream::into_raw)
    }

    fn _import(
        slf: &Bound<'_, Self>,
        capsule: &Bound<'_, PyAny>,
        copy: Option<bool>,
    ) -> PyResult<Tensor> {
        // SAFETY: the thread is attached, and whoever names a capsule so promises its content.
        let tensor = unsafe { take(capsule.as_ptr()) }.ok_or_else(|| {
            PyValueError::new_err("`__dlpack__` did not give a DLPack capsule that is still unused")
        })?;
        let device = &slf.get().inner;
        let imported = call::detached(slf.py(), || dlpack::import(device, tensor, copying(copy)));
        Tensor::new(slf, imported.map_err(refusal)?)
    }
}
