//! Asking calls that wait long to give up, and hearing how far they have got.

use std::mem;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, OnceLock};

use parking_lot::Mutex;
use plugbay_api::raw::{Growable, PlugbayContext};

use super::activity::{self, Caller};
use crate::{Code, Error, Result};

/// A flag that makes long calls fail with [`Code::Cancelled`]. Clones share it.
#[derive(Clone)]
pub struct Cancellation(Arc<State>);

type Listener<'a> = &'a (dyn Fn(u64) + Sync);

#[repr(C)]
struct State {
    context: PlugbayContext,
    cancelled: AtomicBool,
    host_heeds: bool,
    /// The flags that cancel this one too.
    parents: Vec<Cancellation>,
    /// Set only while `listening` runs.
    listener: Mutex<Option<Listener<'static>>>,
    caller: OnceLock<Caller>,
}

impl State {
    fn caller(&self) -> Option<Caller> {
        self.caller.get().copied().or_else(|| self.parents.iter().find_map(|it| it.0.caller()))
    }

    fn is_cancelled(&self) -> bool {
        self.cancelled.load(Ordering::Relaxed)
            || self.parents.iter().any(|parent| parent.0.is_cancelled())
    }
}

impl Default for Cancellation {
    fn default() -> Self {
        Self::new(true, Vec::new())
    }
}

impl Cancellation {
    fn new(host_heeds: bool, parents: Vec<Self>) -> Self {
        unsafe extern "C" fn is_cancelled(context: *const PlugbayContext) -> u32 {
            // SAFETY: plugins pass back the pointer from `raw`, which starts a live `State`.
            let state = unsafe { &*context.cast::<State>() };
            activity::show_life(state.caller());
            state.is_cancelled().into()
        }
        unsafe extern "C" fn report_progress(context: *const PlugbayContext, bytes: u64) {
            // SAFETY: as above.
            let state = unsafe { &*context.cast::<State>() };
            activity::show_life(state.caller());
            state.listener.lock().inspect(|listener| listener(bytes));
        }
        let context = PlugbayContext {
            is_cancelled: Some(is_cancelled),
            report_progress: Some(report_progress),
            ..Growable::EMPTY
        };
        let (cancelled, listener, caller) = Default::default();
        Self(Arc::new(State { context, cancelled, host_heeds, parents, listener, caller }))
    }

    /// A flag that plugins see and the host ignores, so that a cancelled call still reaches them.
    pub(crate) fn for_plugins_only() -> Self {
        Self::new(false, Vec::new())
    }

    /// A flag that is set with this one, and can also be set alone.
    pub(crate) fn child(&self) -> Self {
        Self::new(self.0.host_heeds, vec![self.clone()])
    }

    /// Says that the calls under this flag are this thread's, whichever thread reports on them.
    pub(crate) fn note_caller(&self) {
        Caller::this_thread().inspect(|&caller| _ = self.0.caller.set(caller));
    }

    /// A flag that is set with any of these, and can also be set alone.
    pub(crate) fn any(parents: impl IntoIterator<Item = Self>) -> Self {
        Self::new(true, parents.into_iter().collect())
    }

    /// Gives `work` a child of this flag, whose progress reports go to `listener`. That is called
    /// from inside a plugin, so it must not panic.
    pub(crate) fn listening<T>(&self, listener: Listener<'_>, work: impl FnOnce(Self) -> T) -> T {
        struct Hangup(Cancellation);
        impl Drop for Hangup {
            fn drop(&mut self) {
                *self.0.0.listener.lock() = None;
            }
        }
        let hangup = Hangup(self.child());
        // SAFETY: it is used only under the lock, and `hangup` removes it before the borrow ends.
        let listener = unsafe { mem::transmute::<Listener<'_>, Listener<'static>>(listener) };
        *hangup.0.0.listener.lock() = Some(listener);
        work(hangup.0.clone())
    }

    /// Cancels the calls that are running under this flag, and all later ones. Safe to call from a
    /// signal handler.
    pub fn cancel(&self) {
        self.0.cancelled.store(true, Ordering::Relaxed);
    }

    /// Fails once [`cancel`](Self::cancel) has been called.
    pub fn check(&self) -> Result<()> {
        match self.0.is_cancelled() && self.0.host_heeds {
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
