//! A plugin's description, its entry point, and the registrar that its init receives.

use std::any::Any;
use std::ffi::c_void;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};

use crate::boundary::{destroy, guard, into_handle};
use crate::host::slot;
use crate::raw::{self, Growable, PlugbayError, PlugbayHost, PlugbayPlugin};
use crate::{Error, Host, Result};

/// Who a plugin is, and the function that registers what it offers.
#[derive(Clone, Copy)]
pub struct Plugin {
    name: &'static str,
    version: &'static str,
    description: &'static str,
    flags: u32,
    minimum_host_minor: u32,
    register: fn(&mut Registrar) -> Result<()>,
}

impl Plugin {
    /// `name` is lower-case letters, digits, `-` and `_`. `register` runs once for each runtime that
    /// loads the plugin, and should be quick: drivers, threads and sockets belong to instances.
    pub const fn new(
        name: &'static str,
        version: &'static str,
        register: fn(&mut Registrar) -> Result<()>,
    ) -> Self {
        Self { name, version, description: "", flags: 0, minimum_host_minor: 0, register }
    }

    /// One line on what the plugin is.
    #[must_use]
    pub const fn description(mut self, description: &'static str) -> Self {
        self.description = description;
        self
    }

    /// Says that instances and handles work in a forked child, even if another thread was inside
    /// the plugin at the fork: the plugin has no threads, locks or connections.
    #[must_use]
    pub const fn fork_safe(mut self) -> Self {
        self.flags |= raw::PLUGBAY_PLUGIN_FORK_SAFE;
        self
    }

    /// Makes hosts whose ABI has a lower minor version refuse the plugin.
    #[must_use]
    pub const fn minimum_host_minor(mut self, minor: u32) -> Self {
        self.minimum_host_minor = minor;
        self
    }

    /// The body of the entry point that [`export_plugin!`](crate::export_plugin) writes.
    ///
    /// # Safety
    /// `host` is the table that a host passed to `plugbay_plugin_init`.
    pub unsafe fn init(self, host: *const PlugbayHost) -> *mut PlugbayError {
        let declared = PlugbayPlugin {
            name: self.name.into(),
            version: self.version.into(),
            description: self.description.into(),
            minimum_host_minor: self.minimum_host_minor,
            flags: self.flags,
            ..Growable::EMPTY
        };
        // SAFETY: the caller's promise; the strings are static.
        unsafe { Registrar::run(host, declared, self.register) }
    }
}

static INITS: AtomicUsize = AtomicUsize::new(1);

/// The `state` of everything registered, which lives until the host destroys the plugin.
type Kept = Vec<Arc<dyn Any + Send + Sync>>;

/// Takes a plugin's registrations. If any fails, the host keeps none.
pub struct Registrar<'a> {
    pub(crate) host: &'a Host,
    kept: &'a mut Kept,
    /// The plugin's.
    pub(crate) name: String,
    /// Tells this init from every other. Never 0.
    pub(crate) number: usize,
}

impl Registrar<'_> {
    /// Declares a plugin with the strings, flags and minimum host of `declared`, and then runs
    /// `register`. The host uses it for foreign plugins, which are named only at run time.
    ///
    /// # Safety
    /// `host` is a table that a host made for an init, and the strings are valid.
    #[doc(hidden)]
    pub unsafe fn run(
        host: *const PlugbayHost,
        declared: PlugbayPlugin,
        register: impl FnOnce(&mut Registrar) -> Result<()>,
    ) -> *mut PlugbayError {
        guard(|| {
            let state = into_handle(Kept::new());
            let plugin = PlugbayPlugin {
                abi_major: raw::PLUGBAY_ABI_MAJOR,
                abi_minor: raw::PLUGBAY_ABI_MINOR,
                fields: raw::FIELDS.as_ptr(),
                field_count: raw::FIELDS.len() as u64,
                state,
                destroy: Some(destroy::<Kept>),
                ..declared
            };
            // SAFETY: `declare` lies here in every major version. If it succeeds the host owns
            // `state`, and does not destroy it before init returns; otherwise it is still ours.
            unsafe {
                Error::check(slot!(host, declare)(host, &plugin))
                    .inspect_err(|_| destroy::<Kept>(state))?;
                register(&mut Registrar {
                    host: &Host::lent(host),
                    kept: &mut *state.cast(),
                    name: declared.name.text(),
                    number: INITS.fetch_add(1, Ordering::Relaxed),
                })
            }
        })
    }

    /// The host, with the plugin's options.
    pub fn host(&self) -> &Host {
        self.host
    }

    /// Declares an option, which users set as `PLUGIN.KEY=VALUE` and [`Host::option`] reads.
    pub fn option(&mut self, key: &str, description: &str) -> Result<()> {
        self.declare_option(key, description, 0)
    }

    /// Declares an option whose value is never shown.
    pub fn secret_option(&mut self, key: &str, description: &str) -> Result<()> {
        self.declare_option(key, description, raw::PLUGBAY_OPTION_SECRET)
    }

    fn declare_option(&mut self, key: &str, description: &str, flags: u32) -> Result<()> {
        let host = self.host.0;
        // SAFETY: a registrar exists only during init, and the host copies the strings.
        unsafe {
            Error::check(slot!(host, register_option)(host, key.into(), description.into(), flags))
        }
    }

    /// Keeps `state` for as long as the host may pass its address to a callback.
    #[doc(hidden)]
    pub fn keep<T: Send + Sync + 'static>(&mut self, state: T) -> *mut c_void {
        let state = Arc::new(state);
        let address = Arc::as_ptr(&state).cast_mut().cast();
        self.kept.push(state);
        address
    }
}

/// Makes the [`PlugbayInit`](crate::raw::PlugbayInit) function of a [`Plugin`] without exporting
/// it, for linking the plugin into a host.
#[macro_export]
macro_rules! plugin_init {
    ($plugin:expr) => {{
        unsafe extern "C" fn plugbay_init(
            host: *const $crate::raw::PlugbayHost,
        ) -> *mut $crate::raw::PlugbayError {
            let plugin: $crate::Plugin = $plugin;
            // SAFETY: only a host calls this, with its table.
            unsafe { plugin.init(host) }
        }
        plugbay_init as $crate::raw::PlugbayInit
    }};
}

/// Exports a [`Plugin`] as the library's entry point. Call it once, in a `cdylib`.
#[macro_export]
macro_rules! export_plugin {
    ($plugin:expr) => {
        const _: () = {
            #[unsafe(no_mangle)]
            unsafe extern "C" fn plugbay_plugin_init(
                host: *const $crate::raw::PlugbayHost,
            ) -> *mut $crate::raw::PlugbayError {
                let init = $crate::plugin_init!($plugin);
                // SAFETY: only a host calls this, with its table.
                unsafe { init(host) }
            }
        };
    };
}
