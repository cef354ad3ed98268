//! Ops that exporters write out in plain arithmetic.

use std::f64::consts::{FRAC_1_SQRT_2, FRAC_2_PI, SQRT_2};

use super::matcher::Match;
use super::pattern::{Pattern, any, binary, unary};
use super::subgraph::{Need, Subgraph};
use super::{Fused, Replacement};
use crate::ops::{Builder, is_half};

fn x() -> Pattern {
    any("x")
}

/// x × (1 + curve) × ½, with its factors in any order. The curve is an erf or a tanh.
pub(super) fn gelu_pattern() -> Pattern {
    let cube = || binary("Pow", x(), 3.0) | (x() * (x() * x()));
    let erf = || unary("Erf", (x() / SQRT_2) | (x() * FRAC_1_SQRT_2));
    let tanh = || unary("Tanh", (x() + cube() * 0.044715) * FRAC_2_PI.sqrt()).named("tanh");
    let gate = || (erf() | tanh()) + 1.0;
    (x() * gate() * 0.5) | (x() * 0.5 * gate()) | (gate() * 0.5 * x())
}

pub(super) fn gelu(found: &Match<'_>) -> Option<Replacement> {
    let approximate = if found.get("tanh").is_some() { "tanh" } else { "none" };
    Some(Replacement::Fused(Fused {
        op: "Gelu",
        attributes: vec![("approximate", approximate.into())],
        inputs: vec![found.get("x")],
        // In 16 bits the pattern's constants are rounded.
        is_more_exact: found.dtype(found.last().outputs[0]).is_some_and(is_half),
    }))
}

/// d / √(mean(d²) + ε) × scale + bias, where d = x − mean(x), over the last axis.
pub(super) fn layer_norm_pattern() -> Pattern {
    let centred = || (x() - binary("ReduceMean", x(), any("axes")).named("mean")).named("centred");
    let square = binary("Pow", centred(), 2.0) | (centred() * centred());
    let variance = binary("ReduceMean", square, any("other axes")).named("variance");
    centred() / unary("Sqrt", variance + any("epsilon")) * any("scale") + any("bias")
}

pub(super) fn layer_norm(found: &Match<'_>) -> Option<Replacement> {
    let (x, scale, bias) = (found.get("x")?, found.get("scale")?, found.get("bias")?);
    let last = Some(found.shape(x)?.len() as i64 - 1);
    let fits = [found.reduced_axis("mean"), found.reduced_axis("variance")] == [last; 2]
        && found.is_row(scale, x)
        && found.is_row(bias, x);
    let epsilon = found.number(found.get("epsilon")?, x).filter(|_| fits)?;
    Some(Replacement::Fused(Fused {
        op: "LayerNormalization",
        attributes: vec![("epsilon", epsilon.into())],
        inputs: [x, scale, bias].map(Some).into(),
        is_more_exact: false,
    }))
}

/// x / √(mean(x²) + ε) × scale, over the last axis. A 16-bit model has casts around all but the scale.
pub(super) fn rms_norm_pattern() -> Pattern {
    let square = binary("Pow", x(), 2.0) | (x() * x());
    let mean = binary("ReduceMean", square, any("axes")).named("mean") + any("epsilon");
    let root = || unary("Sqrt", mean.clone());
    let inverse = unary("Reciprocal", root())
        | binary("Div", 1.0, root())
        | binary("Pow", mean.clone(), -0.5);
    ((x() / root()) | (x() * inverse)).maybe(|y| unary("Cast", y).named("cast")) * any("scale")
}

pub(super) fn rms_norm(found: &Match<'_>) -> Option<Replacement> {
    let (wide, scale) = (found.get("x")?, found.get("scale")?);
    let source = found.maker(wide);
    let x = match found.get("cast") {
        Some(_) if found.dtype(wide)?.size() < 4 => return None,
        Some(_) => source.filter(|node| node.op.is("Cast"))?.inputs[0]?,
        None => wide,
    };
    // That is the end of a layer normalisation, which has a rule of its own.
    let is_centred = source.filter(|node| node.op.is("Sub")).is_some_and(|node| {
        node.inputs[1].and_then(|it| found.maker(it)).is_some_and(|it| it.op.is("ReduceMean"))
    });
    let (shape, length) = (found.shape(x)?, *found.shape(x)?.last()?);
    let fits = found.reduced_axis("mean") == Some(shape.len() as i64 - 1)
        && length >= 0
        && found.shape(scale)? == [length]
        && found.dtype(scale) == found.dtype(x)
        && !is_centred;
    let epsilon = found.number(found.get("epsilon")?, x).filter(|_| fits)?;
    let write = move |b: &mut Builder<'_>| {
        b.call_with("RMSNormalization", &[x, scale], &[("epsilon", epsilon.into())])
    };
    Some(Subgraph::new(Need::Kernel("RMSNormalization"), write).into())
}

/// d − log(Σ exp(d)), where d = x − max(x), along one axis.
pub(super) fn log_softmax_pattern() -> Pattern {
    let shifted = || (x() - binary("ReduceMax", x(), any("axes")).named("max")).named("shifted");
    let sum = binary("ReduceSum", unary("Exp", shifted()), any("other axes")).named("sum");
    shifted() - unary("Log", sum)
}

pub(super) fn log_softmax(found: &Match<'_>) -> Option<Replacement> {
    let axis = found.reduced_axis("max").filter(|&axis| found.reduced_axis("sum") == Some(axis))?;
    Some(Replacement::Fused(Fused {
        op: "LogSoftmax",
        attributes: vec![("axis", axis.into())],
        inputs: vec![found.get("x")],
        // It keeps the small terms that this sum rounds away.
        is_more_exact: true,
    }))
}
