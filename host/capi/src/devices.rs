//! Devices and their streams.

use std::ffi::c_char;
use std::ops::Deref;
use std::ptr;

use plugbay::Runtime;

use crate::boundary::{Out, Status, Text, given, guard, release, terminated};

/// A device, and its name as C reads it.
pub struct Device(plugbay::Device, Vec<u8>);

impl From<plugbay::Device> for Device {
    fn from(device: plugbay::Device) -> Self {
        let name = terminated(device.name());
        Self(device, name)
    }
}

impl Deref for Device {
    type Target = plugbay::Device;

    fn deref(&self) -> &plugbay::Device {
        &self.0
    }
}

#[unsafe(no_mangle)]
extern "C" fn plugbay_device_open(
    runtime: Option<&Runtime>,
    name: Text,
    device: Out<Device>,
) -> Status {
    device.make(|| Ok(given(runtime, "runtime")?.device(name.utf8("name")?)?.into()))
}

#[unsafe(no_mangle)]
extern "C" fn plugbay_device_new_stream(device: Option<&Device>, stream: Out<Device>) -> Status {
    stream.make(|| Ok(given(device, "device")?.new_stream()?.into()))
}

#[unsafe(no_mangle)]
extern "C" fn plugbay_device_name(device: Option<&Device>) -> *const c_char {
    device.map_or(ptr::null(), |device| device.1.as_ptr().cast())
}

#[unsafe(no_mangle)]
extern "C" fn plugbay_device_synchronize(device: Option<&Device>) -> Status {
    guard(|| given(device, "device")?.synchronize())
}

#[unsafe(no_mangle)]
extern "C" fn plugbay_device_fallbacks(device: Option<&Device>) -> u64 {
    device.map_or(0, |device| device.fallbacks())
}

#[unsafe(no_mangle)]
extern "C" fn plugbay_device_free(device: Option<Box<Device>>) {
    release(device);
}
