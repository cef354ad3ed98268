//! The server's side of `plugbay.proto`, over any transport: for `plugbay serve`, and for the child
//! that holds an isolated plugin. It is not part of the public API.
//!
//! Nothing in a request is trusted. `buffers` checks every view against its buffer, and ops and
//! models then take the same ways as any user's. Each session has device instances of its own.

mod backlog;
mod buffers;
mod calls;
mod describe;
mod files;
mod ops;
mod payload;
mod plans;
mod plugin_files;
mod session;
mod shares;

use std::panic::{self, AssertUnwindSafe};
use std::sync::{Arc, Weak};

pub use plugbay_proxy::protocol;

pub use self::calls::Calls;
pub(crate) use self::files::{Readers, answer};
use self::protocol::{Reply, Request};
pub use self::session::STACK;
use self::session::Session;
pub use self::shares::Shares;
use crate::device::trim_heap;
use crate::plugin::{Offer, OpenUri, Registry};
use crate::{Code, Error, Result};

/// Sends one reply, whole. Several threads may call it at once.
pub type Replier<'a> = &'a (dyn Fn(Reply) + Sync);

/// What every session of a process has in common.
pub struct Server {
    pub(crate) registry: Arc<Registry>,
    pub(crate) role: Role,
}

pub(crate) enum Role {
    /// For any client that has the token, whose session may have so many bytes of the host's memory
    /// and of a device's.
    Network { shares: Arc<Shares>, most_memory: (u64, u64) },
    /// For the parent process, which is as trusted as this one.
    Child(Arc<Offer>),
}

impl Server {
    /// Serves one session until its requests end. Each has been through [`Calls::admit`]. An error
    /// is one that no reply could carry, and ends the session.
    pub fn serve(
        &self,
        calls: &Calls,
        requests: impl Iterator<Item = Request>,
        reply: Replier<'_>,
    ) -> Result<()> {
        self.serve_with(None, calls, requests, reply)
    }

    /// The same, and a filesystem that the session opens reads URIs through `uris`.
    pub(crate) fn serve_with(
        &self,
        uris: Option<Weak<dyn OpenUri>>,
        calls: &Calls,
        requests: impl Iterator<Item = Request>,
        reply: Replier<'_>,
    ) -> Result<()> {
        let work = || Session::new(self, uris).run(calls, requests, reply);
        let outcome = panic::catch_unwind(AssertUnwindSafe(work));
        trim_heap();
        outcome.unwrap_or_else(|_| Err(Error::new(Code::Internal, "the session panicked")))
    }
}
