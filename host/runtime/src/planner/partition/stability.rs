//! What the shapes of a program's inputs decide, for a compiler that needs every size.

use crate::ops::{Action, Flow, Node, Program, Role, Value};
use crate::tensor::shape;

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Decided {
    Nothing,
    Shape,
    /// It folds to a constant once the shapes are known.
    Value,
}

/// The ops whose outputs' sizes depend on inputs that the host does not read.
const DATA_SHAPED: [&str; 4] = ["Compress", "NonMaxSuppression", "NonZero", "Unique"];

/// Ops, and the first of the inputs that the host reads but that decide no size.
const SIZELESS: [(&str, usize); 5] =
    [("CumProd", 1), ("CumSum", 1), ("Dropout", 1), ("Random", 1), ("Trilu", 1)];

/// How much is decided of each value. Those not noted are constants, or have a shape like any input.
#[derive(Default)]
pub(super) struct Stability(Vec<Option<Decided>>);

pub(super) fn has_known_shape(program: &Program, value: Value) -> bool {
    program.facts(value).ty.as_ref().is_some_and(|ty| shape::is_known(&ty.shape))
}

impl Stability {
    pub(super) fn of(&self, program: &Program, value: Value) -> Decided {
        match self.0.get(value.0).copied().flatten().unwrap_or(Decided::Shape) {
            _ if program.facts(value).constant.is_some() => Decided::Value,
            Decided::Nothing if has_known_shape(program, value) => Decided::Shape,
            decided => decided,
        }
    }

    pub(super) fn set(&mut self, value: Value, decided: Decided) {
        self.0.resize(self.0.len().max(value.0 + 1), None);
        self.0[value.0] = Some(decided);
    }

    /// That of the inputs of one of a node's bodies. A carried value may grow at every turn.
    pub(super) fn inside(&self, program: &Program, node: &Node, body: &Program) -> Self {
        let mut inner = Self::default();
        // Both end with what the body scans and captures.
        for (&own, given) in body.inputs.iter().rev().zip(node.inputs.iter().rev()) {
            let decided = given.map_or(Decided::Shape, |given| self.of(program, given));
            inner.set(own, decided.min(Decided::Shape));
        }
        if let Some(Flow::Loop(_, layout)) = node.op.definition.control.as_ref().map(|it| &it.flow)
        {
            body.inputs[..=layout.carried].iter().for_each(|&it| inner.set(it, Decided::Nothing));
        }
        inner
    }

    /// What is decided of a node's outputs by way of its inputs.
    pub(super) fn through(&self, program: &Program, node: &Node) -> Decided {
        let definition = &node.op.definition;
        match definition.control.as_ref().map(|control| &control.flow) {
            Some(flow @ Flow::If(_)) => {
                let least = |body: &Program| {
                    let mut inner = self.inside(program, node, body);
                    body.nodes.iter().for_each(|node| inner.note(body, node));
                    body.outputs.iter().map(|&output| inner.of(body, output)).min()
                };
                return flow.bodies().into_iter().filter_map(least).fold(Decided::Shape, Ord::min);
            }
            Some(_) => return Decided::Nothing,
            None if matches!(definition.action, Action::Container(_)) => return Decided::Nothing,
            None => {}
        }
        let sizeless = SIZELESS.iter().find(|(name, _)| *name == definition.name);
        let decides = |index| {
            definition.role(index) == Role::Host && sizeless.is_none_or(|(_, first)| index < *first)
        };
        let input = |(index, input): (usize, &Option<Value>)| {
            Some(match self.of(program, (*input)?) {
                Decided::Shape if decides(index) => Decided::Nothing,
                Decided::Shape if definition.reads_only_shape(index) => Decided::Value,
                decided => decided,
            })
        };
        let least = node.inputs.iter().enumerate().filter_map(input).min();
        match least.unwrap_or(Decided::Value) {
            Decided::Value if !definition.pure => Decided::Shape,
            Decided::Shape if DATA_SHAPED.iter().any(|name| node.op.is(name)) => Decided::Nothing,
            decided => decided,
        }
    }

    pub(super) fn note(&mut self, program: &Program, node: &Node) {
        let decided = self.through(program, node);
        for &output in &node.outputs {
            // Quantised weights are never folded.
            let most = if program.facts(output).from_shapes { decided } else { Decided::Shape };
            self.set(output, decided.min(most));
        }
    }
}
