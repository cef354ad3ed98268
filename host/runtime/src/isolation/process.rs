//! One child process: starting it, giving it sessions, serving the URIs that it reads, and ending it.

use std::collections::HashMap;
use std::ffi::{OsString, c_void};
use std::net::Shutdown;
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::net::UnixStream;
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, Weak, mpsc};
use std::thread::{self, JoinHandle};
use std::{env, io, mem};

use memmap2::MmapRaw;
use parking_lot::Mutex;
use plugbay_api::Host;
use plugbay_proxy::protocol::{Body, Location};

use super::watch::{Fate, watch};
use super::{CHILD_FLAG, Order, Setup, socket};
use crate::plugin::activity::Board;
use crate::plugin::{HostTable, OpenUri, Options, own_folder};
use crate::serve::{Calls, Readers, answer};
use crate::{Code, Error, Result};

/// What opens URIs for each session, by its number. 0 is for the plugin as a whole.
type Openers = Mutex<HashMap<u64, Weak<dyn OpenUri>>>;

/// Dropping it asks the child to exit, and waits for that.
pub(super) struct Process {
    /// The thread that watches the child owns it, so it is closed as soon as the child ends.
    control: Mutex<Weak<UnixStream>>,
    fate: Arc<Fate>,
    watcher: Option<JoinHandle<()>>,
    openers: Arc<Openers>,
    last_session: AtomicU64,
}

/// Keeps a child running, and lets one of its sessions read URIs.
pub(super) struct Session(Arc<Process>, u64);

impl Drop for Session {
    fn drop(&mut self) {
        self.0.openers.lock().remove(&self.1);
    }
}

/// The program that a child runs: this one if it has the runtime in it, or else the `plugbay`
/// beside the library that has.
fn program() -> Result<PathBuf> {
    let object = |address: *const c_void| {
        // SAFETY: zeros are a valid `Dl_info`, and `dladdr` takes any address.
        unsafe {
            let mut info: libc::Dl_info = mem::zeroed();
            libc::dladdr(address, &mut info);
            info.dli_fbase
        }
    };
    // SAFETY: it has no preconditions.
    let headers = unsafe { libc::getauxval(libc::AT_PHDR) };
    if object(program as *const c_void) == object(headers as *const c_void) {
        // Its file may have been replaced since.
        return Ok(env::current_exe()
            .ok()
            .filter(|it| it.exists())
            .unwrap_or("/proc/self/exe".into()));
    }
    let beside = own_folder().unwrap_or_default().join("plugbay");
    if beside.is_absolute() && beside.is_file() {
        return Ok(beside);
    }
    let message = format!(
        "an isolated plugin runs in {}, which is missing; copy it there from this release",
        beside.display()
    );
    Err(Error::new(Code::FailedPrecondition, message))
}

impl Process {
    pub(super) fn start(setup: &Setup, timeout_ms: &Arc<AtomicU64>) -> Result<Arc<Self>> {
        let program = program()?;
        Self::spawn(&program, setup, timeout_ms).map(Arc::new).map_err(|error| {
            Error::from(error).context(format_args!("cannot start {}", program.display()))
        })
    }

    fn spawn(program: &Path, setup: &Setup, timeout_ms: &Arc<AtomicU64>) -> io::Result<Self> {
        let memory = socket::new_memory(size_of::<Board>())?;
        memory.set_len(size_of::<Board>() as u64)?;
        rustix::fs::fcntl_add_seals(&memory, rustix::fs::SealFlags::SHRINK)?;
        let board = MmapRaw::map_raw(&memory)?;
        let ((control, theirs), (uris, their_uris)) = (UnixStream::pair()?, UnixStream::pair()?);
        let mut command = Command::new(program);
        // In a group of its own, it does not get the terminal's Ctrl-C, which is the parent's to handle.
        command.arg(CHILD_FLAG).stdin(OwnedFd::from(theirs)).process_group(0);

        let (control, fate) = (Arc::new(control), Arc::new(Fate::new(timeout_ms)));
        let (started, outcome) = mpsc::channel();
        let (watched, verdict) = (Arc::clone(&control), Arc::clone(&fate));
        // The system kills the child when the thread that started it ends, so this one does.
        let watcher = thread::Builder::new().name("plugbay-child".into()).spawn(move || {
            let child = command.spawn();
            drop(command);
            let Ok(child) = child.map_err(|error| started.send(Err(error))) else { return };
            _ = started.send(Ok(()));
            // SAFETY: the mapping is that long and is aligned, cannot shrink, and any bits are valid.
            watch(child, &watched, unsafe { &*board.as_ptr().cast() }, &verdict);
        })?;
        outcome.recv().map_err(io::Error::other)??;
        let (openers, last_session) = Default::default();
        let (watcher, weak) = (Some(watcher), Mutex::new(Arc::downgrade(&control)));
        let process = Self { control: weak, fate, watcher, openers, last_session };
        // If the child is gone already, the first session says why.
        _ = socket::send_json(&control, setup, Some(memory.as_fd()))
            .and_then(|()| socket::send_json(&control, &Order::Uris, Some(their_uris.as_fd())));
        let (openers, uris) = (Arc::clone(&process.openers), process.fate.tie(uris));
        thread::Builder::new()
            .name("plugbay-uris".into())
            .spawn(move || serve_uris(&uris, &openers))?;
        Ok(process)
    }

    pub(super) fn fate(&self) -> Arc<Fate> {
        Arc::clone(&self.fate)
    }

    pub(super) fn name_plugin(&self, name: &str) {
        self.fate.name_plugin(name);
    }

    /// Whether it should get new sessions.
    pub(super) fn is_sound(&self) -> bool {
        self.fate.is_sound()
    }

    pub(super) fn start_session(
        self: &Arc<Self>,
        host: Option<&Host>,
        kinds: Vec<(String, OsString, Options)>,
    ) -> Result<(Arc<UnixStream>, Session)> {
        let (ours, theirs) = UnixStream::pair()?;
        let session =
            Session(Arc::clone(self), self.last_session.fetch_add(1, Ordering::Relaxed) + 1);
        if let Some([own, runtimes]) = host.map(HostTable::uris_of) {
            let numbered = [(session.1, own), (0, runtimes)].into_iter();
            self.openers.lock().extend(numbered.filter_map(|(number, it)| Some((number, it?))));
        }
        let control = self.control.lock();
        // If the child is gone, the session's reader says why.
        if let Some(socket) = control.upgrade() {
            _ = socket::send_json(&socket, &Order::Session(session.1, kinds), Some(theirs.as_fd()));
        }
        Ok((self.fate.tie(ours), session))
    }
}

impl Drop for Process {
    fn drop(&mut self) {
        self.fate.begin_closing();
        self.control.get_mut().upgrade().inspect(|socket| _ = socket.shutdown(Shutdown::Write));
        self.watcher.take().map(JoinHandle::join);
    }
}

/// Opens and reads URIs for a child, until it ends. A location's authority is a session's number.
fn serve_uris(socket: &UnixStream, openers: &Openers) {
    let (calls, readers, reply) =
        (Calls::default(), Readers::new(usize::MAX), socket::replier(socket));
    let (calls, readers, reply) = (&calls, &readers, &reply);
    thread::scope(|scope| {
        while let Ok(request) = socket::receive_request(socket) {
            calls.admit(&request);
            let Some(Body::File(call)) = request.body else { continue };
            let work = move || {
                answer((calls, request.call), reply, |stop| {
                    readers.call(stop, &call, |Location { authority, path }| {
                        let session = authority[..].try_into().map_or(0, u64::from_le_bytes);
                        let opener = openers.lock().get(&session).and_then(Weak::upgrade);
                        let dropped =
                            || Error::new(Code::FailedPrecondition, "the runtime has been dropped");
                        opener.ok_or_else(dropped)?.open_uri(stop, path)
                    })
                });
            };
            if thread::Builder::new().spawn_scoped(scope, work).is_err() {
                break;
            }
        }
        calls.end();
        _ = socket.shutdown(Shutdown::Both);
    });
}
