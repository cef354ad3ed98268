//! The node that stands for a part of a program which a device's compiler has taken.

use std::any::Any;
use std::sync::Arc;

use super::definition::{data, host};
use super::{
    Action, Arrange, Builder, Definition, Facts, Numerics, Op, Site, Types, Value, Values,
};
use crate::Result;

/// What the definition of one such node holds.
pub(crate) struct Part {
    /// Each has a type.
    outputs: Vec<Facts>,
    /// What runs it, whose type this layer does not know.
    pub runner: Box<dyn Any + Send + Sync>,
}

impl Op {
    /// `on_host` says, for each input, whether the part needs its values there.
    pub(crate) fn part(
        on_host: impl IntoIterator<Item = bool>,
        outputs: Vec<Facts>,
        runner: impl Any + Send + Sync,
    ) -> Result<Self> {
        let parameter = |on_host| if on_host { host("input") } else { data("input") };
        let inputs: Vec<_> = on_host.into_iter().map(parameter).collect();
        let (count, action) = (outputs.len(), Action::Kernel(Arrange::AsIs, ""));
        let definition = Definition {
            part: Some(Part { outputs, runner: Box::new(runner) }),
            ..(Definition::new("plugbay.Part", 1, inputs, infer, action).lower(emit).untyped())
                .numerics(|_| Numerics::Opaque)
                .outputs(count)
        };
        Self::new::<&str>(Arc::new(definition), &[], count)
    }

    fn part_outputs(&self) -> &[Facts] {
        self.definition.part.as_ref().map_or(&[], |part| &part.outputs)
    }
}

fn infer(site: &Site<'_>) -> Result<Types> {
    Ok(site.op.part_outputs().iter().filter_map(|facts| facts.ty.clone()).collect())
}

/// Keeps all that was known of the values when the part's own nodes made them.
fn emit(b: &mut Builder<'_>, op: &Op, inputs: &[Option<Value>]) -> Result<Option<Values>> {
    Ok(Some(b.emit(op.clone(), inputs, op.part_outputs().to_vec())))
}
