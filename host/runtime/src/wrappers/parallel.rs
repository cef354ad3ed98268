//! The parallel device, which runs each op on all its members at once.

use std::num::NonZeroUsize;
use std::panic::{self, AssertUnwindSafe};
use std::sync::OnceLock;
use std::thread;

use parking_lot::Mutex;

use super::{Call, Wrapper};
use crate::eager::Inheritance;
use crate::plugin::Pool;
use crate::tensor::shape::{self, UNKNOWN};
use crate::{Cancellation, Device, Error, Placement, Result, Tensor};

struct Parallel {
    /// A thread for each member, counting the caller's.
    pool: Pool,
}

impl Wrapper for Parallel {
    fn call(&self, call: &Call<'_>) -> Result<Vec<Vec<Tensor>>> {
        let (members, inheritance) = (call.members(), Inheritance::of_this_thread());
        let (cancellation, first_failure) = (Cancellation::default(), OnceLock::new());
        let results: Vec<Mutex<Option<thread::Result<Vec<Tensor>>>>> =
            members.iter().map(|_| Mutex::default()).collect();
        let task = |member: u64| {
            let member = member as usize;
            let forward =
                || cancellation.check().and_then(|()| cancellation.scope(|| call.forward(member)));
            let outcome = panic::catch_unwind(AssertUnwindSafe(|| {
                inheritance.scope(forward).unwrap_or_else(|error| {
                    // The others are cancelled only after this, so the first failure is a real one.
                    let device = &members[member];
                    _ = first_failure
                        .set(error.context(format_args!("member {member} ({device:?})")));
                    cancellation.cancel();
                    Vec::new()
                })
            }));
            *results[member].lock() = Some(outcome.inspect_err(|_| cancellation.cancel()));
        };
        // SAFETY: the task catches its panics.
        unsafe { self.pool.run(members.len() as u64, &task) };
        let results = results.into_iter().filter_map(Mutex::into_inner);
        let results =
            results.map(|result| result.unwrap_or_else(|panic| panic::resume_unwind(panic)));
        let results = results.collect();
        first_failure.into_inner().map_or(Ok(results), Err)
    }

    fn takes_functions(&self) -> bool {
        true
    }
}

/// How [`Tensor::all_reduce`] combines the parts.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Reduction {
    /// Their sum.
    Sum,
    /// Their sum, divided by their number.
    Mean,
    /// Their greatest, element by element.
    Max,
    /// Their least, element by element.
    Min,
}

impl Device {
    /// A wrapper that runs each op, or each function as a whole, on all of `members` at once.
    ///
    /// [`pack`](Self::pack) and [`shard`](Self::shard) give each member its own part, and any other
    /// tensor goes to all of them. Nothing leaves but by [`Tensor::unpack`]. If a member fails, the
    /// others stop before their next op, and the error is that member's.
    pub fn parallel(members: &[Self]) -> Result<Self> {
        let names: Vec<_> = members.iter().map(Self::name).collect();
        let pool = Pool::new(NonZeroUsize::new(members.len()).unwrap_or(NonZeroUsize::MIN));
        Self::wrap(&format!("parallel({})", names.join(", ")), members, Parallel { pool })
    }

    /// Cuts a tensor along an axis into a part for each member of this wrapper. If they cannot be
    /// equal, the first parts are one longer.
    pub fn shard(&self, tensor: &Tensor, axis: i64) -> Result<Tensor> {
        let size = tensor.shape()[shape::axis(axis, tensor.shape().len())?];
        let count = self.members().len() as i64;
        if count == 0 || size == UNKNOWN {
            return Err(Error::invalid(format!(
                "cannot shard {tensor:?} over {self:?}: that takes a wrapper, and an axis of known size"
            )));
        }
        let sizes: Vec<_> =
            (0..count).map(|part| size / count + i64::from(part < size % count)).collect();
        self.pack(&tensor.split(axis, &sizes)?.iter().collect::<Vec<_>>())
    }
}

impl Tensor {
    /// Combines the parts of a tensor on a wrapper, and gives every member the same bits. The parts
    /// meet in pairs, so a result does not depend on which member is quicker.
    pub fn all_reduce(&self, reduction: Reduction) -> Result<Self> {
        let mut parts = self.unpack()?;
        if !shape::is_known(self.shape()) {
            return Err(Error::invalid(format!(
                "all_reduce needs parts of one shape, but has {parts:?}"
            )));
        }
        let (count, op) = match reduction {
            Reduction::Sum | Reduction::Mean => (parts.len(), "Add"),
            Reduction::Max => (parts.len(), "Max"),
            Reduction::Min => (parts.len(), "Min"),
        };
        while parts.len() > 1 {
            let combine = |pair: &[Self]| match pair {
                [a, b] => Placement::Copy.scope(|| a.device().call(op, &[a, b], &[])),
                _ => Ok(pair[0].clone()),
            };
            parts = parts.chunks(2).map(combine).collect::<Result<_>>()?;
        }
        let whole = if reduction == Reduction::Mean {
            (&parts[0] / count as f64)?
        } else {
            parts.swap_remove(0)
        };
        self.device().pack(&vec![&whole; count])
    }
}
