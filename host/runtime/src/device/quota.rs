//! The memory that one session of a server may have.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use super::shown_bytes;
use crate::{Code, Error, Result};

/// A session's limits.
#[derive(Clone)]
pub(crate) struct Quotas {
    /// For what it is sent, for its CPU, and for a device that has no memory of its own.
    pub host: Arc<Quota>,
    /// The most of any other device's.
    pub most_of_a_device: u64,
}

impl Quotas {
    /// The quota for a device that has so many bytes of its own, or 0.
    pub(super) fn for_device(&self, own_memory: u64) -> Arc<Quota> {
        match own_memory {
            0 => Arc::clone(&self.host),
            _ => Quota::new(self.most_of_a_device),
        }
    }
}

pub(crate) struct Quota {
    pub limit: u64,
    used: AtomicU64,
}

/// Bytes that count against a quota until this is dropped.
pub(crate) struct Charge(Arc<Quota>, u64);

impl Quota {
    pub(crate) fn new(limit: u64) -> Arc<Self> {
        Arc::new(Self { limit, used: AtomicU64::new(0) })
    }

    pub(crate) fn charge(self: &Arc<Self>, bytes: u64) -> Result<Charge> {
        let fits = |used: u64| used.checked_add(bytes).filter(|&total| total <= self.limit);
        match self.used.fetch_update(Ordering::Relaxed, Ordering::Relaxed, fits) {
            Ok(_) => Ok(Charge(Arc::clone(self), bytes)),
            Err(_) => Err(Error::new(
                Code::ResourceExhausted,
                format!(
                    "a session may have {}, which the server's --session-memory sets",
                    shown_bytes(self.limit)
                ),
            )),
        }
    }
}

impl Drop for Charge {
    fn drop(&mut self) {
        self.0.used.fetch_sub(self.1, Ordering::Relaxed);
    }
}
