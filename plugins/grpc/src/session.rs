//! One session with a server: a connection, a stream, and the thread that drives them.

use std::sync::Arc;
use std::thread::{self, JoinHandle};
use std::time::Duration;

use bytes::Bytes;
use futures_util::stream;
use http::uri::PathAndQuery;
use plugbay_api::{Code, Error, Result};
use plugbay_proxy::protocol::{HEARTBEAT, METHOD, PIECE, Reply, Request, check_size};
use plugbay_proxy::{Connection, Replies, Transport};
use prost::Message;
use tokio::sync::{mpsc, oneshot};
use tokio::time::{self, MissedTickBehavior};
use tonic::client::Grpc;
use tonic::{Status, Streaming};
use tonic_prost::ProstCodec;

use crate::server::Server;

/// So many heartbeats in a row may fail to come.
const MOST_SILENT: u32 = 5;
const CONNECTING: Duration = Duration::from_secs(10);
/// How long the server is given to say that it has freed a session that is closed.
const CLOSING: Duration = Duration::from_secs(2);
/// How many requests may wait to be sent. Each has at most a piece of data.
const MOST_WAITING: usize = 64;
/// The most bytes of a reply, which only a huge listing comes near.
const MOST_REPLY: usize = 256 << 20;

/// Requests queue while it connects, and the first call says why that failed.
pub fn start(server: Server) -> Result<Connection> {
    let ((requests, queue), (open, closed)) =
        (mpsc::channel(MOST_WAITING), oneshot::channel::<()>());
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
    let replies = Arc::new(Replies::default());
    let received = Arc::clone(&replies);
    let thread = thread::Builder::new().name("plugbay-grpc".into()).spawn(move || {
        plugbay_remote::sigpipe::block();
        // Callers must hear of the end even after a panic.
        let end = End(received);
        runtime.block_on(async {
            tokio::select! {
                cause = converse(&server, queue, &end.0) => end.0.end(cause),
                () = async { _ = closed.await; time::sleep(CLOSING).await } => {}
            }
        });
        // A name may still be being looked up.
        runtime.shutdown_background();
    })?;
    let stream = Stream {
        live: Some(Live { requests, _open: open, thread }),
        replies: Arc::clone(&replies),
    };
    Ok(Connection::new(stream, replies))
}

struct End(Arc<Replies>);

impl Drop for End {
    fn drop(&mut self) {
        self.0.end(Error::new(Code::Unavailable, "the session has ended"));
    }
}

struct Stream {
    live: Option<Live>,
    replies: Arc<Replies>,
}

struct Live {
    requests: mpsc::Sender<Request>,
    _open: oneshot::Sender<()>,
    thread: JoinHandle<()>,
}

impl Transport for Stream {
    fn send(&self, request: Request, mut data: &[u8]) -> Result<()> {
        check_size(request.encoded_len() + size_of::<u64>(), 0)?;
        let requests = &self.live.as_ref().expect("only drop takes it").requests;
        let send =
            |request| requests.blocking_send(request).map_err(|_| self.replies.wait_for_end());
        while let Some((piece, rest @ [_, ..])) = data.split_at_checked(PIECE) {
            let (piece, more) = (Bytes::copy_from_slice(piece), rest.len() as u64);
            send(Request { data: piece, more, ..Request::default() })?;
            data = rest;
        }
        send(Request { data: Bytes::copy_from_slice(data), ..request })
    }

    fn piece(&self) -> usize {
        PIECE
    }
}

impl Drop for Stream {
    fn drop(&mut self) {
        // The other fields go first, which ends the requests.
        let thread = self.live.take().map(|live| live.thread);
        thread.map(JoinHandle::join);
    }
}

/// Gives why the session ended.
async fn converse(server: &Server, queue: mpsc::Receiver<Request>, replies: &Replies) -> Error {
    let mut inbound = match time::timeout(CONNECTING, open(server, queue)).await {
        Ok(Ok(inbound)) => inbound,
        Ok(Err(error)) => return error,
        Err(_) => return unreachable(server, &format!("nothing answered in {CONNECTING:?}")),
    };
    // Ticks are counted, so that time in which this process was stopped is not held against the server.
    let mut ticks = time::interval_at(time::Instant::now() + HEARTBEAT, HEARTBEAT);
    ticks.set_missed_tick_behavior(MissedTickBehavior::Delay);
    let (mut silent, mut pieces) = (0, Vec::new());
    while silent <= MOST_SILENT {
        let mut reply = tokio::select! {
            biased;
            message = inbound.message() => match message {
                Ok(Some(reply)) => reply,
                Ok(None) => return gone("it ended the session"),
                Err(status) => return said(&status).unwrap_or_else(|| gone(&root_cause(&status))),
            },
            _ = ticks.tick() => {
                silent += 1;
                continue;
            }
        };
        silent = 0;
        if reply.more > 0 || (reply.call != 0 && !pieces.is_empty()) {
            let needed = reply.data.len().saturating_add(reply.more as usize);
            if needed > MOST_REPLY - pieces.len() || pieces.try_reserve_exact(needed).is_err() {
                return Error::new(
                    Code::ResourceExhausted,
                    "there is no room for the server's reply",
                );
            }
            pieces.extend_from_slice(&reply.data);
            if reply.more > 0 {
                continue;
            }
            reply.data = std::mem::take(&mut pieces).into();
        }
        replies.deliver(reply);
    }
    gone(&format!("it has said nothing for {:?}", HEARTBEAT * MOST_SILENT))
}

async fn open(server: &Server, mut queue: mpsc::Receiver<Request>) -> Result<Streaming<Reply>> {
    let fail = |error: tonic::transport::Error| unreachable(server, &root_cause(&error));
    let channel = server.endpoint.connect().await.map_err(fail)?;
    let mut client = Grpc::new(channel).max_decoding_message_size(MOST_REPLY);
    client.ready().await.map_err(fail)?;
    let mut request = tonic::Request::new(stream::poll_fn(move |waker| queue.poll_recv(waker)));
    request.metadata_mut().insert("authorization", server.authorization.clone());
    let (path, codec) = (PathAndQuery::from_static(METHOD), ProstCodec::default());
    let response = client.streaming(request, path, codec).await;
    let fail = |status| said(&status).unwrap_or_else(|| unreachable(server, &root_cause(&status)));
    response.map(tonic::Response::into_inner).map_err(fail)
}

/// The error that the server sent, unless the status stands for one of the connection's.
fn said(status: &Status) -> Option<Error> {
    let is_sent = std::error::Error::source(status).is_none();
    is_sent.then(|| {
        Error::new((status.code() as u32).into(), format!("the server says: {}", status.message()))
    })
}

fn gone(cause: &str) -> Error {
    let message = format!("the server is gone ({cause}), with all that this session had there");
    Error::new(Code::Unavailable, message)
}

fn unreachable(server: &Server, cause: &str) -> Error {
    let remedy = match (server.is_loopback, server.has_tls) {
        _ if cause.contains("certificate") => "give its certificate's issuer as the option grpc.ca",
        _ if cause.contains("refused") => "is `plugbay serve` running there?",
        (true, true) => "if it has no TLS, set the option grpc.tls=false",
        (true, false) => "if it has TLS, set the option grpc.ca",
        (false, _) => "is `plugbay serve` running there, with TLS?",
    };
    Error::new(Code::Unavailable, format!("cannot reach the server: {cause}; {remedy}"))
}

/// tonic's own errors say only "transport error".
pub fn root_cause(error: &(dyn std::error::Error + 'static)) -> String {
    let causes = std::iter::successors(Some(error), |error| error.source());
    causes.last().unwrap_or(error).to_string()
}
