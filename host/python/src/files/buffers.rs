//! A file's bytes on their way to and from Python, without a copy.

use std::slice;

use pyo3::exceptions::PyTypeError;
use pyo3::ffi;
use pyo3::prelude::*;
use pyo3::types::PyBytes;

/// The memory of a bytes-like object, which cannot move or be resized while this lives. As with
/// `os.read` and `os.write`, it is for the program to keep other threads from using it meanwhile.
pub(super) struct Borrowed<'py> {
    view: Box<ffi::Py_buffer>,
    _attached: Python<'py>,
}

impl<'py> Borrowed<'py> {
    /// Any contiguous buffer. PyO3's own type refuses scalars and the arrays of ctypes.
    pub(super) fn new(object: &Bound<'py, PyAny>) -> PyResult<Self> {
        let mut view = Box::new(ffi::Py_buffer::new());
        // SAFETY: both pointers are valid, and the view does not move.
        match unsafe { ffi::PyObject_GetBuffer(object.as_ptr(), &mut *view, ffi::PyBUF_SIMPLE) } {
            0 => Ok(Self { view, _attached: object.py() }),
            _ => Err(PyErr::fetch(object.py())),
        }
    }

    pub(super) fn bytes(&self) -> &[u8] {
        match self.view.len as usize {
            0 => &[],
            // SAFETY: a simple buffer has this many bytes, for as long as it is held.
            length => unsafe { slice::from_raw_parts(self.view.buf.cast(), length) },
        }
    }

    pub(super) fn bytes_mut(&mut self) -> PyResult<&mut [u8]> {
        match self.view.len as usize {
            _ if self.view.readonly != 0 => Err(PyTypeError::new_err("the buffer is read-only")),
            0 => Ok(&mut []),
            // SAFETY: as in `bytes`, and its owner lets it be written.
            length => Ok(unsafe { slice::from_raw_parts_mut(self.view.buf.cast(), length) }),
        }
    }
}

impl Drop for Borrowed<'_> {
    fn drop(&mut self) {
        // SAFETY: the view was filled in, is released once, and cannot leave the attached thread.
        unsafe { ffi::PyBuffer_Release(&mut *self.view) }
    }
}

/// A new `bytes` of `length`, and what `fill` returned after writing to it.
///
/// `PyBytes::new_with` would first touch every page, with the GIL held. `bytes(n)` gets zeroed ones.
pub(super) fn new_bytes<T>(
    py: Python<'_>,
    length: u64,
    fill: impl FnOnce(&mut [u8]) -> PyResult<T>,
) -> PyResult<(Bound<'_, PyBytes>, T)> {
    // The shortest may be shared objects.
    if length < 4096 {
        let mut content = vec![0; length as usize];
        return fill(&mut content).map(|result| (PyBytes::new(py, &content), result));
    }
    let bytes = py.get_type::<PyBytes>().call1((length,))?.cast_into::<PyBytes>()?;
    // SAFETY: the object is new and has this length, and nothing else has seen it.
    let content = unsafe {
        slice::from_raw_parts_mut(ffi::PyBytes_AsString(bytes.as_ptr()).cast(), length as usize)
    };
    fill(content).map(|result| (bytes, result))
}
