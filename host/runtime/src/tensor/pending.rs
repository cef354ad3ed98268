//! Array data that is produced only when it is first needed: a weight that is still downloading, or
//! a constant that is folded from one.

use std::hash::{Hash, Hasher};
use std::sync::{Arc, OnceLock, Weak};

use bytes::Bytes;
use parking_lot::Mutex;

use crate::{Error, Result};

type Producer = Box<dyn FnOnce() -> Result<Bytes> + Send>;

/// The pending data of one piece of work, such as the making of a plan.
///
/// Code that cannot fail is given zeros in place of data that never came. So the work's result may
/// be used only if [`settle`](Self::settle) then succeeds, after which nothing is pending.
#[derive(Default)]
pub(crate) struct Batch {
    /// Nothing will be run, so data is not to be produced merely to put it on a device.
    pub is_dry: bool,
    members: Mutex<Vec<Weak<Pending>>>,
    failure: OnceLock<Error>,
}

pub(crate) struct Pending {
    pub batch: Arc<Batch>,
    pub size: usize,
    /// How many producers may be nested in its own.
    pub depth: usize,
    producer: Mutex<Option<Producer>>,
    outcome: OnceLock<Result<Bytes>>,
    zeros: OnceLock<Bytes>,
}

impl Batch {
    pub(crate) fn new(is_dry: bool) -> Arc<Self> {
        Arc::new(Self { is_dry, ..Self::default() })
    }

    /// Adds the `size` bytes that `produce` will give.
    pub(crate) fn add(
        self: &Arc<Self>,
        size: usize,
        depth: usize,
        produce: impl FnOnce() -> Result<Bytes> + Send + 'static,
    ) -> Arc<Pending> {
        let producer = Mutex::new(Some(Box::new(produce) as Producer));
        let (batch, outcome, zeros) = (Arc::clone(self), OnceLock::new(), OnceLock::new());
        let pending = Arc::new(Pending { batch, size, depth, producer, outcome, zeros });
        self.members.lock().push(Arc::downgrade(&pending));
        pending
    }

    /// The members that something still holds.
    pub(crate) fn survivors(&self) -> Vec<Arc<Pending>> {
        self.members.lock().iter().filter_map(Weak::upgrade).collect()
    }

    /// The first failure to produce any data, which may be the cause of whatever else went wrong.
    pub(crate) fn check(&self) -> Result<()> {
        self.failure.get().cloned().map_or(Ok(()), Err)
    }

    /// Produces what is still held.
    pub(crate) fn settle(&self) -> Result<()> {
        self.check()?;
        self.survivors().iter().try_for_each(|pending| pending.wait().map(drop))
    }
}

impl Pending {
    pub(crate) fn is_settled(&self) -> bool {
        self.outcome.get().is_some()
    }

    pub(crate) fn wait(&self) -> Result<&Bytes> {
        let produce = || {
            let produce = self.producer.lock().take().expect("only the first caller gets here");
            let produced = self.batch.check().and_then(|()| produce());
            produced
                .inspect(|bytes| assert_eq!(bytes.len(), self.size, "the size was promised"))
                .inspect_err(|error| _ = self.batch.failure.get_or_init(|| error.clone()))
        };
        self.outcome.get_or_init(produce).as_ref().map_err(Error::clone)
    }

    pub(super) fn wait_or_zeros(&self) -> &Bytes {
        self.wait().unwrap_or_else(|_| self.zeros.get_or_init(|| vec![0; self.size].into()))
    }
}

/// Equal for arrays that share their data. It keeps that data's address from being used again, but
/// does not keep pending data alive.
pub(crate) struct Identity {
    start_and_size: (usize, usize),
    _anchor: (Option<Bytes>, Option<Weak<Pending>>),
}

impl Identity {
    pub(crate) fn of(bytes: &Bytes) -> Self {
        Self {
            start_and_size: (bytes.as_ptr().addr(), bytes.len()),
            _anchor: (Some(bytes.clone()), None),
        }
    }

    pub(super) fn of_pending(pending: &Arc<Pending>) -> Self {
        let start_and_size = (Arc::as_ptr(pending).addr(), pending.size);
        Self { start_and_size, _anchor: (None, Some(Arc::downgrade(pending))) }
    }
}

impl PartialEq for Identity {
    fn eq(&self, other: &Self) -> bool {
        self.start_and_size == other.start_and_size
    }
}

impl Eq for Identity {}

impl Hash for Identity {
    fn hash<H: Hasher>(&self, state: &mut H) {
        self.start_and_size.hash(state);
    }
}
