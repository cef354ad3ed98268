//! The runtime: a set of loaded plugins, and the devices and filesystems that they bring.

use std::collections::BTreeMap;
use std::num::NonZeroUsize;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::thread;

use plugbay_api::raw::PlugbayInit;

use crate::devices::Devices;
use crate::eager::Settings;
use crate::fs::Files;
use crate::plugin::{self, Options, Registry};
use crate::serve::{Role, Server, Shares};
use crate::{
    Device, DeviceListing, Error, ForeignLoader, Placement, PluginInfo, PluginSource, Result,
    isolation,
};

/// A set of loaded plugins. Two runtimes share nothing. Clones share everything, and what a runtime
/// has made keeps working after it is dropped.
///
/// A plugin is native code that runs with all the rights of the process. Load only those you trust.
#[derive(Clone)]
pub struct Runtime {
    registry: Arc<Registry>,
    devices: Arc<Devices>,
    files: Files,
}

/// Configures a [`Runtime`].
#[must_use]
pub struct RuntimeBuilder {
    /// Each with whether it is isolated.
    plugins: Vec<(PathBuf, bool)>,
    packaged: Vec<(PathBuf, Option<String>)>,
    options: BTreeMap<String, Options>,
    loaders: Vec<Box<dyn ForeignLoader>>,
    threads: Option<NonZeroUsize>,
    settings: Settings,
    discover: bool,
    linked_plugins: bool,
}

impl RuntimeBuilder {
    /// Loads this plugin, ahead of any that is discovered. If it cannot load, `build` fails.
    pub fn plugin(mut self, path: impl Into<PathBuf>) -> Self {
        self.plugins.push((path.into(), false));
        self
    }

    /// As [`plugin`](Self::plugin), but in a child process. If the plugin crashes or hangs there, the
    /// calls in flight fail, and its devices can be opened again. That is no sandbox.
    pub fn isolated_plugin(mut self, path: impl Into<PathBuf>) -> Self {
        self.plugins.push((path.into(), true));
        self
    }

    /// Offers a plugin that the caller found in a package, as [`PluginSource::Package`]. If it cannot
    /// load it is skipped, and [`Runtime::plugins`] gives the reason.
    pub fn packaged_plugin(mut self, path: impl Into<PathBuf>) -> Self {
        self.packaged.push((path.into(), None));
        self
    }

    /// Records that the package at `path` promised a plugin and gave none, so that the reason is
    /// shown as a refused plugin's is.
    pub fn broken_package(mut self, path: impl Into<PathBuf>, reason: &str) -> Self {
        self.packaged.push((path.into(), Some(reason.into())));
        self
    }

    /// Sets a plugin's option. If no loaded plugin takes it, `build` fails.
    pub fn option(mut self, plugin: &str, key: &str, value: &str) -> Self {
        self.options.entry(plugin.into()).or_default().insert(key.into(), value.into());
        self
    }

    /// Accepts another system's kind of plugin too, from every source.
    pub fn foreign_loader(mut self, loader: impl ForeignLoader) -> Self {
        self.loaders.push(Box::new(loader));
        self
    }

    /// How many threads an op may use, the caller's included, up to 1024. By default, one for each core.
    pub fn threads(self, threads: NonZeroUsize) -> Self {
        Self { threads: Some(threads), ..self }
    }

    /// What eager ops do with inputs on other devices, outside a [`Placement::scope`]. By default
    /// they copy them.
    pub fn placement(mut self, placement: Placement) -> Self {
        self.settings.placement = placement;
        self
    }

    /// Whether every op is waited for, outside a [`synchronous`](crate::synchronous) scope. Off by default.
    pub fn synchronous(mut self, synchronous: bool) -> Self {
        self.settings.synchronous = synchronous;
        self
    }

    /// Whether to look in `PLUGBAY_PLUGIN_PATH`, in the user's plugin folder and beside the
    /// executable or shared library that holds the runtime. On by default.
    pub fn discover(self, discover: bool) -> Self {
        Self { discover, ..self }
    }

    /// Whether to load the plugins that the `linked-plugins` feature links in. On by default.
    pub fn linked_plugins(self, linked_plugins: bool) -> Self {
        Self { linked_plugins, ..self }
    }

    /// Loads the plugins. No device or filesystem is opened yet.
    pub fn build(self) -> Result<Runtime> {
        let runtime = self.build_with_any_options()?;
        runtime.registry.check_options().map(|()| runtime)
    }

    /// As `build`, and options may be for plugins that are not loaded.
    pub(crate) fn build_with_any_options(self) -> Result<Runtime> {
        if let Some(threads) = self.threads.filter(|threads| threads.get() > MOST_THREADS) {
            return Err(Error::invalid(format!(
                "{threads} threads are too many; ask for at most {MOST_THREADS}"
            )));
        }
        let threads = self.threads.or_else(|| thread::available_parallelism().ok());
        let registry = Arc::new(Registry::new(
            threads.unwrap_or(NonZeroUsize::MIN),
            self.options,
            self.loaders,
            isolation::isolate,
        ));
        for (path, is_isolated) in &self.plugins {
            registry.load_explicit(path, &Options::new(), *is_isolated)?;
        }
        if self.discover {
            plugin::discover(&registry);
        }
        plugin::load_packaged(&registry, self.packaged);
        for &init in LINKED.iter().filter(|_| self.linked_plugins) {
            // SAFETY: the SDK made these functions.
            unsafe { registry.load_init(init, PluginSource::Linked)? };
        }
        let devices = Arc::new(Devices::new(Arc::clone(&registry), self.settings, None));
        Ok(Runtime { devices, files: Files::new(Arc::clone(&registry)), registry })
    }
}

/// Many more would exhaust the process's memory mappings, which aborts it.
const MOST_THREADS: usize = 1024;

const LINKED: &[PlugbayInit] = &[
    #[cfg(feature = "linked-plugins")]
    plugbay_api::plugin_init!(plugbay_cpu::PLUGIN),
    #[cfg(feature = "linked-plugins")]
    plugbay_api::plugin_init!(plugbay_posix::PLUGIN),
];

impl Runtime {
    /// A runtime with every plugin that is discovered or linked in.
    pub fn new() -> Result<Self> {
        Self::builder().build()
    }

    /// Starts configuring a runtime.
    pub fn builder() -> RuntimeBuilder {
        let (plugins, packaged, options, settings) = Default::default();
        RuntimeBuilder {
            plugins,
            packaged,
            options,
            settings,
            loaders: Vec::new(),
            threads: None,
            discover: true,
            linked_plugins: true,
        }
    }

    /// The user's plugin folder, `$XDG_DATA_HOME/plugbay/plugins`, by default under
    /// `~/.local/share`. It need not exist. `None` if the user has no home folder.
    pub fn user_plugin_folder() -> Option<PathBuf> {
        plugin::user_folder()
    }

    /// Adds a plugin, with options as keys and values, and returns its name. It goes ahead of any
    /// that was discovered, but open devices, open files and plans keep what they have. On failure
    /// nothing changes. A library is never unloaded, so a rebuilt one needs a new path.
    pub fn load_plugin(&self, path: impl AsRef<Path>, options: &[(&str, &str)]) -> Result<String> {
        self.load(path.as_ref(), options, false)
    }

    /// As [`load_plugin`](Self::load_plugin), in a child process. See [`RuntimeBuilder::isolated_plugin`].
    pub fn load_isolated_plugin(
        &self,
        path: impl AsRef<Path>,
        options: &[(&str, &str)],
    ) -> Result<String> {
        self.load(path.as_ref(), options, true)
    }

    fn load(&self, path: &Path, options: &[(&str, &str)], is_isolated: bool) -> Result<String> {
        let options = options.iter().map(|&(key, value)| (key.into(), value.into())).collect();
        self.registry.load_explicit(path, &options, is_isolated)
    }

    /// Adds a plugin that is part of this program, as [`load_plugin`](Self::load_plugin) adds a
    /// file. `plugbay_api::plugin_init!` makes `init`.
    ///
    /// # Safety
    /// `init` keeps the contract of `plugbay_plugin_init`, as those from that macro do.
    pub unsafe fn link_plugin(&self, init: PlugbayInit) -> Result<String> {
        // SAFETY: the caller's promise.
        unsafe { self.registry.load_init(init, PluginSource::Explicit) }
    }

    /// Every plugin that was found or named, in order of precedence, and what became of it.
    pub fn plugins(&self) -> Vec<PluginInfo> {
        self.registry.report()
    }

    /// Every kind of device that a plugin registers, with its devices. None is opened.
    pub fn devices(&self) -> Vec<DeviceListing> {
        self.devices.list()
    }

    /// A device such as `cuda:1` or `grpc://HOST:PORT/cuda:1`, opened on first use, and again once it
    /// is lost. A bare kind means its first device.
    pub fn device(&self, name: &str) -> Result<Device> {
        self.devices.get(name)
    }

    /// Files and directories, on every scheme.
    pub fn files(&self) -> &Files {
        &self.files
    }

    /// What `plugbay serve` serves sessions with. Each may have so many bytes of the host's memory,
    /// and of a device's.
    #[doc(hidden)]
    pub fn server(&self, shares: Shares, most_memory: (u64, u64)) -> Server {
        let role = Role::Network { shares: Arc::new(shares), most_memory };
        Server { registry: Arc::clone(&self.registry), role }
    }

    pub(crate) fn registry(&self) -> &Arc<Registry> {
        &self.registry
    }
}
