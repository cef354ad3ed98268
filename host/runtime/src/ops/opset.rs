//! The opset that a traced op needs. The host's ops have their newest meaning, which other runtimes
//! may not know yet.

use super::definition::Traced;
use super::{Op, Type};
use crate::DType;
use crate::ir::is_private;

/// The opset of a traced function, unless one of its ops came later and cannot be written as older ones.
pub(crate) const TRACED_OPSET: i64 = 23;

impl Op {
    /// The least opset, from [`TRACED_OPSET`] on, that has this use of one of ONNX's ops. `inputs` has
    /// the type of each that is given and known.
    pub(crate) fn opset(&self, inputs: &[Option<Type>]) -> i64 {
        let (definition, stated) = (&self.definition, self.stated_attributes());
        let specs = definition.attributes.iter();
        let specs = specs.filter(|spec| stated.iter().any(|(name, _)| *name == spec.name));
        let widened = definition.widened.and_then(|widened| widened(self, inputs));
        specs
            .map(|spec| spec.since)
            .chain(widened)
            .chain([definition.since])
            .fold(TRACED_OPSET, i64::max)
    }

    /// Whether a trace keeps it as one node. The others are written as older ops, if they can be.
    pub(crate) fn is_traced_whole(&self, inputs: &[Option<Type>]) -> bool {
        match self.definition.traced {
            Traced::AsItIs => !is_private(&self.definition.domain, &self.definition.name),
            Traced::As(_) => true,
            Traced::LoweredIfLate => self.opset(inputs) <= TRACED_OPSET,
            Traced::Lowered => false,
        }
    }

    /// The op of ONNX's that it is saved as, if that is another.
    pub(crate) fn saved_as(&self) -> Option<&'static str> {
        if let Traced::As(name) = self.definition.traced { Some(name) } else { None }
    }
}

/// For a definition's `widened`: the opset, if an input is known to have a dtype that passes a test.
pub(super) fn if_dtype(
    inputs: &[Option<Type>],
    index: usize,
    test: fn(DType) -> bool,
    opset: i64,
) -> Option<i64> {
    inputs.get(index)?.as_ref().filter(|ty| test(ty.dtype)).map(|_| opset)
}

/// The `widened` of the ops that took `bfloat16` in opset 28.
pub(super) fn bfloat16_since_28(_: &Op, inputs: &[Option<Type>]) -> Option<i64> {
    [0, 2].into_iter().find_map(|index| if_dtype(inputs, index, |dtype| dtype == DType::BF16, 28))
}
