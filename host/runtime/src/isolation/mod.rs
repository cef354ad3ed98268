//! Plugins that run in a child process, as their parent sees them.
//!
//! The child holds a runtime of its own, and serves the plugin as `plugbay serve` serves a machine.
//! Here the proxy registers what the child describes. A child that dies is started again when it
//! is next needed.

mod process;
pub(crate) mod socket;
mod transport;
mod watch;

use std::collections::BTreeMap;
use std::env;
use std::ffi::OsString;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use parking_lot::Mutex;
use plugbay_api::Host;
use plugbay_proxy::protocol::Description;
use plugbay_proxy::{Connection, Peer};
use serde::{Deserialize, Serialize};

use self::process::Process;
pub(crate) use self::transport::over;
pub(crate) use self::watch::PULSE;
use crate::plugin::{ForeignPlugin, Init, Isolation, Options, Owners, PerProcess};
use crate::{Code, Error, Result};

/// The only argument of a child.
pub(crate) const CHILD_FLAG: &str = "--plugbay-isolated-child";
/// The option that every isolated plugin gains, and the variable that gives its default.
const TIMEOUT_OPTION: &str = "isolated_timeout";
const TIMEOUT_VARIABLE: &str = "PLUGBAY_ISOLATED_TIMEOUT";
/// Long enough for one large op or compile, which has no way to show that it is making progress.
const DEFAULT_TIMEOUT_MS: u64 = 120_000;

/// The first thing that a child is told, together with the memory in which it notes its calls.
#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct Setup {
    pub version: String,
    pub parent: u32,
    pub path: OsString,
    pub options: BTreeMap<String, Options>,
    pub overrides: Options,
    pub threads: usize,
}

/// What it is told later, each together with a socket.
#[derive(Serialize, Deserialize)]
pub(crate) enum Order {
    /// Its plugin reads URIs through this one.
    Uris,
    /// To serve a session, which has this number when it reads URIs. It may need some kinds of
    /// device, which come with their plugins' files and options.
    Session(u64, Vec<(String, OsString, Options)>),
}

/// What it says in return: a line that was logged, at a level of `tracing`'s from 1 for an error.
#[derive(Serialize, Deserialize)]
pub(crate) struct Logged(pub u8, pub String);

/// Keeps one plugin's child running.
struct Supervisor {
    setup: Setup,
    /// How long a call may show no sign of life.
    timeout_ms: Arc<AtomicU64>,
    owners: Owners,
    /// What the first child described, and the host has registered.
    plugin: Description,
    current: PerProcess<Mutex<Option<Arc<Process>>>>,
}

pub(crate) fn isolate(Isolation { path, options, threads, owners }: Isolation) -> Result<Init> {
    let (options, mut overrides) = options;
    let given = overrides.remove(TIMEOUT_OPTION).or_else(|| env::var(TIMEOUT_VARIABLE).ok());
    let timeout = given.as_deref().filter(|it| !it.is_empty()).map(milliseconds).transpose()?;
    let timeout_ms = Arc::new(AtomicU64::new(timeout.unwrap_or(DEFAULT_TIMEOUT_MS)));
    let (version, path) = (env!("CARGO_PKG_VERSION").into(), path.into());
    let setup = Setup { version, parent: 0, path, options, overrides, threads };
    let (process, plugin) = start(&setup, &timeout_ms)?;
    let supervisor =
        Supervisor { setup, timeout_ms, owners, plugin, current: PerProcess::default() };
    *supervisor.current.get().lock() = Some(process);
    let Description { name, version, about, .. } = supervisor.plugin.clone();
    let stand_in = ForeignPlugin::new(name, about, move |registrar| {
        for option in supervisor.plugin.options.iter().filter(|it| it.key != TIMEOUT_OPTION) {
            match option.secret {
                true => registrar.secret_option(&option.key, &option.about)?,
                false => registrar.option(&option.key, &option.about)?,
            }
        }
        let about = "Seconds that a call may show no progress before the child process is killed";
        registrar.option(TIMEOUT_OPTION, about)?;
        if let Some(seconds) = registrar.host().option::<String>(TIMEOUT_OPTION)? {
            supervisor.timeout_ms.store(milliseconds(&seconds)?, Ordering::Relaxed);
        }
        let (plugin, peer): (_, Arc<dyn Peer>) = (supervisor.plugin.clone(), Arc::new(supervisor));
        plugbay_proxy::register_plugin(registrar, &peer, &plugin)
    });
    // SAFETY: the registry calls it as it does any init.
    Ok(Box::new(move |host| unsafe { stand_in.init(host, &version) }))
}

fn milliseconds(seconds: &str) -> Result<u64> {
    let parsed = seconds.trim().parse::<f64>().ok().filter(|&seconds| seconds > 0.0);
    parsed.map(|seconds| (seconds * 1e3).ceil() as u64).ok_or_else(|| {
        Error::invalid(format!(
            "{TIMEOUT_OPTION} or {TIMEOUT_VARIABLE} is {seconds:?}; give a number of seconds above 0"
        ))
    })
}

/// Starts a child, and waits for it to load the plugin.
fn start(setup: &Setup, timeout_ms: &Arc<AtomicU64>) -> Result<(Arc<Process>, Description)> {
    let process =
        Process::start(&Setup { parent: std::process::id(), ..setup.clone() }, timeout_ms)?;
    let plugin = plugbay_proxy::describe(&transport::connect(&process, None, Vec::new())?)?;
    process.name_plugin(&plugin.name);
    Ok((process, plugin))
}

impl Supervisor {
    fn process(&self) -> Result<Arc<Process>> {
        let mut current = self.current.get().lock();
        if let Some(process) = current.as_ref().filter(|process| process.is_sound()) {
            return Ok(Arc::clone(process));
        }
        *current = None;
        let (process, plugin) = start(&self.setup, &self.timeout_ms)?;
        if plugin != self.plugin {
            let message =
                "its process has ended, and its file now has another build; make a new runtime";
            return Err(Error::new(Code::FailedPrecondition, message));
        }
        Ok(Arc::clone(current.insert(process)))
    }
}

impl Peer for Supervisor {
    fn connect(&self, host: &Host) -> Result<Connection> {
        self.connect_for(host, "cpu")
    }

    fn connect_for(&self, host: &Host, kind: &str) -> Result<Connection> {
        let owner = |kind: &str| {
            let (path, options) = self.owners.of(kind)?;
            Some((kind.into(), std::path::absolute(path).ok()?.into(), options))
        };
        let kinds = ["cpu", kind].into_iter().filter_map(owner).collect();
        transport::connect(&self.process()?, Some(host), kinds)
    }
}
