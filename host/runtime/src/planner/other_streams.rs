//! The streams that have run a plan, other than the one that it was made on.

use std::sync::{Arc, Weak};

use parking_lot::Mutex;

use crate::Result;
use crate::device::Queue;

/// They hold the plan's memory until their work has finished, and may hold each other's. Nothing
/// else would notice that on a stream that is idle or has been dropped, so dropping this waits for them.
#[derive(Default)]
pub(super) struct OtherStreams(Mutex<Vec<Weak<Queue>>>);

impl OtherStreams {
    /// Notes a stream that is about to run a plan whose weights were queued on `own`.
    pub(super) fn admit(&self, stream: &Arc<Queue>, own: &Queue) -> Result<()> {
        own.instance.ready()?;
        let (is_first, is_known) = {
            let known = self.0.lock();
            (known.is_empty(), known.iter().any(|known| known.as_ptr() == Arc::as_ptr(stream)))
        };
        // Once the weights are known to be there, no stream has to wait for `own` to read them.
        if is_first {
            own.synchronize()?;
        }
        if !is_known {
            let mut known = self.0.lock();
            known.retain(|known| known.strong_count() > 0);
            known.push(Arc::downgrade(stream));
        }
        Ok(())
    }
}

impl Drop for OtherStreams {
    fn drop(&mut self) {
        let streams: Vec<_> = self.0.get_mut().iter().filter_map(Weak::upgrade).collect();
        // If the device cannot be waited for, its next use reports why.
        streams.iter().for_each(|stream| _ = stream.synchronize());
        streams.iter().for_each(|stream| _ = stream.retire());
    }
}
