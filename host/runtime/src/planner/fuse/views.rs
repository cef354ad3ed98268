//! Views that undo one another, or that spell a simpler one.

use super::Replacement;
use super::matcher::Match;
use super::pattern::{Pattern, any, binary, unary};
use super::sizes::Size;
use crate::ops::{Node, Op, Value, builtin};
use crate::tensor::shape;

impl Match<'_> {
    /// If a Transpose makes `y`, its input, and the axis of that which each axis of `y` is.
    pub(super) fn transposed(&self, y: Value) -> Option<(Value, Vec<usize>)> {
        let Node { op, inputs, .. } = self.maker(y).filter(|node| node.op.is("Transpose"))?;
        let rank = self.shape(y)?.len();
        let order = match op.ints("perm") {
            Some(order) => shape::axes(order, rank).ok()?.into_vec(),
            None => (0..rank).rev().collect(),
        };
        Some((inputs[0]?, order)).filter(|(_, order)| order.len() == rank)
    }
}

fn transpose(x: Value, order: impl IntoIterator<Item = usize>) -> Replacement {
    let order: Vec<_> = order.into_iter().map(|axis| axis as i64).collect();
    if order.is_sorted() {
        return Replacement::Same(x);
    }
    Replacement::Always(Op::new(builtin("Transpose"), &[("perm", order.into())], 1), vec![Some(x)])
}

pub(super) fn transposes_pattern() -> Pattern {
    unary("Transpose", unary("Transpose", any("x")))
}

pub(super) fn transposes(found: &Match<'_>) -> Option<Replacement> {
    let (between, second) = found.transposed(found.last().outputs[0])?;
    let (x, first) = found.transposed(between)?;
    Some(transpose(x, second.into_iter().map(|axis| first[axis])))
}

/// The dynamo exporter transposes keys as a batch of matrices, which copies a strided input.
pub(super) fn batched_transpose_pattern() -> Pattern {
    let matrices = binary("Reshape", any("x"), any("flat"));
    binary("Reshape", unary("Transpose", matrices).named("transposed"), any("whole"))
}

pub(super) fn batched_transpose(found: &Match<'_>) -> Option<Replacement> {
    let x = found.get("x")?;
    let sizes = found.sizes(x)?;
    let (outer, &[rows, columns]) = sizes.split_last_chunk()?;
    let (flat, whole) = (found.elements(found.get("flat")?)?, found.elements(found.get("whole")?)?);
    // The count of elements settles one size, so that one may be spelled in any way.
    let is_outer = |(given, own): (&Size, &Size)| given == own || given.known() == Some(-1);
    let fits = found.transposed(found.get("transposed")?)?.1 == [0, 2, 1]
        && flat.get(1..)? == [rows, columns]
        && whole.get(outer.len()..)? == [columns, rows]
        && whole.iter().zip(outer).all(is_outer);
    let at = outer.len();
    fits.then(|| transpose(x, (0..at).chain([at + 1, at])))
}
