//! Every gradient rule, against finite differences and across devices.

use plugbay::{DType, Dim, Function, ValueInfo};
use plugbay_tests::computations::{Computation, all};
use plugbay_tests::gradients::{gradients, largest_error};

use super::*;

/// Runs `check` on every computation, and reports all that fail.
fn each(check: impl Fn(&Computation) -> Result<()>) {
    let failed: Vec<_> = all()
        .iter()
        .filter_map(|one| Some(format!("{}: {}", one.name, check(one).err()?)))
        .collect();
    assert!(failed.is_empty(), "{}", failed.join("\n"));
}

fn within(error: f64, tolerance: f64) -> Result<()> {
    if error < tolerance { Ok(()) } else { Err(Error::invalid(format!("is off by {error:e}"))) }
}

#[test]
fn first_derivatives_match_finite_differences() {
    let cpu = cpu();
    each(|one| within(largest_error(&|x| one.run(x), &one.inputs(&cpu, DType::F64)?)?, 1e-6));
}

#[test]
fn second_derivatives_match_finite_differences_of_the_first() {
    let cpu = cpu();
    each(|one| {
        // With the square, even a linear op's gradient depends on its inputs.
        let squared = |x: &[Tensor]| one.run(x)?.iter().map(|y| y * y).collect();
        within(largest_error(&|x| gradients(&squared, x), &one.inputs(&cpu, DType::F64)?)?, 1e-5)
    });
}

#[test]
fn the_check_catches_a_wrong_gradient() -> Result<()> {
    let slightly_wrong = |x: &[Tensor]| Ok(vec![(&x[0] * (x[0].detach()? * 1e-4) + &x[0])?]);
    let error = largest_error(&slightly_wrong, &[cpu().tensor_of(&[3], [1.0, 2.0, 3.0])?])?;
    assert!((1e-5..1e-3).contains(&error), "{error}");
    Ok(())
}

#[test]
fn a_device_with_a_few_kernels_gives_the_same_gradients() {
    let [cpu, queue, _] = devices(&with_queue(&[("delay_us", "0")]).build().unwrap());
    each(|one| {
        let wanted = gradients(&|x| one.run(x), &one.inputs(&cpu, DType::F64)?)?;
        for (got, wanted) in
            gradients(&|x| one.run(x), &one.inputs(&queue, DType::F32)?)?.iter().zip(&wanted)
        {
            assert_eq!((got.device().name(), got.dtype()), ("queue:0", DType::F32));
            assert_close(got, wanted, 2e-4, &one.name);
        }
        Ok(())
    });
}

/// Any size may then turn out to be 1, and be broadcast.
#[test]
fn a_trace_that_knows_no_sizes_gives_the_same_gradients() {
    let cpu = cpu();
    each(|one| {
        let inputs = one.inputs(&cpu, DType::F64)?;
        let body = |x: &[Tensor]| {
            let tape = plugbay::Tape::new();
            x.iter().try_for_each(|x| tape.watch(x))?;
            let y = tape.record(|| one.run(x)?[0].sin())?;
            tape.gradient(&y, &x.iter().collect::<Vec<_>>())
        };
        let names: Vec<_> = (0..2 * inputs.len()).map(|index| format!("t{index}")).collect();
        let (given, taken) = names.split_at(inputs.len());
        let declare = |(name, x): (&String, &Tensor)| match one.name.starts_with("block") {
            true if name == "t0" => ValueInfo::new(name, DType::F64, [-1, 5, 16]),
            true => ValueInfo::new(name, DType::F64, x.shape().to_vec()),
            false => ValueInfo::new(name, DType::F64, vec![Dim::Any; x.shape().len()]),
        };
        let declared: Vec<_> = given.iter().zip(&inputs).map(declare).collect();
        let traced = Function::trace(
            &cpu,
            &declared,
            &taken.iter().map(String::as_str).collect::<Vec<_>>(),
            body,
        )?;
        for (got, wanted) in
            traced.call(&cpu, &inputs.iter().collect::<Vec<_>>())?.iter().zip(body(&inputs)?)
        {
            assert_close(got, &wanted, 1e-9, &one.name);
        }
        Ok(())
    });
}

/// In a trace the pool itself is not computed, so nothing else refuses it first.
#[test]
fn a_pool_with_more_windows_than_memory_can_list_is_an_error() {
    let image = ValueInfo::new("x", DType::F32, [1, 1, 1 << 24, 1 << 24]);
    let window = [("kernel_shape", vec![2_i64, 2].into())];
    let traced = Function::trace(&cpu(), &[image], &["dx"], |x| {
        let tape = plugbay::Tape::new();
        tape.watch(&x[0])?;
        let y = tape.record(|| x[0].apply("AveragePool", &[], &window))?;
        tape.gradient(&y, &[&x[0]])
    });
    failure(traced, &["no memory", "windows"]);
}
