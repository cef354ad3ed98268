//! The entry point, the host's table, and how a plugin introduces itself.

use std::ffi::c_void;

use super::{
    PlugbayConnector, PlugbayContext, PlugbayDeviceKind, PlugbayEntrySink, PlugbayError,
    PlugbayFilesystem, PlugbayKernel, PlugbayOp, PlugbayStr,
};

/// The type of `plugbay_plugin_init`, the one symbol that a plugin exports.
///
/// It calls `host->declare`, then registers what it offers. It runs once for each runtime that
/// loads the plugin, perhaps on several threads at once, and should be quick: drivers, threads and
/// sockets belong to the instances that are opened later. If it returns an error, or any of its
/// registrations failed, nothing that it registered is kept.
pub type PlugbayInit = unsafe extern "C" fn(host: *const PlugbayHost) -> *mut PlugbayError;

/// Where one field lay when a plugin was built. Frozen.
#[repr(C)]
#[derive(Clone, Copy, Debug)]
#[cfg_attr(feature = "layout", derive(abi_stable::StableAbi))]
pub struct PlugbayField {
    /// The struct and the field, as in `PlugbayHost.log`.
    pub name: PlugbayStr,
    /// The field's offset in its struct.
    pub offset: u32,
    /// The field's size.
    pub size: u32,
}

/// The plugin's instances and handles work in a forked child, even if another thread was inside
/// the plugin at the fork. Without this flag the child never calls or destroys what it inherited,
/// and opens new instances. So it does for a device with streams, whatever the plugin declares.
pub const PLUGBAY_PLUGIN_FORK_SAFE: u32 = 1;

/// Who a plugin is. Its first three fields stay the same in every major version.
#[repr(C)]
#[derive(Clone, Copy)]
#[cfg_attr(feature = "layout", derive(abi_stable::StableAbi))]
pub struct PlugbayPlugin {
    /// `sizeof(PlugbayPlugin)`.
    pub struct_size: u64,
    /// `PLUGBAY_ABI_MAJOR`.
    pub abi_major: u32,
    /// `PLUGBAY_ABI_MINOR`.
    pub abi_minor: u32,
    /// Lower-case letters, digits, `-` and `_`, starting with a letter. Users name it in options.
    pub name: PlugbayStr,
    /// The plugin's own version, in any form. May be empty.
    pub version: PlugbayStr,
    /// One line on what it is. May be empty.
    pub description: PlugbayStr,
    /// Hosts with a lower minor version refuse the plugin. 0 loads in all of them.
    pub minimum_host_minor: u32,
    /// `PLUGBAY_PLUGIN_` flags.
    pub flags: u32,
    /// The layout that the plugin was built with: an array initialised from `PLUGBAY_FIELDS`. The
    /// host refuses the plugin if a field that both have lies elsewhere. If null, it checks nothing.
    pub fields: *const PlugbayField,
    /// The length of `fields`.
    pub field_count: u64,
    /// Passed to `destroy`.
    pub state: *mut c_void,
    /// Frees `state` and the `state` of everything registered. Called at most once, after every
    /// instance is closed, or after a failed or refused init if `declare` had succeeded. May block.
    /// If null, nothing is called.
    pub destroy: Option<unsafe extern "C" fn(state: *mut c_void)>,
}

/// Something failed that no returned error reports.
pub const PLUGBAY_LOG_ERROR: u32 = 1;
/// Something that the user should see.
pub const PLUGBAY_LOG_WARNING: u32 = 2;
/// Shown when the user asks for more.
pub const PLUGBAY_LOG_INFO: u32 = 3;
/// For the plugin's author.
pub const PLUGBAY_LOG_DEBUG: u32 = 4;

/// The option's value is never shown.
pub const PLUGBAY_OPTION_SECRET: u32 = 1;

/// Everything that the host does for a plugin, which therefore imports no symbol from it.
///
/// No slot is null. Pass each the pointer that you were given, never a copy of the struct. The
/// table given to init lasts until `PlugbayPlugin.destroy` returns, and one given to `open` until
/// that instance's `close` returns. `declare` and the `register_` slots work only during init;
/// they copy what they are given, and the host remembers a failure, so init may just release it.
/// The other slots may be called from any thread at any time. The first four fields stay the same
/// in every major version.
#[repr(C)]
#[derive(Clone, Copy)]
#[cfg_attr(feature = "layout", derive(abi_stable::StableAbi))]
pub struct PlugbayHost {
    /// The host's `sizeof(PlugbayHost)`. Check it before using a slot added after ABI 1.0.
    pub struct_size: u64,
    /// The host's `PLUGBAY_ABI_MAJOR`.
    pub abi_major: u32,
    /// The host's `PLUGBAY_ABI_MINOR`.
    pub abi_minor: u32,
    /// Introduces the plugin. Call it first and once. If it fails, return its error and touch no
    /// other slot: the host may be of another major version.
    pub declare: Option<
        unsafe extern "C" fn(
            host: *const PlugbayHost,
            plugin: *const PlugbayPlugin,
        ) -> *mut PlugbayError,
    >,
    /// Makes an error from a `PLUGBAY_CODE_` value and a message, which it copies. The caller owns
    /// the result and may set its flags. Never returns null, and does not block. This function
    /// pointer lasts as long as the process.
    pub error: Option<unsafe extern "C" fn(code: u32, message: PlugbayStr) -> *mut PlugbayError>,
    /// Logs one line at a `PLUGBAY_LOG_` level, under the plugin's name. May block briefly.
    pub log:
        Option<unsafe extern "C" fn(host: *const PlugbayHost, level: u32, message: PlugbayStr)>,
    /// Looks up an option. Returns 0 if it is not set; otherwise 1, with `*value` valid as long as
    /// `host`. The table given to `open` also has that instance's own options. Since 1.1, the key
    /// `KEY#depth` says which of the nested sets of those gave KEY, counting from 1; it is not set
    /// for the plugin's own. Does not block.
    pub option: Option<
        unsafe extern "C" fn(
            host: *const PlugbayHost,
            key: PlugbayStr,
            value: *mut PlugbayStr,
        ) -> u32,
    >,
    /// Declares an option, with `PLUGBAY_OPTION_` flags. The host refuses undeclared ones.
    pub register_option: Option<
        unsafe extern "C" fn(
            host: *const PlugbayHost,
            key: PlugbayStr,
            description: PlugbayStr,
            flags: u32,
        ) -> *mut PlugbayError,
    >,
    /// Registers a kind of device.
    pub register_device: Option<
        unsafe extern "C" fn(
            host: *const PlugbayHost,
            kind: *const PlugbayDeviceKind,
        ) -> *mut PlugbayError,
    >,
    /// Registers a kernel. Its op and its kind of device may be registered later, by any plugin.
    pub register_kernel: Option<
        unsafe extern "C" fn(
            host: *const PlugbayHost,
            kernel: *const PlugbayKernel,
        ) -> *mut PlugbayError,
    >,
    /// Registers an op in a domain of the plugin's own.
    pub register_op: Option<
        unsafe extern "C" fn(host: *const PlugbayHost, op: *const PlugbayOp) -> *mut PlugbayError,
    >,
    /// Registers a URI scheme.
    pub register_filesystem: Option<
        unsafe extern "C" fn(
            host: *const PlugbayHost,
            filesystem: *const PlugbayFilesystem,
        ) -> *mut PlugbayError,
    >,
    /// How many threads `parallel_for` can use, the caller's included. At least 1. Does not block.
    pub thread_count: Option<unsafe extern "C" fn(host: *const PlugbayHost) -> u32>,
    /// Calls `task(argument, i)` once for each `i` below `count`, in any order, on the calling
    /// thread and the host's pool, and returns when all have. Tasks compute: they must not wait
    /// for each other or for I/O. They may call `parallel_for` themselves.
    // abi_stable cannot describe a function that takes a function, so the manifest has this type
    // from the source.
    #[cfg_attr(feature = "layout", sabi(unsafe_change_type = Option<extern "C" fn()>))]
    pub parallel_for: Option<
        unsafe extern "C" fn(
            host: *const PlugbayHost,
            count: u64,
            task: Option<unsafe extern "C" fn(argument: *mut c_void, index: u64)>,
            argument: *mut c_void,
        ),
    >,
    /// Opens a file of any scheme for reading, and describes it to `sink`. The caller owns `*file`
    /// and closes it with `close_uri`. `context` (one that the host gave) and `sink` (the caller's
    /// own) may be null. Blocks. Not for use during init.
    pub open_uri: Option<
        unsafe extern "C" fn(
            host: *const PlugbayHost,
            context: *const PlugbayContext,
            uri: PlugbayStr,
            sink: *const PlugbayEntrySink,
            file: *mut *mut c_void,
        ) -> *mut PlugbayError,
    >,
    /// Reads from a file that `open_uri` gave. `*count` is less than `length` only at the end of
    /// the file. `context` may be null. Blocks. Several threads may read one file at once.
    pub read_uri: Option<
        unsafe extern "C" fn(
            file: *mut c_void,
            context: *const PlugbayContext,
            offset: u64,
            buffer: *mut c_void,
            length: u64,
            count: *mut u64,
        ) -> *mut PlugbayError,
    >,
    /// Closes a file that `open_uri` gave, once no read of it is running. May block.
    pub close_uri: Option<unsafe extern "C" fn(file: *mut c_void)>,
    /// Keeps `host` valid until a matching `release`, for a plugin that needs it for longer than
    /// it is lent. Does not block.
    pub retain: Option<unsafe extern "C" fn(host: *const PlugbayHost)>,
    /// Undoes one `retain`. May block briefly.
    pub release: Option<unsafe extern "C" fn(host: *const PlugbayHost)>,
    /// Looks up a table of further host functions by its versioned name. Returns null for a name
    /// that this host does not know; ABI 1.0 defines none. Does not block.
    pub extension:
        Option<unsafe extern "C" fn(host: *const PlugbayHost, name: PlugbayStr) -> *const c_void>,
    /// Since 1.1. Registers a scheme of devices' addresses.
    pub register_connector: Option<
        unsafe extern "C" fn(
            host: *const PlugbayHost,
            connector: *const PlugbayConnector,
        ) -> *mut PlugbayError,
    >,
}
