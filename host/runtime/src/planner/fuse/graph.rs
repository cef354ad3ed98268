//! The questions that patterns ask of a program.

use crate::Array;
use crate::ops::{Node, Program, Value};

/// How a program's nodes are joined. It stays true while nodes are replaced by others with the same
/// outputs.
pub(super) struct Links {
    /// The node that makes each value.
    makers: Vec<Option<usize>>,
    /// How many inputs and model outputs each value is.
    uses: Vec<usize>,
}

pub(super) struct Graph<'a> {
    program: &'a Program,
    links: &'a Links,
}

impl Links {
    pub(super) fn of(program: &Program) -> Self {
        let (mut makers, mut uses) =
            (vec![None; program.values.len()], vec![0; program.values.len()]);
        for (index, node) in program.nodes.iter().enumerate() {
            node.outputs.iter().for_each(|output| makers[output.0] = Some(index));
            node.inputs.iter().flatten().for_each(|input| uses[input.0] += 1);
        }
        program.outputs.iter().for_each(|output| uses[output.0] += 1);
        Self { makers, uses }
    }

    pub(super) fn over<'a>(&'a self, program: &'a Program) -> Graph<'a> {
        Graph { program, links: self }
    }
}

/// The two inputs of a binary node, in both orders.
pub(super) fn either_way(node: &Node) -> impl Iterator<Item = (Value, Value)> + use<> {
    pair(node).into_iter().flat_map(|(a, b)| [(a, b), (b, a)])
}

pub(super) fn pair(node: &Node) -> Option<(Value, Value)> {
    if let [Some(a), Some(b)] = node.inputs[..] { Some((a, b)) } else { None }
}

impl<'a> Graph<'a> {
    /// The node that makes `value`, and its index, if `value` has exactly this many uses.
    pub(super) fn maker(&self, value: Value, uses: usize) -> Option<(usize, &'a Node)> {
        let index = self.links.makers[value.0].filter(|_| self.links.uses[value.0] == uses)?;
        Some((index, &self.program.nodes[index]))
    }

    /// The node of this op that makes `value`, if nothing else uses `value`.
    pub(super) fn only(&self, value: Value, op: &str) -> Option<(usize, &'a Node)> {
        self.maker(value, 1).filter(|(_, node)| node.op.is(op))
    }

    /// The node of this op that makes `value`, whatever else uses `value`.
    pub(super) fn made_by(&self, value: Value, op: &str) -> Option<&'a Node> {
        Some(&self.program.nodes[self.links.makers[value.0]?]).filter(|node| node.op.is(op))
    }

    pub(super) fn shape(&self, value: Value) -> Option<&'a [i64]> {
        self.program.facts(value).ty.as_ref().map(|ty| &ty.shape[..])
    }

    pub(super) fn constant(&self, value: Value) -> Option<&'a Array> {
        self.program.facts(value).constant.as_ref()
    }

    /// The value of a constant with one element, which broadcasts to `x` without changing its shape.
    pub(super) fn number(&self, value: Value, x: Value) -> Option<f64> {
        let array = self.constant(value)?;
        (array.shape().len() <= self.shape(x).map_or(0, <[_]>::len)).then(|| array.only_number())?
    }

    /// Whether `value` is such a constant, and is `expected` as its dtype or `float32` holds it.
    pub(super) fn is(&self, value: Value, expected: f64, x: Value) -> bool {
        let Some((number, array)) = self.number(value, x).zip(self.constant(value)) else {
            return false;
        };
        let held = Array::number(array.dtype(), expected).ok().and_then(|it| it.only_number());
        (number - expected).abs() <= expected.abs() * 1e-7
            || array.dtype().is_float() && held == Some(number)
    }

    /// Whether `value` is a constant vector as long as the last axis of `x`.
    pub(super) fn is_row(&self, value: Value, x: Value) -> bool {
        let row = self.constant(value).map(|array| array.shape());
        self.shape(x).and_then(<[_]>::last).is_some_and(|&length| row == Some(&[length]))
    }

    /// The node and the input of a mean over the last axis alone.
    pub(super) fn row_mean(&self, value: Value) -> Option<(usize, Value)> {
        let (index, node) = self.only(value, "ReduceMean")?;
        let (x, axes) = pair(node)?;
        let axes = self.constant(axes)?.to_indices().ok()?;
        let last = axes[..] == [-1] || axes[..] == [self.shape(x)?.len() as i64 - 1];
        (last && node.op.int("keepdims") != 0).then_some((index, x))
    }
}
