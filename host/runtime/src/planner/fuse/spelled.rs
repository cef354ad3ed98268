//! Ops that exporters spell out in plain arithmetic.

use std::f64::consts::{FRAC_1_SQRT_2, FRAC_2_PI, SQRT_2};

use super::Match;
use super::graph::{Graph, either_way, pair};
use crate::ops::{Node, Value};

/// The node `op(other, number)` that makes `value` and its other input, where `x` has their shape.
fn with_number(
    graph: &Graph<'_>,
    value: Value,
    op: &str,
    number: f64,
    x: Value,
) -> Option<(usize, Value)> {
    let (index, node) = graph.only(value, op)?;
    let mut orders = either_way(node).take(if matches!(op, "Add" | "Mul") { 2 } else { 1 });
    orders.find(|&(_, constant)| graph.is(constant, number, x)).map(|(other, _)| (index, other))
}

/// The nodes of x / √2.
fn erf_argument(graph: &Graph<'_>, value: Value, x: Value) -> Option<Vec<usize>> {
    let scaled = with_number(graph, value, "Div", SQRT_2, x)
        .or_else(|| with_number(graph, value, "Mul", FRAC_1_SQRT_2, x));
    scaled.filter(|&(_, of)| of == x).map(|(index, _)| vec![index])
}

/// The nodes of √(2/π) × (x + 0.044715 × x³).
fn tanh_argument(graph: &Graph<'_>, value: Value, x: Value) -> Option<Vec<usize>> {
    let beside_x = |value, op| {
        let (index, node) = graph.only(value, op)?;
        either_way(node).find(|&(first, _)| first == x).map(|(_, other)| (index, other))
    };
    let (scale, sum) = with_number(graph, value, "Mul", FRAC_2_PI.sqrt(), x)?;
    let (add, cubic) = beside_x(sum, "Add")?;
    let (mul, cube) = with_number(graph, cubic, "Mul", 0.044715, x)?;
    if let Some((power, base)) = with_number(graph, cube, "Pow", 3.0, x) {
        return (base == x).then(|| vec![power, mul, add, scale]);
    }
    let (outer, square) = beside_x(cube, "Mul")?;
    let (inner, base) = beside_x(square, "Mul")?;
    (base == x).then(|| vec![inner, outer, mul, add, scale])
}

/// x × (1 + curve) × ½, with its factors in any order. The curve is an erf or a tanh.
pub(super) fn gelu(graph: &Graph<'_>, last: &Node) -> Option<Match> {
    let gate = |value: Value, x: Value| {
        let (add, curve) = with_number(graph, value, "Add", 1.0, x)?;
        let (index, curve) = graph.maker(curve, 1)?;
        let (approximate, argument) = match curve.inputs[..] {
            [Some(value)] if curve.op.is("Erf") => ("none", erf_argument(graph, value, x)?),
            [Some(value)] if curve.op.is("Tanh") => ("tanh", tanh_argument(graph, value, x)?),
            _ => return None,
        };
        Some((approximate, [&[add, index], &argument[..]].concat()))
    };
    either_way(last).filter(|_| last.op.is("Mul")).find_map(|(product, third)| {
        let (mul, product) = graph.only(product, "Mul")?;
        let orders =
            either_way(product).flat_map(|(a, b)| [[a, b, third], [a, third, b], [third, a, b]]);
        orders.into_iter().find_map(|[x, gated, half]| {
            let (approximate, inner) = gate(gated, x).filter(|_| graph.is(half, 0.5, x))?;
            Some(Match {
                op: "Gelu",
                attributes: vec![("approximate", approximate.into())],
                inputs: vec![Some(x)],
                inner: [&[mul], &inner[..]].concat(),
            })
        })
    })
}

/// d / √(mean(d²) + ε) × scale + bias, where d = x − mean(x), over the last axis.
pub(super) fn layer_norm(graph: &Graph<'_>, last: &Node) -> Option<Match> {
    let (scaled, bias) =
        either_way(last).find(|&(scaled, bias)| last.op.is("Add") && graph.is_row(bias, scaled))?;
    let (mul, scaled) = graph.only(scaled, "Mul")?;
    let (normalized, scale) =
        either_way(scaled).find(|&(normalized, scale)| graph.is_row(scale, normalized))?;
    let (div, normalized) = graph.only(normalized, "Div")?;
    let (centred, deviation) = pair(normalized)?;
    let (sqrt, deviation) = graph.only(deviation, "Sqrt")?;
    let (add, padded) = graph.only(deviation.inputs[0]?, "Add")?;
    let (variance, epsilon) = either_way(padded)
        .find_map(|(variance, small)| Some((variance, graph.number(small, centred)?)))?;
    let (second_mean, square) = graph.row_mean(variance)?;
    let (squaring, square) = graph.maker(square, 1)?;
    let uses = match pair(square)? {
        (base, exponent)
            if square.op.is("Pow") && base == centred && graph.is(exponent, 2.0, centred) =>
        {
            2
        }
        factors if square.op.is("Mul") && factors == (centred, centred) => 3,
        _ => return None,
    };
    let (sub, difference) = graph.maker(centred, uses).filter(|(_, node)| node.op.is("Sub"))?;
    let (x, mean) = pair(difference)?;
    let (first_mean, _) =
        graph.row_mean(mean).filter(|&(_, of)| of == x && graph.is_row(bias, x))?;
    Some(Match {
        op: "LayerNormalization",
        attributes: vec![("epsilon", epsilon.into())],
        inputs: [x, scale, bias].map(Some).into(),
        inner: vec![first_mean, sub, squaring, second_mean, add, sqrt, div, mul],
    })
}

/// d − log(Σ exp(d)), where d = x − max(x), along one axis. One kernel also keeps the small terms
/// that this sum rounds away.
pub(super) fn log_softmax(graph: &Graph<'_>, last: &Node) -> Option<Match> {
    let along = |value: Value, op: &str| {
        let (index, node) =
            graph.only(value, op).filter(|found| found.1.op.int("keepdims") != 0)?;
        let (x, axes) = pair(node)?;
        let [axis] = graph.constant(axes)?.to_indices().ok()?[..] else { return None };
        Some((index, x, axis.rem_euclid(graph.shape(x)?.len() as i64)))
    };
    let (shifted, logarithm) = pair(last).filter(|_| last.op.is("Sub"))?;
    let (log, logarithm) = graph.only(logarithm, "Log")?;
    let (sum, powers, axis) = along(logarithm.inputs[0]?, "ReduceSum")?;
    let (exp, _) = graph.only(powers, "Exp").filter(|(_, node)| node.inputs[0] == Some(shifted))?;
    let (sub, difference) = graph.maker(shifted, 2).filter(|(_, node)| node.op.is("Sub"))?;
    let (x, largest) = pair(difference)?;
    let (max, ..) = along(largest, "ReduceMax").filter(|found| (found.1, found.2) == (x, axis))?;
    Some(Match {
        op: "LogSoftmax",
        attributes: vec![("axis", axis.into())],
        inputs: vec![Some(x)],
        inner: vec![max, sub, exp, sum, log],
    })
}
