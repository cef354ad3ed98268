//! The child process that holds an isolated plugin: it loads that, and serves its parent's sessions.
//!
//! Any program that has the runtime in it can be such a child, since it is taken over before its
//! `main`. It installs no signal handler: its parent finds out how it ended.

use std::ffi::OsString;
use std::fmt::{Debug, Write};
use std::fs::File;
use std::net::Shutdown;
use std::num::NonZeroUsize;
use std::os::fd::{AsFd, AsRawFd};
use std::os::unix::net::UnixStream;
use std::path::Path;
use std::sync::atomic::Ordering;
use std::sync::{Arc, OnceLock, mpsc};
use std::{env, io, process, thread};

use memmap2::MmapRaw;
use parking_lot::Mutex;
use plugbay_api::Context;
use plugbay_api::fs::{Entry, Reader};
use plugbay_proxy::protocol::{Location, Reply};
use plugbay_proxy::{Connection, ProxyFile};
use tracing::field::Field;
use tracing::level_filters::LevelFilter;
use tracing::{Event, Level, Metadata, Subscriber, span};

use crate::isolation::{self, CHILD_FLAG, Logged, Order, PULSE, Setup, socket};
use crate::plugin::activity::Board;
use crate::plugin::{OpenUri, Options, ReadAt};
use crate::serve::{Calls, Role, STACK, Server};
use crate::{Cancellation, Code, Error, Result, Runtime, RuntimeBuilder};

/// How many requests may wait for their turn. The socket then holds the parent back.
const MOST_WAITING: usize = 256;

static BUILDER: OnceLock<fn() -> RuntimeBuilder> = OnceLock::new();

/// Gives this program's children what its own runtimes have, such as loaders for foreign plugins.
/// It must be called from a constructor that runs before the plain ones.
pub fn set_child_builder(builder: fn() -> RuntimeBuilder) {
    _ = BUILDER.set(builder);
}

#[used]
#[unsafe(link_section = ".init_array")]
static TAKE_OVER: extern "C" fn() = {
    extern "C" fn take_over() {
        // SAFETY: it has no preconditions.
        let is_privileged = || unsafe { libc::getauxval(libc::AT_SECURE) != 0 };
        // Whoever starts a setuid program must not be able to have it load a library.
        if env::args_os().skip(1).eq([CHILD_FLAG]) && !is_privileged() {
            let outcome = run().inspect_err(|error| eprintln!("plugbay: {CHILD_FLAG}: {error}"));
            process::exit(if outcome.is_ok() { 0 } else { 2 });
        }
    }
    take_over
};

/// Takes the socket that came as the standard input, and sees to it that the parent is not outlived.
fn become_child() -> io::Result<UnixStream> {
    // A pipe, a port or a lock that the parent closes must not stay open here.
    // SAFETY: before `main`, nothing in this program has opened any of these.
    unsafe { libc::syscall(libc::SYS_close_range, 3, u32::MAX, 0) };
    let control = UnixStream::from(io::stdin().as_fd().try_clone_to_owned()?);
    control.local_addr()?;
    // It reads as empty, but a path that leads to it cannot be opened, and taken for the parent's input.
    let (nothing, _) = UnixStream::pair()?;
    rustix::process::set_parent_process_death_signal(Some(rustix::process::Signal::KILL))?;
    // SAFETY: these change only the process's own settings, before it has another thread.
    unsafe {
        libc::dup2(nothing.as_raw_fd(), libc::STDIN_FILENO);
        // As in any Rust or Python program.
        libc::signal(libc::SIGPIPE, libc::SIG_IGN);
        // It is in the background, where a terminal may stop whoever reads or writes it.
        libc::signal(libc::SIGTTIN, libc::SIG_IGN);
        libc::signal(libc::SIGTTOU, libc::SIG_IGN);
    }
    Ok(control)
}

fn run() -> Result<()> {
    let control = Arc::new(become_child()?);
    let unexpected = || io::Error::from(io::ErrorKind::InvalidData);
    let (setup, memory) = socket::receive_json::<Setup>(&control)?;
    if std::os::unix::process::parent_id() != setup.parent {
        return Ok(());
    }
    let memory =
        Box::leak(Box::new(MmapRaw::map_raw(&File::from(memory.ok_or_else(unexpected)?))?));
    (memory.len() == size_of::<Board>()).then_some(()).ok_or_else(unexpected)?;
    // SAFETY: the mapping is that long, is aligned and is never undone, and any bits are valid.
    let board: &'static Board = unsafe { &*memory.as_ptr().cast() };
    board.start();
    thread::Builder::new().spawn(|| {
        loop {
            board.pulse.fetch_add(1, Ordering::Relaxed);
            thread::sleep(PULSE);
        }
    })?;
    _ = tracing::subscriber::set_global_default(Log(Mutex::new(Arc::clone(&control))));

    let (_, uris) = socket::receive_json::<Order>(&control)?;
    let gone =
        |error: io::Error| Error::from(error).context("the parent process cannot be reached");
    let uris = Arc::new(isolation::over(
        uris.map(UnixStream::from).ok_or_else(unexpected)?.into(),
        (),
        |_| {},
        gone,
    )?);
    let opener = |session| Arc::new(ParentsUris { connection: Arc::clone(&uris), session });
    let own: Arc<dyn OpenUri> = opener(0);
    let loaded = load(setup, &own);
    thread::scope(|scope| {
        while let Ok((Order::Session(number, kinds), Some(socket))) = socket::receive_json(&control)
        {
            let (loaded, opener) = (&loaded, opener(number));
            let work = move || serve(loaded, kinds, &socket.into(), opener);
            thread::Builder::new().stack_size(STACK).spawn_scoped(scope, work)?;
        }
        Ok::<_, Error>(())
    })?;
    drop(loaded);
    // To close it would be to wait for the parent, which is waiting for this process.
    std::mem::forget(uris);
    Ok(())
}

fn load(setup: Setup, uris: &Arc<dyn OpenUri>) -> Result<(Runtime, Server)> {
    let Setup { version, path, options, overrides, threads, .. } = setup;
    if version != env!("CARGO_PKG_VERSION") {
        let message = format!("the plugbay beside this library is not of its release, {version}");
        return Err(Error::new(Code::FailedPrecondition, message));
    }
    let mut builder = BUILDER.get().map_or_else(Runtime::builder, |builder| builder());
    for (plugin, options) in &options {
        builder = options.iter().fold(builder, |all, (key, value)| all.option(plugin, key, value));
    }
    let threads = NonZeroUsize::new(threads).unwrap_or(NonZeroUsize::MIN);
    let runtime = builder.discover(false).threads(threads).build_with_any_options()?;
    let (registry, path) = (Arc::clone(runtime.registry()), Path::new(&path));
    let name = registry.load_explicit(path, &overrides, false).map_err(|error| {
        // The parent names the file itself.
        let cause =
            error.message().split_once(&format!("{}: ", path.display())).map(|it| it.1.to_owned());
        cause.map_or(error.clone(), |cause| error.with_message(cause))
    })?;
    let offer = registry.offer_of(&name).expect("it has just been loaded");
    offer.plugin.host.serve_uris(Arc::downgrade(uris));
    Ok((runtime, Server { registry, role: Role::Child(offer) }))
}

fn serve(
    loaded: &Result<(Runtime, Server)>,
    kinds: Vec<(String, OsString, Options)>,
    socket: &UnixStream,
    uris: Arc<dyn OpenUri>,
) {
    let (calls, reply) = (Calls::default(), socket::replier(socket));
    let (sender, requests) = mpsc::sync_channel(MOST_WAITING);
    let receive = || {
        let requests = std::iter::from_fn(|| socket::receive_request(socket).ok());
        _ = requests
            .inspect(|it| calls.admit(it))
            .try_for_each(move |it| sender.send(it).map_err(drop));
        calls.end();
    };
    thread::scope(|scope| {
        let outcome = loaded.as_ref().map_err(Error::clone).and_then(|(_, server)| {
            for (kind, path, options) in kinds {
                if server.registry.device_kinds().iter().all(|own| own.name != kind) {
                    server.registry.load_explicit(path.as_ref(), &options, false)?;
                }
            }
            thread::Builder::new().spawn_scoped(scope, receive)?;
            server.serve_with(Some(Arc::downgrade(&uris)), &calls, requests.into_iter(), &reply)
        });
        if let Err(error) = outcome {
            reply(Reply { error: Some(error.into()), ..Reply::default() });
        }
        _ = socket.shutdown(Shutdown::Both);
    });
}

/// The parent's filesystems, as one of its sessions sees them.
struct ParentsUris {
    connection: Arc<Connection>,
    session: u64,
}

fn context(stop: &Cancellation) -> Context<'_> {
    // SAFETY: the flag outlives the result.
    unsafe { Context::new(stop.raw()) }
}

impl OpenUri for ParentsUris {
    fn open_uri(&self, stop: &Cancellation, uri: &[u8]) -> Result<(Box<dyn ReadAt>, Entry)> {
        let location = Location { authority: self.session.to_le_bytes().into(), path: uri.into() };
        let (file, entry) = ProxyFile::open(&self.connection, context(stop), location)?;
        Ok((Box::new(file), entry))
    }
}

impl ReadAt for ProxyFile {
    fn read_at(&self, stop: &Cancellation, offset: u64, buffer: &mut [u8]) -> Result<usize> {
        let mut filled = 0;
        while filled < buffer.len() {
            let (start, rest) = (offset.saturating_add(filled as u64), &mut buffer[filled..]);
            match Reader::read_at(self, context(stop), start, rest)? {
                0 => break,
                count => filled += count,
            }
        }
        Ok(filled)
    }
}

/// Passes what plugins and compilers log on to the parent, which reports fallback and precision itself.
struct Log(Mutex<Arc<UnixStream>>);

impl Subscriber for Log {
    fn enabled(&self, metadata: &Metadata<'_>) -> bool {
        let is_repeated = ["plugbay::fallback", "plugbay::precision"].contains(&metadata.target());
        metadata.is_event() && *metadata.level() <= Level::DEBUG && !is_repeated
    }

    fn max_level_hint(&self) -> Option<LevelFilter> {
        Some(LevelFilter::DEBUG)
    }

    fn event(&self, event: &Event<'_>) {
        let mut line = String::new();
        event.record(&mut |_: &Field, value: &dyn Debug| _ = write!(line, "{value:?}"));
        let levels = [Level::ERROR, Level::WARN, Level::INFO];
        let level = levels.iter().position(|it| it == event.metadata().level()).unwrap_or(3) + 1;
        _ = socket::send_json(&self.0.lock(), &Logged(level as u8, line), None);
    }

    fn new_span(&self, _: &span::Attributes<'_>) -> span::Id {
        span::Id::from_u64(1)
    }

    fn record(&self, _: &span::Id, _: &span::Record<'_>) {}

    fn record_follows_from(&self, _: &span::Id, _: &span::Id) {}

    fn enter(&self, _: &span::Id) {}

    fn exit(&self, _: &span::Id) {}
}
