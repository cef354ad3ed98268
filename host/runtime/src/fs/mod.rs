//! Files and directories on any scheme that a plugin registers.

use std::sync::Arc;

use crate::plugin::Registry;

/// A runtime's filesystems.
#[derive(Clone)]
pub struct Files(Arc<Registry>);

impl Files {
    pub(crate) fn new(registry: Arc<Registry>) -> Self {
        Self(registry)
    }
}
