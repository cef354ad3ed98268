//! Open devices: their memory, streams and events, and the bytes that move between them.
//!
//! An [`Instance`] is what a plugin opened. A [`Queue`] is one of its streams, with the memory that
//! is cached in that stream's order. A [`Storage`] is an allocation in use.

mod allocator;
mod appendable;
mod cache;
mod event;
mod fault;
mod foreign;
mod handover;
mod instance;
mod queue;
mod quota;
mod recording;
mod sharing;
mod staging;
mod storage;
mod transfer;

pub use allocator::MemoryUse;
pub(crate) use allocator::{shown as shown_bytes, size_class, trim_heap};
pub(crate) use event::Event;
pub(crate) use fault::{Fault, Faults, MOST_WORDS};
pub(crate) use foreign::{CudaStream, Loan};
pub(crate) use instance::{Instance, list};
pub(crate) use queue::Queue;
pub(crate) use quota::{Charge, Quota, Quotas};
pub(crate) use recording::{Capture, Recording, RecordingSlot};
pub(crate) use sharing::Provenance;
pub(crate) use storage::Storage;

/// A slot of an instance's table that registration proved is not null.
macro_rules! required {
    ($instance:expr, $slot:ident) => {
        $instance.kind.table.$slot.expect("registration checked this slot")
    };
}
use required;
