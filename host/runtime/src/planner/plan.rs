//! A model that is ready to run on one device.

use std::borrow::Cow;
use std::sync::OnceLock;

use super::compiled::Settings;
use super::fuse::fuse;
use super::import::{Origin, import, import_for_compiler};
use super::inputs::{check_positional, explain, match_inputs};
use super::merge::merge_launches;
use super::op_by_op::correct;
use super::other_streams::OtherStreams;
use super::partition::partition;
use super::precision::fuse_and_narrow;
use super::remote::{decode_report, plan_remotely};
use crate::eager::{Scope, Tenancy};
use crate::executor::{Executable, Use, compile};
use crate::ir::Module;
use crate::kernels::{Compiler, OpContext, Profiler, RemotePlan, Target, part_of};
use crate::ops::{Node, Program};
use crate::{Code, Device, Error, Precision, Result, Route, Tensor, ValueInfo};

/// How to plan a model.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct PlanOptions {
    /// Running any node on the CPU in place of the device is an error.
    pub strict: bool,
    /// Those of the model's [`optional_inputs`](crate::Model::optional_inputs) that runs will give.
    /// The others keep their defaults, as constants.
    pub optional_inputs: Vec<String>,
    /// The type for the model's `float32` arithmetic, where the device has kernels for it. Inputs
    /// and outputs keep their types, and what 16 bits would spoil stays in `float32`.
    pub precision: Precision,
}

/// How one of a model's nodes runs.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct NodePlan {
    /// Its name in the model, which may be empty.
    pub name: String,
    /// Its op, after its domain if that is not ONNX's.
    pub op: String,
    /// How many subgraphs and function calls it is inside. It follows the node that holds it.
    pub depth: usize,
    /// Where in that node it is: `body`, `then_branch`, `else_branch` or `function`. Empty at depth 0.
    pub part: &'static str,
    /// How it runs.
    pub route: Route,
    /// The kernels that do its work, each with its plugin, as in `Add (cpu)`.
    pub kernels: Vec<String>,
    /// Why it falls back, if it does.
    pub reason: Option<String>,
    /// The plan's precision, if that has changed the type of its kernels. Otherwise the default.
    pub precision: Precision,
}

/// A model with its constants folded, its nodes fused and routed, and its weights on a device.
/// Several threads may run it at once, with inputs of any shapes.
pub struct Plan {
    device: Device,
    strict: bool,
    precision: Precision,
    inputs: Vec<ValueInfo>,
    outputs: Vec<String>,
    program: Planned,
    /// After the program, which leaves work for them when it is dropped.
    other_streams: OtherStreams,
    /// Each node, and why it fell back if only a run showed that it must.
    nodes: Vec<(NodePlan, OnceLock<String>)>,
    /// Last, so that it is dropped after the memory of the others.
    _tenancy: Tenancy,
}

#[expect(clippy::large_enum_variant, reason = "the large one is the usual one")]
enum Planned {
    Here(Executable),
    /// By the other host that does the device's work.
    Remotely(RemotePlan),
}

impl Plan {
    /// `inputs` are those of the model's that runs will give. If `is_dry`, there will be none.
    pub(crate) fn new(
        module: Cow<'_, Module>,
        inputs: Vec<ValueInfo>,
        device: &Device,
        options: &PlanOptions,
        is_dry: bool,
    ) -> Result<Self> {
        let _span = tracing::trace_span!(target: "plugbay::plan", "plan", name = "plan").entered();
        if device.is_wrapper() {
            let message =
                format!("{device:?} is a wrapper, which has no plan; use the function's `call`");
            return Err(Error::new(Code::FailedPrecondition, message));
        }
        let outputs = module.graph.outputs.iter().map(|output| output.name.clone()).collect();
        let (program, nodes) = match plan_remotely(&module, &inputs, device, options, is_dry)? {
            Some(plan) => {
                let nodes = decode_report(&plan)?;
                (Planned::Remotely(plan), nodes)
            }
            None => Self::plan_here(module, &inputs, device, options, is_dry)?,
        };
        Ok(Self {
            device: device.clone(),
            strict: options.strict,
            precision: options.precision,
            inputs,
            outputs,
            program,
            other_streams: OtherStreams::default(),
            nodes: nodes.into_iter().map(|node| (node, OnceLock::new())).collect(),
            _tenancy: Tenancy(device.clone()),
        })
    }

    fn plan_here(
        mut module: Cow<'_, Module>,
        inputs: &[ValueInfo],
        device: &Device,
        options: &PlanOptions,
        is_dry: bool,
    ) -> Result<(Planned, Vec<NodePlan>)> {
        let (compiler, strict) = (Compiler::of(device.target()), options.strict);
        let import = if compiler.is_some() { import_for_compiler } else { import };
        let (mut program, sources) = import(&module, inputs, device)?;
        // With the program as their only holder, weights are freed as they reach the device.
        if let Cow::Owned(module) = &mut module {
            module.graph.initializers.clear();
            module.graph.nodes.clear();
            module.functions.clear();
        }
        if let Some(compiler) = compiler {
            correct(&mut program, device.cpu().target())?;
            let settings =
                Settings { strict, precision: options.precision, is_dry, is_inspected: false };
            program = partition(program, compiler, settings)?;
        }
        let narrowed = fuse_and_narrow(&mut program, device.target(), options.precision)?;
        merge_launches(&mut program, device.target())?;
        let name = |node: &Node| {
            let label = |&index: &usize| sources[index].label(index);
            match part_of(&node.op) {
                Some(part) => part.name().into(),
                None => node.origins.first().map_or_else(|| node.op.to_string(), label),
            }
        };
        let (executable, decisions) = compile(device.target(), program, Use::Model, strict, &name)?;

        let mut nodes: Vec<NodePlan> = Vec::with_capacity(sources.len());
        for Origin { name, op, depth, part } in sources {
            if let Some(holder) = nodes.last_mut().filter(|last| last.depth < depth) {
                holder.route = Route::Nested;
            }
            let (route, kernels, reason) = (Route::Folded, vec![], None);
            let is_narrowed = narrowed.contains(&nodes.len());
            let precision = if is_narrowed { options.precision } else { Precision::default() };
            nodes.push(NodePlan { name, op, depth, part, route, kernels, reason, precision });
        }
        for decision in &decisions {
            // A Gemm that fuses back into one op is among that op's origins twice.
            let mut origins = decision.origins.clone();
            origins.sort_unstable();
            origins.dedup();
            let route = if decision.route == Route::Fused && origins.len() == 1 {
                Route::Kernel
            } else {
                decision.route
            };
            for origin in origins {
                let node = &mut nodes[origin];
                let several = route == Route::Kernel && node.route == Route::Kernel;
                node.route = if several { Route::Decomposed } else { node.route.max(route) };
                if route == Route::Compiled {
                    node.precision = options.precision;
                }
                node.kernels.extend(decision.kernels.iter().cloned());
                node.reason = node.reason.take().or_else(|| decision.reason.clone());
            }
        }
        Ok((Planned::Here(executable), nodes))
    }

    /// What each run must be given.
    pub fn inputs(&self) -> &[ValueInfo] {
        &self.inputs
    }

    /// How each of the model's nodes runs. A node that was planned for the device shows as fallback
    /// once a run has had to make one of its inputs contiguous on the CPU, or route it there.
    pub fn nodes(&self) -> Vec<NodePlan> {
        if let Planned::Remotely(plan) = &self.program
            && let Ok(nodes) = decode_report(plan)
        {
            return nodes;
        }
        let report = |(node, late): &(NodePlan, OnceLock<String>)| match node
            .reason
            .as_ref()
            .or(late.get())
        {
            Some(reason) => {
                NodePlan { route: Route::Fallback, reason: Some(reason.clone()), ..node.clone() }
            }
            None => node.clone(),
        };
        self.nodes.iter().map(report).collect()
    }

    /// Logs how many nodes fall back, if any do, and a precision that changed nothing, for a front
    /// to pass on.
    pub(crate) fn log_fallback(&self) {
        self.precision.warn_if_unused(self.nodes.iter().map(|pair| &pair.0), &self.device);
        let mut fallen = self.nodes.iter().map(|pair| &pair.0).filter(|node| node.reason.is_some());
        if let Some(NodePlan { op, reason: Some(reason), .. }) = fallen.next() {
            let (count, total, device) = (1 + fallen.count(), self.nodes.len(), &self.device);
            tracing::debug!(
                target: "plugbay::fallback",
                "{count} of {total} nodes run on the CPU, not on {device:?}; the first is {op}: {reason}"
            );
        }
    }

    /// Runs the model on named inputs, which are copied to its device if they are elsewhere. The
    /// outputs are on that device, in the model's order, and may still be being computed.
    /// A [`Cancellation::scope`](crate::Cancellation::scope) can stop it, even in an endless Loop.
    pub fn run(&self, inputs: &[(&str, Tensor)]) -> Result<Vec<(String, Tensor)>> {
        let outputs = self.run_checked(&self.device, &match_inputs(&self.inputs, inputs)?, None)?;
        Ok(self.outputs.iter().cloned().zip(outputs).collect())
    }

    /// As [`run`](Self::run), with the inputs and the outputs in order.
    #[doc(hidden)]
    pub fn call(&self, inputs: &[&Tensor]) -> Result<Vec<Tensor>> {
        check_positional(&self.inputs, inputs)?;
        self.run_checked(&self.device, inputs, None)
    }

    /// Whether it is known to do the same work whenever its inputs have the same shapes.
    #[doc(hidden)]
    pub fn is_straight(&self) -> bool {
        matches!(&self.program, Planned::Here(executable) if executable.is_straight())
    }

    /// As `run`, with each launch timed and waited for.
    pub(crate) fn run_profiled(
        &self,
        inputs: &[(&str, Tensor)],
        profiler: &Profiler,
    ) -> Result<Vec<Tensor>> {
        self.run_checked(&self.device, &match_inputs(&self.inputs, inputs)?, Some(profiler))
    }

    /// Runs it on any stream of its device. The tensors are in order, and fit what is declared.
    pub(crate) fn run_checked(
        &self,
        device: &Device,
        tensors: &[&Tensor],
        profiler: Option<&Profiler>,
    ) -> Result<Vec<Tensor>> {
        let _span = tracing::trace_span!(target: "plugbay::run", "run", name = "run").entered();
        let scope = Scope::current();
        if scope.traces() || tensors.iter().any(|tensor| scope.follows(tensor)) {
            let message = "a plan hides its ops from a tape or a trace; use the function's `call`";
            return Err(Error::new(Code::FailedPrecondition, message));
        }
        if !device.is(&self.device) {
            self.other_streams.admit(device.queue(), self.device.queue())?;
        }
        let behind = (!device.is_cpu()).then(|| device.cpu().queue().begin_run());
        let _runs = (device.queue().begin_run(), behind);
        let data = tensors.iter().map(|tensor| tensor.to_datum(device));
        let data = data.collect::<Result<Vec<_>>>()?;
        let context = OpContext { strict: self.strict, profiler, ..device.context() };
        let outcome = match &self.program {
            Planned::Here(executable) => executable.run(&context, data),
            // The other host explains its own errors.
            Planned::Remotely(plan) => {
                let outputs = plan.run(&context, &data, self.outputs.len())?;
                return Ok(outputs.into_iter().map(|view| device.tensor(view)).collect());
            }
        };
        let outcome = outcome.map_err(|error| explain(error, &self.inputs, tensors))?;
        for (origins, reason) in outcome.fallbacks {
            for (node, late) in origins.iter().map(|&origin| &self.nodes[origin]) {
                if late.get().is_none() && late.set(reason.clone()).is_ok() && node.reason.is_none()
                {
                    tracing::debug!(target: "plugbay::fallback", "{} ran on the CPU: {reason}", node.op);
                }
            }
        }
        outcome.outputs.into_iter().map(|datum| device.finish(datum)).collect()
    }
}

pub(super) fn fuse_with_bodies(program: &mut Program, device: &Target) -> Result<()> {
    fuse(program, device)?;
    let mut ops = program.nodes.iter_mut().map(|node| &mut node.op);
    ops.try_for_each(|op| op.edit_bodies(|body| fuse_with_bodies(body, device)))
}
