//! Writes a module as an ONNX model.

use std::collections::BTreeSet;
use std::io::Write;

use bytes::Bytes;
use prost::Message;

use super::MAX_MESSAGE;
use super::annotations::restored;
use super::graph::declared;
use super::proto::{self, kind};
use super::replace::WeightsFile;
use crate::formats::target::create_replacing;
use crate::fs::{Files, Uri};
use crate::ir::{
    self, Annotations, Attribute, Dim, Function, Graph, Module, Node, Opsets, Subject, ValueInfo,
};
use crate::{Array, Code, Error, Result, escape};

/// Weights that take more than this go in a file beside the model.
const MOST_INLINE: usize = 1 << 30;
/// Smaller tensors stay in the model even then: other tools read shapes and axes only from there.
pub(crate) const LEAST_EXTERNAL: usize = 1024;
const ALIGNMENT: usize = 64;

/// The least version of the format that has each opset. Version 10 has every feature written here.
const FORMATS: [(i64, i64); 4] = [(28, 14), (25, 13), (24, 12), (23, 11)];

pub(crate) fn save(files: &Files, uri: &Uri, module: &Module) -> Result<()> {
    save_with(files, uri, module, MOST_INLINE)
}

/// The model, with all its weights inside.
pub(crate) fn encode(module: &Module) -> Result<Vec<u8>> {
    let (model, mut bytes) = (Encoder::default().model(module)?, Vec::new());
    let size = model.encoded_len();
    bytes.try_reserve_exact(size).map_err(|_| {
        Error::new(
            Code::ResourceExhausted,
            format!("there is no memory for a model of {size} bytes"),
        )
    })?;
    model.encode_raw(&mut bytes);
    Ok(bytes)
}

pub(super) fn save_with(
    files: &Files,
    uri: &Uri,
    module: &Module,
    most_inline: usize,
) -> Result<()> {
    let weights: usize = module.graph.initializers.iter().map(|(_, array)| array.size()).sum();
    let beside = (weights > most_inline).then(|| WeightsFile::choose(files, uri)).transpose()?;
    let mut encoder = Encoder::new(beside.as_ref().map(|it| it.name.clone().into()), false);
    let model = encoder.model(module).map_err(|error| error.context(uri))?;
    if model.encoded_len() > MAX_MESSAGE {
        return Err(Error::invalid(format!(
            "{uri}: its constants take over 2 GiB, the most that ONNX holds; make them weights"
        )));
    }
    let mut file = create_replacing(files, uri)?;
    file.write_all(&model.encode_to_vec())?;
    if let Some(beside) = beside.as_ref().filter(|_| !encoder.external.is_empty()) {
        let mut data = beside.create()?;
        for bytes in &encoder.external {
            data.write_all(bytes)?;
            data.write_all(
                &[0; ALIGNMENT][..bytes.len().next_multiple_of(ALIGNMENT) - bytes.len()],
            )?;
        }
        data.commit()?;
    }
    file.commit()?;
    beside.into_iter().for_each(WeightsFile::remove_the_old);
    Ok(())
}

#[derive(Default)]
pub(super) struct Encoder {
    /// The name of the file for large initializers, if there is one.
    beside: Option<Bytes>,
    /// Their offsets are their addresses.
    by_address: bool,
    external: Vec<Bytes>,
    offset: usize,
    /// The attributes that the function being written refers to.
    references: BTreeSet<String>,
}

fn opsets(opsets: &Opsets) -> Vec<proto::Opset> {
    opsets
        .iter()
        .map(|(domain, &version)| proto::Opset { domain: domain.clone(), version })
        .collect()
}

pub(super) fn tensor(name: &str, array: &Array) -> proto::TensorFields {
    proto::TensorFields {
        dims: array.shape().into(),
        data_type: ir::dtype_to_onnx(array.dtype()) as i32,
        name: name.into(),
        raw_data: Some(array.bytes().clone()),
        ..Default::default()
    }
}

/// An input or output as it was loaded, unless more of its type is known since.
pub(super) fn value_info(info: &ValueInfo, annotations: &Annotations, subject: Subject) -> Vec<u8> {
    let loaded = annotations.of(&subject);
    let proto::ValueInfo { value_type, rest, .. } = restored(annotations, subject);
    let (dtype, shape) = declared(value_type).unwrap_or_default();
    if !loaded.is_empty() && (dtype, &shape) == (info.dtype, &info.shape) {
        return loaded.into();
    }
    let dimension = |dim: &Dim| match dim {
        Dim::Fixed(size) => proto::Dimension { dim_value: Some(*size), dim_param: String::new() },
        Dim::Named(name) => proto::Dimension { dim_value: None, dim_param: name.clone() },
        Dim::Any => proto::Dimension::default(),
    };
    let shape =
        info.shape.as_ref().map(|dims| proto::Shape { dim: dims.iter().map(dimension).collect() });
    let tensor = info
        .dtype
        .map(|dtype| proto::TensorType { elem_type: ir::dtype_to_onnx(dtype) as i32, shape });
    let value_type =
        tensor.map(|tensor| proto::Type { tensor: Some(tensor), ..Default::default() });
    proto::ValueInfo { name: info.name.clone(), value_type, rest }.encode_to_vec()
}

impl Encoder {
    pub(super) fn new(beside: Option<Bytes>, by_address: bool) -> Self {
        Self { beside, by_address, ..Self::default() }
    }

    pub(super) fn model(&mut self, module: &Module) -> Result<proto::Model> {
        let opset = module.opsets.get("").copied().unwrap_or(0);
        let functions =
            module.functions.iter().map(|(key, function)| self.function(key, function, module));
        let functions = functions.collect::<Result<_>>()?;
        let mut own: proto::Model = restored(&module.annotations, Subject::Itself);
        if module.annotations.all().is_empty() {
            own.producer_name = "plugbay".into();
            own.producer_version = env!("CARGO_PKG_VERSION").into();
        }
        // A loaded model gains no feature, but before version 3 the format had no imports.
        if own.ir_version < 3 {
            own.ir_version = FORMATS.iter().find(|pair| opset >= pair.0).map_or(10, |pair| pair.1);
        }
        Ok(proto::Model {
            graph: Some(self.graph(&module.graph, "main")?),
            opset_import: opsets(&module.opsets),
            functions,
            ..own
        })
    }

    fn function(
        &mut self,
        key: &(String, String, String),
        function: &Function,
        module: &Module,
    ) -> Result<proto::Function> {
        let (domain, name, overload) = key.clone();
        let names = |values: &[ValueInfo]| values.iter().map(|value| value.name.clone()).collect();
        let node = self.graph(&function.graph, &name)?.node;
        let own: proto::Function = restored(&function.annotations, Subject::Itself);
        let mut attribute = std::mem::take(&mut self.references);
        attribute.extend(own.attribute);
        attribute.retain(|name| function.defaults.iter().all(|(own, _)| own != name));
        let defaults = function.defaults.iter().map(|it| self.attribute(it, &function.annotations));
        Ok(proto::Function {
            input: names(&function.graph.inputs),
            output: names(&function.graph.outputs),
            attribute: attribute.into_iter().collect(),
            attribute_proto: defaults.collect::<Result<_>>()?,
            opset_import: opsets(
                &module.opsets.clone().into_iter().chain(function.opsets.clone()).collect(),
            ),
            name,
            node,
            domain,
            overload,
            rest: own.rest,
        })
    }

    fn graph(&mut self, graph: &Graph, name: &str) -> Result<proto::Graph> {
        let annotations = &graph.annotations;
        let own: proto::Graph = restored(annotations, Subject::Itself);
        let values = |values: &[ValueInfo], subject: fn(String) -> Subject| {
            values.iter().map(|it| value_info(it, annotations, subject(it.name.clone()))).collect()
        };
        Ok(proto::Graph {
            name: if own.name.is_empty() { name.to_owned().into() } else { own.name },
            initializer: graph
                .initializers
                .iter()
                .map(|(name, array)| self.initializer(name, array, annotations))
                .collect(),
            node: graph.nodes.iter().map(|node| self.node(node)).collect::<Result<_>>()?,
            input: values(&graph.inputs, Subject::Input),
            output: values(&graph.outputs, Subject::Output),
            ..own
        })
    }

    fn initializer(
        &mut self,
        name: &str,
        array: &Array,
        annotations: &Annotations,
    ) -> proto::Tensor {
        let own: proto::TensorFields = restored(annotations, Subject::Initializer(name.into()));
        let mut fields = proto::TensorFields { rest: own.rest, ..tensor(name, array) };
        if let Some(location) = self.beside.clone().filter(|_| array.size() >= LEAST_EXTERNAL) {
            let offset = if self.by_address { array.bytes().as_ptr().addr() } else { self.offset };
            let [offset, length] = [offset, array.size()].map(|number| number.to_string().into());
            let entries = [("location", location), ("offset", offset), ("length", length)];
            fields.external_data =
                entries.map(|(key, value)| proto::Entry { key: key.into(), value }).into();
            fields.data_location = proto::EXTERNAL;
            self.external.extend(fields.raw_data.take());
            self.offset += array.size().next_multiple_of(ALIGNMENT);
        }
        proto::Tensor { fields, ..Default::default() }
    }

    fn node(&mut self, node: &Node) -> Result<proto::Node> {
        if ir::is_private(&node.domain, &node.op) {
            return Err(Error::unimplemented(format!(
                "it uses {}, which other runtimes lack; trace it with every size fixed, or give the op that this is part of a custom gradient",
                node.qualified_op()
            )));
        }
        let Node { name, domain, op: op_type, overload, inputs: input, outputs: output, .. } =
            node.clone();
        let attribute = node.attributes.iter().map(|it| self.attribute(it, &node.annotations));
        let attribute =
            attribute.collect::<Result<_>>().map_err(|error| error.context(node.qualified_op()))?;
        let proto::Node { rest, .. } = restored(&node.annotations, Subject::Itself);
        Ok(proto::Node { input, output, name, op_type, attribute, domain, overload, rest })
    }

    fn attribute(
        &mut self,
        (name, value): &(String, Attribute),
        annotations: &Annotations,
    ) -> Result<proto::Attribute> {
        let own = restored(annotations, Subject::Attribute(name.clone()));
        let mut written = proto::Attribute { name: name.clone(), ..own };
        let it = &mut written;
        (it.kind, ()) = match value {
            Attribute::Int(value) => (kind::INT, it.i = Some(*value)),
            Attribute::Float(value) => (kind::FLOAT, it.f = Some(*value as f32)),
            Attribute::String(bytes) => (kind::STRING, it.s = Some(bytes.clone())),
            Attribute::Ints(values) => (kind::INTS, it.ints.extend(values)),
            Attribute::Floats(values) => {
                (kind::FLOATS, it.floats.extend(values.iter().map(|&value| value as f32)))
            }
            Attribute::Strings(strings) => (kind::STRINGS, it.strings.extend_from_slice(strings)),
            Attribute::Tensor(array) => {
                let own = it.t.take().unwrap_or_default().fields;
                let fields = proto::TensorFields { rest: own.rest, ..tensor(&own.name, array) };
                (kind::TENSOR, it.t = Some(proto::Tensor { fields, ..Default::default() }.into()))
            }
            Attribute::Graph(graph) => {
                (kind::GRAPH, it.g = Some(self.graph(graph, name)?.encode_to_vec().into()))
            }
            Attribute::Reference(outer, kind) => {
                self.references.insert(outer.clone());
                (*kind, it.ref_attr_name.clone_from(outer))
            }
            Attribute::Other(_) if it.rest.is_some() => (it.kind, ()),
            Attribute::Other(kind) => {
                return Err(Error::unimplemented(format!(
                    "the attribute {} is {kind}, which cannot be saved; keep the original file",
                    escape::name(name)
                )));
            }
        };
        Ok(written)
    }
}
