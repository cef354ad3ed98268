//! Python's operators on tensors.

#![allow(unsafe_op_in_unsafe_fn, reason = "`#[pymethods]` inside a macro makes such calls")]

use std::ops::Range;

use plugbay::{DType, Result, Tensor as Inner};
use pyo3::exceptions::PyTypeError;
use pyo3::prelude::*;
use pyo3::pyclass::CompareOp;
use pyo3::sync::PyOnceLock;
use pyo3::types::{PyInt, PySlice};

use super::{Operand, Tensor};

use crate::invoke::Invoke;

impl Tensor {
    /// Runs `op` on this tensor and `other`, which takes its dtype unless it is a tensor.
    #[inline]
    pub(super) fn pair<'py>(
        &self,
        py: Python<'py>,
        other: Operand<'py>,
        op: impl Send + FnOnce(&Inner, &Inner) -> Result<Inner>,
    ) -> PyResult<Self> {
        self.arithmetic(py, other, false, op)
    }

    /// As [`pair`](Self::pair), for an op that `scales` by its operand or does not.
    #[inline]
    fn arithmetic<'py>(
        &self,
        py: Python<'py>,
        other: Operand<'py>,
        scales: bool,
        op: impl Send + FnOnce(&Inner, &Inner) -> Result<Inner>,
    ) -> PyResult<Self> {
        if let Some(number) = other.number() {
            return self.compute(py, &[], |this| this.with_number(number, scales, op));
        }
        let other = other.like(py, self)?;
        let other = other.get();
        self.compute(py, &[other], |this| op(this, &other.inner))
    }

    /// The rows that one integer or one plain slice means. Loops take these, so they skip the
    /// general rules of `_indexing.py`, which also has the errors.
    fn rows(&self, key: &Bound<'_, PyAny>) -> Option<Range<i64>> {
        let size = self.inner.shape().first().copied().filter(|&size| size > 0)?;
        if let Ok(slice) = key.cast::<PySlice>() {
            let span = slice.indices(size as isize).ok().filter(|span| span.step == 1)?;
            return Some(span.start as i64..span.start.max(span.stop) as i64);
        }
        let index: i64 = key.cast_exact::<PyInt>().ok()?.extract().ok()?;
        let row = (-size..size).contains(&index).then(|| index.rem_euclid(size))?;
        Some(row..row + 1)
    }

    /// ONNX would round the quotient, where Python's users expect a fraction.
    pub(super) fn need_floats(&self, what: &str) -> PyResult<()> {
        match self.inner.dtype() {
            dtype if dtype.is_float() => Ok(()),
            dtype => Err(PyTypeError::new_err(format!(
                "{what} needs a floating-point tensor, not {dtype}; use astype(\"float32\") first"
            ))),
        }
    }
}

#[inline]
fn named(op: &'static str) -> impl Send + FnOnce(&Inner, &Inner) -> Result<Inner> {
    move |a, b| a.apply(op, &[b], &[])
}

/// The first op for `bool`, and the second for integers.
fn bits(
    logical: &'static str,
    bitwise: &'static str,
) -> impl Send + FnOnce(&Inner, &Inner) -> Result<Inner> {
    move |a, b| a.apply(if a.dtype() == DType::BOOL { logical } else { bitwise }, &[b], &[])
}

/// The quotient that goes with `Mod`'s remainder, as in Python.
fn floor_divide(a: &Inner, b: &Inner) -> Result<Inner> {
    // Taking that remainder from `a` could overflow, so this corrects the truncated quotient.
    let truncated = a.apply("Mod", &[b], &[("fmod", 1.into())])?;
    let rounded_up = (!a.apply("Mod", &[b], &[])?.equal(&truncated)?)?.cast(a.dtype())?;
    if !a.dtype().is_float() {
        return (a / b) - &rounded_up;
    }
    let whole = (((a - &truncated)? / b)?.apply("Round", &[], &[])? - &rounded_up)?;
    // The remainder of a division by zero is not a number.
    (a / b)?.select(&b.equal(0.0)?, whole)
}

macro_rules! operators {
    ($($method:ident $reflected:ident $scales:literal $op:expr;)*) => {
        #[pymethods]
        impl Tensor {$(
            fn $method<'py>(&self, py: Python<'py>, other: Operand<'py>) -> PyResult<Self> {
                self.arithmetic(py, other, $scales, $op)
            }

            fn $reflected<'py>(&self, py: Python<'py>, other: Operand<'py>) -> PyResult<Self> {
                self.arithmetic(py, other, $scales, |this, other| $op(other, this))
            }
        )*}
    };
}
operators! {
    __add__ __radd__ false named("Add");
    __sub__ __rsub__ false named("Sub");
    __mul__ __rmul__ true named("Mul");
    __mod__ __rmod__ true named("Mod");
    __floordiv__ __rfloordiv__ true floor_divide;
    __matmul__ __rmatmul__ false named("MatMul");
    __and__ __rand__ false bits("And", "BitwiseAnd");
    __or__ __ror__ false bits("Or", "BitwiseOr");
    __xor__ __rxor__ false bits("Xor", "BitwiseXor");
}

fn no_modulus(modulus: Option<Bound<'_, PyAny>>) -> PyResult<()> {
    modulus.map_or(Ok(()), |_| Err(PyTypeError::new_err("pow() of a tensor takes no modulus")))
}

#[pymethods]
impl Tensor {
    fn __truediv__<'py>(&self, py: Python<'py>, other: Operand<'py>) -> PyResult<Self> {
        self.need_floats("/")?;
        self.arithmetic(py, other, true, named("Div"))
    }

    fn __rtruediv__<'py>(&self, py: Python<'py>, other: Operand<'py>) -> PyResult<Self> {
        self.need_floats("/")?;
        self.arithmetic(py, other, true, |this, other| other / this)
    }

    fn __pow__<'py>(
        &self,
        py: Python<'py>,
        other: Operand<'py>,
        modulus: Option<Bound<'py, PyAny>>,
    ) -> PyResult<Self> {
        no_modulus(modulus)?;
        self.arithmetic(py, other, true, named("Pow"))
    }

    fn __rpow__<'py>(
        &self,
        py: Python<'py>,
        other: Operand<'py>,
        modulus: Option<Bound<'py, PyAny>>,
    ) -> PyResult<Self> {
        no_modulus(modulus)?;
        self.arithmetic(py, other, true, |this, other| other.pow(this))
    }

    fn __richcmp__<'py>(
        &self,
        py: Python<'py>,
        other: Operand<'py>,
        op: CompareOp,
    ) -> PyResult<Self> {
        let name = match op {
            CompareOp::Lt => "Less",
            CompareOp::Le => "LessOrEqual",
            CompareOp::Gt => "Greater",
            CompareOp::Ge => "GreaterOrEqual",
            CompareOp::Eq => "Equal",
            CompareOp::Ne => {
                return self
                    .pair(py, other, |this, other| this.equal(other)?.apply("Not", &[], &[]));
            }
        };
        self.pair(py, other, named(name))
    }

    /// By identity, since `==` compares elements.
    fn __hash__(slf: &Bound<'_, Self>) -> usize {
        slf.as_ptr().addr().rotate_right(4)
    }

    fn __pos__(slf: Bound<'_, Self>) -> Bound<'_, Self> {
        slf
    }

    fn __neg__(&self, py: Python<'_>) -> PyResult<Self> {
        self.compute(py, &[], |this| -this)
    }

    fn __abs__(&self, py: Python<'_>) -> PyResult<Self> {
        self.compute(py, &[], Inner::abs)
    }

    fn __invert__(&self, py: Python<'_>) -> PyResult<Self> {
        let op = if self.inner.dtype() == DType::BOOL { "Not" } else { "BitwiseNot" };
        self.compute(py, &[], |this| this.apply(op, &[], &[]))
    }

    fn __getitem__<'py>(
        slf: &Bound<'py, Self>,
        key: &Bound<'py, PyAny>,
    ) -> PyResult<Bound<'py, PyAny>> {
        static INDEX: PyOnceLock<Py<PyAny>> = PyOnceLock::new();
        let (py, this) = (slf.py(), slf.get());
        let Some(rows) = this.rows(key) else {
            return INDEX.import(py, "plugbay._indexing", "index")?.invoke((slf, key));
        };
        let is_one = key.is_exact_instance_of::<PyInt>();
        let view = this.compute(py, &[], |this| {
            let view = this.slice(0, rows)?;
            if is_one { view.squeeze(0) } else { Ok(view) }
        })?;
        Ok(Bound::new(py, view)?.into_any())
    }

    fn __len__(&self) -> PyResult<usize> {
        let size = self.inner.shape().first().and_then(|&size| size.try_into().ok());
        size.ok_or_else(|| PyTypeError::new_err(format!("{:?} has no known length", self.inner)))
    }

    fn __iter__<'py>(slf: &Bound<'py, Self>) -> PyResult<Bound<'py, PyAny>> {
        let builtins = slf.py().import("builtins")?;
        let rows = builtins.call_method1("range", (slf.get().__len__()?,))?;
        builtins.call_method1("map", (slf.getattr("__getitem__")?, rows))
    }
}
