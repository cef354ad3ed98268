//! What a gradient rule is given: one recorded op, and the gradients of its outputs.

use crate::eager::Scope;
use crate::ops::{Op, Type};
use crate::tensor::shape::{self, UNKNOWN};
use crate::{Array, DType, Device, Error, Result, Tensor};

/// What the tape kept of an input or an output.
pub(super) enum Saved {
    Tensor(Tensor),
    /// Every size is known.
    Type(Type),
}

impl Saved {
    pub(super) fn tensor(&self) -> Option<&Tensor> {
        if let Self::Tensor(tensor) = self { Some(tensor) } else { None }
    }

    pub(super) fn dtype(&self) -> DType {
        match self {
            Self::Tensor(tensor) => tensor.dtype(),
            Self::Type(ty) => ty.dtype,
        }
    }

    pub(super) fn shape(&self) -> &[i64] {
        match self {
            Self::Tensor(tensor) => tensor.shape(),
            Self::Type(ty) => &ty.shape,
        }
    }

    fn sizes(&self, device: &Device) -> Result<Tensor> {
        match self {
            Self::Tensor(tensor) => tensor.sizes(),
            Self::Type(ty) => {
                Scope::current().constant(device.cpu(), &Array::vector(ty.shape.to_vec()))
            }
        }
    }

    /// On the device that the tensor was on, if it was kept.
    pub(super) fn zeros(&self, device: &Device) -> Result<Tensor> {
        match self {
            Self::Tensor(tensor) => tensor.full_like(0.0),
            Self::Type(ty) => device.full(ty.dtype, &ty.shape, 0.0),
        }
    }
}

pub(super) struct TapedOp<'a> {
    pub op: &'a Op,
    pub device: &'a Device,
    pub inputs: &'a [Option<Saved>],
    pub outputs: &'a [Saved],
    /// At least one is present.
    pub gradients: &'a [Option<Tensor>],
}

impl TapedOp<'_> {
    /// The gradient of the first output, for an op whose others have none.
    pub(super) fn g(&self) -> &Tensor {
        self.gradients[0].as_ref().expect("a gradient reached the op")
    }

    /// An input that the op was given.
    pub(super) fn input(&self, index: usize) -> &Saved {
        self.inputs[index].as_ref().expect("rules ask only for inputs that were given")
    }

    /// An input's values, if it was given. Host-valued inputs and indices are always kept.
    pub(super) fn optional(&self, index: usize) -> Option<&Tensor> {
        Some(self.inputs.get(index)?.as_ref()?.tensor().expect("the rule keeps this input"))
    }

    pub(super) fn x(&self, index: usize) -> &Tensor {
        self.optional(index).expect("rules ask only for inputs that were given")
    }

    pub(super) fn y(&self, index: usize) -> &Tensor {
        self.outputs[index].tensor().expect("the rule keeps its outputs")
    }

    pub(super) fn rank(&self, index: usize) -> usize {
        self.input(index).shape().len()
    }

    /// An input's shape, as an `int64` vector.
    pub(super) fn sizes(&self, index: usize) -> Result<Tensor> {
        self.input(index).sizes(self.device)
    }

    /// One size of an input, as an `int64` vector of one element.
    pub(super) fn size(&self, index: usize, axis: usize) -> Result<Tensor> {
        match self.input(index).shape()[axis] {
            UNKNOWN => self.sizes(index)?.slice(0, axis as i64..=axis as i64),
            size => self.g_any().ints([size]),
        }
    }

    fn g_any(&self) -> &Tensor {
        self.gradients.iter().flatten().next().expect("a gradient reached the op")
    }

    pub(super) fn zeros(&self, index: usize) -> Result<Tensor> {
        self.input(index).zeros(self.device)
    }

    /// The attribute `axis`, as a dimension of input 0.
    pub(super) fn axis(&self) -> Result<usize> {
        shape::axis(self.op.int("axis"), self.rank(0))
    }

    /// The values of a host-valued input, unless a trace or a wrapper hides them.
    pub(super) fn known(&self, index: usize) -> Option<Vec<i64>> {
        Some(self.optional(index)?.to_array().ok()?.to_indices().ok()?.into_vec())
    }

    /// The elements of `gradient`, in the shape of an input that has as many.
    pub(super) fn reshaped(&self, gradient: Tensor, index: usize) -> Result<Tensor> {
        if shape::is_known(gradient.shape()) && gradient.shape() == self.input(index).shape() {
            return Ok(gradient);
        }
        gradient.apply("Reshape", &[&self.sizes(index)?], &[("allowzero", 1.into())])
    }

    /// Sums `gradient` over the axes along which an input was broadcast to its shape.
    pub(super) fn unbroadcast(&self, gradient: Tensor, index: usize) -> Result<Tensor> {
        let own = self.input(index).shape();
        // An unknown size may turn out to be 1, which matters if another input's may not.
        let others = self.inputs.iter().enumerate().filter(|(other, _)| *other != index);
        let others: Vec<_> =
            others.filter_map(|(_, input)| input.as_ref().map(Saved::shape)).collect();
        let may_stretch = |back: usize| {
            self.op.is("Expand")
                || others
                    .iter()
                    .any(|other| other.iter().rev().nth(back).is_some_and(|&size| size != 1))
        };
        let unsure =
            own.iter().rev().enumerate().any(|(back, &size)| size == UNKNOWN && may_stretch(back));
        sum_to(gradient, own, unsure.then(|| self.sizes(index)).transpose()?)
    }

    /// The error for an op, or a use of it that `case` describes, that has no rule.
    pub(super) fn no_gradient(&self, case: &str) -> Error {
        Error::unimplemented(format!(
            "{} has no gradient{case}; give it one with `custom_gradient`, or `detach` its inputs",
            self.op
        ))
    }
}

/// Sums over the axes that `shape` lacks or has as 1. If it has unknown sizes that may be 1, `sizes`
/// holds them all.
pub(super) fn sum_to(mut gradient: Tensor, shape: &[i64], sizes: Option<Tensor>) -> Result<Tensor> {
    let extra = gradient.shape().len() - shape.len();
    if extra > 0 {
        gradient = gradient.sum(&(0..extra as i64).collect::<Vec<_>>(), false)?;
    }
    if let Some(sizes) = sizes {
        let axes = sizes.equal(1.0)?.apply("NonZero", &[], &[])?.reshape(&[-1])?;
        return gradient.apply("ReduceSum", &[&axes], &[("noop_with_empty_axes", 1.into())]);
    }
    let stretched =
        (0..shape.len()).filter(|&axis| shape[axis] == 1 && gradient.shape()[axis] != 1);
    let axes: Vec<_> = stretched.map(|axis| axis as i64).collect();
    if axes.is_empty() { Ok(gradient) } else { gradient.sum(&axes, true) }
}
