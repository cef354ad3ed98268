//! `NonZero`: the coordinates of the elements that are not zero, as [rank, count].

use std::ops::BitAnd;

use plugbay_api::{DType, Result};

use crate::kernels::{Kernels, Spec, input, with_type};
use crate::number::Number;

pub fn register(kernels: &mut Kernels) -> Result<()> {
    kernels.add(Spec::new("NonZero", DType::ALL).defines_outputs(), |_, call| {
        let (dtype, shape) = (call.input(0)?.dtype(), call.input(0)?.shape());
        with_type!(dtype, width, T => {
            // A float is zero whatever its sign bit.
            let (x, mask) = (input::<T>(call, 0)?, T::MAX >> u32::from(dtype.is_float()));
            let count = found(x, mask).count();
            let y = call.define_output(0, DType::I64, &[shape.len() as i64, count as i64])?;
            write_coordinates(found(x, mask), count, shape, y.values()?);
            Ok(())
        })
    })
}

/// The positions of the elements that have a bit of `mask`.
fn found<T: Number + BitAnd<Output = T>>(x: &[T], mask: T) -> impl Iterator<Item = usize> {
    x.iter().enumerate().filter(move |&(_, &bits)| bits & mask != T::ZERO).map(|(at, _)| at)
}

fn write_coordinates(
    positions: impl Iterator<Item = usize>,
    count: usize,
    shape: &[i64],
    y: &mut [i64],
) {
    for (column, position) in positions.enumerate() {
        let mut rest = position as i64;
        for (axis, size) in shape.iter().enumerate().rev() {
            (y[axis * count + column], rest) = (rest % size, rest / size);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn coordinates_come_axis_by_axis_and_skip_negative_zero() {
        let x = [0.0, 2.0, -0.0, f32::NAN, 0.0, -1e-45].map(f32::to_bits);
        let mut y = [9; 9];
        write_coordinates(found(&x, u32::MAX >> 1), 3, &[2, 1, 3], &mut y);
        assert_eq!(y, [0, 1, 1, 0, 0, 0, 1, 0, 2]);
    }
}
