//! A filesystem of the plugin that a child holds, whose slots are called just as the parent's host
//! called the proxy's. That host has done all the checking, and checks what comes back.
//!
//! Each `unsafe` block keeps the contract of the slot that it calls: handles are open and belong to
//! the plugin, and every other pointer outlives the call.

use std::collections::HashMap;
use std::ffi::c_void;
use std::os::unix::process::parent_id;
use std::sync::{Arc, Weak};
use std::{fs, ptr};

use bytes::Bytes;
use parking_lot::Mutex;
use plugbay_api::fs::{EntryCollector, Property};
use plugbay_api::raw::*;

use super::files::{FileService, entries, unknown_file, zeros};
use super::protocol::{self, FileCall, Reply, Slot};
use crate::plugin::{HostTable, OpenUri, Options, Scheme};
use crate::{Cancellation, Code, Error, Result};

type Close = Option<unsafe extern "C" fn(*mut c_void)>;

/// An instance, a reader or a writer, and the slot that destroys it.
struct Handle {
    address: *mut c_void,
    close: Close,
    scheme: Arc<Scheme>,
}

// SAFETY: any thread may pass a handle back, and the parent makes one call on a writer at a time.
unsafe impl Send for Handle {}
// SAFETY: as above.
unsafe impl Sync for Handle {}

impl Drop for Handle {
    fn drop(&mut self) {
        let _inside = self.scheme.plugin.enter("close");
        // SAFETY: nothing else has the handle, and an instance goes after its files.
        self.close.inspect(|close| unsafe { close(self.address) });
    }
}

pub(super) struct PluginFiles {
    /// Before the instance, so that they are closed first.
    open: Mutex<HashMap<u64, Arc<Handle>>>,
    instance: Handle,
    host: HostTable,
}

fn missing() -> Error {
    Error::unimplemented("the plugin leaves this to the host")
}

fn broke_contract(how: &str) -> Error {
    Error::new(Code::Internal, format!("{how}; report this to the plugin's author"))
}

/// What a plugin creates must be as private as the program now wants it.
fn follow_parents_umask() {
    let status = fs::read(format!("/proc/{}/status", parent_id())).unwrap_or_default();
    let status = String::from_utf8_lossy(&status);
    let octal = status.lines().find_map(|line| line.strip_prefix("Umask:"));
    if let Some(mask) = octal.and_then(|text| u32::from_str_radix(text.trim(), 8).ok()) {
        rustix::process::umask(mask.into());
    }
}

impl PluginFiles {
    /// Opens an instance, and gives the capabilities that it keeps.
    pub(super) fn open(
        scheme: &Arc<Scheme>,
        request: protocol::Filesystem,
        uris: Option<Weak<dyn OpenUri>>,
    ) -> Result<(Self, u64)> {
        let depth = request.options.iter().map(|option| option.depth).max().unwrap_or(0);
        let mut layers = vec![Options::new(); depth as usize];
        for option in request.options.into_iter().filter(|option| option.depth > 0) {
            layers[option.depth as usize - 1].insert(option.key, option.value);
        }
        let host = scheme.plugin.host.with_options(&layers)?;
        uris.into_iter().for_each(|uris| host.serve_uris(uris));
        let PlugbayFilesystem { state, open, close, mut capabilities, .. } = scheme.table;
        let mut address = state;
        if let Some(open) = open {
            let _inside = scheme.plugin.enter("open");
            // SAFETY: the slot's contract; the instance keeps `host`.
            unsafe { Error::check(open(state, host.raw(), &mut capabilities, &mut address))? };
        }
        let instance = Handle { address, close: open.and(close), scheme: Arc::clone(scheme) };
        Ok((Self { open: Mutex::default(), instance, host }, capabilities))
    }

    fn keep(&self, id: u64, address: *mut c_void, close: Close) {
        let scheme = Arc::clone(&self.instance.scheme);
        self.open.lock().insert(id, Arc::new(Handle { address, close, scheme }));
    }

    /// The calls that name a location.
    fn call_on_instance(&self, context: *const PlugbayContext, call: &FileCall) -> Result<Reply> {
        let (table, this) = (&self.instance.scheme.table, self.instance.address);
        let lend = |it: &protocol::Location| PlugbayLocation {
            authority: PlugbayStr::new(&it.authority),
            path: PlugbayStr::new(&it.path),
            ..Growable::EMPTY
        };
        let locations: Vec<_> = call.locations.iter().map(lend).collect();
        let all: Vec<_> = locations.iter().map(ptr::from_ref).collect();
        let (&at, &target) =
            all.first().zip(all.last()).ok_or_else(|| Error::invalid("no location"))?;
        let owned: Vec<Property> = call.properties.iter().cloned().map(Into::into).collect();
        let properties: Vec<_> = owned.iter().map(Property::to_raw).collect();
        let request = &PlugbayWriteRequest {
            size_hint: call.size_hint,
            mode: call.mode,
            flags: call.flags as u32,
            properties: if properties.is_empty() { ptr::null() } else { properties.as_ptr() },
            property_count: properties.len() as u64,
            ..Growable::EMPTY
        };
        let token = PlugbayStr::new(&call.token);
        let listing = &PlugbayListRequest {
            flags: call.flags,
            prefix: PlugbayStr::new(&call.prefix),
            page_token: PlugbayStr::new(&call.page_token),
            identity: token,
            ..Growable::EMPTY
        };
        let (mut collector, mut file) = (EntryCollector::new(), ptr::null_mut());
        let sink = collector.sink();
        macro_rules! call {
            ($slot:ident($($argument:expr),*)) => {
                // SAFETY: the slot's contract.
                unsafe { Error::check(table.$slot.ok_or_else(missing)?(this, context, $($argument),*))? }
            };
        }
        if !matches!(call.slot(), Slot::Stat | Slot::List | Slot::OpenReader) {
            follow_parents_umask();
        }
        match call.slot() {
            Slot::Stat => call!(stat(at, sink)),
            Slot::ReadMetadata => call!(read_metadata(at, sink)),
            Slot::List => call!(list(at, listing, sink)),
            Slot::OpenReader => {
                call!(open_reader(at, sink, &mut file));
                self.keep(call.file, file, table.close_reader);
            }
            Slot::OpenWriter => {
                call!(open_writer(at, request, &mut file));
                self.keep(call.file, file, table.close_writer);
            }
            Slot::Remove => call!(remove(at)),
            Slot::RemoveMany => call!(remove_many(all.as_ptr(), all.len() as u64)),
            Slot::RemoveVersion => call!(remove_version(at, token)),
            Slot::RemoveTree => call!(remove_tree(at)),
            Slot::MakeDirectory => call!(make_directory(at)),
            Slot::MakeDirectoryWith => call!(make_directory_with(at, request)),
            Slot::FinishDirectory => call!(finish_directory(at, request)),
            Slot::Rename => call!(rename(at, target)),
            Slot::Copy => call!(copy(at, target)),
            Slot::CopyVersion => call!(copy_version(at, token, target, request, sink)),
            _ => return Err(missing()),
        }
        Ok(Reply { page_token: collector.page_token, ..entries(collector.entries) })
    }

    /// The calls of a reader or a writer.
    fn call_on_file(
        &self,
        (file, context): (*mut c_void, *const PlugbayContext),
        call: &FileCall,
        mut unwritten: &[u8],
    ) -> Result<Reply> {
        let (table, mut collector) = (&self.instance.scheme.table, EntryCollector::new());
        let (mut data, mut count) = (zeros(call.ranges.iter().map(|it| it.length).sum())?, 0);
        macro_rules! call {
            ($slot:ident($($argument:expr),*)) => {
                // SAFETY: the slot's contract.
                unsafe { Error::check(table.$slot.ok_or_else(missing)?(file, context, $($argument),*))? }
            };
        }
        match (call.slot(), &call.ranges[..]) {
            (Slot::Read, [range]) => {
                call!(read(range.offset, data.as_mut_ptr().cast(), range.length, &mut count));
                if count > range.length {
                    return Err(broke_contract("read claimed more bytes than were asked for"));
                }
                data.truncate(count as usize);
            }
            (Slot::ReadRanges, ranges) => {
                let mut rest = &mut data[..];
                let next = |it: &protocol::Range| {
                    let buffer = rest.split_off_mut(..it.length as usize).expect("they add up");
                    let range = PlugbayRange { offset: it.offset, length: it.length };
                    (range, buffer.as_mut_ptr().cast::<c_void>())
                };
                let (ranges, buffers): (Vec<_>, Vec<_>) = ranges.iter().map(next).unzip();
                call!(read_ranges(ranges.as_ptr(), buffers.as_ptr(), ranges.len() as u64));
            }
            (Slot::Write, _) => {
                while !unwritten.is_empty() {
                    call!(write(unwritten.as_ptr().cast(), unwritten.len() as u64, &mut count));
                    let rest = unwritten.get(count as usize..).filter(|_| count > 0);
                    unwritten =
                        rest.ok_or_else(|| broke_contract("write claimed a wrong count"))?;
                }
            }
            (Slot::Flush, _) if table.flush.is_none() => {}
            (Slot::Flush, _) => call!(flush()),
            (Slot::CommitVersion, _) if table.commit_version.is_some() => {
                call!(commit_version(collector.sink()));
            }
            (Slot::Commit | Slot::CommitVersion, _) => call!(commit()),
            _ => return Err(missing()),
        }
        Ok(Reply { data: data.into(), ..entries(collector.entries) })
    }
}

impl FileService for PluginFiles {
    fn call(&self, stop: &Cancellation, call: FileCall, data: Bytes) -> Result<Reply> {
        let name = call.slot().as_str_name().to_ascii_lowercase();
        let _inside = self.instance.scheme.plugin.enter(&name);
        let outcome = if !call.locations.is_empty() {
            self.call_on_instance(stop.raw(), &call)
        } else if call.slot() == Slot::Close {
            let closed = self.open.lock().remove(&call.file);
            drop(closed);
            Ok(Reply::default())
        } else {
            let file = self.open.lock().get(&call.file).cloned();
            let file = file.ok_or_else(|| unknown_file(call.file))?;
            self.call_on_file((file.address, stop.raw()), &call, &data)
        };
        outcome.map_err(|error| self.host.censor(error))
    }
}
