//! A storage that has been handed to the caller, who may write to it.

use std::slice;
use std::sync::Arc;

use super::Storage;

pub(crate) enum HandedOver {
    /// The only reference to a storage that the host can address. Dropping it frees the block.
    Storage(Arc<Storage>),
    /// The host's own memory, which a storage had in place.
    Bytes(Box<[u8]>),
}

impl Storage {
    /// Hands it over if nothing else has it, and `size` is all of it: a part would keep the rest.
    pub(crate) fn hand_over(self: Arc<Self>, size: usize) -> Result<HandedOver, Arc<Self>> {
        let is_alone = size == self.size && Arc::strong_count(&self) == 1;
        if let Some(bytes) = self.block().filter(|_| is_alone).and_then(|it| it.unshared_bytes()) {
            drop(self);
            // If they are a slice of a larger buffer, this frees the rest.
            return Ok(HandedOver::Bytes(Vec::from(bytes).into()));
        }
        let is_free = self.queue.instance.is_addressable() && self.is_reusable(&self.queue);
        if size == self.size && (size == 0 || is_free) {
            Ok(HandedOver::Storage(self))
        } else {
            Err(self)
        }
    }
}

impl AsMut<[u8]> for HandedOver {
    fn as_mut(&mut self) -> &mut [u8] {
        let storage = match self {
            Self::Bytes(bytes) => return bytes,
            Self::Storage(storage) if storage.size == 0 => return &mut [],
            Self::Storage(storage) => storage,
        };
        // SAFETY: the block is writable host memory of at least this size, on a device with no
        // queued work, and nothing else refers to its storage.
        unsafe { slice::from_raw_parts_mut(storage.address(), storage.size) }
    }
}
