//! `MaxPool` and `AveragePool` over any number of spatial axes.

use plugbay_api::{DType, Result};

use crate::arg_pool::greatest_doubles;
use crate::byte_pool::BytePool;
use crate::kernels::{Call, Kernels, Spec, input, output};
use crate::machine::Machine;
use crate::room::ensure_room;
use crate::window::{Axis, Fold, Planes, product, within};

/// About how many bytes of the input are widened at a time.
const WIDENED: usize = 1 << 18;

#[derive(Clone, Copy)]
enum Pool {
    Max,
    Average { counts_pads: bool },
}

pub fn register(kernels: &mut Kernels) -> Result<()> {
    let dtypes = [DType::F32, DType::F64, DType::U8, DType::I8];
    kernels.add(Spec::new("MaxPool", &dtypes), |machine, call| run(machine, call, Pool::Max))?;
    kernels.add(Spec::new("AveragePool", &[DType::F32]), |machine, call| {
        let counts_pads = call.attribute("count_include_pad").int()? != 0;
        run(machine, call, Pool::Average { counts_pads })
    })
}

fn run(machine: &Machine, call: &Call, kind: Pool) -> Result<()> {
    let axes = Axis::all(call, call.attribute("kernel_shape").ints()?)?;
    match call.input(0)?.dtype() {
        DType::F32 => pool(machine, kind, &axes, input(call, 0)?, output(call)?),
        DType::F64 => greatest_doubles(machine, call),
        dtype => greatest_bytes(machine, call, &axes, if dtype == DType::I8 { 0x80 } else { 0 }),
    }
}

/// What [`BytePool`] does not take goes as floats, a few planes at a time. `flip` turns a byte into an
/// unsigned one of the same rank.
fn greatest_bytes(machine: &Machine, call: &Call, axes: &[Axis], flip: u8) -> Result<()> {
    // The low byte of the sum of this and a whole number is that number.
    const SHIFT: f32 = (1 << 23) as f32;
    let (x, y) = (input::<u8>(call, 0)?, output::<u8>(call)?);
    if let Some(pool) = BytePool::new(axes) {
        ensure_room(pool.room(), machine.pool.threads())?;
        pool.compute(machine, (x, flip), y);
        return Ok(());
    }
    let (input, output) = (product(axes, |axis| axis.input), product(axes, |axis| axis.output));
    let count = (WIDENED / input.max(output)).max(machine.pool.threads()).min(y.len() / output);
    let planes = Planes::new(machine, axes, [count, 1])?;
    let wide_x = call.scratch(DType::F32, count * input)?.values::<f32>()?;
    let wide_y = call.scratch(DType::F32, count * output)?.values::<f32>()?;
    for (index, y) in y.chunks_mut(count * output).enumerate() {
        let x = &x[index * count * input..][..y.len() / output * input];
        machine.for_rows(&mut wide_x[..x.len()], 1, x.len(), &|first, wide| {
            wide.iter_mut().zip(&x[first..]).for_each(|(wide, x)| *wide = f32::from(x ^ flip));
        });
        planes.fold(machine, Fold::Greatest, wide_x, &|_, _| {}, &mut wide_y[..y.len()]);
        // A window of nothing but padding gives the lowest value.
        for (y, wide) in y.iter_mut().zip(&*wide_y) {
            *y = (wide.max(0.0) + SHIFT).to_bits() as u8 ^ flip;
        }
    }
    Ok(())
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
    let planes = Planes::new(machine, axes, [y.len() / product(axes, |axis| axis.output), 1])?;
    match kind {
        Pool::Max => planes.fold(machine, Fold::Greatest, x, &|_, _| {}, y),
        Pool::Average { counts_pads } => {
            let divisors = divisors(axes, counts_pads);
            let divide = |_, y: &mut [f32]| {
                y.iter_mut().zip(&divisors).for_each(|(y, divisor)| *y /= divisor)
            };
            planes.fold(machine, Fold::Sum, x, &divide, y);
        }
    }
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
        // Sixteen planes or more are interleaved, if their rows are short.
        for (axes, count) in cases.into_iter().flat_map(|axes| [(axes, 11), (axes, 37)]) {
            let (plane, windows) =
                (axes.iter().map(|axis| axis.input).product(), plain_windows(axes));
            let x = noise(count * plane, 12);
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
