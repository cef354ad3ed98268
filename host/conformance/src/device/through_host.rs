//! The device as users reach it: under the host's allocator, staging and fault reporting.

use plugbay::{Array, DType, Device, Tensor};

use super::bench::{MIB, same};
use super::{Behaviour, Bench, behaviour};
use crate::{Stop, Verdict};

pub(super) const BEHAVIOURS: &[Behaviour] =
    &[behaviour("tensors-round-trip", round_trip), behaviour("late-failure", late_failure)];

fn round_trip(bench: &Bench) -> Verdict {
    let name = bench.kind.name();
    let first = bench.runtime.device(name)?;
    let last = bench.runtime.device(&format!("{name}:{}", bench.devices.len() - 1))?;
    for length in [0, 1, 1001, bench.fitting(5 * MIB + 3)] {
        let bytes = bench.noise(length);
        let array = Array::from_bytes(DType::U8, &[length as i64], bytes.clone())?;
        let moved = first.upload(&array)?.to(&first.new_stream()?)?.to(&last)?.to_array()?;
        same("a tensor to survive being moved between streams and devices", &bytes, moved.bytes())?;
    }
    Ok(())
}

/// Bad data spoils the results that depend on it, and nothing else.
fn late_failure(bench: &Bench) -> Verdict {
    let device = bench.runtime.device(bench.kind.name())?;
    let (table, numbers) = (Array::vector([10.0_f32, 20.0]), Array::vector([20_i64]));
    let attempts = [
        ("Gather", table, [2_i64, 1], Array::vector([20.0_f32])),
        ("Div", numbers, [0, 4], Array::vector([5_i64])),
    ];
    let mut tried = false;
    for (op, first, [bad, good], wanted) in attempts {
        let inputs = [Some(first.clone()), Some(Array::vector([good]))];
        if !plugbay::probe::missing_kernels(&device, op, &inputs, &[])?.is_empty() {
            continue;
        }
        tried = true;
        let (spoilt, sound) = (call(&device, op, &first, bad), call(&device, op, &first, good)?);
        if spoilt.and_then(|tensor| tensor.to_array()).is_ok() {
            let expected =
                format_args!("an error from {op} of {first:?} and [{bad}], or its result");
            return Err(Stop::fail(expected, "the result was read with no error"));
        }
        let expected = format_args!("a sound {op} to work after one that met bad data");
        same(expected, wanted.bytes(), sound.to_array()?.bytes())?;
        device.synchronize()?;
    }
    if tried { Ok(()) } else { Err(Stop::skip("the device has no Gather or int64 Div to fail")) }
}

fn call(device: &Device, op: &str, first: &Array, second: i64) -> plugbay::Result<Tensor> {
    device.call(op, &[&device.upload(first)?, &device.upload(&Array::vector([second]))?], &[])
}
