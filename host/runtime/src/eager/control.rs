//! Runs the bodies of If and Loop nodes op by op, so that a tape or a wrapper sees each.

use super::Tensor;
use super::interpreter::Run;
use crate::executor::control::Backend;
use crate::ops::{Program, Sweep};
use crate::tensor::shape::Dims;
use crate::{Array, DType, Error, Result};

impl Backend for Run<'_> {
    type Body = Program;
    type Value = Tensor;
    type Stack = (Sweep, Vec<Tensor>);

    fn call(&mut self, body: &Program, inputs: Vec<Tensor>) -> Result<Vec<Tensor>> {
        self.program(body, &[], inputs)
    }

    /// The members of a wrapper must agree on it.
    fn read(&self, tensor: &Tensor) -> Result<Array> {
        let Some(parts) = tensor.parts() else { return tensor.to_array() };
        let mut values = parts.iter().map(|part| self.read(part)).collect::<Result<Vec<_>>>()?;
        values.dedup();
        let differs = || {
            let device = tensor.device();
            Error::unimplemented(format!(
                "the members of {device:?} take different paths through it"
            ))
        };
        values.pop().filter(|_| values.is_empty()).ok_or_else(differs)
    }

    fn number(&mut self, turn: i64) -> Result<Tensor> {
        self.device.cpu().upload(&Array::scalar(turn))
    }

    fn scan(&self, whole: Tensor) -> Result<(Tensor, Dims)> {
        let sizes = whole.shape().into();
        Ok((whole, sizes))
    }

    fn slice(&self, whole: &Tensor, axis: usize, index: i64) -> Result<Tensor> {
        whole.slice(axis as i64, index..=index)?.squeeze(axis as i64)
    }

    fn stack(&self, sweep: Sweep) -> Self::Stack {
        (sweep, Vec::new())
    }

    fn push(&self, (sweep, slices): &mut Self::Stack, slice: Tensor) -> Result<()> {
        slice.unsqueeze(sweep.axis).map(|slice| slices.push(slice))
    }

    fn finish(&self, (sweep, slices): Self::Stack) -> Result<Option<Tensor>> {
        let mut slices: Vec<_> = slices.iter().collect();
        if sweep.backwards {
            slices.reverse();
        }
        (!slices.is_empty()).then(|| Tensor::concat(&slices, sweep.axis)).transpose()
    }

    fn empty(&self, dtype: DType, shape: Dims) -> Result<Tensor> {
        self.device.full(dtype, &shape, 0.0)
    }
}
