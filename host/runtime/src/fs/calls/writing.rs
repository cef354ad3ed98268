//! The calls that write a file.

use std::ptr;

use plugbay_api::raw::{Growable, PlugbayWriteRequest};

use super::{Handle, slot, span};
use crate::fs::place::Place;
use crate::fs::{Capabilities, WriteMode};
use crate::{Code, Result};

impl Place {
    pub(in crate::fs) fn open_writer(
        self,
        mode: WriteMode,
        size: Option<u64>,
    ) -> Result<OpenWriter> {
        let (capability, what) = match mode {
            WriteMode::Replace => (Capabilities::REPLACE, "replace files"),
            WriteMode::CreateNew => (Capabilities::CREATE_NEW, "create files exclusively"),
            WriteMode::Truncate => (Capabilities::TRUNCATE, "write files in place"),
            WriteMode::Append => (Capabilities::APPEND, "append to files"),
            _ => return Err(self.error(Code::Unimplemented, "this write mode is unknown")),
        };
        self.require(capability, what)?;
        let (size_hint, mut handle) = (size.unwrap_or(0), ptr::null_mut());
        let request = PlugbayWriteRequest { size_hint, mode: mode as u32, ..Growable::EMPTY };
        // SAFETY: the slot's contract.
        unsafe {
            self.call("create", |table, this, context, at| {
                slot(table.open_writer)(this, context, at, &request, &mut handle)
            })?;
        }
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
            span.record("bytes", count);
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
}

impl Drop for OpenWriter {
    fn drop(&mut self) {
        let instance = &self.place.instance;
        // SAFETY: the writer is open, and is not used again.
        unsafe { instance.close(instance.scheme.table.close_writer, self.handle) }
    }
}
