//! What a function keeps for each device that it has been used on.

use parking_lot::Mutex;

use crate::plugin::PerProcess;
use crate::{Device, Result};

/// A program that keeps making streams or wrappers loses what was kept for the oldest.
const MOST_DEVICES: usize = 64;

pub(super) struct PerDevice<T>(PerProcess<Mutex<Vec<(Device, T)>>>);

impl<T> Default for PerDevice<T> {
    fn default() -> Self {
        Self(PerProcess::default())
    }
}

impl<T: Clone + Send> PerDevice<T> {
    fn find(&self, device: &Device) -> Option<T> {
        self.0.get().lock().iter().find(|(own, _)| own.is(device)).map(|(_, value)| value.clone())
    }

    /// Another with the same values so far.
    pub(super) fn snapshot(&self) -> Self {
        let copy = Self::default();
        copy.0.get().lock().clone_from(&self.0.get().lock());
        copy
    }

    pub(super) fn all(&self) -> Vec<T> {
        self.0.get().lock().iter().map(|(_, value)| value.clone()).collect()
    }

    /// `make` runs with no lock held. If another thread is quicker, its value is the one kept.
    pub(super) fn get(&self, device: &Device, make: impl FnOnce() -> Result<T>) -> Result<T> {
        if let Some(value) = self.find(device) {
            return Ok(value);
        }
        let made = make()?;
        let mut kept = self.0.get().lock();
        let winner = kept.iter().find(|(own, _)| own.is(device)).map(|(_, value)| value.clone());
        let evicted = (winner.is_none() && kept.len() >= MOST_DEVICES).then(|| kept.remove(0));
        if winner.is_none() {
            kept.push((device.clone(), made.clone()));
        }
        // Dropping a value can call a plugin, which must not happen under the lock.
        drop(kept);
        drop(evicted);
        Ok(winner.unwrap_or(made))
    }
}
