//! `QuantizeLinear` and `DequantizeLinear`, between `f32` and integers.

use plugbay_api::{DType, Element, Result};

use super::runs::{RUN, Steps, dequantize_bytes, quantize_bytes};
use super::{BYTES, bytes, quantize};
use crate::elementwise::operand::next_block;
use crate::kernels::{Call, Kernels, Spec, input, output, sizes, with_type};
use crate::machine::Machine;
use crate::simd::Simd;

pub fn register(kernels: &mut Kernels) -> Result<()> {
    let dtypes = [DType::F32, DType::U8, DType::I8, DType::U16, DType::I16, DType::I32];
    kernels.add(Spec::new("QuantizeLinear", &dtypes[..5]), |machine, call| {
        let dtype = call.describe_output(0)?.dtype();
        if has_long_runs(call, dtype)? {
            return map_bytes(machine, call, dtype, quantize_bytes);
        }
        with_type!(dtype, [u8, i8, u16, i16], T => {
            map::<f32, T, T>(machine, call, #[inline(always)] |x, scale, zero| {
                quantize(x / scale, zero, [T::MIN.into(), T::MAX.into()]) as T
            })
        })
    })?;
    kernels.add(Spec::new("DequantizeLinear", &dtypes), |machine, call| {
        let dtype = call.input(0)?.dtype();
        if has_long_runs(call, dtype)? {
            return map_bytes(machine, call, dtype, dequantize_bytes);
        }
        with_type!(dtype, [u8, i8, u16, i16, i32], T => {
            map::<T, T, f32>(machine, call, #[inline(always)] |x, scale, zero| {
                (x as f32 - zero as f32) * scale
            })
        })
    })
}

/// Whether the integers are bytes, and many neighbours share a scale.
fn has_long_runs(call: &Call, dtype: DType) -> Result<bool> {
    Ok(BYTES.contains(&dtype) && sizes::<3>(call, 0)?[2] >= RUN)
}

/// Converts elements that share a scale and a zero point.
type Convert<X, Y> = fn(Simd, &[X], (f32, Steps), &mut [Y]);

fn map_bytes<X: Element, Y: Element>(
    machine: &Machine,
    call: &Call,
    dtype: DType,
    convert: Convert<X, Y>,
) -> Result<()> {
    let ([_, n, inner], x, scales) = (sizes(call, 0)?, input::<X>(call, 0)?, input(call, 1)?);
    let (zeros, flip) =
        (call.optional_input(2).map(bytes).transpose()?, u8::from(dtype == DType::I8) << 7);
    machine.for_rows(output::<Y>(call)?, 1, 2 * x.len(), &|mut at, mut rest| {
        while let Some(y) = next_block(&mut rest, inner - at % inner) {
            let channel = at / inner % n;
            let steps = Steps { flip, zero: zeros.map_or(0, |zeros| zeros[channel]) ^ flip };
            convert(machine.simd, &x[at..], (scales[channel], steps), y);
            at += y.len();
        }
    });
    Ok(())
}

/// Applies `convert` to each element, with its scale and its zero point.
fn map<X: Element, Zero: Element + Into<i32>, Y: Element>(
    machine: &Machine,
    call: &Call,
    convert: impl Fn(X, f32, i32) -> Y + Sync,
) -> Result<()> {
    let ([_, n, inner], x, scales) = (sizes(call, 0)?, input::<X>(call, 0)?, input(call, 1)?);
    let zeros = call.optional_input(2).map(|zeros| zeros.values::<Zero>()).transpose()?;
    let zero = |at: usize| zeros.map_or(0, |zeros| zeros[at].into());
    machine.for_rows(output::<Y>(call)?, 1, 2 * x.len(), &|mut at, mut rest| {
        machine.simd.run(
            #[inline(always)]
            |_| {
                while !rest.is_empty() {
                    let channel = at / inner % n;
                    let count = if inner == 1 { n - channel } else { inner - at % inner };
                    let y = rest.split_off_mut(..count.min(rest.len())).expect("it is that long");
                    let pairs = y.iter_mut().zip(&x[at..]);
                    match zeros {
                        _ if inner > 1 => {
                            let (scale, zero) = (scales[channel], zero(channel));
                            pairs.for_each(|(y, &x)| *y = convert(x, scale, zero));
                        }
                        Some(zeros) => {
                            let own = scales[channel..].iter().zip(&zeros[channel..]);
                            for ((y, &x), (&scale, &zero)) in pairs.zip(own) {
                                *y = convert(x, scale, zero.into());
                            }
                        }
                        None => {
                            for ((y, &x), &scale) in pairs.zip(&scales[channel..]) {
                                *y = convert(x, scale, 0);
                            }
                        }
                    }
                    at += count;
                }
            },
        );
    });
    Ok(())
}
