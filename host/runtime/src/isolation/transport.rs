//! A session over a socket pair: the parent's with its child, and the child's for reading URIs.

use std::ffi::OsString;
use std::net::Shutdown;
use std::os::unix::net::UnixStream;
use std::sync::{Arc, Weak, mpsc};
use std::thread::{self, JoinHandle};
use std::time::Duration;

use parking_lot::Mutex;
use plugbay_api::Host;
use plugbay_proxy::protocol::{MOST_READ, Reply, Request};
use plugbay_proxy::{Connection, Replies, Transport};

use super::process::Process;
use super::socket;
use crate::plugin::Options;
use crate::{Code, Error, Result};

/// How long a device that is closed may go on with its queued work before it is left to it.
const CLOSING: Duration = Duration::from_secs(2);

/// Starts a session with a child. Its plugin reads URIs as `host` does.
pub(super) fn connect(
    process: &Arc<Process>,
    host: Option<&Host>,
    kinds: Vec<(String, OsString, Options)>,
) -> Result<Connection> {
    let (socket, session) = process.start_session(host, kinds)?;
    let (seen, ended) = (process.fate(), process.fate());
    // After an error such as CUDA's, only another process can use the device.
    let inspect = move |reply: &Reply| {
        if reply.error.as_ref().is_some_and(|error| error.device_lost) {
            seen.retire();
        }
    };
    over(socket, session, inspect, move |error| ended.cause_of_end(&error))
}

/// A session on a connected socket. `kept` lasts as long as it does. `explain` gets what ended it.
pub(crate) fn over(
    socket: Arc<UnixStream>,
    kept: impl Send + Sync + 'static,
    inspect: impl Fn(&Reply) + Send + 'static,
    explain: impl FnOnce(std::io::Error) -> Error + Send + 'static,
) -> Result<Connection> {
    let replies = Arc::new(Replies::default());
    let (writer, received) = (Arc::downgrade(&socket), Arc::clone(&replies));
    let (reading, ended) = mpsc::channel();
    let reader = thread::Builder::new().name("plugbay-replies".into()).spawn(move || {
        let _reading = reading;
        let cause = loop {
            match socket::receive_reply(&socket).inspect(&inspect) {
                Ok(Reply { call: 0, error: Some(error), .. }) => break error.into(),
                Ok(reply) => received.deliver(reply),
                Err(_) if received.has_ended() => return,
                Err(error) => break explain(error),
            }
        };
        // That frees a sender which is waiting for room.
        _ = socket.shutdown(Shutdown::Both);
        received.end(cause);
    })?;
    let (socket, reader) = (writer, Some(reader));
    Ok(Connection::new(
        Socket {
            socket,
            reader,
            ended: ended.into(),
            patience: Duration::MAX,
            replies: Arc::clone(&replies),
            _kept: Box::new(kept),
        },
        replies,
    ))
}

struct Socket {
    /// The reader owns it, so it is closed as soon as the session ends.
    socket: Weak<UnixStream>,
    reader: Option<JoinHandle<()>>,
    /// It is disconnected when the reader ends.
    ended: Mutex<mpsc::Receiver<()>>,
    /// How long a drop waits for that.
    patience: Duration,
    replies: Arc<Replies>,
    _kept: Box<dyn Send + Sync>,
}

impl Transport for Socket {
    fn send(&self, request: Request, data: &[u8]) -> Result<()> {
        let Some(socket) = self.socket.upgrade() else { return Err(self.replies.wait_for_end()) };
        socket::send(&socket, &request, data).map_err(|_| {
            // Half a frame may have gone, so nothing can follow it.
            _ = socket.shutdown(Shutdown::Both);
            drop(socket);
            self.replies.wait_for_end()
        })
    }

    fn piece(&self) -> usize {
        MOST_READ
    }

    fn allow_abandoning(&mut self) {
        self.patience = CLOSING;
    }
}

impl Drop for Socket {
    /// Waits until the other side has let go of all that the session held, as closing a device does.
    fn drop(&mut self) {
        self.replies.end(Error::new(Code::Cancelled, "the session is closed"));
        if let Some(socket) = self.socket.upgrade() {
            _ = socket.shutdown(Shutdown::Write);
            _ = self.ended.get_mut().recv_timeout(self.patience);
            _ = socket.shutdown(Shutdown::Both);
        }
        self.reader.take().map(JoinHandle::join);
    }
}
