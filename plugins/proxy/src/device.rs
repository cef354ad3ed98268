//! Fills a `PlugbayDeviceKind` whose instances are [`Session`]s.
//!
//! Only the host calls these functions, under the contract of the slot that each fills.

use std::ffi::c_void;
use std::{ptr, slice};

use plugbay_api::boundary::{borrow, destroy, guard, guard_or, into_handle};
use plugbay_api::raw::*;
use plugbay_api::{Context, Error, Host, Registrar, Result};

use crate::plans::REMOTE;
use crate::protocol::{Body, Device, Empty};
use crate::session::{Buffer, Session};

type Status = *mut PlugbayError;
type Handle = *mut c_void;

/// How the devices of one kind are reached.
pub(crate) trait Devices: Send + Sync + 'static {
    fn list(&self, host: &Host) -> Result<Vec<Device>>;

    fn open(&self, host: &Host, ordinal: u32) -> Result<Session>;
}

pub(crate) fn register<D: Devices>(registrar: &mut Registrar, name: &str, kind: D) -> Result<()> {
    let table = PlugbayDeviceKind {
        name: name.into(),
        state: registrar.keep(kind),
        list: Some(list::<D>),
        open: Some(open::<D>),
        close: Some(destroy::<Session>),
        allocate: Some(allocate),
        deallocate: Some(deallocate),
        write: Some(write),
        read: Some(read),
        free_memory: Some(free_memory),
        extension: Some(extension),
        ..Growable::EMPTY
    };
    let host = registrar.host().raw();
    // SAFETY: a registrar exists only during init, and the host copies the table.
    unsafe { Error::check((*host).register_device.expect("no slot is null")(host, &table)) }
}

unsafe extern "C" fn list<D: Devices>(
    state: Handle,
    host: *const PlugbayHost,
    sink: *const PlugbayDeviceSink,
) -> Status {
    // SAFETY: the slot's contract.
    guard(|| unsafe {
        for device in borrow::<D>(state).list(&Host::lent(host))? {
            let info = PlugbayDeviceInfo {
                description: device.about.as_str().into(),
                total_memory: device.total_memory,
                largest_allocation: device.largest_allocation,
                flags: PLUGBAY_DEVICE_OWN_POOL,
                ..Growable::EMPTY
            };
            (*sink).add.expect("no slot is null")(sink, &info);
        }
        Ok(())
    })
}

unsafe extern "C" fn open<D: Devices>(
    state: Handle,
    host: *const PlugbayHost,
    ordinal: u32,
    out: *mut Handle,
) -> Status {
    // SAFETY: the slot's contract.
    guard(|| unsafe {
        borrow::<D>(state).open(&Host::lent(host), ordinal).map(|it| out.write(into_handle(it)))
    })
}

unsafe extern "C" fn allocate(device: Handle, size: u64, out: *mut Handle) -> Status {
    // SAFETY: the slot's contract.
    guard(|| unsafe {
        borrow::<Session>(device).allocate(size).map(|it| out.write(into_handle(it)))
    })
}

unsafe extern "C" fn deallocate(device: Handle, buffer: Handle) {
    // SAFETY: the slot's contract.
    unsafe {
        guard_or((), || borrow::<Session>(device).free(borrow(buffer)));
        destroy::<Buffer>(buffer);
    }
}

unsafe extern "C" fn write(
    device: Handle,
    _stream: Handle,
    buffer: Handle,
    offset: u64,
    source: *const c_void,
    length: u64,
) -> Status {
    // SAFETY: the slot's contract.
    guard(|| unsafe {
        borrow::<Session>(device).write(borrow(buffer), offset, array(source.cast(), length))
    })
}

unsafe extern "C" fn read(
    device: Handle,
    _stream: Handle,
    buffer: Handle,
    offset: u64,
    target: *mut c_void,
    length: u64,
) -> Status {
    // SAFETY: the slot's contract. A null context is never cancelled.
    unsafe { read_within(device, ptr::null(), buffer, offset, target, length) }
}

pub(crate) unsafe extern "C" fn read_within(
    device: Handle,
    context: *const PlugbayContext,
    buffer: Handle,
    offset: u64,
    target: *mut c_void,
    length: u64,
) -> Status {
    // SAFETY: the slot's contract.
    guard(|| unsafe {
        let target = slice::from_raw_parts_mut(target.cast(), length as usize);
        borrow::<Session>(device).read(Context::new(context), borrow(buffer), offset, target)
    })
}

unsafe extern "C" fn free_memory(device: Handle, bytes: *mut u64) -> Status {
    // SAFETY: the slot's contract.
    guard(|| unsafe {
        let asked =
            borrow::<Session>(device).call(Context::default(), Body::FreeMemory(Empty {}), &[]);
        asked.map(|reply| bytes.write(reply.number))
    })
}

unsafe extern "C" fn extension(_device: Handle, name: PlugbayStr) -> *const c_void {
    // SAFETY: the slot's contract.
    if unsafe { name.bytes() } == b"remote.v1" {
        ptr::from_ref(&REMOTE).cast()
    } else {
        ptr::null()
    }
}
