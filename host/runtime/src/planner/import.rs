//! Turns a model's nodes, of any opset, into a typed program of forms.

use std::collections::{BTreeMap, HashMap};
use std::sync::Arc;

use smallvec::smallvec;

use crate::ir::{self, Module};
use crate::ops::{
    self, Builder, Definition, Facts, NEWEST_OPSET, Op, Program, Type, Value, Values,
};
use crate::plugin::Registry;
use crate::tensor::shape::{MAX_RANK, UNKNOWN};
use crate::{Array, Attribute, Device, Dim, Error, Result, ValueInfo};

/// Names a node in messages and reports.
pub(super) fn label(node: &ir::Node, index: usize) -> String {
    let op = ops::qualified_name(&node.domain, &node.op);
    if node.name.is_empty() {
        format!("{op} node #{index}")
    } else {
        format!("{op} node {:?}", node.name)
    }
}

/// The program has `inputs` as its inputs, in order. The model's other inputs keep their defaults.
pub(super) fn import(module: &Module, inputs: &[ValueInfo], device: &Device) -> Result<Program> {
    let graph = &module.graph;
    let definitions = definitions(module, device.registry())?;
    let fold = |op: &Op, inputs: &[Option<&Array>]| device.fold(op, inputs);
    let mut builder = Builder::new(&fold);
    let mut values: HashMap<&str, Value> = HashMap::new();
    values.extend(
        graph
            .initializers
            .iter()
            .map(|(name, array)| (name.as_str(), builder.constant(array.clone()))),
    );
    for input in inputs {
        let ty = declared_type(input)
            .map_err(|error| error.context(format_args!("input {:?}", input.name)))?;
        values.insert(&input.name, builder.input(Facts { ty, ..Facts::default() }));
    }
    let find = |values: &HashMap<&str, Value>, name: &str| {
        values
            .get(name)
            .copied()
            .ok_or_else(|| Error::invalid(format!("nothing defines the value {name:?}")))
    };
    let mut reads: HashMap<&str, usize> = HashMap::new();
    let read = graph
        .nodes
        .iter()
        .flat_map(|node| &node.inputs)
        .chain(graph.outputs.iter().map(|output| &output.name));
    read.for_each(|name| *reads.entry(name).or_default() += 1);
    // How many reads of each value are still to come, under any of its names.
    let mut awaited: HashMap<Value, usize> = HashMap::new();
    for (name, value) in &values {
        awaited.insert(*value, reads.get(name).copied().unwrap_or(0));
    }
    for (index, (node, (definition, version))) in graph.nodes.iter().zip(definitions).enumerate() {
        builder.origins = smallvec![index];
        let inputs = node
            .inputs
            .iter()
            .map(|name| (!name.is_empty()).then(|| find(&values, name)).transpose());
        let outputs = (inputs.collect::<Result<_>>())
            .and_then(|inputs| add(&mut builder, node, definition, version, inputs))
            .map_err(|error| error.context(label(node, index)))?;
        for (name, &value) in node.outputs.iter().zip(&outputs).filter(|(name, _)| !name.is_empty())
        {
            *awaited.entry(value).or_default() += reads.get(name.as_str()).copied().unwrap_or(0);
            values.insert(name, value);
        }
        let used: Values =
            node.inputs.iter().filter_map(|name| values.get(name.as_str()).copied()).collect();
        used.iter().for_each(|value| *awaited.entry(*value).or_default() -= 1);
        let spent = used
            .iter()
            .chain(&outputs)
            .filter(|value| awaited.get(value).is_none_or(|&left| left == 0));
        spent.for_each(|&value| builder.release(value));
    }
    let mut program = builder.program;
    program.outputs =
        graph.outputs.iter().map(|output| find(&values, &output.name)).collect::<Result<_>>()?;
    program.prune();
    Ok(program)
}

fn declared_type(input: &ValueInfo) -> Result<Option<Type>> {
    let Some((dtype, dims)) = input.dtype.zip(input.shape.as_ref()) else { return Ok(None) };
    if dims.len() > MAX_RANK {
        return Err(Error::invalid(format!(
            "has {} dimensions; the most is {MAX_RANK}",
            dims.len()
        )));
    }
    let size = |dim: &Dim| if let Dim::Fixed(size @ 0..) = dim { *size } else { UNKNOWN };
    Ok(Some(Type { dtype, shape: dims.iter().map(size).collect() }))
}

/// Each node's definition and the version of its domain, or an error that lists every unknown op.
fn definitions(module: &Module, registry: &Registry) -> Result<Vec<(Arc<Definition>, i64)>> {
    if let Some(version) = module.opsets.get("").filter(|&&version| version > NEWEST_OPSET) {
        return Err(Error::unimplemented(format!(
            "the model uses opset {version}, and the newest that Plugbay knows is {NEWEST_OPSET}; \
             export it with an older opset, or upgrade Plugbay"
        )));
    }
    let mut known = HashMap::new();
    let mut unknown: BTreeMap<String, usize> = BTreeMap::new();
    let mut found = Vec::new();
    for node in &module.graph.nodes {
        let version = module.opsets.get(&node.domain).copied().unwrap_or(i64::MAX);
        match known
            .entry((&node.domain, &node.op))
            .or_insert_with(|| ops::find(registry, &node.domain, &node.op, version))
        {
            Some(definition) => found.push((Arc::clone(definition), version)),
            None => *unknown.entry(ops::qualified_name(&node.domain, &node.op)).or_default() += 1,
        }
    }
    if unknown.is_empty() {
        return Ok(found);
    }
    let list: Vec<_> = unknown
        .iter()
        .map(|(op, &count)| if count == 1 { op.clone() } else { format!("{op} ({count} nodes)") })
        .collect();
    Err(Error::unimplemented(format!(
        "the model uses ops that neither Plugbay nor a loaded plugin has: {}; \
         export it without them, or load the plugin that adds their domain{}",
        list.join(", "),
        registry.refusals()
    )))
}

/// Adds a node, with the meaning that it has at this version of its domain.
fn add(
    builder: &mut Builder<'_>,
    node: &ir::Node,
    definition: Arc<Definition>,
    version: i64,
    mut inputs: Vec<Option<Value>>,
) -> Result<Values> {
    let mut attributes = Vec::new();
    for (name, value) in &node.attributes {
        let Some(index) = definition
            .inputs
            .iter()
            .position(|input| input.name == *name && version < input.attribute_before)
        else {
            attributes.push((name, value.clone()));
            continue;
        };
        let array = match value {
            Attribute::Ints(values) => Array::vector(values.clone()),
            Attribute::Float(value) => Array::scalar(*value as f32),
            other => {
                return Err(Error::invalid(format!(
                    "the attribute {name} cannot be {}",
                    other.kind()
                )));
            }
        };
        inputs.resize(inputs.len().max(index + 1), None);
        inputs[index] = Some(builder.constant(array));
    }
    // Optional outputs that are left out at the end need not be computed. Split's count is its meaning.
    let named = node.outputs.iter().rposition(|name| !name.is_empty()).map_or(0, |last| last + 1);
    let outputs = if node.op == "Split" { node.outputs.len() } else { named };
    let op = Op::new(Arc::clone(&definition), &attributes, outputs)?;
    if let Some((_, upgrade)) = definition.upgrade.filter(|&(before, _)| version < before) {
        definition.check_inputs(&inputs.iter().map(Option::is_some).collect::<Vec<_>>())?;
        if let Some(outputs) = upgrade(builder, &op, &inputs)? {
            return Ok(outputs);
        }
    }
    builder.apply(op, &inputs)
}
