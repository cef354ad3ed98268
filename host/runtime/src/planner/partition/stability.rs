//! What the shapes of a program's inputs decide, for a compiler that needs every size.

use crate::ops::{Action, Node, Program, Role, Value};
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

/// How much is decided of each value. Those not noted are constants, or have a shape like any input.
#[derive(Default)]
pub(super) struct Stability(Vec<Option<Decided>>);

impl Stability {
    pub(super) fn of(&self, program: &Program, value: Value) -> Decided {
        match program.facts(value).constant {
            Some(_) => Decided::Value,
            None => self.0.get(value.0).copied().flatten().unwrap_or(Decided::Shape),
        }
    }

    pub(super) fn set(&mut self, value: Value, decided: Decided) {
        self.0.resize(self.0.len().max(value.0 + 1), None);
        self.0[value.0] = Some(decided);
    }

    /// What is decided of a node's outputs by way of its inputs.
    pub(super) fn through(&self, program: &Program, node: &Node) -> Decided {
        let definition = &node.op.definition;
        if matches!(definition.action, Action::Control | Action::Container(_)) {
            return Decided::Shape;
        }
        let input = |(index, input): (usize, &Option<Value>)| {
            Some(match self.of(program, (*input)?) {
                Decided::Shape if definition.role(index) == Role::Host => Decided::Nothing,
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
            let facts = program.facts(output);
            let is_known = facts.ty.as_ref().is_some_and(|ty| shape::is_known(&ty.shape));
            let own = match decided {
                Decided::Nothing if is_known => Decided::Shape,
                // Quantised weights are never folded.
                Decided::Value if !facts.from_shapes => Decided::Shape,
                decided => decided,
            };
            self.set(output, own);
        }
    }
}
