//! Gradients of the ops that take indices. Gathering and scattering are each other's.

use super::Keeps::{All, Nothing, Outputs};
use super::*;
use crate::{Attribute, DType};

pub(super) fn find(name: &str, op: &Op) -> Option<Rule> {
    match name {
        "Gather" => rule(Nothing, gather),
        "GatherElements" => rule(Nothing, |s, _| add_elements(s, s.x(1))),
        "TopK" => rule(Outputs, |s, _| add_elements(s, s.y(1))),
        "GatherND" if op.int("batch_dims") == 0 => {
            rule(Nothing, |s, _| s.zeros(0)?.apply("ScatterND", &[s.x(1), s.g()], &[adding()]))
        }
        "ScatterND" if is_linear(op) => rule(Nothing, |s, i| scatter(s, i, "GatherND", &[])),
        "ScatterElements" if is_linear(op) => rule(Nothing, |s, i| {
            scatter(s, i, "GatherElements", &[("axis", s.op.int("axis").into())])
        }),
        _ => None,
    }
}

/// The host's own scatter is the mirror of Gather, and what the others are lowered to.
pub(super) fn find_internal(op: &Op) -> Option<Rule> {
    if op.to_string() != "plugbay.Scatter" {
        return None;
    }
    match op.choice("reduction", &["none", "add", "max", "min"]).ok()? {
        "max" | "min" => rule(All, scatter_extreme),
        _ => rule(Nothing, |s, i| scatter(s, i, "Gather", &[("axis", s.op.int("axis").into())])),
    }
}

/// Those that equal an element's result share its gradient evenly, as in ReduceMax.
fn scatter_extreme(s: &TapedOp<'_>, index: usize) -> Result<Tensor> {
    let (axis, dtype) = (("axis", s.op.int("axis").into()), s.g().dtype());
    let gathered = |all: &Tensor| all.apply("Gather", &[s.x(1)], std::slice::from_ref(&axis));
    let kept = s.x(0).equal(s.y(0))?.cast(dtype)?;
    let taken = s.x(2).equal(&gathered(s.y(0))?)?.cast(dtype)?;
    let ties = kept.apply("plugbay.Scatter", &[s.x(1), &taken], &[axis.clone(), adding()])?;
    let share = (s.g() / ties.maximum(1.0))?;
    if index == 0 { kept * share } else { taken * gathered(&share) }
}

/// Whether a scatter replaces or adds.
fn is_linear(op: &Op) -> bool {
    op.choice("reduction", &["none", "add"]).is_ok()
}

fn adding() -> (&'static str, Attribute) {
    ("reduction", "add".into())
}

fn add_elements(s: &TapedOp<'_>, indices: &Tensor) -> Result<Tensor> {
    let attributes = [("axis", s.op.int("axis").into()), adding()];
    s.zeros(0)?.apply("ScatterElements", &[indices, s.g()], &attributes)
}

fn gather(s: &TapedOp<'_>, _: usize) -> Result<Tensor> {
    let (axis, indices) = (s.axis()?, s.x(1).cast(DType::I64)?.reshape(&[-1])?);
    let (sizes, at) = (s.sizes(0)?, axis as i64);
    let flat = [sizes.slice(0, ..at)?, indices.sizes()?, sizes.slice(0, at + 1..)?];
    let flat = Tensor::concat(&flat.each_ref(), 0)?;
    let rows = s.g().apply("Reshape", &[&flat], &[("allowzero", 1.into())])?;
    scatter_along(&rows, axis, &indices, &s.size(0, axis)?)
}

/// Adds each entry of an axis to zeros, at its index in a vector. `length` holds the new size.
pub(super) fn scatter_along(
    entries: &Tensor,
    axis: usize,
    indices: &Tensor,
    length: &Tensor,
) -> Result<Tensor> {
    let swap =
        |tensor: Tensor| if axis == 0 { Ok(tensor) } else { tensor.transpose(0, axis as i64) };
    let rows = swap(entries.clone())?;
    let sizes = Tensor::concat(&[length, &rows.sizes()?.slice(0, 1..)?], 0)?;
    let zeros = rows.device().full(rows.dtype(), &[], 0.0)?.apply("Expand", &[&sizes], &[])?;
    swap(zeros.apply("ScatterND", &[&indices.unsqueeze(1)?, &rows], &[adding()])?)
}

fn scatter(
    s: &TapedOp<'_>,
    index: usize,
    gather: &str,
    attributes: &[(&str, Attribute)],
) -> Result<Tensor> {
    match index {
        2 => s.g().apply(gather, &[s.x(1)], attributes),
        _ if s.op.choice("reduction", &["add"]).is_ok() => Ok(s.g().clone()),
        _ => s.g().apply(&s.op.to_string(), &[s.x(1), &s.zeros(2)?], attributes),
    }
}
