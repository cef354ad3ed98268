//! Gradients of the ops that only move elements.

use super::Keeps::{Inputs, Nothing};
use super::*;
use crate::DType;
use crate::eager::Scope;
use crate::ops::Action;
use crate::tensor::shape::{self, UNKNOWN};

pub(super) fn find(name: &str, op: &Op) -> Option<Rule> {
    match name {
        "Expand" => rule(Nothing, |s, _| s.unbroadcast(s.g().clone(), 0)),
        "Transpose" => rule(Nothing, |s, _| {
            let Some(order) = s.op.ints("perm") else { return s.g().apply("Transpose", &[], &[]) };
            let mut inverse = vec![0; order.len()];
            shape::axes(order, order.len())?
                .into_iter()
                .zip(0..)
                .for_each(|(axis, at)| inverse[axis] = at);
            s.g().permute(&inverse)
        }),
        "Concat" => rule(Nothing, concat),
        "Split" => rule(Nothing, |s, _| {
            let parts = s.outputs.iter().zip(s.gradients).map(|(output, gradient)| {
                gradient.clone().map_or_else(|| output.zeros(s.device), Ok)
            });
            let parts = parts.collect::<Result<Vec<_>>>()?;
            Tensor::concat(&parts.iter().collect::<Vec<_>>(), s.op.int("axis"))
        }),
        "Slice" => rule(Nothing, slice),
        "Trilu" => rule(Nothing, |s, _| {
            let (inputs, upper) = ([Some(s.g()), s.optional(1)], s.op.int("upper").into());
            Ok(s.device.call_many("Trilu", &inputs, &[("upper", upper)], 1)?.swap_remove(0))
        }),
        "Pad" if op.choice("mode", &["constant"]).is_ok() => rule(Nothing, pad),
        "Pad" | "Tile" | "DepthToSpace" | "SpaceToDepth" => rule(Inputs, by_positions),
        _ => None,
    }
}

/// The rule for any op that is a reshape, a view or a copy.
pub(super) fn find_by_action(op: &Op) -> Option<Rule> {
    match op.definition.action {
        Action::Reshape => {
            rule(
                Nothing,
                |s, index| if index == 0 { s.reshaped(s.g().clone(), 0) } else { s.zeros(index) },
            )
        }
        Action::View(_) if op.outputs == 1 => rule(Inputs, by_positions),
        Action::Splice(_) => rule(Inputs, splice),
        Action::Describe(_) => rule(Nothing, |s, index| s.zeros(index)),
        _ => match op.to_string().as_str() {
            "plugbay.Copy" => rule(Nothing, |s, _| Ok(s.g().clone())),
            "plugbay.Pad" if op.choice("mode", &["constant"]).is_ok() => rule(Nothing, pad),
            _ => None,
        },
    }
}

/// For an op that only picks elements of its first input: applied to their positions, it tells
/// where each gradient goes.
fn by_positions(s: &TapedOp<'_>, index: usize) -> Result<Tensor> {
    if index > 0 {
        return s.zeros(index);
    }
    let count = s.sizes(0)?.apply("ReduceProd", &[], &[])?;
    let positions = s.reshaped(counted(s, &count)?, 0)?.to(s.device)?;
    // A value for the padding is unused, and of another type.
    let others =
        (1..s.inputs.len()).map(|at| s.optional(at).filter(|_| !(s.op.is("Pad") && at == 2)));
    let inputs: Vec<_> = [Some(&positions)].into_iter().chain(others).collect();
    let picked =
        Scope::current().apply(s.device, s.op, &inputs, Default::default())?.swap_remove(0);
    s.reshaped(
        indexing::scatter_along(&s.g().reshape(&[-1])?, 0, &picked.reshape(&[-1])?, &count)?,
        0,
    )
}

/// As [`by_positions`], for either input of a splice. Positions count from 1, and 0 collects the
/// gradients of the other input and of the zeros.
fn splice(s: &TapedOp<'_>, index: usize) -> Result<Tensor> {
    let count = (s.sizes(index)?.apply("ReduceProd", &[], &[])? + 1.0)?;
    let own = s.reshaped(counted(s, &count)?.slice(0, 1..)?, index)?.to(s.device)?;
    let other =
        s.device.full(DType::I64, &[], 0.0)?.apply("Expand", &[&s.sizes(1 - index)?], &[])?;
    let pair = if index == 0 { [&own, &other] } else { [&other, &own] };
    let inputs: Vec<_> =
        pair.map(Some).into_iter().chain((2..s.inputs.len()).map(|at| s.optional(at))).collect();
    let picked =
        Scope::current().apply(s.device, s.op, &inputs, Default::default())?.swap_remove(0);
    let sums = indexing::scatter_along(&s.g().reshape(&[-1])?, 0, &picked.reshape(&[-1])?, &count)?;
    s.reshaped(sums.slice(0, 1..)?, index)
}

/// The integers from 0 to below the one in `count`.
fn counted(s: &TapedOp<'_>, count: &Tensor) -> Result<Tensor> {
    let [zero, one] = [0.0, 1.0].map(|value| s.device.cpu().full(DType::I64, &[], value));
    zero?.apply("Range", &[&count.reshape(&[])?, &one?], &[])
}

/// Padding by the negated counts takes away what was added, and puts back zeros for what was cropped.
fn pad(s: &TapedOp<'_>, index: usize) -> Result<Tensor> {
    let undone = (-s.x(1))?;
    let inputs = [Some(s.g()), Some(&undone), None, s.optional(3)];
    let kept = s.device.call_many("Pad", &inputs, &[], 1)?.swap_remove(0);
    if index == 0 {
        Ok(kept)
    } else {
        s.reshaped((s.g().sum(&[], false)? - kept.sum(&[], false))?, index)
    }
}

fn concat(s: &TapedOp<'_>, index: usize) -> Result<Tensor> {
    let axis = s.axis()?;
    let lengths: Vec<_> = (0..=index).map(|part| s.input(part).shape()[axis]).collect();
    if shape::is_known(&lengths) {
        let end: i64 = lengths.iter().sum();
        return s.g().slice(axis as i64, end - lengths[index]..end);
    }
    let start = (0..index).try_fold(s.g().ints([0])?, |sum, part| sum + s.size(part, axis))?;
    let end = (&start + s.size(index, axis))?;
    s.g().apply("Slice", &[&start, &end, &s.g().ints([axis as i64])?], &[])
}

/// Puts the gradient back among zeros, one axis at a time.
fn slice(s: &TapedOp<'_>, _: usize) -> Result<Tensor> {
    let axes = match s.optional(3) {
        Some(_) => s.known(3),
        None => s
            .x(1)
            .shape()
            .first()
            .filter(|&&count| count != UNKNOWN)
            .map(|&count| (0..count).collect()),
    };
    let axes = axes.ok_or_else(|| s.no_gradient(" along axes that are computed"))?;
    let starts = s.known(1).zip(s.optional(4).map_or(Some(vec![1; axes.len()]), |_| s.known(4)));
    let mut gradient = s.g().clone();
    for (cut, axis) in shape::axes(&axes, s.rank(0))?.into_iter().enumerate() {
        let (size, count) = (s.input(0).shape()[axis], gradient.shape()[axis]);
        gradient = match &starts {
            Some((starts, steps)) if size != UNKNOWN && count != UNKNOWN => {
                spread(&gradient, axis, size, starts[cut], steps[cut])?
            }
            _ => {
                let length = s.size(0, axis)?;
                let bound = |input| {
                    s.x(input).reshape(&[-1])?.slice(0, cut as i64..=cut as i64)?.cast(DType::I64)
                };
                let step = s.optional(4).map_or_else(|| gradient.ints([1]), |_| bound(4))?;
                let every = counted(s, &length)?;
                let taken = every.apply(
                    "Slice",
                    &[&bound(1)?, &bound(2)?, &gradient.ints([0])?, &step],
                    &[],
                )?;
                indexing::scatter_along(&gradient, axis, &taken, &length)?
            }
        };
    }
    Ok(gradient)
}

/// Places the entries of an axis at `start`, `start + step` and so on, among `size` zeros.
pub(super) fn spread(
    tensor: &Tensor,
    axis: usize,
    size: i64,
    start: i64,
    step: i64,
) -> Result<Tensor> {
    let count = tensor.shape()[axis];
    let start =
        if start < 0 { start.saturating_add(size) } else { start }.clamp(0, (size - 1).max(0));
    if count < 2 || step == 1 {
        let start = start.min(size - count);
        return padded(tensor, axis, start, size - start - count);
    }
    if step < 0 {
        return spread(
            &flipped(tensor, &[axis as i64])?,
            axis,
            size,
            start + (count - 1) * step,
            -step,
        );
    }
    let spaced = padded(&tensor.unsqueeze(axis as i64 + 1)?, axis + 1, 0, step - 1)?;
    // Other sizes may be unknown, so they are taken from the tensor.
    let (sizes, at) = (tensor.sizes()?, axis as i64);
    let merged = [sizes.slice(0, ..at)?, tensor.ints([count * step])?, sizes.slice(0, at + 1..)?];
    let merged = Tensor::concat(&merged.each_ref(), 0)?;
    let spaced = spaced.apply("Reshape", &[&merged], &[("allowzero", 1.into())])?;
    padded(&spaced, axis, start, size - start - count * step)
}

/// Adds zeros before and after an axis. A negative count crops it.
pub(super) fn padded(tensor: &Tensor, axis: usize, before: i64, after: i64) -> Result<Tensor> {
    if before == 0 && after == 0 {
        return Ok(tensor.clone());
    }
    let rank = tensor.shape().len();
    let mut pads = vec![0; 2 * rank];
    (pads[axis], pads[rank + axis]) = (before, after);
    tensor.with_ints("Pad", &[&pads], &[])
}

pub(super) fn flipped(tensor: &Tensor, axes: &[i64]) -> Result<Tensor> {
    let [back, ends] = [-1, i64::MIN].map(|value| vec![value; axes.len()]);
    tensor.with_ints("Slice", &[&back, &ends, axes, &back], &[])
}
