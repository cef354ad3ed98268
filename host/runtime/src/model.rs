//! Functions in ONNX files: loading a model, and saving any function.

use std::fmt;
use std::ops::Deref;
use std::sync::Arc;

use crate::fs::{Files, Uri};
use crate::ir::Node;
use crate::{Bytes, Function, Result, Runtime, formats};

/// A [`Function`] from an ONNX file, with all that type's methods. It is a snapshot: nothing done
/// to the file afterwards changes it. Clones share everything.
///
/// Remote weights are not kept: each plan downloads them, from the version that was loaded, and
/// frees each as it reaches the device.
#[derive(Clone)]
pub struct Model {
    function: Function,
    weight_files: Arc<[Uri]>,
}

impl Model {
    /// Reads a model, and opens any external weights beside it, from any scheme.
    pub fn load(runtime: &Runtime, uri: impl Into<Uri>) -> Result<Self> {
        Self::load_with(runtime.files(), uri, |_, _| {})
    }

    /// As [`load`](Self::load), through filesystems that may have options or a cancellation of their
    /// own. Each download, of the model and then of a plan's weights, tells `progress` how many bytes
    /// have arrived and of how many, from any thread.
    pub fn load_with(
        files: &Files,
        uri: impl Into<Uri>,
        progress: impl Fn(u64, u64) + Send + Sync + 'static,
    ) -> Result<Self> {
        let _span = tracing::trace_span!(target: "plugbay::plan", "load", name = "load").entered();
        let (module, weight_files, remote) = formats::onnx::load(files, &uri.into(), &progress)?;
        let function = Function::loaded(module, remote, Box::new(progress));
        Ok(Self { function, weight_files: weight_files.into() })
    }

    /// Reads a model from the content of an ONNX file. It may not name external weights.
    pub fn from_bytes(bytes: impl Into<Bytes>) -> Result<Self> {
        let _span = tracing::trace_span!(target: "plugbay::plan", "load", name = "load").entered();
        let (module, _, remote) = formats::onnx::decode(&bytes.into())?;
        let function = Function::loaded(module, remote, Box::new(|_, _| {}));
        Ok(Self { function, weight_files: Arc::default() })
    }

    /// The files beside the model that hold its external weights.
    pub fn weight_files(&self) -> &[Uri] {
        &self.weight_files
    }

    /// The tool that wrote the model. May be empty.
    pub fn producer(&self) -> &str {
        &self.module().producer
    }

    /// The version of each domain that the model uses. ONNX's own is the empty one.
    pub fn opsets(&self) -> impl Iterator<Item = (&str, i64)> {
        self.module().opsets.iter().map(|(domain, version)| (domain.as_str(), *version))
    }

    /// The op of each node, after its domain if that is not ONNX's.
    pub fn ops(&self) -> impl Iterator<Item = String> {
        self.module().graph.nodes.iter().map(Node::qualified_op)
    }
}

impl Function {
    /// Saves it as an ONNX model, on any scheme that can replace a file atomically. Weights that take
    /// over 1 GiB go beside it: in `NAME.data` or, if there was a model or such a file already, in
    /// `NAME.DIGITS.data`. A stop at any point leaves the old model or the new one, whole.
    ///
    /// A model keeps its metadata and doc strings. ONNX has no place for a `detach` or a custom
    /// gradient, so leaving one out is logged as a warning.
    pub fn save(&self, runtime: &Runtime, uri: impl Into<Uri>) -> Result<()> {
        self.write(runtime.files(), uri.into(), || runtime.device("cpu:0"))
    }
}

impl Deref for Model {
    type Target = Function;

    fn deref(&self) -> &Function {
        &self.function
    }
}

impl From<Model> for Function {
    fn from(model: Model) -> Self {
        model.function
    }
}

impl fmt::Display for Model {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.function.fmt(formatter)
    }
}
