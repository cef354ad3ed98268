//! What kernels need of a device: a stream, the registry and the CPU behind it.

use std::sync::Arc;

use super::route::find_kernel;
use super::{Binding, Cache, Data, OpContext, SYNCHRONOUS, Source};
use crate::device::Queue;
use crate::ops::{self, Op, Operand, Site, Type};
use crate::plugin::Registry;
use crate::tensor::shape::{Dims, UNKNOWN};
use crate::{DType, Result};

/// Runs an op that nothing was compiled for: one that is being folded, or one whose ranks only a
/// run shows. That takes the layers above, and their cache.
pub(crate) trait Dispatcher: Send + Sync {
    fn apply(
        &self,
        context: &OpContext<'_>,
        op: &Op,
        inputs: &[Option<Source<'_>>],
    ) -> Result<Data>;
}

/// One stream of a device. Clones share everything.
#[derive(Clone)]
pub(crate) struct Target(Arc<State>, Option<DType>);

struct State {
    queue: Arc<Queue>,
    registry: Arc<Registry>,
    /// Where fallback and shape arithmetic run. `None` if that is this device.
    cpu: Option<Target>,
    /// For the threads that do not override it.
    synchronous: bool,
    /// By the registry's revision, element size and rank.
    copies: Cache<(u64, usize, usize), Option<CopyKernel>>,
    dispatcher: Arc<dyn Dispatcher>,
}

/// A `Copy` kernel, and the dtype to call it with.
type CopyKernel = (Arc<Binding>, DType);

impl Target {
    pub(crate) fn new(
        queue: Arc<Queue>,
        registry: Arc<Registry>,
        cpu: Option<Self>,
        synchronous: bool,
        dispatcher: Arc<dyn Dispatcher>,
    ) -> Self {
        let copies = Cache::default();
        Self(Arc::new(State { queue, registry, cpu, synchronous, copies, dispatcher }), None)
    }

    /// The same, for asking what it can run of a program whose `float32` is yet to become `half`.
    pub(crate) fn narrowing_to(&self, half: DType) -> Self {
        Self(Arc::clone(&self.0), Some(half))
    }

    pub(super) fn narrows_to(&self) -> Option<DType> {
        self.1
    }

    pub(crate) fn name(&self) -> &str {
        &self.0.queue.instance.name
    }

    #[inline]
    pub(crate) fn queue(&self) -> &Arc<Queue> {
        &self.0.queue
    }

    #[inline]
    pub(crate) fn registry(&self) -> &Arc<Registry> {
        &self.0.registry
    }

    #[inline]
    pub(crate) fn cpu(&self) -> &Self {
        self.0.cpu.as_ref().unwrap_or(self)
    }

    #[inline]
    pub(crate) fn is_cpu(&self) -> bool {
        self.0.cpu.is_none()
    }

    /// Whether this thread must wait for the work of each op, which would otherwise be queued.
    #[inline]
    pub(crate) fn waits_for_each_op(&self) -> bool {
        (self.0.queue.instance.has_streams() || self.is_remote())
            && SYNCHRONOUS.get().unwrap_or(self.0.synchronous)
    }

    /// Whether another host does its work.
    #[inline]
    pub(crate) fn is_remote(&self) -> bool {
        self.0.queue.instance.remote.is_some()
    }

    /// The kernel that copies elements of this size and rank, and the dtype that it knows them as.
    pub(crate) fn copy_kernel(&self, dtype: DType, rank: usize) -> Result<Option<CopyKernel>> {
        let key = (self.registry().revision(), dtype.size(), rank);
        if let Some(found) = self.0.copies.get(&key) {
            return Ok(found);
        }
        let op = Op::new::<&str>(ops::builtin("plugbay.Copy"), &[], 1)?;
        // A kernel for bool may turn every value that is not 0 into 1.
        for &dtype in
            DType::ALL.iter().filter(|other| other.size() == dtype.size() && **other != DType::BOOL)
        {
            let ty = [Type { dtype, shape: Dims::from_elem(UNKNOWN, rank) }];
            if let Ok(callee) =
                find_kernel(self, &Site { op: &op, inputs: &[Some(Operand::of(&ty[0]))] }, &ty)?
            {
                let binding = Binding::new(
                    callee,
                    &OpContext::new(self),
                    "Copy",
                    &[Some(Source::Described(&ty[0]))],
                    &ty,
                )?;
                return Ok(self.0.copies.insert(key, Some((Arc::new(binding), dtype))));
            }
        }
        Ok(self.0.copies.insert(key, None))
    }
}

impl OpContext<'_> {
    /// Routes an op for these inputs, and runs it.
    pub(crate) fn apply(&self, op: &Op, inputs: &[Option<Source<'_>>]) -> Result<Data> {
        self.device.0.dispatcher.apply(self, op, inputs)
    }
}
