//! The order of queued work, within a stream and across streams; events, and their timers.

use std::sync::Arc;
use std::thread;
use std::time::{Duration, Instant};

use plugbay::Result;

use super::bench::{MIB, optional, same};
use super::driver::{Buffer, Event, Memory, Stream};
use super::{Behaviour, Bench, behaviour, in_threads};
use crate::{Stop, Verdict};

const SIZE: usize = 4096;
/// A race may go the right way once by luck.
const ROUNDS: usize = 4;

pub(super) const BEHAVIOURS: &[Behaviour] = &[
    behaviour("stream-order", stream_order).with_streams(),
    behaviour("event-wait", |bench| completion(bench, &|event| Ok(event.wait()?))).with_streams(),
    behaviour("event-poll", |bench| completion(bench, &poll_until_complete)).with_streams(),
    behaviour("event-wait-on-several-threads", |bench| {
        completion(bench, &|event| in_threads(|_| Ok(event.wait()?)))
    })
    .with_streams(),
    behaviour("event-of-an-idle-stream", idle_event).with_streams(),
    behaviour("event-destroyed-early", destroyed_early).with_streams(),
    behaviour("event-timers", timers)
        .when(|table| table.stream_create.is_some() && table.event_elapsed.is_some()),
    behaviour("stream-wait", |bench| stream_wait(bench, false)).with_streams(),
    behaviour("stream-wait-destroyed-event", |bench| stream_wait(bench, true)).with_streams(),
    behaviour("stream-wait-own-or-complete-event", harmless_waits).with_streams(),
    behaviour("stream-relay", relay).with_streams(),
];

/// Work that keeps a stream busy, so that what ought to wait for it is seen not to.
struct Ballast(Arc<Memory>, Arc<Buffer>, usize);

impl Ballast {
    fn new(bench: &Bench, stream: &Stream) -> Result<Self> {
        let size = bench.fitting(2 * MIB);
        Ok(Self(stream.device.allocate(size)?, Buffer::new(vec![1; size]), size))
    }

    fn queue(&self, stream: &Stream) -> Result<()> {
        (0..24).try_for_each(|_| stream.write_from((&self.0, 0), &self.1, 0..self.2))
    }
}

fn stream_order(bench: &Bench) -> Verdict {
    let (stream, size) = (bench.stream()?, bench.fitting(MIB));
    let (ballast, mut model) = (Ballast::new(bench, &stream)?, bench.noise(size));
    let (memory, mut reads) = (stream.upload(&model)?, Vec::new());
    // Long and short copies alternate, as a driver may take the short ones by a quicker path.
    let writes = [size - 16, 8, size / 2, 64, 1, size / 3, 200].map(|length| bench.noise(length));
    ballast.queue(&stream)?;
    for (offset, bytes) in writes.iter().enumerate() {
        stream.write(&memory, offset, bytes)?;
        model[offset..][..bytes.len()].copy_from_slice(bytes);
        let length = if offset % 2 == 0 { 256 } else { size };
        reads.push((stream.start_read(&memory, 0..length)?, model[..length].to_vec()));
    }
    stream.finish()?;
    reads.iter().enumerate().try_for_each(|(step, (read, wanted))| {
        let expected =
            format_args!("read {step} to see the writes queued before it, and no others");
        same(expected, wanted, &read.bytes())
    })
}

fn is_complete(event: &Event) -> Result<bool, Stop> {
    match event.poll()? {
        answer @ (0 | 1) => Ok(answer == 1),
        u32::MAX => Err(Stop::fail("event_poll to store 0 or 1", "it stored nothing")),
        other => Err(Stop::fail("event_poll to store 0 or 1", format_args!("it stored {other}"))),
    }
}

/// If `event_record` did not start the work, this runs into the case's time limit.
fn poll_until_complete(event: &Event) -> Verdict {
    while !is_complete(event)? {
        thread::sleep(Duration::from_micros(50));
    }
    Ok(())
}

fn completion(bench: &Bench, wait: &dyn Fn(&Event) -> Verdict) -> Verdict {
    let stream = bench.stream()?;
    let (ballast, memory) = (Ballast::new(bench, &stream)?, stream.device.allocate(SIZE)?);
    for _ in 0..ROUNDS {
        let bytes = bench.noise(SIZE);
        stream.write(&memory, 0, &bytes)?;
        ballast.queue(&stream)?;
        let (read, event) = (stream.start_read(&memory, 0..SIZE)?, stream.record(false)?);
        wait(&event)?;
        same("the work queued before a complete event to be done", &bytes, &read.bytes())?;
        // Later work is no part of the event.
        ballast.queue(&stream)?;
        if !is_complete(&event)? {
            return Err(Stop::fail("a complete event to stay complete", "event_poll stored 0"));
        }
        event.wait()?;
    }
    Ok(stream.finish()?)
}

fn idle_event(bench: &Bench) -> Verdict {
    let stream = bench.stream()?;
    poll_until_complete(&stream.record(false)?)?;
    let event = stream.record(false)?;
    event.wait()?;
    match is_complete(&event)? {
        true => Ok(()),
        false => Err(Stop::fail("an event to be complete after event_wait", "event_poll stored 0")),
    }
}

fn destroyed_early(bench: &Bench) -> Verdict {
    let stream = bench.stream()?;
    let ballast = Ballast::new(bench, &stream)?;
    (0..ROUNDS).try_for_each(|_| {
        ballast.queue(&stream)?;
        (0..16).try_for_each(|count| stream.record(count % 2 == 0).map(drop))?;
        bench.round_trip(&stream, SIZE, "after unfinished events were destroyed")
    })
}

fn timers(bench: &Bench) -> Verdict {
    let stream = bench.stream()?;
    let (ballast, pause) = (Ballast::new(bench, &stream)?, Duration::from_millis(50));
    let began = Instant::now();
    let start = stream.record(true)?;
    ballast.queue(&stream)?;
    let middle = stream.record(true)?;
    middle.wait()?;
    thread::sleep(pause);
    ballast.queue(&stream)?;
    let end = stream.record(true)?;
    end.wait()?;
    let most = began.elapsed();
    let (part, whole) = (optional(middle.since(&start))?, end.since(&start)?);
    // Both limits hold however busy the machine is. The factor of two allows for clocks that
    // disagree, and still tells one unit from the next.
    if whole < pause / 2 || whole > most * 2 || part > whole {
        return Err(Stop::fail(
            format_args!("from {pause:?} to {most:?} between two events, and less to one between"),
            format_args!("event_elapsed, read as nanoseconds, gave {whole:?} and {part:?}"),
        ));
    }
    Ok(())
}

fn stream_wait(bench: &Bench, destroy: bool) -> Verdict {
    let writer = bench.stream()?;
    let (reader, idle) = (writer.device.stream()?, writer.device.stream()?);
    let (ballast, memory) = (Ballast::new(bench, &writer)?, writer.upload(&bench.noise(SIZE))?);
    for _ in 0..ROUNDS {
        let bytes = bench.noise(SIZE);
        ballast.queue(&writer)?;
        writer.write(&memory, 0, &bytes)?;
        let event = writer.record(false)?;
        reader.wait_for(&event)?;
        let _kept = (!destroy).then_some(event);
        // This is likely to take the place of the one that was destroyed, and is soon complete.
        let _next = destroy.then(|| idle.record(false)).transpose()?;
        let expected = "a read after stream_wait to see what another stream wrote before the event";
        same(expected, &bytes, &reader.read(&memory, 0..SIZE)?)?;
    }
    Ok(writer.finish()?)
}

fn harmless_waits(bench: &Bench) -> Verdict {
    let stream = bench.stream()?;
    let (other, ballast) = (stream.device.stream()?, Ballast::new(bench, &stream)?);
    ballast.queue(&stream)?;
    let event = stream.record(false)?;
    stream.wait_for(&event)?;
    bench.round_trip(&stream, SIZE, "after a stream waited for its own event")?;
    other.wait_for(&event)?;
    other.wait_for(&event)?;
    bench.round_trip(&other, SIZE, "after a stream waited twice for a complete event")
}

/// Streams take turns to read one allocation and change part of it, with no wait on the host.
fn relay(bench: &Bench) -> Verdict {
    let device = bench.open()?;
    let streams = (0..5).map(|_| device.stream()).collect::<Result<Vec<_>>>()?;
    let (ballast, mut model) = (Ballast::new(bench, &streams[0])?, bench.noise(SIZE));
    let (memory, mut reads) = (streams[0].upload(&model)?, Vec::new());
    ballast.queue(&streams[0])?;
    let mut baton = streams[0].record(false)?;
    for (turn, stream) in streams.iter().cycle().enumerate().skip(1).take(20) {
        stream.wait_for(&baton)?;
        reads.push((stream.start_read(&memory, 0..SIZE)?, model.clone()));
        let bytes = bench.noise(300);
        stream.write(&memory, turn * 100, &bytes)?;
        model[turn * 100..][..300].copy_from_slice(&bytes);
        baton = stream.record(false)?;
    }
    baton.wait()?;
    reads.iter().enumerate().try_for_each(|(turn, (read, wanted))| {
        same(format_args!("turn {turn} to follow all the turns before it"), wanted, &read.bytes())
    })
}
