//! A graph that is ready to run on one device, and the short way to run it on NumPy's arrays.

use std::hash::{DefaultHasher, Hash, Hasher};
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::{Duration, Instant};

use plugbay::{Array, ValueInfo};
use pyo3::prelude::*;
use pyo3::types::{PyDict, PyString, PyTuple};

use crate::arrays::{self, Owned};
use crate::device::Device;
use crate::graph::{Named, Node, by_name, nodes};
use crate::tensor::Tensor;
use crate::{call, context};

/// Ctrl-C can wait for a run this short, and listening for it takes three system calls.
const BRIEF: Duration = Duration::from_millis(1);

#[pyclass(frozen, module = "plugbay._native")]
pub(crate) struct Plan {
    inner: plugbay::Plan,
    device: Py<Device>,
    inputs: Vec<Py<PyString>>,
    outputs: Vec<Py<PyString>>,
    /// A hash of the shapes of the last run, if another on those is sure to be brief.
    brief: AtomicU64,
}

impl Plan {
    pub(crate) fn new(
        py: Python<'_>,
        inner: plugbay::Plan,
        outputs: &[ValueInfo],
        device: Py<Device>,
    ) -> Self {
        let names = |values: &[ValueInfo]| {
            values.iter().map(|value| PyString::new(py, &value.name).unbind()).collect()
        };
        Self {
            inputs: names(inner.inputs()),
            outputs: names(outputs),
            inner,
            device,
            brief: 0.into(),
        }
    }

    /// The inputs in order, if each is given once, and is an array that needs no converting.
    fn ready(
        &self,
        positional: &Bound<'_, PyTuple>,
        named: &Bound<'_, PyDict>,
    ) -> Option<Vec<Array>> {
        let mapping =
            positional.get_item(0).ok().filter(|_| positional.len() == 1 && named.is_empty());
        let (count, named) = match mapping.as_ref().map(|only| only.cast_exact::<PyDict>()) {
            Some(Ok(mapping)) => (0, mapping),
            _ => (positional.len(), named),
        };
        let array = |(index, (name, info)): (usize, (&Py<PyString>, &ValueInfo))| {
            let value = if index < count {
                positional.get_item(index).ok()?
            } else {
                named.get_item(name).ok()??
            };
            arrays::share_as(&value, info.dtype?)
        };
        let inputs = self.inputs.iter().zip(self.inner.inputs()).enumerate();
        (count + named.len() == self.inputs.len()).then(|| inputs.map(array).collect())?
    }
}

#[pymethods]
impl Plan {
    fn run<'py>(&self, py: Python<'py>, inputs: Named<'py>) -> PyResult<Vec<Tensor>> {
        let inputs = by_name(&inputs);
        let outputs = call::long_ops(py, || self.inner.run(&inputs))?;
        Tensor::all(self.device.bind(py), outputs.into_iter().map(|(_, tensor)| tensor))
    }

    /// As `run`, but the outputs become arrays before Python can refer to them, so with no copy.
    fn run_to_arrays<'py>(&self, py: Python<'py>, inputs: Named<'py>) -> PyResult<Vec<Owned>> {
        let inputs = by_name(&inputs);
        Ok(call::long_ops(py, || {
            self.inner.run(&inputs)?.into_iter().map(|(_, tensor)| Owned::new(tensor)).collect()
        })?)
    }

    /// All of `Function.run`, for the usual call. `None` leaves any other to the package, which has
    /// the conversions and the errors.
    fn try_run<'py>(
        &self,
        positional: &Bound<'py, PyTuple>,
        named: &Bound<'py, PyDict>,
    ) -> PyResult<Option<Bound<'py, PyDict>>> {
        let (py, device) = (positional.py(), self.device.get());
        let is_planned = device._is_usable() && !context::is_recording();
        let Some(arrays) = is_planned.then(|| self.ready(positional, named)).flatten() else {
            return Ok(None);
        };
        let run = || {
            let inputs = arrays.iter().map(|array| device.inner.upload(array));
            let inputs = inputs.collect::<plugbay::Result<Vec<_>>>()?;
            self.inner.call(&Vec::from_iter(&inputs))?.into_iter().map(Owned::new).collect()
        };
        let (mut shapes, start) = (DefaultHasher::new(), Instant::now());
        arrays.iter().for_each(|array| array.shape().hash(&mut shapes));
        let outputs: Vec<_> = match self.brief.load(Ordering::Relaxed) == shapes.finish() {
            true => call::ops(py, run),
            false => call::long_ops(py, run),
        }?;
        let is_brief = start.elapsed() < BRIEF && self.inner.is_straight();
        self.brief.store(if is_brief { shapes.finish() } else { 0 }, Ordering::Relaxed);
        let results = PyDict::new(py);
        self.outputs
            .iter()
            .zip(outputs)
            .try_for_each(|(name, array)| results.set_item(name, array))?;
        Ok(Some(results))
    }

    fn nodes(&self) -> Vec<Node> {
        nodes(self.inner.nodes())
    }
}
