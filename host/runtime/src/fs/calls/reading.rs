//! The calls that open, read and map a file.

use std::ffi::c_void;
use std::ptr;
use std::sync::Arc;

use plugbay_api::fs::EntryCollector;
use plugbay_api::raw::{PlugbayRange, PlugbayStr};

use super::{Handle, Instance, slot, span};
use crate::fs::place::Place;
use crate::fs::{Capabilities, Entry, Uri, unless};
use crate::{Cancellation, Code, Error, Result};

impl Place {
    pub(in crate::fs) fn open_reader(&self) -> Result<OpenReader> {
        let (mut sink, mut handle) = (EntryCollector::new(), ptr::null_mut());
        // SAFETY: the slot's contract.
        unsafe {
            self.call("open", |table, this, context, at| {
                slot(table.open_reader)(this, context, at, sink.sink(), &mut handle)
            })?;
        }
        let (instance, uri) = (Arc::clone(&self.instance), self.uri.clone());
        let mut reader =
            OpenReader { instance, uri, entry: Entry::default(), handle: Handle(handle) };
        reader.entry = self.only_entry(sink, "open_reader")?;
        Ok(reader)
    }
}

/// A plugin's reader.
pub(in crate::fs) struct OpenReader {
    pub instance: Arc<Instance>,
    pub uri: Uri,
    pub entry: Entry,
    handle: Handle,
}

impl OpenReader {
    /// One read, which may be short. 0 means the end of the file, or an empty buffer.
    pub(in crate::fs) fn read(
        &self,
        stop: &Cancellation,
        offset: u64,
        into: &mut [u8],
    ) -> Result<usize> {
        let (length, mut count) = ((into.len() as u64).min(u64::MAX - offset), 0);
        if length == 0 {
            return Ok(0);
        }
        let (span, buffer) = (span("read", &self.uri, Some(length)), into.as_mut_ptr().cast());
        // SAFETY: the slot's contract.
        unsafe {
            self.instance.call(&span, &self.uri, stop, |table, context| {
                slot(table.read)(self.handle.0, context, offset, buffer, length, &mut count)
            })?;
        }
        span.traced.record("bytes", count);
        if count > length {
            let how = format_args!("read claimed {count} bytes where {length} were asked for");
            return Err(self.instance.broke_contract(&self.uri, how));
        }
        if let Some(size) = self.entry.size.filter(|&size| count == 0 && offset < size) {
            let message = format!("has nothing at byte {offset}, but had {size} bytes when opened");
            return Err(Error::new(Code::DataLoss, message).context(&self.uri));
        }
        Ok(count as usize)
    }

    /// Fills each buffer, none of them empty, from its offset. False if the scheme cannot.
    pub(in crate::fs) fn read_ranges(
        &self,
        stop: &Cancellation,
        wanted: &mut [(u64, &mut [u8])],
    ) -> Result<bool> {
        if !self.instance.capabilities.contains(Capabilities::READ_RANGES) {
            return Ok(false);
        }
        let (ranges, buffers): (Vec<_>, Vec<*mut c_void>) = (wanted.iter_mut())
            .map(|(offset, buffer)| {
                let range = PlugbayRange { offset: *offset, length: buffer.len() as u64 };
                (range, buffer.as_mut_ptr().cast::<c_void>())
            })
            .unzip();
        let bytes = ranges.iter().map(|range| range.length).sum();
        let (span, count) = (span("read ranges", &self.uri, Some(bytes)), ranges.len() as u64);
        // SAFETY: the slot's contract; buffers that are borrowed mutably are separate.
        unsafe {
            self.instance.call(&span, &self.uri, stop, |table, context| {
                let read_ranges = slot(table.read_ranges);
                read_ranges(self.handle.0, context, ranges.as_ptr(), buffers.as_ptr(), count)
            })?;
        }
        Ok(true)
    }

    /// The plugin's mapping of the file, unless it leaves the host to read it.
    pub(in crate::fs) fn map(self: &Arc<Self>, stop: &Cancellation) -> Result<Option<Mapped>> {
        if !self.instance.capabilities.contains(Capabilities::MAP) {
            return Ok(None);
        }
        let (mut content, mut handle) = (PlugbayStr::new(&[]), ptr::null_mut());
        let span = span("map", &self.uri, self.entry.size);
        // SAFETY: the slot's contract.
        let mapped = unsafe {
            self.instance.call(&span, &self.uri, stop, |table, context| {
                slot(table.map)(self.handle.0, context, &mut content, &mut handle)
            })
        };
        if unless(Code::Unimplemented, mapped)?.is_none() {
            return Ok(None);
        }
        let mapped = Mapped { reader: Arc::clone(self), content, handle: Handle(handle) };
        if content.length > 0 && (content.data.is_null() || content.length > isize::MAX as u64) {
            return Err(self.instance.broke_contract(&self.uri, "map gave no valid memory"));
        }
        Ok(Some(mapped))
    }
}

impl Drop for OpenReader {
    fn drop(&mut self) {
        // SAFETY: mappings hold the reader, so all are gone.
        unsafe { self.instance.close(self.instance.scheme.table.close_reader, self.handle) }
    }
}

/// A file that a plugin holds in memory.
pub(in crate::fs) struct Mapped {
    reader: Arc<OpenReader>,
    content: PlugbayStr,
    handle: Handle,
}

// SAFETY: the content is read-only, and any thread may unmap it.
unsafe impl Send for Mapped {}

impl AsRef<[u8]> for Mapped {
    fn as_ref(&self) -> &[u8] {
        // SAFETY: the content lasts until `unmap`.
        unsafe { self.content.bytes() }
    }
}

impl Drop for Mapped {
    fn drop(&mut self) {
        let instance = &self.reader.instance;
        // SAFETY: nothing borrows the content any more.
        unsafe { instance.close(instance.scheme.table.unmap, self.handle) }
    }
}
