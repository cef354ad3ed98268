//! What If and Loop mean, whether their bodies are compiled or are run op by op.

use crate::ops::{Flow, LoopLayout, Sweep, Type, check_length, common_length, integer, truth};
use crate::plugin::check_cancellation;
use crate::tensor::shape::{self, Dims, UNKNOWN};
use crate::{Array, DType, Error, Result};

/// Runs the bodies of one node, and handles their values.
pub(crate) trait Backend {
    type Body;
    type Value: Clone;
    /// The slices so far of a scan output.
    type Stack;

    /// Runs a branch, or one turn of a loop.
    fn call(&mut self, body: &Self::Body, inputs: Vec<Self::Value>) -> Result<Vec<Self::Value>>;

    /// A condition or a count.
    fn read(&self, value: &Self::Value) -> Result<Array>;

    /// The number of a turn that is about to begin.
    fn number(&mut self, turn: i64) -> Result<Self::Value>;

    /// A tensor that is ready to be sliced, and its shape.
    fn scan(&self, whole: Self::Value) -> Result<(Self::Value, Dims)>;

    /// One index of an axis, without that axis.
    fn slice(&self, whole: &Self::Value, axis: usize, index: i64) -> Result<Self::Value>;

    fn stack(&self, sweep: Sweep) -> Self::Stack;

    fn push(&self, stack: &mut Self::Stack, slice: Self::Value) -> Result<()>;

    /// The slices along a new axis, or nothing if there are none.
    fn finish(&self, stack: Self::Stack) -> Result<Option<Self::Value>>;

    /// A tensor with no elements.
    fn empty(&self, dtype: DType, shape: Dims) -> Result<Self::Value>;
}

/// Runs a node on its inputs, of which `None` is one that was left out.
pub(crate) fn run<B: Backend>(
    backend: &mut B,
    flow: &Flow<B::Body>,
    inputs: Vec<Option<B::Value>>,
) -> Result<Vec<B::Value>> {
    let mut inputs = inputs.into_iter();
    let mut read = || inputs.next().flatten().map(|value| backend.read(&value)).transpose();
    match flow {
        Flow::If(branches) => {
            let taken = read()?.as_ref().map_or(Ok(true), truth)?;
            let body = branches[usize::from(!taken)].as_ref().map_err(Error::clone)?;
            backend.call(body, inputs.flatten().collect())
        }
        Flow::Loop(body, layout) => {
            let count = read()?.map_or(Ok(i64::MAX), |count| integer("the trip count", &count))?;
            let count = if read()?.as_ref().map_or(Ok(true), truth)? { count } else { 0 };
            repeat(backend, body, layout, count, inputs.flatten().collect())
        }
    }
}

fn repeat<B: Backend>(
    backend: &mut B,
    body: &B::Body,
    layout: &LoopLayout,
    mut count: i64,
    mut carried: Vec<B::Value>,
) -> Result<Vec<B::Value>> {
    let captured = carried.split_off(layout.carried + layout.scanned.len());
    let (mut scanned, mut length) = (Vec::new(), UNKNOWN);
    for (whole, sweep) in carried.drain(layout.carried..).zip(&layout.scanned) {
        let (whole, sizes) = backend.scan(whole)?;
        let axis = shape::axis(sweep.axis, sizes.len())?;
        length = common_length(length, sizes[axis])?;
        count = length;
        scanned.push((whole, axis, sweep.backwards));
    }
    if count == UNKNOWN && !scanned.is_empty() {
        let message = "its inputs have different lengths on the members of the wrapper device";
        return Err(Error::unimplemented(message));
    }
    let mut stacks: Vec<_> =
        layout.stacked.iter().map(|&(sweep, _)| backend.stack(sweep)).collect();
    let in_output = |index| move |error: Error| error.context(format_args!("scan output {index}"));
    // A Scan knows its length before it starts.
    let check_turns = |turns| check_length(if layout.stacked.is_empty() { 0 } else { turns });
    check_turns(length)?;
    for turn in 0..count {
        check_cancellation()?;
        check_turns(turn + 1)?;
        let mut inputs = Vec::with_capacity(1 + carried.len() + scanned.len() + captured.len());
        inputs.push(backend.number(turn)?);
        inputs.append(&mut carried);
        for (whole, axis, backwards) in &scanned {
            let index = if *backwards { length - 1 - turn } else { turn };
            inputs.push(backend.slice(whole, *axis, index)?);
        }
        inputs.extend_from_slice(&captured);
        let outputs = (backend.call(body, inputs))
            .map_err(|error| error.context(format_args!("iteration {turn}")))?;
        let goes_on = truth(&backend.read(&outputs[0])?)?;
        let mut outputs = outputs.into_iter().skip(1);
        carried.extend(outputs.by_ref().take(layout.carried));
        for (index, (stack, slice)) in stacks.iter_mut().zip(outputs).enumerate() {
            backend.push(stack, slice).map_err(in_output(index))?;
        }
        if !goes_on {
            break;
        }
    }
    for (index, (stack, (sweep, ty))) in stacks.into_iter().zip(&layout.stacked).enumerate() {
        let empty = || empty_stack(backend, ty.as_ref(), sweep.axis);
        let stacked = backend.finish(stack).transpose().unwrap_or_else(empty);
        carried.push(stacked.map_err(in_output(index))?);
    }
    Ok(carried)
}

/// A stack of no slices. Their sizes that only a run would show are 0.
fn empty_stack<B: Backend>(backend: &B, slice: Option<&Type>, axis: i64) -> Result<B::Value> {
    let Type { dtype, shape } = slice.ok_or_else(|| {
        Error::invalid("the body never ran, so its type is not known; declare it in the body")
    })?;
    let mut sizes: Dims = shape.iter().map(|&size| size.max(0)).collect();
    sizes.insert(shape::axis(axis, sizes.len() + 1)?, 0);
    backend.empty(*dtype, sizes)
}
