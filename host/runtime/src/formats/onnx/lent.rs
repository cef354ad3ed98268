//! Writes a model for a compiler: it declares every value, and its weights stay where they are.

use prost::Message;
use prost::encoding::bytes::encode as append;

use super::MAX_MESSAGE;
use super::save::{Encoder, value_info};
use crate::ir::{Annotations, Module, Subject, ValueInfo};
use crate::{Code, Error, Result};

/// ONNX Runtime's location for external data that is in memory, which other SDKs have taken up.
const IN_MEMORY: &str = "*/_ORT_MEM_ADDR_/*";
/// The numbers of `ModelProto.graph` and `GraphProto.value_info`.
const GRAPH: u32 = 7;
const VALUE_INFO: u32 = 13;

/// Where a model has its large initializers.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Weights {
    Inside,
    /// External, with their addresses as offsets.
    ByAddress,
    /// External, and nowhere. Such a model is the same in every process.
    Omitted,
}

/// `values` are those of the graph that are not its inputs, outputs or initializers.
pub(crate) fn encode(module: &Module, values: &[ValueInfo], weights: Weights) -> Result<Vec<u8>> {
    let beside = (weights != Weights::Inside).then(|| IN_MEMORY.into());
    let mut model = Encoder::new(beside, weights == Weights::ByAddress).model(module)?;
    let graph = model.graph.take().expect("the encoder gives a graph");
    let mut declared = Vec::new();
    for value in values {
        let value = value_info(value, &Annotations::default(), Subject::Itself);
        append(VALUE_INFO, &value, &mut declared);
    }
    let (mut bytes, size) = (model.encode_to_vec(), graph.encoded_len() + declared.len());
    prost::encoding::encode_key(GRAPH, prost::encoding::WireType::LengthDelimited, &mut bytes);
    prost::encoding::encode_varint(size as u64, &mut bytes);
    if bytes.len() + size > MAX_MESSAGE || bytes.try_reserve_exact(size).is_err() {
        let message = format!("a model of {size} bytes is too large for one message of ONNX's");
        return Err(Error::new(Code::ResourceExhausted, message));
    }
    graph.encode_raw(&mut bytes);
    bytes.extend(declared);
    Ok(bytes)
}
