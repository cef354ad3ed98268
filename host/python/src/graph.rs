//! The graphs and plans behind `plugbay.Function` and `plugbay.Model`.

use std::collections::BTreeMap;

use plugbay::{Bytes, Dim, Function, Model, NodePlan, PlanOptions, ValueInfo};
use pyo3::prelude::*;
use pyo3::pybacked::PyBackedBytes;

use crate::arrays::Dtype;
use crate::autodiff::call_back;
use crate::call;
use crate::device::Device;
use crate::failure::Failure;
use crate::plan::Plan;
use crate::runtime::Runtime;
use crate::tensor::Tensor;
use crate::uri::Location;

/// A declared dimension. `None` is any size.
#[derive(FromPyObject, IntoPyObject)]
enum Size {
    Fixed(i64),
    Named(String),
}

/// A value's name, dtype and dimensions.
type Declared = (String, Option<Dtype>, Option<Vec<Option<Size>>>);

fn declared(values: &[ValueInfo]) -> Vec<Declared> {
    let size = |dim: &Dim| match dim {
        Dim::Fixed(size @ 0..) => Some(Size::Fixed(*size)),
        Dim::Named(name) => Some(Size::Named(name.clone())),
        _ => None,
    };
    let describe = |ValueInfo { name, dtype, shape, .. }: &ValueInfo| {
        (name.clone(), dtype.map(Dtype), shape.as_ref().map(|dims| dims.iter().map(size).collect()))
    };
    values.iter().map(describe).collect()
}

/// The fields of `plugbay.NodePlan`, which Python gets as a `dict`.
#[derive(IntoPyObject)]
pub(crate) struct Node {
    name: String,
    op: String,
    depth: usize,
    route: String,
    kernels: Vec<String>,
    reason: Option<String>,
    precision: String,
}

pub(crate) fn nodes(nodes: Vec<NodePlan>) -> Vec<Node> {
    let node = |NodePlan { name, op, depth, route, kernels, reason, precision, .. }| Node {
        name,
        op,
        depth,
        route: route.to_string(),
        kernels,
        reason,
        precision: precision.to_string(),
    };
    nodes.into_iter().map(node).collect()
}

pub(crate) type Named<'py> = Vec<(String, Bound<'py, Tensor>)>;

pub(crate) fn by_name<'a>(tensors: &'a Named<'_>) -> Vec<(&'a str, plugbay::Tensor)> {
    tensors.iter().map(|(name, tensor)| (&**name, tensor.get().inner.clone())).collect()
}

/// Ops and their weights, on no device.
#[pyclass(frozen, module = "plugbay._native")]
pub(crate) struct Graph(Function);

#[pymethods]
impl Graph {
    #[staticmethod]
    fn load(py: Python<'_>, runtime: &Runtime, uri: Location, mmap: bool) -> PyResult<Self> {
        let model = call::interruptible(py, |flag| {
            Model::load_with(
                &runtime.files_to_load(mmap).with_cancellation(flag.clone()),
                uri.0,
                |_, _| {},
            )
        });
        Ok(Self(model.map_err(Failure::of_reading)?.into()))
    }

    #[staticmethod]
    fn decode(py: Python<'_>, content: PyBackedBytes) -> PyResult<Self> {
        let model = call::interruptible(py, |_| Model::from_bytes(Bytes::from_owner(content)));
        Ok(Self(model.map_err(Failure::of_reading)?.into()))
    }

    fn encode(&self, py: Python<'_>) -> PyResult<Vec<u8>> {
        Ok(call::detached(py, || self.0.encode())?)
    }

    fn fingerprint(&self, py: Python<'_>) -> PyResult<u128> {
        Ok(call::detached(py, || self.0.fingerprint())?)
    }

    fn has_remote_weights(&self) -> bool {
        self.0.has_remote_weights()
    }

    fn metadata(&self) -> &BTreeMap<String, String> {
        self.0.metadata()
    }

    /// `body` takes a list of tensors, and gives one.
    #[staticmethod]
    fn trace(
        py: Python<'_>,
        device: Py<Device>,
        inputs: Vec<(String, Dtype, Vec<Option<Size>>)>,
        outputs: Vec<String>,
        body: Py<PyAny>,
    ) -> PyResult<Self> {
        let dim = |size| match size {
            Some(Size::Fixed(size)) => Dim::from(size),
            Some(Size::Named(name)) => Dim::Named(name),
            None => Dim::Any,
        };
        let inputs: Vec<_> = (inputs.into_iter())
            .map(|(name, dtype, sizes)| ValueInfo::new(&name, dtype.0, sizes.into_iter().map(dim)))
            .collect();
        let outputs: Vec<_> = outputs.iter().map(String::as_str).collect();
        Ok(Self(call::ops(py, || {
            Function::trace(&device.get().inner, &inputs, &outputs, |inputs| {
                Ok(call_back(&body, &device, &[inputs])?.into_iter().flatten().collect())
            })
        })?))
    }

    /// Its inputs, its optional inputs and its outputs.
    fn signature(&self) -> [Vec<Declared>; 3] {
        [self.0.inputs(), self.0.optional_inputs(), self.0.outputs()].map(declared)
    }

    fn values(&self) -> Vec<&str> {
        self.0.values().collect()
    }

    fn with_outputs(&self, py: Python<'_>, names: Vec<String>) -> PyResult<Self> {
        let names: Vec<_> = names.iter().map(String::as_str).collect();
        Ok(Self(call::detached(py, || self.0.with_outputs(&names))?))
    }

    fn weights(&self, device: &Bound<'_, Device>) -> PyResult<Vec<(String, Tensor)>> {
        let target = &device.get().inner;
        let weights = call::long_ops(device.py(), || self.0.weights(target))?;
        weights.into_iter().map(|(name, weight)| Ok((name, Tensor::new(device, weight)?))).collect()
    }

    fn with_weights<'py>(&self, py: Python<'py>, weights: Named<'py>) -> PyResult<Self> {
        let weights = by_name(&weights);
        Ok(Self(call::long_ops(py, || self.0.with_weights(&weights))?))
    }

    /// The same graph, whose `call` has this precision.
    fn with_precision(&self, precision: &str) -> PyResult<Self> {
        Ok(Self(self.0.with_precision(precision.parse().map_err(Failure::from)?)))
    }

    /// The call that tapes, traces and wrapper devices see.
    fn call<'py>(
        &self,
        device: &Bound<'py, Device>,
        inputs: Vec<Bound<'py, Tensor>>,
    ) -> PyResult<Vec<Tensor>> {
        let (target, inputs) = (&device.get().inner, Tensor::inners(&inputs));
        Tensor::all(device, call::long_ops(device.py(), || self.0.call(target, &inputs))?)
    }

    fn plan(
        &self,
        py: Python<'_>,
        device: Py<Device>,
        strict: bool,
        precision: &str,
        optional: Vec<String>,
    ) -> PyResult<Plan> {
        let mut options = PlanOptions::default();
        (options.strict, options.optional_inputs) = (strict, optional);
        options.precision = precision.parse().map_err(Failure::from)?;
        let inner = call::interruptible(py, |_| self.0.plan(&device.get().inner, &options))?;
        Ok(Plan::new(py, inner, self.0.outputs(), device))
    }

    /// How each node would run, without downloading the weights that do not decide it.
    fn nodes(
        &self,
        py: Python<'_>,
        device: &Device,
        strict: bool,
        precision: &str,
    ) -> PyResult<Vec<Node>> {
        let mut options = PlanOptions::default();
        options.strict = strict;
        options.precision = precision.parse().map_err(Failure::from)?;
        Ok(nodes(call::interruptible(py, |_| self.0.placement(&device.inner, &options))?))
    }

    fn save(&self, py: Python<'_>, runtime: &Runtime, uri: Location) -> PyResult<()> {
        call::interruptible(py, |_| self.0.save(&runtime.inner, uri.0)).map_err(Failure::of_file)
    }

    fn __str__(&self) -> String {
        self.0.to_string()
    }
}
