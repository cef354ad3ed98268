//! The slots of `cuda.v1` by which the host shares memory with other libraries.

use std::ptr;
use std::sync::Arc;

use plugbay::{Error, Result};
use plugbay_api::raw::{Growable, PlugbayCuda};

use super::{Device, Handle, Memory, Stream};

/// An instance that publishes `cuda.v1`.
pub(crate) struct Cuda {
    device: Arc<Device>,
    table: PlugbayCuda,
}

impl Cuda {
    /// `CU_STREAM_LEGACY` and `CU_STREAM_PER_THREAD`.
    pub const DEFAULT_STREAMS: [Handle; 2] =
        [Handle(ptr::without_provenance_mut(1)), Handle(ptr::without_provenance_mut(2))];

    pub fn of(device: &Arc<Device>) -> Option<Self> {
        // SAFETY: this is the table that the name stands for.
        let table = unsafe { PlugbayCuda::read(device.extension("cuda.v1")?.0.cast()) };
        Some(Self { device: device.clone(), table })
    }

    /// An allocation's `CUdeviceptr`, or 0 if the slot is null.
    pub fn address(&self, memory: &Memory) -> u64 {
        // SAFETY: the allocation is live.
        self.table.address.map_or(0, |slot| unsafe { slot(self.device.handle.0, memory.handle.0) })
    }

    /// A stream's `CUstream`, or null if the slot is.
    pub fn stream(&self, stream: &Stream) -> Handle {
        // SAFETY: the stream is live.
        let ask = |slot: unsafe extern "C" fn(_, _) -> _| unsafe {
            slot(self.device.handle.0, stream.handle.0)
        };
        Handle(self.table.stream.map_or(ptr::null_mut(), ask))
    }

    /// Makes a handle for another instance's allocation, from `start` on.
    pub fn adopt(
        &self,
        (owner, memory): (&Self, &Arc<Memory>),
        start: usize,
    ) -> Result<Arc<Memory>> {
        let (address, size) = (owner.address(memory) + start as u64, memory.size - start);
        let mut handle = ptr::null_mut();
        // SAFETY: the range is in the allocation, which the result keeps alive.
        unsafe { call!(self.device, self.table, adopt(address, size as u64, &mut handle))? };
        let (device, _lent) = (self.device.clone(), Some(memory.clone() as _));
        Ok(Arc::new(Memory { device, handle: Handle(handle), size, _lent }))
    }

    /// Each is a default stream, or what [`stream`](Self::stream) gave for a live one.
    pub fn order(&self, earlier: Handle, later: Handle) -> Result<()> {
        // SAFETY: both are streams of this context.
        unsafe { call!(self.device, self.table, order(earlier.0, later.0)) }
    }

    pub fn synchronize(&self) -> Result<()> {
        // SAFETY: the instance is open.
        unsafe { call!(self.device, self.table, synchronize()) }
    }
}
