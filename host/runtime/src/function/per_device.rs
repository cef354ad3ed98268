//! What a function keeps for each device that it has been used on.

use std::sync::Arc;

use parking_lot::Mutex;

use crate::eager::Tenancy;
use crate::plugin::PerProcess;
use crate::{Device, Result};

/// A program that keeps making streams or wrappers loses what was kept for the oldest.
const MOST_DEVICES: usize = 64;

/// If `IS_TENANT`, a device gives back its cached memory when the value for it is dropped.
pub(super) struct PerDevice<T, const IS_TENANT: bool = true>(PerProcess<Mutex<Vec<Kept<T>>>>);

/// Snapshots share the tenancy.
type Kept<T> = (Device, T, Option<Arc<Tenancy>>);

impl<T, const IS_TENANT: bool> Default for PerDevice<T, IS_TENANT> {
    fn default() -> Self {
        Self(PerProcess::default())
    }
}

impl<T: Clone + Send, const IS_TENANT: bool> PerDevice<T, IS_TENANT> {
    fn find(&self, device: &Device) -> Option<T> {
        self.0.get().lock().iter().find(|kept| kept.0.is(device)).map(|kept| kept.1.clone())
    }

    /// Another with the same values so far.
    pub(super) fn snapshot(&self) -> Self {
        let copy = Self::default();
        copy.0.get().lock().clone_from(&self.0.get().lock());
        copy
    }

    pub(super) fn all(&self) -> Vec<T> {
        self.0.get().lock().iter().map(|kept| kept.1.clone()).collect()
    }

    /// `make` runs with no lock held. If another thread is quicker, its value is the one kept.
    pub(super) fn get(&self, device: &Device, make: impl FnOnce() -> Result<T>) -> Result<T> {
        if let Some(value) = self.find(device) {
            return Ok(value);
        }
        let made = make()?;
        let mut kept = self.0.get().lock();
        let winner = kept.iter().find(|kept| kept.0.is(device)).map(|kept| kept.1.clone());
        let evicted = (winner.is_none() && kept.len() >= MOST_DEVICES).then(|| kept.remove(0));
        if winner.is_none() {
            let tenancy = IS_TENANT.then(|| Arc::new(Tenancy(device.clone())));
            kept.push((device.clone(), made.clone(), tenancy));
        }
        // Dropping a value can call a plugin, which must not happen under the lock.
        drop(kept);
        drop(evicted);
        Ok(winner.unwrap_or(made))
    }
}
