//! The status functions of the TensorFlow in this process, or of its stand-in, found at run time.
//!
//! TensorFlow's status codes are gRPC's, as Plugbay's are.

use std::ffi::{CStr, CString, c_char};
use std::sync::OnceLock;

use libloading::os::unix::{Library, RTLD_NOW};
use plugbay::{Error, Result};

use crate::abi::TF_Status;

const SONAME: &str = "libtensorflow_framework.so.2";

pub struct Framework {
    new_status: unsafe extern "C" fn() -> *mut TF_Status,
    delete_status: unsafe extern "C" fn(*mut TF_Status),
    set_status: unsafe extern "C" fn(*mut TF_Status, u32, *const c_char),
    code: unsafe extern "C" fn(*const TF_Status) -> u32,
    message: unsafe extern "C" fn(*const TF_Status) -> *const c_char,
    /// Keeps the functions loaded.
    _library: Library,
}

impl Framework {
    /// `None` if the process has neither. It loads nothing.
    pub fn find() -> Option<&'static Self> {
        static FOUND: OnceLock<Framework> = OnceLock::new();
        if FOUND.get().is_none() {
            // SAFETY: a library that is already loaded runs no code.
            let shared = unsafe { Library::open(Some(SONAME), RTLD_NOW | libc::RTLD_NOLOAD) };
            // A program may also have TensorFlow linked in.
            let _ = FOUND.set(Self::within(shared.unwrap_or_else(|_| Library::this())).ok()?);
        }
        FOUND.get()
    }

    fn within(library: Library) -> Result<Self, libloading::Error> {
        // SAFETY: these are the types in `tf_status.h`.
        unsafe {
            Ok(Self {
                new_status: *library.get("TF_NewStatus")?,
                delete_status: *library.get("TF_DeleteStatus")?,
                set_status: *library.get("TF_SetStatus")?,
                code: *library.get("TF_GetCode")?,
                message: *library.get("TF_Message")?,
                _library: library,
            })
        }
    }

    /// Runs `call` with a new status, and gives what it returned and what it left there.
    pub fn with_status<T>(&self, call: impl FnOnce(*mut TF_Status) -> T) -> (T, Result<()>) {
        // SAFETY: the status is alive until it is deleted, after its message is copied.
        unsafe {
            let status = (self.new_status)();
            let value = call(status);
            let outcome = match (self.code)(status) {
                0 => Ok(()),
                code => {
                    let message = CStr::from_ptr((self.message)(status)).to_string_lossy();
                    Err(Error::new(code.into(), message.trim_end()))
                }
            };
            (self.delete_status)(status);
            (value, outcome)
        }
    }

    /// # Safety
    /// `status` is alive, and was made by this framework.
    pub unsafe fn set(&self, status: *mut TF_Status, failure: Option<&Error>) {
        let message = failure.and_then(|it| CString::new(it.message().replace('\0', "\\0")).ok());
        let code = failure.map_or(0, |error| error.code() as u32);
        // SAFETY: the caller's promise; the message is copied.
        unsafe { (self.set_status)(status, code, message.as_deref().unwrap_or(c"").as_ptr()) }
    }
}
