//! Hands a whole model to the other host that does a device's work, and reads back how it will run.

use std::collections::HashSet;
use std::sync::Arc;

use plugbay_api::raw::{PLUGBAY_MODEL_DRY, PLUGBAY_MODEL_STRICT};
use serde::{Deserialize, Serialize};

use super::plan::{NodePlan, PlanOptions};
use crate::formats::onnx::{self, LEAST_EXTERNAL};
use crate::ir::{Module, Node, dtype_to_onnx, is_private};
use crate::kernels::{RemoteModel, RemotePlan};
use crate::tensor::four_bit;
use crate::{Array, Attribute, Code, DType, Device, Error, Result, Route, ValueInfo, escape};

/// A dry plan is first tried without the data of weights that are larger than this.
const MOST_SENT_DRY: usize = 64 << 10;

type Weights = Vec<(String, Array)>;

/// `None` if the device is this host's own, or if the model must be planned here.
pub(super) fn plan_remotely(
    module: &Module,
    inputs: &[ValueInfo],
    device: &Device,
    options: &PlanOptions,
    is_dry: bool,
) -> Result<Option<RemotePlan>> {
    if !device.target().is_remote() {
        return Ok(None);
    }
    let sendable = why_it_stays(module, device).map_or_else(|| separate(module), Err);
    let (model, weights) = match sendable {
        Err(why) if why.code() == Code::Unimplemented => {
            tracing::info!("the model goes to {device:?} op by op, since {why}");
            return Ok(None);
        }
        sendable => sendable?,
    };
    let model = RemoteModel {
        model,
        weights,
        inputs: inputs.iter().map(|input| input.name.as_str()).collect(),
        flags: if options.strict { PLUGBAY_MODEL_STRICT } else { 0 }
            | if is_dry { PLUGBAY_MODEL_DRY } else { 0 },
        precision: options.precision.dtype(),
    };
    let is_large = |array: &Array| is_dry && array.size() > MOST_SENT_DRY;
    match RemotePlan::new(device.target(), &model, is_large) {
        Err(_) if model.weights.iter().any(|(_, array)| is_large(array)) => {
            RemotePlan::new(device.target(), &model, |_| false)
        }
        planned => planned,
    }
    .map(Some)
}

/// What the other host would lack or do differently, if anything.
fn why_it_stays(module: &Module, device: &Device) -> Option<Error> {
    let (graphs, plugin) = (module.graphs(), &device.queue().instance.kind.plugin);
    let makes_doubles = |(name, value): &(String, Attribute)| {
        (name == "to" || name.ends_with("dtype"))
            && matches!(value, Attribute::Int(number) if *number == dtype_to_onnx(DType::F64))
    };
    let nodes = || graphs.iter().flat_map(|graph| &graph.nodes);
    let has_doubles = nodes().flat_map(|node| &node.attributes).any(makes_doubles)
        || module.graph.inputs.iter().any(|input| input.dtype == Some(DType::F64))
        || module.arrays().any(|array| array.dtype() == DType::F64);
    let is_only_ours = |node: &Node| {
        let forms = device.registry().custom_ops(&node.domain, &node.op);
        !forms.is_empty() && !forms.iter().any(|form| Arc::ptr_eq(&form.plugin, plugin))
    };
    let objection = |node: &Node| {
        let why = if is_private(&node.domain, &node.op) {
            "is not one of ONNX's"
        } else if !node.domain.is_empty() && is_only_ours(node) {
            "belongs to a plugin that only this host has"
        } else if draws_from_a_seed(node) {
            "goes on with a sequence that this host keeps"
        } else if has_doubles && node.attributes.iter().any(|(_, value)| would_be_rounded(value)) {
            "has an attribute that ONNX would round to float32"
        } else {
            return None;
        };
        Some(Error::unimplemented(format!("{} {why}", node.qualified_op())))
    };
    nodes().find_map(objection)
}

/// Dropout draws only if it has the input that can turn training on.
fn draws_from_a_seed(node: &Node) -> bool {
    node.domain.is_empty()
        && node.attributes.iter().any(|(name, _)| name == "seed")
        && (node.op != "Dropout" || node.inputs.len() > 2)
}

fn would_be_rounded(value: &Attribute) -> bool {
    let is_rounded = |&number: &f64| f64::from(number as f32) != number && !number.is_nan();
    match value {
        Attribute::Float(number) => is_rounded(number),
        Attribute::Floats(numbers) => numbers.iter().any(is_rounded),
        _ => false,
    }
}

/// The model with its large initializers as inputs, and those.
fn separate(module: &Module) -> Result<(Vec<u8>, Weights)> {
    let mut module = module.clone();
    let graph = &mut module.graph;
    let is_large = |(_, array): &mut (String, Array)| array.size() >= LEAST_EXTERNAL;
    let weights: Vec<_> = graph.initializers.extract_if(.., is_large).collect();
    let declared: HashSet<_> = graph.inputs.iter().map(|input| input.name.clone()).collect();
    let undeclared = weights.iter().filter(|(name, _)| !declared.contains(name));
    graph.inputs.extend(undeclared.map(|(name, array)| {
        ValueInfo::new(name, four_bit::widened(array.dtype()), array.shape().iter().copied())
    }));
    Ok((onnx::encode(&module)?, weights))
}

/// A [`NodePlan`], as `plugbay run --explain --json` prints it.
#[derive(Default, Serialize, Deserialize)]
#[serde(default)]
struct Reported {
    name: String,
    op: String,
    depth: usize,
    part: String,
    route: String,
    kernels: Vec<String>,
    reason: Option<String>,
    precision: String,
}

/// What a server answers when it is asked how a plan's nodes run.
pub(crate) fn encode_report(nodes: Vec<NodePlan>) -> Vec<u8> {
    let reported = |NodePlan { name, op, depth, part, route, kernels, reason, precision }| {
        let (part, route, precision) = (part.into(), route.to_string(), precision.to_string());
        Reported { name, op, depth, part, route, kernels, reason, precision }
    };
    let nodes: Vec<_> = nodes.into_iter().map(reported).collect();
    serde_json::to_vec(&nodes).expect("it has only strings and numbers")
}

/// Asks the other host how a plan's nodes run.
pub(super) fn decode_report(plan: &RemotePlan) -> Result<Vec<NodePlan>> {
    use Route::*;
    const ROUTES: [Route; 10] =
        [Folded, Host, View, Nested, Kernel, Fused, Decomposed, Compiled, Deferred, Fallback];
    const PARTS: [&str; 4] = ["body", "then_branch", "else_branch", "function"];
    /// No model nests deeper.
    const DEEPEST: usize = 64;

    let nodes: Vec<Reported> = serde_json::from_slice(&plan.report()?).map_err(|error| {
        Error::new(Code::DataLoss, format!("the other host's report is not JSON: {error}"))
    })?;
    let node = |it: Reported| NodePlan {
        name: it.name,
        op: escape::message(&it.op),
        depth: it.depth.min(DEEPEST),
        part: PARTS.into_iter().find(|&part| part == it.part).unwrap_or_default(),
        route: ROUTES.into_iter().find(|route| route.to_string() == it.route).unwrap_or(Kernel),
        kernels: it.kernels,
        reason: it.reason.as_deref().map(escape::message),
        precision: it.precision.parse().unwrap_or_default(),
    };
    Ok(nodes.into_iter().map(node).collect())
}
