//! Asking calls that wait long to give up.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use plugbay_api::raw::{Growable, PlugbayContext};

use crate::{Code, Error, Result};

/// A flag that makes long calls fail with [`Code::Cancelled`]. Clones share it.
#[derive(Clone)]
pub struct Cancellation(Arc<State>);

#[repr(C)]
struct State {
    context: PlugbayContext,
    cancelled: AtomicBool,
    host_heeds: bool,
}

impl Default for Cancellation {
    fn default() -> Self {
        Self::new(true)
    }
}

impl Cancellation {
    fn new(host_heeds: bool) -> Self {
        unsafe extern "C" fn is_cancelled(context: *const PlugbayContext) -> u32 {
            // SAFETY: plugins pass back the pointer from `raw`, which starts a live `State`.
            unsafe { (*context.cast::<State>()).cancelled.load(Ordering::Relaxed).into() }
        }
        let context = PlugbayContext { is_cancelled: Some(is_cancelled), ..Growable::EMPTY };
        Self(Arc::new(State { context, cancelled: AtomicBool::new(false), host_heeds }))
    }

    /// A flag that plugins see and the host ignores, so that a cancelled call still reaches them.
    pub(crate) fn for_plugins_only() -> Self {
        Self::new(false)
    }

    /// Cancels the calls that are running under this flag, and all later ones. Safe to call from a
    /// signal handler.
    pub fn cancel(&self) {
        self.0.cancelled.store(true, Ordering::Relaxed);
    }

    /// Fails once [`cancel`](Self::cancel) has been called.
    pub fn check(&self) -> Result<()> {
        match self.0.cancelled.load(Ordering::Relaxed) && self.0.host_heeds {
            true => Err(Error::new(Code::Cancelled, "cancelled")),
            false => Ok(()),
        }
    }

    /// What to pass to a plugin, valid while `self` is.
    pub(crate) fn raw(&self) -> *const PlugbayContext {
        Arc::as_ptr(&self.0).cast()
    }

    /// The flag behind a context that a plugin passed back, or a fresh one for null.
    ///
    /// # Safety
    /// `context` is null, or came from `raw` on a flag that is still alive.
    pub(super) unsafe fn from_raw(context: *const PlugbayContext) -> Self {
        if context.is_null() {
            return Self::default();
        }
        // SAFETY: the caller's promise.
        unsafe {
            Arc::increment_strong_count(context.cast::<State>());
            Self(Arc::from_raw(context.cast()))
        }
    }
}
