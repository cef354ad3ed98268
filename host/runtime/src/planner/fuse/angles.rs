//! atan2, which ONNX lacks and exporters spell with a quotient that is NaN at the origin.

use std::f64::consts::PI;

use super::Replacement;
use super::matcher::Match;
use super::pattern::{Pattern, any, binary, select, unary};
use crate::ops::atan2;

/// `x < 0 ? (y > 0 ? a + π : a − π) : a`, where a = atan(y / x). With `≥` in place of that `>`, it
/// already gives π for a y of either zero.
pub(super) fn pattern() -> Pattern {
    let angle = || unary("Atan", any("y") / any("x")).named("angle");
    let turned = |by: f64| (angle() + by) | (angle() - -by);
    let compares = |of, op, mirrored| binary(op, any(of), 0.0) | binary(mirrored, 0.0, any(of));
    let is_above = compares("y", "Greater", "Less").named("strictly")
        | compares("y", "GreaterOrEqual", "LessOrEqual");
    select(compares("x", "Less", "Greater"), select(is_above, turned(PI), turned(-PI)), angle())
}

pub(super) fn rewrite(found: &Match<'_>) -> Option<Replacement> {
    let op = atan2(found.get("strictly").is_some());
    Some(Replacement::Always(op, vec![found.get("y"), found.get("x")]))
}
