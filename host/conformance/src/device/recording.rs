//! Recording and replaying through `record.v1`. Each recordable kernel has a case of its own too.

use plugbay::{Array, DType, Function, Tensor, ValueInfo};

use super::bench::same;
use super::driver::{Device, Stream};
use super::{Behaviour, Bench, behaviour, in_threads};
use crate::{Stop, Verdict};

pub(super) const BEHAVIOURS: &[Behaviour] = &[
    when_published(behaviour("record-beside-other-work", beside_other_work)),
    when_published(behaviour("record-from-threads", from_threads)),
    when_published(behaviour("replay-a-model", replay_a_model)),
];

const fn when_published(behaviour: Behaviour) -> Behaviour {
    behaviour.when(|table| table.extension.is_some() && table.stream_create.is_some())
}

/// Skips the case if the device has no recorder, and fails if the host would not use the one it has.
pub(crate) fn require_recorder(device: &Device) -> Verdict {
    let table =
        device.recorder().ok_or_else(|| Stop::skip("the device does not publish record.v1"))?;
    let needs = [
        ("streams", device.has_streams()),
        ("copy", device.table().copy.is_some()),
        ("begin", table.begin.is_some()),
        ("end", table.end.is_some()),
        ("replay", table.replay.is_some()),
        ("destroy", table.destroy.is_some()),
    ];
    match needs.into_iter().find(|(_, is_there)| !is_there) {
        Some((name, _)) => Err(Stop::fail(
            format_args!("a device that publishes record.v1 to have {name}"),
            "it does not, so nothing is ever recorded",
        )),
        None => Ok(()),
    }
}

/// The host allocates, copies and waits while it records.
fn record_while_working(bench: &Bench, stream: &Stream) -> Verdict {
    let (recording, worked) =
        stream.capture(|| bench.round_trip(stream, 5000, "during a recording"))?;
    worked?;
    (0..2).try_for_each(|_| stream.replay(&recording))?;
    bench.round_trip(stream, 5000, "after a replay")
}

fn beside_other_work(bench: &Bench) -> Verdict {
    let (stream, bytes) = (bench.stream()?, bench.noise(5000));
    require_recorder(&stream.device)?;
    record_while_working(bench, &stream)?;
    let (source, target) = (stream.upload(&bytes)?, stream.device.allocate(bytes.len())?);
    stream.copy((&target, 0), (&source, 0), bytes.len()).map_err(|error| {
        Stop::fail("copy to work within an instance, for the inputs and results of a replay", error)
    })?;
    same("copy to move the bytes", &bytes, &stream.read(&target, 0..bytes.len())?)
}

fn from_threads(bench: &Bench) -> Verdict {
    let device = bench.open()?;
    require_recorder(&device)?;
    in_threads(|_| {
        let stream = device.stream()?;
        (0..8).try_for_each(|_| record_while_working(bench, &stream))
    })
}

/// Every run is queued before any is read, so a replay that runs out of its turn spoils another.
fn replay_a_model(bench: &Bench) -> Verdict {
    const ADDS: usize = 256;
    require_recorder(&*bench.open()?)?;
    let device = bench.runtime.device(bench.kind.name())?;
    let input = |run: usize| Array::vector([run as f32, 1.0, -1.0 - run as f32]);
    if !plugbay::probe::missing_kernels(&device, "Add", &[Some(input(0)), Some(input(0))], &[])?
        .is_empty()
    {
        return Err(Stop::skip("the device has no float32 Add to make a model of"));
    }
    let multiply =
        |x: &[Tensor]| Ok(vec![(0..ADDS).try_fold(x[0].clone(), |sum, _| &sum + &x[0])?]);
    let model =
        Function::trace(&device, &[ValueInfo::new("x", DType::F32, [3])], &["y"], multiply)?;
    in_threads(|thread| {
        let runs = thread * 8..thread * 8 + 8;
        let call = |run| model.call(&device, &[&device.upload(&input(run))?]);
        let results = runs.clone().map(call).collect::<plugbay::Result<Vec<_>>>()?;
        runs.zip(results).try_for_each(|(run, result)| {
            let wanted = input(run).to_vec::<f32>()?.into_iter().map(|x| x * (ADDS + 1) as f32);
            let (wanted, found) =
                (Array::vector(wanted.collect::<Vec<_>>()), result[0].to_array()?);
            same(
                "each replay of a sum to give the result of its own input",
                wanted.bytes(),
                found.bytes(),
            )
        })
    })
}
