//! A bias, a residual or an activation that follows a matrix product or a convolution.

use super::Match;
use super::graph::{Graph, either_way};
use crate::ops::{Node, Value, convolving};
use crate::tensor::shape::UNKNOWN;

const PRODUCT: &str = "plugbay.FusedMatMul";
const CONVOLUTION: &str = "plugbay.FusedConv";

pub(super) fn epilogue(graph: &Graph<'_>, last: &Node) -> Option<Match> {
    let (activation, x) = match last.op.definition.name.as_str() {
        _ if !last.op.definition.domain.is_empty() => return None,
        "Add" => return either_way(last).find_map(|(y, addend)| with_addend(graph, y, addend)),
        "Relu" => ("relu", last.inputs[0]?),
        // The lower half of a Clip.
        "Max" => ("relu", either_way(last).find(|&(x, zero)| graph.is(zero, 0.0, x))?.0),
        "Gelu" if last.op.get("approximate") == Some(&"none".into()) => ("gelu", last.inputs[0]?),
        "Gelu" => ("gelu_tanh", last.inputs[0]?),
        _ => return None,
    };
    let mut found = open(graph, x)?;
    found.attributes.push(("activation", activation.into()));
    Some(found)
}

/// The fused op that makes `value` as it stands, if that has no activation yet.
fn open(graph: &Graph<'_>, value: Value) -> Option<Match> {
    let (index, node) = graph.maker(value, 1)?;
    let is_plain = |name: &str| {
        node.op.is(name)
            || node.op.definition.domain == "plugbay"
                && node.op.definition.name.strip_prefix("Fused") == Some(name)
                && node.op.get("activation") == Some(&"none".into())
    };
    // With a width of 1, an addend could broadcast a product sideways.
    let is_wide = || matches!(node.inputs[1].and_then(|b| graph.shape(b)), Some(&[_, n]) if n > 1);
    let (op, attributes) = if is_plain("Conv") {
        (CONVOLUTION, convolving(&node.op))
    } else if is_plain("MatMul") && is_wide() {
        (PRODUCT, vec![])
    } else {
        return None;
    };
    let mut inputs = node.inputs.clone();
    inputs.resize(4, None);
    Some(Match { op, attributes, inputs, inner: vec![index] })
}

fn with_addend(graph: &Graph<'_>, y: Value, addend: Value) -> Option<Match> {
    let mut found = open(graph, y)?;
    let (own, other) = (graph.shape(y)?, graph.shape(addend)?);
    // An addend that repeats the result's rows would repeat the work of computing them.
    let repeats =
        own.iter().rev().zip(other.iter().rev()).any(|(&own, &other)| own == 1 && other != 1);
    // A size that turns out to be 1 is broadcast, which the fused ops do only along leading axes.
    let fixed = if found.op == PRODUCT { &own[own.len() - 1..] } else { &own[1..] };
    // The bias is added first. After a residual that cancels the product, it would be rounded away.
    let is_bias = found.op == PRODUCT && graph.is_row(addend, y) && found.inputs[2..] == [None; 2];
    let fits = !repeats && other.len() <= own.len() && !fixed.contains(&UNKNOWN);
    (fits && found.inputs[if is_bias { 2 } else { 3 }].replace(addend).is_none()).then_some(found)
}
