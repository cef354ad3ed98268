//! Allocations: that they are apart and aligned, what happens when they run out, and `host.v1`.

use plugbay::{Code, Error};

use super::bench::{MIB, optional, same};
use super::driver::{Buffer, Stream};
use super::{Behaviour, Bench, behaviour};
use crate::{Stop, Verdict};

/// The most memory that a case fills. A device's memory may be the machine's own.
const MOST_FILLED: u64 = 512 << 20;

pub(super) const BEHAVIOURS: &[Behaviour] = &[
    behaviour("allocations-are-apart", allocations_are_apart),
    behaviour("exhaustion-impossible-size", impossible_size),
    behaviour("exhaustion-and-recovery", fill_and_recover).alone(),
    behaviour("host-memory-alignment", alignment).when(|table| table.extension.is_some()),
    behaviour("host-memory-address", address).when(|table| table.extension.is_some()),
    behaviour("host-memory-adopt", adopt).when(|table| table.extension.is_some()),
];

fn allocations_are_apart(bench: &Bench) -> Verdict {
    let (stream, mut live) = (bench.stream()?, Vec::new());
    for round in 0..3 {
        for size in [1, 8, 24, 63, 64, 65, 255, 257, 1000, 4096, 4097, 70_001] {
            let memory = stream.device.allocate(bench.fitting(size + round))?;
            let bytes = bench.noise(memory.size);
            stream.write(&memory, 0, &bytes)?;
            live.push((memory, bytes));
        }
        for (memory, bytes) in &live {
            let expected =
                format_args!("{} bytes to be untouched by other allocations", bytes.len());
            same(expected, bytes, &stream.read(memory, 0..bytes.len())?)?;
        }
        // The holes are for the next round to reuse.
        live = live.into_iter().step_by(2).collect();
    }
    Ok(())
}

fn is_exhaustion(error: &Error) -> Verdict {
    if error.code() == Code::ResourceExhausted && !error.is_device_lost() {
        return Ok(());
    }
    let lost = if error.is_device_lost() { ", with the device lost" } else { "" };
    Err(Stop::fail(
        "RESOURCE_EXHAUSTED, on which the host frees its cache and tries again",
        format_args!("{}{lost}: {error}", crate::case::spelled(error.code())),
    ))
}

fn impossible_size(bench: &Bench) -> Verdict {
    if bench.devices[0].largest_allocation != 0 {
        return Err(Stop::skip("the host never asks for more than the largest_allocation"));
    }
    let (stream, bytes) = (bench.stream()?, bench.noise(4096));
    let kept = stream.upload(&bytes)?;
    // No address space holds these. The second looks small if it is cut to 32 bits.
    for size in [1 << 60, (1 << 60) + 4096] {
        let Err(error) = stream.device.allocate(size) else {
            let expected = format_args!("RESOURCE_EXHAUSTED for {size} bytes");
            return Err(Stop::fail(expected, "allocate succeeded"));
        };
        is_exhaustion(&error)?;
    }
    same("memory to be untouched by a failed allocation", &bytes, &stream.read(&kept, 0..4096)?)?;
    bench.round_trip(&stream, 4096, "after a failed allocation")
}

fn fill_and_recover(bench: &Bench) -> Verdict {
    let total = bench.devices[0].total_memory;
    if !(1..=MOST_FILLED).contains(&total) {
        return Err(Stop::skip(format_args!(
            "only a device whose total_memory is stated and at most {} MiB is filled",
            MOST_FILLED >> 20
        )));
    }
    let (stream, size) = (bench.stream()?, bench.fitting(total as usize / 16).max(64));
    let fill = || {
        let mut live = Vec::new();
        while live.len() * size <= total as usize + size {
            match stream.device.allocate(size) {
                Ok(memory) => live.push((memory, bench.noise(64))),
                Err(error) => {
                    is_exhaustion(&error)?;
                    for (memory, mark) in &live {
                        stream.write(memory, size - 64, mark)?;
                    }
                    for (memory, mark) in &live {
                        let found = stream.read(memory, size - 64..size)?;
                        same("the allocations of a full device to work", mark, &found)?;
                    }
                    return Ok(live.len());
                }
            }
        }
        Err(Stop::skip("the device gives out more than its total_memory, so it cannot be filled"))
    };
    let (first, second) = (fill()?, fill()?);
    if second + 1 < first {
        return Err(Stop::fail(
            format_args!("room for {first} allocations of {size} bytes again, once all were freed"),
            format_args!("there was room for {second}"),
        ));
    }
    bench.round_trip(&stream, 4096, "after memory ran out")
}

/// A stream of a device that publishes `host.v1`.
fn addressable(bench: &Bench) -> Result<Stream, Stop> {
    let stream = bench.stream()?;
    let table = stream.device.host_memory();
    match table.ok_or_else(|| Stop::skip("the device does not publish host.v1"))?.address {
        Some(_) => Ok(stream),
        None => Err(Stop::fail(
            "host.v1 to have its struct_size and address set",
            "address is null, or lies past struct_size",
        )),
    }
}

fn alignment(bench: &Bench) -> Verdict {
    let (stream, alignment) = (addressable(bench)?, bench.devices[0].alignment as usize);
    let mut live = Vec::new();
    for size in (1..48).map(|step| step * 24).chain([70_000, MIB]) {
        let memory = stream.device.allocate(bench.fitting(size))?;
        let address = memory.address();
        if address.is_null() || !address.addr().is_multiple_of(alignment) {
            return Err(Stop::fail(
                format_args!(
                    "each allocation to have the {alignment}-byte alignment that list gave"
                ),
                format_args!("one of {} bytes is at {address:p}", memory.size),
            ));
        }
        live.push(memory);
    }
    Ok(())
}

fn address(bench: &Bench) -> Verdict {
    let (stream, written, stored) = (addressable(bench)?, bench.noise(5000), bench.noise(5000));
    let memory = stream.upload(&written)?;
    stream.finish()?;
    let (before, mut found) = (memory.address(), stored.clone());
    bench.round_trip(&stream, bench.fitting(MIB), "beside another allocation")?;
    if before.is_null() || memory.address() != before {
        return Err(Stop::fail(
            "an address that holds until the allocation is freed",
            format_args!("it was {before:p}, and then {:p}", memory.address()),
        ));
    }
    memory.swap_directly(&mut found);
    same("what write copied to be at the allocation's address", &written, &found)?;
    same("read to give what was stored at the address", &stored, &stream.read(&memory, 0..5000)?)
}

fn adopt(bench: &Bench) -> Verdict {
    let (stream, bytes) = (addressable(bench)?, bench.noise(5000));
    let buffer = Buffer::new(&bytes[..]);
    for start in [0, 1, 4] {
        let memory = optional(stream.device.adopt(&buffer, start))?;
        let found = stream.read(&memory, 3..memory.size)?;
        same("read to give the bytes that were adopted", &bytes[start + 3..], &found)?;
        if memory.address().is_null() {
            return Err(Stop::fail("adopted memory to have an address", "it is null"));
        }
        drop(memory);
        // If the plugin freed the host's memory, this is likely to reuse it.
        bench.round_trip(&stream, 5000, "after adopted memory was let go")?;
        same("deallocate to leave adopted memory as it was", &bytes, &buffer.bytes())?;
    }
    Ok(())
}
