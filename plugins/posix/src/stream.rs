//! Pipes and character devices: read in order, and waited for in steps that can be cancelled.

use std::fs::File;
use std::sync::Mutex;

use plugbay_api::fs::Reader;
use plugbay_api::{Context, Result};
use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::io::Errno;

use crate::failure::{Explain, wrong_kind};

const STEP: Timespec = Timespec { tv_sec: 0, tv_nsec: 100_000_000 };

/// Returns once `file` is ready for `event`, or its other end has gone.
pub(crate) fn wait(context: Context<'_>, file: &File, event: PollFlags) -> Result<()> {
    loop {
        context.check()?;
        match poll(&mut [PollFd::new(file, event)], Some(&STEP)) {
            Ok(0) | Err(Errno::INTR) => {}
            result => return result.map(drop).explain(),
        }
    }
}

pub(crate) struct StreamReader {
    file: File,
    /// How much has been read, and whether the end was seen. Nobody ever waits for this lock, so a
    /// fork cannot hang on it.
    progress: Mutex<(u64, bool)>,
}

impl StreamReader {
    pub(crate) fn new(file: File) -> Self {
        Self { file, progress: Mutex::default() }
    }
}

impl Reader for StreamReader {
    fn read_at(&self, context: Context<'_>, offset: u64, buffer: &mut [u8]) -> Result<usize> {
        let out_of_order =
            || wrong_kind("a pipe or device can only be read in order; copy it to a file first");
        let mut progress = self.progress.try_lock().map_err(|_| out_of_order())?;
        let (position, ended) = *progress;
        if ended && offset >= position {
            return Ok(0);
        }
        if offset != position {
            return Err(out_of_order());
        }
        loop {
            // A named pipe that has had no writer yet would read as empty.
            wait(context, &self.file, PollFlags::IN)?;
            match rustix::io::read(&self.file, &mut *buffer) {
                Err(Errno::AGAIN | Errno::INTR) => {}
                result => {
                    let count = result.explain()?;
                    *progress = (position + count as u64, count == 0);
                    return Ok(count);
                }
            }
        }
    }
}
