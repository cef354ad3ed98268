//! `MaxPool` over any number of spatial axes. Padding and overhang count for nothing.

use std::ops::Range;

use plugbay_api::{DType, Error, Result};

use crate::kernels::{Call, Kernels, Spec, input, output, with_type};
use crate::machine::Machine;
use crate::number::Number;
use crate::simd::Simd;

pub fn register(kernels: &mut Kernels) -> Result<()> {
    let dtypes = [DType::F32, DType::F64, DType::I8, DType::U8];
    kernels.add(Spec::new("MaxPool", &dtypes), |machine, call| {
        let axes = spatial_axes(call)?;
        with_type!(call.input(0)?.dtype(), [f32, f64, i8, u8], T => {
            pool::<T>(machine, &axes, input(call, 0)?, output(call)?);
            Ok(())
        })
    })
}

/// Tap `t` of output `o` reads input `o * stride + t * dilation - pad`.
#[derive(Clone, Copy)]
struct Axis {
    input: usize,
    output: usize,
    taps: usize,
    stride: usize,
    dilation: usize,
    pad: usize,
}

impl Axis {
    /// The `i` below `count` for which `offset + i * step - pad` lies in the input.
    fn inside(self, offset: usize, step: usize, count: usize) -> Range<usize> {
        let first_from = |bound: usize| bound.saturating_sub(offset).div_ceil(step).min(count);
        first_from(self.pad)..first_from(self.pad + self.input)
    }

    fn position(self, output: usize, tap: usize) -> usize {
        output * self.stride + tap * self.dilation - self.pad
    }
}

fn spatial_axes(call: &Call) -> Result<Vec<Axis>> {
    let (x, y) = (call.input(0)?.shape(), call.describe_output(0)?.shape());
    let (taps, pads) = (call.attribute("kernel_shape").ints()?, input::<i64>(call, 1)?);
    let (strides, dilations) =
        (call.attribute("strides").ints()?, call.attribute("dilations").ints()?);
    let at_least = |least: i64, name: &str, values: &[i64], index: usize| match values.get(index) {
        Some(&value) if value >= least => Ok(value as usize),
        _ => Err(Error::invalid(format!(
            "{name} is {values:?}, but needs a value of at least {least} for each spatial axis"
        ))),
    };
    let axis = |index: usize| {
        Ok(Axis {
            input: at_least(0, "the input's shape", x, index + 2)?,
            output: at_least(0, "the output's shape", y, index + 2)?,
            taps: at_least(1, "kernel_shape", taps, index)?,
            stride: at_least(1, "strides", strides, index)?,
            dilation: at_least(1, "dilations", dilations, index)?,
            pad: at_least(0, "pads", pads, index)?,
        })
    };
    (0..x.len().max(3) - 2).map(axis).collect()
}

/// What one tap along the last axis adds to a row: the outputs it reaches, and its first input.
struct Sweep {
    outputs: Range<usize>,
    start: usize,
}

fn pool<T: Number>(machine: &Machine, axes: &[Axis], x: &[T], y: &mut [T]) {
    let Some((&last, outer)) = axes.split_last() else { return };
    let plane_in: usize = axes.iter().map(|axis| axis.input).product();
    let plane_out: usize = axes.iter().map(|axis| axis.output).product();
    if plane_in == 0 {
        return y.fill(T::LOWEST);
    }
    let first_tap = last.inside((last.output - 1) * last.stride, last.dilation, last.taps).start;
    let sweeps: Vec<Sweep> = (first_tap..last.inside(0, last.dilation, last.taps).end)
        .map(|tap| (tap, last.inside(tap * last.dilation, last.stride, last.output)))
        .filter(|(_, outputs)| !outputs.is_empty())
        .map(|(tap, outputs)| Sweep { start: last.position(outputs.start, tap), outputs })
        .collect();
    let cost = axes.iter().fold(y.len(), |cost, axis| cost.saturating_mul(axis.taps));
    machine.for_rows(y, plane_out, cost, &|first, y| {
        let mut merged = vec![T::LOWEST; last.input];
        for (x, y) in x[first * plane_in..].chunks(plane_in).zip(y.chunks_mut(plane_out)) {
            for (row, y) in y.chunks_mut(last.output).enumerate() {
                // The maximum is separable: first across the window's rows, then along them.
                merged.fill(T::LOWEST);
                merge_rows(machine.simd, outer, row, plane_out / last.output, x, &mut merged);
                y.fill(T::LOWEST);
                for Sweep { outputs, start } in &sweeps {
                    raise(machine.simd, &merged[*start..], last.stride, &mut y[outputs.clone()]);
                }
            }
        }
    });
}

/// Raises `merged` to each row of `x` in the window of output row `row`, of `rows` along `axes`.
fn merge_rows<T: Number>(
    simd: Simd,
    axes: &[Axis],
    row: usize,
    rows: usize,
    x: &[T],
    merged: &mut [T],
) {
    let Some((axis, inner)) = axes.split_first() else { return raise(simd, x, 1, merged) };
    let (rows, slab) = (rows / axis.output, x.len() / axis.input);
    let output = row / rows;
    for tap in axis.inside(output * axis.stride, axis.dilation, axis.taps) {
        let x = &x[axis.position(output, tap) * slab..][..slab];
        merge_rows(simd, inner, row % rows, rows, x, merged);
    }
}

/// Raises each `y[i]` to `x[i * stride]`.
fn raise<T: Number>(simd: Simd, x: &[T], stride: usize, y: &mut [T]) {
    #[inline(always)]
    fn stepping<T: Number>(x: &[T], stride: usize, y: &mut [T]) {
        // The last step may be cut short by the end of the row.
        let Some((last, y)) = y.split_last_mut() else { return };
        *last = last.maximum(x[y.len() * stride]);
        for (y, step) in y.iter_mut().zip(x.chunks_exact(stride)) {
            *y = y.maximum(step[0]);
        }
    }
    // The usual strides get loops of their own, which vectorise.
    T::vectorised(
        simd,
        #[inline(always)]
        move |_| match stride {
            1 => y.iter_mut().zip(x).for_each(|(y, &x)| *y = y.maximum(x)),
            2 => stepping(x, 2, y),
            _ => stepping(x, stride, y),
        },
    );
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::testing::{machines, noise};

    /// Visits each tap of one output's window.
    fn window(axes: &[Axis], outputs: &[usize], x: &[f32]) -> f32 {
        let Some((axis, inner)) = axes.split_first() else { return x[0] };
        let start = (outputs[0] * axis.stride) as i64 - axis.pad as i64;
        let slab = x.len() / axis.input;
        (0..axis.taps)
            .filter_map(|tap| usize::try_from(start + (tap * axis.dilation) as i64).ok())
            .filter(|&at| at < axis.input)
            .map(|at| window(inner, &outputs[1..], &x[at * slab..][..slab]))
            .fold(f32::NEG_INFINITY, f32::max)
    }

    #[test]
    fn padded_dilated_and_overhanging_windows_match_a_plain_search() {
        let axis = |[input, output, taps, stride, dilation, pad]: [usize; 6]| Axis {
            input,
            output,
            taps,
            stride,
            dilation,
            pad,
        };
        let halving = axis([57, 29, 3, 2, 1, 1]);
        let dilated = axis([9, 9, 3, 1, 2, 2]);
        let overhanging = axis([8, 3, 4, 3, 1, 0]);
        let wide = axis([2, 2, 7, 1, 1, 3]);
        let cases: [&[Axis]; 5] = [
            &[overhanging],
            &[halving, halving],
            &[overhanging, wide, dilated],
            &[dilated, overhanging],
            &[wide, dilated, overhanging, wide],
        ];
        for axes in cases {
            let plane_in: usize = axes.iter().map(|axis| axis.input).product();
            let mut outputs = vec![vec![]];
            for axis in axes {
                let extend =
                    |at: Vec<usize>| (0..axis.output).map(move |o| [&at, &[o][..]].concat());
                outputs = outputs.into_iter().flat_map(extend).collect();
            }
            let x = noise(11 * plane_in, 12);
            let plane = |x| outputs.iter().map(move |at| window(axes, at, x));
            let want: Vec<f32> = x.chunks(plane_in).flat_map(plane).collect();
            for machine in machines() {
                let mut y = vec![0.0; want.len()];
                pool(machine, axes, &x, &mut y);
                assert!(y == want);
            }
        }
    }
}
