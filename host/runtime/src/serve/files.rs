//! Calls about files, and the readers that they open.

use std::collections::HashMap;
use std::panic::{self, AssertUnwindSafe};
use std::sync::Arc;

use bytes::Bytes;
use parking_lot::Mutex;

use super::payload::no_room;
use super::protocol::{FileCall, Location, MOST_FILE_BYTES, Reply, Slot};
use super::{Calls, Replier};
use crate::fs::Entry;
use crate::plugin::ReadAt;
use crate::{Cancellation, Code, Error, Result};

/// A session's filesystem. Several threads call it at once.
pub(crate) trait FileService: Send + Sync {
    fn call(&self, stop: &Cancellation, call: FileCall, data: Bytes) -> Result<Reply>;
}

/// Does the work of the call with this number, and sends its progress and its reply.
pub(crate) fn answer(
    (calls, call): (&Calls, u64),
    reply: Replier<'_>,
    work: impl FnOnce(&Cancellation) -> Result<Reply>,
) {
    let report = |count| reply(Reply { call, progress: Some(count), ..Reply::default() });
    let work = || calls.during(call, |stop| stop.listening(&report, |stop| work(&stop)));
    let outcome = panic::catch_unwind(AssertUnwindSafe(work));
    reply(reply_to(
        call,
        outcome.unwrap_or_else(|_| Err(Error::new(Code::Internal, "the call panicked"))),
    ));
}

pub(super) fn reply_to(call: u64, outcome: Result<Reply>) -> Reply {
    let failure = |error: Error| Reply { error: Some(error.into()), ..Reply::default() };
    Reply { call, ..outcome.unwrap_or_else(failure) }
}

pub(super) fn entries(entries: impl IntoIterator<Item = Entry>) -> Reply {
    Reply { entries: entries.into_iter().map(Into::into).collect(), ..Reply::default() }
}

pub(super) fn zeros(length: u64) -> Result<Vec<u8>> {
    bytemuck::allocation::try_zeroed_vec(length as usize).map_err(|()| no_room(length))
}

pub(super) fn unknown_file(id: u64) -> Error {
    Error::new(Code::NotFound, format!("this session has no such open file as {id}"))
}

/// Files that are open for reading, by id.
pub(crate) struct Readers {
    open: Mutex<HashMap<u64, Arc<dyn ReadAt>>>,
    most: usize,
}

impl Readers {
    pub(crate) fn new(most: usize) -> Self {
        Self { open: Mutex::default(), most }
    }

    /// Opens, reads or closes a file, and refuses any other call.
    pub(crate) fn call(
        &self,
        stop: &Cancellation,
        call: &FileCall,
        open: impl FnOnce(&Location) -> Result<(Box<dyn ReadAt>, Entry)>,
    ) -> Result<Reply> {
        match (Slot::try_from(call.slot), &call.locations[..], &call.ranges[..]) {
            (Ok(Slot::OpenReader), [location], _) => {
                let (reader, entry) = open(location)?;
                let mut all = self.open.lock();
                if all.len() >= self.most || all.contains_key(&call.file) {
                    drop(all);
                    let message = format!(
                        "a session may have {} files open, each with its own id",
                        self.most
                    );
                    return Err(Error::new(Code::ResourceExhausted, message));
                }
                all.insert(call.file, reader.into());
                Ok(entries([entry]))
            }
            (Ok(Slot::Read), _, [range]) => {
                let reader = self.open.lock().get(&call.file).cloned();
                let reader = reader.ok_or_else(|| unknown_file(call.file))?;
                let mut data = zeros(range.length.min(MOST_FILE_BYTES as u64))?;
                let count = reader.read_at(stop, range.offset, &mut data)?;
                data.truncate(count);
                Ok(Reply { data: data.into(), ..Reply::default() })
            }
            (Ok(Slot::Close), ..) => {
                // It is closed with no lock held.
                let closed = self.open.lock().remove(&call.file);
                drop(closed);
                Ok(Reply::default())
            }
            _ => Err(Error::new(Code::PermissionDenied, "these files can only be read")),
        }
    }
}
