//! Sharing tensors by DLPack.

use std::mem::MaybeUninit;
use std::ptr::NonNull;

use plugbay::dlpack::{self, Copying, ExportOptions, Format, Location, Managed, Stream};
use plugbay::{Code, Error, Result, Tensor};

use crate::boundary::{self, Out, Status, given, guard};
use crate::devices::Device;

const PLUGBAY_DLPACK_NEVER_COPY: u32 = 1;
const PLUGBAY_DLPACK_ALWAYS_COPY: u32 = 2;
const PLUGBAY_DLPACK_TO_CPU: u32 = 4;

/// Only the runtime looks inside these two.
enum DLManagedTensor {}
enum DLManagedTensorVersioned {}

fn copying(flags: u32) -> Result<Copying> {
    match boundary::flags(flags, [PLUGBAY_DLPACK_NEVER_COPY, PLUGBAY_DLPACK_ALWAYS_COPY])? {
        [false, false] => Ok(Copying::IfNeeded),
        [true, false] => Ok(Copying::Never),
        [false, true] => Ok(Copying::Always),
        [true, true] => Err(Error::invalid("give NEVER_COPY or ALWAYS_COPY, not both")),
    }
}

/// # Safety
/// As for [`Stream::from_raw`], and `T` is the struct of this format.
unsafe fn export<T>(
    (tensor, flags, stream): (Option<&Tensor>, u32, i64),
    format: Format,
    managed: Out<T>,
) -> Status {
    managed.make_raw(|| {
        let mut options = ExportOptions::default();
        options.format = format;
        options.copying = copying(flags & !PLUGBAY_DLPACK_TO_CPU)?;
        options.location = (flags & PLUGBAY_DLPACK_TO_CPU != 0).then_some(Location::CPU);
        // SAFETY: the caller's promise.
        options.stream = (stream != 0).then(|| unsafe { Stream::from_raw(stream) }).transpose()?;
        Ok(dlpack::export(given(tensor, "tensor")?, &options)?.into_raw().as_ptr().cast())
    })
}

/// # Safety
/// As for [`Managed::from_raw`], unless `managed` is null.
unsafe fn import<T>(
    (device, managed, flags): (Option<&Device>, *mut T, u32),
    format: Format,
    tensor: Out<Tensor>,
) -> Status {
    // SAFETY: the caller's promise. It is taken first, so that every failure deletes it.
    let managed = NonNull::new(managed).map(|it| unsafe { Managed::from_raw(it.cast(), format) });
    tensor.make(|| {
        dlpack::import(given(device, "device")?, given(managed, "managed")?, copying(flags)?)
    })
}

#[unsafe(no_mangle)]
extern "C" fn plugbay_device_dlpack(
    device: Option<&Device>,
    device_type: Option<&mut MaybeUninit<i32>>,
    device_id: Option<&mut MaybeUninit<i32>>,
    stream: Option<&mut MaybeUninit<i64>>,
) -> Status {
    guard(|| {
        let device = given(device, "device")?;
        let location = dlpack::location(device).ok_or_else(|| {
            let message = format!("{} has no native interface to share by", device.name());
            Error::new(Code::FailedPrecondition, message)
        })?;
        given(device_type, "device_type")?.write(location.device_type);
        given(device_id, "device_id")?.write(location.device_id);
        given(stream, "stream")?.write(dlpack::stream(device).map_or(0, Stream::into_raw));
        Ok(())
    })
}

#[unsafe(no_mangle)]
unsafe extern "C" fn plugbay_tensor_to_dlpack(
    tensor: Option<&Tensor>,
    flags: u32,
    stream: i64,
    managed: Out<DLManagedTensorVersioned>,
) -> Status {
    // SAFETY: the header's contract.
    unsafe { export((tensor, flags, stream), Format::Versioned, managed) }
}

#[unsafe(no_mangle)]
unsafe extern "C" fn plugbay_tensor_to_dlpack_legacy(
    tensor: Option<&Tensor>,
    flags: u32,
    stream: i64,
    managed: Out<DLManagedTensor>,
) -> Status {
    // SAFETY: the header's contract.
    unsafe { export((tensor, flags, stream), Format::Legacy, managed) }
}

#[unsafe(no_mangle)]
unsafe extern "C" fn plugbay_tensor_from_dlpack(
    device: Option<&Device>,
    managed: *mut DLManagedTensorVersioned,
    flags: u32,
    tensor: Out<Tensor>,
) -> Status {
    // SAFETY: the header's contract.
    unsafe { import((device, managed, flags), Format::Versioned, tensor) }
}

#[unsafe(no_mangle)]
unsafe extern "C" fn plugbay_tensor_from_dlpack_legacy(
    device: Option<&Device>,
    managed: *mut DLManagedTensor,
    flags: u32,
    tensor: Out<Tensor>,
) -> Status {
    // SAFETY: the header's contract.
    unsafe { import((device, managed, flags), Format::Legacy, tensor) }
}
