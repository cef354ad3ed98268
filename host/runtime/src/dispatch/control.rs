//! Runs the bodies of If and Loop nodes.

use super::datum::Data;
use super::joiner::Joiner;
use super::routine::Fallbacks;
use super::thread::check_cancellation;
use super::{Datum, Memo, Routine, Runner, Source};
use crate::ops::{Flow, LoopLayout, Type, check_length, common_length, integer, truth};
use crate::tensor::View;
use crate::tensor::shape::{self, Dims, UNKNOWN};
use crate::{Array, Error, Result};

/// A loop waits for its device after this many turns, so that it cannot queue work without bound.
const TURNS_AHEAD: i64 = 1024;

/// One run of one node.
pub(super) struct Nested<'a> {
    pub runner: &'a Runner<'a>,
    /// Gains those of the bodies.
    pub fallbacks: &'a mut Fallbacks,
}

impl Nested<'_> {
    pub(super) fn run(
        &mut self,
        flow: &Flow<Routine>,
        inputs: &[Option<Source<'_>>],
    ) -> Result<Data> {
        let array = |index| {
            let source: Option<Source<'_>> = inputs.get(index).copied().flatten();
            source.map(|source| self.runner.to_array(source)).transpose()
        };
        let after = |own| inputs.iter().skip(own).flatten().map(|source| source.to_datum());
        match flow {
            Flow::If(branches) => {
                let taken = array(0)?.as_ref().map_or(Ok(true), truth)?;
                let body = branches[usize::from(!taken)].as_ref().map_err(Error::clone)?;
                Ok(self.body(body, after(1), None)?.0)
            }
            Flow::Loop(body, layout) => {
                let count = array(0)?.map_or(Ok(i64::MAX), |m| integer("the trip count", &m))?;
                let starts = array(1)?.as_ref().map_or(Ok(true), truth)?;
                self.repeat(body, layout, if starts { count } else { 0 }, after(2).collect())
            }
        }
    }

    fn body(
        &mut self,
        body: &Routine,
        inputs: impl Iterator<Item = Datum>,
        memo: Option<&Memo>,
    ) -> Result<(Data, Option<Memo>)> {
        let outcome = body.run(self.runner.device, inputs, memo, self.runner.strict)?;
        for fallback in outcome.fallbacks {
            if self.fallbacks.iter().all(|known| known.0 != fallback.0) {
                self.fallbacks.push(fallback);
            }
        }
        Ok((outcome.outputs, outcome.memo))
    }

    fn repeat(
        &mut self,
        body: &Routine,
        layout: &LoopLayout,
        mut count: i64,
        mut carried: Vec<Datum>,
    ) -> Result<Data> {
        let runner = self.runner;
        let captured = carried.split_off(layout.carried + layout.scanned.len());
        let (mut scanned, mut length) = (Vec::new(), UNKNOWN);
        for (whole, sweep) in carried.drain(layout.carried..).zip(&layout.scanned) {
            let whole = runner.send(whole.source(), runner.device)?;
            let axis = shape::axis(sweep.axis, whole.shape().len())?;
            length = common_length(length, whole.shape()[axis])?;
            count = length;
            scanned.push((whole, axis, sweep.backwards));
        }
        let mut stacks: Vec<_> = (layout.stacked.iter())
            .map(|(sweep, _)| Joiner::new(runner, sweep.axis, true, sweep.backwards))
            .collect();
        let in_output =
            |index| move |error: Error| error.context(format_args!("scan output {index}"));
        // A Scan knows its length before it starts.
        let check_turns = |turns| check_length(if layout.stacked.is_empty() { 0 } else { turns });
        check_turns(length)?;
        // Shape arithmetic is done again only when a carried value changes its shape.
        let (mut shapes, mut memo) = (Vec::<Dims>::new(), None);
        for turn in 0..count {
            check_cancellation()?;
            check_turns(turn + 1)?;
            if (turn + 1) % TURNS_AHEAD == 0 {
                runner.device.synchronize()?;
            }
            let now = carried.iter().map(|datum| datum.source().operand().shape);
            if !now.clone().eq(shapes.iter().map(|shape| &shape[..])) {
                (shapes, memo) = (now.map(Dims::from_slice).collect(), None);
                if turn > 0 {
                    runner.device.queue().sizes_changed();
                }
            }
            let mut inputs = vec![Datum::Array(Array::scalar(turn))];
            inputs.append(&mut carried);
            for (whole, axis, backwards) in &scanned {
                let index = if *backwards { length - 1 - turn } else { turn };
                inputs.push(Datum::View(runner.slice(whole, *axis, index)?));
            }
            let inputs = inputs.into_iter().chain(captured.iter().cloned());
            let (outputs, made) = (self.body(body, inputs, memo.as_ref()))
                .map_err(|error| error.context(format_args!("iteration {turn}")))?;
            memo = memo.or(made);
            let goes_on = truth(&runner.to_array(outputs[0].source())?)?;
            let mut outputs = outputs.into_iter().skip(1);
            carried.extend(outputs.by_ref().take(layout.carried));
            for (index, (stack, slice)) in stacks.iter_mut().zip(outputs).enumerate() {
                stack
                    .push(runner.send(slice.source(), runner.device)?)
                    .map_err(in_output(index))?;
            }
            if !goes_on {
                break;
            }
        }
        for (index, (stack, (sweep, ty))) in stacks.into_iter().zip(&layout.stacked).enumerate() {
            let empty = || self.empty_stack(ty.as_ref(), sweep.axis);
            let stacked = stack.finish().transpose().unwrap_or_else(empty);
            carried.push(Datum::View(stacked.map_err(in_output(index))?));
        }
        Ok(carried.into())
    }

    /// A stack of no slices. Their sizes that only a run would show are 0.
    fn empty_stack(&self, slice: Option<&Type>, axis: i64) -> Result<View> {
        let Type { dtype, shape } = slice.ok_or_else(|| {
            Error::invalid("the body never ran, so its type is not known; declare it in the body")
        })?;
        let mut sizes: Dims = shape.iter().map(|&size| size.max(0)).collect();
        sizes.insert(shape::axis(axis, sizes.len() + 1)?, 0);
        View::new(self.runner.device.queue(), *dtype, sizes)
    }
}
