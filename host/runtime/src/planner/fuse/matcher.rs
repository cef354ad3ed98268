//! Finds where a pattern fits a program, and answers a rule's questions about what it found.

use super::pattern::{COMMUTATIVE, Pattern};
use crate::ops::{Codes, Node, Op, Program, Value};
use crate::{Array, DType};

/// A program's use-def chains. They stay true while nodes are replaced by others with the same outputs.
pub(super) struct UseDef {
    /// The node that makes each value.
    makers: Vec<Option<usize>>,
    uses: Vec<usize>,
}

impl UseDef {
    pub(super) fn of(program: &Program) -> Self {
        let mut makers = vec![None; program.values.len()];
        for (index, node) in program.nodes.iter().enumerate() {
            node.outputs.iter().for_each(|output| makers[output.0] = Some(index));
        }
        Self { makers, uses: program.uses() }
    }
}

/// One way in which a pattern fits, or the part of that so far.
pub(super) struct Match<'a> {
    program: &'a Program,
    chains: &'a UseDef,
    names: Vec<(&'static str, Value)>,
    /// The outputs of its nodes, once for each place where the pattern has them. The last node's is first.
    made: Vec<Value>,
}

/// What is left to match. It says whether the search is over.
type Rest<'r, 'a> = &'r mut dyn FnMut(&mut Match<'a>) -> bool;

/// The first thing that `accept` makes of a way in which the pattern ends at `last`.
pub(super) fn find<'a, T>(
    (program, chains): (&'a Program, &'a UseDef),
    pattern: &Pattern,
    last: &Node,
    accept: impl Fn(&Match<'a>) -> Option<T>,
) -> Option<T> {
    let mut found = None;
    let mut search = Match { program, chains, names: Vec::new(), made: Vec::new() };
    search.fit(pattern, last.outputs[0], None, &mut |whole| {
        found = accept(whole);
        found.is_some()
    });
    found
}

fn is_op(op: &Op, qualified: &str) -> bool {
    let definition = &op.definition;
    qualified.strip_suffix(definition.name.as_str()).is_some_and(|domain| match domain {
        "" => definition.domain.is_empty(),
        domain => domain.strip_suffix('.') == Some(&definition.domain),
    })
}

impl<'a> Match<'a> {
    /// Tries `rest` after each way in which `value` fits. `beside` is the other operand of its reader.
    fn fit(
        &mut self,
        pattern: &Pattern,
        value: Value,
        beside: Option<Value>,
        rest: Rest<'_, 'a>,
    ) -> bool {
        let before = (self.names.len(), self.made.len());
        let is_over = match pattern {
            Pattern::Number(number) => {
                beside.is_some_and(|x| self.is(value, *number, x)) && rest(self)
            }
            Pattern::Either(choices) => {
                choices.iter().any(|choice| self.fit(choice, value, beside, rest))
            }
            Pattern::Any(name) => match self.get(name) {
                Some(known) => known == value && rest(self),
                None => {
                    self.names.push((name, value));
                    rest(self)
                }
            },
            Pattern::Named(name, inner) => match self.get(name) {
                Some(known) => {
                    self.made.push(value);
                    known == value && rest(self)
                }
                None => {
                    self.names.push((name, value));
                    self.fit(inner, value, beside, rest)
                }
            },
            Pattern::Op(op, inputs) => match self.maker(value) {
                Some(node) if is_op(&node.op, op) && !self.made.contains(&value) => {
                    self.made.push(value);
                    match (inputs.as_deref(), &node.inputs[..]) {
                        (None, _) => rest(self),
                        (Some(patterns), &[a, b]) if COMMUTATIVE.contains(op) => [[a, b], [b, a]]
                            .iter()
                            .any(|order| self.fit_all(patterns, order, 0, rest)),
                        (Some(patterns), given) => self.fit_all(patterns, given, 0, rest),
                    }
                }
                _ => false,
            },
        };
        self.names.truncate(before.0);
        self.made.truncate(before.1);
        is_over
    }

    /// The same for a node's inputs, from the one at `index` on.
    fn fit_all(
        &mut self,
        patterns: &[Pattern],
        inputs: &[Option<Value>],
        index: usize,
        rest: Rest<'_, 'a>,
    ) -> bool {
        match (patterns.get(index), inputs.get(index)) {
            (None, None) => rest(self),
            (Some(pattern), Some(&Some(value))) => {
                let beside = if let [a, b] = *inputs { [b, a][index] } else { None };
                self.fit(pattern, value, beside, &mut |so_far| {
                    so_far.fit_all(patterns, inputs, index + 1, rest)
                })
            }
            _ => false,
        }
    }

    /// The node that makes a value, unless this pass has added it.
    pub(super) fn maker(&self, value: Value) -> Option<&'a Node> {
        Some(&self.program.nodes[(*self.chains.makers.get(value.0)?)?])
    }

    /// Whether nothing but the pattern uses what its nodes make on the way.
    pub(super) fn is_exclusive(&self) -> bool {
        let places = |value| self.made.iter().filter(|&&other| other == value).count();
        self.made[1..].iter().all(|&value| places(value) == self.chains.uses[value.0])
    }

    /// The indices of its nodes, in order.
    pub(super) fn nodes(&self) -> Vec<usize> {
        let mut nodes: Vec<_> =
            self.made.iter().filter_map(|value| self.chains.makers[value.0]).collect();
        nodes.sort_unstable();
        nodes.dedup();
        nodes
    }

    /// Its nodes.
    pub(super) fn steps(&self) -> impl Iterator<Item = &'a Node> {
        self.made.iter().filter_map(|&value| self.maker(value))
    }

    /// The value of a name, if that is in a choice that was taken.
    pub(super) fn get(&self, name: &str) -> Option<Value> {
        self.names.iter().find(|(known, _)| *known == name).map(|&(_, value)| value)
    }

    /// The node that makes the value of a name.
    pub(super) fn node(&self, name: &str) -> Option<&'a Node> {
        self.maker(self.get(name)?)
    }

    /// The node at which it ends.
    pub(super) fn last(&self) -> &'a Node {
        self.maker(self.made[0]).expect("a pattern ends at an op")
    }

    pub(super) fn dtype(&self, value: Value) -> Option<DType> {
        self.program.facts(value).ty.as_ref().map(|ty| ty.dtype)
    }

    pub(super) fn shape(&self, value: Value) -> Option<&'a [i64]> {
        self.program.facts(value).ty.as_ref().map(|ty| &ty.shape[..])
    }

    pub(super) fn is_from_shapes(&self, value: Value) -> bool {
        self.program.facts(value).from_shapes
    }

    pub(super) fn constant(&self, value: Value) -> Option<&'a Array> {
        self.program.facts(value).constant.as_ref()
    }

    pub(super) fn codes(&self, value: Value) -> Option<&'a Codes> {
        self.program.facts(value).codes.as_deref()
    }

    /// The value of a constant with one element, which broadcasts to `x` without changing its shape.
    pub(super) fn number(&self, value: Value, x: Value) -> Option<f64> {
        let array = self.constant(value)?;
        (array.shape().len() <= self.shape(x).map_or(0, <[_]>::len)).then(|| array.only_number())?
    }

    /// Whether `value` is such a constant, and is `expected` as its dtype or `float32` holds it.
    fn is(&self, value: Value, expected: f64, x: Value) -> bool {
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

    /// The one axis, counted from the first, along which the reduction of this name keeps a size of 1.
    pub(super) fn reduced_axis(&self, name: &str) -> Option<i64> {
        let node = self.node(name).filter(|node| node.op.int("keepdims") != 0)?;
        let [Some(x), Some(axes)] = node.inputs[..] else { return None };
        let [axis] = self.constant(axes)?.to_indices().ok()?[..] else { return None };
        axis.checked_rem_euclid(self.shape(x)?.len() as i64)
    }
}
