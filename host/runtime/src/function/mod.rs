//! Functions: graphs that were traced from a closure or loaded from a file, and are called as one.

mod graph;
mod lending;
mod per_device;
mod print;
mod sending;
mod trace;
mod weights;

use std::borrow::Cow;
use std::collections::{BTreeMap, BTreeSet, HashMap, HashSet};
use std::sync::Arc;

use self::per_device::PerDevice;
use self::trace::Trace;
use crate::eager::{Interpreter, Scope};
use crate::formats::onnx::{self, RemoteWeights, Report};
use crate::fs::{Files, Uri};
use crate::ir::Module;
use crate::ops::is_half;
use crate::planner;
use crate::plugin::cancellation;
use crate::{
    Device, Error, NodePlan, Plan, PlanOptions, Precision, Result, Tensor, ValueInfo, spelling,
};

/// A graph of ops with its weights, which belongs to no device until it is called or planned for one.
/// [`Function::trace`] makes one from a closure, and a [`Model`](crate::Model) is one. It never
/// changes, clones share everything, and `Display` prints it.
#[derive(Clone)]
pub struct Function(Arc<Bound>);

/// A graph, with the tensors that stand in for some of its weights.
struct Bound {
    source: Arc<Source>,
    /// For each weight.
    tensors: Vec<Option<Tensor>>,
    /// Of the plans that `call` makes.
    precision: Precision,
    plans: PerDevice<Arc<Plan>, false>,
}

struct Source {
    module: Module,
    required: Vec<ValueInfo>,
    optional: Vec<ValueInfo>,
    stored: Arc<weights::Stored>,
    /// If it was traced.
    trace: Option<Arc<Trace>>,
    /// Its ops as they were written, with the weights as inputs after the others.
    interpreters: PerDevice<Arc<Interpreter>, false>,
}

impl Source {
    fn new(module: Module, stored: Arc<weights::Stored>, trace: Option<Arc<Trace>>) -> Self {
        let defaults: HashSet<_> = module.graph.initializers.iter().map(|(name, _)| name).collect();
        let (optional, required) =
            module.graph.inputs.iter().cloned().partition(|input| defaults.contains(&input.name));
        Self { module, required, optional, stored, trace, interpreters: PerDevice::default() }
    }
}

impl Function {
    /// A loaded model. `remote` has the weights that are still to be downloaded.
    pub(crate) fn loaded(module: Module, remote: RemoteWeights, report: Box<Report>) -> Self {
        let stored = weights::Stored::new(&module, remote, report);
        let tensors = vec![None; stored.indices.len()];
        Self::of(Arc::new(Source::new(module, Arc::new(stored), None)), tensors)
    }

    fn of(source: Arc<Source>, tensors: Vec<Option<Tensor>>) -> Self {
        Self::in_precision(source, tensors, Precision::default())
    }

    fn in_precision(
        source: Arc<Source>,
        tensors: Vec<Option<Tensor>>,
        precision: Precision,
    ) -> Self {
        Self(Arc::new(Bound { source, tensors, precision, plans: PerDevice::default() }))
    }

    /// The same function, whose own [`call`](Self::call)s are planned with this precision. It is
    /// for wrapper devices, which have no [`plan`](Self::plan).
    #[doc(hidden)]
    pub fn with_precision(&self, precision: Precision) -> Self {
        Self::in_precision(Arc::clone(&self.0.source), self.0.tensors.clone(), precision)
    }

    pub(crate) fn module(&self) -> &Module {
        &self.0.source.module
    }

    /// The inputs that every call must give.
    pub fn inputs(&self) -> &[ValueInfo] {
        &self.0.source.required
    }

    /// The inputs that have a default. See [`PlanOptions::optional_inputs`] and
    /// [`with_weights`](Self::with_weights).
    pub fn optional_inputs(&self) -> &[ValueInfo] {
        &self.0.source.optional
    }

    /// What it declares of its outputs.
    pub fn outputs(&self) -> &[ValueInfo] {
        &self.module().graph.outputs
    }

    /// The `metadata_props` of the model that it came from, such as labels or a sample rate. Bytes
    /// that are not UTF-8 are shown as U+FFFD, and saved as they were.
    pub fn metadata(&self) -> &BTreeMap<String, String> {
        &self.module().metadata
    }

    /// The name of each value that it computes, in order. Those inside subgraphs are not included.
    pub fn values(&self) -> impl Iterator<Item = &str> {
        let outputs = self.module().graph.nodes.iter().flat_map(|node| &node.outputs);
        outputs.map(String::as_str).filter(|name| !name.is_empty())
    }

    /// A function with the same inputs and weights, whose outputs are these [`values`](Self::values),
    /// inputs or weights. It computes only what they need.
    pub fn with_outputs(&self, names: &[&str]) -> Result<Self> {
        let (source, graph) = (&self.0.source, &self.module().graph);
        let declared = graph.inputs.iter().chain(&graph.outputs).map(|info| (&*info.name, info));
        let declared: HashMap<_, _> = declared.collect();
        let known: HashSet<_> =
            self.values().chain(graph.initializers.iter().map(|(name, _)| &**name)).collect();
        let output = |&name: &&str| match declared.get(name) {
            Some(&info) => Ok(info.clone()),
            None if known.contains(name) => Ok(match &source.trace {
                Some(trace) => trace.info(name),
                None => ValueInfo { name: name.into(), dtype: None, shape: None },
            }),
            None => {
                let hint = spelling::suggest(name, "values", self.values());
                Err(Error::invalid(format!("the function has no value {name:?}; {hint}")))
            }
        };
        distinct(names.iter().copied(), "outputs")?;
        let mut module = source.module.clone();
        module.graph.outputs = names.iter().map(output).collect::<Result<_>>()?;
        let source = Source::new(module, Arc::clone(&source.stored), source.trace.clone());
        Ok(Self::of(Arc::new(source), self.0.tensors.clone()))
    }

    /// Runs it on a device, to which the inputs are copied if they are elsewhere. They come in the
    /// order of [`inputs`](Self::inputs), and the results in that of [`outputs`](Self::outputs).
    ///
    /// It is planned at the first call on each device, for all its streams. Under a tape that follows
    /// an input or a weight, or inside a trace, its ops are run one by one instead, as they were written.
    pub fn call(&self, device: &Device, inputs: &[&Tensor]) -> Result<Vec<Tensor>> {
        planner::check_positional(self.inputs(), inputs)?;
        let scope = Scope::current();
        if scope.traces()
            || inputs.iter().any(|tensor| scope.follows(tensor))
            || self.has_followed_weight(&scope)
        {
            return self.interpret(&scope, device, inputs);
        }
        if !device.is_wrapper() {
            // The device's streams share one plan, and so one copy of the weights.
            let first = device.first_stream();
            let options = || PlanOptions { precision: self.0.precision, ..Default::default() };
            let plan = || self.plan(first, &options()).map(Arc::new);
            return self.0.plans.get(first, plan)?.run_checked(device, inputs, None);
        }
        // A weight with several parts has no one value, so it cannot be a plan's constant.
        if self.0.tensors.iter().flatten().any(|tensor| tensor.check_readable().is_err()) {
            return self.interpret(&scope, device, inputs);
        }
        if !device.takes_functions() {
            let interpreter = self.with_module(false, |module| {
                planner::interpret_as_planned(&module, self.inputs(), device, self.0.precision)
            })?;
            return interpreter.run(&scope, device, inputs, None);
        }
        let inputs = inputs.iter().map(|input| input.to(device)).collect::<Result<Vec<_>>>()?;
        let work = |member: &Device, inputs: &[Option<&Tensor>]| {
            self.call(member, &inputs.iter().flatten().copied().collect::<Vec<_>>())
        };
        let inputs: Vec<_> = inputs.iter().map(Some).collect();
        Ok(device.hand_over_function(&inputs, self.outputs().len(), &work)?.into_vec())
    }

    fn interpret(&self, scope: &Scope, device: &Device, inputs: &[&Tensor]) -> Result<Vec<Tensor>> {
        let source = &self.0.source;
        let make = |inputs: Vec<ValueInfo>| {
            Ok(Arc::new(match &source.trace {
                Some(trace) => trace.interpreter(&source.module, device),
                None => {
                    let inputs: Vec<_> = inputs.into_iter().chain(self.weight_infos()).collect();
                    let module = source.stored.whole(&source.module)?;
                    planner::interpret_as_written(&module, &inputs, device)?
                }
            }))
        };
        // An interpreter keeps a 16-bit norm in `float32` only where it knows the types.
        let given = self.inputs().iter().zip(inputs);
        let interpreter =
            if given.clone().any(|(info, x)| info.shape.is_none() && is_half(x.dtype())) {
                let ranked = |(info, x): (&ValueInfo, &&Tensor)| {
                    ValueInfo::new(&info.name, x.dtype(), x.shape().iter().copied())
                };
                make(given.map(ranked).collect())?
            } else {
                source.interpreters.get(device, || make(self.inputs().to_vec()))?
            };
        let weights = self.weights_under(scope, device)?;
        for (name, weight) in weights.iter().filter(|_| scope.traces()) {
            scope.name(weight, name);
        }
        let inputs: Vec<_> =
            inputs.iter().copied().chain(weights.iter().map(|(_, weight)| weight)).collect();
        interpreter.run(scope, device, &inputs, None)
    }

    /// Prepares it for a plugin's device, once for inputs of every shape. A plan takes its inputs by
    /// name, tells how each node runs, and does not keep the function alive.
    pub fn plan(&self, device: &Device, options: &PlanOptions) -> Result<Plan> {
        self.make_plan(device, options, false).inspect(Plan::log_fallback)
    }

    /// As [`plan`](Self::plan), for a function that is not needed afterwards. Unless a clone remains,
    /// a weight that a kernel repacks or the device takes is then freed, and not kept in a file.
    pub fn into_plan(self, device: &Device, options: &PlanOptions) -> Result<Plan> {
        let (inputs, module) = (self.planned_inputs(options)?, self.module().clone());
        let (stored, tensors) = (Arc::clone(&self.0.source.stored), self.0.tensors.clone());
        drop(self);
        let plan = |module: Cow<'_, Module>| Plan::new(module, inputs, device, options, false);
        stored.supply((Cow::Owned(module), &tensors), false, plan).inspect(Plan::log_fallback)
    }

    /// How each node would run in that plan. Of remote external weights, only those whose values
    /// decide this are downloaded.
    pub fn placement(&self, device: &Device, options: &PlanOptions) -> Result<Vec<NodePlan>> {
        self.make_plan(device, options, true).map(|plan| plan.nodes())
    }

    fn make_plan(&self, device: &Device, options: &PlanOptions, is_dry: bool) -> Result<Plan> {
        let inputs = self.planned_inputs(options)?;
        self.with_module(is_dry, |module| Plan::new(module, inputs, device, options, is_dry))
    }

    /// The inputs that runs of a plan with these options give.
    fn planned_inputs(&self, options: &PlanOptions) -> Result<Vec<ValueInfo>> {
        let (required, optional) = (self.inputs(), self.optional_inputs());
        let mut wanted: BTreeSet<_> = options.optional_inputs.iter().collect();
        let chosen = optional.iter().filter(|input| wanted.remove(&input.name));
        let inputs = required.iter().chain(chosen).cloned().collect();
        if let Some(name) = wanted.first() {
            let hint = spelling::suggest(
                name,
                "optional inputs",
                optional.iter().map(|input| &input.name),
            );
            return Err(Error::invalid(format!(
                "the model has no optional input {name:?}; {hint}"
            )));
        }
        Ok(inputs)
    }

    /// Writes it as an ONNX model. `cpu` folds what it takes to find the outputs' types.
    pub(crate) fn write(
        &self,
        files: &Files,
        uri: Uri,
        cpu: impl FnOnce() -> Result<Device>,
    ) -> Result<()> {
        let stored = &self.0.source.stored;
        let _trim = scopeguard::guard(self.module(), lending::trim);
        let mut module =
            stored.with_tensors(stored.whole(self.module())?, &self.0.tensors)?.into_owned();
        if module
            .graph
            .outputs
            .iter()
            .any(|output| output.dtype.is_none() || output.shape.is_none())
        {
            planner::declare_outputs(&mut module, self.inputs(), &cpu()?)
                .map_err(|error| error.context(&uri))?;
        }
        onnx::save(&files.with_cancellation(cancellation()), &uri, &module)?;
        let trace = self.0.source.trace.as_ref();
        if trace.is_some_and(|it| it.states_gradients(self.outputs())) {
            tracing::warn!(
                target: "plugbay::gradient",
                "{uri}: ONNX cannot hold the function's `detach` or custom gradient, so the saved \
                 model has the same results but other gradients; to train it, trace it again"
            );
        }
        Ok(())
    }

    /// Gives `body` the graph with its present weights, of which remote ones arrive as it goes.
    fn with_module<T>(
        &self,
        is_dry: bool,
        body: impl FnOnce(Cow<'_, Module>) -> Result<T>,
    ) -> Result<T> {
        self.0.source.stored.supply((Cow::Borrowed(self.module()), &self.0.tensors), is_dry, body)
    }
}

fn distinct<'a>(names: impl Iterator<Item = &'a str>, what: &str) -> Result<()> {
    let mut seen = HashSet::new();
    for name in names {
        if name.is_empty() || !seen.insert(name) {
            return Err(Error::invalid(format!(
                "the {what} each need a name of their own, and {name:?} is not one"
            )));
        }
    }
    Ok(())
}
