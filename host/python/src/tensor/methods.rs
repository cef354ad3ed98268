//! The ops that are a tensor's methods.

use plugbay::wrappers::Reduction;
use plugbay::{Array, Attribute, DType, Tensor as Inner};
use pyo3::exceptions::PyValueError;
use pyo3::prelude::*;
use pyo3::types::PyDict;

use super::{Operand, Shape, Tensor};
use crate::arrays::Dtype;
use crate::invoke::Invoke;
use crate::{by_name, call};

macro_rules! elementwise {
    ($($method:ident $doc:literal,)*) => {
        #[pymethods]
        impl Tensor {$(
            #[doc = $doc]
            fn $method(&self, py: Python<'_>) -> PyResult<Self> {
                self.compute(py, &[], Inner::$method)
            }
        )*}
    };
}
elementwise! {
    abs "The absolute value of each element.",
    sqrt "The square root of each element.",
    exp "The exponential of each element.",
    log "The natural logarithm of each element.",
    sin "The sine of each element.",
    cos "The cosine of each element.",
    erf "The error function of each element.",
    tanh "The hyperbolic tangent of each element.",
    sigmoid "The logistic function of each element.",
    relu "Each element, or 0 if that is greater.",
    gelu "The Gaussian error linear unit of each element, with no approximation.",
}

impl Tensor {
    fn reduce(
        &self,
        py: Python<'_>,
        axis: Option<Shape>,
        keep: bool,
        op: fn(&Inner, &[i64], bool) -> plugbay::Result<Inner>,
    ) -> PyResult<Self> {
        self.compute(py, &[], |this| match axis {
            Some(Shape(axes)) if axes.is_empty() => Ok(this.clone()),
            Some(Shape(axes)) => op(this, &axes, keep),
            None => op(this, &[], keep),
        })
    }
}

#[pymethods]
impl Tensor {
    /// Runs any op that has one output, with this as its first input and keywords as attributes.
    ///
    /// `op` is one of ONNX's, in its newest meaning, or a plugin's as "com.example.Foo". It runs
    /// on the first input's device that is not the CPU. `Device.call` names the device instead.
    #[pyo3(signature = (op, /, *others, **attributes))]
    fn apply<'py>(
        slf: &Bound<'py, Self>,
        op: &str,
        others: Vec<Operand<'py>>,
        attributes: Option<&Bound<'py, PyDict>>,
    ) -> PyResult<Self> {
        let (py, this) = (slf.py(), slf.get());
        let all = [Operand::Tensor(slf.clone())].into_iter().chain(others).map(Some).collect();
        let all: Vec<_> =
            by_name::inputs(this.device.bind(py), all)?.into_iter().flatten().collect();
        let others = Self::inners(&all[1..]);
        let attributes = by_name::attributes(attributes)?;
        let attributes: Vec<(&str, Attribute)> =
            attributes.iter().map(|(name, value)| (&**name, value.clone())).collect();
        let result = call::ops(py, || this.inner.apply(op, &others, &attributes))?;
        let home = all.iter().find(|input| input.get().inner.device() == result.device());
        Self::new(home.unwrap_or(slf).get().device.bind(py), result)
    }

    /// Runs an op whose other inputs are lists of sizes or axes, which stay on the host.
    #[pyo3(signature = (op, /, *lists))]
    fn _with_ints(&self, py: Python<'_>, op: &str, lists: Vec<Vec<i64>>) -> PyResult<Self> {
        let runtime = &self.device.get().runtime.get().inner;
        self.compute(py, &[], |this| {
            let cpu = runtime.device("cpu:0")?;
            let lists = lists.into_iter().map(|list| cpu.upload(&Array::vector(list)));
            let lists = lists.collect::<plugbay::Result<Vec<_>>>()?;
            this.apply(op, &lists.iter().collect::<Vec<_>>(), &[])
        })
    }

    /// The elements converted to another type.
    fn astype(&self, py: Python<'_>, dtype: Dtype) -> PyResult<Self> {
        self.compute(py, &[], |this| this.cast(dtype.0))
    }

    /// The greater of each pair of elements.
    fn maximum<'py>(&self, py: Python<'py>, other: Operand<'py>) -> PyResult<Self> {
        self.pair(py, other, |this, other| this.maximum(other))
    }

    /// The lesser of each pair of elements.
    fn minimum<'py>(&self, py: Python<'py>, other: Operand<'py>) -> PyResult<Self> {
        self.pair(py, other, |this, other| this.minimum(other))
    }

    /// This tensor's elements where `condition` is true, and those of `otherwise` elsewhere.
    fn r#where<'py>(
        &self,
        py: Python<'py>,
        condition: Operand<'py>,
        otherwise: Operand<'py>,
    ) -> PyResult<Self> {
        let condition = condition.on(self.device.bind(py))?;
        let condition = &condition.get().inner;
        self.pair(py, otherwise, |this, other| this.select(condition, other))
    }

    /// The sum over an axis or several, or over all. That of bools, and of integers of 8 or 16
    /// bits, is an `int64`.
    #[pyo3(signature = (axis = None, *, keepdims = false))]
    fn sum(&self, py: Python<'_>, axis: Option<Shape>, keepdims: bool) -> PyResult<Self> {
        if !self.inner.dtype().is_float() && self.inner.dtype().size() < 4 {
            return self.astype(py, Dtype(DType::I64))?.sum(py, axis, keepdims);
        }
        self.reduce(py, axis, keepdims, Inner::sum)
    }

    /// The mean over an axis or several, or over all.
    #[pyo3(signature = (axis = None, *, keepdims = false))]
    fn mean(&self, py: Python<'_>, axis: Option<Shape>, keepdims: bool) -> PyResult<Self> {
        self.need_floats("mean")?;
        self.reduce(py, axis, keepdims, Inner::mean)
    }

    /// The greatest element over an axis or several, or over all.
    #[pyo3(signature = (axis = None, *, keepdims = false))]
    fn max(&self, py: Python<'_>, axis: Option<Shape>, keepdims: bool) -> PyResult<Self> {
        self.reduce(py, axis, keepdims, Inner::max)
    }

    /// The least element over an axis or several, or over all.
    #[pyo3(signature = (axis = None, *, keepdims = false))]
    fn min(&self, py: Python<'_>, axis: Option<Shape>, keepdims: bool) -> PyResult<Self> {
        self.reduce(py, axis, keepdims, Inner::min)
    }

    /// The index of the first greatest element along an axis, or among all in row-major order.
    #[pyo3(signature = (axis = None))]
    fn argmax(&self, py: Python<'_>, axis: Option<i64>) -> PyResult<Self> {
        self.compute(py, &[], |this| match axis {
            Some(axis) => this.argmax(axis),
            None => this.reshape(&[-1])?.argmax(0),
        })
    }

    /// The same elements in the same order. One size may be -1, for whatever is left.
    #[pyo3(signature = (*shape))]
    fn reshape(&self, py: Python<'_>, shape: &Bound<'_, PyAny>) -> PyResult<Self> {
        let spelled = || py.import("plugbay._sizes")?.getattr("spelled")?.invoke((shape,));
        let shape: Shape = shape.extract().or_else(|_: PyErr| spelled()?.extract())?;
        self.compute(py, &[], |this| this.reshape(&shape.0))
    }

    /// Broadcasts against a shape, with no copy.
    #[pyo3(signature = (*shape))]
    fn expand(&self, py: Python<'_>, shape: Shape) -> PyResult<Self> {
        self.compute(py, &[], |this| this.expand(&shape.0))
    }

    /// Dimension `i` of the result is dimension `order[i]` of this.
    #[pyo3(signature = (*order))]
    fn permute(&self, py: Python<'_>, order: Shape) -> PyResult<Self> {
        self.compute(py, &[], |this| this.permute(&order.0))
    }

    /// Swaps two dimensions.
    fn swapaxes(&self, py: Python<'_>, first: i64, second: i64) -> PyResult<Self> {
        self.compute(py, &[], |this| this.transpose(first, second))
    }

    /// The dimensions in reverse order.
    #[getter(T)]
    fn reversed(&self, py: Python<'_>) -> PyResult<Self> {
        self.compute(py, &[], |this| this.apply("Transpose", &[], &[]))
    }

    /// Drops a dimension of size 1.
    fn squeeze(&self, py: Python<'_>, axis: i64) -> PyResult<Self> {
        self.compute(py, &[], |this| this.squeeze(axis))
    }

    /// Adds a dimension of size 1.
    fn unsqueeze(&self, py: Python<'_>, axis: i64) -> PyResult<Self> {
        self.compute(py, &[], |this| this.unsqueeze(axis))
    }

    /// Cuts an axis into parts of these sizes, with no copy.
    #[pyo3(signature = (sizes, axis = 0))]
    fn split(&self, py: Python<'_>, sizes: Vec<i64>, axis: i64) -> PyResult<Vec<Self>> {
        Self::all(self.device.bind(py), call::ops(py, || self.inner.split(axis, &sizes))?)
    }

    /// Its shape as an `int64` tensor, which in a trace follows the function's inputs.
    fn sizes(&self, py: Python<'_>) -> PyResult<Self> {
        self.compute(py, &[], Inner::sizes)
    }

    /// Exponentials that sum to 1 along an axis, by default the last.
    #[pyo3(signature = (axis = -1), text_signature = "($self, axis=-1)")]
    fn softmax(&self, py: Python<'_>, axis: i64) -> PyResult<Self> {
        self.compute(py, &[], |this| this.softmax(axis))
    }

    /// The logarithm of `softmax`, without its overflow.
    #[pyo3(signature = (axis = -1), text_signature = "($self, axis=-1)")]
    fn log_softmax(&self, py: Python<'_>, axis: i64) -> PyResult<Self> {
        self.compute(py, &[], |this| this.log_softmax(axis))
    }

    /// Gives the last axis a mean of 0 and a variance of 1, and then scales and shifts it.
    #[pyo3(signature = (scale, bias, *, epsilon = 1e-5))]
    fn layer_norm<'py>(
        &self,
        py: Python<'py>,
        scale: Operand<'py>,
        bias: Operand<'py>,
        epsilon: f64,
    ) -> PyResult<Self> {
        let (scale, bias) = (scale.like(py, self)?, bias.like(py, self)?);
        let (scale, bias) = (scale.get(), bias.get());
        self.compute(py, &[scale, bias], |this| this.layer_norm(&scale.inner, &bias.inner, epsilon))
    }

    /// Convolves `[N, C, spatial...]` with weights `[M, C, kernel...]` and a bias `[M]`.
    ///
    /// Every spatial axis has the same stride and padding. `apply("Conv", ...)` has the other forms.
    #[pyo3(signature = (weights, bias = None, *, stride = 1, padding = 0))]
    fn conv<'py>(
        &self,
        py: Python<'py>,
        weights: Operand<'py>,
        bias: Option<Operand<'py>>,
        stride: i64,
        padding: i64,
    ) -> PyResult<Self> {
        let (weights, bias) =
            (weights.like(py, self)?, bias.map(|it| it.like(py, self)).transpose()?);
        let (weights, bias) = (weights.get(), bias.as_ref().map(|bias| &bias.get().inner));
        self.compute(py, &[weights], |this| this.conv(&weights.inner, bias, stride, padding))
    }

    /// The greatest element of each window of `[N, C, spatial...]`. By default windows adjoin.
    #[pyo3(signature = (size, *, stride = None))]
    fn max_pool(&self, py: Python<'_>, size: i64, stride: Option<i64>) -> PyResult<Self> {
        self.compute(py, &[], |this| this.max_pool(size, stride.unwrap_or(size)))
    }

    /// The mean cross-entropy of logits `[..., classes]` against integer labels `[...]`.
    fn cross_entropy<'py>(&self, py: Python<'py>, labels: Operand<'py>) -> PyResult<Self> {
        let labels = labels.on(self.device.bind(py))?;
        let labels = labels.get();
        self.compute(py, &[labels], |this| this.cross_entropy(&labels.inner))
    }

    /// The parts of a tensor on a parallel device, one on each member.
    fn unpack(&self, py: Python<'_>) -> PyResult<Vec<Self>> {
        Self::all(self.device.bind(py), call::ops(py, || self.inner.unpack())?)
    }

    /// Combines the parts on a parallel device by "sum", "mean", "max" or "min". Every member gets
    /// the same bits.
    #[pyo3(signature = (reduction = "sum"))]
    fn all_reduce(&self, py: Python<'_>, reduction: &str) -> PyResult<Self> {
        let reduction = match reduction {
            "sum" => Reduction::Sum,
            "mean" => self.need_floats("mean").map(|()| Reduction::Mean)?,
            "max" => Reduction::Max,
            "min" => Reduction::Min,
            other => {
                return Err(PyValueError::new_err(format!(
                    "the reduction is {other:?}, but must be \"sum\", \"mean\", \"max\" or \"min\""
                )));
            }
        };
        self.compute(py, &[], |this| this.all_reduce(reduction))
    }
}
