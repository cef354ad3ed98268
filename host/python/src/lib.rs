//! `plugbay._native`, the extension module under the Python package in `../plugbay`. It holds what
//! must be quick or must touch the runtime. `_native.pyi` has its types.

#![allow(unexpected_cfgs, reason = "`#[pymethods]` names a system that this Rust does not know")]

mod arrays;
mod autodiff;
mod by_name;
mod call;
mod checkpoint;
mod context;
mod device;
mod dlpack;
mod events;
mod exit;
mod failure;
mod files;
mod graph;
mod interrupt;
mod invoke;
mod plan;
mod runtime;
mod tensor;
mod tensorflow;
mod uri;
mod wrappers;

use pyo3::prelude::*;

/// The part of the package that is written in Rust.
#[pymodule(name = "_native")]
fn native(module: &Bound<'_, PyModule>) -> PyResult<()> {
    events::listen();
    module.add("__version__", env!("CARGO_PKG_VERSION"))?;
    module.add("LONGEST_URI", plugbay::fs::Uri::LONGEST)?;
    module.add_class::<autodiff::Recorder>()?;
    module.add_class::<context::Block>()?;
    module.add_class::<device::Device>()?;
    module.add_class::<graph::Graph>()?;
    module.add_class::<plan::Plan>()?;
    module.add_class::<runtime::Runtime>()?;
    module.add_class::<tensor::Tensor>()?;
    module.add_class::<wrappers::Inspector>()?;
    module.add_function(wrap_pyfunction!(autodiff::with_gradient, module)?)?;
    module.add_function(wrap_pyfunction!(checkpoint::load_checkpoint, module)?)?;
    module.add_function(wrap_pyfunction!(checkpoint::save_checkpoint, module)?)?;
    module.add_function(wrap_pyfunction!(context::is_recording, module)?)?;
    module.add_function(wrap_pyfunction!(context::placement, module)?)?;
    module.add_function(wrap_pyfunction!(context::synchronous, module)?)?;
    module.add_function(wrap_pyfunction!(exit::retried_if_interrupted, module)?)?;
    module.add_function(wrap_pyfunction!(uri::escaped, module)?)?;
    module.add_function(wrap_pyfunction!(uri::without_secrets, module)?)?;
    module.add_function(wrap_pyfunction!(wrappers::parallel, module)?)?;
    files::register(module)?;
    Ok(())
}
