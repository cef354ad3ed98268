//! What a runtime tells its users about its plugins.

use std::fmt;
use std::path::PathBuf;

use plugbay_api::fs::Capabilities;

use crate::DType;

/// Where a plugin came from. An earlier source wins over a later one.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
#[non_exhaustive]
pub enum PluginSource {
    /// Named on the command line, or through the API.
    Explicit,
    /// In a folder of `PLUGBAY_PLUGIN_PATH`. An earlier folder wins.
    SearchPath,
    /// In `$XDG_DATA_HOME/plugbay/plugins`.
    UserFolder,
    /// In a package that the front found, such as one installed by pip.
    Package,
    /// A `libplugbay_plugin_*.so` beside the executable or shared library that holds the runtime.
    Shipped,
    /// Linked into the executable.
    Linked,
}

impl fmt::Display for PluginSource {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.pad(match self {
            Self::Explicit => "explicit",
            Self::SearchPath => "search-path",
            Self::UserFolder => "user-folder",
            Self::Package => "package",
            Self::Shipped => "shipped",
            Self::Linked => "linked",
        })
    }
}

/// What became of a plugin.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum PluginStatus {
    /// It is in use.
    Loaded,
    /// A plugin from an earlier source has its name.
    Shadowed,
    /// The same bytes were loaded from another path.
    Duplicate,
    /// It could not be loaded.
    Refused,
}

impl fmt::Display for PluginStatus {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.pad(match self {
            Self::Loaded => "loaded",
            Self::Shadowed => "shadowed",
            Self::Duplicate => "duplicate",
            Self::Refused => "refused",
        })
    }
}

/// One plugin that a runtime found or was given.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct PluginInfo {
    /// Its name, or empty if it was refused or is a duplicate.
    pub name: String,
    /// Its own version.
    pub version: String,
    /// What it says that it is.
    pub description: String,
    /// Its file, unless it is linked in.
    pub path: Option<PathBuf>,
    /// Where it came from.
    pub source: PluginSource,
    /// Whether it runs in a child process.
    pub is_isolated: bool,
    /// What became of it.
    pub status: PluginStatus,
    /// Why it is not loaded or, if it is, which of its offers are not used, and why.
    pub notes: Vec<String>,
    /// The kinds of device that it registers.
    pub device_kinds: Vec<String>,
    /// The URI schemes that it registers.
    pub schemes: Vec<SchemeInfo>,
    /// The kernels that it registers.
    pub kernels: Vec<KernelInfo>,
    /// The custom ops that it registers, as `DOMAIN.NAME`.
    pub ops: Vec<String>,
    /// The options that it takes.
    pub options: Vec<OptionInfo>,
}

/// A URI scheme that a plugin registers.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct SchemeInfo {
    /// The scheme, without `://`.
    pub name: String,
    /// What it declares that it can do.
    pub capabilities: Capabilities,
}

/// A kernel that a plugin registers.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct KernelInfo {
    /// The op's domain. Empty for ONNX's.
    pub domain: String,
    /// The op's name.
    pub op: String,
    /// The number of the form, or 0 for the op's first.
    pub form: u32,
    /// The kind of device that it runs on.
    pub device_kind: String,
    /// The element types that it takes.
    pub dtypes: Vec<DType>,
}

/// An option that a plugin takes.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct OptionInfo {
    /// Its name.
    pub key: String,
    /// What it does.
    pub description: String,
    /// What it is set to. A secret reads `(secret)`, and an address's password or query `...`.
    pub value: Option<String>,
    /// Whether its plugin declared it as secret.
    pub is_secret: bool,
}
