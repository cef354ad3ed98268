//! The calls that write a file.

use std::ptr;

use plugbay_api::fs::{EntryCollector, Property};
use plugbay_api::raw::{Growable, PLUGBAY_WRITE_MOVE, PlugbayWriteRequest};

use super::{Handle, slot, span};
use crate::fs::place::Place;
use crate::fs::{Capabilities, Entry, WriteMode};
use crate::{Code, Result};

/// What is asked of a new file or directory.
#[derive(Clone, Copy)]
pub(in crate::fs) struct WriteRequest<'a> {
    pub mode: WriteMode,
    pub size: Option<u64>,
    pub is_move: bool,
    /// The metadata of the entry that this is a copy of.
    pub properties: &'a [Property],
}

impl WriteRequest<'_> {
    pub(in crate::fs) fn new(mode: WriteMode, size: Option<u64>) -> Self {
        Self { mode, size, is_move: false, properties: &[] }
    }

    /// Fails if a property is essential, for a `target` that is not going to be given any.
    pub(in crate::fs) fn do_without_properties(&self, target: &Place) -> Result<()> {
        let why = format_args!("{}:// does not store it", target.instance.scheme.name);
        let refused = self.properties.iter().try_for_each(|property| property.refusal(why));
        refused.map_err(|error| error.context(&target.uri))
    }

    /// Lends `call` as much of the request as the plugin of `target` has declared that it understands.
    pub(super) fn lend<T>(
        &self,
        target: &Place,
        call: impl FnOnce(&PlugbayWriteRequest) -> Result<T>,
    ) -> Result<T> {
        let has_metadata = target.can(Capabilities::METADATA);
        let properties =
            match has_metadata && matches!(self.mode, WriteMode::Replace | WriteMode::CreateNew) {
                true => self.properties.iter().map(Property::to_raw).collect(),
                false => self.do_without_properties(target).map(|()| Vec::new())?,
            };
        let is_move = self.is_move && (has_metadata || target.can(Capabilities::REMOVE_VERSION));
        call(&PlugbayWriteRequest {
            size_hint: self.size.unwrap_or(0),
            mode: self.mode as u32,
            flags: if is_move { PLUGBAY_WRITE_MOVE } else { 0 },
            properties: if properties.is_empty() { ptr::null() } else { properties.as_ptr() },
            property_count: properties.len() as u64,
            ..Growable::EMPTY
        })
    }
}

impl Place {
    pub(in crate::fs) fn open_writer(self, request: WriteRequest<'_>) -> Result<OpenWriter> {
        let (capability, what) = match request.mode {
            WriteMode::Replace => (Capabilities::REPLACE, "replace files"),
            WriteMode::CreateNew => (Capabilities::CREATE_NEW, "create files exclusively"),
            WriteMode::Truncate => (Capabilities::TRUNCATE, "write files in place"),
            WriteMode::Append => (Capabilities::APPEND, "append to files"),
            _ => return Err(self.error(Code::Unimplemented, "this write mode is unknown")),
        };
        self.require(capability, what)?;
        let mut handle = ptr::null_mut();
        // SAFETY: the slot's contract.
        request.lend(&self, |request| unsafe {
            self.call("create", |table, this, context, at| {
                slot(table.open_writer)(this, context, at, request, &mut handle)
            })
        })?;
        Ok(OpenWriter { place: self, handle: Handle(handle) })
    }
}

/// A plugin's writer. After an error, the only thing to do with it is to drop it.
pub(in crate::fs) struct OpenWriter {
    place: Place,
    handle: Handle,
}

impl OpenWriter {
    pub(in crate::fs) fn write_all(&mut self, mut data: &[u8]) -> Result<()> {
        let Place { instance, uri, files, .. } = &self.place;
        while !data.is_empty() {
            let (length, mut count) = (data.len() as u64, 0);
            let (span, address) = (span("write", uri, Some(length)), data.as_ptr().cast());
            // SAFETY: the slot's contract.
            unsafe {
                instance.call(&span, uri, &files.cancellation, |table, context| {
                    slot(table.write)(self.handle.0, context, address, length, &mut count)
                })?;
            }
            span.traced.record("bytes", count);
            if count == 0 || count > length {
                let how = format_args!("write claimed to take {count} of {length} bytes");
                return Err(instance.broke_contract(uri, how));
            }
            data = &data[count as usize..];
        }
        Ok(())
    }

    pub(in crate::fs) fn flush(&mut self) -> Result<()> {
        // SAFETY: the slot's contract.
        unsafe {
            self.place.call("flush", |table, _, context, _| {
                table.flush.map_or(ptr::null_mut(), |flush| flush(self.handle.0, context))
            })
        }
    }

    pub(in crate::fs) fn commit(self) -> Result<()> {
        // SAFETY: the slot's contract; only `close_writer` follows.
        unsafe {
            self.place
                .call("commit", |table, _, context, _| slot(table.commit)(self.handle.0, context))
        }
    }

    /// As [`commit`](Self::commit), and gives the version that was made, if the plugin can name it.
    pub(in crate::fs) fn commit_version(self) -> Result<Option<Entry>> {
        let can = self.place.can(Capabilities::REMOVE_VERSION);
        let Some(commit) = self.place.instance.scheme.table.commit_version.filter(|_| can) else {
            return self.commit().map(|()| None);
        };
        let mut sink = EntryCollector::new();
        // SAFETY: the slot's contract; only `close_writer` follows.
        unsafe {
            self.place
                .call("commit", |_, _, context, _| commit(self.handle.0, context, sink.sink()))?;
        }
        self.place.written_entry(sink, "commit_version")
    }
}

impl Drop for OpenWriter {
    fn drop(&mut self) {
        let instance = &self.place.instance;
        // SAFETY: the writer is open, and is not used again.
        unsafe { instance.close(instance.scheme.table.close_writer, self.handle) }
    }
}
