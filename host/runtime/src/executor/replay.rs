//! Has a device record a schedule's launches, and then replay them in place of each run's.
//!
//! A recording keeps addresses. So it has memory of its own for every base, one run uses it at a time,
//! and that run copies its inputs in and its results out.

use std::sync::Arc;
use std::sync::atomic::{AtomicU8, Ordering};

use super::schedule::{Memory, Schedule};
use crate::device::{Recording, RecordingSlot, Storage};
use crate::{Error, Result};

/// A device copies about this many bytes in a fraction of the time that a launch takes the host.
const BYTES_PER_LAUNCH: usize = 256 << 10;

/// The schedule has not run yet. Recording costs many runs' worth, so it waits for another.
const NEW: u8 = 0;
const FREE: u8 = 1;
/// A run is using it, or it has failed and is never tried again.
const TAKEN: u8 = 2;

pub(super) struct Replay {
    state: AtomicU8,
    slot: Arc<RecordingSlot>,
    /// The bases to copy in, and those to copy out.
    ends: [Vec<usize>; 2],
}

impl Replay {
    /// `None` unless the device records, and would gain by it.
    pub(super) fn new(schedule: &Schedule, launches: usize) -> Option<Self> {
        let per_copy = schedule.queue.instance.recorder?.launches_per_copy;
        let ends = schedule.ends();
        let copies = ends.iter().flatten();
        let bytes = copies.clone().fold(0, |sum, &base| schedule.sizes[base].saturating_add(sum));
        let gains = launches as u64 >= per_copy.saturating_mul(copies.count() as u64).max(1)
            && (per_copy == 0 || bytes / BYTES_PER_LAUNCH <= launches);
        gains.then(|| Self { state: NEW.into(), slot: RecordingSlot::new(&schedule.queue), ends })
    }

    /// Queues a run, unless it says that the caller must. Then it has written nothing of the caller's.
    ///
    /// # Safety
    /// `memory` gives each base that is copied, ready on the schedule's queue and kept for its work.
    pub(super) unsafe fn run<'a>(
        &self,
        schedule: &Schedule,
        memory: impl Fn(usize) -> Option<Memory<'a>>,
    ) -> Result<bool> {
        let next = |state| (state != TAKEN).then_some(state + 1);
        if self.state.fetch_update(Ordering::Acquire, Ordering::Relaxed, next) != Ok(FREE) {
            return Ok(false);
        }
        let mut recording =
            match self.slot.take().map_or_else(|| record(schedule), |it| Ok(Some(it))) {
                Ok(Some(recording)) => recording,
                Ok(None) => {
                    self.state.store(FREE, Ordering::Release);
                    return Ok(false);
                }
                Err(error) => return give_up(error),
            };
        let ([ins, outs], sizes) = (&self.ends, &schedule.sizes);
        let given = |base| memory(base).expect("the caller gives each base that is copied");
        // SAFETY: the caller's promise. This run alone has the recording, whose memory is on that queue.
        unsafe {
            let copy_in = |&base: &usize| {
                let (storage, start) = given(base);
                recording.memory[base].copy_from(0, (storage, start), sizes[base])
            };
            if let Err(error) = ins.iter().try_for_each(copy_in).and_then(|()| recording.replay()) {
                return give_up(error);
            }
            for &base in outs {
                let (storage, start) = given(base);
                storage.copy_from(start, (&recording.memory[base], 0), sizes[base]).inspect_err(
                    |_| {
                        self.state.store(FREE, Ordering::Release);
                    },
                )?;
            }
        }
        self.slot.put(recording);
        self.state.store(FREE, Ordering::Release);
        Ok(true)
    }
}

/// `None` while the stream's other recordings leave no room for it.
fn record(schedule: &Schedule) -> Result<Option<Recording>> {
    let (queue, sizes) = (&schedule.queue, schedule.sizes.iter());
    if !queue
        .can_keep_recording(sizes.clone().fold(0, |sum, &size| (size as u64).saturating_add(sum)))
    {
        return Ok(None);
    }
    let memory = sizes.map(|&size| Storage::new(queue, size)).collect::<Result<_>>()?;
    Recording::new(queue, memory, |capture, memory| schedule.record(capture, memory)).map(Some)
}

fn give_up(error: Error) -> Result<bool> {
    if error.is_device_lost() {
        return Err(error);
    }
    tracing::debug!(target: "plugbay::replay", "kernels are launched one by one, and not replayed: {error}");
    Ok(false)
}
