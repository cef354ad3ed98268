//! The tape, and gradients that are written in Python.

use pyo3::exceptions::PyValueError;
use pyo3::prelude::*;

use crate::call;
use crate::context::{self, Setting};
use crate::device::Device;
use crate::invoke::Invoke;
use crate::tensor::Tensor;

/// The record of a `plugbay.Tape`.
#[pyclass(frozen, module = "plugbay._native")]
pub(crate) struct Recorder(plugbay::Tape);

#[pymethods]
impl Recorder {
    #[new]
    fn new(persistent: bool) -> Self {
        Self(if persistent { plugbay::Tape::persistent() } else { plugbay::Tape::new() })
    }

    fn start(slf: &Bound<'_, Self>) {
        context::enter(slf, Setting::Tape(slf.get().0.clone()));
    }

    fn stop(slf: &Bound<'_, Self>) -> PyResult<()> {
        // The record ends with the block, and not with its last op, if it has any.
        slf.get().0.record(|| ());
        context::leave(slf)
    }

    fn watch(&self, py: Python<'_>, tensor: &Tensor) -> PyResult<()> {
        Ok(call::finish(py, self.0.watch(&tensor.inner))?)
    }

    /// Each target comes with the gradient that reaches it, or `None` for ones.
    fn gradient<'py>(
        &self,
        py: Python<'py>,
        targets: Vec<(Bound<'py, Tensor>, Option<Bound<'py, Tensor>>)>,
        sources: Vec<Bound<'py, Tensor>>,
    ) -> PyResult<Vec<Tensor>> {
        let targets: Vec<_> = (targets.iter())
            .map(|(target, seed)| (&target.get().inner, seed.as_ref().map(|it| &it.get().inner)))
            .collect();
        let wanted = Tensor::inners(&sources);
        let gradients = call::long_ops(py, || {
            let seeds = (targets.iter())
                .map(|(target, seed)| seed.cloned().map_or_else(|| target.full_like(1.0), Ok))
                .collect::<plugbay::Result<Vec<_>>>()?;
            let targets: Vec<_> = targets.iter().map(|pair| pair.0).zip(&seeds).collect();
            self.0.gradient_with(&targets, &wanted)
        })?;
        (sources.iter().zip(gradients))
            .map(|(source, gradient)| Tensor::new(source.get().device.bind(py), gradient))
            .collect()
    }
}

/// Calls a Python function that takes lists of tensors and gives one.
pub(crate) fn call_back(
    function: &Py<PyAny>,
    near: &Py<Device>,
    lists: &[&[plugbay::Tensor]],
) -> plugbay::Result<Vec<Option<plugbay::Tensor>>> {
    context::callback(|py| {
        let lists = lists.iter().map(|list| Tensor::all(near.bind(py), list.iter().cloned()));
        let lists = pyo3::types::PyTuple::new(py, lists.collect::<PyResult<Vec<_>>>()?)?;
        let results: Vec<Option<Bound<'_, Tensor>>> = function.bind(py).invoke(lists)?.extract()?;
        Ok(results.into_iter().map(|result| Some(result?.get().inner.clone())).collect())
    })
}

/// Runs `forward(inputs)`, whose gradient is `backward(inputs, outputs, gradients)`.
#[pyfunction]
pub(crate) fn with_gradient<'py>(
    py: Python<'py>,
    inputs: Vec<Bound<'py, Tensor>>,
    forward: Py<PyAny>,
    backward: Py<PyAny>,
) -> PyResult<Vec<Tensor>> {
    let first =
        inputs.first().ok_or_else(|| PyValueError::new_err("it needs a tensor as input"))?;
    let (near, given) = (&first.get().device, Tensor::inners(&inputs));
    let kept = near.clone_ref(py);
    let outputs = call::ops(py, || {
        plugbay::custom_gradient(
            &given,
            |inputs| Ok(call_back(&forward, near, &[inputs])?.into_iter().flatten().collect()),
            move |inputs, outputs, gradients| {
                call_back(&backward, &kept, &[inputs, outputs, gradients])
            },
        )
    })?;
    Tensor::all(near.bind(py), outputs)
}
