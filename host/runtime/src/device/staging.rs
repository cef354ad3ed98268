//! Host buffers that queued copies read from and write to, pinned where the device offers that.

use std::mem;
use std::ptr::{self, NonNull};
use std::sync::Arc;

use parking_lot::{Mutex, MutexGuard};

use super::{Instance, Queue, required};
use crate::Result;

/// Transfers go in pieces of this size, so that the host fills one while the device drains another.
pub(super) const CHUNK: usize = 4 << 20;
/// One thread's share of a copy to or from a buffer.
const PIECE: usize = 128 << 10;
/// The most that a stream keeps for reuse.
const KEPT: usize = 8 * CHUNK;

/// A stream's idle buffers, the longest idle first. Pinning is slow, and unpinning may wait for the
/// whole device, so they are reused.
#[derive(Default)]
pub(super) struct StagingPool(Mutex<Vec<Buffer>>);

struct Buffer {
    instance: Arc<Instance>,
    memory: NonNull<[u8]>,
    pinned: bool,
    /// It has been lent since the pool last looked.
    used: bool,
}

// SAFETY: the buffer owns its memory, and any thread may free it.
unsafe impl Send for Buffer {}
// SAFETY: sharing it gives only the address.
unsafe impl Sync for Buffer {}

impl Drop for Buffer {
    fn drop(&mut self) {
        let (instance, memory) = (&self.instance, self.memory.as_ptr());
        // SAFETY: the memory goes back where it came from, and no queued work uses it.
        unsafe {
            if !self.pinned {
                drop(Box::from_raw(memory));
            } else if instance.is_ours() {
                let _inside = instance.enter("pinned_deallocate");
                required!(instance, pinned_deallocate)(
                    instance.handle,
                    memory.cast(),
                    memory.len() as u64,
                );
            }
        }
    }
}

/// A buffer on loan from a pool. Drop it only when no queued work uses it.
pub(super) struct Staging {
    buffer: Option<Buffer>,
    pool: Arc<StagingPool>,
}

impl Staging {
    /// The first of at least as many bytes as were asked for.
    pub(super) fn address(&self) -> *mut u8 {
        self.buffer.as_ref().map_or(ptr::null_mut(), |buffer| buffer.memory.as_ptr().cast())
    }
}

impl Drop for Staging {
    fn drop(&mut self) {
        if let Some(mut buffer) = self.buffer.take().filter(|buffer| buffer.instance.is_ours()) {
            buffer.used = true;
            let mut idle = self.pool.0.lock();
            idle.push(buffer);
            // The oldest make room, or a burst of one size would keep every other size out.
            let mut total = 0;
            let last_stale = idle.iter().rposition(|buffer| {
                total += buffer.memory.len();
                total > KEPT
            });
            let stale: Vec<_> = idle.drain(..last_stale.map_or(0, |index| index + 1)).collect();
            drop(idle);
            drop(stale);
        }
    }
}

impl Queue {
    /// A buffer of at least `size` bytes, which is at most [`CHUNK`].
    pub(super) fn staging(&self, size: usize) -> Result<Staging> {
        self.collect();
        let size = size.next_power_of_two().max(4096);
        let mut idle = self.staging.0.lock();
        let reused = idle
            .iter()
            .rposition(|buffer| buffer.memory.len() == size)
            .map(|index| idle.remove(index));
        drop(idle);
        let buffer = reused.unwrap_or_else(|| self.new_buffer(size));
        self.instance.ready()?;
        Ok(Staging { buffer: Some(buffer), pool: Arc::clone(&self.staging) })
    }

    /// The bytes of the idle buffers.
    pub(super) fn staged(&self) -> u64 {
        self.idle_buffers().map_or(0, |idle| idle.iter().map(|it| it.memory.len() as u64).sum())
    }

    /// Frees the idle buffers: all, or those that have not been lent since the last call.
    pub(super) fn release_staging(&self, all: bool) {
        let Some(mut idle) = self.idle_buffers() else { return };
        let stale: Vec<_> = idle.extract_if(.., |it| !mem::take(&mut it.used) || all).collect();
        drop(idle);
        drop(stale);
    }

    /// A synchronous device has none, and may be used after a fork that left the lock held.
    fn idle_buffers(&self) -> Option<MutexGuard<'_, Vec<Buffer>>> {
        (self.instance.has_streams() && self.instance.is_ours()).then(|| self.staging.0.lock())
    }

    /// Fills or drains a buffer on the thread pool, as one core copies more slowly than PCIe does.
    ///
    /// # Safety
    /// As for [`ptr::copy_nonoverlapping`].
    pub(super) unsafe fn copy_bytes(&self, source: *const u8, target: *mut u8, length: usize) {
        let (source, target) = (source.expose_provenance(), target.expose_provenance());
        let piece = |index: u64| {
            let start = index as usize * PIECE;
            let from = ptr::with_exposed_provenance::<u8>(source + start);
            let to = ptr::with_exposed_provenance_mut(target + start);
            // SAFETY: the caller's promise, and each piece is copied by one thread.
            unsafe { from.copy_to_nonoverlapping(to, PIECE.min(length - start)) };
        };
        let pool = self.instance.kind.plugin.host.pool();
        // SAFETY: a piece does not unwind.
        unsafe { pool.run(length.div_ceil(PIECE) as u64, &piece) };
    }

    fn new_buffer(&self, size: usize) -> Buffer {
        let (instance, mut address) = (Arc::clone(&self.instance), ptr::null_mut());
        let (allocate, _inside) =
            (instance.kind.table.pinned_allocate, instance.enter("pinned_allocate"));
        // SAFETY: the instance is open.
        let done = unsafe {
            instance
                .check_optional(allocate.map(|ask| ask(instance.handle, size as u64, &mut address)))
        };
        match NonNull::new(address.cast()).filter(|_| done.unwrap_or(false)) {
            Some(address) => Buffer {
                instance,
                memory: NonNull::slice_from_raw_parts(address, size),
                pinned: true,
                used: false,
            },
            None => Buffer {
                instance,
                memory: Box::leak(vec![0; size].into_boxed_slice()).into(),
                pinned: false,
                used: false,
            },
        }
    }
}
