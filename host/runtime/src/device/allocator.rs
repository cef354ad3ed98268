//! The caching allocator. A freed block goes back to its own stream, where new work is queued
//! behind the block's last use, so it can be handed out again at once.

use std::any::Any;
use std::ffi::c_void;
use std::ptr;
use std::sync::Arc;

use bytes::Bytes;
use parking_lot::MutexGuard;

use super::cache::{Blocks, Cache, LONGEST_CYCLE, SPARE};
use super::{Charge, Instance, Queue, Storage, required};
use crate::{Code, Error, Result};

/// Sizes are rounded up to one of `1 << STEP_BITS` steps for each power of two: 12.5% at worst.
const STEP_BITS: u32 = 3;
const SMALLEST: u64 = 64;
/// Below every size's class. Its blocks are arrays of fault words that are known to be still zero.
const CLEAR_WORDS: usize = 0;

/// How much of a device's memory this runtime has, in bytes.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct MemoryUse {
    /// Held by tensors and kernels.
    pub in_use: u64,
    /// Freed, and kept for reuse.
    pub cached: u64,
    /// What the device says is free, if it does.
    pub free: Option<u64>,
}

/// One allocation of a plugin's. Drop it only when no queued work uses it.
pub(super) struct Block {
    instance: Arc<Instance>,
    pub handle: *mut c_void,
    /// Null unless the device has `host.v1`.
    pub address: *mut u8,
    /// The bytes taken from the device.
    pub size: u64,
    /// The cache's round in which it was last lent or freed.
    pub round: u64,
    /// Its size class, if it may be cached.
    class: Option<usize>,
    /// What keeps the memory alive, if it is not the device's own.
    adopted: Option<Box<dyn Any + Send + Sync>>,
    charge: Option<Charge>,
}

// SAFETY: the ABI lets any thread use and free a handle.
unsafe impl Send for Block {}
// SAFETY: as above.
unsafe impl Sync for Block {}

impl Block {
    fn new(
        instance: &Arc<Instance>,
        handle: *mut c_void,
        size: u64,
        class: Option<usize>,
    ) -> Box<Self> {
        let locate = instance.host_memory.and_then(|table| table.address);
        // SAFETY: the handle is a live allocation.
        let address = locate
            .map_or(ptr::null_mut(), |locate| unsafe { locate(instance.handle, handle) }.cast());
        Box::new(Self {
            instance: Arc::clone(instance),
            handle,
            address,
            size,
            round: 0,
            class,
            adopted: None,
            charge: None,
        })
    }

    /// Makes a handle for `bytes` in place, if the device can.
    pub(super) fn adopt(instance: &Arc<Instance>, bytes: &Bytes) -> Result<Option<Box<Self>>> {
        let (mut handle, address, size) =
            (ptr::null_mut(), bytes.as_ptr().cast(), bytes.len() as u64);
        let adopt = instance.host_memory.and_then(|table| table.adopt);
        // SAFETY: the block keeps the bytes for as long as the handle.
        let done = unsafe {
            instance.check_optional(
                adopt.map(|adopt| adopt(instance.handle, address, size, &mut handle)),
            )?
        };
        Ok(done.then(|| Self::adopted(instance, handle, bytes.clone())))
    }

    /// Owns a handle for memory that lasts as long as `owner`.
    pub(super) fn adopted(
        instance: &Arc<Instance>,
        handle: *mut c_void,
        owner: impl Send + Sync + 'static,
    ) -> Box<Self> {
        let mut block = Self::new(instance, handle, 0, None);
        block.adopted = Some(Box::new(owner));
        block
    }

    /// The bytes that it was [made for](Self::adopt), if nothing else has them.
    pub(super) fn unshared_bytes(&self) -> Option<Bytes> {
        self.adopted.as_ref()?.downcast_ref::<Bytes>().filter(|bytes| bytes.is_unique()).cloned()
    }

    pub(super) fn is_read_only(&self) -> bool {
        self.adopted.is_some()
    }
}

impl Drop for Block {
    fn drop(&mut self) {
        if self.instance.is_ours() {
            let _inside = self.instance.enter("deallocate");
            // SAFETY: the host owns the handle, and no queued work uses it.
            unsafe { required!(self.instance, deallocate)(self.instance.handle, self.handle) }
        }
    }
}

/// A run of a plan, which is one round for its stream's cache however much it allocates.
pub(crate) struct Run<'a>(&'a Queue);

impl Drop for Run<'_> {
    fn drop(&mut self) {
        let mut cache = self.0.cache.get().lock();
        // A child that was forked during the run has not seen it begin.
        cache.runs = cache.runs.saturating_sub(1);
        self.0.end_round(cache);
    }
}

/// Gives the C library's free pages back to the system. It would keep those between live blocks.
pub(crate) fn trim_heap() {
    #[cfg(target_env = "gnu")]
    // SAFETY: this touches only memory that is free.
    unsafe {
        libc::malloc_trim(0)
    };
}

/// The class that holds `size` bytes, which is below 2^63, and the size of its blocks.
#[inline]
pub(crate) fn size_class(size: u64) -> (usize, u64) {
    let last = size.max(SMALLEST) - 1;
    let shift = last.ilog2() - STEP_BITS;
    let step = last >> shift;
    (((shift as usize) << STEP_BITS) + step as usize, (step + 1) << shift)
}

impl Queue {
    /// A block of at least `size` bytes, which is neither 0 nor above `i64::MAX`.
    #[inline(always)]
    pub(super) fn take_block(self: &Arc<Self>, size: u64) -> Result<Box<Block>> {
        let (class, _) = size_class(size);
        let mut cache = self.cache.get().lock();
        if let Some(block) = cache.take(class) {
            if cache.runs == 0 && cache.is_due() {
                self.end_round(cache);
            }
            return Ok(block);
        }
        let bloated = cache.miss(class);
        if cache.runs == 0 && cache.is_due() {
            self.end_round(cache)
        } else {
            drop(cache)
        }
        self.new_block(size, bloated)
    }

    /// A block that starts with zeroed fault words, if one has been returned as such.
    pub(super) fn take_clear_words(&self) -> Option<Box<Block>> {
        self.cache.get().lock().take(CLEAR_WORDS)
    }

    #[cold]
    fn new_block(self: &Arc<Self>, size: u64, bloated: bool) -> Result<Box<Block>> {
        let (instance, info) = (&self.instance, &self.instance.info);
        let limit = [info.largest_allocation, info.total_memory]
            .into_iter()
            .filter(|&limit| limit > 0)
            .min();
        let fits = |size| limit.is_none_or(|limit| size <= limit);
        let exact = size.next_multiple_of(info.alignment);
        if !fits(exact) {
            return Err(self
                .exhausted(size, &format!("it allocates at most {}", shown(limit.unwrap_or(0)))));
        }
        self.collect();
        if bloated {
            self.empty_cache()?;
        }
        let (class, rounded) = size_class(size);
        let rounded = rounded.next_multiple_of(info.alignment);
        let preferred =
            if info.own_pool || !fits(rounded) { (exact, None) } else { (rounded, Some(class)) };
        let attempt = |(size, class)| {
            let charge = instance.quota.as_ref().map(|quota| quota.charge(size)).transpose()?;
            let mut block = Block::new(instance, instance.allocate(size)?, size, class);
            block.charge = charge;
            Ok(block)
        };
        let short = |outcome: &Result<_>| {
            outcome.as_ref().is_err_and(|error| error.code() == Code::ResourceExhausted)
        };

        let mut outcome = attempt(preferred);
        if short(&outcome) {
            self.release_cached()?;
            outcome = attempt(preferred);
        }
        if short(&outcome) && preferred.0 > exact {
            outcome = attempt((exact, None));
        }
        match outcome {
            Err(error) if error.code() == Code::ResourceExhausted => {
                Err(self.exhausted(size, error.message()))
            }
            outcome => outcome.and_then(|mut block| {
                self.cache.get().lock().lend(&mut block);
                // Another host clears its own.
                let is_shared = instance.quota.is_some() && instance.remote.is_none();
                if is_shared { self.cleared(block) } else { Ok(block) }
            }),
        }
    }

    /// Overwrites what a new block's last owner left in it. Later work here is queued behind that.
    fn cleared(self: &Arc<Self>, block: Box<Block>) -> Result<Box<Block>> {
        let size = block.size as usize;
        let storage = Storage::of(self, Some(block), size);
        let outcome = storage.clear();
        let block = storage.into_block().expect("nothing else has the storage");
        if let Err(error) = outcome {
            // It must not reach the cache, from which it would be taken as it is.
            self.return_as(None, block);
            return Err(error);
        }
        Ok(block)
    }

    fn exhausted(&self, size: u64, reason: &str) -> Error {
        let Instance { name, info, .. } = &*self.instance;
        let in_use = shown(self.accounts().in_use);
        // Under a quota, the reason has the limit that matters.
        let total = if info.total_memory > 0 && self.instance.quota.is_none() {
            format!(" of {}", shown(info.total_memory))
        } else {
            String::new()
        };
        let message = format!(
            "{name} is out of memory: asked for {}, with {in_use}{total} in use ({reason}); \
             use smaller inputs, or free other tensors",
            shown(size)
        );
        Error::new(Code::ResourceExhausted, message)
    }

    /// Takes back a block that work queued here may still be using.
    #[inline]
    pub(super) fn return_block(&self, block: Box<Block>) {
        self.return_as(block.class, block);
    }

    /// Takes back a block that starts with zeroed fault words, and that no queued work writes to.
    pub(super) fn return_clear_words(&self, block: Box<Block>) {
        self.return_as(block.class.and(Some(CLEAR_WORDS)), block);
    }

    #[inline(always)]
    fn return_as(&self, class: Option<usize>, block: Box<Block>) {
        if !self.instance.is_ours() {
            return;
        }
        let refused = self.cache.get().lock().put(class, block);
        if let Some(block) = refused {
            self.hold(block);
        }
    }

    pub(crate) fn begin_run(&self) -> Run<'_> {
        self.cache.get().lock().runs += 1;
        Run(self)
    }

    /// Says that storages were used again `count` times in place of new ones, so that time passes.
    #[cold]
    pub(crate) fn note_reuses(&self, count: u64) {
        let mut cache = self.cache.get().lock();
        cache.count_loans(count);
        if cache.runs == 0 && cache.is_due() {
            self.end_round(cache);
        }
    }

    /// Says that the work within a run has moved on to other sizes.
    pub(crate) fn sizes_changed(&self) {
        let cache = self.cache.get().lock();
        if cache.is_due() {
            self.end_round(cache);
        }
    }

    #[cold]
    fn end_round(&self, mut cache: MutexGuard<'_, Cache>) {
        let (expired, round): (Blocks, _) = (cache.next_round(), cache.round);
        // Freeing memory calls the plugin, which must not happen under the lock.
        drop(cache);
        if !expired.is_empty() {
            self.hold(expired);
        }
        if round.is_multiple_of(2 * LONGEST_CYCLE) {
            self.release_staging(false);
            self.release_recordings(round - LONGEST_CYCLE);
        }
    }

    /// Gives back what a plan or a model that has just been dropped was using, unless that is little.
    /// Other work on the stream allocates once more. Says whether there was much.
    pub(crate) fn retire(&self) -> bool {
        if self.instance.ready().is_err() {
            return false;
        }
        let idle = self.cache.get().lock().retire();
        // If the device cannot be waited for, its next use reports why.
        idle.saturating_add(self.staged()) > SPARE && self.empty_cache().is_ok()
    }

    fn empty_cache(&self) -> Result<()> {
        let blocks = self.cache.get().lock().take_all();
        self.hold(blocks);
        self.drain().map(|()| self.release_staging(true))
    }

    /// Gives all the instance's cached memory back to it, on every stream.
    pub(crate) fn release_cached(&self) -> Result<()> {
        self.instance.queues().iter().for_each(|queue| queue.release_recordings(u64::MAX));
        // One stream may be holding another's memory, which reaches that one's cache only now. If
        // it is this device that fails to be waited for, emptying its caches reports that.
        self.instance.queues().iter().for_each(|queue| _ = queue.synchronize());
        self.siblings().try_for_each(|queue| queue.empty_cache())?;
        self.empty_cache()
    }

    /// The instance's other streams.
    fn siblings(&self) -> impl Iterator<Item = Arc<Self>> {
        let is_sibling = |queue: &Arc<Self>| {
            Arc::ptr_eq(&queue.instance, &self.instance) && !ptr::eq(&**queue, self)
        };
        self.instance.queues().into_iter().filter(is_sibling)
    }

    fn accounts(&self) -> MemoryUse {
        let others: Vec<_> = self.siblings().collect();
        let queues = others.iter().map(Arc::as_ref).chain([self]);
        queues.fold(MemoryUse::default(), |sum, queue| {
            let cache = queue.cache.get().lock();
            MemoryUse {
                in_use: sum.in_use + cache.in_use,
                cached: sum.cached + cache.cached,
                free: None,
            }
        })
    }

    /// The instance's memory, on every stream.
    pub(crate) fn memory(&self) -> Result<MemoryUse> {
        self.instance.ready()?;
        Ok(MemoryUse { free: self.instance.free_memory()?, ..self.accounts() })
    }
}

pub(crate) fn shown(bytes: u64) -> String {
    let unit = bytes.max(1).ilog2() as usize / 10;
    let amount = bytes as f64 / (1u64 << (10 * unit)) as f64;
    format!(
        "{} {}",
        (amount * 10.0).round() / 10.0,
        ["bytes", "KiB", "MiB", "GiB", "TiB", "PiB", "EiB"][unit]
    )
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_class_has_one_size_that_holds_its_requests_with_little_waste() {
        let mut sizes = std::collections::HashMap::new();
        for size in
            (1..5000).chain((13..63).flat_map(|bit| [(1 << bit) - 1, 1 << bit, (1 << bit) + 1]))
        {
            let (class, block) = size_class(size);
            assert!(block >= size && block <= SMALLEST.max(size + size / 8), "{size} gets {block}");
            assert_eq!(*sizes.entry(class).or_insert(block), block);
        }
    }
}
