//! Rotary embedding of the two halves of each head, as exporters spell it.

use super::Replacement;
use super::matcher::Match;
use super::pattern::{Pattern, any, binary, unary};
use super::subgraph::{Need, Subgraph};
use crate::ops::attention::SWAP;
use crate::ops::{Builder, Node, Value, rotate_halves};
use crate::tensor::shape;

/// How many nodes may stand between the angles and their use.
const REACH: usize = 12;

/// x·cos + [−x₂, x₁]·sin, with each angle twice; or [x₁·cos − x₂·sin, x₂·cos + x₁·sin].
pub(super) fn pattern() -> Pattern {
    let [first, second, cos, sin] = ["first", "second", "cos", "sin"].map(|name| move || any(name));
    let turned = binary("Concat", unary("Neg", second()), first()).named("joined");
    let halves = [first() * cos() - second() * sin(), second() * cos() + first() * sin()];
    (any("x") * cos() + turned * sin()) | Pattern::Op("Concat", Some(halves.into())).named("joined")
}

pub(super) fn rewrite(found: &Match<'_>) -> Option<Replacement> {
    let halves = [found.get("first")?, found.get("second")?];
    let (x, is_doubled) = (found.maker(halves[0])?.inputs.first().copied()??, found.get("x"));
    let &[_, _, _, width @ 2..=i64::MAX] = found.shape(x)? else { return None };
    let (pairs, angles) = (width / 2, [found.get("cos")?, found.get("sin")?]);
    let is_table = |table| match is_doubled {
        Some(_) => last_size(found, table) == Some(width) && has_equal_halves(found, table),
        None => last_size(found, table) == Some(pairs),
    };
    let fits = width % 2 == 0
        && found.dtype(x)?.is_float()
        && found.shape(found.last().outputs[0])?.len() == 4
        && is_doubled.is_none_or(|whole| whole == x)
        && matches!(found.node("joined")?.op.int("axis"), -1 | 3)
        && halves.map(|half| part(found, half)) == [0, pairs].map(|at| Some((x, at, at + pairs)))
        && angles.into_iter().all(is_table);
    // The axis of the heads is one along which the angles do not change.
    let is_shared = |axis: usize| {
        let size = |table| found.shape(table).and_then(|shape| shape.iter().rev().nth(3 - axis));
        angles.into_iter().all(|table| size(table).is_none_or(|&size| size == 1))
    };
    let heads = [1, 2].into_iter().find(|&axis| fits && is_shared(axis))?;
    let sources = angles.map(|table| {
        let node = found.maker(table).filter(|node| node.op.is("Unsqueeze"))?;
        let is_of_heads = found.integers(node.inputs[1]?)? == [heads as i64];
        node.inputs[0].filter(|_| is_of_heads && found.shape(table).is_some_and(|it| it.len() == 4))
    });
    let write = move |b: &mut Builder<'_>| {
        let order = if heads == 1 { [0, 1, 2, 3] } else { SWAP };
        let mut inputs = [b.permuted(x, order)?, angles[0], angles[1]];
        for (table, source) in inputs[1..].iter_mut().zip(sources) {
            *table = match source {
                Some(source) => source,
                None => {
                    let whole = b.with_axes(*table, 0, 4 - b.rank_of(*table)?)?;
                    let axis = b.ints([heads as i64]);
                    b.call("Squeeze", &[whole, axis])?
                }
            };
            if is_doubled.is_some() {
                let [start, end, axis] = [0, pairs, 2].map(|number| b.ints([number]));
                *table = b.call("Slice", &[*table, start, end, axis])?;
            }
        }
        let y = rotate_halves(b, inputs)?;
        b.permuted(y, order)
    };
    Some(Subgraph::new(Need::Kernel("RotaryEmbedding"), write).into())
}

fn last_size(found: &Match<'_>, x: Value) -> Option<i64> {
    found.shape(x)?.last().copied()
}

/// If `y` is a run of the last axis of a value of rank 4: that value, and where the run starts and ends.
fn part(found: &Match<'_>, y: Value) -> Option<(Value, i64, i64)> {
    let node = found.maker(y)?;
    let x = (*node.inputs.first()?)?;
    let (width, length) = (last_size(found, x)?, last_size(found, y)?);
    let only = |index: usize| match found.integers((*node.inputs.get(index)?)?)?[..] {
        [number] => Some(number),
        _ => None,
    };
    let start = if node.op.is("Split") && matches!(node.op.int("axis"), -1 | 3) {
        let before = node.outputs.iter().take_while(|&&output| output != y);
        before.map(|&it| last_size(found, it).filter(|&size| size >= 0)).sum::<Option<i64>>()?
    } else if node.op.is("Slice")
        && matches!(only(3)?, -1 | 3)
        && (node.inputs.len() < 5 || only(4)? == 1)
    {
        only(1).map(|start| if start < 0 { start.saturating_add(width).max(0) } else { start })?
    } else {
        return None;
    };
    Some((x, start, start.checked_add(length)?))
}

/// Whether the second half of each row is sure to be a copy of the first.
fn has_equal_halves(found: &Match<'_>, mut table: Value) -> bool {
    for _ in 0..REACH {
        if let Some(array) = found.constant(table) {
            let row = array.shape().last().map_or(0, |&size| size as usize * array.dtype().size());
            let is_doubled = |row: &[u8]| row[..row.len() / 2] == row[row.len() / 2..];
            return row > 0
                && !array.is_withheld()
                && array.try_bytes().is_ok_and(|bytes| bytes.chunks(row).all(is_doubled));
        }
        let Some(node) = found.maker(table) else { return false };
        if let ([Some(a), Some(b)], true) = (&node.inputs[..], node.op.is("Concat")) {
            return a == b && is_last(found, node.op.int("axis"), table);
        }
        match with_same_halves(found, node) {
            Some(source) => table = source,
            None => return false,
        }
    }
    false
}

fn is_last(found: &Match<'_>, axis: i64, x: Value) -> bool {
    let rank = found.shape(x).map_or(0, <[_]>::len);
    shape::axis(axis, rank).is_ok_and(|axis| axis + 1 == rank)
}

/// The input of a node that treats all the elements of a row alike.
fn with_same_halves(found: &Match<'_>, node: &Node) -> Option<Value> {
    let (x, y) = ((*node.inputs.first()?)?, node.outputs[0]);
    let x = found.scaled(y).map_or(x, |(x, _)| x);
    let keeps = match node.op.definition.name.as_str() {
        "Cos" | "Sin" | "Cast" | "Unsqueeze" | "Squeeze" | "Reshape" | "Expand" => true,
        "Mul" | "Div" => found.scaled(y).is_some(),
        "Gather" => !is_last(found, node.op.int("axis"), x),
        "Slice" => {
            let axes = found.integers((*node.inputs.get(3)?)?)?;
            !axes.into_iter().any(|axis| is_last(found, axis, x))
        }
        _ => false,
    };
    let is_as_long = last_size(found, x).is_some() && last_size(found, x) == last_size(found, y);
    (keeps && is_as_long && node.op.definition.domain.is_empty()).then_some(x)
}
