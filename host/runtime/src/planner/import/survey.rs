//! Looks a whole model over before any of it is imported: for ops that nobody has, and for
//! functions that cannot be expanded.

use std::collections::{BTreeMap, HashMap};
use std::ptr;
use std::sync::Arc;

use crate::ir::{Function, Graph, Module, Node, Opsets};
use crate::ops::{self, Definition, NEWEST_OPSET};
use crate::plugin::Registry;
use crate::{Attribute, Error, Result};

/// How deep function calls and subgraphs may nest, together.
const MAX_DEPTH: usize = 64;
/// How many nodes expanding a model's functions may add.
const MOST_ADDED: usize = 1 << 20;
/// A node counts once more for each so many bytes of its names and lists, which each expansion copies.
const NODE_BYTES: usize = 256;

/// What a node's op stands for.
pub(super) enum Callee<'a> {
    /// With the version of its domain.
    Op(Arc<Definition>, i64),
    Function(&'a Function),
}

/// A plugin's op comes before the model's function of that name, which is then its stand-in for
/// other runtimes. The function comes before ONNX's op, which may be newer than the model.
pub(super) fn callee<'a>(
    (module, registry): (&'a Module, &Registry),
    opsets: &Opsets,
    node: &Node,
) -> Option<Callee<'a>> {
    if let Some(carried) = &node.definition {
        return Arc::clone(&carried.0).downcast().ok().map(|own| Callee::Op(own, i64::MAX));
    }
    let version = opsets.get(&node.domain).or(module.opsets.get(&node.domain));
    let version = version.copied().unwrap_or(i64::MAX);
    let definition = ops::find(registry, &node.domain, &node.op, version);
    let key = || (node.domain.clone(), node.op.clone(), node.overload.clone());
    match (!module.functions.is_empty()).then(|| module.functions.get(&key())).flatten() {
        Some(function) if definition.as_ref().is_none_or(|found| found.custom.is_none()) => {
            Some(Callee::Function(function))
        }
        _ => definition.map(|definition| Callee::Op(definition, version)),
    }
}

/// A graph with its functions expanded.
#[derive(Clone, Copy, Default)]
struct Extent {
    nodes: usize,
    depth: usize,
}

struct Survey<'a> {
    source: (&'a Module, &'a Registry),
    /// `None` while the function is being surveyed.
    functions: HashMap<*const Function, Option<Extent>>,
    unknown: BTreeMap<String, usize>,
    written: usize,
}

/// How many nodes the model has with its functions expanded.
pub(super) fn survey(module: &Module, registry: &Registry) -> Result<usize> {
    let (functions, unknown, written) = Default::default();
    let mut survey = Survey { source: (module, registry), functions, unknown, written };
    let Extent { nodes, .. } = survey.graph(&module.graph, &module.opsets, 0)?;
    if nodes > survey.written + MOST_ADDED {
        return Err(Error::invalid(format!(
            "its functions call each other so often that expanding them would add more than \
             {MOST_ADDED} nodes; use a Loop for what repeats"
        )));
    }
    if survey.unknown.is_empty() {
        return Ok(nodes);
    }
    let list: Vec<_> = (survey.unknown.iter())
        .map(|(op, &count)| if count == 1 { op.clone() } else { format!("{op} ({count} nodes)") })
        .collect();
    Err(Error::unimplemented(format!(
        "the model uses ops that neither Plugbay nor a loaded plugin has: {}; \
         export it without them, or load the plugin that adds their domain{}",
        list.join(", "),
        registry.refusals()
    )))
}

/// How many nodes this one counts as.
fn weight(node: &Node) -> usize {
    let names = node.reads().chain(node.outputs.iter().map(String::as_str));
    let names = names.chain([&*node.name]).map(str::len).sum::<usize>();
    let lists = node.attributes.iter().map(|(_, value)| match value {
        Attribute::String(text) => text.len(),
        Attribute::Ints(values) => size_of_val(&values[..]),
        Attribute::Floats(values) => size_of_val(&values[..]),
        Attribute::Strings(texts) => texts.iter().map(|text| size_of_val(text) + text.len()).sum(),
        _ => 0,
    });
    let values = 16 * (node.inputs.len() + node.outputs.len());
    1 + (names + values + lists.sum::<usize>()) / NODE_BYTES
}

fn check_depth(depth: usize) -> Result<()> {
    if depth <= MAX_DEPTH {
        return Ok(());
    }
    Err(Error::invalid(format!(
        "its functions and subgraphs are nested more than {MAX_DEPTH} deep; inline some with \
         onnx.inliner"
    )))
}

impl Survey<'_> {
    fn graph(&mut self, graph: &Graph, opsets: &Opsets, depth: usize) -> Result<Extent> {
        check_depth(depth)?;
        if let Some(version) = opsets.get("").filter(|&&version| version > NEWEST_OPSET) {
            return Err(Error::unimplemented(format!(
                "the model uses opset {version}, and the newest that Plugbay knows is \
                 {NEWEST_OPSET}; export it with an older opset, or upgrade Plugbay"
            )));
        }
        let values = graph.inputs.len() + graph.outputs.len() + graph.initializers.len();
        let nodes = graph.nodes.iter().map(weight).sum::<usize>() + values * 16 / NODE_BYTES;
        self.written += nodes;
        let mut extent = Extent { nodes, depth: 0 };
        let mut add = |inner: Extent| {
            extent.nodes = extent.nodes.saturating_add(inner.nodes);
            extent.depth = extent.depth.max(inner.depth + 1);
        };
        for node in &graph.nodes {
            match callee(self.source, opsets, node) {
                Some(Callee::Op(..)) => {}
                Some(Callee::Function(function)) => add(self.call(node, function, depth + 1)?),
                None => *self.unknown.entry(node.qualified_op()).or_default() += 1,
            }
            for (_, value) in &node.attributes {
                if let Attribute::Graph(body) = value {
                    add(self.graph(body, opsets, depth + 1)?);
                }
            }
        }
        check_depth(depth + extent.depth).map(|()| extent)
    }

    fn call(&mut self, node: &Node, function: &Function, depth: usize) -> Result<Extent> {
        let refuse = |why| format!("the function {} {why}", node.qualified_op());
        let mut attributes = node.attributes.iter().chain(&function.defaults);
        if attributes.any(|(_, value)| matches!(value, Attribute::Graph(_))) {
            let why = "takes a graph as an attribute; inline it with onnx.inliner";
            return Err(Error::unimplemented(refuse(why)));
        }
        let key = ptr::from_ref(function);
        if let Some(known) = self.functions.get(&key) {
            let why = "calls itself, which ONNX forbids; use a Loop";
            return known.ok_or_else(|| Error::invalid(refuse(why)));
        }
        self.functions.insert(key, None);
        let extent = self.graph(&function.graph, &function.opsets, depth)?;
        self.functions.insert(key, Some(extent));
        Ok(extent)
    }
}
