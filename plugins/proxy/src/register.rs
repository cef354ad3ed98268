//! Registers with this host what another one describes.

use std::collections::BTreeMap;
use std::process;
use std::sync::Arc;

use parking_lot::Mutex;
use plugbay_api::fs::Capabilities;
use plugbay_api::{Context, Host, Level, Registrar, Result};

use crate::connection::without_loss;
use crate::device::{self, Devices};
use crate::protocol::{Body, Description, Device, Empty, Kernel};
use crate::session::Session;
use crate::{Connection, ProxyFilesystem, kernels, ops};

/// Another host.
pub trait Peer: Send + Sync + 'static {
    /// Starts a session. Plugins there that read URIs do so through `host`, if they can.
    fn connect(&self, host: &Host) -> Result<Connection>;

    /// Starts one for a kind of device that another of this host's plugins registers.
    fn connect_for(&self, host: &Host, _kind: &str) -> Result<Connection> {
        self.connect(host)
    }
}

type Open<T> = Box<dyn Fn(&Host) -> Result<T> + Send + Sync>;

/// A session that is started when it is needed, and again once it has ended.
pub(crate) struct Lazy<T: 'static> {
    open: Open<T>,
    status: fn(&T) -> Result<()>,
    /// With the process that started it.
    current: Mutex<Option<(u32, Arc<T>)>>,
}

impl<T> Lazy<T> {
    fn new(
        status: fn(&T) -> Result<()>,
        open: impl Fn(&Host) -> Result<T> + Send + Sync + 'static,
    ) -> Arc<Self> {
        Arc::new(Self { open: Box::new(open), status, current: Mutex::default() })
    }

    pub(crate) fn get(&self, host: &Host) -> Result<Arc<T>> {
        // The lock is held only for a moment, so that a fork is unlikely to find it held.
        let known = self.current.lock().clone();
        match known {
            Some((owner, it)) if owner == process::id() && (self.status)(&it).is_ok() => Ok(it),
            _ => {
                let fresh = Arc::new((self.open)(host)?);
                let old = self.current.lock().replace((process::id(), Arc::clone(&fresh)));
                // An inherited session is the parent's to end.
                std::mem::forget(old.filter(|(owner, _)| *owner != process::id()));
                Ok(fresh)
            }
        }
    }
}

/// What the plugin that a child holds has registered there.
pub fn describe(connection: &Connection) -> Result<Description> {
    let reply = connection.call(Context::default(), Body::Describe(Empty {}), &[]);
    Ok(reply.map_err(without_loss)?.description.unwrap_or_default())
}

/// Registers all of that here, but for its options.
pub fn register_plugin(
    registrar: &mut Registrar,
    peer: &Arc<dyn Peer>,
    plugin: &Description,
) -> Result<()> {
    for kind in &plugin.device_kinds {
        device::register(registrar, kind, Kind { peer: Arc::clone(peer), name: kind.clone() })?;
    }
    register_ops(registrar, peer, plugin)?;
    let mut sessions = BTreeMap::new();
    for kernel in &plugin.kernels {
        let kind = &kernel.device_kind;
        if plugin.device_kinds.contains(kind) {
            kernels::register(registrar, kernel, kind, None)?;
        } else if let Some(stand_in) = reachable_kind(registrar.host(), plugin, kernel) {
            let session = sessions.entry(kind).or_insert_with(|| {
                let (peer, kind) = (Arc::clone(peer), kind.clone());
                Lazy::new(Session::status, move |host| {
                    Ok(Session::open(peer.connect_for(host, &kind)?, &kind)?.0)
                })
            });
            kernels::register(registrar, kernel, stand_in, Some(Arc::clone(session)))?;
        }
    }
    for scheme in &plugin.schemes {
        let (peer, name) = (Arc::clone(peer), scheme.name.clone());
        let keys: Vec<_> = plugin.options.iter().map(|option| option.key.clone()).collect();
        // A mapping cannot cross, so the host reads what it would have mapped.
        let capabilities = Capabilities::from_bits(scheme.capabilities & !Capabilities::MAP.bits());
        registrar.filesystem(&scheme.name, capabilities, move |host| {
            ProxyFilesystem::of_plugin(&peer, host, &name, &keys)
        })?;
    }
    plugin.connectors.iter().try_for_each(|scheme| {
        let (peer, kind) = (Arc::clone(peer), scheme.clone());
        registrar.connector(scheme, move |registrar, address| {
            register_address(registrar, &peer, &kind, address)
        })
    })
}

/// The kind of device for which to register a kernel that is for another plugin's. Only through
/// `host.v1` can its arguments be copied, so any other kernel serves as the CPU's, if that has none.
fn reachable_kind<'a>(host: &Host, plugin: &Description, kernel: &'a Kernel) -> Option<&'a str> {
    let Kernel { domain, op, device_kind, native_interface, .. } = kernel;
    if native_interface == "host.v1" {
        return Some(device_kind);
    }
    let is_own_op = plugin.ops.iter().any(|it| (&it.domain, &it.name) == (domain, op));
    let is_for_cpu = |it: &Kernel| (&it.domain, &it.op, &*it.device_kind) == (domain, op, "cpu");
    if is_own_op && !plugin.kernels.iter().any(is_for_cpu) {
        return Some("cpu");
    }
    let message = format!(
        "its {op} kernel for {device_kind} is not used, since {native_interface} does not reach \
         into another process"
    );
    host.log(Level::Warning, &message);
    None
}

fn register_ops(registrar: &mut Registrar, peer: &Arc<dyn Peer>, it: &Description) -> Result<()> {
    let peer = Arc::clone(peer);
    let connection = Lazy::new(Connection::status, move |host| peer.connect(host));
    it.ops.iter().try_for_each(|op| ops::register(registrar, op, Arc::clone(&connection)))
}

/// For a connector: registers the peer's device `name`, with its kernels and ops, as `kind`.
pub fn register_address(
    registrar: &mut Registrar,
    peer: &Arc<dyn Peer>,
    kind: &str,
    name: &str,
) -> Result<()> {
    let (session, description) = Session::open(peer.connect(registrar.host())?, name)?;
    let device = Addressed {
        peer: Arc::clone(peer),
        name: name.into(),
        info: description.devices[0].clone(),
        first: Mutex::new(Some(session)),
    };
    device::register(registrar, kind, device)?;
    register_ops(registrar, peer, &description)?;
    description.kernels.iter().try_for_each(|it| kernels::register(registrar, it, kind, None))
}

/// One of a child's kinds of device.
struct Kind {
    peer: Arc<dyn Peer>,
    name: String,
}

impl Devices for Kind {
    fn list(&self, host: &Host) -> Result<Vec<Device>> {
        let (connection, body) = (self.peer.connect(host)?, Body::ListDevices(self.name.clone()));
        Ok(connection.call(Context::default(), body, &[])?.description.unwrap_or_default().devices)
    }

    fn open(&self, host: &Host, ordinal: u32) -> Result<Session> {
        Ok(Session::open(self.peer.connect(host)?, &format!("{}:{ordinal}", self.name))?.0)
    }
}

/// The one device at an address.
struct Addressed {
    peer: Arc<dyn Peer>,
    name: String,
    info: Device,
    /// The session that described it, until the host opens it.
    first: Mutex<Option<Session>>,
}

impl Devices for Addressed {
    fn list(&self, _: &Host) -> Result<Vec<Device>> {
        Ok(vec![self.info.clone()])
    }

    fn open(&self, host: &Host, _: u32) -> Result<Session> {
        let first = self.first.lock().take();
        first.map_or_else(|| Ok(Session::open(self.peer.connect(host)?, &self.name)?.0), Ok)
    }
}
