//! The devices and tensors that users hold.

use std::fmt;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use plugbay_api::device::DeviceInfo;

use super::route_cache::Routes;
use super::{Runner, Source};
use crate::device::{Instance, Queue};
use crate::plugin::Registry;
use crate::tensor::View;
use crate::{Array, Code, DType, Error, MemoryUse, Result};

/// An open device, and one stream of it. Clones share that stream, and any thread may use them.
///
/// On a device with streams, ops return once their work is queued. Bad data, such as an index out
/// of range, is then reported when a result that depends on it is read.
#[derive(Clone)]
pub struct Device(Arc<State>);

struct State {
    queue: Arc<Queue>,
    registry: Arc<Registry>,
    /// Where fallback and shape arithmetic run. `None` if that is this device.
    cpu: Option<Device>,
    routes: Routes,
    fallbacks: AtomicU64,
}

impl Drop for State {
    fn drop(&mut self) {
        // Two streams that hold each other's memory would otherwise never be freed. An error has
        // nobody left to go to.
        let _ = self.queue.synchronize();
    }
}

impl Device {
    pub(crate) fn new(
        instance: &Arc<Instance>,
        registry: &Arc<Registry>,
        cpu: Option<Self>,
    ) -> Result<Self> {
        if cpu.is_none() && !instance.is_addressable() {
            let message = "the device kind cpu must be synchronous and publish host.v1; give yours another name";
            return Err(instance.kind.plugin.blame(Error::new(Code::FailedPrecondition, message)));
        }
        let (routes, fallbacks) = Default::default();
        Ok(Self(Arc::new(State {
            queue: Queue::new(instance)?,
            registry: Arc::clone(registry),
            cpu,
            routes,
            fallbacks,
        })))
    }

    /// Its kind and ordinal, such as `cuda:0`.
    pub fn name(&self) -> &str {
        &self.0.queue.instance.name
    }

    /// What its plugin says of it.
    pub fn info(&self) -> &DeviceInfo {
        &self.0.queue.instance.info
    }

    /// Makes a tensor here. A device that computes on the host's memory shares the array's.
    pub fn upload(&self, array: &Array) -> Result<Tensor> {
        Ok(self.tensor(View::from_array(self.queue(), array)?))
    }

    /// The same device with a stream of its own, whose work may overlap this one's. Tensors pass
    /// freely between streams: the host orders the work. A synchronous device returns itself.
    pub fn new_stream(&self) -> Result<Self> {
        let instance = &self.0.queue.instance;
        if instance.has_streams() {
            Self::new(instance, self.registry(), self.0.cpu.clone())
        } else {
            Ok(self.clone())
        }
    }

    /// Waits for the work queued on this stream. Fails only if the device cannot be used.
    pub fn synchronize(&self) -> Result<()> {
        self.0.queue.synchronize()
    }

    /// How much of the device's memory this runtime has.
    pub fn memory(&self) -> Result<MemoryUse> {
        self.0.queue.memory()
    }

    /// Waits for every stream, and gives the memory that is cached for reuse back to the device.
    pub fn release_cached_memory(&self) -> Result<()> {
        self.0.queue.release_cached()
    }

    /// How many eager calls on this stream have run on the CPU, wholly or in part.
    pub fn fallbacks(&self) -> u64 {
        self.0.fallbacks.load(Ordering::Relaxed)
    }

    pub(super) fn count_fallback(&self) {
        self.0.fallbacks.fetch_add(1, Ordering::Relaxed);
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
    pub(super) fn routes(&self) -> &Routes {
        &self.0.routes
    }

    pub(crate) fn cpu(&self) -> &Self {
        self.0.cpu.as_ref().unwrap_or(self)
    }

    pub(crate) fn is_cpu(&self) -> bool {
        self.0.cpu.is_none()
    }

    #[inline]
    pub(crate) fn tensor(&self, view: View) -> Tensor {
        Tensor { view, device: self.clone() }
    }
}

impl fmt::Debug for Device {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.pad(self.name())
    }
}

/// Elements on a device, perhaps as a strided view of another tensor's. A tensor never changes,
/// and clones share its memory.
#[derive(Clone)]
pub struct Tensor {
    pub(crate) view: View,
    device: Device,
}

impl Tensor {
    /// The element type.
    pub fn dtype(&self) -> DType {
        self.view.dtype
    }

    /// The size of each dimension.
    pub fn shape(&self) -> &[i64] {
        self.view.shape()
    }

    /// The step of each dimension, in elements.
    pub fn strides(&self) -> &[i64] {
        self.view.layout.strides()
    }

    /// Where it is.
    pub fn device(&self) -> &Device {
        &self.device
    }

    /// The same values on a device, copied unless they are there already.
    pub fn to(&self, device: &Device) -> Result<Self> {
        Ok(device.tensor(Runner::new(&self.device).send(Source::View(&self.view), device)?))
    }

    /// Waits for the values, and gives them on the host.
    pub fn to_array(&self) -> Result<Array> {
        Runner::new(&self.device).to_array(Source::View(&self.view))
    }
}

impl fmt::Debug for Tensor {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(formatter, "Tensor({}{:?} on {})", self.dtype(), self.shape(), self.device.name())
    }
}
