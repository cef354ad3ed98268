//! What is freed is given back. A leak is growth in every one of several rounds, which neither a
//! pool that fills up nor another process's use of the device looks like.

use std::fs;

use super::bench::{MIB, optional};
use super::driver::{Buffer, Device};
use super::{Behaviour, Bench, behaviour};
use crate::{Stop, Verdict};

const ROUNDS: usize = 4;

pub(super) const BEHAVIOURS: &[Behaviour] = &[
    behaviour("leaks-memory", memory).alone(),
    behaviour("leaks-pinned-memory", pinned).when(|table| table.pinned_allocate.is_some()),
    behaviour("leaks-instances", |bench| {
        owners("open and close", &|| bench.round_trip(&bench.stream()?, 64, "on a new instance"))
    }),
    behaviour("leaks-streams", |bench| {
        let device = bench.open()?;
        owners("stream_create and stream_destroy", &|| {
            bench.round_trip(&device.stream()?, 64, "on a new stream")
        })
    })
    .with_streams(),
    behaviour("leaks-events", events).with_streams(),
];

/// Something that can leak: its unit, how to measure it, and the growth per cycle that is a leak.
struct Gauge<'a>(&'static str, &'a dyn Fn() -> Option<i64>, usize);

fn resident_bytes() -> Option<i64> {
    let status = fs::read_to_string("/proc/self/status").ok()?;
    let line = status.lines().find_map(|line| line.strip_prefix("VmRSS:"))?;
    Some(line.split_whitespace().next()?.parse::<i64>().ok()? << 10)
}

fn entries(folder: &str) -> Option<i64> {
    Some(fs::read_dir(folder).ok()?.count() as i64)
}

fn watch(what: &str, cycles: usize, gauges: &[Gauge<'_>], cycle: &dyn Fn() -> Verdict) -> Verdict {
    let mut readings = Vec::new();
    // The first round lets pools and drivers settle.
    for _ in 0..=ROUNDS {
        (0..cycles).try_for_each(|_| cycle())?;
        readings.push(gauges.iter().map(|gauge| gauge.1()).collect::<Vec<_>>());
    }
    if readings[0].iter().all(Option::is_none) {
        return Err(Stop::skip("there is no /proc to measure this process by"));
    }
    for (index, Gauge(unit, _, leak)) in gauges.iter().enumerate() {
        let growth = readings.windows(2).map(|pair| Some(pair[1][index]? - pair[0][index]?));
        if let Some(least) = growth.min().flatten().filter(|&least| least >= (cycles * leak) as i64)
        {
            return Err(Stop::fail(
                format_args!("{what} to leave nothing behind"),
                format_args!("each round of {cycles} left at least {least} more {unit}"),
            ));
        }
    }
    Ok(())
}

fn used_on(device: &Device) -> Option<i64> {
    Some(-i64::try_from(device.free_memory().ok()?).ok()?)
}

fn memory(bench: &Bench) -> Verdict {
    let (stream, size) = (bench.stream()?, bench.fitting(2 * MIB));
    let (source, on_device) = (Buffer::new(bench.noise(size)), || used_on(&stream.device));
    let gauges = [
        Gauge("bytes in use on the device", &on_device, size / 2),
        Gauge("bytes resident in the process", &resident_bytes, size / 2),
    ];
    watch("allocate, write and deallocate", 16, &gauges, &|| {
        stream.write_from((&stream.device.allocate(size)?, 0), &source, 0..size)?;
        Ok(stream.finish()?)
    })
}

fn pinned(bench: &Bench) -> Verdict {
    let (device, bytes) = (bench.open()?, bench.noise(MIB));
    let gauges = [Gauge("bytes resident in the process", &resident_bytes, MIB / 2)];
    watch("pinned_allocate and pinned_deallocate", 16, &gauges, &|| {
        optional(device.pinned(&bytes)).map(drop)
    })
}

/// For what may own threads and files.
fn owners(what: &str, cycle: &dyn Fn() -> Verdict) -> Verdict {
    let gauges = [
        Gauge("threads", &|| entries("/proc/self/task"), 1),
        Gauge("open files", &|| entries("/proc/self/fd"), 1),
        Gauge("bytes resident in the process", &resident_bytes, MIB),
    ];
    watch(what, 3, &gauges, cycle)
}

/// For what may hold any resource. A round has `cycles`, and `least` bytes for each are a leak.
pub(crate) fn holders(
    what: &str,
    device: &Device,
    (cycles, least): (usize, usize),
    cycle: &dyn Fn() -> Verdict,
) -> Verdict {
    let gauges = [
        Gauge("bytes in use on the device", &|| used_on(device), least),
        Gauge("threads", &|| entries("/proc/self/task"), 1),
        Gauge("open files", &|| entries("/proc/self/fd"), 1),
        Gauge("bytes resident in the process", &resident_bytes, least),
    ];
    watch(what, cycles, &gauges, cycle)
}

fn events(bench: &Bench) -> Verdict {
    const BATCH: usize = 100;
    let stream = bench.stream()?;
    // No heap has a block of under 16 bytes.
    let gauges = [Gauge("bytes resident in the process", &resident_bytes, BATCH * 16)];
    watch("a hundred calls of event_record and event_destroy", 100, &gauges, &|| {
        (0..BATCH).try_for_each(|_| stream.record(false).map(drop))?;
        Ok(stream.finish()?)
    })
}
