//! `LayerNormalization` of each row of [rows, n].
//!
//! The variance is that of the centred values, and both statistics are summed in 64 bits, so a
//! large mean costs no accuracy.

use plugbay_api::Result;

use crate::fold::sum;
use crate::kernels::{Kernels, Spec, input, output, with_type};
use crate::machine::Machine;
use crate::number::{FLOATS, Number};

pub fn register(kernels: &mut Kernels) -> Result<()> {
    kernels.add(Spec::new("LayerNormalization", FLOATS), |machine, call| {
        let epsilon = call.attribute("epsilon").float()?;
        with_type!(call.input(0)?.dtype(), floats, T => {
            let bias = call.optional_input(2).map(|bias| bias.values()).transpose()?;
            normalize::<T>(machine, input(call, 0)?, input(call, 1)?, bias, epsilon, output(call)?);
            Ok(())
        })
    })
}

fn normalize<T: Number<Wide = f64>>(
    machine: &Machine,
    x: &[T],
    scale: &[T],
    bias: Option<&[T]>,
    epsilon: f64,
    y: &mut [T],
) {
    let n = scale.len();
    machine.for_rows(y, n, 3 * x.len(), &|first, y| {
        machine.simd.run(
            #[inline(always)]
            |_| {
                for (x, y) in x[first * n..].chunks(n).zip(y.chunks_mut(n)) {
                    normalize_row(x, scale, bias, epsilon, y);
                }
            },
        );
    });
}

#[inline(always)]
fn normalize_row<T: Number<Wide = f64>>(
    x: &[T],
    scale: &[T],
    bias: Option<&[T]>,
    epsilon: f64,
    y: &mut [T],
) {
    let mean = sum(x, T::widen) / x.len() as f64;
    let variance = sum(x, |x| (x.widen() - mean) * (x.widen() - mean)) / x.len() as f64;
    let factor = T::narrow((variance + epsilon).sqrt().recip());
    // The mean in two parts, since `T` may not hold all of it.
    let high = T::narrow(mean);
    let low = T::narrow(mean - high.widen());
    let scaled = |x: T, scale: T| x.sub(high).sub(low).mul(factor).mul(scale);
    let elements = y.iter_mut().zip(x).zip(scale);
    if let Some(bias) = bias {
        for (((y, &x), &scale), &bias) in elements.zip(bias) {
            *y = scaled(x, scale).add(bias);
        }
    } else {
        for ((y, &x), &scale) in elements {
            *y = scaled(x, scale);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::testing::{assert_close, machines, noise};

    #[test]
    fn rows_match_the_definition_even_around_a_large_mean() {
        for (rows, n, offset) in [(1, 1, 0.0), (3, 15, 0.0), (70, 385, 0.0), (5, 1000, 1e5)] {
            let x: Vec<f32> = noise(rows * n, 9).iter().map(|x| x + offset).collect();
            let (scale, bias) = (noise(n, 10), noise(n, 11));
            for bias in [None, Some(&bias[..])] {
                let mut want = Vec::new();
                for row in x.chunks(n) {
                    let row = || row.iter().map(|&x| f64::from(x));
                    let mean = row().sum::<f64>() / n as f64;
                    let variance = row().map(|x| (x - mean).powi(2)).sum::<f64>() / n as f64;
                    want.extend(row().enumerate().map(|(at, x)| {
                        let shift = bias.map_or(0.0, |bias| f64::from(bias[at]));
                        (x - mean) / (variance + 1e-5).sqrt() * f64::from(scale[at]) + shift
                    }));
                }
                for machine in machines() {
                    let mut y = vec![0.0; x.len()];
                    normalize(machine, &x, &scale, bias, 1e-5, &mut y);
                    assert_close(&y, &want, 5e-7);
                }
            }
        }
    }
}
