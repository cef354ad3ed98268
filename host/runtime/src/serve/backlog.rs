//! Keeps a device with streams close behind its session.
//!
//! A client does not wait for its work, and could queue hours of it. One wait for all that would look
//! like a hang, and a session that had ended would go on holding the device.

use std::collections::VecDeque;
use std::sync::Arc;

use crate::Device;
use crate::device::Event;

/// A batch is so many ops, or one run of a model.
const OPS_IN_A_BATCH: usize = 16;
/// So many batches may be unfinished, which keeps the device busy.
const MOST_BATCHES: usize = 3;

#[derive(Default)]
pub(super) struct Backlog {
    ops: usize,
    ends: VecDeque<Arc<Event>>,
}

impl Backlog {
    /// To be called before an op or a run is queued. If the device fails, that work says so.
    pub(super) fn make_way(&mut self, device: &Device, is_run: bool) {
        self.ops += if is_run { OPS_IN_A_BATCH } else { 1 };
        if self.ops < OPS_IN_A_BATCH {
            return;
        }
        self.ops = 0;
        self.ends.extend(device.queue().mark());
        if self.ends.len() >= MOST_BATCHES {
            self.ends.pop_front().inspect(|end| _ = end.wait());
        }
    }
}
