//! `plugbay.Tensor`: what it is, and how an op on it enters the runtime.

mod methods;
mod operands;
mod operators;
mod values;

use pyo3::prelude::*;
use pyo3::types::PyTuple;

pub(crate) use self::operands::{Operand, Shape};
use crate::arrays::Dtype;
use crate::device::Device;
use crate::{call, context};

/// Ops on no more elements than this keep the GIL, since winning it back from another thread can
/// take thousands of times as long as they do.
const LIGHT: i64 = 1024;

/// Elements on a device. A tensor never changes: each op gives a new one.
///
/// `plugbay.tensor` and `plugbay.from_dlpack` make one. Operators broadcast as NumPy's do, but
/// never promote: a number or an array takes the tensor's dtype, and two tensors must have one.
#[pyclass(frozen, module = "plugbay")]
pub(crate) struct Tensor {
    pub(crate) inner: plugbay::Tensor,
    /// Where it is.
    #[pyo3(get)]
    pub(crate) device: Py<Device>,
    is_light: bool,
}

impl Tensor {
    /// Wraps a tensor that is on `near`, or else on another device of the same runtime.
    #[inline]
    pub(crate) fn new(near: &Bound<'_, Device>, inner: plugbay::Tensor) -> PyResult<Self> {
        let device = match near.get().inner == *inner.device() {
            true => near.clone().unbind(),
            false => near.get().sibling(near.py(), inner.device().clone())?,
        };
        let count = inner.shape().iter().fold(1_i64, |count, &size| count.saturating_mul(size));
        Ok(Self { is_light: device.get().is_cpu && count <= LIGHT, inner, device })
    }

    pub(crate) fn all(
        near: &Bound<'_, Device>,
        tensors: impl IntoIterator<Item = plugbay::Tensor>,
    ) -> PyResult<Vec<Self>> {
        tensors.into_iter().map(|tensor| Self::new(near, tensor)).collect()
    }

    pub(crate) fn inners<'a>(tensors: &'a [Bound<'_, Self>]) -> Vec<&'a plugbay::Tensor> {
        tensors.iter().map(|tensor| &tensor.get().inner).collect()
    }

    /// Runs ops that read this tensor and `others`, and that give no more than those suggest.
    #[inline]
    fn compute(
        &self,
        py: Python<'_>,
        others: &[&Self],
        work: impl Send + FnOnce(&plugbay::Tensor) -> plugbay::Result<plugbay::Tensor>,
    ) -> PyResult<Self> {
        let result = match self.is_light && others.iter().all(|other| other.is_light) {
            true => call::finish(py, context::within(|| work(&self.inner))),
            false => call::ops(py, || work(&self.inner)),
        }?;
        let home = others.iter().find(|other| other.inner.device() == result.device());
        Self::new(home.map_or(&self.device, |other| &other.device).bind(py), result)
    }
}

fn size_object(py: Python<'_>, size: i64) -> PyResult<Bound<'_, PyAny>> {
    match size {
        -1 => py.import("plugbay._sizes")?.getattr("VARYING"),
        _ => Ok(size.into_pyobject(py)?.into_any()),
    }
}

#[pymethods]
impl Tensor {
    /// The size of each dimension. It is -1 where a trace does not know it, or where the parts on
    /// a parallel device differ. Arithmetic on that -1 is an error.
    #[getter]
    fn shape<'py>(&self, py: Python<'py>) -> PyResult<Bound<'py, PyTuple>> {
        let shape = self.inner.shape();
        if !shape.contains(&-1) {
            return PyTuple::new(py, shape);
        }
        PyTuple::new(
            py,
            shape.iter().map(|&size| size_object(py, size)).collect::<PyResult<Vec<_>>>()?,
        )
    }

    /// The number of dimensions.
    #[getter]
    fn ndim(&self) -> usize {
        self.inner.shape().len()
    }

    /// The number of elements, or -1 if a size is not known.
    #[getter]
    fn size<'py>(&self, py: Python<'py>) -> PyResult<Bound<'py, PyAny>> {
        let shape = self.inner.shape();
        let count = shape.iter().fold(1_i64, |count, &size| count.saturating_mul(size));
        size_object(py, if shape.contains(&-1) { -1 } else { count })
    }

    /// The element type, as a `numpy.dtype`.
    #[getter]
    fn dtype(&self) -> Dtype {
        Dtype(self.inner.dtype())
    }

    /// The same values on a device, copied unless they are there already.
    ///
    /// A name is that of a device of this tensor's runtime.
    fn to(&self, device: &Bound<'_, PyAny>) -> PyResult<Self> {
        let py = device.py();
        let device = match device.cast::<Device>() {
            Ok(device) => device.clone(),
            Err(_) => Device::resolve(device, Some(self.device.get().runtime.bind(py)))?,
        };
        let target = &device.get().inner;
        Self::new(&device, call::ops(py, || self.inner.to(target))?)
    }

    /// The same values, through which no gradient flows.
    fn detach(&self, py: Python<'_>) -> PyResult<Self> {
        self.compute(py, &[], plugbay::Tensor::detach)
    }

    /// Names this tensor in the function that is being traced, if there is one, and returns it.
    fn named<'py>(slf: Bound<'py, Self>, name: &str) -> PyResult<Bound<'py, Self>> {
        let tensor = &slf.get().inner;
        call::ops(slf.py(), || Ok(tensor.named(name)))?;
        Ok(slf)
    }
}
