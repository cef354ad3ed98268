//! Runs the compiled bodies of If and Loop nodes.

use std::sync::Arc;

use super::control::Backend;
use super::executable::{Executable, Fallbacks};
use super::shape_cache::Specialization;
use crate::kernels::{Datum, Joiner, OpContext};
use crate::ops::Sweep;
use crate::tensor::View;
use crate::tensor::shape::Dims;
use crate::{Array, DType, Result};

/// A loop waits for its device after this many turns, so that it cannot queue work without bound.
const TURNS_AHEAD: i64 = 1024;

/// One run of one node.
pub(super) struct Bodies<'a> {
    context: &'a OpContext<'a>,
    /// Gains those of the bodies.
    fallbacks: &'a mut Fallbacks,
    /// Of the last turn. Shape arithmetic is done again only when an input changes its shape.
    last: Option<Arc<Specialization>>,
}

impl<'a> Bodies<'a> {
    pub(super) fn new(context: &'a OpContext<'a>, fallbacks: &'a mut Fallbacks) -> Self {
        Self { context, fallbacks, last: None }
    }

    fn view(&self, datum: &Datum) -> Result<View> {
        self.context.send(datum.source(), self.context.device)
    }
}

impl<'a> Backend for Bodies<'a> {
    type Body = Executable;
    type Value = Datum;
    type Stack = Joiner<'a>;

    fn call(&mut self, body: &Executable, inputs: Vec<Datum>) -> Result<Vec<Datum>> {
        let own = self.context.profiler.map(|profiler| (profiler, profiler.origin.get()));
        let outcome = body.run_again(self.context, inputs, &mut self.last)?;
        // The copies between turns are the node's own.
        own.inspect(|(profiler, origin)| profiler.origin.set(*origin));
        for fallback in outcome.fallbacks {
            if self.fallbacks.iter().all(|known| known.0 != fallback.0) {
                self.fallbacks.push(fallback);
            }
        }
        Ok(outcome.outputs.into_vec())
    }

    fn read(&self, value: &Datum) -> Result<Array> {
        self.context.to_array(value.source())
    }

    fn number(&mut self, turn: i64) -> Result<Datum> {
        if (turn + 1) % TURNS_AHEAD == 0 {
            self.context.device.queue().synchronize()?;
        }
        Ok(Datum::Array(Array::scalar(turn)))
    }

    fn scan(&self, whole: Datum) -> Result<(Datum, Dims)> {
        let whole = self.view(&whole)?;
        let sizes = whole.shape().into();
        Ok((Datum::View(whole), sizes))
    }

    fn slice(&self, whole: &Datum, axis: usize, index: i64) -> Result<Datum> {
        self.context.slice(&*self.context.view(whole.source())?, axis, index).map(Datum::View)
    }

    fn stack(&self, sweep: Sweep) -> Joiner<'a> {
        Joiner::new(self.context, sweep.axis, true, sweep.backwards)
    }

    fn push(&self, stack: &mut Joiner<'a>, slice: Datum) -> Result<()> {
        stack.push(self.view(&slice)?)
    }

    fn finish(&self, stack: Joiner<'a>) -> Result<Option<Datum>> {
        Ok(stack.finish()?.map(Datum::View))
    }

    fn empty(&self, dtype: DType, shape: Dims) -> Result<Datum> {
        View::new(self.context.device.queue(), dtype, shape).map(Datum::View)
    }
}
