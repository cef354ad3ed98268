//! `plugbay serve`: offers this machine's devices over gRPC.

mod listener;
mod service;
mod session;

use std::ffi::OsString;
use std::fs;
use std::io::Write;
use std::net::{SocketAddr, TcpListener, ToSocketAddrs};
use std::num::NonZeroU16;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use plugbay::fs::Uri;
use plugbay::serve::Shares;
use plugbay::{Error, Result, Runtime, RuntimeBuilder};
use plugbay_proxy::protocol::WINDOW;
use plugbay_proxy::tokens;
use rustix::process::{Resource, Rlimit};
use tokio::sync::Semaphore;
use tonic::transport::{Identity, Server, ServerTlsConfig};

use crate::failure::{Failure, Outcome};
use crate::{check, stdout};
use service::Service;

/// On a network, a shorter token could be guessed.
const SHORTEST_TOKEN: usize = 16;

#[derive(clap::Args)]
pub struct Args {
    /// Where to listen. Any address but a loopback one needs TLS. Port 0 takes a free one
    #[arg(long, value_name = "HOST:PORT", default_value = "127.0.0.1:0")]
    listen: String,
    /// The server's certificate and its chain, in PEM form
    #[arg(long, value_name = "FILE", requires = "tls_key")]
    tls_cert: Option<PathBuf>,
    /// The certificate's private key, in PEM form
    #[arg(long, value_name = "FILE", requires = "tls_cert")]
    tls_key: Option<PathBuf>,
    /// A file with the token that clients must send [default: PLUGBAY_GRPC_TOKEN, else
    /// PLUGBAY_GRPC_TOKEN_FILE, else a new token]
    #[arg(long, value_name = "FILE")]
    token_file: Option<PathBuf>,
    /// Let clients read this directory, as grpc://HOST:PORT/NAME (repeatable)
    #[arg(long = "share", value_name = "NAME=URI")]
    shares: Vec<OsString>,
    /// The most memory that one session may have, as in 4GiB [default: half of the machine's, and
    /// all of a device's own]
    #[arg(long, value_name = "SIZE", value_parser = size)]
    session_memory: Option<u64>,
    /// The most sessions at once. Each device that a client opens is one
    #[arg(long, value_name = "N", default_value = "64")]
    sessions: NonZeroU16,
    /// How long a session outlasts a client that has stopped answering
    #[arg(long, value_name = "SECONDS", default_value = "30", value_parser = check::seconds)]
    lease: Duration,
}

fn size(text: &str) -> Result<u64, &'static str> {
    let size = parse_size::parse_size(text.trim()).ok().filter(|&size| size >= 1 << 20);
    size.ok_or("it takes a size of at least 1MiB, such as 512MiB or 4GB")
}

pub fn run(args: &Args, builder: RuntimeBuilder) -> Outcome {
    let place = resolve(&args.listen)?;
    let is_loopback = place.ip().to_canonical().is_loopback();
    let mut server = match args.tls_cert.as_ref().zip(args.tls_key.as_ref()) {
        Some((certificate, key)) => with_tls(certificate, key)?,
        None if is_loopback => Server::builder(),
        None => {
            let message = format!(
                "{} is not a loopback address, where a token and tensors need TLS; give --tls-cert \
                 and --tls-key",
                place.ip()
            );
            return Err(Failure::Usage(message));
        }
    };
    let runtime = builder.build()?;
    let shares = shares(&runtime, &args.shares)?;
    let most_memory = match args.session_memory {
        Some(size) => (size, size),
        None => (runtime.device("cpu:0")?.info().total_memory / 2, u64::MAX),
    };

    let failed = |error| Error::from(error).context(format_args!("cannot listen on {place}"));
    let socket = TcpListener::bind(place).map_err(failed)?;
    let authority = authority(&args.listen, socket.local_addr().map_err(failed)?);
    if is_loopback
        && !authority.starts_with("localhost:")
        && args.listen.trim().parse::<SocketAddr>().is_err()
    {
        tracing::warn!(
            "{} is {} here, which no other machine can reach; 0.0.0.0 is every address",
            args.listen,
            place.ip()
        );
    }
    let token = token(args, &authority)?;
    if !is_loopback && token.len() < SHORTEST_TOKEN {
        let message = format!(
            "on a network a token needs {SHORTEST_TOKEN} characters; give a longer one, or none"
        );
        return Err(Failure::Usage(message));
    }
    // Each session has a socket, and a device or a share may have many files open for it.
    let Rlimit { maximum, .. } = rustix::process::getrlimit(Resource::Nofile);
    _ = rustix::process::setrlimit(Resource::Nofile, Rlimit { current: maximum, maximum });

    let lease = args.lease.min(Duration::from_secs(365 * 86_400));
    server = server
        .http2_keepalive_interval(Some(lease / 3))
        .http2_keepalive_timeout(Some(lease * 2 / 3))
        .initial_stream_window_size(WINDOW)
        .initial_connection_window_size(WINDOW)
        .max_frame_size(256 << 10)
        .max_concurrent_streams(u32::from(args.sessions.get()) + 1);
    let service = Arc::new(Service {
        server: runtime.server(shares, most_memory),
        authorization: format!("Bearer {token}"),
        seats: Arc::new(Semaphore::new(args.sessions.get().into())),
    });
    let executor = tokio::runtime::Builder::new_current_thread().enable_all().build();
    executor.map_err(failed)?.block_on(async {
        let incoming = listener::accept(socket).map_err(failed)?;
        {
            let mut out = stdout::lock();
            // Of a token's characters, only this one would end an address's authority.
            writeln!(out, "grpc://{}@{authority}", token.replace('/', "%2F"))?;
            out.flush()?;
        }
        let service =
            tower::service_fn(move |request| service::answer(Arc::clone(&service), request));
        let served = server.serve_with_incoming(service, incoming).await;
        Ok(served.map_err(|error| failed(std::io::Error::other(error)))?)
    })
}

fn resolve(listen: &str) -> Outcome<SocketAddr> {
    // Clients take this name to mean this address, whatever a resolver says.
    let place = listen.trim().to_ascii_lowercase().replace("localhost:", "127.0.0.1:");
    let first = place
        .to_socket_addrs()
        .and_then(|mut all| all.next().ok_or(std::io::ErrorKind::NotFound.into()));
    first.map_err(|error| {
        Failure::Usage(format!("--listen takes HOST:PORT, as in 127.0.0.1:7411: {error}"))
    })
}

/// The `HOST:PORT` by which clients are most likely to reach this socket.
fn authority(listen: &str, bound: SocketAddr) -> String {
    let typed = listen.trim().rsplit_once(':').map_or("", |(host, _)| host);
    if bound.ip().is_unspecified() {
        format!("{}:{}", rustix::system::uname().nodename().to_string_lossy(), bound.port())
    } else if bound.ip().to_canonical().is_loopback() && !typed.eq_ignore_ascii_case("localhost") {
        bound.to_string()
    } else {
        format!("{typed}:{}", bound.port())
    }
}

fn token(args: &Args, authority: &str) -> Result<String> {
    let given = match &args.token_file {
        Some(path) => Some(tokens::from_file(path, authority)?.ok_or_else(|| {
            Error::invalid(format!("the token file {} has none for {authority}", path.display()))
        })?),
        None => tokens::from_environment(authority)?,
    };
    given.map(Ok).unwrap_or_else(|| {
        let mut bytes = [0; 16];
        getrandom::fill(&mut bytes).map_err(|error| std::io::Error::other(error.to_string()))?;
        Ok(format!("{:032x}", u128::from_le_bytes(bytes)))
    })
}

fn with_tls(certificate: &Path, key: &Path) -> Result<Server> {
    let read = |path: &Path| {
        let text = fs::read_to_string(path).map(|text| text.replace('\u{feff}', ""));
        text.map_err(|error| Error::from(error).context(path.display()))
    };
    let config =
        ServerTlsConfig::new().identity(Identity::from_pem(read(certificate)?, read(key)?));
    Server::builder().tls_config(config).map_err(|error| {
        let cause = std::error::Error::source(&error).unwrap_or(&error);
        Error::invalid(format!(
            "cannot use {} and {}: {cause}; give a certificate and its unencrypted key, in PEM form",
            certificate.display(),
            key.display()
        ))
    })
}

fn shares(runtime: &Runtime, given: &[OsString]) -> Outcome<Shares> {
    let parse = |text: &OsString| {
        let bytes = text.as_bytes();
        let mark =
            bytes.iter().position(|&byte| byte == b'=').filter(|&at| at + 1 < bytes.len())?;
        let name = str::from_utf8(&bytes[..mark]).ok().filter(|name| !name.contains('/'))?;
        Some((name.into(), Uri::from(&bytes[mark + 1..])))
    };
    let named = given.iter().map(parse).collect::<Option<Vec<_>>>();
    let named = named
        .ok_or_else(|| Failure::Usage("--share takes NAME=URI, as in models=/srv/models".into()))?;
    Ok(Shares::new(runtime.files(), &named).map_err(|error| error.context("--share"))?)
}
