//! Bad data that a kernel met after its launch had returned.
//!
//! A kernel's fault word is read back behind it, without waiting. Until that read shows the word to
//! be clear, the kernel's results carry the fault, and so does everything computed from them.
//! A word that stayed clear serves a later launch as it is, so a steady run uploads none.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use plugbay_api::raw::{PLUGBAY_FAULT_DIVISION, PLUGBAY_FAULT_INDEX, PLUGBAY_FAULT_VALUE};
use smallvec::SmallVec;

use super::event::Event;
use super::staging::Staging;
use super::{Queue, Storage};
use crate::{Code, Error, Result};

/// One launch that may turn out to have met bad data.
pub(crate) struct Fault {
    /// Orders it among all launches.
    number: u64,
    /// The op, and its device.
    what: Arc<str>,
    word: Arc<Staging>,
    read: Arc<Event>,
}

impl Fault {
    /// A zeroed word for a kernel on `queue`.
    pub(crate) fn word(queue: &Arc<Queue>) -> Result<Arc<Storage>> {
        queue.collect();
        match queue.take_clear_word() {
            None => Storage::copy_of(queue, &[0; 4]),
            block => Ok(Storage::of(queue, block, 4)),
        }
    }

    /// Follows the launch that was given `word`. On a synchronous device, fails at once.
    pub(crate) fn watch(word: Arc<Storage>, what: &Arc<str>) -> Result<Option<Arc<Self>>> {
        if word.queue.instance.has_streams() {
            let (copy, read) = word.start_read(0, 4)?;
            static LAUNCHES: AtomicU64 = AtomicU64::new(0);
            let number = LAUNCHES.fetch_add(1, Ordering::Relaxed);
            let fault = Arc::new(Self { number, what: Arc::clone(what), word: copy, read });
            fault.recycle(word);
            return Ok(Some(fault));
        }
        let mut code = [0; 4];
        word.read(0, &mut code)?;
        interpret(u32::from_le_bytes(code)).map(|()| None)
    }

    /// Gives `word` back to its queue once it has been read.
    fn recycle(self: &Arc<Self>, word: Arc<Storage>) {
        let queue = Arc::clone(&word.queue);
        let Some(block) = word.into_block() else { return };
        // A queue that its own fence kept alive would never be dropped.
        let (fault, owner) = (Arc::clone(self), Arc::downgrade(&queue));
        queue.after(&self.read, move || match owner.upgrade() {
            Some(queue) if fault.code() == Some(0) => queue.return_clear_word(block),
            Some(queue) => queue.return_block(block),
            None => drop(block),
        });
    }

    /// The word, if it has been seen to arrive.
    fn code(&self) -> Option<u32> {
        // SAFETY: the read of these four bytes has completed, and nothing else writes them.
        self.read
            .seen_complete()
            .then(|| unsafe { self.word.address().cast::<u32>().read_unaligned() })
    }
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
    pub(super) fn extend(&mut self, other: &Self) {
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
            fault.read.wait()?;
            interpret(fault.code().unwrap_or(0)).map_err(|error| error.context(&fault.what))
        })
    }
}
