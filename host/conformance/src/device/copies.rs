//! Copies to, from and between devices: every byte arrives, and no neighbour changes.

use std::fs;
use std::sync::Arc;

use plugbay::Result;

use super::bench::{MIB, optional, same};
use super::driver::{Buffer, Stream};
use super::{Behaviour, Bench, behaviour};
use crate::{Stop, Verdict};

const SIZE: usize = 8192;

/// Offsets on the target's side and the source's, and lengths: around words, vectors and pages.
const RANGES: &[(usize, usize, usize)] = &[
    (0, 0, 1),
    (1, 0, 1),
    (0, 1, 2),
    (3, 5, 3),
    (4, 4, 4),
    (7, 2, 9),
    (8, 16, 15),
    (13, 1, 64),
    (63, 65, 67),
    (255, 3, 258),
    (256, 512, 1023),
    (4095, 1, 2),
    (1, 4093, 4099),
    (SIZE - 1, 7, 1),
    (9, SIZE - 5, 5),
    (0, 0, SIZE),
];

pub(super) const BEHAVIOURS: &[Behaviour] = &[
    behaviour("write-odd-offsets", |bench| writes(bench, &bench.stream()?, &ordinary)),
    behaviour("read-odd-offsets", |bench| reads(bench, &bench.stream()?, &ordinary)),
    behaviour("large-transfers", large_transfers),
    behaviour("offsets-past-4-gib", far_offsets).alone(),
    behaviour("pinned-memory", pinned).when(|table| table.pinned_allocate.is_some()),
    behaviour("copy-odd-offsets", copy_locally).when(|table| table.copy.is_some()),
    behaviour("copy-within-an-allocation", copy_within).when(|table| table.copy.is_some()),
    behaviour("copy-large", copy_large).when(|table| table.copy.is_some()),
    behaviour("copy-from-another-instance", |bench| copy_from_peer(bench, 0))
        .when(|table| table.copy.is_some()),
    behaviour("copy-from-another-device", |bench| match bench.devices.len() {
        1 => Err(Stop::skip("there is only one device")),
        count => copy_from_peer(bench, count - 1),
    })
    .when(|table| table.copy.is_some()),
];

/// Makes host memory that holds some bytes.
type Stage<'a> = &'a dyn Fn(&[u8]) -> Result<Arc<Buffer>>;

fn ordinary(bytes: &[u8]) -> Result<Arc<Buffer>> {
    Ok(Buffer::new(bytes))
}

fn writes(bench: &Bench, stream: &Stream, stage: Stage<'_>) -> Verdict {
    let mut model = bench.noise(SIZE);
    let memory = stream.upload(&model)?;
    for &(to, from, length) in RANGES {
        let bytes = bench.noise(SIZE);
        let source = optional(stage(&bytes))?;
        stream.write_from((&memory, to), &source, from..from + length)?;
        model[to..][..length].copy_from_slice(&bytes[from..][..length]);
        let expected = format_args!("a write of {length} bytes at offset {to} to set just those");
        same(expected, &model, &stream.read(&memory, 0..SIZE)?)?;
        same("write to leave its source as it was", &bytes, &source.bytes())?;
    }
    Ok(())
}

fn reads(bench: &Bench, stream: &Stream, stage: Stage<'_>) -> Verdict {
    let bytes = bench.noise(SIZE);
    let memory = stream.upload(&bytes)?;
    for &(to, from, length) in RANGES {
        // The tail takes a read that overruns, which would otherwise corrupt the heap.
        let mut model = bench.noise(SIZE + 256);
        let target = optional(stage(&model))?;
        stream.read_into((&memory, from), &target, to..to + length)?;
        stream.finish()?;
        model[to..][..length].copy_from_slice(&bytes[from..][..length]);
        let expected = format_args!(
            "a read of {length} bytes at offset {from} to set just the host's bytes {to} to {}",
            to + length - 1
        );
        same(expected, &model, &target.bytes())?;
    }
    same("read to leave the device's memory as it was", &bytes, &stream.read(&memory, 0..SIZE)?)
}

fn pinned(bench: &Bench) -> Verdict {
    let stream = bench.stream()?;
    let stage = |bytes: &[u8]| stream.device.pinned(bytes);
    writes(bench, &stream, &stage)?;
    reads(bench, &stream, &stage)?;
    let contents = [1, 100, 4097, MIB].map(|size| bench.noise(size));
    let live = contents.iter().map(|bytes| stage(bytes)).collect::<Result<Vec<_>>>()?;
    (contents.iter().zip(live)).try_for_each(|(bytes, buffer)| {
        same("pinned allocations to be apart", bytes, &buffer.bytes())
    })
}

fn large_transfers(bench: &Bench) -> Verdict {
    let (stream, size) = (bench.stream()?, bench.fitting(48 * MIB));
    let (memory, bytes) = (stream.device.allocate(size)?, bench.noise(size - 4));
    stream.write(&memory, 1, &bytes)?;
    let expected = format_args!("{} bytes to read back as written at offset 1", bytes.len());
    same(expected, &bytes, &stream.read(&memory, 1..size - 3)?)
}

/// What Linux could still give to processes.
fn available_memory() -> Option<usize> {
    let text = fs::read_to_string("/proc/meminfo").ok()?;
    let line = text.lines().find_map(|line| line.strip_prefix("MemAvailable:"))?;
    Some(line.split_whitespace().next()?.parse::<usize>().ok()? << 10)
}

fn far_offsets(bench: &Bench) -> Verdict {
    const FAR: usize = 1 << 32;
    let (info, size) = (&bench.devices[0], FAR + SIZE);
    // Only a few pages are used, but a plugin may touch all that it allocates.
    let room = available_memory().unwrap_or(0).min(info.total_memory as usize);
    if room < 2 * size || (1..size as u64).contains(&info.largest_allocation) {
        return Err(Stop::skip("the device and the machine do not both state room to spare"));
    }
    let stream = bench.stream()?;
    let memory = stream.device.allocate(size).map_err(|error| match error.code() {
        plugbay::Code::ResourceExhausted => Stop::skip(format_args!("4 GiB are not free: {error}")),
        _ => error.into(),
    })?;
    let marks = [5, FAR / 2 + 5, FAR + 5].map(|offset| (offset, bench.noise(1000)));
    marks.iter().try_for_each(|(offset, bytes)| stream.write(&memory, *offset, bytes))?;
    marks.iter().try_for_each(|(offset, bytes)| {
        let expected = format_args!("offset {offset} to be apart from those 2 and 4 GiB away");
        same(expected, bytes, &stream.read(&memory, *offset..offset + 1000)?)
    })
}

/// Copies each range to the device of `stream` from that of `peer`.
fn copies(bench: &Bench, stream: &Stream, peer: &Stream) -> Verdict {
    let (mut model, bytes) = (bench.noise(SIZE), bench.noise(SIZE));
    let (target, source) = (stream.upload(&model)?, peer.upload(&bytes)?);
    if !std::ptr::eq(stream, peer) {
        peer.finish()?;
    }
    for &(to, from, length) in RANGES {
        let copied = optional(stream.copy((&target, to), (&source, from), length));
        let found = stream.read(&target, 0..SIZE)?;
        if let Err(stop) = copied {
            return same("a copy that is refused to change nothing", &model, &found).and(Err(stop));
        }
        model[to..][..length].copy_from_slice(&bytes[from..][..length]);
        let expected =
            format_args!("a copy of {length} bytes from offset {from} to {to} to set just those");
        same(expected, &model, &found)?;
    }
    same("copy to leave its source as it was", &bytes, &peer.read(&source, 0..SIZE)?)
}

fn copy_locally(bench: &Bench) -> Verdict {
    let stream = bench.stream()?;
    copies(bench, &stream, &stream)
}

fn copy_from_peer(bench: &Bench, ordinal: usize) -> Verdict {
    let (stream, peer) = (bench.stream()?, bench.open_ordinal(ordinal)?.stream()?);
    copies(bench, &stream, &peer)?;
    copies(bench, &peer, &stream)
}

fn copy_within(bench: &Bench) -> Verdict {
    let (stream, mut model) = (bench.stream()?, bench.noise(SIZE));
    let memory = stream.upload(&model)?;
    for (to, from, length) in [(4096, 0, 4096), (3, 1003, 1000), (5001, 5000, 1), (7, 7000, 33)] {
        optional(stream.copy((&memory, to), (&memory, from), length))?;
        model.copy_within(from..from + length, to);
        let expected =
            format_args!("a copy of {length} bytes from offset {from} to {to} to set just those");
        same(expected, &model, &stream.read(&memory, 0..SIZE)?)?;
    }
    Ok(())
}

fn copy_large(bench: &Bench) -> Verdict {
    let (stream, size) = (bench.stream()?, bench.fitting(24 * MIB));
    let bytes = bench.noise(size);
    let (source, target) = (stream.upload(&bytes)?, stream.device.allocate(size)?);
    optional(stream.copy((&target, 1), (&source, 3), size - 3))?;
    let expected = format_args!("a copy of {} bytes to arrive whole", size - 3);
    same(expected, &bytes[3..], &stream.read(&target, 1..size - 2)?)
}
