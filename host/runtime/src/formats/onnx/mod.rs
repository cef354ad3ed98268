//! ONNX's files: models, and single tensors (`.pb`).

mod annotations;
mod census;
mod confinement;
mod external;
mod fingerprint;
mod graph;
mod lent;
mod order;
pub(super) mod outline;
mod proto;
mod remote;
mod replace;
mod save;
mod stream;
mod tensor;
#[cfg(all(test, feature = "linked-plugins"))]
mod tests;

use std::collections::{BTreeMap, BTreeSet};
use std::io::Write;
use std::sync::Arc;

use bytes::Bytes;
use prost::Message;

use self::census::{Census, Part};
pub(super) use self::confinement::Confinement;
pub(super) use self::external::names as location_names;
pub(crate) use self::fingerprint::fingerprint;
use self::graph::GraphReader;
pub(crate) use self::lent::{Weights, encode as encode_lent};
use self::outline::Outline;
pub(crate) use self::remote::{RemoteWeights, Report};
pub(crate) use self::save::{LEAST_EXTERNAL, encode, save};
use self::tensor::TensorReader;
use super::content::Content;
use super::source::Source;
use super::{cut_off, damaged};
use crate::fs::{FileReader, Files, Uri};
use crate::ir::{self, Annotations, Function, Module, Opsets, Subject};
use crate::{Array, Code, Error, Result};

const WANTED: &str = "an ONNX model";

/// Before this, ops broadcast by rules of their own.
const OLDEST_OPSET: i64 = 7;

/// The largest message that protobuf's own libraries read.
const MAX_MESSAGE: usize = i32::MAX as usize;

/// A model, the files of any weights that it keeps beside it, and the weights that are yet to come.
type Loaded = (Module, Vec<Uri>, RemoteWeights);

/// Reads a model. `report` hears of its download, if it is one.
pub(crate) fn load(files: &Files, uri: &Uri, report: &Report) -> Result<Loaded> {
    let file = Arc::new(super::open(files, uri, WANTED)?);
    let loaded = read(files, &file, report);
    file.check_unchanged().and(loaded)
}

fn read(files: &Files, file: &Arc<FileReader>, report: &Report) -> Result<Loaded> {
    let uri = file.uri();
    let reader = || TensorReader::new(files, uri, &file.entry().identity);
    let mut tensors = reader();
    if let Some(size) = file.entry().size.filter(|_| !file.wants_mapping())
        && let Some(model) = stream::decode(file, size, report, &mut tensors.weights)?
        && model.graph.is_some()
    {
        return decoded_module(tensors, model).map_err(|error| error.context(uri));
    }
    drop(tensors);
    let mut source = Source::new(Arc::clone(file), WANTED)?;
    // Saying what is wrong with a file can take all of it.
    match source.content().filter(|_| source.head().len() < source.size()) {
        Some(other) => Err(other.in_place_of(WANTED)),
        None => module(reader(), source.all()?),
    }
    .map_err(|error| super::about(uri, error))
}

/// Reads a model that is in no file, and so has none beside it.
pub(crate) fn decode(bytes: &Bytes) -> Result<Loaded> {
    module(TensorReader::within(None), bytes).map_err(|error| error.context("<bytes>"))
}

fn module(tensors: TensorReader<'_>, bytes: &Bytes) -> Result<Loaded> {
    Census::new(Part::Model).count(0, bytes)?;
    match proto::Model::decode(bytes.clone()) {
        Ok(model) if model.graph.is_some() => decoded_module(tensors, model),
        Ok(_) => Err(not_a_model(bytes, "it has no graph, so it may be cut off")),
        Err(error) => Err(not_a_model(bytes, error)),
    }
}

fn decoded_module(mut tensors: TensorReader<'_>, mut model: proto::Model) -> Result<Loaded> {
    let graph = model.graph.take().unwrap_or_default();
    tensors.weights.open_ahead(&graph.initializer);
    let mut reader = GraphReader::new(tensors);
    let graph = reader.main_graph(graph);
    let mut graph = reader.tensors.weights.check().and(graph)?;
    let mut functions = BTreeMap::new();
    for function in std::mem::take(&mut model.functions) {
        let domain = ir::canonical_domain(&function.domain).to_owned();
        let subject = format!("the function {:?}", ir::qualified_name(&domain, &function.name));
        let key = (domain, function.name.clone(), function.overload.clone());
        let function = reader.function(function).map_err(|error| error.context(&subject))?;
        if functions.insert(key, function).is_some() {
            return Err(Error::invalid(format!("{subject} is defined twice; export it again")));
        }
    }
    let [name, version] =
        [&model.producer_name, &model.producer_version].map(|text| String::from_utf8_lossy(text));
    let producer = format!("{name} {version}").trim().into();
    let opsets = opsets(&mut model, reader.domains, functions.values())?;
    let text = |bytes: &[u8]| String::from_utf8_lossy(bytes).into_owned();
    let metadata = model.metadata_props.iter().map(|it| (text(&it.key), text(&it.value))).collect();
    let annotations = Annotations::new([(Subject::Itself, model.encode_to_vec())]);
    let weights = reader.tensors.weights;
    let remote = RemoteWeights::take_from(&mut graph, &weights.origins);
    weights.fetch_the_rest()?;
    Ok((
        Module {
            graph,
            opsets,
            functions,
            producer,
            metadata,
            annotations,
            draws: Default::default(),
        },
        weights.uris(),
        remote,
    ))
}

fn not_a_model(bytes: &[u8], cause: impl std::fmt::Display) -> Error {
    match Content::of(bytes) {
        Content::OnnxModel => undecodable("ONNX model", bytes, cause),
        other => other.in_place_of(WANTED),
    }
}

fn undecodable(format: &str, bytes: &[u8], cause: impl std::fmt::Display) -> Error {
    match Outline::of(bytes).needs {
        Some(needs) => cut_off(format!("this {format}"), needs, bytes.len()),
        None => damaged(format, cause),
    }
}

fn imports(listed: Vec<proto::Opset>) -> Opsets {
    let mut opsets = Opsets::new();
    for proto::Opset { domain, version } in listed {
        let known = opsets.entry(ir::canonical_domain(&domain).to_owned()).or_insert(version);
        *known = version.max(*known);
    }
    opsets
}

/// The version of each domain that the model or its functions import, or that their nodes use.
fn opsets<'a>(
    model: &mut proto::Model,
    used: BTreeSet<String>,
    functions: impl Iterator<Item = &'a Function>,
) -> Result<Opsets> {
    let mut opsets = imports(std::mem::take(&mut model.opset_import));
    for (domain, version) in functions.flat_map(|function| &function.opsets) {
        opsets.entry(domain.clone()).or_insert(*version);
    }
    // Imports came with version 3 of the format. Until then there was only the first opset.
    let version = opsets.get("").copied().or(matches!(model.ir_version, 1 | 2).then_some(1));
    match version {
        Some(version) if version < OLDEST_OPSET && used.contains("") => {
            return Err(Error::unimplemented(format!(
                "uses ONNX opset {version}, and the oldest supported is {OLDEST_OPSET}; export it \
                 again, or upgrade it with onnx.version_converter.convert_version(model, 13)"
            )));
        }
        // The imports follow the graph, so a file can lose them and still decode.
        None if opsets.is_empty() || used.contains("") => {
            let message =
                "imports no ONNX opset, so it may be cut off; download or export it again";
            return Err(Error::new(Code::DataLoss, message));
        }
        _ => {}
    }
    for domain in used {
        opsets.entry(domain).or_insert(1);
    }
    Ok(opsets)
}

/// Reads a `TensorProto` file, whose data may be in a file beside it.
pub(super) fn read_tensor(
    files: &Files,
    file: &FileReader,
    bytes: &Bytes,
) -> Result<(String, Array)> {
    Census::new(Part::Tensor).count(0, bytes)?;
    let tensor = proto::Tensor::decode(bytes.clone())
        .map_err(|error| undecodable("ONNX tensor", bytes, error))?;
    let mut reader = TensorReader::new(files, file.uri(), &file.entry().identity);
    let named = (tensor.fields.name.clone(), reader.dense(tensor)?);
    reader.weights.fetch_the_rest().map(|()| named)
}

pub(super) fn write_tensor(mut writer: impl Write, name: &str, array: &Array) -> Result<()> {
    let tensor = save::tensor(name, array);
    if tensor.encoded_len() > MAX_MESSAGE {
        return Err(Error::invalid(format!(
            "{name:?} takes {} bytes, and a .pb holds under 2 GiB; save to a .safetensors file",
            array.bytes().len()
        )));
    }
    Ok(writer.write_all(&tensor.encode_to_vec())?)
}
