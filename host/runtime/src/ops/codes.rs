//! Remembers which bytes a folded DequantizeLinear was made of, so that the planner can still multiply
//! by those.

use std::sync::Arc;

use super::program::optional;
use super::{Builder, Op, Value};
use crate::{Array, DType};

/// The constant inputs of a DequantizeLinear.
#[derive(Clone)]
pub(crate) struct Codes {
    pub bytes: Array,
    pub scale: Array,
    pub zero_point: Option<Array>,
    /// Of `bytes`.
    pub axis: i64,
    /// The floats have since been transposed, and are a matrix.
    pub is_transposed: bool,
}

impl Builder<'_> {
    /// Notes the codes of `y`, which `op` has just been folded to, if it has any.
    pub(super) fn note_codes(&mut self, op: &Op, inputs: &[Option<Value>], y: Value) {
        let facts = |index| optional(inputs, index).map(|input| self.program.facts(input));
        let constant = |index| facts(index)?.constant.clone();
        let codes = if op.is("DequantizeLinear") && op.int("block_size") == 0 {
            let bytes = constant(0).filter(|it| matches!(it.dtype(), DType::U8 | DType::I8));
            bytes.zip(constant(1)).map(|(bytes, scale)| {
                let (zero_point, axis) = (constant(2), op.int("axis"));
                Codes { bytes, scale, zero_point, axis, is_transposed: false }
            })
        } else if op.is("Transpose") && op.ints("perm").is_none_or(|order| order == [1, 0]) {
            let known = facts(0).and_then(|x| x.codes.as_deref());
            let known = known.filter(|codes| codes.bytes.shape().len() == 2);
            known.map(|codes| Codes { is_transposed: !codes.is_transposed, ..codes.clone() })
        } else {
            None
        };
        self.program.values[y.0].codes = codes.map(Arc::new);
    }
}
