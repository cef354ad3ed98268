//! Writes a trace's nodes as a graph of ONNX's, in an opset that other runtimes know.

use std::collections::{HashMap, HashSet};
use std::sync::Arc;

use super::trace::{Trace, Traced};
use crate::eager::Annotation;
use crate::ir::{Carried, Graph, Module, Node, Opsets, is_private};
use crate::ops::{self, Flow, Op, Program, Sweep, TRACED_OPSET, Type, Value, builtin};
use crate::{Attribute, Dim, Result, ValueInfo};

pub(super) fn info(name: &str, ty: Option<&Type>) -> ValueInfo {
    let shape = ty.map(|ty| ty.shape.iter().copied().map(Dim::from).collect());
    ValueInfo { name: name.into(), dtype: ty.map(|ty| ty.dtype), shape }
}

/// The nodes that these outputs depend on, and those that have effects.
pub(super) fn needed(
    nodes: &[(ops::Node, Annotation)],
    values: usize,
    outputs: &[usize],
) -> Vec<(ops::Node, Annotation)> {
    let mut needed = vec![false; values];
    outputs.iter().for_each(|&output| needed[output] = true);
    let mut is_needed = |(node, _): &&(ops::Node, _)| {
        let keep = !node.op.definition.pure || node.outputs.iter().any(|value| needed[value.0]);
        node.inputs.iter().flatten().for_each(|value| needed[value.0] |= keep);
        keep
    };
    let mut kept: Vec<_> = nodes.iter().rev().filter(&mut is_needed).cloned().collect();
    kept.reverse();
    kept
}

/// Names the values, and gives the module whose outputs are `results`.
pub(super) fn finish(
    trace: &mut Trace,
    inputs: &[ValueInfo],
    outputs: &[&str],
    results: &[usize],
) -> Result<Module> {
    let Trace { values, nodes, .. } = trace;
    let named: Vec<_> = (0..values.len())
        .filter(|&value| values[value].name.is_some() && values[value].array.is_none())
        .collect();
    *nodes = needed(nodes, values.len(), &[results, &named].concat());
    let mut writer = Writer::default();
    writer.taken.extend(
        inputs
            .iter()
            .map(|input| input.name.clone())
            .chain(outputs.iter().map(|&name| name.into())),
    );
    let mut names: HashMap<_, _> =
        inputs.iter().map(|input| input.name.clone()).enumerate().collect();
    // A result takes its output's name, unless it has one already.
    let mut copies = Vec::new();
    for (&name, &value) in outputs.iter().zip(results) {
        let Traced { name: own, array, .. } = &values[value];
        if array.is_none()
            && own.as_ref().is_none_or(|own| own == name)
            && !names.contains_key(&value)
        {
            names.insert(value, name.into());
        } else {
            copies.push((name, value));
        }
    }
    let touched = nodes.iter().flat_map(|(it, _)| it.inputs.iter().flatten().chain(&it.outputs));
    let touched = touched.map(|value| &value.0);
    let mut used: Vec<_> =
        touched.chain(results).copied().filter(|value| !names.contains_key(value)).collect();
    used.sort_unstable_by_key(|&value| (values[value].name.is_none(), value));
    used.dedup();
    for &value in &used {
        let Traced { name, array, weight, .. } = &values[value];
        let kind = if weight.is_some() {
            "w"
        } else if array.is_some() {
            "c"
        } else {
            "v"
        };
        names.insert(value, writer.name(name.as_deref(), kind));
    }
    used.sort_unstable();

    let mut graph = Graph { inputs: inputs.into(), ..Graph::default() };
    for value in used {
        match &values[value] {
            Traced { array: Some(array), weight: Some(_), .. } => {
                graph.initializers.push((names[&value].clone(), array.clone()));
                trace.weights.push(value);
            }
            Traced { array: Some(array), .. } => {
                graph.nodes.push(constant(&names[&value], array.clone().into()))
            }
            _ => {}
        }
    }
    for (node, annotation) in nodes.iter() {
        let name = |value: Value| names[&value.0].clone();
        let inputs: Vec<_> =
            node.inputs.iter().map(|it| it.map_or_else(String::new, name)).collect();
        let outputs = node.outputs.iter().copied().map(name);
        if annotation.edge.is_some() {
            let skipped = inputs.len() - outputs.len();
            graph.nodes.extend(inputs.into_iter().skip(skipped).zip(outputs).map(identity));
        } else {
            let types: Vec<_> =
                node.inputs.iter().map(|input| values[(*input)?.0].facts.ty.clone()).collect();
            graph.nodes.push(writer.node((&node.op, &types), inputs, outputs.collect())?);
        }
    }
    graph
        .nodes
        .extend(copies.iter().map(|&(name, value)| identity((names[&value].clone(), name.into()))));
    graph.outputs = outputs
        .iter()
        .zip(results)
        .map(|(name, &value)| info(name, values[value].facts.ty.as_ref()))
        .collect();
    trace.names = names.into_iter().map(|(value, name)| (name, value)).collect();
    trace.names.extend(copies.into_iter().map(|(name, value)| (name.into(), value)));
    writer.opsets.entry(String::new()).or_insert(TRACED_OPSET);
    let producer = concat!("plugbay ", env!("CARGO_PKG_VERSION")).into();
    Ok(Module { graph, opsets: writer.opsets, producer, ..Module::default() })
}

fn plain(op: &str, inputs: Vec<String>, output: String) -> Node {
    Node { op: op.into(), inputs, outputs: vec![output], ..Node::default() }
}

fn identity((input, output): (String, String)) -> Node {
    plain("Identity", vec![input], output)
}

fn constant(name: &str, value: Attribute) -> Node {
    Node { attributes: vec![("value".into(), value)], ..plain("Constant", vec![], name.into()) }
}

#[derive(Default)]
struct Writer {
    taken: HashSet<String>,
    /// The last number that was added to each stem.
    counts: HashMap<String, usize>,
    opsets: Opsets,
}

impl Writer {
    /// `wanted` if that is free, or else it or `kind` with a number.
    fn name(&mut self, wanted: Option<&str>, kind: &str) -> String {
        let wanted = wanted.filter(|name| !name.is_empty());
        let mut name = wanted.map(String::from);
        let stem = wanted.map_or(kind.into(), |name| format!("{name}_"));
        loop {
            if let Some(name) = name.filter(|name| self.taken.insert(name.clone())) {
                return name;
            }
            let count = self.counts.entry(stem.clone()).or_default();
            *count += 1;
            name = Some(format!("{stem}{count}"));
        }
    }

    fn node(
        &mut self,
        (op, types): (&Op, &[Option<Type>]),
        mut inputs: Vec<String>,
        outputs: Vec<String>,
    ) -> Result<Node> {
        let other = op.saved_as().map(|name| Op::new(builtin(name), &op.stated_attributes(), 1));
        let other = other.transpose()?;
        let op = other.as_ref().unwrap_or(op);
        let definition = &op.definition;
        inputs
            .truncate(inputs.iter().rposition(|name| !name.is_empty()).map_or(0, |last| last + 1));
        let version = if definition.domain.is_empty() {
            op.opset(types)
        } else {
            definition.form.max(1).into()
        };
        let known = self.opsets.entry(definition.domain.clone()).or_default();
        *known = version.max(*known);
        let mut attributes = op.stated_attributes();
        if op.is("Split") && inputs.len() == 1 && op.get("num_outputs").is_none() {
            attributes.push(("num_outputs".into(), (outputs.len() as i64).into()));
        }
        let domain = definition.domain.clone();
        let name = definition.name.clone();
        let carried = is_private(&domain, &name).then(|| Carried(definition.clone()));
        let node = Node {
            domain,
            op: name,
            inputs,
            outputs,
            attributes,
            definition: carried,
            ..Node::default()
        };
        definition
            .control
            .as_ref()
            .map_or(Ok(node.clone()), |control| self.holder(&control.flow, node))
    }

    /// Gives an If or a loop its subgraphs, to which its last inputs become captures.
    fn holder(&mut self, flow: &Flow<Program>, mut node: Node) -> Result<Node> {
        let held = |name: &str, graph| (name.into(), Attribute::Graph(Arc::new(graph)));
        let (body, layout) = match flow {
            Flow::If(branches) => {
                let captures = node.inputs.split_off(1);
                for (name, branch) in ["then_branch", "else_branch"].into_iter().zip(branches) {
                    // A branch that cannot run on these types is never taken by a run that succeeds.
                    let body = branch.as_ref().or(branches[0].as_ref()).or(branches[1].as_ref());
                    node.attributes
                        .push(held(name, self.body(body.map_err(Clone::clone)?, &captures)?));
                }
                return Ok(node);
            }
            Flow::Loop(body, layout) => (body, layout),
        };
        let own = 2 + layout.carried + layout.scanned.len();
        node.inputs.resize(own.max(node.inputs.len()), String::new());
        let mut body = self.body(body, &node.inputs.split_off(own))?;
        if layout.scanned.is_empty() {
            let condition = ValueInfo::new(&self.name(None, "v"), crate::DType::BOOL, [0_i64; 0]);
            body.inputs.insert(1, condition);
        } else {
            // A Scan has no count, condition or number of its turn.
            let (number, _) = (body.inputs.remove(0).name, body.outputs.remove(0));
            if body.nodes.iter().flat_map(Node::reads).any(|name| name == number) {
                return Err(crate::Error::unimplemented(
                    "a Scan that counts its turns cannot be traced",
                ));
            }
            (node.op, node.inputs) = ("Scan".into(), node.inputs.split_off(2));
            node.attributes.push(("num_scan_inputs".into(), (layout.scanned.len() as i64).into()));
            let stacked: Vec<_> = layout.stacked.iter().map(|(sweep, _)| *sweep).collect();
            for (side, sweeps) in [("input", &layout.scanned), ("output", &stacked)] {
                let each =
                    |value: fn(&Sweep) -> i64| sweeps.iter().map(value).collect::<Vec<_>>().into();
                if !sweeps.is_empty() {
                    node.attributes.push((format!("scan_{side}_axes"), each(|sweep| sweep.axis)));
                    node.attributes.push((
                        format!("scan_{side}_directions"),
                        each(|sweep| sweep.backwards.into()),
                    ));
                }
            }
        }
        node.attributes.push(held("body", body));
        Ok(node)
    }

    /// A program as a subgraph. Its last inputs are the outer values named in `captures`.
    fn body(&mut self, program: &Program, captures: &[String]) -> Result<Graph> {
        let mut graph = Graph { captures: captures.iter().cloned().collect(), ..Graph::default() };
        let (own, captured) = program.inputs.split_at(program.inputs.len() - captures.len());
        let mut names: HashMap<_, _> =
            captured.iter().copied().zip(captures.iter().cloned()).collect();
        let read =
            program.nodes.iter().flat_map(|node| node.inputs.iter().flatten().chain(&node.outputs));
        for &value in own.iter().chain(read).chain(&program.outputs) {
            names.entry(value).or_insert_with(|| {
                let array = program.facts(value).constant.clone();
                let name = self.name(None, if array.is_some() { "c" } else { "v" });
                graph.nodes.extend(array.map(|array| constant(&name, array.into())));
                name
            });
        }
        for node in &program.nodes {
            let inputs = node
                .inputs
                .iter()
                .map(|input| input.map_or_else(String::new, |value| names[&value].clone()));
            let outputs = node.outputs.iter().map(|value| names[value].clone());
            let types: Vec<_> =
                node.inputs.iter().map(|input| program.facts((*input)?).ty.clone()).collect();
            graph.nodes.push(self.node((&node.op, &types), inputs.collect(), outputs.collect())?);
        }
        graph.inputs = own
            .iter()
            .map(|value| info(&names[value], program.facts(*value).ty.as_ref()))
            .collect();
        for &value in &program.outputs {
            let name = self.name(None, "v");
            graph.outputs.push(info(&name, program.facts(value).ty.as_ref()));
            graph.nodes.push(identity((names[&value].clone(), name)));
        }
        Ok(graph)
    }
}
