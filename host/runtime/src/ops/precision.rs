//! What each op does to 16-bit floats, and arithmetic on constants of them.

use std::sync::{Arc, LazyLock};

use super::definition::data;
use super::program::{gives, required};
use super::{Action, Arrange, Builder, Definition, Op, Role, Value};
use crate::ir::dtype_from_onnx;
use crate::{Array, DType, Result};

/// How an op's result depends on the precision that it is computed in.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Numerics {
    /// It only moves elements.
    Moves,
    /// Each result is one of the inputs at its position, or that input's negation.
    Selects,
    /// It is elementwise, and rounds.
    Rounds,
    /// It adds up many elements of one input.
    Sums,
    /// It multiplies matrices, which a device may do much faster in 16 bits.
    Multiplies,
    /// Any other kernel that computes floats.
    Computes,
    /// It compares its inputs, or rounds them to whole numbers. Its result may guard or be taken from
    /// other arithmetic on them, so it must see what that sees.
    Steps,
    Casts,
    /// It must see its inputs as they are stored: it looks for an overflow, reads their bits or is
    /// not the host's.
    Opaque,
}

pub(crate) fn is_half(dtype: DType) -> bool {
    matches!(dtype, DType::F16 | DType::BF16)
}

impl Op {
    /// Of the ops that are always lowered, those that exporters spell norms with state theirs. They
    /// stay whole while their inputs' types are unknown, and for a tape.
    pub(crate) fn numerics(&self) -> Numerics {
        let definition = &self.definition;
        match (definition.numerics, definition.action) {
            _ if definition.custom.is_some() || !definition.pure => Numerics::Opaque,
            (Some(stated), _) => stated(self),
            _ if definition.fixed_output => Numerics::Opaque,
            (_, Action::Reshape | Action::View(_) | Action::Concat | Action::Splice(_)) => {
                Numerics::Moves
            }
            (_, Action::Kernel(Arrange::Broadcast, _)) => Numerics::Rounds,
            (_, Action::Kernel(..)) => Numerics::Computes,
            _ => Numerics::Opaque,
        }
    }

    /// Gives a 16-bit float as `float32`, and anything else as it is. It is for a value whose type
    /// only a run shows.
    pub(crate) fn widening() -> Result<Self> {
        static WIDEN: LazyLock<Arc<Definition>> = LazyLock::new(|| {
            Arc::new(Definition::composite("Cast/widen", [data("input")], |b, _, inputs| {
                gives(b.single(required::<1>(inputs)[0]))
            }))
        });
        Self::new::<&str>(Arc::clone(&WIDEN), &[], 1)
    }
}

/// What a folded 16-bit constant was rounded from.
pub(super) struct Unrounded {
    array: Array,
    /// It was a Cast that rounded, so casting back must show the loss.
    is_cast: bool,
}

impl Builder<'_> {
    /// Folds arithmetic on 16-bit constants in `float32`. The result remembers what it was rounded
    /// from, so a run of such ops rounds once, as it would on variables.
    pub(super) fn fold_in_single(
        &mut self,
        op: &Op,
        inputs: &[Option<Value>],
    ) -> Result<Option<Value>> {
        let constant = |value: Value| self.program.facts(value).constant.as_ref();
        let is_data = |index: usize| op.definition.role(index) == Role::Data;
        let first = inputs.iter().enumerate().find(|(index, _)| is_data(*index));
        let dtype = first.and_then(|(_, x)| constant((*x)?)).map(Array::dtype);
        let Some(dtype) = dtype.filter(|&dtype| is_half(dtype)) else { return Ok(None) };
        let computed = |x: &Value| self.unrounded.get(x).filter(|it| !it.is_cast);
        if op.is("Cast") && !dtype_from_onnx(op.int("to")).is_ok_and(is_half) {
            let array = computed(&required::<1>(inputs)[0]).map(|it| it.array.clone());
            let wide = array.map(|array| self.folded(array));
            return wide.map(|wide| Ok(self.apply(op.clone(), &[Some(wide)])?[0])).transpose();
        }
        let gains = match op.numerics() {
            Numerics::Rounds | Numerics::Sums => true,
            // Dot products, which may be a norm's. A product of matrices may be a large weight.
            Numerics::Multiplies if op.is("MatMul") => {
                inputs[1].and_then(constant).is_some_and(|b| b.shape().last() == Some(&1))
            }
            Numerics::Moves | Numerics::Selects | Numerics::Steps => {
                inputs.iter().flatten().any(|x| computed(x).is_some())
            }
            _ => false,
        };
        // Data of several dtypes is for the op itself to refuse or convert.
        let fits = |(index, x): (usize, &Option<Value>)| {
            x.is_none_or(|x| constant(x).is_some_and(|it| !is_data(index) || it.dtype() == dtype))
        };
        if !gains || op.outputs != 1 || !inputs.iter().enumerate().all(fits) {
            return Ok(None);
        }
        let (first_new, mut wide) = (self.program.values.len(), inputs.to_vec());
        for (_, x) in wide.iter_mut().enumerate().filter(|(index, _)| is_data(*index)) {
            let Some(x) = x else { continue };
            *x = match self.unrounded.get(x) {
                Some(Unrounded { array, .. }) => self.folded(array.clone()),
                None => self.single(*x)?,
            };
        }
        let y = self.apply(op.clone(), &wide)?[0];
        let y = if op.definition.fixed_output { y } else { self.cast(y, dtype)? };
        self.unrounded.entry(y).and_modify(|it| it.is_cast = false);
        let steps = (first_new..self.program.values.len()).map(Value);
        steps.filter(|&step| step != y).for_each(|step| self.release(step));
        Ok(Some(y))
    }

    /// Notes what `y` was before it was rounded, if it is the folded Cast of a `float32` constant.
    pub(super) fn note_rounding(&mut self, op: &Op, inputs: &[Option<Value>], y: Value) {
        if op.is("Cast")
            && self.dtype(y).is_ok_and(is_half)
            && let Some(x) = &self.program.facts(required::<1>(inputs)[0]).constant
            && x.dtype() == DType::F32
        {
            self.unrounded.insert(y, Unrounded { array: x.clone(), is_cast: true });
        }
    }
}
