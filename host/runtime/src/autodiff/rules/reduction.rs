//! Gradients of reductions, running sums and Softmax.

use super::Keeps::{All, Inputs, Nothing, Outputs};
use super::*;
use crate::DType;
use crate::tensor::shape;

pub(super) fn find(name: &str) -> Option<Rule> {
    match name {
        "ReduceSum" => rule(Nothing, |s, _| stretched(s, kept(s, s.g())?)),
        "ReduceMean" => rule(Nothing, mean),
        "ReduceMax" | "ReduceMin" => rule(All, |s, _| {
            // Equal extremes share the gradient.
            let chosen = s.x(0).equal(kept(s, s.y(0)))?.cast(s.g().dtype())?;
            kept(s, s.g())? / again(s, "ReduceSum", &chosen) * chosen
        }),
        "ReduceProd" => rule(Inputs, product),
        "ReduceL2" => rule(All, |s, _| {
            // Zeros get 0, where the slope of the root would make it NaN.
            let norm = kept(s, s.y(0))?;
            let divisor = norm.select(&(!norm.equal(0.0)?)?, 1.0)?;
            kept(s, s.g())? * (s.x(0) / divisor)
        }),
        "ArgMax" | "ArgMin" => rule(Nothing, |s, _| s.zeros(0)),
        "CumSum" => rule(Nothing, |s, _| {
            let (exclusive, reverse) = (s.op.int("exclusive"), i64::from(s.op.int("reverse") == 0));
            s.g().apply(
                "CumSum",
                &[s.x(1)],
                &[("exclusive", exclusive.into()), ("reverse", reverse.into())],
            )
        }),
        "Softmax" => {
            rule(Outputs, |s, _| s.y(0) * (s.g() - (s.g() * s.y(0))?.sum(&[softmax_axis(s)], true)))
        }
        "LogSoftmax" => {
            rule(Outputs, |s, _| s.g() - s.y(0).exp()? * s.g().sum(&[softmax_axis(s)], true))
        }
        _ => None,
    }
}

fn softmax_axis(s: &TapedOp<'_>) -> i64 {
    if s.op.get("axis").is_some() { s.op.int("axis") } else { -1 }
}

/// A tensor of the output's shape, with the reduced axes back as size 1 so that it broadcasts.
fn kept(s: &TapedOp<'_>, reduced: &Tensor) -> Result<Tensor> {
    match s.optional(1) {
        Some(axes) if !reduced.shape().is_empty() && reduced.shape().len() < s.rank(0) => {
            reduced.apply("Unsqueeze", &[axes], &[])
        }
        _ => Ok(reduced.clone()),
    }
}

fn stretched(s: &TapedOp<'_>, kept: Tensor) -> Result<Tensor> {
    kept.apply("Expand", &[&s.sizes(0)?], &[])
}

/// Another reduction over the op's axes, which keeps them.
fn again(s: &TapedOp<'_>, name: &str, x: &Tensor) -> Result<Tensor> {
    let noop = ("noop_with_empty_axes", s.op.int("noop_with_empty_axes").into());
    x.apply(name, s.optional(1).as_slice(), &[noop])
}

fn mean(s: &TapedOp<'_>, _: usize) -> Result<Tensor> {
    let (g, input) = (kept(s, s.g())?, s.input(0).shape());
    let share = if shape::is_known(input) && shape::is_known(s.outputs[0].shape()) {
        let count = shape::product(input) / shape::product(s.outputs[0].shape()).max(1);
        // The count may be too large for a 16-bit float, and its reciprocal too small.
        let wide = if g.dtype().size() < 4 { DType::F32 } else { g.dtype() };
        (g.cast(wide)? / count.max(1) as f64)?
    } else {
        let wide = g.cast(if g.dtype().size() < 4 { DType::F32 } else { g.dtype() })?;
        let elements = s.sizes(0)?.apply("ReduceProd", &[], &[("keepdims", 0.into())])?;
        let count = (elements / g.apply("Size", &[], &[])?.maximum(1.0))?;
        (&wide / count.cast(wide.dtype()))?
    };
    stretched(s, share.cast(g.dtype())?)
}

/// The product of the other elements, which zeros keep from being the whole divided by this one.
fn product(s: &TapedOp<'_>, _: usize) -> Result<Tensor> {
    let (x, is_zero) = (s.x(0), s.x(0).equal(0.0)?);
    let (nonzero, zeros) = (x.select(&(!&is_zero)?, 1.0)?, is_zero.cast(x.dtype())?);
    let others_are_nonzero = (again(s, "ReduceSum", &zeros)? - zeros)?.equal(0.0)?;
    kept(s, s.g())?
        * (again(s, "ReduceProd", &nonzero)? / nonzero)?.select(&others_are_nonzero, 0.0)
}
