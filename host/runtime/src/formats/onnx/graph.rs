//! Turns ONNX's graphs, nodes and attributes into the IR's.

use std::collections::{BTreeSet, HashMap, HashSet};
use std::sync::Arc;

use prost::Message;

use super::order;
use super::proto::{self, kind};
use super::tensor::TensorReader;
use crate::ir::{
    self, Annotation, Annotations, Attribute, Dim, Function, Graph, Node, Subject, ValueInfo,
};
use crate::tensor::shape::MAX_RANK;
use crate::{Array, DType, Error, Result};

/// How deep subgraphs may nest. Protobuf's own libraries stop at about the same depth.
const MAX_DEPTH: usize = 32;

/// Reads the graphs of one model.
pub(super) struct GraphReader<'a> {
    pub tensors: TensorReader<'a>,
    /// The domain of every node so far.
    pub domains: BTreeSet<String>,
}

impl<'a> GraphReader<'a> {
    pub(super) fn new(tensors: TensorReader<'a>) -> Self {
        Self { tensors, domains: BTreeSet::new() }
    }

    pub(super) fn main_graph(&mut self, graph: proto::Graph) -> Result<Graph> {
        let graph = self.graph(graph, 0)?;
        if let Some(input) = graph.inputs.iter().find(|input| input.dtype.is_none()) {
            let name = &input.name;
            return Err(Error::invalid(format!("input {name:?} has no type; export it again")));
        }
        if graph.outputs.is_empty() {
            return Err(Error::invalid("its graph has no outputs; export it again"));
        }
        Ok(graph)
    }

    pub(super) fn function(&mut self, function: proto::Function) -> Result<Function> {
        let proto::Function { attribute, rest, .. } = function;
        let own = proto::Function { attribute, rest, ..Default::default() };
        let mut notes = vec![(Subject::Itself, own.encode_to_vec())];
        let [inputs, outputs] = [function.input, function.output].map(|names| {
            names.into_iter().map(|name| ValueInfo { name, dtype: None, shape: None }).collect()
        });
        let nodes = function.node.into_iter().map(|node| self.node(node, 0));
        let nodes = nodes.collect::<Result<_>>()?;
        let mut graph = Graph { inputs, outputs, nodes, ..Graph::default() };
        order::sort(&mut graph, false)?;
        let defaults = function.attribute_proto.into_iter().map(|default| {
            notes.extend(attribute_note(&default));
            Ok((default.name.clone(), self.attribute(default, 0)?))
        });
        let defaults = defaults.collect::<Result<_>>()?;
        let opsets = super::imports(function.opset_import);
        Ok(Function { graph, opsets, defaults, annotations: Annotations::new(notes) })
    }

    fn graph(&mut self, graph: proto::Graph, depth: usize) -> Result<Graph> {
        let own = proto::Graph { name: graph.name, rest: graph.rest, ..Default::default() };
        let mut notes = vec![(Subject::Itself, own.encode_to_vec())];
        let sparse = graph.sparse_initializer.iter().flat_map(|tensor| &tensor.values);
        for proto::Tensor { fields, .. } in graph.initializer.iter().chain(sparse) {
            if let rest @ Some(_) = fields.rest.clone() {
                let own = proto::TensorFields { rest, ..Default::default() };
                notes.push((Subject::Initializer(fields.name.clone()), own.encode_to_vec()));
            }
        }
        let initializers = self.initializers(graph.initializer, graph.sparse_initializer)?;
        let mut values = |values: Vec<Vec<u8>>, role: &str, subject: fn(String) -> Subject| {
            let value = |encoded: Vec<u8>| {
                let proto::ValueInfo { name, value_type, .. } = Message::decode(&encoded[..])
                    .map_err(|error| crate::formats::damaged("graph", error))?;
                notes.push((subject(name.clone()), encoded));
                match declared(value_type) {
                    Ok((dtype, shape)) => Ok(ValueInfo { name, dtype, shape }),
                    // Whether a subgraph can run is for the op that holds it to say.
                    Err(_) if depth > 0 => Ok(ValueInfo { name, dtype: None, shape: None }),
                    Err(error) => Err(error.context(format!("{role} {name:?}"))),
                }
            };
            values.into_iter().map(value).collect::<Result<Vec<_>>>()
        };
        let mut inputs = values(graph.input, "input", Subject::Input)?;
        let mut outputs = values(graph.output, "output", Subject::Output)?;
        let defaults: HashMap<_, _> = initializers.iter().map(|(n, a)| (n, a.dtype())).collect();
        for input in &mut inputs {
            input.dtype = input.dtype.or_else(|| defaults.get(&input.name).copied());
        }
        // A run gives its outputs by name, where a subgraph's go by position.
        let mut listed = HashSet::new();
        outputs.retain(|output| depth > 0 || listed.insert(output.name.clone()));

        let nodes =
            graph.node.into_iter().map(|node| self.node(node, depth)).collect::<Result<_>>()?;
        let annotations = Annotations::new(notes);
        let mut graph =
            Graph { inputs, outputs, initializers, nodes, annotations, ..Graph::default() };
        order::sort(&mut graph, depth > 0)?;
        Ok(graph)
    }

    fn initializers(
        &mut self,
        dense: Vec<proto::Tensor>,
        sparse: Vec<proto::SparseTensor>,
    ) -> Result<Vec<(String, Array)>> {
        let mut initializers = Vec::with_capacity(dense.len() + sparse.len());
        for tensor in dense {
            let name = tensor.fields.name.clone();
            let array = self.tensors.constant(tensor);
            let array = array.map_err(|error| error.context(format!("weight {name:?}")))?;
            initializers.push((name, array));
        }
        for tensor in sparse {
            let name = tensor.values.as_ref().map(|v| v.fields.name.clone()).unwrap_or_default();
            let array = self.tensors.sparse(tensor);
            let array = array.map_err(|error| error.context(format!("sparse weight {name:?}")))?;
            initializers.push((name, array));
        }
        // Some exporters write a shared weight once for each use. Two that differ are refused later.
        let mut seen = HashMap::new();
        initializers.retain(|(name, array)| {
            seen.insert(name.clone(), array.clone()).is_none_or(|earlier| earlier != *array)
        });
        Ok(initializers)
    }

    fn node(&mut self, node: proto::Node, depth: usize) -> Result<Node> {
        let proto::Node { input: inputs, output: outputs, name, op_type: op, overload, .. } = node;
        let (domain, attribute) = (ir::canonical_domain(&node.domain).to_owned(), node.attribute);
        self.domains.insert(domain.clone());
        let own = proto::Node { rest: node.rest, ..Default::default() }.encode_to_vec();
        let notes = attribute.iter().filter_map(attribute_note).chain([(Subject::Itself, own)]);
        let annotations = Annotations::new(notes);
        let mut node =
            Node { name, domain, op, overload, inputs, outputs, annotations, ..Node::default() };
        let mut names = HashSet::new();
        for attribute in attribute {
            let name = attribute.name.clone();
            let value = match names.insert(name.clone()) {
                true => self.attribute(attribute, depth),
                false => Err(Error::invalid(format!("{name:?} is given twice; export it again"))),
            };
            // Only the outermost node is named, so that a message stays short at any depth.
            let value = value.map_err(|error| match depth {
                0 => error.context(format!("attribute {name:?} of {}", order::describe(&node))),
                _ => error,
            })?;
            node.attributes.push((name, value));
        }
        Ok(node)
    }

    fn attribute(&mut self, attribute: proto::Attribute, depth: usize) -> Result<Attribute> {
        let missing = || Error::invalid("it has no value; export it again");
        Ok(match kind_of(&attribute) {
            _ if !attribute.ref_attr_name.is_empty() => {
                Attribute::Reference(attribute.ref_attr_name, attribute.kind)
            }
            kind::FLOAT => Attribute::Float(attribute.f.unwrap_or(0.0).into()),
            kind::INT => Attribute::Int(attribute.i.unwrap_or(0)),
            kind::STRING => Attribute::String(attribute.s.unwrap_or_default()),
            kind::FLOATS => {
                Attribute::Floats(attribute.floats.into_iter().map(f64::from).collect())
            }
            kind::INTS => Attribute::Ints(attribute.ints),
            kind::TENSOR => {
                Attribute::Tensor(self.tensors.constant(*attribute.t.ok_or_else(missing)?)?)
            }
            kind::SPARSE_TENSOR => Attribute::Tensor(
                self.tensors.sparse(*attribute.sparse_tensor.ok_or_else(missing)?)?,
            ),
            kind::GRAPH if depth == MAX_DEPTH => {
                return Err(Error::invalid(format!(
                    "its graphs are nested more than {MAX_DEPTH} deep; flatten the control flow"
                )));
            }
            kind::GRAPH => {
                let graph = proto::Graph::decode(attribute.g.ok_or_else(missing)?)
                    .map_err(|error| crate::formats::damaged("graph", error))?;
                Attribute::Graph(Arc::new(self.graph(graph, depth + 1)?))
            }
            kind::STRINGS => Attribute::Strings(attribute.strings),
            kind::TYPE_PROTO => Attribute::Other("a type"),
            kind::TENSORS => Attribute::Other("a list of tensors"),
            kind::GRAPHS => Attribute::Other("a list of graphs"),
            _ => Attribute::Other("a value of an unsupported kind"),
        })
    }
}

/// What an attribute and its tensor have beside the value.
fn attribute_note(attribute: &proto::Attribute) -> Option<Annotation> {
    let t = attribute.t.as_ref().map(|tensor| &tensor.fields);
    let t = t.filter(|it| it.rest.is_some() || !it.name.is_empty()).map(|it| {
        let (name, rest) = (it.name.clone(), it.rest.clone());
        let fields = proto::TensorFields { name, rest, ..Default::default() };
        Box::new(proto::Tensor { fields, ..Default::default() })
    });
    (t.is_some() || attribute.rest.is_some()).then(|| {
        let (kind, rest) = (attribute.kind, attribute.rest.clone());
        let own = proto::Attribute { t, kind, rest, ..Default::default() };
        (Subject::Attribute(attribute.name.clone()), own.encode_to_vec())
    })
}

/// The kind that an attribute states or, as the oldest exporters state none, that it holds.
fn kind_of(attribute: &proto::Attribute) -> i32 {
    let held = [
        (attribute.kind != kind::UNDEFINED, attribute.kind),
        (attribute.f.is_some(), kind::FLOAT),
        (attribute.i.is_some(), kind::INT),
        (attribute.s.is_some(), kind::STRING),
        (attribute.t.is_some(), kind::TENSOR),
        (attribute.g.is_some(), kind::GRAPH),
        (!attribute.floats.is_empty(), kind::FLOATS),
        (!attribute.ints.is_empty(), kind::INTS),
    ];
    held.iter().find(|pair| pair.0).map_or(kind::UNDEFINED, |pair| pair.1)
}

/// The element type and shape that an input or output declares.
pub(super) fn declared(
    value_type: Option<proto::Type>,
) -> Result<(Option<DType>, Option<Vec<Dim>>)> {
    let value_type = value_type.unwrap_or_default();
    let others = [
        (value_type.sequence, "a sequence"),
        (value_type.map, "a map"),
        (value_type.optional, "an optional value"),
        (value_type.sparse_tensor, "a sparse tensor"),
        (value_type.opaque, "an opaque value"),
    ];
    if let Some((_, what)) = others.iter().find(|other| other.0.is_some()) {
        return Err(Error::unimplemented(format!(
            "it is {what}, and only dense tensors are supported; export the model with tensors there"
        )));
    }
    let proto::TensorType { elem_type, shape } = value_type.tensor.unwrap_or_default();
    let dtype = (elem_type != 0).then(|| ir::dtype_from_onnx(elem_type.into())).transpose()?;
    if let Some(rank) = shape.as_ref().map(|shape| shape.dim.len()).filter(|&rank| rank > MAX_RANK)
    {
        return Err(Error::invalid(format!("it has {rank} dimensions; the most is {MAX_RANK}")));
    }
    Ok((dtype, shape.map(|shape| shape.dim.into_iter().map(dim).collect())))
}

/// Exporters spell "any size" as nothing, a negative number or a question mark.
fn dim(dimension: proto::Dimension) -> Dim {
    match (dimension.dim_value, dimension.dim_param.as_str()) {
        (Some(size @ 0..), "") => Dim::Fixed(size),
        (_, "" | "?") => Dim::Any,
        _ => Dim::Named(dimension.dim_param),
    }
}
