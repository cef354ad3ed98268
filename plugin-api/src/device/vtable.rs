//! Fills a `PlugbayDeviceKind` from the safe traits.
//!
//! Only the host calls these functions, under the contract of the slot that each fills: handles are
//! those that this file made and are still alive, and every other pointer is valid for the call.

use std::ffi::c_void;
use std::ptr::{self, NonNull};
use std::slice;

use super::{At, BlockingDevice, Device, DeviceInfo, HostRange, Pinned, StreamDevice};
use crate::boundary::{borrow, destroy, guard, guard_or, into_handle};
use crate::host::slot;
use crate::kernel::Kind;
use crate::raw::*;
use crate::{Code, Error, Host, Registrar, Result};

type Status = *mut PlugbayError;
type Handle = *mut c_void;

impl Registrar<'_> {
    /// Registers a kind of device whose work is done when each call returns.
    pub fn blocking_device<D: BlockingDevice>(&mut self, kind: &str) -> Result<Kind<D>> {
        let table = PlugbayDeviceKind {
            write: Some(blocking_write::<D>),
            read: Some(blocking_read::<D>),
            copy: Some(blocking_copy::<D>),
            ..base_table::<D>(kind)
        };
        self.register_kind(kind, &table)
    }

    /// Registers a kind of device that queues work on streams.
    pub fn stream_device<D: StreamDevice>(&mut self, kind: &str) -> Result<Kind<D>> {
        let table = PlugbayDeviceKind {
            write: Some(write::<D>),
            read: Some(read::<D>),
            copy: Some(copy::<D>),
            stream_create: Some(stream_create::<D>),
            stream_destroy: Some(destroy_part::<D::Stream>),
            stream_wait: Some(stream_wait::<D>),
            event_record: Some(event_record::<D>),
            event_poll: Some(event_poll::<D>),
            event_wait: Some(event_wait::<D>),
            event_destroy: Some(destroy_part::<D::Event>),
            event_elapsed: Some(event_elapsed::<D>),
            pinned_allocate: Some(pinned_allocate::<D>),
            pinned_deallocate: Some(pinned_deallocate::<D>),
            ..base_table::<D>(kind)
        };
        self.register_kind(kind, &table)
    }

    pub(super) fn register_kind<D>(
        &mut self,
        kind: &str,
        table: &PlugbayDeviceKind,
    ) -> Result<Kind<D>> {
        let host = self.host.0;
        // SAFETY: a registrar exists only during init, and the host copies the table.
        unsafe { Error::check(slot!(host, register_device)(host, table))? };
        Ok(Kind::own(kind, self.number))
    }
}

/// The slots that come from [`Device`]. The table borrows `kind`.
pub(super) fn base_table<D: Device>(kind: &str) -> PlugbayDeviceKind {
    PlugbayDeviceKind {
        name: kind.into(),
        list: Some(list::<D>),
        open: Some(open::<D>),
        close: Some(destroy::<D>),
        allocate: Some(allocate::<D>),
        deallocate: Some(destroy_part::<D::Memory>),
        free_memory: Some(free_memory::<D>),
        extension: Some(extension::<D>),
        enter: Some(enter::<D>),
        leave: Some(leave::<D>),
        ..Growable::EMPTY
    }
}

pub(super) unsafe fn send_list(devices: &[DeviceInfo], sink: *const PlugbayDeviceSink) {
    for device in devices {
        let info = PlugbayDeviceInfo {
            description: device.description.as_str().into(),
            total_memory: device.total_memory,
            largest_allocation: device.largest_allocation,
            alignment: device.alignment,
            flags: if device.own_pool { PLUGBAY_DEVICE_OWN_POOL } else { 0 },
            ..Growable::EMPTY
        };
        // SAFETY: the sink is the one given to `list`, and copies `info`.
        unsafe { slot!(sink, add)(sink, &info) }
    }
}

unsafe fn at<'a, D: Device>(handle: Handle, offset: u64) -> At<'a, D> {
    // SAFETY: the slot's contract.
    At { memory: unsafe { borrow(handle) }, offset }
}

fn host_range(address: *const c_void, length: u64) -> HostRange {
    HostRange(ptr::slice_from_raw_parts_mut(address.cast_mut().cast(), length as usize))
}

unsafe extern "C" fn list<D: Device>(
    _: Handle,
    host: *const PlugbayHost,
    sink: *const PlugbayDeviceSink,
) -> Status {
    // SAFETY: the slot's contract.
    guard(|| unsafe { D::list(&Host::lent(host)).map(|devices| send_list(&devices, sink)) })
}

unsafe extern "C" fn open<D: Device>(
    _: Handle,
    host: *const PlugbayHost,
    ordinal: u32,
    out: *mut Handle,
) -> Status {
    // SAFETY: the slot's contract.
    guard(|| unsafe {
        D::open(&Host::lent(host), ordinal).map(|device| out.write(into_handle(device)))
    })
}

unsafe extern "C" fn destroy_part<T>(_: Handle, part: Handle) {
    // SAFETY: the slot's contract.
    unsafe { destroy::<T>(part) }
}

pub(super) unsafe extern "C" fn extension<D: Device>(
    device: Handle,
    name: PlugbayStr,
) -> *const c_void {
    // SAFETY: the slot's contract.
    guard_or(None, || unsafe { borrow::<D>(device).extension(&name.text()) })
        .map_or(ptr::null(), |table| table.0)
}

unsafe extern "C" fn leave<D: Device>(device: Handle) {
    // SAFETY: the slot's contract.
    guard_or((), || unsafe { borrow::<D>(device).leave() });
}

unsafe extern "C" fn pinned_deallocate<D: StreamDevice>(
    device: Handle,
    address: Handle,
    size: u64,
) {
    if let Some(address) = NonNull::new(address.cast()) {
        let memory = Pinned(NonNull::slice_from_raw_parts(address, size as usize));
        // SAFETY: the slot's contract.
        guard_or((), || unsafe { borrow::<D>(device).free_pinned(memory) });
    }
}

/// Writes callbacks that take the device first and can fail.
macro_rules! slots {
    ($(fn $name:ident<$D:ident: $bound:ident>($device:ident $(, $argument:ident: $type:ty)*) $body:block)*) => {$(
        unsafe extern "C" fn $name<$D: $bound>($device: Handle $(, $argument: $type)*) -> Status {
            // SAFETY: the slot's contract.
            guard(|| unsafe {
                let $device = borrow::<$D>($device);
                $body
            })
        }
    )*};
}

slots! {
    fn allocate<D: Device>(device, size: u64, out: *mut Handle) {
        device.allocate(size).map(|memory| out.write(into_handle(memory)))
    }
    fn free_memory<D: Device>(device, out: *mut u64) {
        device.free_memory().map(|bytes| out.write(bytes))
    }
    fn enter<D: Device>(device) {
        device.enter()
    }

    fn blocking_write<D: BlockingDevice>(
        device, _stream: Handle, memory: Handle, offset: u64, source: *const c_void, length: u64
    ) {
        device.write(at(memory, offset), array(source.cast(), length))
    }
    fn blocking_read<D: BlockingDevice>(
        device, _stream: Handle, memory: Handle, offset: u64, target: *mut c_void, length: u64
    ) {
        device.read(at(memory, offset), slice::from_raw_parts_mut(target.cast(), length as usize))
    }
    fn blocking_copy<D: BlockingDevice>(
        device, _stream: Handle, memory: Handle, offset: u64,
        peer: Handle, source: Handle, source_offset: u64, length: u64
    ) {
        device.copy(at(memory, offset), borrow(peer), at(source, source_offset), length)
    }

    fn write<D: StreamDevice>(
        device, stream: Handle, memory: Handle, offset: u64, source: *const c_void, length: u64
    ) {
        device.write(borrow(stream), at(memory, offset), host_range(source, length))
    }
    fn read<D: StreamDevice>(
        device, stream: Handle, memory: Handle, offset: u64, target: *mut c_void, length: u64
    ) {
        device.read(borrow(stream), at(memory, offset), host_range(target, length))
    }
    fn copy<D: StreamDevice>(
        device, stream: Handle, memory: Handle, offset: u64,
        peer: Handle, source: Handle, source_offset: u64, length: u64
    ) {
        device.copy(borrow(stream), at(memory, offset), borrow(peer), at(source, source_offset), length)
    }
    fn stream_create<D: StreamDevice>(device, out: *mut Handle) {
        device.stream().map(|stream| out.write(into_handle(stream)))
    }
    fn stream_wait<D: StreamDevice>(device, stream: Handle, event: Handle) {
        device.stream_wait(borrow(stream), borrow(event))
    }
    fn event_record<D: StreamDevice>(device, stream: Handle, flags: u32, out: *mut Handle) {
        let event = device.record(borrow(stream), flags & PLUGBAY_EVENT_TIMED != 0);
        event.map(|event| out.write(into_handle(event)))
    }
    fn event_poll<D: StreamDevice>(device, event: Handle, out: *mut u32) {
        device.poll(borrow(event)).map(|complete| out.write(complete.into()))
    }
    fn event_wait<D: StreamDevice>(device, event: Handle) {
        device.wait(borrow(event))
    }
    fn event_elapsed<D: StreamDevice>(device, start: Handle, end: Handle, out: *mut u64) {
        device.elapsed(borrow(start), borrow(end)).map(|span| out.write(span.as_nanos() as u64))
    }
    fn pinned_allocate<D: StreamDevice>(device, size: u64, out: *mut Handle) {
        let memory = device.allocate_pinned(size as usize)?;
        if memory.0.len() != size as usize {
            device.free_pinned(memory);
            return Err(Error::new(Code::Internal, "allocate_pinned gave another size than was asked for"));
        }
        out.write(memory.0.as_ptr().cast());
        Ok(())
    }
}
