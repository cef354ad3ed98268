//! Bad data that a kernel met after its launch had returned.
//!
//! A kernel's fault word is read back behind it, without waiting. Until that read shows the word to
//! be clear, the kernel's results carry the fault, and so does everything computed from them.

use std::sync::Arc;

use plugbay_api::raw::{PLUGBAY_FAULT_DIVISION, PLUGBAY_FAULT_INDEX, PLUGBAY_FAULT_VALUE};
use smallvec::SmallVec;

use super::event::Event;
use super::staging::Staging;
use super::{Queue, Storage};
use crate::{Code, Error, Result};

/// One launch that may turn out to have met bad data.
pub(crate) struct Fault {
    /// The op, and its device.
    what: Arc<str>,
    word: Arc<Staging>,
    read: Arc<Event>,
}

impl Fault {
    /// A zeroed word for a kernel on `queue`.
    pub(crate) fn word(queue: &Arc<Queue>) -> Result<Arc<Storage>> {
        Storage::copy_of(queue, &[0; 4])
    }

    /// Follows the launch that was given `word`. On a synchronous device, fails at once.
    pub(crate) fn watch(word: &Storage, what: &Arc<str>) -> Result<Option<Arc<Self>>> {
        if word.queue.instance.has_streams() {
            let (word, read) = word.start_read(0, 4)?;
            return Ok(Some(Arc::new(Self { what: Arc::clone(what), word, read })));
        }
        let mut code = [0; 4];
        word.read(0, &mut code)?;
        interpret(u32::from_le_bytes(code)).map(|()| None)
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
    /// Adds a fault, unless it is clear or an earlier one has already spoilt the value.
    pub(crate) fn add(&mut self, fault: &Arc<Fault>) {
        let covered = |known: &Arc<Fault>| {
            Arc::ptr_eq(known, fault) || known.code().is_some_and(|code| code != 0)
        };
        if fault.code() != Some(0) && !self.0.iter().any(covered) {
            self.0.push(Arc::clone(fault));
        }
    }

    pub(super) fn extend(&mut self, other: &Self) {
        other.0.iter().for_each(|fault| self.add(fault));
    }

    /// Waits for each word, and reports the first that is set.
    pub(super) fn check(&self) -> Result<()> {
        self.0.iter().try_for_each(|fault| {
            fault.read.wait()?;
            interpret(fault.code().unwrap_or(0)).map_err(|error| error.context(&fault.what))
        })
    }
}
