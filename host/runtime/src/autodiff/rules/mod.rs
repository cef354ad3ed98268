//! Each op's gradient, written in ops. An op with no rule here is differentiated through its
//! lowering or decomposition, so a rule is only for an op that has neither, or that gains by one.

mod convolution;
mod elementwise;
mod indexing;
mod pooling;
mod products;
mod reduction;
mod shaping;

use super::taped_op::{TapedOp, sum_to};
use crate::ops::Op;
use crate::{Result, Tensor};

/// The tensors whose values a rule reads. It always has the types, and the host-valued inputs and
/// indices.
#[derive(Clone, Copy)]
pub(super) enum Keeps {
    Nothing,
    Inputs,
    /// The gradient for one input reads only the others.
    Others,
    Outputs,
    All,
}

/// The gradient for the input of this index.
type Gradient = fn(&TapedOp<'_>, usize) -> Result<Tensor>;

#[derive(Clone, Copy)]
pub(super) struct Rule {
    pub keeps: Keeps,
    pub gradient: Gradient,
}

#[inline(always)]
fn rule(keeps: Keeps, gradient: Gradient) -> Option<Rule> {
    Some(Rule { keeps, gradient })
}

/// The rule for this use of an op.
#[inline]
pub(super) fn find(op: &Op, inputs: &[Option<&Tensor>]) -> Option<Rule> {
    let definition = &op.definition;
    if !definition.domain.is_empty() {
        return shaping::find_by_action(op).or_else(|| indexing::find_internal(op));
    }
    let name = definition.name.as_str();
    elementwise::find(name, inputs)
        .or_else(|| shaping::find(name, op))
        .or_else(|| products::find(name, op, inputs))
        .or_else(|| reduction::find(name))
        .or_else(|| indexing::find(name, op))
        .or_else(|| convolution::find(name, inputs))
        .or_else(|| pooling::find(name, inputs))
        .or_else(|| shaping::find_by_action(op))
}
