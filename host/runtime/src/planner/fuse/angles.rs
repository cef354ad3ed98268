//! atan2, which ONNX lacks and exporters spell with a quotient that is NaN at the origin.

use std::f64::consts::PI;

use super::graph::{Graph, Links, either_way, pair};
use crate::Result;
use crate::ops::{Node, Program, Value, atan2};

/// Unlike a fusion, this changes results, so it is done on every device.
pub(in crate::planner) fn take_as_atan2(program: &mut Program) -> Result<()> {
    let links = Links::of(program);
    for index in 0..program.nodes.len() {
        if let Some((y, x, is_strict)) = spelled_atan2(&links.over(program), &program.nodes[index])
        {
            let node = &mut program.nodes[index];
            (node.op, node.inputs) = (atan2(is_strict)?, vec![Some(y), Some(x)]);
        }
    }
    program.prune();
    Ok(())
}

/// The y and the x of `x < 0 ? (y > 0 ? a + π : a − π) : a`, where a = atan(y / x), and whether
/// it is spelled with that `>`. With `≥`, it already gives π for a y of either zero.
fn spelled_atan2(graph: &Graph<'_>, last: &Node) -> Option<(Value, Value, bool)> {
    let choices = |node: &Node| match node.inputs[..] {
        [Some(condition), Some(a), Some(b)] if node.op.is("Where") => Some((condition, a, b)),
        _ => None,
    };
    let (is_left, turned, angle) = choices(last)?;
    let (y, x) = pair(graph.made_by(graph.made_by(angle, "Atan")?.inputs[0]?, "Div")?)?;
    let (is_above, raised, lowered) = choices(graph.made_by(turned, "Where")?)?;

    let compares = |condition, of: Value, [op, mirrored]: [&str; 2]| {
        let swapped = || pair(graph.made_by(condition, mirrored)?).map(|(zero, of)| (of, zero));
        let operands = graph.made_by(condition, op).and_then(pair).or_else(swapped);
        operands.is_some_and(|(own, zero)| own == of && graph.is(zero, 0.0, of))
    };
    let moves = |value, by: f64| {
        let is_sum = |node| either_way(node).any(|(a, b)| a == angle && graph.is(b, by, a));
        let is_difference = |(a, b)| a == angle && graph.is(b, -by, a);
        graph.made_by(value, "Add").is_some_and(is_sum)
            || graph.made_by(value, "Sub").and_then(pair).is_some_and(is_difference)
    };
    let is_strict = compares(is_above, y, ["Greater", "Less"]);
    let fits = compares(is_left, x, ["Less", "Greater"])
        && (is_strict || compares(is_above, y, ["GreaterOrEqual", "LessOrEqual"]))
        && moves(raised, PI)
        && moves(lowered, -PI);
    fits.then_some((y, x, is_strict))
}
