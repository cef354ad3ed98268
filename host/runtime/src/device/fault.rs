//! Bad data that a kernel met after its launch had returned.
//!
//! Kernels' fault words are read back behind them, without waiting. Until that read shows a word to
//! be clear, its kernel's results carry the fault, and so does everything computed from them.
//! Words that stayed clear serve later launches as they are, so a steady run uploads none.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use plugbay_api::raw::{PLUGBAY_FAULT_DIVISION, PLUGBAY_FAULT_INDEX, PLUGBAY_FAULT_VALUE};
use smallvec::SmallVec;

use super::event::Event;
use super::staging::Staging;
use super::{Queue, Storage};
use crate::{Code, Error, Result};

/// The most launches that share one array of words.
pub(crate) const MOST_WORDS: usize = 128;

/// One launch that may turn out to have met bad data.
pub(crate) struct Fault {
    /// Orders it among all launches.
    number: u64,
    /// The op, and its device.
    what: Arc<str>,
    words: Readback,
    index: usize,
}

/// An array of words on its way to the host.
#[derive(Clone)]
struct Readback {
    copy: Arc<Staging>,
    read: Arc<Event>,
}

impl Readback {
    /// One of the words that were read, if they have been seen to arrive.
    fn code(&self, index: usize) -> Option<u32> {
        // SAFETY: the read of the words has completed, and nothing else writes them.
        let read = || unsafe { self.copy.address().cast::<u32>().add(index).read_unaligned() };
        self.read.seen_complete().then(read)
    }
}

impl Fault {
    /// [`MOST_WORDS`] zeroed words for kernels on `queue`.
    pub(crate) fn words(queue: &Arc<Queue>) -> Result<Arc<Storage>> {
        queue.collect();
        match queue.take_clear_words() {
            None => Storage::copy_of(queue, &[0; 4 * MOST_WORDS]),
            block => Ok(Storage::of(queue, block, 4 * MOST_WORDS)),
        }
    }

    /// On a device with streams, follows the launches that were given the first of `words`: one for
    /// each label, of which there is at least one.
    pub(crate) fn watch<'a>(
        words: Arc<Storage>,
        labels: impl ExactSizeIterator<Item = &'a Arc<str>>,
    ) -> Result<SmallVec<[Arc<Self>; 1]>> {
        static LAUNCHES: AtomicU64 = AtomicU64::new(0);
        let count = labels.len();
        let (copy, read) = words.start_read(0, 4 * count)?;
        let first = LAUNCHES.fetch_add(count as u64, Ordering::Relaxed);
        let readback = Readback { copy, read };
        let fault = |(index, what): (usize, &Arc<str>)| {
            let (number, what, words) = (first + index as u64, Arc::clone(what), readback.clone());
            Arc::new(Self { number, what, words, index })
        };
        let faults = labels.enumerate().map(fault).collect();
        recycle(words, readback, count);
        Ok(faults)
    }

    /// On a synchronous device, the first of `count` words that is set, and its error.
    pub(crate) fn find(words: &Storage, count: usize) -> Result<Option<(usize, Error)>> {
        let mut codes = [0_u32; MOST_WORDS];
        words.read(0, bytemuck::cast_slice_mut(&mut codes[..count]))?;
        Ok((0..count).find_map(|index| Some((index, interpret(codes[index]).err()?))))
    }

    fn code(&self) -> Option<u32> {
        self.words.code(self.index)
    }
}

/// Gives `words` back to their queue once the first `count` have been read.
fn recycle(words: Arc<Storage>, readback: Readback, count: usize) {
    let (queue, read) = (Arc::clone(&words.queue), Arc::clone(&readback.read));
    let Some(block) = words.into_block() else { return };
    // A queue that its own fence kept alive would never be dropped.
    let owner = Arc::downgrade(&queue);
    let are_clear = move || (0..count).all(|index| readback.code(index) == Some(0));
    queue.after(&read, move || match owner.upgrade() {
        Some(queue) if are_clear() => queue.return_clear_words(block),
        Some(queue) => queue.return_block(block),
        None => drop(block),
    });
}

fn interpret(code: u32) -> Result<()> {
    Err(match code {
        0 => return Ok(()),
        PLUGBAY_FAULT_INDEX => Error::new(Code::OutOfRange, "an index is out of range"),
        PLUGBAY_FAULT_DIVISION => Error::invalid("integer division by zero"),
        PLUGBAY_FAULT_VALUE => Error::invalid("an input holds a value that the op does not take"),
        _ => Error::invalid(format!("the kernel met bad data (fault {code})")),
    })
}

/// The launches that a value depends on and that are not known to be sound, earliest first.
#[derive(Clone, Default)]
pub(crate) struct Faults(SmallVec<[Arc<Fault>; 1]>);

impl Faults {
    pub(crate) fn add(&mut self, fault: Arc<Fault>) {
        self.0.push(fault);
    }

    /// Adds the faults of `other`, and forgets those that are clear, and those that come after one
    /// that has spoilt the value. So the list is no longer than the work in flight.
    pub(crate) fn extend(&mut self, other: &Self) {
        self.0.extend(other.0.iter().cloned());
        self.0.retain(|fault| fault.code() != Some(0));
        self.0.sort_by_key(|fault| fault.number);
        self.0.dedup_by_key(|fault| fault.number);
        if let Some(spoilt) =
            self.0.iter().position(|fault| fault.code().is_some_and(|code| code != 0))
        {
            self.0.truncate(spoilt + 1);
        }
    }

    /// Waits for each word, and reports the first that is set.
    pub(super) fn check(&self) -> Result<()> {
        self.0.iter().try_for_each(|fault| {
            fault.words.read.wait()?;
            interpret(fault.code().unwrap_or(0)).map_err(|error| error.context(&fault.what))
        })
    }
}
