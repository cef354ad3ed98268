//! The table of functions that a plugin receives, and the state behind it.
//!
//! Plugins call these functions under the contract of `PlugbayHost`: `host` is a pointer that the
//! host gave and that is still valid, and every other pointer is valid for the call.

use std::ffi::c_void;
use std::sync::{Arc, OnceLock, Weak};
use std::{ptr, slice};

use parking_lot::Mutex;
use plugbay_api::Host;
use plugbay_api::fs::Entry;
use plugbay_api::raw::*;

use super::offer::{Offer, check_options};
use super::pool::Pool;
use super::registration::Transaction;
use super::{Cancellation, OptionInfo, Options, secrets};
use crate::{Code, Error, Result, escape};

/// How a plugin reads a URI of any scheme. The filesystem layer implements it.
pub(crate) trait OpenUri: Send + Sync {
    fn open_uri(&self, cancellation: &Cancellation, uri: &[u8])
    -> Result<(Box<dyn ReadAt>, Entry)>;
}

/// A file that [`OpenUri`] opened.
pub(crate) trait ReadAt: Send + Sync {
    /// The count is short only at the end of the file.
    fn read_at(&self, cancellation: &Cancellation, offset: u64, buffer: &mut [u8])
    -> Result<usize>;
}

/// What all of a runtime's plugins share.
pub(super) struct Services {
    pub pool: Pool,
    /// Weak, because the filesystem layer owns plugin instances, which own this.
    pub files: OnceLock<Weak<dyn OpenUri>>,
}

/// A `PlugbayHost` for one plugin, or for one of its instances.
#[derive(Clone)]
pub(crate) struct HostTable(Arc<State>);

#[repr(C)]
struct State {
    table: PlugbayHost,
    services: Arc<Services>,
    /// The plugin's name and option values, once it has declared itself.
    identity: OnceLock<(String, Options)>,
    /// The options that it declared, once init has succeeded.
    declared: OnceLock<Vec<OptionInfo>>,
    /// Which of those are secret.
    secret_keys: Mutex<Vec<String>>,
    /// Present only during init.
    transaction: Mutex<Option<Transaction>>,
    /// What serves `open_uri` in place of the runtime's own filesystems.
    files: OnceLock<Weak<dyn OpenUri>>,
}

impl State {
    fn censor(&self, text: &str) -> String {
        let options = self.identity.get().map(|(_, options)| options);
        let keys = self.secret_keys.lock();
        let values = keys.iter().filter_map(|key| Some(options?.get(key)?.as_str()));
        escape::message(&secrets::hide_in_text(text, values))
    }
}

impl HostTable {
    fn new(services: Arc<Services>) -> Self {
        let (identity, declared, secret_keys, transaction, files) = Default::default();
        let table = TABLE;
        Self(Arc::new(State {
            table,
            services,
            identity,
            declared,
            secret_keys,
            transaction,
            files,
        }))
    }

    /// Runs a plugin's init, and returns all it registered or nothing.
    ///
    /// # Safety
    /// `init` keeps the ABI's contract.
    pub(super) unsafe fn initialise(
        services: &Arc<Services>,
        transaction: Transaction,
        init: super::library::Init,
    ) -> Result<Offer> {
        let host = Self::new(Arc::clone(services));
        *host.0.transaction.lock() = Some(transaction);
        // SAFETY: the caller's promise.
        let returned = unsafe { Error::check(init(host.raw())) }.map_err(|it| host.censor(it));
        let transaction =
            host.0.transaction.lock().take().expect("only this function takes the transaction");
        let offer = transaction.finish(returned)?;
        host.0.declared.get_or_init(|| offer.options.clone());
        Ok(offer)
    }

    /// A table for one instance. Each of `layers` stands over the plugin's options and the layers
    /// before it, and `KEY#depth` tells the plugin which one set a key, counting from 1.
    pub(crate) fn with_options(&self, layers: &[Options]) -> Result<Self> {
        let (name, mut merged) = self.0.identity.get().cloned().unwrap_or_default();
        for (depth, options) in (1_usize..).zip(layers) {
            check_options(&name, self.0.declared.get().map_or(&[], Vec::as_slice), options)?;
            merged.extend(options.clone());
            merged.extend(options.keys().map(|key| (format!("{key}#depth"), depth.to_string())));
        }
        let host = Self::new(Arc::clone(&self.0.services));
        host.set_identity(name, merged);
        host.inherit_secrets(self);
        Ok(host)
    }

    /// Hides the options that `other` hides.
    pub(super) fn inherit_secrets(&self, other: &Self) {
        let keys = other.0.secret_keys.lock().clone();
        self.0.secret_keys.lock().extend(keys);
    }

    /// What serves `open_uri` for a table that the host gave, and for its runtime as a whole.
    pub(crate) fn uris_of(host: &Host) -> [Option<Weak<dyn OpenUri>>; 2] {
        // SAFETY: a `Host` in this crate has one of the host's own tables, and keeps it alive.
        let State { files, services, .. } = unsafe { state(host.raw()) };
        [files.get().or(services.files.get()), services.files.get()].map(Option::<&_>::cloned)
    }

    /// Makes this instance read URIs through `files`, whose options may not be the runtime's.
    pub(crate) fn serve_uris(&self, files: Weak<dyn OpenUri>) {
        self.0.files.get_or_init(|| files);
    }

    pub(super) fn set_identity(&self, name: String, options: Options) {
        self.0.identity.get_or_init(|| (name, options));
    }

    /// The option values that the plugin sees.
    pub(crate) fn options(&self) -> Option<&Options> {
        self.0.identity.get().map(|(_, options)| options)
    }

    /// Notes an option as one whose value, here and in any instance, must never be shown.
    pub(super) fn mark_secret(&self, key: &str) {
        self.0.secret_keys.lock().push(key.into());
    }

    /// One of the plugin's errors, without any secret or terminal escape that it quotes.
    #[cold]
    pub(crate) fn censor(&self, error: Error) -> Error {
        let message = self.0.censor(error.message());
        error.with_message(message)
    }

    /// The runtime's thread pool.
    pub(crate) fn pool(&self) -> &Pool {
        &self.0.services.pool
    }

    /// What to pass to the plugin, valid while `self` is.
    #[inline]
    pub(crate) fn raw(&self) -> *const PlugbayHost {
        Arc::as_ptr(&self.0).cast()
    }
}

type Status = *mut PlugbayError;

const TABLE: PlugbayHost = PlugbayHost {
    struct_size: PlugbayHost::EMPTY.struct_size,
    abi_major: PLUGBAY_ABI_MAJOR,
    abi_minor: PLUGBAY_ABI_MINOR,
    declare: Some(declare),
    error: Some(error),
    log: Some(log),
    option: Some(option),
    register_option: Some(register_option),
    register_device: Some(register_device),
    register_kernel: Some(register_kernel),
    register_op: Some(register_op),
    register_filesystem: Some(register_filesystem),
    thread_count: Some(thread_count),
    parallel_for: Some(parallel_for),
    open_uri: Some(open_uri),
    read_uri: Some(read_uri),
    close_uri: Some(close_uri),
    retain: Some(retain),
    release: Some(release),
    extension: Some(extension),
    register_connector: Some(register_connector),
};

/// What a callback returns to a plugin.
pub(crate) fn status(result: Result<()>) -> Status {
    result.map_or_else(Error::into_raw, |()| ptr::null_mut())
}

unsafe fn state<'a>(host: *const PlugbayHost) -> &'a State {
    // SAFETY: the table is the first field of a live `State`.
    unsafe { &*host.cast() }
}

unsafe fn transact(
    host: *const PlugbayHost,
    step: impl FnOnce(&mut Transaction) -> Result<()>,
) -> Status {
    // SAFETY: the slot's contract.
    status(match unsafe { state(host) }.transaction.lock().as_mut() {
        Some(transaction) => transaction.attempt(step),
        None => {
            Err(Error::new(Code::FailedPrecondition, "a plugin can register only during its init"))
        }
    })
}

unsafe extern "C" fn declare(host: *const PlugbayHost, plugin: *const PlugbayPlugin) -> Status {
    // SAFETY: the slot's contract; `host` came from an `Arc` that is alive.
    unsafe {
        retain(host);
        let table = HostTable(Arc::from_raw(host.cast()));
        transact(host, |transaction| transaction.declare(table, plugin))
    }
}

unsafe extern "C" fn register_option(
    host: *const PlugbayHost,
    key: PlugbayStr,
    about: PlugbayStr,
    flags: u32,
) -> Status {
    // SAFETY: the slot's contract.
    unsafe { transact(host, |transaction| transaction.add_option(key.text(), about.text(), flags)) }
}

macro_rules! registration_slots {
    ($($slot:ident($table:ty) => $method:ident;)*) => {$(
        unsafe extern "C" fn $slot(host: *const PlugbayHost, table: *const $table) -> Status {
            // SAFETY: the slot's contract.
            unsafe { transact(host, |transaction| transaction.$method(table)) }
        }
    )*};
}

registration_slots! {
    register_device(PlugbayDeviceKind) => add_device;
    register_kernel(PlugbayKernel) => add_kernel;
    register_op(PlugbayOp) => add_op;
    register_filesystem(PlugbayFilesystem) => add_filesystem;
    register_connector(PlugbayConnector) => add_connector;
}

unsafe extern "C" fn error(code: u32, message: PlugbayStr) -> Status {
    // SAFETY: the slot's contract.
    Error::new(code.into(), unsafe { message.text() }).into_raw()
}

unsafe extern "C" fn log(host: *const PlugbayHost, level: u32, message: PlugbayStr) {
    // SAFETY: the slot's contract.
    let (state, message) = unsafe { (state(host), message.text()) };
    let message = state.censor(&message);
    let name = state.identity.get().map_or("", |(name, _)| name);
    match level {
        PLUGBAY_LOG_ERROR => tracing::error!("plugin {name}: {message}"),
        PLUGBAY_LOG_WARNING => tracing::warn!("plugin {name}: {message}"),
        PLUGBAY_LOG_INFO => tracing::info!("plugin {name}: {message}"),
        _ => tracing::debug!("plugin {name}: {message}"),
    }
}

unsafe extern "C" fn option(
    host: *const PlugbayHost,
    key: PlugbayStr,
    value: *mut PlugbayStr,
) -> u32 {
    // SAFETY: the slot's contract. The options never change, so the value lasts as long as `host`.
    unsafe {
        let found = state(host).identity.get().and_then(|(_, options)| options.get(&key.text()));
        found.inspect(|text| value.write(text.as_str().into())).is_some().into()
    }
}

unsafe extern "C" fn thread_count(host: *const PlugbayHost) -> u32 {
    // SAFETY: the slot's contract.
    unsafe { state(host) }.services.pool.threads() as u32
}

unsafe extern "C" fn parallel_for(
    host: *const PlugbayHost,
    count: u64,
    task: Option<unsafe extern "C" fn(*mut c_void, u64)>,
    argument: *mut c_void,
) {
    let Some(task) = task else { return };
    let argument = argument.expose_provenance();
    // SAFETY: the slot's contract lets any thread run the task, and a C function cannot unwind.
    unsafe {
        state(host)
            .services
            .pool
            .run(count, &|index| task(ptr::with_exposed_provenance_mut(argument), index))
    }
}

unsafe extern "C" fn open_uri(
    host: *const PlugbayHost,
    context: *const PlugbayContext,
    uri: PlugbayStr,
    sink: *const PlugbayEntrySink,
    out: *mut *mut c_void,
) -> Status {
    // SAFETY: the slot's contract.
    unsafe {
        let State { files, services, .. } = state(host);
        let files = files.get().or(services.files.get()).and_then(Weak::upgrade);
        let files = files
            .ok_or_else(|| Error::new(Code::FailedPrecondition, "the runtime has been dropped"));
        let opened =
            files.and_then(|files| files.open_uri(&Cancellation::from_raw(context), uri.bytes()));
        status(opened.map(|(file, entry)| {
            if !sink.is_null() {
                entry.send(sink);
            }
            out.write(Box::into_raw(Box::new(file)).cast());
        }))
    }
}

unsafe extern "C" fn read_uri(
    file: *mut c_void,
    context: *const PlugbayContext,
    offset: u64,
    buffer: *mut c_void,
    length: u64,
    count: *mut u64,
) -> Status {
    // SAFETY: the slot's contract; `file` came from `open_uri`.
    unsafe {
        let buffer = if length == 0 {
            &mut []
        } else {
            slice::from_raw_parts_mut(buffer.cast(), length as usize)
        };
        let read = (*file.cast::<Box<dyn ReadAt>>()).read_at(
            &Cancellation::from_raw(context),
            offset,
            buffer,
        );
        status(read.map(|read| count.write(read as u64)))
    }
}

unsafe extern "C" fn close_uri(file: *mut c_void) {
    // SAFETY: the slot's contract; `file` came from `open_uri`.
    drop(unsafe { Box::from_raw(file.cast::<Box<dyn ReadAt>>()) });
}

unsafe extern "C" fn retain(host: *const PlugbayHost) {
    // SAFETY: `host` came from an `Arc` that is alive.
    unsafe { Arc::increment_strong_count(host.cast::<State>()) }
}

unsafe extern "C" fn release(host: *const PlugbayHost) {
    // SAFETY: this undoes one `retain`.
    unsafe { Arc::decrement_strong_count(host.cast::<State>()) }
}

unsafe extern "C" fn extension(_: *const PlugbayHost, _: PlugbayStr) -> *const c_void {
    ptr::null()
}
