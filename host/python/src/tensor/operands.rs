//! What Python code passes where a tensor, or a list of sizes, is wanted.

use plugbay::DType;
use pyo3::exceptions::PyTypeError;
use pyo3::intern;
use pyo3::prelude::*;
use pyo3::types::{PyFloat, PyInt, PyList, PyTuple};

use super::Tensor;
use crate::arrays;
use crate::device::Device;
use crate::invoke::Invoke;

/// A tensor, or a number, list or array that can become one.
pub(crate) enum Operand<'py> {
    Tensor(Bound<'py, Tensor>),
    Data(Bound<'py, PyAny>),
}

impl<'py> FromPyObject<'_, 'py> for Operand<'py> {
    type Error = PyErr;

    #[inline]
    fn extract(value: Borrowed<'_, 'py, PyAny>) -> PyResult<Self> {
        if let Ok(tensor) = value.cast_exact::<Tensor>() {
            return Ok(Self::Tensor(tensor.to_owned()));
        }
        let is_data = value.is_instance_of::<PyFloat>()
            || value.is_instance_of::<PyInt>()
            || value.is_instance_of::<PyList>()
            || value.is_instance_of::<PyTuple>()
            || value.hasattr(intern!(value.py(), "__array__"))?;
        if is_data {
            return Ok(Self::Data(value.to_owned()));
        }
        value.py().import("plugbay._sizes")?.getattr("check_known")?.invoke((value,))?;
        let kind = value.get_type().name()?;
        Err(PyTypeError::new_err(format!("a {kind} is not a tensor, a number, a list or an array")))
    }
}

impl<'py> Operand<'py> {
    /// Its value, if it is a number of Python's or NumPy's that an `f64` holds exactly.
    #[inline]
    pub(super) fn number(&self) -> Option<f64> {
        let Self::Data(value) = self else { return None };
        if let Ok(float) = value.cast::<PyFloat>() {
            return Some(float.value());
        }
        if !value.is_instance_of::<PyInt>() {
            // Of what has `item`, only NumPy's scalars have no length.
            let is_scalar = !value.hasattr(intern!(value.py(), "__len__")).ok()?;
            let item = is_scalar.then(|| value.call_method0("item").ok()).flatten()?;
            let is_plain = item.is_instance_of::<PyFloat>() || item.is_instance_of::<PyInt>();
            return is_plain.then(|| Self::Data(item).number()).flatten();
        }
        let integer = value.extract::<i64>().ok()?;
        (integer.unsigned_abs() <= 1 << f64::MANTISSA_DIGITS).then_some(integer as f64)
    }

    /// A tensor as it is, and other data on `device` with its own dtype.
    pub(crate) fn on(self, device: &Bound<'py, Device>) -> PyResult<Bound<'py, Tensor>> {
        self.with_floats(device, DType::F32)
    }

    /// As [`on`](Self::on), with this dtype for Python's floats.
    pub(crate) fn with_floats(
        self,
        device: &Bound<'py, Device>,
        floats: DType,
    ) -> PyResult<Bound<'py, Tensor>> {
        self.converted(device, "dense", floats)
    }

    /// A tensor as it is, and other data with the dtype and the device of `like`.
    #[inline]
    pub(crate) fn like(self, py: Python<'py>, like: &Tensor) -> PyResult<Bound<'py, Tensor>> {
        match self {
            Self::Tensor(tensor) => Ok(tensor),
            data => data.converted(like.device.bind(py), "fitted", like.inner.dtype()),
        }
    }

    fn converted(
        self,
        device: &Bound<'py, Device>,
        helper: &str,
        dtype: DType,
    ) -> PyResult<Bound<'py, Tensor>> {
        match self {
            Self::Tensor(tensor) => Ok(tensor),
            Self::Data(data) => {
                let array =
                    arrays::helper(data.py(), helper)?.invoke((&data, dtype.to_string()))?;
                Bound::new(data.py(), Device::_upload(device, &array, false)?)
            }
        }
    }
}

/// Sizes or axes: one integer, or a sequence of them, which `*args` may have wrapped once more.
pub(crate) struct Shape(pub Vec<i64>);

impl FromPyObject<'_, '_> for Shape {
    type Error = PyErr;

    fn extract(value: Borrowed<'_, '_, PyAny>) -> PyResult<Self> {
        if let Ok(size) = value.cast::<PyInt>() {
            return Ok(Self(vec![size.extract()?]));
        }
        match value.cast::<PyTuple>() {
            Ok(tuple) if tuple.len() == 1 => tuple.get_item(0)?.extract(),
            _ if value.len().is_ok() => value.extract().map(Self),
            _ => Ok(Self(vec![value.extract()?])),
        }
    }
}
