//! `MaxPool` and `AveragePool` over any number of spatial axes.

use plugbay_api::{DType, Result};

use crate::kernels::{Call, Kernels, Spec, input, output};
use crate::machine::Machine;
use crate::window::{Axis, Staging, Sweep, within};
use crate::workspace::with_workspace;

#[derive(Clone, Copy)]
enum Pool {
    Max,
    Average { counts_pads: bool },
}

pub fn register(kernels: &mut Kernels) -> Result<()> {
    kernels
        .add(Spec::new("MaxPool", &[DType::F32]), |machine, call| run(machine, call, Pool::Max))?;
    kernels.add(Spec::new("AveragePool", &[DType::F32]), |machine, call| {
        let counts_pads = call.attribute("count_include_pad").int()? != 0;
        run(machine, call, Pool::Average { counts_pads })
    })
}

fn run(machine: &Machine, call: &Call, kind: Pool) -> Result<()> {
    let axes = Axis::all(call, call.attribute("kernel_shape").ints()?)?;
    pool(machine, kind, &axes, input(call, 0)?, output(call)?)
}

/// How many elements each output of a plane is the mean of.
fn divisors(axes: &[Axis], counts_pads: bool) -> Vec<f32> {
    axes.iter().fold(vec![1.0], |outer, axis| {
        let padded = 0..axis.unpadded().end + axis.pads[1];
        let counted = if counts_pads { padded } else { axis.unpadded() };
        let count = |at| within(counted.clone(), at * axis.stride, axis.dilation, axis.taps).len();
        let own: Vec<_> = (0..axis.output).map(|at| count(at) as f32).collect();
        outer.iter().flat_map(|outer| own.iter().map(move |own| outer * own)).collect()
    })
}

fn pool(machine: &Machine, kind: Pool, axes: &[Axis], x: &[f32], y: &mut [f32]) -> Result<()> {
    let staging = Staging::new(axes)?;
    let (taps, cost) = (staging.taps.len(), y.len().saturating_mul(staging.taps.len()));
    staging.ensure_room(machine.tasks_at_once(y.len() / staging.output, cost))?;
    let sweep = Sweep::new(machine.simd, &staging);
    let (fill, mean) = match kind {
        Pool::Max => (f32::NEG_INFINITY, None),
        Pool::Average { counts_pads } => {
            (0.0, Some((vec![1.0; taps], divisors(axes, counts_pads))))
        }
    };
    machine.for_rows(y, staging.output, cost, &|first, y| {
        with_workspace(staging.staged, |staged| {
            staged.fill(fill);
            for plane in 0..y.len() / staging.output {
                staging.stage(machine.simd, &x[(first + plane) * staging.input..], fill, staged);
                let y = &mut y[plane * staging.output..];
                let Some((ones, divisors)) = &mean else {
                    sweep.greatest(staged, y);
                    continue;
                };
                sweep.weighted_sum(staged, ones, y);
                y.iter_mut().zip(divisors).for_each(|(y, divisor)| *y /= divisor);
            }
        });
    });
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::testing::{assert_close, machines, noise};
    use crate::window::{axis, plain_windows};

    #[test]
    fn padded_dilated_and_overhanging_windows_match_a_plain_search() {
        let halving = axis([57, 3, 2, 1, 1, 1]);
        let dilated = axis([9, 3, 1, 2, 2, 2]);
        let sparse = axis([40, 3, 2, 18, 0, 1]);
        let overhanging = Axis { output: 3, ..axis([8, 4, 3, 1, 0, 0]) };
        let wide = axis([2, 7, 1, 1, 3, 3]);
        let cases: [&[Axis]; 6] = [
            &[overhanging],
            &[halving, halving],
            &[sparse, sparse],
            &[overhanging, wide, dilated],
            &[dilated, overhanging],
            &[wide, dilated, overhanging, wide],
        ];
        for axes in cases {
            let (plane, windows) =
                (axes.iter().map(|axis| axis.input).product(), plain_windows(axes));
            let x = noise(11 * plane, 12);
            let (mut greatest, mut means) = (Vec::new(), Vec::new());
            for (x, window) in x.chunks(plane).flat_map(|x| windows.iter().map(move |w| (x, w))) {
                let values = || window.iter().flatten().map(|&at| f64::from(x[at]));
                greatest.push(values().fold(f64::NEG_INFINITY, f64::max));
                means.push(values().sum::<f64>() / values().count() as f64);
            }
            for machine in machines() {
                let mut y = vec![0.0; means.len()];
                pool(machine, Pool::Max, axes, &x, &mut y).unwrap();
                assert_close(&y, &greatest, 0.0);
                pool(machine, Pool::Average { counts_pads: false }, axes, &x, &mut y).unwrap();
                assert_close(&y, &means, 1e-6);
            }
        }
    }

    #[test]
    fn a_window_of_billions_over_a_few_elements_is_refused() {
        let axes = [axis([4, 1 << 30, 1, 1, 1 << 30, 0])];
        let machine = machines().next().unwrap();
        assert!(pool(machine, Pool::Max, &axes, &[0.0; 4], &mut [0.0; 5]).is_err());
    }
}
