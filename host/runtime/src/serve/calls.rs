//! The calls of one session that have arrived, so that each can be cancelled while it waits or runs.

use std::collections::HashMap;

use parking_lot::Mutex;

use super::protocol::Request;
use crate::{Cancellation, Result};

/// Shared by the transport that receives a session's requests and the thread that handles them.
#[derive(Default)]
pub struct Calls {
    session: Cancellation,
    each: Mutex<HashMap<u64, Cancellation>>,
}

impl Calls {
    /// To be called as a request arrives, before it waits its turn.
    pub fn admit(&self, request: &Request) {
        let mut each = self.each.lock();
        if request.call != 0 && request.more == 0 {
            each.insert(request.call, self.session.child());
        }
        each.get(&request.cancel).inspect(|flag| flag.cancel());
    }

    /// Stops all the session's work, since its client is gone.
    pub fn end(&self) {
        self.session.cancel();
    }

    pub(super) fn check(&self) -> Result<()> {
        self.session.check()
    }

    /// Does a call's work under its flag.
    pub(super) fn during<T>(&self, call: u64, work: impl FnOnce(&Cancellation) -> T) -> T {
        let own = (call != 0).then(|| self.each.lock().get(&call).cloned()).flatten();
        let _done = scopeguard::guard((), |()| drop(self.each.lock().remove(&call)));
        let stop = own.as_ref().unwrap_or(&self.session);
        stop.note_caller();
        work(stop)
    }
}
