//! The passage between NumPy's arrays and the runtime's. `_arrays.py` does the converting.

use std::ffi::c_int;
use std::{ptr, slice};

use bytes::Bytes;
use plugbay::{Array, DType};
use pyo3::buffer::{PyBuffer, PyUntypedBuffer};
use pyo3::exceptions::PyTypeError;
use pyo3::prelude::*;
use pyo3::sync::PyOnceLock;
use pyo3::types::PyTuple;
use pyo3::{ffi, intern};

use crate::failure::Failure;
use crate::invoke::Invoke;

/// A function of `plugbay._arrays`, which imports NumPy and so is imported late.
pub(crate) fn helper<'py>(py: Python<'py>, name: &str) -> PyResult<Bound<'py, PyAny>> {
    static MODULE: PyOnceLock<Py<PyModule>> = PyOnceLock::new();
    let import = || py.import("plugbay._arrays").map(Bound::unbind);
    MODULE.get_or_try_init(py, import)?.bind(py).getattr(name)
}

/// An element type: in Python, a `numpy.dtype` or whatever makes one.
#[derive(Clone, Copy)]
pub(crate) struct Dtype(pub DType);

impl FromPyObject<'_, '_> for Dtype {
    type Error = PyErr;

    fn extract(value: Borrowed<'_, '_, PyAny>) -> PyResult<Self> {
        let name: String = helper(value.py(), "name_of")?.invoke((value,))?.extract()?;
        static NAMES: PyOnceLock<Vec<String>> = PyOnceLock::new();
        let names =
            NAMES.get_or_init(value.py(), || DType::ALL.iter().map(DType::to_string).collect());
        let position = names.iter().position(|known| *known == name).ok_or_else(|| {
            PyTypeError::new_err(format!("a tensor cannot hold {name}; use {}", names.join(", ")))
        })?;
        Ok(Self(DType::ALL[position]))
    }
}

impl<'py> IntoPyObject<'py> for Dtype {
    type Target = PyAny;
    type Output = Bound<'py, PyAny>;
    type Error = PyErr;

    fn into_pyobject(self, py: Python<'py>) -> PyResult<Self::Output> {
        static KNOWN: [PyOnceLock<Py<PyAny>>; DType::ALL.len()] = [const { PyOnceLock::new() }; _];
        let find = || helper(py, "dtype_named")?.invoke((self.0.to_string(),));
        match DType::ALL.iter().position(|&known| known == self.0) {
            Some(index) => {
                Ok(KNOWN[index].get_or_try_init(py, || find().map(Bound::unbind))?.bind(py).clone())
            }
            None => find(),
        }
    }
}

/// The memory of a NumPy array. Dropping it never waits for the GIL, as releasing a buffer would.
struct Lent {
    _array: Py<PyAny>,
    address: usize,
    length: usize,
}

impl AsRef<[u8]> for Lent {
    fn as_ref(&self) -> &[u8] {
        // SAFETY: NumPy neither frees nor moves the memory of an array that something else
        // refers to. It is private, or else the caller has been told not to change it meanwhile.
        unsafe { slice::from_raw_parts(ptr::with_exposed_provenance(self.address), self.length) }
    }
}

/// Shares the memory of a NumPy array in C's order and this machine's byte order.
pub(crate) fn share(array: &Bound<'_, PyAny>) -> PyResult<Array> {
    let (Dtype(dtype), shape, bytes): (_, Vec<i64>, Bound<'_, PyAny>) =
        helper(array.py(), "parts")?.invoke((array,))?.extract()?;
    let buffer = PyBuffer::<u8>::get(&bytes)?;
    let data = match buffer.as_slice_ptr().filter(|data| !data.is_empty()) {
        Some(data) => {
            let (address, length) = (data.as_ptr().expose_provenance(), data.len());
            Bytes::from_owner(Lent { _array: bytes.unbind(), address, length })
        }
        None => Bytes::new(),
    };
    Ok(Array::from_bytes(dtype, &shape, data).map_err(Failure::from)?)
}

fn ndarray(py: Python<'_>) -> PyResult<&Bound<'_, PyAny>> {
    static TYPE: PyOnceLock<Py<PyAny>> = PyOnceLock::new();
    TYPE.import(py, "numpy", "ndarray")
}

/// As [`share`], if it is a plain array of this dtype that is laid out so, and is not empty.
pub(crate) fn share_as(array: &Bound<'_, PyAny>, dtype: DType) -> Option<Array> {
    let py = array.py();
    if !array.get_type().is(ndarray(py).ok()?)
        || !array.getattr(intern!(py, "dtype")).ok()?.is(Dtype(dtype).into_pyobject(py).ok()?)
    {
        return None;
    }
    let buffer = PyUntypedBuffer::get(array).ok()?;
    let (address, length) = (buffer.buf_ptr().expose_provenance(), buffer.len_bytes());
    let shape: Vec<_> = buffer.shape().iter().map(|&size| size as i64).collect();
    let lent = Lent { _array: array.clone().unbind(), address, length };
    let data = (buffer.is_c_contiguous() && length > 0).then(|| Bytes::from_owner(lent));
    buffer.release(py);
    Array::from_bytes(dtype, &shape, data?).ok()
}

/// An array over the runtime's memory.
fn over<'py>(
    py: Python<'py>,
    memory: Memory,
    dtype: DType,
    shape: &[i64],
) -> PyResult<Bound<'py, PyAny>> {
    ndarray(py)?.call1((PyTuple::new(py, shape)?, Dtype(dtype), memory))
}

/// Bytes that Python can view. They are writable if nothing else has them.
#[pyclass(module = "plugbay._native")]
pub(crate) struct Memory(Result<Box<dyn AsMut<[u8]> + Send + Sync>, Bytes>);

impl Memory {
    /// Bytes that are read-only whoever else has them.
    pub(crate) fn shared(bytes: Bytes) -> Self {
        Self(Err(bytes))
    }
}

#[pymethods]
impl Memory {
    unsafe fn __getbuffer__(
        slf: Bound<'_, Self>,
        view: *mut ffi::Py_buffer,
        flags: c_int,
    ) -> PyResult<()> {
        let (data, length, read_only) = match &mut slf.try_borrow_mut()?.0 {
            Ok(own) => {
                let own = (**own).as_mut();
                (own.as_mut_ptr(), own.len(), 0)
            }
            Err(shared) => (shared.as_ptr().cast_mut(), shared.len(), 1),
        };
        // SAFETY: Python gave the view, which then keeps this object, and so the bytes, alive.
        let status = unsafe {
            ffi::PyBuffer_FillInfo(view, slf.as_ptr(), data.cast(), length as _, read_only, flags)
        };
        if status == 0 { Ok(()) } else { Err(PyErr::fetch(slf.py())) }
    }
}

/// An array's memory as a NumPy array, which is read-only if a tensor has that memory too.
pub(crate) fn view(py: Python<'_>, array: Array) -> PyResult<Bound<'_, PyAny>> {
    let (dtype, shape, bytes) = (array.dtype(), array.shape().to_vec(), array.bytes().clone());
    drop(array);
    let memory = Memory(bytes.try_into_mut().map(|own| Box::new(own) as _));
    over(py, memory, dtype, &shape)
}

/// What a tensor has given up, which Python gets as a writable NumPy array.
pub(crate) struct Owned(Memory, DType, Vec<i64>);

impl Owned {
    pub(crate) fn new(tensor: plugbay::Tensor) -> plugbay::Result<Self> {
        let (dtype, shape) = (tensor.dtype(), tensor.shape().to_vec());
        Ok(Self(Memory(Ok(Box::new(tensor.into_bytes()?))), dtype, shape))
    }
}

impl<'py> IntoPyObject<'py> for Owned {
    type Target = PyAny;
    type Output = Bound<'py, PyAny>;
    type Error = PyErr;

    fn into_pyobject(self, py: Python<'py>) -> PyResult<Self::Output> {
        over(py, self.0, self.1, &self.2)
    }
}
