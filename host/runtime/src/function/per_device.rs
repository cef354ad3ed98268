//! What a function keeps for each device that it has been used on.

use std::sync::Arc;
use std::time::Duration;

use parking_lot::{Condvar, Mutex};

use crate::eager::Tenancy;
use crate::plugin::{PerProcess, check_cancellation};
use crate::{Device, Result};

/// A program that keeps making streams or wrappers loses what was kept for the oldest.
const MOST_DEVICES: usize = 64;
/// How often a thread that waits for another looks at its own cancellation.
const PATIENCE: Duration = Duration::from_millis(20);

/// If `IS_TENANT`, a device gives back its cached memory when the value for it is dropped.
pub(super) struct PerDevice<T, const IS_TENANT: bool = true>(
    PerProcess<(Mutex<State<T>>, Condvar)>,
);

struct State<T> {
    kept: Vec<Kept<T>>,
    /// The devices whose values some thread is making.
    making: Vec<Device>,
}

impl<T> Default for State<T> {
    fn default() -> Self {
        Self { kept: Vec::new(), making: Vec::new() }
    }
}

/// Snapshots share the tenancy.
type Kept<T> = (Device, T, Option<Arc<Tenancy>>);

impl<T, const IS_TENANT: bool> Default for PerDevice<T, IS_TENANT> {
    fn default() -> Self {
        Self(PerProcess::default())
    }
}

impl<T: Clone + Send, const IS_TENANT: bool> PerDevice<T, IS_TENANT> {
    /// Another with the same values so far.
    pub(super) fn snapshot(&self) -> Self {
        let copy = Self::default();
        copy.0.get().0.lock().kept.clone_from(&self.0.get().0.lock().kept);
        copy
    }

    pub(super) fn all(&self) -> Vec<T> {
        self.0.get().0.lock().kept.iter().map(|kept| kept.1.clone()).collect()
    }

    /// One thread runs `make`, with no lock held, while the others wait. If it fails, the next tries.
    pub(super) fn get(&self, device: &Device, make: impl FnOnce() -> Result<T>) -> Result<T> {
        let (state, changed) = self.0.get();
        let mut locked = state.lock();
        while locked.making.contains(device) {
            check_cancellation()?;
            changed.wait_for(&mut locked, PATIENCE);
        }
        if let Some(kept) = locked.kept.iter().find(|kept| kept.0.is(device)) {
            return Ok(kept.1.clone());
        }
        locked.making.push(device.clone());
        drop(locked);
        let _done = scopeguard::guard((), |()| {
            state.lock().making.retain(|other| other != device);
            changed.notify_all();
        });
        let made = make()?;
        let tenancy = IS_TENANT.then(|| Arc::new(Tenancy(device.clone())));
        let mut locked = state.lock();
        // A lost device's name gives a new one, so what was kept for it is of no more use.
        let is_lost = |kept: &mut Kept<T>| kept.0.queue().instance.ready().is_err();
        let mut evicted: Vec<_> = locked.kept.extract_if(.., is_lost).collect();
        evicted.extend((locked.kept.len() >= MOST_DEVICES).then(|| locked.kept.remove(0)));
        locked.kept.push((device.clone(), made.clone(), tenancy));
        // Dropping a value can call a plugin, which must not happen under the lock.
        drop(locked);
        drop(evicted);
        Ok(made)
    }
}
