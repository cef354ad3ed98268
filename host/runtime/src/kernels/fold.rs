//! Computes ops on constants. One on weights that have not arrived does not wait for them: its result
//! is computed when it is needed, which is as a rule just before it goes to the device.

use std::sync::Arc;

use super::route::find_kernel;
use super::{OpContext, Source, Sources, Target};
use crate::ops::{Action, Op, Operand, Site};
use crate::tensor::shape::{self, UNKNOWN};
use crate::{Array, Result};

/// Postponed folds call one another, so a chain of them must fit on the stack.
const DEEPEST: usize = 16;

impl Target {
    /// Computes an op on constants, on the CPU.
    pub(crate) fn fold(&self, op: &Op, inputs: &[Option<&Array>]) -> Result<Vec<Array>> {
        self.fold_later(op, inputs)?.map_or_else(|| self.fold_now(op, inputs), |it| Ok(vec![it]))
    }

    fn fold_now(&self, op: &Op, inputs: &[Option<&Array>]) -> Result<Vec<Array>> {
        let context = OpContext::new(self.cpu());
        let outputs = context
            .apply(op, &inputs.iter().map(|input| input.map(Source::Array)).collect::<Sources>())?;
        outputs.iter().map(|datum| context.to_array(datum.source())).collect()
    }

    /// `None` unless an input is pending, and the CPU is sure to be able to compute the one output.
    fn fold_later(&self, op: &Op, inputs: &[Option<&Array>]) -> Result<Option<Array>> {
        let pending = inputs.iter().flatten().filter_map(|array| array.pending());
        let Some(deepest) = pending.max_by_key(|pending| pending.depth) else { return Ok(None) };
        let operand = |array| Operand {
            value: Some(array),
            dtype: Array::dtype(array),
            shape: array.shape(),
        };
        let operands: Vec<_> = inputs.iter().map(|input| input.map(operand)).collect();
        let site = Site { op, inputs: &operands };
        let types = (op.definition.infer)(&site)?;
        let ([ty], 1, ..DEEPEST) = (&types[..], op.outputs, deepest.depth) else { return Ok(None) };
        let is_sure = match op.definition.action {
            Action::Reshape | Action::View(_) | Action::Concat => true,
            Action::Kernel(..) => find_kernel(self.cpu(), &site, &types)?.is_ok(),
            _ => false,
        };
        if !is_sure || ty.shape.contains(&UNKNOWN) {
            return Ok(None);
        }
        let (device, op) = (self.clone(), op.clone());
        let inputs: Vec<_> = inputs.iter().map(|input| input.cloned()).collect();
        let compute = move || {
            let outputs = device.fold_now(&op, &Vec::from_iter(inputs.iter().map(Option::as_ref)));
            Ok(outputs.map_err(|error| error.context(&op))?[0].bytes().clone())
        };
        let size = shape::byte_size(ty.dtype, &ty.shape)?;
        let later = Arc::clone(&deepest.batch).add(size, deepest.depth + 1, compute);
        Ok(Some(Array::later(ty.dtype, &ty.shape, later)))
    }
}
