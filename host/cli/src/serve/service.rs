//! The gRPC service: who may start a session, and how its messages are decoded.

use std::convert::Infallible;
use std::sync::Arc;
use std::sync::atomic::Ordering;

use bytes::Buf;
use plugbay::serve::Server;
use plugbay_proxy::protocol::{METHOD, MOST_MESSAGE, Reply, Request};
use subtle::ConstantTimeEq;
use tokio::sync::{OwnedSemaphorePermit, Semaphore};
use tonic::Status;
use tonic::body::Body;
use tonic::codec::{Codec, DecodeBuf, Decoder};
use tonic::server::Grpc;
use tonic_prost::ProstEncoder;

use super::listener::Client;
use super::session;

pub struct Service {
    pub server: Server,
    /// The header that a client must send.
    pub authorization: String,
    /// A permit for each further session.
    pub seats: Arc<Semaphore>,
}

impl Service {
    /// Nothing of a request's body is decoded before this.
    fn admit(
        &self,
        request: &http::Request<Body>,
        client: &Client,
    ) -> Result<OwnedSemaphorePermit, Status> {
        let sent = request.headers().get("authorization").map_or(&[][..], |it| it.as_bytes());
        if !bool::from(sent.ct_eq(self.authorization.as_bytes())) {
            let message = "the token is wrong or missing; use the address that the server printed";
            return Err(Status::unauthenticated(message));
        }
        client.is_authenticated.store(true, Ordering::Relaxed);
        if request.uri().path() != METHOD {
            return Err(Status::unimplemented(format!("the only method is {METHOD}")));
        }
        Arc::clone(&self.seats).try_acquire_owned().map_err(|_| {
            Status::resource_exhausted(
                "it has all the sessions that its --sessions allows; try later",
            )
        })
    }
}

pub async fn answer(
    service: Arc<Service>,
    request: http::Request<Body>,
) -> Result<http::Response<Body>, Infallible> {
    let client = request.extensions().get::<Client>().expect("the listener adds it").clone();
    let mut seat = match service.admit(&request, &client) {
        Ok(seat) => Some(seat),
        Err(status) => {
            tracing::info!("{} is refused: {}", client.address, status.message());
            return Ok(status.into_http());
        }
    };
    let start = tower::service_fn(move |request: tonic::Request<_>| {
        let started =
            session::start(Arc::clone(&service), seat.take(), client.address, request.into_inner());
        std::future::ready(started.map(tonic::Response::new))
    });
    Ok(Grpc::new(Untrusted).max_decoding_message_size(MOST_MESSAGE).streaming(start, request).await)
}

/// Protocol buffers, with the limits on what a client may send.
struct Untrusted;

impl Codec for Untrusted {
    type Encode = Reply;
    type Decode = Request;
    type Encoder = ProstEncoder<Reply>;
    type Decoder = Self;

    fn encoder(&mut self) -> Self::Encoder {
        ProstEncoder::default()
    }

    fn decoder(&mut self) -> Self {
        Self
    }
}

impl Decoder for Untrusted {
    type Item = Request;
    type Error = Status;

    fn decode(&mut self, source: &mut DecodeBuf<'_>) -> Result<Option<Request>, Status> {
        let request = Request::from_untrusted(source.copy_to_bytes(source.remaining()));
        request.map(Some).map_err(|error| session::status(&error))
    }
}
