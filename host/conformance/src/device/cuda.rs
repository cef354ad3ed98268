//! Sharing through `cuda.v1`. A second instance of the device stands for the other library.

use super::bench::{MIB, same};
use super::driver::{Cuda, Handle, Stream};
use super::{Behaviour, Bench, behaviour};
use crate::{Stop, Verdict};

pub(super) const BEHAVIOURS: &[Behaviour] = &[
    when_published(behaviour("cuda-adopt", adopt)),
    when_published(behaviour("cuda-order", order)),
    when_published(behaviour("cuda-synchronize", synchronize)),
];

const fn when_published(behaviour: Behaviour) -> Behaviour {
    behaviour.when(|table| table.extension.is_some() && table.stream_create.is_some())
}

fn open(bench: &Bench) -> Result<(Stream, Cuda), Stop> {
    let stream = bench.stream()?;
    let cuda = Cuda::of(&stream.device);
    Ok((stream, cuda.ok_or_else(|| Stop::skip("the device does not publish cuda.v1"))?))
}

fn adopt(bench: &Bench) -> Verdict {
    let ((ours, cuda), (theirs, owner), bytes) = (open(bench)?, open(bench)?, bench.noise(5000));
    let memory = theirs.upload(&bytes)?;
    theirs.finish()?;
    for start in [0, 1, 4] {
        let adopted = cuda.adopt((&owner, &memory), start)?;
        let (wanted, found) = (owner.address(&memory) + start as u64, cuda.address(&adopted));
        if found != wanted {
            return Err(Stop::fail(
                format_args!("adopted memory to keep its address, {wanted:#x}"),
                format_args!("it is {found:#x}"),
            ));
        }
        let found = ours.read(&adopted, 3..5000 - start)?;
        same("read to give the bytes that were adopted", &bytes[start + 3..], &found)?;
        drop(adopted);
        bench.round_trip(&ours, 5000, "after adopted memory was let go")?;
        let found = theirs.read(&memory, 0..5000)?;
        same("deallocate to leave adopted memory as it was", &bytes, &found)?;
    }
    Ok(())
}

/// Fails unless `wait` makes our stream see a write that the other library has only queued.
fn sees_queued_write(
    bench: &Bench,
    wait: impl Fn(&Cuda, [Handle; 2]) -> plugbay::Result<()>,
    expected: &str,
) -> Verdict {
    let ((ours, cuda), (theirs, owner)) = (open(bench)?, open(bench)?);
    let bytes = bench.noise(bench.fitting(4 * MIB));
    let memory = theirs.upload(&bytes)?;
    let adopted = cuda.adopt((&owner, &memory), 0)?;
    wait(&cuda, [owner.stream(&theirs), cuda.stream(&ours)])?;
    same(expected, &bytes, &ours.read(&adopted, 0..bytes.len())?)
}

fn order(bench: &Bench) -> Verdict {
    let expected = "a stream to wait for the one that it was ordered after";
    sees_queued_write(bench, |cuda, [theirs, ours]| cuda.order(theirs, ours), expected)?;
    Cuda::DEFAULT_STREAMS.into_iter().try_for_each(|default| {
        let relay = |cuda: &Cuda, [theirs, ours]: [_; 2]| {
            cuda.order(theirs, default).and_then(|()| cuda.order(default, ours))
        };
        sees_queued_write(bench, relay, "an order to pass through a default stream")
    })
}

fn synchronize(bench: &Bench) -> Verdict {
    let expected = "synchronize to wait for another library's stream";
    sees_queued_write(bench, |cuda, _| cuda.synchronize(), expected)
}
