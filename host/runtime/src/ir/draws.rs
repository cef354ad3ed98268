//! How far each of a model's seeded random nodes is through its sequence.

use std::collections::HashMap;
use std::fmt;
use std::hash::{DefaultHasher, Hash, Hasher};
use std::sync::Arc;
use std::sync::atomic::AtomicU64;

use parking_lot::Mutex;

use crate::plugin::PerProcess;

/// The number of times that one node has drawn.
pub(crate) type Counter = Arc<AtomicU64>;

/// Names a node, or one use of a node of a function, in the same way at each import.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub(crate) struct NodePath(u64);

impl NodePath {
    /// Where the paths for a device start. Each has sequences of its own.
    pub(crate) fn root(device: &str) -> Self {
        Self(0).join(device)
    }

    /// A node by its outputs, or a subgraph by its attribute.
    pub(crate) fn join(self, part: impl Hash) -> Self {
        let mut hasher = DefaultHasher::new();
        (self.0, part).hash(&mut hasher);
        Self(hasher.finish())
    }
}

/// Clones share the counters, so every plan and replay of a model goes on where another stopped.
#[derive(Clone, Default)]
pub(crate) struct Draws(Arc<PerProcess<Mutex<HashMap<NodePath, Counter>>>>);

impl Draws {
    pub(crate) fn of(&self, node: NodePath) -> Counter {
        Arc::clone(self.0.get().lock().entry(node).or_default())
    }
}

impl fmt::Debug for Draws {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.write_str("Draws")
    }
}
