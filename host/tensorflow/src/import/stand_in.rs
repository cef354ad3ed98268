//! Loads the embedded stand-in for TensorFlow's library, from memory.

use std::ffi::{CStr, c_char, c_int};
use std::fs::File;
use std::io::{self, Write};
use std::mem;
use std::os::fd::{AsRawFd, FromRawFd};
use std::sync::LazyLock;

use libloading::os::unix::{Library, RTLD_GLOBAL, RTLD_NOW};
use plugbay::{Code, Error, Result};

use crate::framework::Framework;

const IMAGE: &[u8] = include_bytes!(concat!(env!("OUT_DIR"), "/stand_in.so"));

/// `None` if the process has TensorFlow's own library.
static STAND_IN: LazyLock<Result<Option<Library>>> = LazyLock::new(|| {
    let loaded = Framework::find().is_none().then(load).transpose();
    loaded.map_err(|error| error.context("cannot load the stand-in for TensorFlow's library"))
});

/// What plugins will bind to: TensorFlow's own library if the process has it, else the stand-in.
pub fn framework() -> Result<&'static Framework> {
    STAND_IN.as_ref().map_err(Error::clone)?;
    Framework::find().ok_or_else(|| Error::new(Code::Internal, "the stand-in has no TF_NewStatus"))
}

/// Whether plugins bind to the stand-in.
pub fn is_in_use() -> bool {
    matches!(*STAND_IN, Ok(Some(_)))
}

fn load() -> Result<Library> {
    // SAFETY: the name is a C string, and nothing else owns the new descriptor.
    let mut file = unsafe {
        match libc::memfd_create(c"plugbay-tensorflow".as_ptr(), libc::MFD_CLOEXEC) {
            -1 => return Err(io::Error::last_os_error().into()),
            descriptor => File::from_raw_fd(descriptor),
        }
    };
    file.write_all(IMAGE)?;
    let path = format!("/proc/self/fd/{}", file.as_raw_fd());
    // The dynamic loader knows the library by that path, which must never name another file.
    mem::forget(file);
    // SAFETY: the library is ours, has no constructors, and has variables of these types.
    let loaded = unsafe {
        // Its symbols are global for plugins that do not name the library that they come from.
        Library::open(Some(path), RTLD_NOW | RTLD_GLOBAL).and_then(|library| {
            **library.get::<*mut unsafe extern "C" fn(_, _)>("plugbay_log")? = log;
            **library.get::<*mut extern "C" fn(_) -> _>("plugbay_code_of_errno")? = code_of_errno;
            Ok(library)
        })
    };
    loaded.map_err(|error| {
        let reason = std::error::Error::source(&error).unwrap_or(&error);
        Error::new(Code::FailedPrecondition, format!("{reason}; it needs /proc"))
    })
}

/// # Safety
/// `message` is a C string.
unsafe extern "C" fn log(level: c_int, message: *const c_char) {
    // SAFETY: the caller's promise.
    let message = unsafe { CStr::from_ptr(message) }.to_string_lossy();
    let message = message.trim_end();
    match level {
        ..0 => tracing::debug!("{message}"),
        0 => tracing::info!("{message}"),
        1.. => tracing::warn!("{message}"),
    }
}

extern "C" fn code_of_errno(number: c_int) -> u32 {
    Error::from(io::Error::from_raw_os_error(number)).code() as u32
}
