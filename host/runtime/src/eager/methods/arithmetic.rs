//! Methods that compute: elementwise functions, comparisons, products and reductions.

use super::Operand;
use crate::eager::device_for;
use crate::ir::dtype_to_onnx;
use crate::{DType, Result, Tensor};

macro_rules! unary {
    ($($method:ident $op:literal),*) => {$(
        #[doc = concat!("ONNX's `", $op, "` of each element.")]
        pub fn $method(&self) -> Result<Self> {
            self.apply($op, &[], &[])
        }
    )*};
}

macro_rules! binary {
    ($($method:ident $op:literal),*) => {$(
        #[doc = concat!("ONNX's `", $op, "` of each pair of elements, with broadcasting.")]
        pub fn $method(&self, other: impl Operand) -> Result<Self> {
            self.with($op, other)
        }
    )*};
}

macro_rules! reductions {
    ($($method:ident $op:literal $what:literal),*) => {$(
        #[doc = concat!("The ", $what, " over `axes`, or over all if there are none. ")]
        #[doc = "With `keep`, those axes stay, with size 1."]
        pub fn $method(&self, axes: &[i64], keep: bool) -> Result<Self> {
            let lists: &[_] = if axes.is_empty() { &[] } else { &[axes] };
            self.with_ints($op, lists, &[("keepdims", i64::from(keep).into())])
        }
    )*};
}

impl Tensor {
    unary!(abs "Abs", sqrt "Sqrt", exp "Exp", log "Log", sin "Sin", cos "Cos", erf "Erf");
    unary!(tanh "Tanh", sigmoid "Sigmoid", relu "Relu", gelu "Gelu");
    binary!(pow "Pow", maximum "Max", minimum "Min");
    binary!(equal "Equal", less "Less", greater "Greater");
    reductions!(sum "ReduceSum" "sum", mean "ReduceMean" "mean");
    reductions!(max "ReduceMax" "greatest element", min "ReduceMin" "least element");

    /// The matrix product, over any leading batch dimensions, as in NumPy.
    pub fn matmul(&self, other: &Self) -> Result<Self> {
        self.apply("MatMul", &[other], &[])
    }

    /// The `int64` index of the first greatest element along an axis, which is dropped.
    pub fn argmax(&self, axis: i64) -> Result<Self> {
        self.apply("ArgMax", &[], &[("axis", axis.into()), ("keepdims", 0.into())])
    }

    /// The elements converted to another type.
    pub fn cast(&self, dtype: DType) -> Result<Self> {
        if dtype == self.dtype() {
            return Ok(self.clone());
        }
        self.apply("Cast", &[], &[("to", dtype_to_onnx(dtype).into())])
    }

    /// This tensor's elements where `condition` is true, and `otherwise` elsewhere.
    pub fn select(&self, condition: &Self, otherwise: impl Operand) -> Result<Self> {
        let otherwise = otherwise.beside(self)?;
        device_for(self, &[condition, &otherwise]).call(
            "Where",
            &[condition, self, &otherwise],
            &[],
        )
    }
}
