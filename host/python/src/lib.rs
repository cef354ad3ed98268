//! `plugbay._native`, the extension module under the Python package in `../plugbay`. It holds what
//! must be quick or must touch the runtime. `_native.pyi` has its types.

#![allow(unexpected_cfgs, reason = "`#[pymethods]` names a system that this Rust does not know")]

mod call;
mod events;
mod failure;
mod interrupt;
mod runtime;
mod uri;

use pyo3::prelude::*;

/// The part of the package that is written in Rust.
#[pymodule(name = "_native")]
fn native(module: &Bound<'_, PyModule>) -> PyResult<()> {
    events::listen();
    module.add("__version__", env!("CARGO_PKG_VERSION"))?;
    module.add_class::<runtime::Runtime>()?;
    Ok(())
}
