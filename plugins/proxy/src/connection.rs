//! One session's requests, in order, and the replies that callers wait for.

use std::collections::HashMap;
use std::mem;
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::mpsc::{self, Receiver, RecvTimeoutError, Sender};
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use parking_lot::Mutex;
use plugbay_api::{Code, Context, Error, Result};

use crate::protocol::{Body, Buffer, Reply, Request};

/// How often a caller that waits looks at its context.
const PATIENCE: Duration = Duration::from_millis(50);
/// Allocations and frees go with the next request, unless there are this many or they free this much.
const MOST_DEFERRED: usize = 1024;
const MOST_DEFERRED_BYTES: u64 = 1 << 20;

/// Carries requests to the other host, and gives its replies to [`Replies`]. Dropping it ends the
/// session.
pub trait Transport: Send + Sync {
    /// Sends a request with this as its `data`. One call comes at a time. If the other host is
    /// gone, the error is [`Replies::wait_for_end`]'s.
    fn send(&self, request: Request, data: &[u8]) -> Result<()>;

    /// The most data that a write should put in one request.
    fn piece(&self) -> usize;

    /// Says that the session may end with work that nobody needs, which a drop must not wait long for.
    fn allow_abandoning(&mut self) {}
}

/// Where a transport puts what it receives.
#[derive(Default)]
pub struct Replies {
    waiting: Mutex<HashMap<u64, Sender<Reply>>>,
    end: OnceLock<Error>,
}

impl Replies {
    /// Hands a whole reply to its caller, if that still waits.
    pub fn deliver(&self, reply: Reply) {
        if let Some(caller) = self.waiting.lock().get(&reply.call) {
            _ = caller.send(reply);
        }
    }

    /// Says that no more will come, and why. Only the first reason counts.
    pub fn end(&self, cause: Error) {
        _ = self.end.set(cause);
        self.waiting.lock().clear();
    }

    /// Whether that has been said.
    pub fn has_ended(&self) -> bool {
        self.end.get().is_some()
    }

    /// Waits for that reason.
    pub fn wait_for_end(&self) -> Error {
        self.end.wait().clone()
    }
}

#[derive(Default)]
struct Deferred {
    allocate: Vec<Buffer>,
    free: Vec<u64>,
    freed_bytes: u64,
}

/// A session with another host. Any thread may use it.
pub struct Connection {
    transport: Box<dyn Transport>,
    replies: Arc<Replies>,
    /// Its lock also keeps requests whole and in order.
    deferred: Mutex<Deferred>,
    last_id: AtomicU64,
}

/// What a call does once its context is cancelled.
#[derive(Clone, Copy, PartialEq)]
enum OnCancel {
    Return,
    /// Its effects must be over when it returns.
    Wait,
}

impl Connection {
    /// `transport` delivers to `replies`.
    pub fn new(transport: impl Transport + 'static, replies: Arc<Replies>) -> Self {
        let (deferred, last_id) = Default::default();
        Self { transport: Box::new(transport), replies, deferred, last_id }
    }

    /// An id that this session has not had.
    pub fn new_id(&self) -> u64 {
        self.last_id.fetch_add(1, Ordering::Relaxed) + 1
    }

    /// Fails once the session has ended.
    pub fn status(&self) -> Result<()> {
        self.replies.end.get().cloned().map_or(Ok(()), Err)
    }

    pub(crate) fn allow_abandoning(&mut self) {
        self.transport.allow_abandoning();
    }

    pub(crate) fn piece(&self) -> usize {
        self.transport.piece()
    }

    /// Sends a request, and waits for no reply.
    pub fn send(&self, request: impl Into<Request>, data: &[u8]) -> Result<()> {
        self.status()?;
        let mut deferred = self.deferred.lock();
        let request = Request {
            allocate: deferred.allocate.clone(),
            free: deferred.free.clone(),
            ..request.into()
        };
        // A request that is refused for its size must not take these with it.
        self.transport.send(request, data).map(|()| drop(mem::take(&mut *deferred)))
    }

    /// Makes a buffer, and gives its id.
    pub(crate) fn allocate(&self, size: u64) -> u64 {
        let id = self.new_id();
        self.defer(|deferred| deferred.allocate.push(Buffer { id, size }));
        id
    }

    /// Frees a buffer or a plan that holds about `size` bytes.
    pub(crate) fn free(&self, id: u64, size: u64) {
        self.defer(|deferred| {
            deferred.free.push(id);
            deferred.freed_bytes = deferred.freed_bytes.saturating_add(size);
        });
    }

    fn defer(&self, add: impl FnOnce(&mut Deferred)) {
        let mut deferred = self.deferred.lock();
        add(&mut deferred);
        let is_due = deferred.allocate.len() + deferred.free.len() >= MOST_DEFERRED
            || deferred.freed_bytes >= MOST_DEFERRED_BYTES;
        drop(deferred);
        if is_due && self.send(Request::default(), &[]).is_err() {
            // The next call says why.
            *self.deferred.lock() = Deferred::default();
        }
    }

    /// Sends a request, and waits for its reply or until `context` is cancelled.
    pub fn call(&self, context: Context<'_>, body: Body, data: &[u8]) -> Result<Reply> {
        self.exchange(context, body, data, OnCancel::Return)
    }

    /// As [`call`](Self::call), but a cancellation is only passed on.
    pub fn call_to_its_end(&self, context: Context<'_>, body: Body, data: &[u8]) -> Result<Reply> {
        self.exchange(context, body, data, OnCancel::Wait)
    }

    fn exchange(
        &self,
        context: Context<'_>,
        body: Body,
        data: &[u8],
        on_cancel: OnCancel,
    ) -> Result<Reply> {
        let (call, (sender, replies)) = (self.new_id(), mpsc::channel());
        // From here on, the end of the session either drops the sender or is seen by `send`.
        self.replies.waiting.lock().insert(call, sender);
        let cancel = if context.check().is_err() { call } else { 0 };
        let outcome = (self.send(Request { call, cancel, ..body.into() }, data))
            .and_then(|()| self.wait(context, call, &replies, on_cancel));
        self.replies.waiting.lock().remove(&call);
        let mut reply = outcome?;
        reply.error.take().map_or(Ok(reply), |error| Err(error.into()))
    }

    fn wait(
        &self,
        context: Context<'_>,
        call: u64,
        replies: &Receiver<Reply>,
        on_cancel: OnCancel,
    ) -> Result<Reply> {
        let mut is_cancelled = false;
        loop {
            match replies.recv_timeout(PATIENCE) {
                Ok(Reply { progress: Some(count), .. }) => context.report_progress(count),
                Ok(reply) => return Ok(reply),
                Err(RecvTimeoutError::Disconnected) => return Err(self.replies.wait_for_end()),
                Err(RecvTimeoutError::Timeout) => {}
            }
            if context.check().is_err() && !mem::replace(&mut is_cancelled, true) {
                self.send(Request { cancel: call, ..Request::default() }, &[])?;
                if on_cancel == OnCancel::Return {
                    return Err(Error::new(Code::Cancelled, "cancelled"));
                }
            }
        }
    }
}

/// The error for a reply that the protocol rules out.
pub(crate) fn unexpected(what: &str) -> Error {
    Error::new(Code::DataLoss, format!("the other host sent {what}; is it the same release?"))
}

/// The same error, for a caller that has no device to lose.
pub(crate) fn without_loss(error: Error) -> Error {
    if error.is_device_lost() { Error::new(error.code(), error.message()) } else { error }
}
