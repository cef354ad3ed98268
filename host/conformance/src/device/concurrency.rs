//! Slots called from several threads at once.

use super::bench::same;
use super::driver::Stream;
use super::{Behaviour, Bench, behaviour, in_threads};
use crate::Verdict;

pub(super) const BEHAVIOURS: &[Behaviour] = &[
    behaviour("concurrent-opens", opens),
    behaviour("concurrent-allocations", allocations),
    behaviour("concurrent-transfers", |bench| {
        let stream = bench.stream()?;
        in_threads(|_| transfers(bench, &stream))
    }),
    behaviour("concurrent-parts-of-one-allocation", parts),
    behaviour("concurrent-streams", |bench| {
        let device = bench.open()?;
        in_threads(|_| transfers(bench, &device.stream()?))
    })
    .with_streams(),
];

fn opens(bench: &Bench) -> Verdict {
    in_threads(|_| {
        (0..3).try_for_each(|_| {
            bench.kind.list()?;
            bench.round_trip(&bench.stream()?, 1000, "while other threads open and close")
        })
    })
}

fn allocations(bench: &Bench) -> Verdict {
    let device = bench.open()?;
    in_threads(|thread| {
        let (stream, mut live) = (device.stream()?, Vec::new());
        for step in 0..2000 {
            live.push(device.allocate(64 + (step * 7 + thread) % 500)?);
            if live.len() > 32 {
                live.swap_remove(step % 32);
            }
        }
        let marks: Vec<_> = live.iter().map(|memory| bench.noise(memory.size)).collect();
        live.iter().zip(&marks).try_for_each(|(memory, mark)| stream.write(memory, 0, mark))?;
        live.iter().zip(&marks).try_for_each(|(memory, mark)| {
            let found = stream.read(memory, 0..memory.size)?;
            same("allocations made on several threads to be apart", mark, &found)
        })
    })
}

fn transfers(bench: &Bench, stream: &Stream) -> Verdict {
    (0..60).try_for_each(|step| {
        let length = bench.fitting([33, 4000, 200_000][step % 3] + step);
        bench.round_trip(stream, length, "while other threads transfer theirs")
    })
}

/// The parts share words, which a write that reads and rewrites its neighbours would tear.
fn parts(bench: &Bench) -> Verdict {
    const PART: usize = 37;
    let stream = bench.stream()?;
    let memory = stream.upload(&bench.noise(1024))?;
    in_threads(|thread| {
        (0..100).try_for_each(|_| {
            let (start, bytes) = (thread * PART, bench.noise(PART));
            stream.write(&memory, start, &bytes)?;
            let found = stream.read(&memory, start..start + PART)?;
            same("a range to be untouched by other threads' writes beside it", &bytes, &found)
        })
    })
}
