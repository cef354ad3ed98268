//! Named tensors, to and from a file.

use plugbay::checkpoint;
use pyo3::prelude::*;

use crate::call;
use crate::device::Device;
use crate::failure::Failure;
use crate::graph::{Named, by_name};
use crate::runtime::Runtime;
use crate::tensor::Tensor;
use crate::uri::Location;

#[pyfunction]
pub(crate) fn save_checkpoint<'py>(
    py: Python<'py>,
    runtime: &Runtime,
    uri: Location,
    tensors: Named<'py>,
) -> PyResult<()> {
    let (files, tensors) = (runtime.inner.files(), by_name(&tensors));
    call::interruptible(py, |flag| {
        checkpoint::save(&files.with_cancellation(flag.clone()), uri.0, &tensors)
    })
    .map_err(Failure::of_file)
}

#[pyfunction]
pub(crate) fn load_checkpoint(
    device: &Bound<'_, Device>,
    uri: Location,
    mmap: bool,
) -> PyResult<Vec<(String, Tensor)>> {
    let Device { inner, runtime, .. } = device.get();
    let files = runtime.get().files_to_load(mmap);
    let tensors = call::interruptible(device.py(), |flag| {
        checkpoint::load(&files.with_cancellation(flag.clone()), uri.0, inner)
    });
    let wrap = |(name, tensor)| Ok((name, Tensor::new(device, tensor)?));
    tensors.map_err(Failure::of_reading)?.into_iter().map(wrap).collect()
}
