//! A ready-made device whose memory is the process's own.

use std::alloc::{self, Layout};
use std::ffi::c_void;
use std::ptr::{self, NonNull};

use super::vtable::{base_table, extension, send_list};
use super::{Device, DeviceInfo, Extension};
use crate::boundary::{borrow, guard, into_handle};
use crate::kernel::Kind;
use crate::raw::*;
use crate::{Code, Error, Host, Registrar, Result};

/// A cache line, and the widest vector.
const ALIGNMENT: usize = 64;

static HOST_V1: PlugbayHostMemory =
    PlugbayHostMemory { address: Some(address), adopt: Some(adopt), ..Growable::EMPTY };

/// The device that [`Registrar::host_device`] registers. It publishes `host.v1`, so its kernels see
/// their arguments as slices.
pub struct HostDevice {
    ordinal: u32,
}

impl HostDevice {
    /// The device's position in its kind's list.
    pub fn ordinal(&self) -> u32 {
        self.ordinal
    }
}

/// An allocation of a device that computes on ordinary memory.
pub struct HostMemory {
    address: *mut u8,
    size: u64,
    /// What to free. Adopted memory has nothing.
    owned: Option<(NonNull<u8>, Layout)>,
}

// SAFETY: it only holds an address, and the host orders all access to the memory.
unsafe impl Send for HostMemory {}
// SAFETY: as above.
unsafe impl Sync for HostMemory {}

impl HostMemory {
    /// Allocates `size` bytes, aligned for any vector.
    pub fn new(size: u64) -> Result<Self> {
        let exhausted = || Error::new(Code::ResourceExhausted, "the system has too little memory");
        // Kernels see this as initialised slices, so it is zeroed. Aligning by hand lets the
        // allocator use `calloc`, which gets large blocks already zeroed and touches no page.
        let padded = (size as usize).saturating_add(ALIGNMENT);
        let layout = Layout::from_size_align(padded, 1).map_err(|_| exhausted())?;
        // SAFETY: the layout is not empty.
        let start = NonNull::new(unsafe { alloc::alloc_zeroed(layout) }).ok_or_else(exhausted)?;
        let address = start.as_ptr().map_addr(|address| address.next_multiple_of(ALIGNMENT));
        Ok(Self { address, size, owned: Some((start, layout)) })
    }
}

impl Drop for HostMemory {
    fn drop(&mut self) {
        if let Some((start, layout)) = self.owned {
            // SAFETY: `new` got this from the global allocator with this layout, and nothing
            // reads it any more.
            unsafe {
                discard_pages(start.as_ptr(), layout.size());
                alloc::dealloc(start.as_ptr(), layout)
            }
        }
    }
}

/// Gives the whole pages of a range back to the system. The host caches what it will use again, so
/// what it frees should not stay resident in the allocator's heap.
///
/// # Safety
/// The range is the caller's own, and its content is not needed.
unsafe fn discard_pages(start: *mut u8, size: usize) {
    #[cfg(target_os = "linux")]
    {
        unsafe extern "C" {
            fn madvise(start: *mut c_void, size: usize, advice: i32) -> i32;
        }
        const MADV_DONTNEED: i32 = 4;
        /// A multiple of every size of page.
        const UNIT: usize = 64 << 10;
        let skipped = start.addr().wrapping_neg() % UNIT;
        let whole = size.saturating_sub(skipped) / UNIT * UNIT;
        if whole > 0 {
            // SAFETY: the pages lie in the range. If the advice is refused, they merely stay.
            unsafe { madvise(start.add(skipped).cast(), whole, MADV_DONTNEED) };
        }
    }
}

impl Device for HostDevice {
    type Memory = HostMemory;

    fn list(_: &Host) -> Result<Vec<DeviceInfo>> {
        Ok(vec![DeviceInfo::new("host memory")])
    }

    fn open(_: &Host, ordinal: u32) -> Result<Self> {
        Ok(Self { ordinal })
    }

    fn allocate(&self, size: u64) -> Result<HostMemory> {
        HostMemory::new(size)
    }

    fn extension(&self, name: &str) -> Option<Extension<'_, Self>> {
        // SAFETY: the table is the one that `host.v1` stands for.
        (name == "host.v1").then(|| unsafe { Extension::new(&HOST_V1) })
    }
}

impl Registrar<'_> {
    /// Registers a kind of device that computes on ordinary memory. `list` describes its devices.
    pub fn host_device<L>(&mut self, kind: &str, list: L) -> Result<Kind<HostDevice>>
    where
        L: Fn(&Host) -> Result<Vec<DeviceInfo>> + Send + Sync + 'static,
    {
        let table = PlugbayDeviceKind {
            state: self.keep(list),
            list: Some(list_with::<L>),
            write: Some(write),
            read: Some(read),
            ..base_table::<HostDevice>(kind)
        };
        self.register_kind(kind, &table)
    }

    /// As [`host_device`](Self::host_device), for a device that has state or extensions of its own,
    /// such as a compiler whose SDK takes ordinary pointers. Its `allocate` calls [`HostMemory::new`].
    pub fn host_memory_device<D>(&mut self, kind: &str) -> Result<Kind<D>>
    where
        D: Device<Memory = HostMemory>,
    {
        let table = PlugbayDeviceKind {
            write: Some(write),
            read: Some(read),
            list: Some(list_aligned::<D>),
            allocate: Some(allocate_checked::<D>),
            extension: Some(with_host_v1::<D>),
            ..base_table::<D>(kind)
        };
        self.register_kind(kind, &table)
    }
}

unsafe extern "C" fn list_aligned<D: Device>(
    _: *mut c_void,
    host: *const PlugbayHost,
    sink: *const PlugbayDeviceSink,
) -> *mut PlugbayError {
    // SAFETY: the slot's contract.
    guard(|| unsafe { D::list(&Host::lent(host)).map(|devices| send_aligned(devices, sink)) })
}

/// # Safety
/// `sink` is the one that `list` was given.
unsafe fn send_aligned(mut devices: Vec<DeviceInfo>, sink: *const PlugbayDeviceSink) {
    devices.iter_mut().for_each(|device| device.alignment = ALIGNMENT as u64);
    // SAFETY: the caller's promise.
    unsafe { send_list(&devices, sink) }
}

/// The host and kernels use the memory directly, so safe code must not be able to give too little.
unsafe extern "C" fn allocate_checked<D: Device<Memory = HostMemory>>(
    device: *mut c_void,
    size: u64,
    handle: *mut *mut c_void,
) -> *mut PlugbayError {
    // SAFETY: the slot's contract.
    guard(|| unsafe {
        let memory = borrow::<D>(device).allocate(size)?;
        if memory.size < size {
            let message = format!("bug in the device: it gave {} bytes for {size}", memory.size);
            return Err(Error::new(Code::Internal, message));
        }
        handle.write(into_handle(memory));
        Ok(())
    })
}

unsafe extern "C" fn with_host_v1<D: Device>(
    device: *mut c_void,
    name: PlugbayStr,
) -> *const c_void {
    // SAFETY: the slot's contract.
    unsafe {
        match name.bytes() {
            b"host.v1" => (&raw const HOST_V1).cast(),
            _ => extension::<D>(device, name),
        }
    }
}

unsafe extern "C" fn list_with<L: Fn(&Host) -> Result<Vec<DeviceInfo>>>(
    state: *mut c_void,
    host: *const PlugbayHost,
    sink: *const PlugbayDeviceSink,
) -> *mut PlugbayError {
    // SAFETY: the slot's contract.
    guard(|| unsafe {
        borrow::<L>(state)(&Host::lent(host)).map(|devices| send_aligned(devices, sink))
    })
}

unsafe extern "C" fn address(_: *mut c_void, handle: *mut c_void) -> *mut c_void {
    // SAFETY: the handle is a live allocation of this device.
    unsafe { borrow::<HostMemory>(handle).address.cast() }
}

unsafe extern "C" fn adopt(
    _: *mut c_void,
    address: *const c_void,
    size: u64,
    handle: *mut *mut c_void,
) -> *mut PlugbayError {
    // SAFETY: the slot's contract.
    unsafe {
        handle.write(into_handle(HostMemory {
            address: address.cast_mut().cast(),
            size,
            owned: None,
        }))
    };
    ptr::null_mut()
}

unsafe extern "C" fn write(
    device: *mut c_void,
    _: *mut c_void,
    handle: *mut c_void,
    offset: u64,
    source: *const c_void,
    length: u64,
) -> *mut PlugbayError {
    // SAFETY: the slot's contract keeps the range in bounds.
    unsafe {
        address(device, handle)
            .add(offset as usize)
            .copy_from_nonoverlapping(source, length as usize)
    };
    ptr::null_mut()
}

unsafe extern "C" fn read(
    device: *mut c_void,
    _: *mut c_void,
    handle: *mut c_void,
    offset: u64,
    target: *mut c_void,
    length: u64,
) -> *mut PlugbayError {
    // SAFETY: the slot's contract keeps the range in bounds.
    unsafe {
        address(device, handle).add(offset as usize).copy_to_nonoverlapping(target, length as usize)
    };
    ptr::null_mut()
}
