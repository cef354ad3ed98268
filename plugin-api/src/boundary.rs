//! What every callback does at the edge of the plugin: stop panics, and box or unbox handles.

use std::any::Any;
use std::ffi::c_void;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::{mem, ptr};

use crate::raw::PlugbayError;
use crate::{Code, Error, Result};

/// Runs the body of a callback that can fail. A panic must not reach the host: it would abort.
#[inline]
pub fn guard(body: impl FnOnce() -> Result<()>) -> *mut PlugbayError {
    match catch_unwind(AssertUnwindSafe(body)) {
        Ok(Ok(())) => ptr::null_mut(),
        Ok(Err(error)) => error.into_raw(),
        Err(payload) => from_panic(payload).into_raw(),
    }
}

/// Runs the body of a callback that cannot fail. The panic hook has already reported a panic.
pub fn guard_or<T>(fallback: T, body: impl FnOnce() -> T) -> T {
    catch_unwind(AssertUnwindSafe(body)).map_err(from_panic).unwrap_or(fallback)
}

#[cold]
fn from_panic(payload: Box<dyn Any + Send>) -> Error {
    let text = (payload.downcast_ref::<&str>().copied())
        .or_else(|| payload.downcast_ref::<String>().map(String::as_str));
    let error = Error::new(
        Code::Internal,
        format!("panicked: {}; report this to the plugin's author", text.unwrap_or("no message")),
    );
    if text.is_none() {
        // Dropping a payload of unknown type could panic again.
        mem::forget(payload);
    }
    error
}

/// Gives `value` to the host as a handle, until [`destroy`].
pub fn into_handle<T>(value: T) -> *mut c_void {
    Box::into_raw(Box::new(value)).cast()
}

/// # Safety
/// `handle` points to a `T` that lives for `'a`.
#[inline]
pub unsafe fn borrow<'a, T>(handle: *mut c_void) -> &'a T {
    // SAFETY: the caller's promise.
    unsafe { &*handle.cast() }
}

/// # Safety
/// `handle` came from [`into_handle`] for a `T`, and is not used again.
pub unsafe extern "C" fn destroy<T>(handle: *mut c_void) {
    // SAFETY: the caller's promise.
    guard_or((), || drop(unsafe { Box::from_raw(handle.cast::<T>()) }));
}
