//! The native interface `cuda.v1`, through which other plugins' kernels use a GPU, and the host
//! shares its memory with other libraries.
//!
//! The functions are called under the contract of the slot that each fills.

use std::ffi::c_void;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::ptr;

use plugbay_api::raw::{Growable, PlugbayCuda, PlugbayError, PlugbayStr};
use plugbay_api::{Code, Error, Result};

use crate::device::{Allocation, Gpu};
use crate::nvidia::context::{Function, Launch, Stream};

pub static TABLE: PlugbayCuda = PlugbayCuda {
    ordinal: Some(ordinal),
    context: Some(context),
    stream: Some(stream),
    address: Some(address),
    compile: Some(compile),
    launch: Some(launch),
    adopt: Some(adopt),
    order: Some(order),
    synchronize: Some(synchronize),
    ..Growable::EMPTY
};

fn status(body: impl FnOnce() -> Result<()>) -> *mut PlugbayError {
    let panicked = |_| Err(Error::new(Code::Internal, "the cuda plugin panicked"));
    let outcome = catch_unwind(AssertUnwindSafe(body)).unwrap_or_else(panicked);
    outcome.map_or_else(Error::into_raw, |()| ptr::null_mut())
}

unsafe extern "C" fn ordinal(device: *mut c_void) -> u32 {
    // SAFETY: the slot's contract.
    unsafe { &*device.cast::<Gpu>() }.ordinal
}

unsafe extern "C" fn context(device: *mut c_void) -> *mut c_void {
    // SAFETY: the slot's contract.
    unsafe { &*device.cast::<Gpu>() }.context.handle.cast()
}

unsafe extern "C" fn stream(_: *mut c_void, stream: *mut c_void) -> *mut c_void {
    // SAFETY: the slot's contract.
    unsafe { &*stream.cast::<Stream>() }.handle.cast()
}

unsafe extern "C" fn address(_: *mut c_void, handle: *mut c_void) -> u64 {
    // SAFETY: the slot's contract.
    unsafe { &*handle.cast::<Allocation>() }.address()
}

unsafe extern "C" fn compile(
    device: *mut c_void,
    source: PlugbayStr,
    name: PlugbayStr,
    function: *mut *mut c_void,
) -> *mut PlugbayError {
    // SAFETY: the slot's contract.
    status(|| unsafe {
        let found = (*device.cast::<Gpu>()).modules.foreign(&source.text(), &name.text())?;
        function.write(found.0.cast());
        Ok(())
    })
}

unsafe extern "C" fn launch(
    device: *mut c_void,
    stream: *mut c_void,
    function: *mut c_void,
    grid: *const u32,
    block: *const u32,
    shared_bytes: u32,
    arguments: *mut *mut c_void,
) -> *mut PlugbayError {
    // SAFETY: the slot's contract.
    status(|| unsafe {
        let (grid, block) = (*grid.cast(), *block.cast());
        let launch = Launch { grid, block, shared_bytes, awaits_last_launch: false };
        let current = (*device.cast::<Gpu>()).context.pushed()?;
        current.launch(&*stream.cast(), Function(function.cast()), &launch, arguments)
    })
}

unsafe extern "C" fn adopt(
    _: *mut c_void,
    address: u64,
    _: u64,
    handle: *mut *mut c_void,
) -> *mut PlugbayError {
    // SAFETY: the slot's contract. A handle is a boxed `Memory` of the device.
    unsafe { handle.write(Box::into_raw(Box::new(Allocation::adopted(address))).cast()) };
    ptr::null_mut()
}

unsafe extern "C" fn order(
    device: *mut c_void,
    earlier: *mut c_void,
    later: *mut c_void,
) -> *mut PlugbayError {
    // SAFETY: the slot's contract.
    status(|| unsafe { (*device.cast::<Gpu>()).context.order(earlier.cast(), later.cast()) })
}

unsafe extern "C" fn synchronize(device: *mut c_void) -> *mut PlugbayError {
    // SAFETY: the slot's contract.
    status(|| unsafe { &*device.cast::<Gpu>() }.context.synchronize())
}
