//! A tensor's values, as NumPy's arrays and Python's numbers.

use plugbay::dlpack::{self, Copying};
use plugbay::{Code, Error};
use pyo3::exceptions::{PyTypeError, PyValueError};
use pyo3::prelude::*;

use super::Tensor;
use crate::invoke::Invoke;
use crate::{arrays, call};

impl Tensor {
    fn one<'py>(&self, py: Python<'py>, wanted: &str) -> PyResult<Bound<'py, PyAny>> {
        if self.inner.shape().iter().any(|&size| size != 1 && size != -1) {
            let message = format!("{:?} is not one element, so it has no {wanted}", self.inner);
            return Err(PyValueError::new_err(message));
        }
        self._view(py)?.call_method0("item")
    }
}

#[pymethods]
impl Tensor {
    /// Makes NumPy's operators leave `array + tensor` to the tensor.
    #[classattr]
    #[pyo3(name = "__array_priority__")]
    const PRIORITY: f64 = 100.0;

    /// Its values as an array, which is read-only if it shares the tensor's memory. It is not for
    /// users to hold.
    fn _view<'py>(&self, py: Python<'py>) -> PyResult<Bound<'py, PyAny>> {
        let read = || self.inner.to_array();
        self.as_array(py, read)
    }

    /// Its values as an array for a user, which shares no memory that the runtime relies on.
    fn _lend<'py>(&self, py: Python<'py>, may_copy: bool) -> PyResult<Bound<'py, PyAny>> {
        let read = || match dlpack::export_array(
            &self.inner,
            if may_copy { Copying::IfNeeded } else { Copying::Never },
        ) {
            Err(error) if !may_copy && error.code() == Code::FailedPrecondition => {
                Err(Error::invalid(format!(
                    "{:?} cannot become an array without a copy: {error}",
                    self.inner
                )))
            }
            outcome => outcome,
        };
        self.as_array(py, read)
    }

    /// Waits for the values, and gives them as a new, writable array.
    ///
    /// `numpy.asarray(tensor)` avoids the copy where it can, and is then read-only.
    fn numpy<'py>(&self, py: Python<'py>) -> PyResult<Bound<'py, PyAny>> {
        arrays::helper(py, "owned")?.invoke((self._view(py)?,))
    }

    /// Waits for the one element, and gives it as a `bool`, an `int` or a `float`.
    fn item<'py>(&self, py: Python<'py>) -> PyResult<Bound<'py, PyAny>> {
        self.one(py, "single value")
    }

    /// Waits for the values, and gives them as nested lists.
    fn tolist<'py>(&self, py: Python<'py>) -> PyResult<Bound<'py, PyAny>> {
        self._view(py)?.call_method0("tolist")
    }

    #[pyo3(signature = (dtype = None, copy = None))]
    fn __array__<'py>(
        slf: &Bound<'py, Self>,
        dtype: Option<Bound<'py, PyAny>>,
        copy: Option<bool>,
    ) -> PyResult<Bound<'py, PyAny>> {
        arrays::helper(slf.py(), "for_numpy")?.invoke((slf, dtype, copy))
    }

    /// NumPy's functions get arrays. Left alone, they would call the methods of the same names.
    #[pyo3(signature = (function, _types, args, kwargs, /))]
    fn __array_function__<'py>(
        &self,
        function: Bound<'py, PyAny>,
        _types: Bound<'py, PyAny>,
        args: Bound<'py, PyAny>,
        kwargs: Bound<'py, PyAny>,
    ) -> PyResult<Bound<'py, PyAny>> {
        arrays::helper(function.py(), "on_arrays")?.invoke((function, args, kwargs))
    }

    fn __bool__(&self, py: Python<'_>) -> PyResult<bool> {
        self.one(py, "truth value")?.is_truthy()
    }

    fn __float__(&self, py: Python<'_>) -> PyResult<f64> {
        self.item(py)?.extract()
    }

    fn __int__<'py>(&self, py: Python<'py>) -> PyResult<Bound<'py, PyAny>> {
        self.item(py)?.call_method0("__int__")
    }

    fn __index__<'py>(&self, py: Python<'py>) -> PyResult<Bound<'py, PyAny>> {
        if !self.inner.dtype().is_integer() || !self.inner.shape().is_empty() {
            return Err(PyTypeError::new_err(format!("{:?} is not an integer", self.inner)));
        }
        self.item(py)
    }

    /// A tensor with no dimensions formats as its number does.
    #[pyo3(signature = (spec, /))]
    fn __format__<'py>(slf: &Bound<'py, Self>, spec: &str) -> PyResult<Bound<'py, PyAny>> {
        if spec.is_empty() {
            return Ok(slf.str()?.into_any());
        }
        slf.get().one(slf.py(), "format")?.call_method1("__format__", (spec,))
    }

    fn __repr__<'py>(slf: &Bound<'py, Self>) -> PyResult<Bound<'py, PyAny>> {
        arrays::helper(slf.py(), "shown")?.invoke((slf,))
    }

    /// It pickles as its values and its device.
    fn __reduce__<'py>(&self, py: Python<'py>) -> PyResult<(Bound<'py, PyAny>, Bound<'py, PyAny>)> {
        let arguments = (self._view(py)?, py.None(), &self.device).into_pyobject(py)?;
        Ok((py.import("plugbay")?.getattr("tensor")?, arguments.into_any()))
    }
}

impl Tensor {
    /// Another host may have much work queued before a read, so Ctrl-C ends the wait for it.
    fn as_array<'py>(
        &self,
        py: Python<'py>,
        read: impl Send + FnOnce() -> plugbay::Result<plugbay::Array>,
    ) -> PyResult<Bound<'py, PyAny>> {
        let array = match (self.is_light, dlpack::location(self.inner.device())) {
            (true, _) => call::finish(py, read()),
            (false, Some(_)) => call::detached(py, read),
            (false, None) => call::interruptible(py, |_| read()),
        };
        arrays::view(py, array?)
    }
}
