//! Joins one gRPC stream to the thread that serves its session.

use std::convert::Infallible;
use std::net::SocketAddr;
use std::sync::{Arc, Mutex, PoisonError, mpsc as blocking};
use std::thread;

use futures_util::{Stream, stream};
use plugbay::Error;
use plugbay::serve::{Calls, STACK};
use plugbay_proxy::protocol::{HEARTBEAT, MOST_MESSAGE, Reply, Request};
use prost::Message;
use tokio::sync::{OwnedSemaphorePermit, Semaphore, mpsc, oneshot};
use tokio::time;
use tonic::{Code, Status, Streaming};

use super::service::Service;

/// About the most memory that requests take while they wait their turn.
const MOST_WAITING: usize = 32 << 20;
/// Small enough that a slow network shows the client some sign of life each second.
const REPLY_PIECE: usize = 128 << 10;
const MOST_UNSENT: usize = 32;

type Outbox = mpsc::Sender<Result<Reply, Status>>;
type Queue = blocking::Sender<(Request, OwnedSemaphorePermit)>;

pub fn status(error: &Error) -> Status {
    Status::new(Code::from_i32(error.code() as i32), error.message())
}

/// Gives the session's replies. They end once all that it held is freed.
pub fn start(
    service: Arc<Service>,
    seat: Option<OwnedSemaphorePermit>,
    client: SocketAddr,
    inbound: Streaming<Request>,
) -> Result<impl Stream<Item = Result<Reply, Status>>, Status> {
    let ((queue, waiting), (outbox, mut unsent)) =
        (blocking::channel(), mpsc::channel(MOST_UNSENT));
    let (calls, (done, finished)) = (Arc::new(Calls::default()), oneshot::channel());
    let (own_calls, replies) = (Arc::clone(&calls), Mutex::new(outbox.clone()));
    let serve = move || {
        tracing::info!("{client} starts a session");
        let reply = |reply| send(&replies.lock().unwrap_or_else(PoisonError::into_inner), reply);
        let requests = waiting.into_iter().map(|(request, _room)| request);
        let outcome = service.server.serve(&own_calls, requests, &reply);
        drop(seat);
        tracing::info!("the session of {client} has ended, and all that it held is freed");
        _ = done.send(outcome.map_err(|error| status(&error)));
    };
    let started =
        thread::Builder::new().name("plugbay-session".into()).stack_size(STACK).spawn(serve);
    started.map_err(|error| status(&Error::from(error).context("cannot start a session")))?;
    tokio::spawn(async move {
        let outcome = tokio::select! {
            Err(status) = receive(inbound, queue, &calls) => Err(status),
            outcome = finished => outcome.unwrap_or(Ok(())),
            () = outbox.closed() => Ok(()),
            never = beat(&outbox) => match never {},
        };
        calls.end();
        if let Err(status) = outcome {
            _ = outbox.send(Err(status)).await;
        }
    });
    Ok(stream::poll_fn(move |waker| unsent.poll_recv(waker)))
}

/// Passes requests on until they end. Those that are waiting by then are still served.
async fn receive(
    mut inbound: Streaming<Request>,
    queue: Queue,
    calls: &Calls,
) -> Result<(), Status> {
    let room = Arc::new(Semaphore::new(MOST_WAITING));
    while let Some(request) = inbound.message().await.map_err(explained)? {
        calls.admit(&request);
        let fields = request.encoded_len() - request.data.len();
        let weight = (size_of::<Request>() + 50 * fields + request.data.len()).min(MOST_WAITING);
        let place = Arc::clone(&room).acquire_many_owned(weight as u32).await;
        if queue.send((request, place.expect("it is never closed"))).is_err() {
            break;
        }
    }
    Ok(())
}

fn explained(status: Status) -> Status {
    if status.code() != Code::OutOfRange {
        return status;
    }
    let message = format!("a request may have {MOST_MESSAGE} bytes; send its data in pieces");
    Status::resource_exhausted(message)
}

async fn beat(outbox: &Outbox) -> Infallible {
    loop {
        time::sleep(HEARTBEAT).await;
        _ = outbox.try_send(Ok(Reply::default()));
    }
}

/// If the client is gone, there is nobody to tell.
fn send(outbox: &Outbox, mut reply: Reply) {
    while reply.data.len() > REPLY_PIECE {
        let (data, more) = (reply.data.split_to(REPLY_PIECE), reply.data.len() as u64);
        _ = outbox.blocking_send(Ok(Reply { call: reply.call, data, more, ..Reply::default() }));
    }
    _ = outbox.blocking_send(Ok(reply));
}
