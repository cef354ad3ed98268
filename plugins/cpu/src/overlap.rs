//! `plugbay.OverlapAdd`, which adds up the blocks of a Col2Im or a ConvTranspose.

use std::ops::Range;

use plugbay_api::Result;

use crate::kernels::{Call, Kernels, Spec, input, output, with_type};
use crate::machine::Machine;
use crate::number::{FLOATS, Number};
use crate::room::ensure_room;
use crate::window::within;

pub fn register(kernels: &mut Kernels) -> Result<()> {
    kernels.add(
        Spec::new("OverlapAdd", FLOATS).domain("plugbay"),
        |machine, call| with_type!(call.input(0)?.dtype(), floats, T => add_up::<T>(machine, call)),
    )
}

/// Distances are in elements of a plane.
struct Axis {
    /// In X, from one element of a block to the next, and from one block to the next.
    tap_step: usize,
    block_step: usize,
    /// In Y, from one block to the next.
    stride: usize,
    /// For each element of a block, the blocks in which it lands in Y, and where the first does.
    landings: Vec<(Range<usize>, usize)>,
}

fn add_up<T: Number>(machine: &Machine, call: &Call) -> Result<()> {
    let (x, y) = (input::<T>(call, 0)?, output::<T>(call)?);
    if x.is_empty() {
        y.fill(T::ZERO);
        return Ok(());
    }
    let (shape, sizes) = (&call.input(0)?.shape()[2..], input::<i64>(call, 1)?);
    let (strides, dilations) =
        (call.attribute("strides").ints()?, call.attribute("dilations").ints()?);
    let (pads, rank) = (input::<i64>(call, 2)?, sizes.len());
    let volume = |sizes: &[i64]| sizes.iter().product::<i64>() as usize;
    ensure_room(shape[..rank].iter().sum::<i64>() as usize, size_of::<(Range<usize>, usize)>())?;
    let axis = |at: usize| {
        let [taps, blocks, size, stride, dilation, pad] =
            [shape[at], shape[rank + at], sizes[at], strides[at], dilations[at], pads[at]]
                .map(|n| n as usize);
        let step = volume(&sizes[at + 1..]);
        let landing = |tap: usize| match within(pad..pad + size, tap * dilation, stride, blocks) {
            blocks if blocks.is_empty() => (blocks, 0),
            blocks => (blocks.clone(), (blocks.start * stride + tap * dilation - pad) * step),
        };
        Axis {
            tap_step: volume(&shape[at + 1..]),
            block_step: volume(&shape[rank + at + 1..]),
            stride: stride.saturating_mul(step),
            landings: (0..taps).map(landing).collect(),
        }
    };
    let (axes, plane): (Vec<_>, _) = ((0..rank).map(axis).collect(), volume(shape));
    machine.for_rows(y, volume(sizes), x.len() + y.len(), &|first, y| {
        for (x, y) in x.chunks(plane).skip(first).zip(y.chunks_mut(volume(sizes))) {
            y.fill(T::ZERO);
            add_axes(machine, &axes, x, y);
        }
    });
    Ok(())
}

fn add_axes<T: Number>(machine: &Machine, axes: &[Axis], x: &[T], y: &mut [T]) {
    let (outer, last) = match axes {
        [] => return,
        [last] => (None, last),
        [outer, last] => (Some(outer), last),
        [axis, inner @ ..] => {
            for (tap, (blocks, start)) in axis.landings.iter().enumerate() {
                for (nth, block) in blocks.clone().enumerate() {
                    let x = &x[tap * axis.tap_step + block * axis.block_step..];
                    add_axes(machine, inner, x, &mut y[start + nth * axis.stride..]);
                }
            }
            return;
        }
    };
    let (whole, steps) =
        ([(0..1, 0)], outer.map_or([0; 3], |axis| [axis.tap_step, axis.block_step, axis.stride]));
    let [tap_step, block_step, stride] = steps;
    T::vectorised(
        machine.simd,
        #[inline(always)]
        |_| {
            for (tap, (rows, top)) in
                outer.map_or(&whole[..], |axis| &axis.landings).iter().enumerate()
            {
                for (inner_tap, (blocks, left)) in last.landings.iter().enumerate() {
                    let x = &x[tap * tap_step + inner_tap * last.tap_step..];
                    for (nth, row) in rows.clone().enumerate() {
                        let x = &x[row * block_step..][blocks.clone()];
                        add_row(x, &mut y[top + nth * stride + left..], last.stride);
                    }
                }
            }
        },
    );
}

#[inline(always)]
fn add_row<T: Number>(x: &[T], y: &mut [T], stride: usize) {
    if stride == 1 {
        // Whole groups become one vector each, with none of the set-up of a long loop.
        let ((groups, rest), y) = (x.as_chunks::<8>(), y[..x.len()].as_chunks_mut::<8>());
        for (y, x) in y.0.iter_mut().zip(groups) {
            *y = std::array::from_fn(|lane| y[lane].add(x[lane]));
        }
        y.1.iter_mut().zip(rest).for_each(|(y, &x)| *y = y.add(x));
    } else {
        x.iter().enumerate().for_each(|(at, &x)| y[at * stride] = y[at * stride].add(x));
    }
}
