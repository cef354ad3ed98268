//! Files and directories, by their URIs.

use std::ffi::c_void;
use std::ptr;

use plugbay::fs::{Files, TransferOptions};
use plugbay::{Cancellation, Result, Runtime};
use plugbay_api::raw::PlugbayEntry;

use crate::boundary::{self, Out, Status, Text, Texts, given, guard, release};
use crate::lists::{List, OwnedEntry};

const PLUGBAY_FILES_RECURSIVE: u32 = 1;

struct Bytes(Vec<u8>);

fn is_recursive(flags: u32) -> Result<bool> {
    Ok(boundary::flags(flags, [PLUGBAY_FILES_RECURSIVE])? == [true])
}

#[unsafe(no_mangle)]
extern "C" fn plugbay_files_new(runtime: Option<&Runtime>, files: Out<Files>) -> Status {
    files.make(|| Ok(given(runtime, "runtime")?.files().clone()))
}

#[unsafe(no_mangle)]
extern "C" fn plugbay_files_with_options(
    files: Option<&Files>,
    scheme: Text,
    options: Texts,
    derived: Out<Files>,
) -> Status {
    derived.make(|| {
        given(files, "files")?.with_options(scheme.utf8("scheme")?, &options.pairs("options")?)
    })
}

#[unsafe(no_mangle)]
extern "C" fn plugbay_files_with_cancellation(
    files: Option<&Files>,
    cancellation: Option<&Cancellation>,
    derived: Out<Files>,
) -> Status {
    derived.make(|| {
        Ok(given(files, "files")?.with_cancellation(given(cancellation, "cancellation")?.clone()))
    })
}

#[unsafe(no_mangle)]
extern "C" fn plugbay_files_stat(
    files: Option<&Files>,
    uri: Text,
    entry: Out<PlugbayEntry>,
) -> Status {
    entry.make_raw(|| given(files, "files")?.stat(uri.uri("uri")?).map(OwnedEntry::leak))
}

#[unsafe(no_mangle)]
extern "C" fn plugbay_files_list(
    files: Option<&Files>,
    uri: Text,
    flags: u32,
    entries: Out<List>,
) -> Status {
    entries.make(|| {
        let (files, uri) = (given(files, "files")?, uri.uri("uri")?);
        if is_recursive(flags)? { files.walk(uri) } else { files.list(uri) }.map(List::of_entries)
    })
}

#[unsafe(no_mangle)]
extern "C" fn plugbay_files_glob(files: Option<&Files>, pattern: Text, uris: Out<List>) -> Status {
    uris.make(|| Ok(List::of_uris(&given(files, "files")?.glob(pattern.uri("pattern")?)?)))
}

#[unsafe(no_mangle)]
extern "C" fn plugbay_files_read(files: Option<&Files>, uri: Text, content: Out<Bytes>) -> Status {
    content.make(|| given(files, "files")?.read(uri.uri("uri")?).map(Bytes))
}

#[unsafe(no_mangle)]
unsafe extern "C" fn plugbay_files_write(
    files: Option<&Files>,
    uri: Text,
    data: *const c_void,
    size: usize,
) -> Status {
    // SAFETY: the caller gives that many bytes.
    guard(|| given(files, "files")?.write(uri.uri("uri")?, unsafe { boundary::bytes(data, size) }?))
}

#[unsafe(no_mangle)]
extern "C" fn plugbay_files_make_directory(files: Option<&Files>, uri: Text, flags: u32) -> Status {
    guard(|| {
        let (files, uri) = (given(files, "files")?, uri.uri("uri")?);
        if is_recursive(flags)? { files.create_dir_all(uri) } else { files.create_dir(uri) }
    })
}

#[unsafe(no_mangle)]
extern "C" fn plugbay_files_remove(files: Option<&Files>, uri: Text, flags: u32) -> Status {
    guard(|| {
        let (files, uri) = (given(files, "files")?, uri.uri("uri")?);
        if is_recursive(flags)? { files.remove_all(uri) } else { files.remove(uri) }
    })
}

#[unsafe(no_mangle)]
extern "C" fn plugbay_files_copy(
    files: Option<&Files>,
    source: Text,
    target: Text,
    flags: u32,
) -> Status {
    guard(|| {
        let options = TransferOptions::new().recursive(is_recursive(flags)?);
        given(files, "files")?.copy_with(source.uri("source")?, target.uri("target")?, options)
    })
}

#[unsafe(no_mangle)]
extern "C" fn plugbay_files_rename(files: Option<&Files>, source: Text, target: Text) -> Status {
    guard(|| given(files, "files")?.rename(source.uri("source")?, target.uri("target")?))
}

#[unsafe(no_mangle)]
extern "C" fn plugbay_files_free(files: Option<Box<Files>>) {
    release(files);
}

#[unsafe(no_mangle)]
extern "C" fn plugbay_bytes_data(bytes: Option<&Bytes>) -> *const c_void {
    bytes.map_or(ptr::null(), |bytes| bytes.0.as_ptr().cast())
}

#[unsafe(no_mangle)]
extern "C" fn plugbay_bytes_size(bytes: Option<&Bytes>) -> usize {
    bytes.map_or(0, |bytes| bytes.0.len())
}

#[unsafe(no_mangle)]
extern "C" fn plugbay_bytes_free(bytes: Option<Box<Bytes>>) {
    release(bytes);
}
