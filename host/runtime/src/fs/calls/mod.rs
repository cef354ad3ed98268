//! Every call into a filesystem plugin. Raw pointers stop here, and so does trust in its counts.
//!
//! Each `unsafe` block keeps the contract of the slot that it calls: handles are open and belong to
//! the plugin, and every other pointer outlives the call.

mod reading;
mod versions;
mod writing;

use std::ffi::c_void;
use std::ptr;
use std::sync::Arc;

use plugbay_api::fs::EntryCollector;
use plugbay_api::raw::*;
pub(super) use reading::OpenReader;
use tracing::trace_span;
pub(super) use versions::token;
pub(super) use writing::{OpenWriter, WriteRequest};

use super::place::Place;
use super::{Capabilities, Entry, Uri};
use crate::plugin::{Generation, HostTable, Scheme, secrets};
use crate::{Cancellation, Code, Error, Result};

/// What a plugin gave for an instance, reader, writer or mapping.
#[derive(Clone, Copy)]
struct Handle(*mut c_void);

// SAFETY: any thread may pass a handle back. Calls on a writer take `&mut`, so come one at a time.
unsafe impl Send for Handle {}
// SAFETY: as above.
unsafe impl Sync for Handle {}

type Close = Option<unsafe extern "C" fn(*mut c_void)>;

/// A slot that is required, or whose capability the caller has checked.
fn slot<F>(slot: Option<F>) -> F {
    slot.expect("registration refuses a table without the slots that its capabilities need")
}

/// An open filesystem.
pub(super) struct Instance {
    pub scheme: Arc<Scheme>,
    pub capabilities: Capabilities,
    handle: Handle,
    born: Generation,
    host: HostTable,
}

impl Instance {
    pub(super) fn open(scheme: Arc<Scheme>, host: HostTable) -> Result<Self> {
        let PlugbayFilesystem { state, open, capabilities: declared, .. } = scheme.table;
        let (mut handle, mut kept) = (state, declared);
        if let Some(open) = open {
            let _span = trace_span!(target: "plugbay::io", "io", name = "open filesystem", uri = %scheme.name).entered();
            let _inside = scheme.plugin.enter("open");
            // SAFETY: the slot's contract; the instance keeps `host`.
            unsafe { Error::check(open(state, host.raw(), &mut kept, &mut handle)) }
                .map_err(|error| scheme.plugin.blame(host.censor(error)))?;
        }
        // Only declared capabilities are known to have their slots.
        let capabilities = Capabilities::from_bits(declared & (kept | PLUGBAY_FS_LAYERED));
        let born = Generation::current();
        Ok(Self { scheme, capabilities, handle: Handle(handle), born, host })
    }

    /// Makes one call about `uri`, unless it was cancelled or the instance is another process's.
    ///
    /// # Safety
    /// `call` returns what one of the plugin's slots did.
    unsafe fn call(
        &self,
        span: &Span,
        uri: &Uri,
        cancellation: &Cancellation,
        call: impl FnOnce(&PlugbayFilesystem, *const PlugbayContext) -> *mut PlugbayError,
    ) -> Result<()> {
        let Scheme { plugin, table, .. } = &*self.scheme;
        let _inside = plugin.enter(span.name);
        let allowed = plugin.check_use(self.born).and_then(|()| cancellation.check());
        // SAFETY: the caller's promise.
        let called = || unsafe { Error::check(call(table, cancellation.raw())) };
        // An instance may have secrets that its plugin's own options lack.
        let blame = |error| {
            let error = self.host.censor(error);
            let message = secrets::hide_those_of(uri.as_bytes(), error.message());
            plugin.blame(error.with_message(message))
        };
        (allowed.and_then(|()| span.traced.in_scope(called).map_err(blame)))
            .map_err(|error| error.context(uri))
    }

    /// Destroys a handle, or leaks it if it was inherited through a fork.
    ///
    /// # Safety
    /// `close` is the slot for `handle`, which is not used again.
    unsafe fn close(&self, close: Close, handle: Handle) {
        if let Some(close) = close.filter(|_| self.scheme.plugin.may_use(self.born)) {
            let _inside = self.scheme.plugin.enter("close");
            // SAFETY: the caller's promise.
            unsafe { close(handle.0) }
        }
    }

    /// The error for an answer that the ABI rules out.
    pub(super) fn broke_contract(&self, uri: &Uri, how: impl std::fmt::Display) -> Error {
        let error =
            Error::new(Code::Internal, format!("{how}; report this to the plugin's author"));
        self.scheme.plugin.blame(error).context(uri)
    }
}

impl Drop for Instance {
    fn drop(&mut self) {
        let table = &self.scheme.table;
        // SAFETY: readers and writers hold the instance, so all are gone.
        unsafe { self.close(table.close.filter(|_| table.open.is_some()), self.handle) }
    }
}

/// One call, for a trace and for the report of a crash.
struct Span {
    name: &'static str,
    traced: tracing::Span,
}

fn span(name: &'static str, uri: &Uri, bytes: Option<u64>) -> Span {
    Span { name, traced: trace_span!(target: "plugbay::io", "io", name, uri = %uri, bytes) }
}

impl Place {
    fn location(&self) -> PlugbayLocation {
        let (authority, path) = (PlugbayStr::new(&self.authority), PlugbayStr::new(&self.path));
        PlugbayLocation { authority, path, ..Growable::EMPTY }
    }

    /// Calls a slot with the instance, a context and this location.
    ///
    /// # Safety
    /// `call` returns what one of the plugin's slots did.
    unsafe fn call(
        &self,
        name: &'static str,
        call: impl FnOnce(
            &PlugbayFilesystem,
            *mut c_void,
            *const PlugbayContext,
            &PlugbayLocation,
        ) -> *mut PlugbayError,
    ) -> Result<()> {
        let Self { instance, uri, files, .. } = self;
        // SAFETY: the caller's promise.
        unsafe {
            instance.call(&span(name, uri, None), uri, &files.cancellation, |table, context| {
                call(table, instance.handle.0, context, &self.location())
            })
        }
    }

    fn only_entry(&self, mut sink: EntryCollector, slot: &str) -> Result<Entry> {
        let count = sink.entries.len();
        sink.entries.pop().filter(|_| count == 1).ok_or_else(|| {
            let how = format_args!("{slot} gave {count} entries instead of one");
            self.instance.broke_contract(&self.uri, how)
        })
    }

    pub(super) fn stat(&self) -> Result<Entry> {
        let mut sink = EntryCollector::new();
        // SAFETY: the slot's contract.
        unsafe {
            self.call("stat", |table, this, context, at| {
                slot(table.stat)(this, context, at, sink.sink())
            })?;
        }
        self.only_entry(sink, "stat")
    }

    /// One page of a listing, and the token for the next. `identity` is the directory's own, if that
    /// is known.
    pub(super) fn list_page(
        &self,
        flags: u64,
        prefix: &[u8],
        token: &[u8],
        identity: &[u8],
    ) -> Result<(Vec<Entry>, Vec<u8>)> {
        if flags & PLUGBAY_LIST_RECURSIVE == 0 {
            self.require(Capabilities::LIST, "list directories")?;
        } else {
            self.require(Capabilities::LIST_RECURSIVE, "list trees")?;
        }
        let (prefix, page_token) = (PlugbayStr::new(prefix), PlugbayStr::new(token));
        let identity =
            PlugbayStr::new(if self.can(Capabilities::REMOVE_TREE) { identity } else { &[] });
        let request = PlugbayListRequest { flags, prefix, page_token, identity, ..Growable::EMPTY };
        let mut sink = EntryCollector::new();
        // SAFETY: the slot's contract.
        unsafe {
            self.call("list", |table, this, context, at| {
                slot(table.list)(this, context, at, &request, sink.sink())
            })?;
        }
        Ok((sink.entries, sink.page_token))
    }

    pub(super) fn remove(&self) -> Result<()> {
        self.require(Capabilities::REMOVE, "remove entries")?;
        // SAFETY: the slot's contract.
        unsafe {
            self.call("remove", |table, this, context, at| slot(table.remove)(this, context, at))
        }
    }

    /// Removes `files`, which are below this directory, in one call.
    pub(super) fn remove_many(&self, files: &[Self]) -> Result<()> {
        self.require(Capabilities::REMOVE_MANY, "remove files in bulk")?;
        let locations: Vec<_> = files.iter().map(Self::location).collect();
        let pointers: Vec<_> = locations.iter().map(ptr::from_ref).collect();
        // SAFETY: the slot's contract.
        unsafe {
            self.call("remove many", |table, this, context, _| {
                slot(table.remove_many)(this, context, pointers.as_ptr(), pointers.len() as u64)
            })
        }
    }

    pub(super) fn remove_tree(&self) -> Result<()> {
        self.require(Capabilities::REMOVE_TREE, "remove trees")?;
        // SAFETY: the slot's contract.
        unsafe {
            self.call("remove tree", |table, this, context, at| {
                slot(table.remove_tree)(this, context, at)
            })
        }
    }

    pub(super) fn make_directory(&self) -> Result<()> {
        self.require(Capabilities::MAKE_DIRECTORY, "make directories")?;
        // SAFETY: the slot's contract.
        unsafe {
            self.call("make directory", |table, this, context, at| {
                slot(table.make_directory)(this, context, at)
            })
        }
    }

    /// Has the plugin rename this entry. False if it leaves that to the host.
    pub(super) fn rename_natively(&self, target: &Self) -> Result<bool> {
        let can = self.can(Capabilities::RENAME) || self.can(Capabilities::ATOMIC_RENAME);
        self.transfer("rename", target, self.instance.scheme.table.rename.filter(|_| can))
    }

    /// Has the plugin copy this file. False if it leaves that to the host.
    pub(super) fn copy_natively(&self, target: &Self) -> Result<bool> {
        let can = self.can(Capabilities::COPY);
        self.transfer("copy", target, self.instance.scheme.table.copy.filter(|_| can))
    }

    fn transfer(&self, name: &'static str, target: &Self, slot: Transfer) -> Result<bool> {
        let Some(slot) = slot.filter(|_| Arc::ptr_eq(&self.instance, &target.instance)) else {
            return Ok(false);
        };
        // SAFETY: the slot's contract.
        let result = unsafe {
            target.call(name, |_, this, context, at| slot(this, context, &self.location(), at))
        };
        match result {
            Err(error) if error.code() == Code::Unimplemented => Ok(false),
            Err(error) => Err(error.context(format_args!("cannot {name} {}", self.uri))),
            Ok(()) => Ok(true),
        }
    }
}

type Transfer = Option<
    unsafe extern "C" fn(
        *mut c_void,
        *const PlugbayContext,
        *const PlugbayLocation,
        *const PlugbayLocation,
    ) -> *mut PlugbayError,
>;
