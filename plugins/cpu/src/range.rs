//! `Range`: an arithmetic sequence whose length the host has worked out.

use plugbay_api::{DType, Error, Result};

use crate::kernels::{Call, Kernels, Spec, input, output, with_type};
use crate::number::Number;

pub fn register(kernels: &mut Kernels) -> Result<()> {
    let dtypes = [DType::F32, DType::F64, DType::I16, DType::I32, DType::I64];
    kernels.add(Spec::new("Range", &dtypes), |_, call| {
        with_type!(call.input(0)?.dtype(), [f32, f64, i16, i32, i64], T => {
            fill::<T>(scalar(call, 0)?, scalar(call, 2)?, output(call)?);
            Ok(())
        })
    })
}

fn scalar<T: Number>(call: &Call, index: usize) -> Result<T> {
    match input(call, index)? {
        &[value] => Ok(value),
        _ => Err(Error::invalid(format!("input {index} must be a scalar"))),
    }
}

/// Computes each element from its index, so that rounding errors do not add up.
fn fill<T: Number>(start: T, delta: T, y: &mut [T]) {
    for (index, y) in y.iter_mut().enumerate() {
        *y = T::narrow(start.widen().add(delta.widen().mul(Number::from_count(index))));
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn floats_do_not_drift() {
        let mut y = vec![0.0f32; 1_000_001];
        fill(1.0, 0.1, &mut y);
        assert_eq!((y[0], y[1_000_000]), (1.0, 100_001.0));
    }

    #[test]
    fn integers_may_cross_their_whole_range() {
        let mut y = [0i16; 3];
        fill(30_000, -30_000, &mut y);
        assert_eq!(y, [30_000, 0, -30_000]);
    }
}
