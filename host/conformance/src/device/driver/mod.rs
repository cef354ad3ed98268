//! Safe calls to a device's raw slots, with none of the host's caching, staging or ordering between.
//!
//! The types keep the host's side of the contract: ranges are in bounds, memory outlives the work
//! that uses it, and an instance outlives all that it made.

use std::ffi::c_void;
use std::ptr;
use std::sync::Arc;

use plugbay::probe::Kind;
use plugbay::{Code, DeviceInfo, Error, Result};
use plugbay_api::raw::*;

/// Calls a slot that can fail, with the instance first. A null slot is `Unimplemented`.
macro_rules! call {
    ($device:expr, $slot:ident $arguments:tt) => {
        call!($device, $device.table(), $slot $arguments)
    };
    ($device:expr, $table:expr, $slot:ident($($argument:expr),*)) => {
        match $table.$slot {
            Some(slot) => Error::check(slot($device.handle.0, $($argument),*)),
            None => Err(Error::unimplemented("the slot is null")),
        }
        .map_err(|error| error.context(stringify!($slot)))
    };
}

// After the macro, which it uses.
mod cuda;
mod recorder;
mod stream;

pub(crate) use self::cuda::Cuda;
pub(crate) use self::stream::{Event, Stream};

/// A value that only the plugin looks inside.
#[derive(Clone, Copy)]
pub(crate) struct Handle(pub *mut c_void);

// SAFETY: the ABI lets any thread pass a handle back, and several at once.
unsafe impl Send for Handle {}
// SAFETY: as above.
unsafe impl Sync for Handle {}

/// How many devices `list` adds, or its error as the plugin gave it.
pub(super) fn list(kind: &Kind) -> Result<usize> {
    #[repr(C)]
    struct Counter(PlugbayDeviceSink, usize);

    unsafe extern "C" fn add(sink: *const PlugbayDeviceSink, _: *const PlugbayDeviceInfo) {
        // SAFETY: the sink starts the counter below, and is used by one thread at a time.
        unsafe { (*sink.cast::<Counter>().cast_mut()).1 += 1 }
    }

    let mut counter = Counter(PlugbayDeviceSink { add: Some(add), ..Growable::EMPTY }, 0);
    let list = kind.table().list.expect("registration checked this slot");
    // SAFETY: the sink outlives the call.
    unsafe { Error::check(list(kind.table().state, kind.host(), (&raw mut counter).cast()))? };
    Ok(counter.1)
}

/// An open instance.
pub(crate) struct Device {
    pub kind: Kind,
    pub info: DeviceInfo,
    pub handle: Handle,
}

impl Device {
    /// `info` is what the kind listed for `ordinal`.
    pub fn open(kind: &Kind, ordinal: usize, info: &DeviceInfo) -> Result<Arc<Self>> {
        let (table, mut handle) = (kind.table(), ptr::null_mut());
        let open = table.open.expect("registration checked this slot");
        // SAFETY: the ordinal was listed, and `kind` keeps the host's table alive.
        unsafe { Error::check(open(table.state, kind.host(), ordinal as u32, &mut handle)) }
            .map_err(|error| error.context(format_args!("open {}:{ordinal}", kind.name())))?;
        Ok(Arc::new(Self { kind: kind.clone(), info: info.clone(), handle: Handle(handle) }))
    }

    pub fn table(&self) -> &PlugbayDeviceKind {
        self.kind.table()
    }

    pub fn has_streams(&self) -> bool {
        self.table().stream_create.is_some()
    }

    /// Rounds `size` up as the host does.
    pub fn allocate(self: &Arc<Self>, size: usize) -> Result<Arc<Memory>> {
        let size = size.max(1).next_multiple_of(self.info.alignment as usize);
        let mut handle = ptr::null_mut();
        // SAFETY: the instance is open.
        unsafe { call!(self, allocate(size as u64, &mut handle))? };
        Ok(Arc::new(Memory { device: self.clone(), handle: Handle(handle), size, _lent: None }))
    }

    /// Makes a handle for a buffer's bytes from `start` on.
    pub fn adopt(self: &Arc<Self>, buffer: &Arc<Buffer>, start: usize) -> Result<Arc<Memory>> {
        let table = self.host_memory().unwrap_or(Growable::EMPTY);
        let (size, mut handle) = (buffer.size - start, ptr::null_mut());
        // SAFETY: the range is in the buffer, which the memory keeps alive.
        unsafe { call!(self, table, adopt(buffer.at(start), size as u64, &mut handle))? };
        let _lent = Some(buffer.clone() as _);
        Ok(Arc::new(Memory { device: self.clone(), handle: Handle(handle), size, _lent }))
    }

    /// Pinned memory that holds `bytes`.
    pub fn pinned(self: &Arc<Self>, bytes: &[u8]) -> Result<Arc<Buffer>> {
        let (size, mut address) = (bytes.len(), ptr::null_mut());
        // SAFETY: the instance is open.
        unsafe { call!(self, pinned_allocate(size as u64, &mut address))? };
        if address.is_null() {
            return Err(Error::new(
                Code::Internal,
                "pinned_allocate succeeded with a null address",
            ));
        }
        // SAFETY: the plugin has just given that many bytes.
        unsafe { address.copy_from_nonoverlapping(bytes.as_ptr().cast(), size) };
        Ok(Arc::new(Buffer { start: Handle(address), size, pinned_by: Some(self.clone()) }))
    }

    /// A new stream or, on a synchronous device, the null one.
    pub fn stream(self: &Arc<Self>) -> Result<Stream> {
        let mut handle = ptr::null_mut();
        if self.has_streams() {
            // SAFETY: the instance is open.
            unsafe { call!(self, stream_create(&mut handle))? };
        }
        let (in_use, recording) = Default::default();
        Ok(Stream { device: self.clone(), handle: Handle(handle), in_use, recording })
    }

    pub fn free_memory(&self) -> Result<u64> {
        let mut bytes = u64::MAX;
        // SAFETY: the instance is open.
        unsafe { call!(self, free_memory(&mut bytes)).map(|()| bytes) }
    }

    /// `name` need not be followed by a terminator.
    pub fn extension(&self, name: &str) -> Option<Handle> {
        // SAFETY: the instance is open.
        let table = unsafe { self.table().extension?(self.handle.0, name.into()) };
        (!table.is_null()).then_some(Handle(table.cast_mut()))
    }

    pub fn host_memory(&self) -> Option<PlugbayHostMemory> {
        // SAFETY: this is the table that the name stands for.
        self.extension("host.v1").map(|table| unsafe { PlugbayHostMemory::read(table.0.cast()) })
    }

    /// Runs `work` between `enter` and `leave`.
    pub fn entered<T>(&self, work: impl FnOnce() -> T) -> Result<T> {
        // SAFETY: the instance is open, and `leave` follows a successful `enter` on this thread.
        unsafe {
            if self.table().enter.is_some() {
                call!(self, enter())?;
            }
            let result = work();
            self.table().leave.inspect(|leave| leave(self.handle.0));
            Ok(result)
        }
    }
}

impl Drop for Device {
    fn drop(&mut self) {
        // SAFETY: everything that the instance made held it, so all of that is gone.
        self.table().close.inspect(|close| unsafe { close(self.handle.0) });
    }
}

/// An allocation on a device.
pub(crate) struct Memory {
    device: Arc<Device>,
    pub handle: Handle,
    pub size: usize,
    _lent: Option<Arc<dyn Send + Sync>>,
}

impl Memory {
    /// Its address by `host.v1`, or null.
    pub fn address(&self) -> *mut u8 {
        let slot = self.device.host_memory().and_then(|table| table.address);
        // SAFETY: the allocation is live.
        slot.map_or(ptr::null_mut(), |slot| unsafe {
            slot(self.device.handle.0, self.handle.0).cast()
        })
    }

    /// Exchanges its first bytes with `bytes`, through its address. No work may be using it.
    pub fn swap_directly(&self, bytes: &mut [u8]) {
        let address = self.address();
        assert!(!address.is_null() && bytes.len() <= self.size);
        // SAFETY: `host.v1` says that the allocation is ordinary memory at this address.
        unsafe { ptr::swap_nonoverlapping(address, bytes.as_mut_ptr(), bytes.len()) }
    }
}

impl Drop for Memory {
    fn drop(&mut self) {
        let (free, device) = (self.device.table().deallocate, self.device.handle.0);
        // SAFETY: streams hold the memory that their unfinished work uses.
        free.inspect(|free| unsafe { free(device, self.handle.0) });
    }
}

/// Host memory that a device may read or write at any time until its work has finished.
pub(crate) struct Buffer {
    start: Handle,
    size: usize,
    pinned_by: Option<Arc<Device>>,
}

impl Buffer {
    pub fn new(bytes: impl Into<Box<[u8]>>) -> Arc<Self> {
        let bytes = Box::into_raw(bytes.into());
        Arc::new(Self { start: Handle(bytes.cast()), size: bytes.len(), pinned_by: None })
    }

    fn at(&self, offset: usize) -> *mut c_void {
        self.start.0.wrapping_byte_add(offset)
    }

    /// What it holds now.
    pub fn bytes(&self) -> Vec<u8> {
        // SAFETY: the buffer owns these bytes, and cases look only once the plugin says it is done.
        unsafe { &*ptr::slice_from_raw_parts(self.start.0.cast::<u8>(), self.size) }.to_vec()
    }
}

impl Drop for Buffer {
    fn drop(&mut self) {
        let (start, size) = (self.start.0, self.size);
        // SAFETY: this is how the memory was made, and streams hold it while their work uses it.
        unsafe {
            match &self.pinned_by {
                None => {
                    drop(Box::from_raw(ptr::slice_from_raw_parts_mut(start.cast::<u8>(), size)))
                }
                Some(device) => {
                    let free = device.table().pinned_deallocate;
                    free.inspect(|free| free(device.handle.0, start, size as u64));
                }
            }
        }
    }
}
