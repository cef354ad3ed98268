//! Calls from Rust into code that is written in Python.
//!
//! Once the interpreter is exiting, CPython before 3.14 ends any other thread that asks for the GIL,
//! by unwinding its stack. Rust's frames would then touch objects without the GIL, and abort the
//! process. So such a thread is stopped for good where it would enter them, as 3.14 stops it.

use std::thread;

use pyo3::ffi::PyObject;
use pyo3::prelude::*;
use pyo3::types::PyTuple;
use scopeguard::ScopeGuard;

unsafe extern "C-unwind" {
    /// PyO3 declares its functions not to unwind, and never uses this one.
    fn PyObject_CallObject(function: *mut PyObject, arguments: *mut PyObject) -> *mut PyObject;
}

pub(crate) trait Invoke<'py> {
    /// As `call1`, for a function that may give up the GIL, as any that is written in Python may.
    fn invoke(
        &self,
        arguments: impl IntoPyObject<'py, Output = Bound<'py, PyTuple>, Error: Into<PyErr>>,
    ) -> PyResult<Bound<'py, PyAny>>;
}

impl<'py> Invoke<'py> for Bound<'py, PyAny> {
    fn invoke(
        &self,
        arguments: impl IntoPyObject<'py, Output = Bound<'py, PyTuple>, Error: Into<PyErr>>,
    ) -> PyResult<Bound<'py, PyAny>> {
        call(self, &arguments.into_pyobject(self.py()).map_err(Into::into)?)
    }
}

fn call<'py>(
    function: &Bound<'py, PyAny>,
    arguments: &Bound<'py, PyTuple>,
) -> PyResult<Bound<'py, PyAny>> {
    let stop = scopeguard::guard((), |()| {
        loop {
            thread::park();
        }
    });
    // SAFETY: the thread is attached, and the result is a new reference, or null with an exception.
    unsafe {
        let result = PyObject_CallObject(function.as_ptr(), arguments.as_ptr());
        ScopeGuard::into_inner(stop);
        Bound::from_owned_ptr_or_err(function.py(), result)
    }
}
