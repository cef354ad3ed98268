//! A bias, a residual or an activation that follows a matrix product or a convolution.

use super::matcher::Match;
use super::pattern::{Pattern, any, binary, made_by, unary};
use super::quantized::SCALED;
use super::{Fused, Replacement};
use crate::ops::convolving;
use crate::tensor::shape::UNKNOWN;

const PRODUCT: &str = "plugbay.FusedMatMul";
const CONVOLUTION: &str = "plugbay.FusedConv";

fn y() -> Pattern {
    let convolution = (made_by("Conv") | made_by(CONVOLUTION)).named("convolution");
    (made_by("MatMul") | made_by(PRODUCT) | made_by(SCALED).named("scaled") | convolution)
        .named("y")
}

/// The fused op that makes `y` as it stands, if that has no activation yet.
fn open(found: &Match<'_>) -> Option<Fused> {
    let node = found.node("y")?;
    if !node.op.definition.domain.is_empty() && node.op.get("activation") != Some(&"none".into()) {
        return None;
    }
    let (op, attributes) = match (found.get("convolution"), found.shape(node.inputs[1]?)) {
        (Some(_), _) => (CONVOLUTION, convolving(&node.op)),
        // With a width of 1, an addend could broadcast a product sideways.
        (None, Some(&[_, 2..=i64::MAX])) => {
            (found.get("scaled").map_or(PRODUCT, |_| SCALED), vec![])
        }
        _ => return None,
    };
    let mut inputs = node.inputs.clone();
    inputs.resize(inputs.len().max(4), None);
    Some(Fused { op, attributes, inputs, is_more_exact: false })
}

pub(super) fn activation_pattern() -> Pattern {
    // That Max is the lower half of a Clip.
    unary("Relu", y()) | binary("Max", y(), 0.0) | unary("Gelu", y())
}

pub(super) fn activation(found: &Match<'_>) -> Option<Replacement> {
    let activation = match &found.last().op {
        op if !op.is("Gelu") => "relu",
        op if op.get("approximate") == Some(&"none".into()) => "gelu",
        _ => "gelu_tanh",
    };
    let mut fused = open(found)?;
    fused.attributes.push(("activation", activation.into()));
    Some(Replacement::Fused(fused))
}

pub(super) fn addend_pattern() -> Pattern {
    y() + any("addend")
}

pub(super) fn addend(found: &Match<'_>) -> Option<Replacement> {
    let (mut fused, y, addend) = (open(found)?, found.get("y")?, found.get("addend")?);
    let (own, other) = (found.shape(y)?, found.shape(addend)?);
    // An addend that repeats the result's rows would repeat the work of computing them.
    let repeats =
        own.iter().rev().zip(other.iter().rev()).any(|(&own, &other)| own == 1 && other != 1);
    // A size that turns out to be 1 is broadcast, which the fused ops do only along leading axes.
    let fixed = if fused.op != CONVOLUTION { &own[own.len() - 1..] } else { &own[1..] };
    // The bias is added first. After a residual that cancels the product, it would be rounded away.
    let is_bias =
        fused.op != CONVOLUTION && found.is_row(addend, y) && fused.inputs[2..4] == [None; 2];
    let fits = !repeats && other.len() <= own.len() && !fixed.contains(&UNKNOWN);
    (fits && fused.inputs[if is_bias { 2 } else { 3 }].replace(addend).is_none())
        .then_some(Replacement::Fused(fused))
}
