//! Times each launch of a run.

use std::cell::{Cell, RefCell};
use std::sync::Arc;
use std::time::{Duration, Instant};

use super::Binding;
use crate::Result;
use crate::device::Queue;

/// One launch.
pub(crate) struct Sample {
    /// The model's node that it is for.
    pub origin: usize,
    pub binding: Arc<Binding>,
    /// By the device's own clock, if it has one.
    pub time: Duration,
}

#[derive(Default)]
pub(crate) struct Profiler {
    /// The node that is running.
    pub origin: Cell<usize>,
    pub samples: RefCell<Vec<Sample>>,
    /// Spent launching and waiting for a device, beyond what its clock showed.
    pub latency: Cell<Duration>,
    pub transfers: Cell<Duration>,
}

impl Profiler {
    #[inline(never)]
    pub(super) fn time(
        &self,
        queue: &Queue,
        binding: &Arc<Binding>,
        launch: impl FnOnce() -> Result<()>,
    ) -> Result<()> {
        let start = Instant::now();
        let clocked = queue.wait_timed(launch)?;
        let waited = start.elapsed();
        let time = clocked.map_or(waited, |time| time.min(waited));
        self.latency.update(|sum| sum + (waited - time));
        let (origin, binding) = (self.origin.get(), Arc::clone(binding));
        self.samples.borrow_mut().push(Sample { origin, binding, time });
        Ok(())
    }

    pub(super) fn time_transfer<T>(
        &self,
        queue: &Queue,
        copy: impl FnOnce() -> Result<T>,
    ) -> Result<T> {
        let start = Instant::now();
        let result = copy()?;
        queue.synchronize()?;
        self.transfers.update(|sum| sum + start.elapsed());
        Ok(result)
    }
}
