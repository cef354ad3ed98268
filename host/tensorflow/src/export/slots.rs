//! The functions that TensorFlow calls, and their tables.
//!
//! Only TensorFlow calls these, under the contract of the slot that each fills: handles are those
//! that this file made and are still open, and every other pointer is valid for the call.

use std::ffi::{CStr, c_char, c_int, c_void};
use std::io::{self, Write};
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;
use std::{ptr, slice};

use bytes::Bytes;
use parking_lot::Mutex;
use plugbay::fs::{FileReader, Uri};
use plugbay::{Code, Error, Result};

use super::bridge::Bridge;
use super::outputs::Output;
use crate::abi::*;
use crate::framework::Framework;

type Filesystem = *const TF_Filesystem;
type Name = *const c_char;
type Status = *mut TF_Status;

/// What the last `TF_InitPlugin` registered. TensorFlow calls each scheme's `init` right after it.
static REGISTERED: Mutex<Option<Bridge>> = Mutex::new(None);

/// The body of `TF_InitPlugin`.
///
/// # Safety
/// `info` points to a `TF_FilesystemPluginInfo`.
pub unsafe fn init_plugin(info: *mut c_void) {
    let offer = guard(|| {
        let absent = || Error::new(Code::FailedPrecondition, "this process has no TensorFlow 2");
        Framework::find().ok_or_else(absent)?;
        super::take_offer()
    });
    if let Err(error) = &offer {
        let _ = writeln!(io::stderr(), "plugbay: no scheme is registered: {error}");
    }
    let schemes = Vec::from_iter(offer.iter().flat_map(|it| it.schemes.keys()).map(describe));
    *REGISTERED.lock() = offer.ok();
    // SAFETY: the caller's promise.
    unsafe {
        info.cast::<TF_FilesystemPluginInfo>().write(TF_FilesystemPluginInfo {
            num_schemes: schemes.len(),
            ops: give(&schemes),
            plugin_memory_allocate: Some(libc::malloc),
            plugin_memory_free: Some(libc::free),
        });
    }
}

fn describe(scheme: &String) -> TF_FilesystemPluginOps {
    TF_FilesystemPluginOps {
        scheme: give_text(scheme.as_bytes()),
        filesystem_ops_abi: VERSION,
        filesystem_ops_api: VERSION,
        filesystem_ops_size: size_of::<TF_FilesystemOps>(),
        // TensorFlow's defaults for the recursive calls and for names drop the bucket.
        filesystem_ops: give(&[TF_FilesystemOps {
            init: Some(init),
            cleanup: Some(cleanup),
            new_random_access_file: Some(new_random_access_file),
            new_writable_file: Some(new_writable_file),
            new_appendable_file: Some(new_appendable_file),
            new_read_only_memory_region_from_file: Some(new_region),
            create_dir: Some(create_dir),
            recursively_create_dir: Some(recursively_create_dir),
            delete_file: Some(delete_file),
            delete_dir: Some(delete_dir),
            delete_recursively: Some(delete_recursively),
            rename_file: Some(rename_file),
            copy_file: Some(copy_file),
            path_exists: Some(path_exists),
            paths_exist: None,
            stat: Some(stat),
            is_directory: Some(is_directory),
            get_file_size: None,
            translate_name: Some(translate_name),
            get_children: Some(get_children),
            get_matching_paths: Some(get_matching_paths),
        }]),
        random_access_file_ops_abi: VERSION,
        random_access_file_ops_api: VERSION,
        random_access_file_ops_size: size_of::<TF_RandomAccessFileOps>(),
        random_access_file_ops: give(&[TF_RandomAccessFileOps {
            cleanup: Some(free_reader),
            read: Some(read),
        }]),
        writable_file_ops_abi: VERSION,
        writable_file_ops_api: VERSION,
        writable_file_ops_size: size_of::<TF_WritableFileOps>(),
        writable_file_ops: give(&[TF_WritableFileOps {
            cleanup: Some(free_output),
            append: Some(append),
            tell: Some(tell),
            flush: Some(flush),
            sync: Some(flush),
            close: Some(close),
        }]),
        read_only_memory_region_ops_abi: VERSION,
        read_only_memory_region_ops_api: VERSION,
        read_only_memory_region_ops_size: size_of::<TF_ReadOnlyMemoryRegionOps>(),
        read_only_memory_region_ops: give(&[TF_ReadOnlyMemoryRegionOps {
            cleanup: Some(free_region),
            data: Some(region_data),
            length: Some(region_length),
        }]),
    }
}

/// A copy of plain data, for TensorFlow to free.
fn give<T>(items: &[T]) -> *mut T {
    // SAFETY: the block has room for the items, and malloc aligns it for any of these types.
    unsafe {
        let block = libc::malloc(size_of_val(items).max(1)).cast::<T>();
        assert!(!block.is_null(), "out of memory");
        block.copy_from_nonoverlapping(items.as_ptr(), items.len());
        block
    }
}

fn give_text(text: &[u8]) -> *mut c_char {
    give(&[text, b"\0"].concat()).cast()
}

fn into_handle<T>(value: T) -> *mut c_void {
    Box::into_raw(Box::new(value)).cast()
}

/// Takes back a handle of a `T`, and gives it to `last_use`.
unsafe fn free<T>(handle: *mut c_void, last_use: impl FnOnce(T)) {
    // SAFETY: the slot's contract.
    let value = unsafe { *Box::from_raw(handle.cast::<T>()) };
    let _ = catch_unwind(AssertUnwindSafe(|| last_use(value)));
}

/// A panic that reached TensorFlow would abort. The panic hook has already printed it.
fn guard<T>(body: impl FnOnce() -> Result<T>) -> Result<T> {
    catch_unwind(AssertUnwindSafe(body))
        .unwrap_or_else(|_| Err(Error::new(Code::Internal, "Plugbay panicked; please report this")))
}

/// Runs the body of a slot, and sets its status.
unsafe fn answer<T>(status: Status, body: impl FnOnce() -> Result<T>) -> Option<T> {
    let outcome = guard(body);
    // SAFETY: the slot's contract.
    unsafe { Framework::find()?.set(status, outcome.as_ref().err()) };
    outcome.ok()
}

/// Runs the body of a slot that takes a name.
unsafe fn at<T>(
    filesystem: Filesystem,
    name: Name,
    status: Status,
    body: impl FnOnce(&Bridge, &Uri) -> Result<T>,
) -> Option<T> {
    // SAFETY: the slot's contract.
    unsafe {
        let bridge = &*(*filesystem).plugin_filesystem.cast::<Bridge>();
        answer(status, || body(bridge, &bridge.uri(bytes(name))))
    }
}

unsafe fn bytes<'a>(name: Name) -> &'a [u8] {
    // SAFETY: the slot's contract.
    unsafe { CStr::from_ptr(name).to_bytes() }
}

unsafe fn output<'a>(file: *const TF_WritableFile) -> &'a Arc<Output> {
    // SAFETY: the slot's contract.
    unsafe { &*(*file).plugin_file.cast() }
}

unsafe fn region<'a>(region: *const TF_ReadOnlyMemoryRegion) -> &'a Bytes {
    // SAFETY: the slot's contract.
    unsafe { &*(*region).plugin_memory_region.cast() }
}

/// Hands over a list of names, and gives their number, or -1 if there is no list.
unsafe fn give_names(names: Option<Vec<Vec<u8>>>, entries: *mut *mut *mut c_char) -> c_int {
    let Some(names) = names else { return -1 };
    let texts = Vec::from_iter(names.iter().map(|name| give_text(name)));
    // SAFETY: the slot's contract.
    unsafe { entries.write(give(&texts)) };
    texts.len() as c_int
}

/// Defines slots whose bodies rely on their contract, and on nothing else.
macro_rules! slots {
    ($(fn $name:ident($($argument:ident: $type:ty),*) $(-> $result:ty)? $body:block)*) => {$(
        unsafe extern "C" fn $name($($argument: $type),*) $(-> $result)? {
            // SAFETY: the slot's contract.
            unsafe { $body }
        }
    )*};
}

slots! {
    fn init(filesystem: *mut TF_Filesystem, status: Status) {
        answer(status, || {
            let bridge = REGISTERED.lock().clone().expect("schemes come only from an offer");
            (*filesystem).plugin_filesystem = into_handle(bridge);
            Ok(())
        });
    }

    fn cleanup(filesystem: *mut TF_Filesystem) {
        free::<Bridge>((*filesystem).plugin_filesystem, drop)
    }

    fn translate_name(_filesystem: Filesystem, name: Name) -> *mut c_char {
        give_text(bytes(name))
    }

    fn new_random_access_file(
        filesystem: Filesystem, name: Name, file: *mut TF_RandomAccessFile, status: Status
    ) {
        let opened = at(filesystem, name, status, Bridge::open);
        (*file).plugin_file = opened.map_or(ptr::null_mut(), into_handle);
    }

    fn new_writable_file(
        filesystem: Filesystem, name: Name, file: *mut TF_WritableFile, status: Status
    ) {
        let opened = at(filesystem, name, status, Bridge::create);
        (*file).plugin_file = opened.map_or(ptr::null_mut(), into_handle);
    }

    fn new_appendable_file(
        filesystem: Filesystem, name: Name, file: *mut TF_WritableFile, status: Status
    ) {
        let opened = at(filesystem, name, status, Bridge::append);
        (*file).plugin_file = opened.map_or(ptr::null_mut(), into_handle);
    }

    fn new_region(
        filesystem: Filesystem, name: Name, region: *mut TF_ReadOnlyMemoryRegion, status: Status
    ) {
        let mapped = at(filesystem, name, status, Bridge::map);
        (*region).plugin_memory_region = mapped.map_or(ptr::null_mut(), into_handle);
    }

    fn create_dir(filesystem: Filesystem, name: Name, status: Status) {
        at(filesystem, name, status, Bridge::create_dir);
    }

    fn recursively_create_dir(filesystem: Filesystem, name: Name, status: Status) {
        at(filesystem, name, status, |bridge, uri| bridge.files.create_dir_all(uri));
    }

    fn delete_file(filesystem: Filesystem, name: Name, status: Status) {
        at(filesystem, name, status, Bridge::delete_file);
    }

    fn delete_dir(filesystem: Filesystem, name: Name, status: Status) {
        at(filesystem, name, status, Bridge::delete_dir);
    }

    fn delete_recursively(
        filesystem: Filesystem, name: Name, files: *mut u64, directories: *mut u64, status: Status
    ) {
        // After a failure, only the directory itself is known to be left.
        let has_failed = at(filesystem, name, status, Bridge::delete_tree).is_none();
        files.write(0);
        directories.write(has_failed.into());
    }

    fn rename_file(filesystem: Filesystem, source: Name, target: Name, status: Status) {
        at(filesystem, source, status, |bridge, uri| {
            bridge.rename(uri, &bridge.uri(bytes(target)))
        });
    }

    fn copy_file(filesystem: Filesystem, source: Name, target: Name, status: Status) {
        at(filesystem, source, status, |bridge, uri| bridge.copy(uri, &bridge.uri(bytes(target))));
    }

    fn path_exists(filesystem: Filesystem, name: Name, status: Status) {
        at(filesystem, name, status, Bridge::require_entry);
    }

    fn stat(filesystem: Filesystem, name: Name, found: *mut TF_FileStatistics, status: Status) {
        at(filesystem, name, status, |bridge, uri| bridge.stat(uri).map(|it| found.write(it)));
    }

    fn is_directory(filesystem: Filesystem, name: Name, status: Status) -> bool {
        at(filesystem, name, status, Bridge::require_directory).is_some()
    }

    fn get_children(
        filesystem: Filesystem, name: Name, entries: *mut *mut *mut c_char, status: Status
    ) -> c_int {
        give_names(at(filesystem, name, status, Bridge::children), entries)
    }

    fn get_matching_paths(
        filesystem: Filesystem, pattern: Name, entries: *mut *mut *mut c_char, status: Status
    ) -> c_int {
        let found = at(filesystem, pattern, status, |bridge, _| bridge.glob(bytes(pattern)));
        give_names(found, entries)
    }

    fn read(
        file: *const TF_RandomAccessFile, offset: u64, length: usize, buffer: *mut c_char,
        status: Status
    ) -> i64 {
        let reader = &*(*file).plugin_file.cast::<FileReader>();
        let room = if length == 0 { &mut [] } else { slice::from_raw_parts_mut(buffer.cast(), length) };
        let mut count = -1;
        answer(status, || {
            // To TensorFlow, OUT_OF_RANGE is the end of the file and nothing else.
            count = reader.read_at(offset, room).map_err(|error| match error.code() {
                Code::OutOfRange => Error::new(Code::DataLoss, error.message()),
                _ => error,
            })? as i64;
            match count as usize == length {
                true => Ok(()),
                false => Err(Error::new(Code::OutOfRange, "the file ends before the range does")),
            }
        });
        count
    }

    fn free_reader(file: *mut TF_RandomAccessFile) {
        free::<FileReader>((*file).plugin_file, drop)
    }

    fn append(file: *const TF_WritableFile, data: *const c_char, length: usize, status: Status) {
        let data = if length == 0 { &[] } else { slice::from_raw_parts(data.cast(), length) };
        answer(status, || output(file).write(data));
    }

    fn tell(file: *const TF_WritableFile, status: Status) -> i64 {
        answer(status, || output(file).position()).map_or(-1, |position| position as i64)
    }

    fn flush(file: *const TF_WritableFile, status: Status) {
        answer(status, || output(file).flush());
    }

    fn close(file: *const TF_WritableFile, status: Status) {
        answer(status, || output(file).close());
    }

    fn free_output(file: *mut TF_WritableFile) {
        free((*file).plugin_file, |output: Arc<Output>| output.release())
    }

    fn region_data(handle: *const TF_ReadOnlyMemoryRegion) -> *const c_void {
        region(handle).as_ptr().cast()
    }

    fn region_length(handle: *const TF_ReadOnlyMemoryRegion) -> u64 {
        region(handle).len() as u64
    }

    fn free_region(handle: *mut TF_ReadOnlyMemoryRegion) {
        free::<Bytes>((*handle).plugin_memory_region, drop)
    }
}
