//! A kind of device on the test bench, and the steps that many cases share.

use std::fmt::Display;
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, Barrier};
use std::{panic, thread};

use plugbay::probe::Kind;
use plugbay::{Code, DeviceInfo, Result, Runtime};

use super::driver::{Device, Stream};
use crate::{Stop, Verdict};

pub(crate) const THREADS: usize = 4;
pub(super) const MIB: usize = 1 << 20;

/// A kind that has at least one device.
pub(crate) struct Bench {
    pub runtime: Runtime,
    pub kind: Kind,
    pub devices: Vec<DeviceInfo>,
    seed: AtomicU64,
}

impl Bench {
    /// Skips the case, with the plugin's reason, if the kind has no device.
    pub fn new(runtime: Runtime, name: &str, seed: u64) -> Result<Self, Stop> {
        let kind = Kind::find(&runtime, name).ok_or_else(|| {
            Stop::skip(format_args!(
                "no loaded plugin registers the device kind {name}; add one with --plugin"
            ))
        })?;
        let devices = kind.list().map_err(|error| no_device(name, &error))?;
        Ok(Self { runtime, kind, devices, seed: seed.into() })
    }

    /// A new instance of the first device.
    pub fn open(&self) -> Result<Arc<Device>> {
        self.open_ordinal(0)
    }

    pub(super) fn open_ordinal(&self, ordinal: usize) -> Result<Arc<Device>> {
        Device::open(&self.kind, ordinal, &self.devices[ordinal])
    }

    /// A stream of a new instance of the first device.
    pub fn stream(&self) -> Result<Stream> {
        self.open()?.stream()
    }

    /// `wanted` bytes, or fewer if the first device could not hold several such allocations.
    pub(super) fn fitting(&self, wanted: usize) -> usize {
        let info = &self.devices[0];
        let limits = [info.largest_allocation, info.total_memory / 8];
        let limits = limits.into_iter().filter(|&limit| limit > 0);
        limits.map(|limit| (limit - limit % info.alignment) as usize).fold(wanted, usize::min)
    }

    /// Random bytes, unlike any that it gave before.
    pub(super) fn noise(&self, length: usize) -> Vec<u8> {
        let mut bytes = vec![0; length];
        fastrand::Rng::with_seed(self.seed.fetch_add(1, Ordering::Relaxed)).fill(&mut bytes);
        bytes
    }

    /// Writes new memory and reads it back.
    pub(super) fn round_trip(&self, stream: &Stream, length: usize, when: &str) -> Verdict {
        let bytes = self.noise(length);
        let found = stream.read(&stream.upload(&bytes)?, 0..length)?;
        same(format_args!("{length} bytes to read back as written {when}"), &bytes, &found)
    }
}

pub(super) fn no_device(kind: &str, reason: &plugbay::Error) -> Stop {
    Stop::skip(format_args!("there is no {kind} device: {reason}"))
}

/// Fails, showing the first difference, unless the bytes are the same.
pub(super) fn same(expected: impl Display, wanted: &[u8], found: &[u8]) -> Verdict {
    if wanted == found {
        return Ok(());
    }
    let mut wrong = (0..wanted.len()).filter(|&at| wanted[at] != found[at]);
    let first = wrong.next().unwrap_or_default();
    let (count, length) = (wrong.count() + 1, wanted.len());
    let (found, wanted) = (found[first], wanted[first]);
    Err(Stop::fail(
        expected,
        format_args!(
            "{count} of {length} bytes differ; byte {first} is {found:#04x}, not {wanted:#04x}"
        ),
    ))
}

/// Skips the case if an optional slot says that it is not implemented.
pub(super) fn optional<T>(result: Result<T>) -> Result<T, Stop> {
    result.map_err(|error| match error.code() {
        Code::Unimplemented => Stop::skip(format_args!("the plugin leaves this out: {error}")),
        _ => error.into(),
    })
}

/// Starts [`THREADS`] threads together, each with its number, and gives the first one's failure.
pub(crate) fn in_threads(work: impl Fn(usize) -> Verdict + Sync) -> Verdict {
    let (start, work) = (&Barrier::new(THREADS), &work);
    thread::scope(|scope| {
        let spawn = |number| {
            scope.spawn(move || {
                start.wait();
                work(number)
            })
        };
        let threads: Vec<_> = (0..THREADS).map(spawn).collect();
        (threads.into_iter())
            .try_for_each(|thread| thread.join().unwrap_or_else(|why| panic::resume_unwind(why)))
    })
}
