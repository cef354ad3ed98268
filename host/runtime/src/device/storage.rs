//! An allocation in use, and the queued work that its content depends on.

use std::ffi::c_void;
use std::mem::MaybeUninit;
use std::sync::Arc;
use std::sync::atomic::{self, Ordering};
use std::{mem, ptr};

use bytes::Bytes;
use parking_lot::Mutex;

use super::allocator::Block;
use super::appendable::Buffer;
use super::sharing::Sharing;
use super::{Faults, Queue};
use crate::Result;

/// Device memory. Only its own queue writes to it, and only while one owner has it: when it is
/// new, or as [`is_reusable`](Self::is_reusable) allows. A longer prefix of a buffer is new only past
/// the shorter one's end.
pub(crate) struct Storage {
    pub queue: Arc<Queue>,
    /// An empty storage has none, nor has one with another kind.
    block: Option<Box<Block>>,
    pub(super) kind: Kind,
    pub size: usize,
    /// Used only on a device with streams.
    written: Mutex<Written>,
    pub(super) sharing: Sharing,
}

pub(super) enum Kind {
    Plain,
    /// The result of a Concat that may be the first of many.
    Joined,
    /// The start of a buffer, whose other prefixes may be longer or shorter.
    Prefix(Arc<Buffer>),
    /// It stands for the buffer of this number in a dry run, and has no memory.
    Placeholder(usize),
}

#[derive(Clone, Default)]
struct Written {
    /// The number of the last write on the queue.
    last: u64,
    faults: Faults,
}

impl Storage {
    /// Allocates `size` bytes, at most `i64::MAX`, with any content.
    #[inline(always)]
    pub(crate) fn new(queue: &Arc<Queue>, size: usize) -> Result<Arc<Self>> {
        queue.instance.ready()?;
        let block = if size == 0 { None } else { Some(queue.take_block(size as u64)?) };
        Ok(Self::of(queue, block, size))
    }

    #[inline(always)]
    pub(super) fn of(queue: &Arc<Queue>, block: Option<Box<Block>>, size: usize) -> Arc<Self> {
        Self::of_kind(queue, block, size, Kind::Plain)
    }

    #[inline(always)]
    pub(super) fn of_kind(
        queue: &Arc<Queue>,
        block: Option<Box<Block>>,
        size: usize,
        kind: Kind,
    ) -> Arc<Self> {
        // It is built where it will stay, since moving it there would cost more.
        let (place, queue) = (Arc::new(MaybeUninit::<Self>::uninit()), Arc::clone(queue));
        let (written, sharing) = Default::default();
        // SAFETY: nothing else has the new allocation, which is written before it is read.
        unsafe {
            let storage = Self { queue, block, kind, size, written, sharing };
            Arc::as_ptr(&place).cast::<Self>().cast_mut().write(storage);
            place.assume_init()
        }
    }

    pub(crate) fn placeholder(queue: &Arc<Queue>, size: usize, number: usize) -> Arc<Self> {
        Self::of_kind(queue, None, size, Kind::Placeholder(number))
    }

    /// Whether it is no part of a cache that may be appended to.
    pub(crate) fn is_plain(&self) -> bool {
        matches!(self.kind, Kind::Plain)
    }

    /// Its number, if it is a placeholder.
    pub(crate) fn number(&self) -> Option<usize> {
        if let Kind::Placeholder(number) = self.kind { Some(number) } else { None }
    }

    #[inline]
    pub(super) fn block(&self) -> Option<&Block> {
        match (&self.block, &self.kind) {
            (None, Kind::Prefix(buffer)) => buffer.whole.block.as_deref(),
            (block, _) => block.as_deref(),
        }
    }

    /// The block, if nothing else shares it. The caller must return it to the queue.
    pub(super) fn into_block(self: Arc<Self>) -> Option<Box<Block>> {
        Arc::into_inner(self)?.block.take()
    }

    /// Puts `bytes` on a device: in place if it can use them so and they have this alignment.
    pub(crate) fn from_bytes(
        queue: &Arc<Queue>,
        bytes: &Bytes,
        alignment: usize,
    ) -> Result<Arc<Self>> {
        Self::in_place(queue, bytes, alignment)?.map_or_else(|| Self::copy_of(queue, bytes), Ok)
    }

    /// As [`from_bytes`](Self::from_bytes), unless that would copy them.
    pub(crate) fn in_place(
        queue: &Arc<Queue>,
        bytes: &Bytes,
        alignment: usize,
    ) -> Result<Option<Arc<Self>>> {
        queue.instance.ready()?;
        if bytes.is_empty() || !bytes.as_ptr().addr().is_multiple_of(alignment) {
            return Ok(None);
        }
        let block = Block::adopt(&queue.instance, bytes)?;
        Ok(block.map(|block| Self::of(queue, Some(block), bytes.len())))
    }

    /// The plugin's handle, unless the storage is empty.
    #[inline]
    pub(crate) fn handle(&self) -> Option<*mut c_void> {
        self.block().map(|block| block.handle)
    }

    /// The first byte, if the device has `host.v1` and the storage is not empty; or else null.
    #[inline]
    pub(crate) fn address(&self) -> *mut u8 {
        self.block().map_or(ptr::null_mut(), |block| block.address)
    }

    /// Whether the memory is not the device's own.
    #[inline]
    pub(super) fn is_adopted(&self) -> bool {
        self.block.as_ref().is_some_and(|block| block.is_read_only())
    }

    /// Whether work on `queue` may overwrite it, given that the caller is done with its content.
    pub(crate) fn is_reusable(self: &Arc<Self>, queue: &Arc<Queue>) -> bool {
        let alone = Arc::strong_count(self) == 1;
        // Orders the write after whatever an owner that has just let go was reading.
        atomic::fence(Ordering::Acquire);
        alone
            && Arc::ptr_eq(&self.queue, queue)
            && self.block.as_ref().map_or(self.number().is_some(), |block| !block.is_read_only())
    }

    /// Whether it could stand for a new one of `queue`, given that the caller is done with it.
    #[inline]
    pub(crate) fn is_as_new(self: &Arc<Self>, queue: &Arc<Queue>) -> bool {
        self.is_reusable(queue)
            && matches!(self.kind, Kind::Plain)
            && self.has_only_users()
            && !self.is_adopted()
            && !queue.instance.has_streams()
    }

    /// Makes the content ready for work queued next on `reader`, and adds the faults that it depends
    /// on. The caller must then [`hold`](Queue::hold) a storage that belongs to another queue.
    pub(crate) fn prepare_read(&self, reader: &Queue, faults: &mut Faults) -> Result<()> {
        self.queue.instance.ready()?;
        let written = self.written.lock().clone();
        faults.extend(&written.faults);
        if ptr::eq(&*self.queue, reader) || self.queue.has_finished(written.last) {
            Ok(())
        } else if Arc::ptr_eq(&self.queue.instance, &reader.instance) {
            reader.follow(&self.queue)
        } else {
            self.queue.synchronize()
        }
    }

    /// Whether the content is known to be all there.
    pub(super) fn is_written(&self) -> bool {
        !self.queue.instance.has_streams() || self.queue.has_finished(self.written.lock().last)
    }

    /// Notes that a write, which depends on `faults`, has just been queued.
    pub(crate) fn note_write(&self, faults: &Faults) {
        let last = self.queue.issue();
        let mut merged = self.faults();
        merged.extend(faults);
        // The old faults may own events, which must not be destroyed under the lock.
        let old = mem::replace(&mut *self.written.lock(), Written { last, faults: merged });
        drop(old);
    }

    /// Waits for the launches that the content depends on, and reports the first that met bad data.
    pub(crate) fn check_faults(&self) -> Result<()> {
        self.faults().check()
    }

    /// Takes on the queued work and the faults of `other`, whose content it starts with.
    pub(super) fn inherit(&self, other: &Self) {
        let written = other.written.lock().clone();
        *self.written.lock() = written;
    }

    pub(super) fn faults(&self) -> Faults {
        self.written.lock().faults.clone()
    }
}

impl Drop for Storage {
    #[inline]
    fn drop(&mut self) {
        if let Some(block) = self.block.take() {
            self.queue.return_block(block);
        }
    }
}
