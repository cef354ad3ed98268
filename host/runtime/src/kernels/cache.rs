//! A map that any thread may read, and that is emptied when it is full.

use std::borrow::Borrow;
use std::hash::Hash;
use std::mem;

use foldhash::HashMap;
use parking_lot::RwLock;

use crate::plugin::PerProcess;

/// It takes attributes that keep changing to make this many routes.
const MOST_ENTRIES: usize = 4096;
/// Of keys and values together.
const MOST_BYTES: usize = 64 << 20;

pub(crate) struct Cache<K, V, const MOST: usize = MOST_ENTRIES>(PerProcess<RwLock<Entries<K, V>>>);

struct Entries<K, V> {
    /// Each value with its bytes.
    map: HashMap<K, (V, usize)>,
    bytes: usize,
}

impl<K, V> Default for Entries<K, V> {
    fn default() -> Self {
        Self { map: HashMap::default(), bytes: 0 }
    }
}

impl<K, V, const MOST: usize> Default for Cache<K, V, MOST> {
    fn default() -> Self {
        Self(PerProcess::default())
    }
}

impl<K: Hash + Eq + Send + Sync, V: Clone + Send + Sync, const MOST: usize> Cache<K, V, MOST> {
    #[inline]
    pub(crate) fn get<Q: Hash + Eq + ?Sized>(&self, key: &Q) -> Option<V>
    where
        K: Borrow<Q>,
    {
        self.0.get().read().map.get(key).map(|(value, _)| value.clone())
    }

    pub(crate) fn insert(&self, key: K, value: V) -> V {
        self.insert_sized(key, value, 0)
    }

    /// Adds a value that keeps about this many bytes alive.
    pub(crate) fn insert_sized(&self, key: K, value: V, bytes: usize) -> V {
        let mut entries = self.0.get().write();
        // A small value does not displace a large one, which the same work may be using.
        let is_full = entries.map.len() >= MOST
            || bytes > MOST_BYTES / MOST && entries.bytes + bytes > MOST_BYTES;
        let evicted = is_full.then(|| mem::take(&mut *entries));
        let replaced = entries.map.insert(key, (value.clone(), bytes));
        entries.bytes += bytes;
        entries.bytes -= replaced.as_ref().map_or(0, |(_, bytes)| *bytes);
        // Dropping a route can call its plugin, which must not happen under the lock.
        drop(entries);
        drop((evicted, replaced));
        value
    }

    pub(crate) fn remove_if(&self, is_stale: fn(&V) -> bool) {
        let mut entries = self.0.get().write();
        let evicted: Vec<_> = entries.map.extract_if(|_, (value, _)| is_stale(value)).collect();
        entries.bytes -= evicted.iter().map(|(_, (_, bytes))| bytes).sum::<usize>();
        drop(entries);
        drop(evicted);
    }
}
