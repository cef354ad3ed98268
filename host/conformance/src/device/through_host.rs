//! The device as users reach it: under the host's allocator, staging and fault reporting.

use plugbay::probe::{Sketch, SketchNode};
use plugbay::{Array, DType, Device, Tensor};

use super::bench::{MIB, same};
use super::{Behaviour, Bench, behaviour};
use crate::{Stop, Verdict};

pub(super) const BEHAVIOURS: &[Behaviour] =
    &[behaviour("tensors-round-trip", round_trip), behaviour("late-failure", late_failure)];

/// For a device that another process has, which gets models whole.
pub(super) const ELSEWHERE: &[Behaviour] = &[behaviour("whole-model", whole_model)];

/// A product with a weight that is large enough to cross by itself, on rows that vary in number.
fn whole_model(bench: &Bench) -> Verdict {
    const WIDTH: i64 = 64;
    let device = bench.runtime.device(bench.kind.name())?;
    let matrix = |rows, element: &dyn Fn(i64, i64) -> i64| {
        let values = (0..rows * WIDTH).map(|at| element(at / WIDTH, at % WIDTH) as f32);
        Array::new(&[rows, WIDTH], Vec::from_iter(values))
    };
    let (inputs, outputs) = (vec!["x".into(), "w".into()], vec!["y".into()]);
    let sketch = Sketch {
        inputs: vec![("x".into(), DType::F32, vec![-1, WIDTH])],
        // It reverses each row.
        weights: vec![(
            "w".into(),
            matrix(WIDTH, &|row, column| (row + column + 1 == WIDTH).into())?,
        )],
        outputs: outputs.clone(),
        nodes: vec![SketchNode { op: "MatMul".into(), inputs, outputs, attributes: Vec::new() }],
    };
    let function = sketch.function();
    for rows in [3, 3, 1, 0, 17] {
        let x = device.upload(&matrix(rows, &|row, column| row + column)?)?;
        let wanted = matrix(rows, &|row, column| row + WIDTH - 1 - column)?;
        let found = function.call(&device, &[&x])?.swap_remove(0).to_array()?;
        if found.shape() != wanted.shape() {
            return Err(Stop::fail(
                format_args!("{rows} rows"),
                format_args!("{:?}", found.shape()),
            ));
        }
        same(
            format_args!("a model to reverse each of {rows} rows"),
            wanted.bytes(),
            found.bytes(),
        )?;
    }
    Ok(())
}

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
