//! Replays an If or a loop turn by turn, so that a tape or a wrapper sees the ops of its bodies.

use std::sync::Arc;

use super::thread::check_cancellation;
use super::{Device, Scope, Script, Tensor, Tensors};
use crate::ops::{Flow, LoopLayout, common_length, integer, truth};
use crate::tensor::shape::{self, UNKNOWN};
use crate::{Array, Error, Result};

pub(super) fn unroll(
    flow: &Flow<Script>,
    scope: &Scope,
    device: &Device,
    inputs: &[Option<Tensor>],
    label: Option<&Arc<str>>,
) -> Result<Tensors> {
    let read = |index: usize| inputs.get(index).and_then(Option::as_ref).map(agreed).transpose();
    let after = |own| inputs.iter().skip(own).flatten().collect::<Vec<_>>();
    match flow {
        Flow::If(branches) => {
            let taken = read(0)?.as_ref().map_or(Ok(true), truth)?;
            branches[usize::from(!taken)].as_ref().map_err(Error::clone)?.replay(
                scope,
                device,
                &after(1),
                label,
            )
        }
        Flow::Loop(body, layout) => {
            let count = read(0)?.map_or(Ok(i64::MAX), |count| integer("the trip count", &count))?;
            let count = if read(1)?.as_ref().map_or(Ok(true), truth)? { count } else { 0 };
            let turn = |inputs: &[&Tensor]| body.replay(scope, device, inputs, label);
            scope.enter(|| repeat(&turn, layout, device, count, &after(2)))
        }
    }
}

/// A condition or a count, which the members of a wrapper must agree on.
fn agreed(tensor: &Tensor) -> Result<Array> {
    let Some(parts) = tensor.parts() else { return tensor.to_array() };
    let mut values = parts.iter().map(agreed).collect::<Result<Vec<_>>>()?;
    values.dedup();
    let differs = || {
        Error::unimplemented(format!(
            "the members of {:?} take different paths through it",
            tensor.device()
        ))
    };
    values.pop().filter(|_| values.is_empty()).ok_or_else(differs)
}

fn repeat(
    body: &dyn Fn(&[&Tensor]) -> Result<Tensors>,
    layout: &LoopLayout,
    device: &Device,
    count: i64,
    inputs: &[&Tensor],
) -> Result<Tensors> {
    let (carried, rest) = inputs.split_at(layout.carried);
    let (scanned, captured) = rest.split_at(layout.scanned.len());
    let mut length = UNKNOWN;
    for (whole, sweep) in scanned.iter().zip(&layout.scanned) {
        length =
            common_length(length, whole.shape()[shape::axis(sweep.axis, whole.shape().len())?])?;
    }
    if length == UNKNOWN && !scanned.is_empty() {
        return Err(Error::unimplemented(format!(
            "its inputs have different lengths on the members of {device:?}"
        )));
    }
    let mut carried =
        carried.iter().map(|tensor| tensor.to(device)).collect::<Result<Tensors>>()?;
    let mut stacks = vec![Vec::new(); layout.stacked.len()];
    for turn in 0..if scanned.is_empty() { count } else { length } {
        check_cancellation()?;
        let slices = scanned.iter().zip(&layout.scanned).map(|(whole, sweep)| {
            let at = if sweep.backwards { length - 1 - turn } else { turn };
            whole.slice(sweep.axis, at..=at)?.squeeze(sweep.axis)
        });
        let (number, slices) =
            (device.cpu().upload(&Array::scalar(turn))?, slices.collect::<Result<Vec<_>>>()?);
        let inputs: Vec<_> = [&number]
            .into_iter()
            .chain(&carried)
            .chain(&slices)
            .chain(captured.iter().copied())
            .collect();
        let mut outputs = body(&inputs)
            .map_err(|error| error.context(format_args!("iteration {turn}")))?
            .into_iter();
        let goes_on = outputs.next().map_or(Ok(true), |condition| truth(&agreed(&condition)?))?;
        carried = outputs.by_ref().take(layout.carried).collect();
        for ((stack, slice), (sweep, _)) in stacks.iter_mut().zip(outputs).zip(&layout.stacked) {
            stack.push(slice.unsqueeze(sweep.axis)?);
        }
        if !goes_on {
            break;
        }
    }
    for (mut stack, (sweep, ty)) in stacks.into_iter().zip(&layout.stacked) {
        if sweep.backwards {
            stack.reverse();
        }
        carried.push(match ty.as_ref().filter(|_| stack.is_empty()) {
            Some(ty) => {
                let sizes: Vec<_> = ty.shape.iter().map(|&size| size.max(0)).collect();
                device.full(ty.dtype, &sizes, 0.0)?.unsqueeze(sweep.axis)?.slice(sweep.axis, ..0)?
            }
            None => Tensor::concat(&stack.iter().collect::<Vec<_>>(), sweep.axis)?,
        });
    }
    Ok(carried)
}
