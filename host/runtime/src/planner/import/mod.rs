//! Turns a model's nodes, of any opset, into a typed program of forms. Calls of the model's
//! functions are expanded here, and so is an If whose condition is known.

mod bodies;
mod packed_weights;
mod survey;

use std::collections::HashMap;
use std::sync::Arc;

use smallvec::smallvec;

use self::bodies::{Holder, tensors};
use self::packed_weights::PackedWeights;
use self::survey::{Callee, callee, survey};
use crate::ir::{self, Function, Graph, Module, NodePath, Opsets};
use crate::ops::{Action, Builder, Definition, Facts, Op, Program, Type, Value, Values, is_seeded};
use crate::plugin::Registry;
use crate::tensor::shape::{Dims, UNKNOWN, least_size};
use crate::{Array, Attribute, Code, Device, Dim, Error, Result, ValueInfo, escape};

/// A loop's body is imported again when its types change, and so are the loops inside it. In all,
/// there may be this many imports for each node, and [`SPARE_VISITS`] more.
const VISITS_PER_NODE: usize = 16;
const SPARE_VISITS: usize = 100_000;

/// One of the model's nodes. Those of a subgraph or a function follow the node that holds them.
pub(crate) struct Origin {
    pub name: String,
    pub op: String,
    /// How many subgraphs and functions it is in.
    pub depth: usize,
    /// The innermost of those: an attribute's name, or `function`.
    pub part: &'static str,
}

impl Origin {
    /// Names the node at this index in messages and reports.
    pub(crate) fn label(&self, index: usize) -> String {
        match self.name.as_str() {
            "" => format!("{} node #{index}", self.op),
            name => format!("{} node {name:?}", self.op),
        }
    }
}

/// The values of a graph by name. `None` is an input of a function that its caller left out.
type Names<'a> = HashMap<&'a str, Option<Value>>;

/// How many reads of each of a builder's values are still to come, under any of its names.
type Awaited = HashMap<Value, usize>;

/// What a graph inherits from where it stands.
#[derive(Clone, Copy)]
struct Frame<'a> {
    opsets: &'a Opsets,
    /// Those of the function that it is in.
    attributes: &'a HashMap<&'a str, Attribute>,
    depth: usize,
    part: &'static str,
    /// Of the graph; or, in a [`Holder`], of that node.
    path: NodePath,
}

struct Importer<'a> {
    source: (&'a Module, &'a Registry),
    origins: Vec<Origin>,
    visits_left: usize,
}

/// The program has `inputs` as its inputs, in order. The model's other inputs keep their defaults.
/// Its nodes' origins index the list.
pub(crate) fn import(
    module: &Module,
    inputs: &[ValueInfo],
    device: &Device,
) -> Result<(Program, Vec<Origin>)> {
    import_with(module, inputs, device, (false, false))
}

/// As [`import`], but each of ONNX's ops on tensors stays whole, for a tape or a trace to see.
pub(crate) fn import_as_written(
    module: &Module,
    inputs: &[ValueInfo],
    device: &Device,
) -> Result<(Program, Vec<Origin>)> {
    import_with(module, inputs, device, (true, false))
}

/// As [`import_as_written`], and quantised weights stay so, for a compiler to see.
pub(crate) fn import_for_compiler(
    module: &Module,
    inputs: &[ValueInfo],
    device: &Device,
) -> Result<(Program, Vec<Origin>)> {
    import_with(module, inputs, device, (true, true))
}

fn import_with(
    module: &Module,
    inputs: &[ValueInfo],
    device: &Device,
    (keeps_whole, keeps_quantized): (bool, bool),
) -> Result<(Program, Vec<Origin>)> {
    let visits_left = survey(module, device.registry())? * VISITS_PER_NODE + SPARE_VISITS;
    let mut importer =
        Importer { source: (module, device.registry()), origins: vec![], visits_left };
    let fold = |op: &Op, inputs: &[Option<&Array>]| device.target().fold(op, inputs);
    let mut builder = Builder::new(&fold);
    (builder.keeps_whole, builder.keeps_quantized) = (keeps_whole, keeps_quantized);
    let mut names = Names::new();
    for input in inputs {
        let ty = declared_type(input)
            .map_err(|error| error.context(format_args!("input {:?}", input.name)))?;
        names.insert(&input.name, Some(builder.input(Facts { ty, ..Facts::default() })));
    }
    let (attributes, path) = (&HashMap::new(), NodePath::root(device.name()));
    let frame = Frame { opsets: &module.opsets, attributes, depth: 0, part: "", path };
    let outputs =
        importer.graph(&mut builder, &mut Awaited::new(), &module.graph, names, &frame)?;
    for (declared, &output) in module.graph.outputs.iter().zip(&outputs) {
        if let Some(kind) = &builder.program.facts(output).container {
            return Err(Error::unimplemented(format!(
                "the output {:?} is {}; export the model with tensors there",
                declared.name,
                kind.words()
            )));
        }
    }
    let mut program = Program { outputs, ..builder.program };
    program.prune();
    Ok((program, importer.origins))
}

fn find(names: &Names<'_>, name: &str) -> Result<Option<Value>> {
    let undefined = || Error::invalid(format!("nothing defines the value {name:?}"));
    if name.is_empty() { Ok(None) } else { names.get(name).copied().ok_or_else(undefined) }
}

impl Importer<'_> {
    /// Adds a graph's nodes, and gives its outputs. `names` has its inputs and its captures.
    fn graph<'g>(
        &mut self,
        b: &mut Builder<'_>,
        awaited: &mut Awaited,
        graph: &'g Graph,
        mut names: Names<'g>,
        frame: &Frame<'_>,
    ) -> Result<Vec<Value>> {
        for (name, array) in &graph.initializers {
            names.entry(name).or_insert_with(|| Some(b.constant(array.clone())));
        }
        let mut reads: HashMap<&str, usize> = HashMap::new();
        let read = graph.nodes.iter().flat_map(ir::Node::reads);
        let read = read.chain(graph.outputs.iter().map(|output| output.name.as_str()));
        read.for_each(|name| *reads.entry(name).or_default() += 1);
        let expect = |awaited: &mut Awaited, name: &str, value| {
            *awaited.entry(value).or_default() += reads.get(name).copied().unwrap_or(0);
        };
        for (name, value) in &names {
            value.iter().for_each(|&value| expect(awaited, name, value));
        }
        let mut packed = PackedWeights::default();
        for node in &graph.nodes {
            let index = self.origins.len();
            let Frame { depth, part, .. } = *frame;
            self.origins.push(Origin {
                name: node.name.clone(),
                op: node.qualified_op(),
                depth,
                part,
            });
            let around = std::mem::replace(&mut b.origins, smallvec![index]);
            let taken = packed.take(b, (self.source, frame.opsets), node, (&names, &reads));
            let outputs = taken.transpose().unwrap_or_else(|| {
                packed.dequantize(b, node.reads(), (&mut names, awaited))?;
                self.node(b, awaited, node, &names, frame)
            });
            let outputs =
                outputs.map_err(|error| error.context(self.origins[index].label(index)))?;
            b.origins = around;
            let used: Values = node.reads().filter_map(|name| *names.get(name)?).collect();
            for (name, &value) in
                node.outputs.iter().zip(&outputs).filter(|pair| !pair.0.is_empty())
            {
                expect(awaited, name, value);
                names.insert(name, Some(value));
            }
            used.iter().for_each(|value| *awaited.entry(*value).or_default() -= 1);
            let spent = |value: &&Value| awaited.get(value).is_none_or(|&left| left == 0);
            used.iter().chain(&outputs).filter(spent).for_each(|&value| b.release(value));
        }
        let wanted = graph.outputs.iter().map(|output| output.name.as_str());
        packed.dequantize(b, wanted, (&mut names, awaited))?;
        let output = |ValueInfo { name, .. }: &ValueInfo| {
            let missing = || Error::invalid(format!("the output {name:?} has no value"));
            let value = find(&names, name)?.ok_or_else(missing)?;
            if b.is_four_bit(value) && frame.part != "function" {
                return Err(Error::unimplemented(format!(
                    "the output {name:?} is a 4-bit integer tensor; cast it to int8 or uint8"
                )));
            }
            *awaited.entry(value).or_default() -= 1;
            Ok(value)
        };
        graph.outputs.iter().map(output).collect()
    }

    /// Adds a node, with the meaning that it has at its domain's version.
    fn node(
        &mut self,
        b: &mut Builder<'_>,
        awaited: &mut Awaited,
        node: &ir::Node,
        names: &Names<'_>,
        frame: &Frame<'_>,
    ) -> Result<Values> {
        self.visits_left = self.visits_left.checked_sub(1).ok_or_else(|| {
            let message = "the shapes in these nested loops take too long to settle; flatten them";
            Error::new(Code::ResourceExhausted, message)
        })?;
        let inputs = node.inputs.iter().map(|name| find(names, name));
        let mut inputs = inputs.collect::<Result<Vec<_>>>()?;
        // A reference to an attribute that the function was not given leaves the attribute out.
        let given = node.attributes.iter().filter_map(|(name, value)| match value {
            Attribute::Reference(outer, _) => {
                Some((&**name, frame.attributes.get(&**outer)?.clone()))
            }
            value => Some((&**name, value.clone())),
        });
        let frame = &Frame { path: frame.path.join(&node.outputs), ..*frame };
        let (definition, version) = match callee(self.source, frame.opsets, node) {
            Some(Callee::Op(definition, version)) => (definition, version),
            Some(Callee::Function(function)) => {
                return self.call((b, awaited), (node, function), &inputs, given, frame);
            }
            None => return Err(Error::unimplemented("there is no such op")),
        };
        let mut op = op(b, node, (definition, version), given, &mut inputs)?;
        op.draws = is_seeded(&op).then(|| self.source.0.draws.of(frame.path));
        op.definition.check_inputs(&inputs.iter().map(Option::is_some).collect::<Vec<_>>())?;
        if let Some(outputs) = b.apply_four_bit(&op, &inputs)? {
            return Ok(outputs);
        }
        let captures = node.captures().map(|name| Ok((name, find(names, name)?)));
        let captures = &captures.collect::<Result<Vec<_>>>()?;
        let holder = Holder { op: &op, version, inputs: &inputs, captures, frame };
        if let Some(outputs) = self.holder(b, awaited, &holder)? {
            return Ok(outputs);
        }
        if !matches!(op.definition.action, Action::Container(_)) && !op.is("Identity") {
            tensors(b, inputs.iter().flatten().copied())?;
        }
        if let Some((_, upgrade)) = op.definition.upgrade.filter(|&(before, _)| version < before)
            && let Some(outputs) = upgrade(b, &op, &inputs)?
        {
            return Ok(outputs);
        }
        b.apply(op, &inputs)
    }

    fn call<'n>(
        &mut self,
        (b, awaited): (&mut Builder<'_>, &mut Awaited),
        (node, function): (&ir::Node, &'n Function),
        inputs: &[Option<Value>],
        given: impl Iterator<Item = (&'n str, Attribute)>,
        around: &Frame<'_>,
    ) -> Result<Values> {
        let Function { graph, opsets, defaults, .. } = function;
        let counts = [
            ("inputs", inputs.len(), graph.inputs.len()),
            ("outputs", node.outputs.len(), graph.outputs.len()),
        ];
        if let Some((what, has, most)) = counts.into_iter().find(|(_, has, most)| has > most) {
            return Err(Error::invalid(format!("has {has} {what}, but its function has {most}")));
        }
        let defaults = defaults.iter().map(|(name, value)| (name.as_str(), value.clone()));
        let attributes = &defaults.chain(given).collect();
        let values = inputs.iter().copied().chain(std::iter::repeat(None));
        let names = graph.inputs.iter().map(|input| input.name.as_str()).zip(values).collect();
        let frame = Frame {
            opsets,
            attributes,
            depth: around.depth + 1,
            part: "function",
            path: around.path,
        };
        Ok(self.graph(b, awaited, graph, names, &frame)?.into())
    }
}

pub(crate) fn declared_type(input: &ValueInfo) -> Result<Option<Type>> {
    let Some((dtype, dims)) = input.dtype.zip(input.shape.as_ref()) else { return Ok(None) };
    let size = |dim: &Dim| if let Dim::Fixed(size @ 0..) = dim { *size } else { UNKNOWN };
    let shape: Dims = dims.iter().map(size).collect();
    least_size(dtype, &shape).map(|_| Some(Type { dtype, shape }))
}

/// A node's op. What was an attribute at this version and is now an input moves to `inputs`.
fn op<'n>(
    builder: &mut Builder<'_>,
    node: &ir::Node,
    (definition, version): (Arc<Definition>, i64),
    given: impl Iterator<Item = (&'n str, Attribute)>,
    inputs: &mut Vec<Option<Value>>,
) -> Result<Op> {
    let mut attributes = Vec::new();
    for (name, value) in given {
        let Some(index) = definition
            .inputs
            .iter()
            .position(|input| input.name == name && version < input.attribute_before)
        else {
            attributes.push((name, value));
            continue;
        };
        let array = match &value {
            // An empty list of these meant all the axes of size 1.
            Attribute::Ints(axes) if axes.is_empty() && node.op == "Squeeze" => continue,
            Attribute::Ints(values) => Array::vector(values.clone()),
            Attribute::Float(value) => Array::scalar(*value as f32),
            Attribute::Floats(values) => {
                Array::vector(values.iter().map(|&value| value as f32).collect::<Vec<_>>())
            }
            other => {
                return Err(Error::invalid(format!(
                    "the attribute {} cannot be {}",
                    escape::name(name),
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
    Op::new(definition, &attributes, outputs)
}
