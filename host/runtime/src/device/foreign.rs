//! Memory that is shared with another library, through a device's native interface.

use std::ffi::c_void;
use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::{mem, ptr};

use plugbay_api::raw::{Growable, PlugbayCuda, PlugbayError};

use super::allocator::Block;
use super::{Faults, Instance, Queue, Storage};
use crate::Result;

type Handle = *mut c_void;

/// The slots of `cuda.v1` that the host calls.
#[derive(Clone, Copy)]
pub(super) struct Cuda {
    ordinal: u32,
    stream: unsafe extern "C" fn(Handle, Handle) -> Handle,
    address: unsafe extern "C" fn(Handle, Handle) -> u64,
    adopt: unsafe extern "C" fn(Handle, u64, u64, *mut Handle) -> *mut PlugbayError,
    order: unsafe extern "C" fn(Handle, Handle, Handle) -> *mut PlugbayError,
    synchronize: unsafe extern "C" fn(Handle) -> *mut PlugbayError,
}

impl Cuda {
    pub(super) fn of(instance: &Instance) -> Option<Self> {
        let table = instance.extension("cuda.v1").filter(|_| instance.has_streams())?;
        // SAFETY: this is the table that the name stands for.
        let table = unsafe { PlugbayCuda::read(table.cast()) };
        Some(Self {
            // SAFETY: the instance is open.
            ordinal: unsafe { table.ordinal?(instance.handle) },
            stream: table.stream?,
            address: table.address?,
            adopt: table.adopt?,
            order: table.order?,
            synchronize: table.synchronize?,
        })
    }
}

/// A `CUstream`, as a number.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) struct CudaStream(pub usize);

impl CudaStream {
    /// Work on it also waits for the work of every thread's own default stream.
    pub(crate) const LEGACY: Self = Self(1);
    const PER_THREAD: Self = Self(2);
}

impl Instance {
    /// Whether it has `host.v1`.
    pub(crate) fn has_host_memory(&self) -> bool {
        self.host_memory.is_some()
    }

    /// CUDA's number for it, if it has `cuda.v1`.
    pub(crate) fn cuda_ordinal(&self) -> Option<u32> {
        self.cuda.map(|cuda| cuda.ordinal)
    }

    /// # Safety
    /// Both are live streams of this device's context.
    unsafe fn order(&self, cuda: Cuda, earlier: CudaStream, later: CudaStream) -> Result<()> {
        let [earlier, later] = [earlier, later].map(|it| ptr::with_exposed_provenance_mut(it.0));
        // SAFETY: the caller's promise.
        unsafe { self.check((cuda.order)(self.handle, earlier, later)) }
    }
}

impl Queue {
    /// Its `CUstream`, if the device has `cuda.v1` and this process may use it.
    pub(crate) fn cuda_stream(&self) -> Option<CudaStream> {
        let cuda = self.instance.cuda.filter(|_| self.instance.is_ours())?;
        // SAFETY: the stream is alive.
        let stream = unsafe { (cuda.stream)(self.instance.handle, self.stream) };
        Some(CudaStream(stream.expose_provenance()))
    }
}

impl Storage {
    /// Uses another library's memory in place, on a device that has `cuda.v1`.
    ///
    /// # Safety
    /// The range is not empty, is memory of that device for as long as `owner` lasts, and is ready
    /// in the order of `queue`.
    pub(crate) unsafe fn of_cuda_memory(
        queue: &Arc<Queue>,
        address: usize,
        size: usize,
        owner: impl Send + Sync + 'static,
    ) -> Result<Arc<Self>> {
        let (instance, mut handle) = (&queue.instance, ptr::null_mut());
        instance.ready()?;
        let adopt = instance.cuda.expect("the caller found cuda.v1").adopt;
        // SAFETY: the caller's promise. The block keeps the owner for as long as the handle.
        unsafe {
            instance.check(adopt(instance.handle, address as u64, size as u64, &mut handle))?
        };
        let storage = Self::of(queue, Some(Block::adopted(instance, handle, owner)), size);
        // Other streams then wait for this one, which waits for the producer.
        storage.note_write(&Faults::default());
        Ok(storage)
    }
}

/// A storage that another library is reading. While this lasts, nothing overwrites it.
pub(crate) struct Loan {
    storage: Arc<Storage>,
    /// The borrower's stream, if the storage's own must wait for it before the memory is reused.
    reader: Option<CudaStream>,
}

impl Loan {
    /// Lends a storage of a device with a native interface. Host memory is waited for. CUDA memory
    /// is made ready for `reader`, if there is one.
    ///
    /// # Safety
    /// `reader` is a live stream of the device's context.
    pub(crate) unsafe fn new(storage: &Arc<Storage>, reader: Option<CudaStream>) -> Result<Self> {
        let (queue, instance) = (&storage.queue, &storage.queue.instance);
        instance.ready()?;
        // The borrower has no way to hear of bad data later.
        storage.check_faults()?;
        let own = queue.cuda_stream();
        let reader = reader.filter(|&reader| Some(reader) != own);
        if !storage.is_written() {
            match (instance.cuda.zip(own), reader) {
                (None, _) => queue.synchronize()?,
                // SAFETY: the caller's promise.
                (Some((cuda, own)), Some(reader)) => unsafe { instance.order(cuda, own, reader)? },
                (Some(_), None) => {}
            }
        }
        let loan = Self { storage: Arc::clone(storage), reader };
        storage.sharing.loans.fetch_add(1, Ordering::SeqCst);
        Ok(loan)
    }

    /// The first byte, in the device's own address space. Null if the storage is empty.
    pub(crate) fn address(&self) -> *mut u8 {
        let instance = &self.storage.queue.instance;
        match instance.cuda.zip(self.storage.handle()) {
            // SAFETY: the handle is a live allocation.
            Some((cuda, handle)) => ptr::without_provenance_mut(unsafe {
                (cuda.address)(instance.handle, handle) as usize
            }),
            None => self.storage.address(),
        }
    }
}

impl Drop for Loan {
    /// A borrower may let go while its work is still queued.
    fn drop(&mut self) {
        // Its work may be a write, so the loan lasts until that has been waited for.
        let _ending = scopeguard::guard(&self.storage.sharing.loans, |loans| {
            loans.fetch_sub(1, Ordering::SeqCst);
        });
        let (queue, instance) = (&self.storage.queue, &self.storage.queue.instance);
        let (Some(cuda), Some(own), Some(reader)) =
            (instance.cuda, queue.cuda_stream(), self.reader)
        else {
            return;
        };
        // SAFETY: the default stream is always there. The borrower's own may be gone by now, so it
        // is not named.
        let waited = instance.ready().and_then(|()| unsafe {
            match reader {
                CudaStream::LEGACY | CudaStream::PER_THREAD => {
                    instance.order(cuda, CudaStream::LEGACY, own)
                }
                _ => instance.check((cuda.synchronize)(instance.handle)),
            }
        });
        if waited.is_err() && instance.ready().is_ok() {
            // The device works, and may still be reading.
            mem::forget(Arc::clone(&self.storage));
        }
    }
}
