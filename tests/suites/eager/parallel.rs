//! The parallel device.

use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};
use std::sync::{Arc, Barrier};

use plugbay::wrappers::{Call, Reduction, Wrapper};
use plugbay::{Code, DType, Function, Placement, Tape, ValueInfo};
use plugbay_tests::computations;
use plugbay_tests::gradients::random;

use super::*;

fn parts(tensor: &Tensor) -> Vec<Vec<f32>> {
    tensor.unpack().unwrap().iter().map(floats).collect()
}

/// A member that calls `before` ahead of each op.
fn member(inner: &Device, before: impl Fn() -> Result<()> + Send + Sync + 'static) -> Device {
    struct Hooked<F>(F);
    impl<F: Fn() -> Result<()> + Send + Sync + 'static> Wrapper for Hooked<F> {
        fn call(&self, call: &Call<'_>) -> Result<Vec<Vec<Tensor>>> {
            self.0().and_then(|()| Ok(vec![call.forward(0)?]))
        }
    }
    Device::wrap("hooked", std::slice::from_ref(inner), Hooked(before)).unwrap()
}

#[test]
fn each_member_computes_on_its_own_part_and_other_tensors_go_to_all() -> Result<()> {
    let members = three();
    let (parallel, cpu) = (Device::parallel(&members)?, &members[0]);
    assert_eq!(parallel.name(), "parallel(cpu:0, queue:0, queue:1)");
    let x = parallel.pack(&[
        &vector(cpu, &[1.0]),
        &vector(cpu, &[2.0]),
        &vector(&members[1], &[3.0]),
    ])?;
    let y = (vector(cpu, &[10.0]) * &x + parallel.full(DType::F32, &[], 1.0)?)?;
    assert_eq!((parts(&y), y.shape()), (vec![vec![11.0], vec![21.0], vec![31.0]], &[1][..]));
    assert!(
        y.unpack()?.iter().map(|part| part.device().name()).eq(members.iter().map(Device::name))
    );
    failure(Placement::Refuse.scope(|| vector(cpu, &[1.0]) * &x), &["input 0 is on cpu:0"]);

    let uneven = parallel.shard(&vector(cpu, &[1.0, 2.0, 3.0, 4.0]), 0)?;
    assert_eq!(
        (uneven.shape(), parts(&uneven.sum(&[], true)?)),
        (&[-1][..], vec![vec![3.0], vec![3.0], vec![4.0]])
    );
    failure(uneven.all_reduce(Reduction::Sum), &["one shape"]);
    failure(parallel.pack(&[&vector(cpu, &[1.0])]), &["3 members", "1 parts"]);
    let [a, b] = [vector(cpu, &[1.0]), cpu.tensor_of(&[1], [1_i32])?];
    failure(parallel.pack(&[&a, &a, &b]), &["one dtype and rank"]);
    failure(Device::parallel(&[]), &["at least one member"]);
    Ok(())
}

#[test]
fn nothing_is_copied_out_unless_it_is_unpacked() -> Result<()> {
    let members = three();
    let (x, cpu) = (vector(&Device::parallel(&members)?, &[1.0]), &members[0]);
    for outcome in
        [x.to_array().map(drop), x.to(cpu).map(drop), cpu.call("Neg", &[&x], &[]).map(drop)]
    {
        assert_eq!(failure(outcome, &["3 parts", "`unpack`"]).code(), Code::FailedPrecondition);
    }
    Ok(())
}

#[test]
fn all_reduce_gives_every_member_the_result() -> Result<()> {
    let members = three();
    let x = Device::parallel(&members)?
        .shard(&vector(&members[0], &[1.0, 9.0, 2.0, 3.0, 6.0, 0.0]), 0)?;
    let wanted = [
        (Reduction::Sum, [9.0, 12.0]),
        (Reduction::Mean, [3.0, 4.0]),
        (Reduction::Max, [6.0, 9.0]),
        (Reduction::Min, [1.0, 0.0]),
    ];
    for (reduction, values) in wanted {
        assert_eq!(parts(&Placement::Refuse.scope(|| x.all_reduce(reduction))?), [values; 3]);
    }
    Ok(())
}

#[test]
fn the_members_work_at_once() -> Result<()> {
    // None passes the barrier until all have reached it.
    let (cpu, barrier) = (cpu(), Arc::new(Barrier::new(4)));
    let waiting = || {
        member(&cpu, {
            let barrier = Arc::clone(&barrier);
            move || Ok(_ = barrier.wait())
        })
    };
    let x = vector(&Device::parallel(&[waiting(), waiting(), waiting(), waiting()])?, &[1.0]);
    assert_eq!(parts(&(&x + &x + &x)?), [[3.0]; 4]);
    Ok(())
}

#[test]
fn a_failure_cancels_the_other_members_and_is_the_error_reported() -> Result<()> {
    const OPS: usize = 2000;
    let cpu = cpu();
    let long = Function::trace(&cpu, &[ValueInfo::new("x", DType::F32, [1])], &["y"], |x| {
        Ok(vec![(0..OPS).try_fold(x[0].clone(), |y, _| y.sin())?])
    })?;
    for failing_first in [false, true] {
        let (done, started) = (Arc::new(AtomicUsize::new(0)), Arc::new(Barrier::new(2)));
        let (count, meet) = (Arc::clone(&done), Arc::clone(&started));
        let slow = member(&cpu, move || {
            if count.fetch_add(1, SeqCst) == 0 {
                meet.wait();
            }
            std::thread::sleep(std::time::Duration::from_millis(10));
            Ok(())
        });
        let failing = member(&cpu, move || {
            started.wait();
            Err(Error::new(Code::ResourceExhausted, "the real cause"))
        });
        let (members, blamed) = if failing_first {
            ([failing, slow], "member 0")
        } else {
            ([slow, failing], "member 1")
        };
        let error = failure(
            long.call(&Device::parallel(&members)?, &[&vector(&cpu, &[1.0])]),
            &[blamed, "the real cause"],
        );
        assert_eq!(error.code(), Code::ResourceExhausted);
        assert!((1..OPS).contains(&done.load(SeqCst)));
    }
    Ok(())
}

#[test]
fn the_device_works_after_a_member_has_failed() -> Result<()> {
    let cpu = cpu();
    let parallel = Device::parallel(&[cpu.clone(), cpu.clone()])?;
    let lookup = |rows: [i64; 2]| {
        vector(&parallel, &[5.0, 6.0]).gather(0, &parallel.shard(&cpu.tensor_of(&[2], rows)?, 0)?)
    };
    failure(lookup([0, 2]), &["member 1 (cpu:0)", "Gather", "out of range"]);
    assert_eq!(parts(&lookup([1, 0])?), [[6.0], [5.0]]);
    Ok(())
}

#[test]
fn a_function_runs_on_every_member_with_weights_of_its_own() -> Result<()> {
    let members = three();
    let (parallel, cpu) = (Device::parallel(&members[1..])?, &members[0]);
    let w = vector(cpu, &[2.0]);
    let scale = Function::trace(cpu, &[ValueInfo::new("x", DType::F32, [-1])], &["y"], |x| {
        Ok(vec![(&x[0] * w.named("w"))?])
    })?;
    let x = parallel.shard(&vector(cpu, &[1.0, 2.0, 3.0]), 0)?;
    assert_eq!(parts(&scale.call(&parallel, &[&x])?[0]), [&[2.0, 4.0][..], &[6.0]]);
    let own = scale.with_weights(&[("w", parallel.shard(&vector(cpu, &[10.0, 100.0]), 0)?)])?;
    assert_eq!(parts(&own.call(&parallel, &[&x])?[0]), [&[10.0, 20.0][..], &[300.0]]);
    failure(scale.plan(&parallel, &Default::default()), &["wrapper", "`call`"]);
    Ok(())
}

/// The batch is sharded unevenly, the weights are broadcast, and the loss is all-reduced.
#[test]
fn data_parallel_gradients_are_those_of_the_whole_batch() -> Result<()> {
    let members = devices(&with_queue(&[("delay_us", "0")]).build()?);
    let (parallel, cpu) = (Device::parallel(&members[..2])?, &members[0]);
    let block = computations::all().pop().unwrap();
    let mut inputs = block.inputs(cpu, DType::F64)?;
    inputs[0] = random(cpu, 7, &[3, 5, 16], (-1.0, 1.0))?;
    let gradients = |loss: &dyn Fn() -> Result<Tensor>| {
        let tape = Tape::new();
        inputs.iter().try_for_each(|input| tape.watch(input))?;
        tape.gradient(&tape.record(loss)?, &inputs.iter().collect::<Vec<_>>())
    };
    let wanted = gradients(&|| block.run(&inputs)?[0].sin()?.sum(&[], false))?;
    let found = gradients(&|| {
        let sharded = [&[parallel.shard(&inputs[0], 0)?], &inputs[1..]].concat();
        Ok(block.run(&sharded)?[0]
            .sin()?
            .sum(&[], false)?
            .all_reduce(Reduction::Sum)?
            .unpack()?
            .remove(1))
    })?;
    found
        .iter()
        .zip(&wanted)
        .for_each(|(found, wanted)| assert_close(found, wanted, 1e-10, "a gradient"));
    Ok(())
}

#[test]
fn parts_keep_their_own_gradients_through_a_wrapper_around_the_parallel_device() -> Result<()> {
    let cpu = cpu();
    let parallel = Device::parallel(&[cpu.clone(), cpu.clone()])?;
    let outer = member(&parallel, || Ok(()));
    let x = parallel.shard(&vector(&cpu, &[1.0, 2.0]), 0)?.to(&outer)?;
    let tape = Tape::new();
    tape.watch(&x)?;
    let y = tape.record(|| x.to(&parallel).and_then(|x| &x * &x))?;
    assert_eq!(parts(&tape.gradient(&y, &[&x])?[0].to(&parallel)?), [[2.0], [4.0]]);
    Ok(())
}
