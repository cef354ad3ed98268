//! The devices that users hold.

use std::fmt;
use std::hash::{Hash, Hasher};
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use plugbay_api::device::DeviceInfo;

use super::route_cache::Routes;
use super::tensor::Body;
use super::wrapper::Wrapping;
use super::{Settings, Tensor};
use crate::device::{Instance, Queue, trim_heap};
use crate::kernels::{OpContext, Target};
use crate::plugin::Registry;
use crate::tensor::View;
use crate::{Array, Code, Error, MemoryUse, Result};

/// An open device, and one stream of it. Clones share that stream, and any thread may use them.
///
/// On a device with streams, ops return once their work is queued. Bad data, such as an index out
/// of range, is then reported when a result that depends on it is read.
#[derive(Clone)]
pub struct Device(Arc<State>);

struct State {
    /// A wrapper has its first member's stream, and never queues work on it.
    target: Target,
    wrapping: Option<Wrapping>,
    settings: Settings,
    /// Where fallback and shape arithmetic run. `None` if that is this device.
    cpu: Option<Device>,
    /// The device's first stream, if this is another.
    first: Option<Device>,
    routes: Arc<Routes>,
    fallbacks: AtomicU64,
}

impl Drop for State {
    fn drop(&mut self) {
        // Two streams that hold each other's memory would otherwise never be freed. An error has
        // nobody left to go to.
        let _ = self.target.queue().drain();
    }
}

/// Held by a plan or a model that uses a device. When it is dropped, which must be after the memory
/// that its holder has, the device and the CPU behind it give back what they had cached.
pub(crate) struct Tenancy(pub Device);

impl Drop for Tenancy {
    fn drop(&mut self) {
        let mut devices = self.0.leaves();
        devices.push(self.0.cpu());
        devices.dedup_by(|a, b| a.is(b));
        devices.iter().chain([&&self.0]).for_each(|device| device.routes().forget_graphs());
        if devices.iter().filter(|device| device.queue().retire()).count() > 0 {
            trim_heap();
        }
    }
}

impl Device {
    pub(crate) fn new(
        instance: &Arc<Instance>,
        registry: &Arc<Registry>,
        cpu: Option<Self>,
        settings: Settings,
    ) -> Result<Self> {
        if cpu.is_none() && !instance.is_addressable() {
            let message = "the device kind cpu must be synchronous and publish host.v1; give yours another name";
            return Err(instance.kind.plugin.blame(Error::new(Code::FailedPrecondition, message)));
        }
        Ok(Self::of(Queue::new(instance)?, registry, cpu, settings, None, None))
    }

    pub(super) fn of_wrapping(wrapping: Wrapping) -> Self {
        let first = wrapping.members[0].clone();
        let (queue, cpu) = (Arc::clone(first.queue()), Some(first.cpu().clone()));
        Self::of(queue, first.registry(), cpu, first.settings(), Some(wrapping), None)
    }

    fn of(
        queue: Arc<Queue>,
        registry: &Arc<Registry>,
        cpu: Option<Self>,
        settings: Settings,
        wrapping: Option<Wrapping>,
        first: Option<Self>,
    ) -> Self {
        let (routes, fallbacks): (Arc<Routes>, _) = Default::default();
        let (registry, behind) = (Arc::clone(registry), cpu.as_ref().map(Self::target).cloned());
        let target = Target::new(queue, registry, behind, settings.synchronous, routes.clone());
        Self(Arc::new(State { target, wrapping, settings, cpu, first, routes, fallbacks }))
    }

    /// Its kind and ordinal, such as `cuda:0`; or the name that a wrapper was given.
    pub fn name(&self) -> &str {
        self.wrapping().map_or(&self.queue().instance.name, |wrapping| &wrapping.name)
    }

    /// What its plugin says of it, or of a wrapper's first member.
    pub fn info(&self) -> &DeviceInfo {
        &self.queue().instance.info
    }

    /// Makes a tensor here. A device that computes on the host's memory shares the array's.
    pub fn upload(&self, array: &Array) -> Result<Tensor> {
        if self.is_wrapper() {
            return self.broadcast(|member| member.upload(array));
        }
        Ok(self.tensor(View::from_array(self.queue(), array)?))
    }

    /// The same device with a stream of its own, whose work may overlap this one's. Tensors pass
    /// freely between streams: the host orders the work. A synchronous device returns itself.
    pub fn new_stream(&self) -> Result<Self> {
        let instance = &self.queue().instance;
        if let Some(wrapping) = self.wrapping() {
            let members = wrapping.members.iter().map(Self::new_stream).collect::<Result<_>>()?;
            Ok(Self::of_wrapping(Wrapping { members, ..wrapping.clone() }))
        } else if instance.has_streams() {
            let (cpu, first) = (self.0.cpu.clone(), Some(self.first_stream().clone()));
            Ok(Self::of(Queue::new(instance)?, self.registry(), cpu, self.settings(), None, first))
        } else {
            Ok(self.clone())
        }
    }

    /// Waits for the work queued on this stream. Fails only if the device cannot be used.
    pub fn synchronize(&self) -> Result<()> {
        self.leaves().iter().try_for_each(|leaf| leaf.queue().synchronize())
    }

    /// How much of the device's memory this runtime has. For a wrapper, the sum over its members.
    pub fn memory(&self) -> Result<MemoryUse> {
        let mut leaves = self.leaves();
        leaves.iter().for_each(|leaf| leaf.routes().spare.clear());
        leaves.dedup_by_key(|leaf| Arc::as_ptr(&leaf.queue().instance));
        leaves[1..].iter().try_fold(leaves[0].queue().memory()?, |sum, leaf| {
            let MemoryUse { in_use, cached, free } = leaf.queue().memory()?;
            let free = sum.free.zip(free).map(|(sum, free)| sum + free);
            Ok(MemoryUse { in_use: sum.in_use + in_use, cached: sum.cached + cached, free })
        })
    }

    /// Waits for every stream, and gives the memory that is cached for reuse back to the device.
    pub fn release_cached_memory(&self) -> Result<()> {
        self.leaves().iter().try_for_each(|leaf| {
            leaf.routes().clear();
            leaf.queue().release_cached()
        })?;
        trim_heap();
        Ok(())
    }

    /// How many eager calls on this stream have run on the CPU, wholly or in part.
    pub fn fallbacks(&self) -> u64 {
        self.leaves().iter().map(|leaf| leaf.0.fallbacks.load(Ordering::Relaxed)).sum()
    }

    /// The plugins' devices that do its work, each once, with the streams of a device together.
    fn leaves(&self) -> Vec<&Self> {
        let Some(wrapping) = self.wrapping() else { return vec![self] };
        let mut leaves: Vec<_> = wrapping.members.iter().flat_map(Self::leaves).collect();
        leaves.sort_by_key(|leaf| (Arc::as_ptr(&leaf.queue().instance), Arc::as_ptr(&leaf.0)));
        leaves.dedup_by(|a, b| a.is(b));
        leaves
    }

    /// Whether the two are clones of one value.
    #[inline]
    pub(crate) fn is(&self, other: &Self) -> bool {
        Arc::ptr_eq(&self.0, &other.0)
    }

    #[inline]
    pub(super) fn wrapping(&self) -> Option<&Wrapping> {
        self.0.wrapping.as_ref()
    }

    #[inline]
    pub(crate) fn is_wrapper(&self) -> bool {
        self.0.wrapping.is_some()
    }

    #[inline]
    pub(super) fn settings(&self) -> Settings {
        self.0.settings
    }

    pub(super) fn count_fallback(&self) {
        self.0.fallbacks.fetch_add(1, Ordering::Relaxed);
    }

    #[inline]
    pub(crate) fn target(&self) -> &Target {
        &self.0.target
    }

    #[inline]
    pub(crate) fn context(&self) -> OpContext<'_> {
        OpContext::new(self.target())
    }

    #[inline]
    pub(crate) fn queue(&self) -> &Arc<Queue> {
        self.0.target.queue()
    }

    #[inline]
    pub(crate) fn registry(&self) -> &Arc<Registry> {
        self.0.target.registry()
    }

    #[inline]
    pub(super) fn routes(&self) -> &Routes {
        &self.0.routes
    }

    pub(crate) fn cpu(&self) -> &Self {
        self.0.cpu.as_ref().unwrap_or(self)
    }

    /// The stream that the device was opened with.
    pub(crate) fn first_stream(&self) -> &Self {
        self.0.first.as_ref().unwrap_or(self)
    }

    pub(crate) fn is_cpu(&self) -> bool {
        self.0.cpu.is_none()
    }

    #[inline]
    pub(crate) fn tensor(&self, view: View) -> Tensor {
        Tensor::new(Body::Concrete(view), self)
    }
}

/// Clones are equal. Another stream of the device, or the same name in another runtime, is not.
impl PartialEq for Device {
    #[inline]
    fn eq(&self, other: &Self) -> bool {
        self.is(other)
    }
}

impl Eq for Device {}

impl Hash for Device {
    fn hash<H: Hasher>(&self, state: &mut H) {
        Arc::as_ptr(&self.0).hash(state);
    }
}

impl fmt::Debug for Device {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.pad(self.name())
    }
}
