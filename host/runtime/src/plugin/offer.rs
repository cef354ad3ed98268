//! What a loaded plugin offers: the host's own copies of its tables. Each keeps the plugin alive.

use std::collections::BTreeMap;
use std::ffi::c_void;
use std::sync::{Arc, OnceLock};

use plugbay_api::kernel::Attribute;
use plugbay_api::raw::{
    PlugbayConnector, PlugbayDeviceKind, PlugbayError, PlugbayFilesystem, PlugbayKernel, PlugbayOp,
};

use super::activity::{self, Inside, Label};
use super::{Generation, HostTable, OptionInfo};
use crate::{Code, DType, Error, Result, spelling};

/// Option values by key.
pub(crate) type Options = BTreeMap<String, String>;

/// A plugin that has declared itself to one runtime.
pub(crate) struct Plugin {
    pub name: String,
    pub version: String,
    pub description: String,
    pub(super) fork_safe: bool,
    pub(super) born: Generation,
    pub(super) state: *mut c_void,
    pub(super) destroy: Option<unsafe extern "C" fn(*mut c_void)>,
    /// The table that its init received.
    pub host: HostTable,
    /// If it stands for one address, the plugin whose connector made it.
    pub(super) _origin: Option<Arc<Self>>,
}

impl Plugin {
    /// Notes, for the report of a crash, that this thread is in one of its slots.
    #[inline]
    pub(crate) fn enter(&self, slot: &str) -> Option<Inside> {
        activity::enter(&self.name, slot)
    }

    /// The same, for a name that costs something to make.
    pub(crate) fn enter_with(&self, slot: impl FnOnce() -> String) -> Option<Inside> {
        activity::is_recorded().then(|| self.enter(&slot())).flatten()
    }

    /// Turns what one of the plugin's callbacks returned into a result that names the plugin.
    ///
    /// # Safety
    /// `error` is null, or an error that the plugin has just returned.
    #[inline]
    pub(crate) unsafe fn check(&self, error: *mut PlugbayError) -> Result<()> {
        // SAFETY: the caller's promise.
        unsafe { Error::check(error) }.map_err(|error| self.blame(self.host.censor(error)))
    }

    /// Adds the plugin's name to an error.
    #[cold]
    pub(crate) fn blame(&self, error: Error) -> Error {
        error.context(format_args!("plugin {}", self.name))
    }

    /// Whether an instance or handle that the plugin made in the process `born` may be called or
    /// destroyed in this one. If not, it must be leaked.
    #[inline]
    pub(crate) fn may_use(&self, born: Generation) -> bool {
        born.is_current() || self.fork_safe
    }

    /// As [`may_use`](Self::may_use), with the error for a handle that may not be used.
    #[inline]
    pub(crate) fn check_use(&self, born: Generation) -> Result<()> {
        if self.may_use(born) {
            return Ok(());
        }
        let message = "this was opened before the process forked; open it again in the child";
        Err(self.blame(Error::new(Code::FailedPrecondition, message)))
    }
}

impl Drop for Plugin {
    fn drop(&mut self) {
        if let Some(destroy) = self.destroy.filter(|_| self.may_use(self.born)) {
            let _inside = self.enter("destroy");
            // SAFETY: everything that the plugin made holds it, so all of that is gone.
            unsafe { destroy(self.state) }
        }
    }
}

/// Refuses an option that the plugin did not declare.
pub(super) fn check_options(plugin: &str, declared: &[OptionInfo], given: &Options) -> Result<()> {
    match given.keys().find(|key| declared.iter().all(|option| option.key != **key)) {
        None => Ok(()),
        Some(key) => {
            let hint = spelling::suggest(key, "options", declared.iter().map(|option| &option.key));
            Err(Error::invalid(format!("plugin {plugin} has no option {key:?}; {hint}")))
        }
    }
}

// In the tables below, required slots are not null. Strings and arrays were only lent, so the
// fields beside each table replace them.

/// A registered kind of device.
pub(crate) struct DeviceKind {
    pub plugin: Arc<Plugin>,
    pub name: String,
    pub table: PlugbayDeviceKind,
    pub(super) build: OnceLock<Option<u128>>,
}

impl DeviceKind {
    /// Differs between builds of the library or program that has its code.
    pub(crate) fn build(&self) -> Option<u128> {
        *self.build.get_or_init(|| super::code::digest(self.table.open? as usize))
    }
}

/// A registered URI scheme.
pub(crate) struct Scheme {
    pub plugin: Arc<Plugin>,
    pub name: String,
    pub table: PlugbayFilesystem,
}

/// A registered scheme of devices' addresses.
pub(crate) struct Connector {
    pub plugin: Arc<Plugin>,
    pub scheme: String,
    pub table: PlugbayConnector,
}

/// A registered kernel.
pub(crate) struct Kernel {
    pub plugin: Arc<Plugin>,
    pub domain: String,
    pub op: String,
    pub device_kind: String,
    pub native_interface: String,
    pub dtypes: Vec<DType>,
    pub table: PlugbayKernel,
    pub label: Label,
}

/// A registered form of a custom op.
pub(crate) struct CustomOp {
    pub plugin: Arc<Plugin>,
    pub domain: String,
    pub name: String,
    /// Each attribute's name, its default (or a value of its type), and whether it is required.
    pub attributes: Vec<(String, Declared, bool)>,
    /// Its author's cases, as JSON.
    pub examples: String,
    pub table: PlugbayOp,
}

/// A copy of the value with which a plugin declared an attribute.
#[derive(Clone)]
pub(crate) enum Declared {
    Int(i64),
    Float(f64),
    String(Vec<u8>),
    Ints(Vec<i64>),
    Floats(Vec<f64>),
}

impl Declared {
    pub(crate) fn copy(value: Attribute<'_>) -> Option<Self> {
        Some(match value {
            Attribute::Int(value) => Self::Int(value),
            Attribute::Float(value) => Self::Float(value),
            Attribute::String(value) => Self::String(value.into()),
            Attribute::Ints(values) => Self::Ints(values.into()),
            Attribute::Floats(values) => Self::Floats(values.into()),
            _ => return None,
        })
    }
}

/// ONNX's own domain has two spellings. The host uses the empty one.
pub(crate) fn canonical_domain(domain: &str) -> &str {
    if domain == "ai.onnx" { "" } else { domain }
}

macro_rules! shared_between_threads {
    ($($name:ty),*) => {$(
        // SAFETY: the pointers are the plugin's own state, and the ABI lets any thread pass it back.
        unsafe impl Send for $name {}
        // SAFETY: as above.
        unsafe impl Sync for $name {}
    )*};
}
shared_between_threads!(Plugin, DeviceKind, Scheme, Connector, Kernel, CustomOp);

/// Everything that one plugin registered.
pub(crate) struct Offer {
    pub plugin: Arc<Plugin>,
    pub options: Vec<OptionInfo>,
    pub kinds: Vec<Arc<DeviceKind>>,
    pub schemes: Vec<Arc<Scheme>>,
    pub connectors: Vec<Arc<Connector>>,
    pub kernels: Vec<Arc<Kernel>>,
    pub ops: Vec<Arc<CustomOp>>,
}

impl Offer {
    /// What only one plugin can have at a time, besides its name, in words.
    pub(super) fn claims(&self) -> impl Iterator<Item = String> {
        (self.kinds.iter().map(|kind| format!("the device kind {}", kind.name)))
            .chain(self.schemes.iter().map(|scheme| format!("the scheme {}://", scheme.name)))
            .chain(self.connectors.iter().map(|it| format!("the devices at {}://", it.scheme)))
            .chain(
                self.ops
                    .iter()
                    .map(|op| format!("the op {}.{} (form {})", op.domain, op.name, op.table.form)),
            )
    }
}
