//! What the Python package needs to have the same loaded model in another process.

use super::{Function, lending};
use crate::Result;
use crate::formats::onnx;

#[doc(hidden)]
impl Function {
    /// A digest of the graph and weights that were loaded. It reads no file, and downloads nothing.
    pub fn fingerprint(&self) -> Result<u128> {
        let _trim = scopeguard::guard(self.module(), lending::trim);
        onnx::fingerprint(self.module(), &self.0.source.stored.remote)
    }

    /// Whether it reads weights through open files, which a forked child cannot use.
    pub fn has_remote_weights(&self) -> bool {
        !self.0.source.stored.remote.is_empty()
    }

    /// The model that was loaded, as [`Model::from_bytes`](crate::Model::from_bytes) takes it.
    pub fn encode(&self) -> Result<Vec<u8>> {
        let _trim = scopeguard::guard(self.module(), lending::trim);
        onnx::encode(&*self.0.source.stored.whole(self.module())?)
    }
}
