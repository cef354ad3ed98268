//! `plugbay.Pad`, in one pass. A margin that repeats elements is copied from the result itself.

use plugbay_api::{DType, Element, Result};

use crate::kernels::{Call, Kernels, Spec, input, output, with_type};
use crate::machine::Machine;

pub fn register(kernels: &mut Kernels) -> Result<()> {
    kernels.add(
        Spec::new("Pad", DType::ALL).domain("plugbay"),
        |machine, call| with_type!(call.input(0)?.dtype(), width, T => pad::<T>(machine, call)),
    )
}

#[derive(Clone, Copy)]
enum Mode<T> {
    Constant(T),
    Edge,
    Reflect,
    Wrap,
}

#[derive(Clone, Copy)]
struct Axis {
    size: usize,
    pads: [usize; 2],
    /// The elements in one entry of the axis, in X and in Y.
    steps: [usize; 2],
}

fn pad<T: Element>(machine: &Machine, call: &Call) -> Result<()> {
    let (shape, pads) = (call.input(0)?.shape(), input::<i64>(call, 1)?);
    let (x, value, y) = (input::<T>(call, 0)?, input::<T>(call, 2)?[0], output::<T>(call)?);
    if x.is_empty() {
        y.fill(value);
        return Ok(());
    }
    let mode = match call.attribute("mode").string()? {
        b"constant" => Mode::Constant(value),
        b"edge" => Mode::Edge,
        b"reflect" => Mode::Reflect,
        _ => Mode::Wrap,
    };
    let (mut axes, mut steps) = (Vec::new(), [1, 1]);
    for (at, &size) in shape.iter().enumerate().rev() {
        let (size, pads) = (size as usize, [pads[at], pads[shape.len() + at]].map(|n| n as usize));
        // The axes after the last that is padded are copied whole.
        if pads != [0, 0] || !axes.is_empty() {
            axes.insert(0, Axis { size, pads, steps });
        }
        steps = [steps[0] * size, steps[1] * (pads[0] + size + pads[1])];
    }
    // Those before the first are shared among threads.
    let outer = axes.iter().take_while(|axis| axis.pads == [0, 0]).count();
    let [from, to] = outer.checked_sub(1).map_or(steps, |last| axes[last].steps);
    machine.for_rows(y, to, y.len(), &|first, y| {
        for (x, y) in x.chunks(from).skip(first).zip(y.chunks_mut(to)) {
            pad_axes(&axes[outer..], mode, x, y);
        }
    });
    Ok(())
}

fn pad_axes<T: Copy>(axes: &[Axis], mode: Mode<T>, x: &[T], y: &mut [T]) {
    let [axis, inner @ ..] = axes else { return y.copy_from_slice(x) };
    let [from, to] = axis.steps;
    let middle = &mut y[axis.pads[0] * to..][..axis.size * to];
    match inner {
        [] => middle.copy_from_slice(x),
        [last] => {
            for (x, y) in x.chunks_exact(from).zip(middle.chunks_exact_mut(to)) {
                y[last.pads[0] * last.steps[1]..][..from].copy_from_slice(x);
                fill_margins(last, mode, y);
            }
        }
        _ => {
            x.chunks(from).zip(middle.chunks_mut(to)).for_each(|(x, y)| pad_axes(inner, mode, x, y))
        }
    }
    fill_margins(axis, mode, y);
}

/// Works outwards from the entries that are already there.
#[inline(always)]
fn fill_margins<T: Copy>(axis: &Axis, mode: Mode<T>, y: &mut [T]) {
    let Axis { size, pads: [before, after], steps: [_, step] } = *axis;
    let (first, last) = (before, before + size - 1);
    if let Mode::Constant(value) = mode {
        y[..first * step].fill(value);
        return y[(last + 1) * step..].fill(value);
    }
    // How far inwards the source is, for an entry that is this far from the edge.
    let back = |distance: usize| match mode {
        Mode::Wrap => size,
        Mode::Reflect if size > 1 => 2 * distance.min(size - 1),
        _ => distance,
    };
    let mut copy = |source: usize, target: usize| match step {
        1 => y[target] = y[source],
        _ => y.copy_within(source * step..(source + 1) * step, target * step),
    };
    (1..before + 1).for_each(|far| copy(first - far + back(far), first - far));
    (1..after + 1).for_each(|far| copy(last + far - back(far), last + far));
}
