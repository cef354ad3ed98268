//! Accepts connections, and closes those that do not soon show the token.

use std::io::{self, IoSlice};
use std::net::SocketAddr;
use std::pin::Pin;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::task::{Context, Poll};
use std::time::Duration;

use futures_util::{Stream, stream};
use tokio::io::{AsyncRead, AsyncWrite, ReadBuf};
use tokio::net::{TcpListener, TcpStream};
use tokio::time::{self, Sleep};
use tonic::transport::server::Connected;

const TIME_TO_AUTHENTICATE: Duration = Duration::from_secs(10);
/// After a failure to accept, as when no descriptor is free.
const PAUSE: Duration = Duration::from_millis(100);

/// What a request knows of its connection.
#[derive(Clone)]
pub struct Client {
    pub address: SocketAddr,
    pub is_authenticated: Arc<AtomicBool>,
}

pub struct Socket {
    stream: TcpStream,
    client: Client,
    deadline: Pin<Box<Sleep>>,
}

pub fn accept(socket: std::net::TcpListener) -> io::Result<impl Stream<Item = io::Result<Socket>>> {
    socket.set_nonblocking(true)?;
    Ok(stream::unfold(TcpListener::from_std(socket)?, async |listener| {
        let accepted = listener.accept().await.and_then(|(stream, address)| {
            stream.set_nodelay(true)?;
            let client = Client { address, is_authenticated: Arc::default() };
            Ok(Socket { stream, client, deadline: Box::pin(time::sleep(TIME_TO_AUTHENTICATE)) })
        });
        if accepted.is_err() {
            time::sleep(PAUSE).await;
        }
        Some((accepted, listener))
    }))
}

impl Socket {
    fn stream(&mut self, waker: &mut Context<'_>) -> io::Result<Pin<&mut TcpStream>> {
        let is_known = self.client.is_authenticated.load(Ordering::Relaxed);
        if !is_known && self.deadline.as_mut().poll(waker).is_ready() {
            return Err(io::ErrorKind::TimedOut.into());
        }
        Ok(Pin::new(&mut self.stream))
    }
}

impl Connected for Socket {
    type ConnectInfo = Client;

    fn connect_info(&self) -> Client {
        self.client.clone()
    }
}

impl AsyncRead for Socket {
    fn poll_read(
        self: Pin<&mut Self>,
        waker: &mut Context<'_>,
        buffer: &mut ReadBuf<'_>,
    ) -> Poll<io::Result<()>> {
        self.get_mut().stream(waker)?.poll_read(waker, buffer)
    }
}

impl AsyncWrite for Socket {
    fn poll_write(
        self: Pin<&mut Self>,
        waker: &mut Context<'_>,
        bytes: &[u8],
    ) -> Poll<io::Result<usize>> {
        self.poll_write_vectored(waker, &[IoSlice::new(bytes)])
    }

    fn poll_write_vectored(
        self: Pin<&mut Self>,
        waker: &mut Context<'_>,
        parts: &[IoSlice<'_>],
    ) -> Poll<io::Result<usize>> {
        self.get_mut().stream(waker)?.poll_write_vectored(waker, parts)
    }

    fn is_write_vectored(&self) -> bool {
        true
    }

    fn poll_flush(self: Pin<&mut Self>, _: &mut Context<'_>) -> Poll<io::Result<()>> {
        Poll::Ready(Ok(()))
    }

    fn poll_shutdown(self: Pin<&mut Self>, waker: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.get_mut().stream).poll_shutdown(waker)
    }
}
