//! A storage that has been handed to the caller, who may write to it.

use std::slice;
use std::sync::Arc;

use super::Storage;

/// The only reference to a storage that the host can address. Dropping it frees the block.
pub(crate) struct HandedOver(Arc<Storage>);

impl Storage {
    /// Hands it over if nothing else has it, and `size` is all of it: a part would keep the rest.
    pub(crate) fn hand_over(self: Arc<Self>, size: usize) -> Result<HandedOver, Arc<Self>> {
        let is_free = self.queue.instance.is_addressable() && self.is_reusable(&self.queue);
        if size == self.size && (size == 0 || is_free) { Ok(HandedOver(self)) } else { Err(self) }
    }
}

impl AsMut<[u8]> for HandedOver {
    fn as_mut(&mut self) -> &mut [u8] {
        if self.0.size == 0 {
            return &mut [];
        }
        // SAFETY: the block is writable host memory of at least this size, on a device with no
        // queued work, and nothing else refers to its storage.
        unsafe { slice::from_raw_parts_mut(self.0.address(), self.0.size) }
    }
}
