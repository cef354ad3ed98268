//! Memory with spare room at its end, so that a growing tensor is not copied each time that it grows.
//!
//! Each length that the tensor has had is a storage of its own, a prefix of one buffer. Bytes below the
//! buffer's high-water mark never change, and the mark never falls. So only the longest prefix can
//! grow, and only once.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};

use super::storage::Kind;
use super::{Queue, Storage};
use crate::Result;

pub(super) struct Buffer {
    pub whole: Arc<Storage>,
    /// The size of its longest prefix so far.
    mark: AtomicUsize,
}

impl Storage {
    /// As [`new`](Self::new), for what may be the first length of a growing tensor.
    pub(crate) fn joined(queue: &Arc<Queue>, size: usize) -> Result<Arc<Self>> {
        let block = Self::new(queue, size)?.into_block();
        Ok(Self::of_kind(queue, block, size, Kind::Joined))
    }

    /// As `new`, with room to grow to `capacity` bytes.
    pub(crate) fn with_capacity(
        queue: &Arc<Queue>,
        size: usize,
        capacity: usize,
    ) -> Result<Arc<Self>> {
        let buffer = Buffer { whole: Self::new(queue, capacity.max(size))?, mark: size.into() };
        Ok(Self::of_kind(queue, None, size, Kind::Prefix(Arc::new(buffer))))
    }

    /// Whether one of those two made it, or `extended` did.
    pub(crate) fn has_grown(&self) -> bool {
        matches!(self.kind, Kind::Joined | Kind::Prefix(_))
    }

    /// A storage that starts with this one's content, and whose `added` bytes after that are the
    /// caller's to write on `queue`. `None` if there is no room, or if that room has been claimed.
    pub(crate) fn extended(&self, queue: &Arc<Queue>, added: usize) -> Option<Arc<Self>> {
        let Kind::Prefix(buffer) = &self.kind else { return None };
        let size = self.size.checked_add(added).filter(|&size| size <= buffer.whole.size)?;
        // What another library writes to this one would show in the longer one.
        if !Arc::ptr_eq(&self.queue, queue) || self.is_exposed() {
            return None;
        }
        buffer.mark.compare_exchange(self.size, size, Ordering::AcqRel, Ordering::Relaxed).ok()?;
        let longer = Self::of_kind(queue, None, size, Kind::Prefix(Arc::clone(buffer)));
        longer.inherit(self);
        Some(longer)
    }

    /// Whether a longer or a shorter prefix of its buffer exists.
    pub(super) fn shares_buffer(&self) -> bool {
        matches!(&self.kind, Kind::Prefix(buffer) if Arc::strong_count(buffer) > 1)
    }
}
