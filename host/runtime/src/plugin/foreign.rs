//! The hook through which a front lets the runtime load another system's kind of plugin.

use std::ffi::c_void;
use std::path::Path;
use std::ptr::NonNull;

use plugbay_api::Registrar;
use plugbay_api::raw::{Growable, PlugbayError, PlugbayHost, PlugbayPlugin};

use super::library;
use crate::Result;

/// Adapts one kind of library that is not a Plugbay plugin. Give it to
/// [`RuntimeBuilder::foreign_loader`](crate::RuntimeBuilder::foreign_loader).
pub trait ForeignLoader: Send + Sync + 'static {
    /// The symbol that marks such a library. One that also exports `plugbay_plugin_init` is loaded
    /// as a Plugbay plugin.
    fn entry_point(&self) -> &str;

    /// Loads a library that exports that symbol. It is called once for each runtime.
    fn load(&self, library: &ForeignLibrary<'_>) -> Result<ForeignPlugin>;
}

/// A sound shared library for this machine, none of whose code has run yet.
pub struct ForeignLibrary<'a> {
    pub(super) path: &'a Path,
    pub(super) image: &'a [u8],
    pub(super) entry_point: &'a str,
}

impl ForeignLibrary<'_> {
    /// Its file's bytes.
    pub fn image(&self) -> &[u8] {
        self.image
    }

    /// Loads it for good, and gives the address of the loader's entry point.
    pub fn open(&self) -> Result<NonNull<c_void>> {
        let remedy = "this process does not provide it, so only the plugin's own host can load it";
        library::load(self.path, self.entry_point, remedy)
    }
}

type Register = Box<dyn FnOnce(&mut Registrar<'_>) -> Result<()>>;

/// What a foreign library is to the runtime.
pub struct ForeignPlugin {
    name: String,
    description: String,
    register: Register,
}

impl ForeignPlugin {
    /// `name` and `register` are as for [`plugbay_api::Plugin::new`]. `description` is one line.
    pub fn new(
        name: impl Into<String>,
        description: impl Into<String>,
        register: impl FnOnce(&mut Registrar<'_>) -> Result<()> + 'static,
    ) -> Self {
        Self { name: name.into(), description: description.into(), register: Box::new(register) }
    }

    /// # Safety
    /// `host` is a table that was made for an init.
    pub(crate) unsafe fn init(self, host: *const PlugbayHost, version: &str) -> *mut PlugbayError {
        let declared = PlugbayPlugin {
            name: self.name.as_str().into(),
            version: version.into(),
            description: self.description.as_str().into(),
            ..Growable::EMPTY
        };
        // SAFETY: the caller's promise; the strings outlive the call.
        unsafe { Registrar::run(host, declared, self.register) }
    }
}
