//! Asks a TensorFlow plugin for its schemes, once in a process as TensorFlow does.

use std::ffi::{CStr, CString, c_char, c_int, c_void};
use std::mem;
use std::ptr::{self, NonNull};
use std::sync::Arc;

use parking_lot::Mutex;
use plugbay::{Code, Error, Result};

use crate::abi::*;
use crate::framework::Framework;

/// One scheme of a plugin, with copies of its tables.
pub struct Scheme {
    pub name: String,
    pub filesystem: TF_FilesystemOps,
    pub reading: TF_RandomAccessFileOps,
    pub writing: TF_WritableFileOps,
    pub framework: &'static Framework,
    pub free: unsafe extern "C" fn(*mut c_void),
}

/// The schemes of the plugin whose `TF_InitPlugin` is at `entry_point`.
///
/// # Safety
/// The plugin keeps TensorFlow's contract, and is bound to `framework`.
pub unsafe fn schemes(
    framework: &'static Framework,
    entry_point: NonNull<c_void>,
) -> Result<Vec<Arc<Scheme>>> {
    static KNOWN: Mutex<Vec<(usize, Vec<Arc<Scheme>>)>> = Mutex::new(Vec::new());
    let (mut known, address) = (KNOWN.lock(), entry_point.as_ptr().addr());
    if let Some((_, schemes)) = known.iter().find(|(other, _)| *other == address) {
        return Ok(schemes.clone());
    }
    let mut info = TF_FilesystemPluginInfo::default();
    // SAFETY: the caller's promise. What the plugin allocated is freed after it has been copied.
    let schemes: Vec<Result<_>> = unsafe {
        mem::transmute::<NonNull<c_void>, unsafe extern "C" fn(*mut TF_FilesystemPluginInfo)>(
            entry_point,
        )(&mut info);
        let free = info.plugin_memory_free.ok_or_else(|| null("plugin_memory_free"))?;
        let count = if info.ops.is_null() { 0 } else { info.num_schemes };
        let schemes = (0..count).map(|at| Scheme::take(framework, free, info.ops.add(at).read()));
        let schemes = schemes.collect();
        free(info.ops.cast());
        schemes
    };
    let schemes: Vec<_> = schemes.into_iter().collect::<Result<_>>()?;
    known.push((address, schemes.clone()));
    Ok(schemes)
}

pub fn null(slot: &str) -> Error {
    Error::unimplemented(format!("its {slot} is null; report this to the plugin's author"))
}

impl Scheme {
    /// Copies what `ops` points to, and frees it.
    unsafe fn take(
        framework: &'static Framework,
        free: unsafe extern "C" fn(*mut c_void),
        ops: TF_FilesystemPluginOps,
    ) -> Result<Arc<Self>> {
        /// A table is copied as far as both sides know it. The rest is null.
        unsafe fn copy<T: Default>(table: *mut T, size: usize, abi: c_int) -> Result<T> {
            let mut copy = T::default();
            if table.is_null() {
                return Ok(copy);
            } else if abi != VERSION {
                let message = format!(
                    "it has version {abi} of TensorFlow's ABI, and Plugbay knows {VERSION}"
                );
                return Err(Error::new(Code::FailedPrecondition, message));
            }
            let slots = size.min(size_of::<T>()) / size_of::<usize>();
            // SAFETY: both tables hold that many pointers.
            unsafe {
                ptr::copy_nonoverlapping(table.cast::<usize>(), (&raw mut copy).cast(), slots)
            };
            Ok(copy)
        }
        // SAFETY: the plugin keeps TensorFlow's contract.
        unsafe {
            let name = take_text(free, ops.scheme).ok_or_else(|| null("scheme"));
            let filesystem =
                copy(ops.filesystem_ops, ops.filesystem_ops_size, ops.filesystem_ops_abi);
            let reading = copy(
                ops.random_access_file_ops,
                ops.random_access_file_ops_size,
                ops.random_access_file_ops_abi,
            );
            let writing =
                copy(ops.writable_file_ops, ops.writable_file_ops_size, ops.writable_file_ops_abi);
            free(ops.filesystem_ops.cast());
            free(ops.random_access_file_ops.cast());
            free(ops.writable_file_ops.cast());
            free(ops.read_only_memory_region_ops.cast());
            Ok(Arc::new(Self {
                name: name?.to_string_lossy().into(),
                filesystem: filesystem?,
                reading: reading?,
                writing: writing?,
                framework,
                free,
            }))
        }
    }
}

/// Copies a string that the plugin allocated, and frees it.
///
/// # Safety
/// `text` is null, or a string that `free` takes and that is not used again.
pub unsafe fn take_text(
    free: unsafe extern "C" fn(*mut c_void),
    text: *mut c_char,
) -> Option<CString> {
    // SAFETY: the caller's promise.
    unsafe {
        let copy = CStr::from_ptr(NonNull::new(text)?.as_ptr()).to_owned();
        free(text.cast());
        Some(copy)
    }
}
