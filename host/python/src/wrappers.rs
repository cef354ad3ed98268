//! The devices that wrap others.

use pyo3::exceptions::{PyKeyboardInterrupt, PyTypeError, PyValueError};
use pyo3::prelude::*;

use crate::call;
use crate::device::Device;
use crate::invoke::Invoke;

#[pyfunction]
pub(crate) fn parallel<'py>(
    py: Python<'py>,
    members: Vec<Bound<'py, Device>>,
) -> PyResult<Py<Device>> {
    let first =
        members.first().ok_or_else(|| PyValueError::new_err("a parallel device needs a member"))?;
    let inner: Vec<_> = members.iter().map(|member| member.get().inner.clone()).collect();
    first.get().sibling(py, call::finish(py, plugbay::Device::parallel(&inner))?)
}

/// Makes devices that log each op, check it against the CPU, or both.
///
/// Args:
///     log: Gets a line for each op, such as `print`. Any thread may call it.
///     verify: Runs each op on the CPU too. The first that differs raises `RuntimeError`.
///     tolerance: The relative error that is allowed. By default it depends on the dtype.
#[pyclass(frozen, module = "plugbay")]
pub(crate) struct Inspector(plugbay::wrappers::Inspector);

#[pymethods]
impl Inspector {
    #[new]
    #[pyo3(signature = (*, log = None, verify = false, tolerance = None))]
    fn new(log: Option<Bound<'_, PyAny>>, verify: bool, tolerance: Option<f64>) -> PyResult<Self> {
        let mut inspector = plugbay::wrappers::Inspector::new();
        if let Some(log) = log {
            if !log.is_callable() {
                return Err(PyTypeError::new_err(
                    "`log` takes a function of a line, such as `print`",
                ));
            }
            let log = log.unbind();
            inspector =
                inspector.log(move |line| _ = Python::try_attach(|py| tell(log.bind(py), line)));
        }
        if verify {
            inspector = inspector.verify();
        }
        Ok(Self(tolerance.into_iter().fold(inspector, |it, tolerance| it.tolerance(tolerance))))
    }

    /// The device that inspects the ops that it runs on `device`.
    fn wrap(&self, device: &Bound<'_, PyAny>) -> PyResult<Py<Device>> {
        let py = device.py();
        let device = Device::resolve(device, None)?;
        let device = device.get();
        device.sibling(py, call::finish(py, self.0.wrap(&device.inner))?)
    }

    /// How many ops have matched the CPU's results.
    #[getter]
    fn matched(&self) -> u64 {
        self.0.tally().matched
    }

    /// How many ops could not be checked, as they are random or the CPU cannot run them.
    #[getter]
    fn unchecked(&self) -> u64 {
        self.0.tally().unchecked
    }

    /// A line for the first verified op that made an infinity, and one for the first that gave a NaN.
    #[getter]
    fn non_finite(&self) -> Vec<String> {
        self.0.non_finite()
    }
}

/// A log cannot fail an op, so its exception is printed, and a Ctrl-C that it met is raised later.
fn tell(log: &Bound<'_, PyAny>, line: &str) {
    match log.invoke((line,)) {
        Err(error) if error.is_instance_of::<PyKeyboardInterrupt>(log.py()) => {
            // SAFETY: any thread may call this at any time.
            unsafe { pyo3::ffi::PyErr_SetInterrupt() }
        }
        Err(error) => error.write_unraisable(log.py(), Some(log)),
        Ok(_) => {}
    }
}
