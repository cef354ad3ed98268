//! A model that has been read from a file.

use std::borrow::Cow;
use std::collections::HashSet;
use std::sync::Arc;

use crate::formats::onnx::{RemoteWeights, Report};
use crate::fs::{Files, Uri};
use crate::ir::{Module, Node};
use crate::{
    Device, Error, NodePlan, Plan, PlanOptions, Result, Runtime, ValueInfo, formats, spelling,
};

/// An ONNX model, which belongs to no device until it is planned for one. Its weights stay in the
/// mapped file where the filesystem allows, so do not rewrite that file in place while it or a plan
/// of it is alive. Clones share everything.
///
/// Remote weights are not kept: each plan downloads them, from the version that was loaded, and
/// frees each as it reaches the device.
#[derive(Clone)]
pub struct Model(Arc<Loaded>);

struct Loaded {
    module: Module,
    weight_files: Vec<Uri>,
    remote: RemoteWeights,
    report: Box<Report>,
    required: Vec<ValueInfo>,
    optional: Vec<ValueInfo>,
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
        let defaults: HashSet<_> = module.graph.initializers.iter().map(|(name, _)| name).collect();
        let (optional, required) =
            module.graph.inputs.iter().cloned().partition(|input| defaults.contains(&input.name));
        let report = Box::new(progress);
        Ok(Self(Arc::new(Loaded { module, weight_files, remote, report, required, optional })))
    }

    /// The inputs that every run must give.
    pub fn inputs(&self) -> &[ValueInfo] {
        &self.0.required
    }

    /// The inputs that have a default in the model. See [`PlanOptions::optional_inputs`].
    pub fn optional_inputs(&self) -> &[ValueInfo] {
        &self.0.optional
    }

    /// What the model declares of its outputs.
    pub fn outputs(&self) -> &[ValueInfo] {
        &self.0.module.graph.outputs
    }

    /// The files beside the model that hold its external weights.
    pub fn weight_files(&self) -> &[Uri] {
        &self.0.weight_files
    }

    /// The tool that wrote the model. May be empty.
    pub fn producer(&self) -> &str {
        &self.0.module.producer
    }

    /// The version of each domain that the model uses. ONNX's own is the empty one.
    pub fn opsets(&self) -> impl Iterator<Item = (&str, i64)> {
        self.0.module.opsets.iter().map(|(domain, version)| (domain.as_str(), *version))
    }

    /// The op of each node, after its domain if that is not ONNX's.
    pub fn ops(&self) -> impl Iterator<Item = String> {
        self.0.module.graph.nodes.iter().map(Node::qualified_op)
    }

    /// Prepares the model for a device, once for inputs of every shape.
    pub fn plan(&self, device: &Device, options: &PlanOptions) -> Result<Plan> {
        self.make_plan(device, options, false)
    }

    /// How each node would run in that plan. Of remote external weights, only those whose values
    /// decide this are downloaded.
    pub fn placement(&self, device: &Device, options: &PlanOptions) -> Result<Vec<NodePlan>> {
        self.make_plan(device, options, true).map(|plan| plan.nodes())
    }

    fn make_plan(&self, device: &Device, options: &PlanOptions, is_dry: bool) -> Result<Plan> {
        let Loaded { module, remote, report, required, optional, .. } = &*self.0;
        if let Some(name) = options
            .optional_inputs
            .iter()
            .find(|name| optional.iter().all(|input| input.name != **name))
        {
            let hint = spelling::suggest(
                name,
                "optional inputs",
                optional.iter().map(|input| &input.name),
            );
            return Err(Error::invalid(format!(
                "the model has no optional input {name:?}; {hint}"
            )));
        }
        let chosen = optional.iter().filter(|input| options.optional_inputs.contains(&input.name));
        let inputs = required.iter().chain(chosen).cloned().collect();
        let plan = |module| Plan::new(module, inputs, device, options.strict);
        match remote.is_empty() {
            true => plan(Cow::Borrowed(module)),
            false => remote.supply(module, is_dry, report, |module| plan(Cow::Owned(module))),
        }
    }
}
