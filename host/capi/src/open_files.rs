//! Readers and writers.

use std::ffi::c_void;
use std::io::Write;
use std::mem::MaybeUninit;

use plugbay::fs::{FileReader, FileWriter, Files, WriteMode};
use plugbay::{Code, Error, Result};
use plugbay_api::raw::PlugbayEntry;

use crate::boundary::{self, Out, Status, Text, given, guard, release};
use crate::lists::OwnedEntry;

const MODES: [WriteMode; 4] =
    [WriteMode::Replace, WriteMode::CreateNew, WriteMode::Truncate, WriteMode::Append];

type Reader = FileReader;

/// Empty once it has been committed.
type Writer = Option<FileWriter>;

fn unfinished<T>(file: Option<T>) -> Result<T> {
    let message = "the writer has been committed; free it, and open another";
    file.ok_or_else(|| Error::new(Code::FailedPrecondition, message))
}

#[unsafe(no_mangle)]
extern "C" fn plugbay_reader_open(files: Option<&Files>, uri: Text, reader: Out<Reader>) -> Status {
    reader.make(|| given(files, "files")?.open(uri.uri("uri")?))
}

#[unsafe(no_mangle)]
extern "C" fn plugbay_reader_stat(reader: Option<&Reader>, entry: Out<PlugbayEntry>) -> Status {
    entry.make_raw(|| Ok(OwnedEntry::leak(given(reader, "reader")?.entry().clone())))
}

#[unsafe(no_mangle)]
unsafe extern "C" fn plugbay_reader_read(
    reader: Option<&Reader>,
    offset: u64,
    buffer: *mut c_void,
    size: usize,
    count: Option<&mut MaybeUninit<usize>>,
) -> Status {
    guard(|| {
        let (count, reader) = (given(count, "count")?.write(0), given(reader, "reader")?);
        // SAFETY: the caller gives room for that many bytes.
        let buffer = unsafe { boundary::zeroed(buffer.cast(), size, "buffer") }?;
        reader.read_at(offset, buffer).map(|read| *count = read)
    })
}

#[unsafe(no_mangle)]
extern "C" fn plugbay_reader_free(reader: Option<Box<Reader>>) {
    release(reader);
}

#[unsafe(no_mangle)]
extern "C" fn plugbay_writer_open(
    files: Option<&Files>,
    uri: Text,
    mode: u32,
    writer: Out<Writer>,
) -> Status {
    writer.make(|| {
        let mode = (MODES.into_iter().find(|&known| known as u32 == mode))
            .ok_or_else(|| Error::invalid(format!("{mode} is not a PLUGBAY_WRITE_ mode")))?;
        given(files, "files")?.create(uri.uri("uri")?, mode).map(Some)
    })
}

#[unsafe(no_mangle)]
unsafe extern "C" fn plugbay_writer_write(
    writer: Option<&mut Writer>,
    data: *const c_void,
    size: usize,
) -> Status {
    guard(|| {
        // SAFETY: the caller gives that many bytes.
        let data = unsafe { boundary::bytes(data, size) }?;
        Ok(unfinished(given(writer, "writer")?.as_mut())?.write_all(data)?)
    })
}

#[unsafe(no_mangle)]
extern "C" fn plugbay_writer_flush(writer: Option<&mut Writer>) -> Status {
    guard(|| Ok(unfinished(given(writer, "writer")?.as_mut())?.flush()?))
}

#[unsafe(no_mangle)]
extern "C" fn plugbay_writer_commit(writer: Option<&mut Writer>) -> Status {
    guard(|| unfinished(given(writer, "writer")?.take())?.commit())
}

#[unsafe(no_mangle)]
extern "C" fn plugbay_writer_free(writer: Option<Box<Writer>>) {
    release(writer);
}
