//! Makes an `__exit__` that is written in Python survive Ctrl-C.
//!
//! Python acts on a pending signal as a function begins, so its first line may never run. Nothing
//! written in Python can catch that.

use pyo3::exceptions::PyException;
use pyo3::prelude::*;
use pyo3::types::PyTuple;

use crate::invoke::Invoke;

#[pyclass(frozen, module = "plugbay._native")]
struct Exit {
    method: Py<PyAny>,
    /// `types.MethodType`, which cannot be imported once the interpreter is exiting.
    bind: Py<PyAny>,
}

#[pymethods]
impl Exit {
    fn __get__<'py>(
        slf: Bound<'py, Self>,
        manager: Option<Bound<'py, PyAny>>,
        _class: Option<Bound<'py, PyAny>>,
    ) -> PyResult<Bound<'py, PyAny>> {
        match manager {
            Some(manager) => slf.get().bind.bind(slf.py()).invoke((&slf, manager)),
            None => Ok(slf.into_any()),
        }
    }

    #[pyo3(signature = (*args))]
    fn __call__<'py>(&self, args: &Bound<'py, PyTuple>) -> PyResult<Bound<'py, PyAny>> {
        let (py, method) = (args.py(), self.method.bind(args.py()));
        let outcome = method.invoke(args.clone());
        if let Err(error) = &outcome
            && !error.is_instance_of::<PyException>(py)
        {
            let (kind, value) = (error.get_type(py), error.value(py));
            // The interruption is the error to report.
            _ = method.invoke((args.get_item(0)?, kind, value, error.traceback(py)));
        }
        outcome
    }
}

/// Decorates an `__exit__`. If it is interrupted, it is called again as if its block had been.
#[pyfunction]
pub(crate) fn retried_if_interrupted(method: Bound<'_, PyAny>) -> PyResult<Bound<'_, PyAny>> {
    let py = method.py();
    let bind = py.import("types")?.getattr("MethodType")?.unbind();
    Ok(Bound::new(py, Exit { method: method.unbind(), bind })?.into_any())
}
