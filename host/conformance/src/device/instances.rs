//! Listing devices, opening them, and the slots that describe an instance.

use plugbay::probe::Kind;

use super::bench::{no_device, optional, same};
use super::{Behaviour, Bench, behaviour, in_threads};
use crate::{Stop, Verdict};

pub(super) const BEHAVIOURS: &[Behaviour] = &[
    behaviour("open-each", open_each),
    behaviour("open-twice", open_twice),
    behaviour("open-after-close", open_after_close),
    behaviour("unknown-extension", unknown_extension).when(|table| table.extension.is_some()),
    behaviour("enter-and-leave", enter_and_leave).when(|table| table.enter.is_some()),
    behaviour("free-memory", free_memory).when(|table| table.free_memory.is_some()),
];

pub(super) fn list(kind: &Kind) -> Verdict {
    let devices = match super::driver::list(kind) {
        Ok(0) => {
            let expected = "at least one device, or an error that says why there is none";
            return Err(Stop::fail(expected, "list succeeded and added no device"));
        }
        Ok(_) => kind.list()?,
        Err(error) if error.message().trim().is_empty() => {
            let expected = "a message that tells users why there is no device";
            return Err(Stop::fail(expected, "list failed with an empty message"));
        }
        Err(error) => return Err(no_device(kind.name(), &error)),
    };
    for (ordinal, info) in devices.iter().enumerate() {
        let (largest, total) = (info.largest_allocation, info.total_memory);
        if (total > 0 && largest > total) || (largest > 0 && largest < info.alignment) {
            return Err(Stop::fail(
                "a largest_allocation of 0, or from the alignment to total_memory",
                format_args!("device {ordinal} is {info:?}"),
            ));
        }
    }
    let again = kind.list()?;
    if again.len() != devices.len() {
        let happened = format_args!("it gave {} devices, then {}", devices.len(), again.len());
        return Err(Stop::fail("list to give the same devices each time", happened));
    }
    Ok(())
}

fn open_each(bench: &Bench) -> Verdict {
    let streams = (0..bench.devices.len()).map(|ordinal| bench.open_ordinal(ordinal)?.stream());
    for (ordinal, stream) in streams.collect::<Result<Vec<_>, _>>()?.iter().enumerate() {
        bench.round_trip(stream, 1000, &format!("on device {ordinal}"))?;
    }
    Ok(())
}

fn open_twice(bench: &Bench) -> Verdict {
    let (first, bytes) = (bench.stream()?, [bench.noise(4096), bench.noise(4096)]);
    let early = first.upload(&bytes[0])?;
    first.finish()?;
    let second = bench.stream()?;
    let late = second.upload(&bytes[1])?;
    second.finish()?;
    let expected = "an instance's memory to be untouched when the device is opened again";
    same(expected, &bytes[0], &first.read(&early, 0..4096)?)?;
    drop((early, first));
    let expected = "an instance's memory to be untouched when another instance is closed";
    same(expected, &bytes[1], &second.read(&late, 0..4096)?)?;
    bench.round_trip(&second, 4096, "after another instance was closed")
}

fn open_after_close(bench: &Bench) -> Verdict {
    (0..3).try_for_each(|_| bench.round_trip(&bench.stream()?, 1000, "on a reopened device"))
}

fn unknown_extension(bench: &Bench) -> Verdict {
    let device = bench.open()?;
    // The slices are followed by the rest of a name, which a plugin that ignores the length sees.
    for name in ["no-such-interface.v1", "host.v1000", &"host.v1"[..6], &"host.v1"[..0]] {
        if device.extension(name).is_some() {
            let expected = format_args!("extension to return null for {name:?}");
            return Err(Stop::fail(expected, "it returned a table"));
        }
    }
    let whole = device.extension("host.v1").is_some();
    if device.extension(&"host.v1 and more"[..7]).is_some() != whole {
        let expected = "extension to go by a name's length, as names have no terminator";
        return Err(Stop::fail(expected, "it found host.v1 only when a zero byte followed"));
    }
    Ok(())
}

fn enter_and_leave(bench: &Bench) -> Verdict {
    let device = bench.open()?;
    in_threads(|_| {
        let stream = device.stream()?;
        // A kernel's call to `allocate` reaches the device from inside.
        (0..8).try_for_each(|_| device.entered(|| device.allocate(64))?.map(drop))?;
        bench.round_trip(&stream, 1000, "after enter and leave")
    })
}

fn free_memory(bench: &Bench) -> Verdict {
    let (free, total) = (optional(bench.open()?.free_memory())?, bench.devices[0].total_memory);
    if free == u64::MAX || (total > 0 && free > total) {
        let expected = format_args!("free_memory to store at most total_memory, which is {total}");
        return Err(Stop::fail(expected, format_args!("the answer is {free}")));
    }
    Ok(())
}
