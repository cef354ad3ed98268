//! The target for ops' attribute and shape rules, their decompositions and their kernels.
//!
//! The input is a model whose main graph has loose initializers in place of inputs, so that one
//! change cannot spoil it. Their data is repeated or cut to fit their shape, and `data_location`
//! says how much planning may know of each. `ir_version` chooses the device.

use std::collections::HashMap;

use bytes::Bytes;
use plugbay::{Array, DType, Model};
use prost::Message;

use crate::sandbox::{RUNTIME, accepted, serve};
use crate::{models, proto};

/// A tensor with more elements is one of them repeated, which takes no memory.
const MOST_STORED: i64 = 4096;

pub const CONSTANT: i32 = 0;
pub const KNOWN_SHAPE: i32 = 1;
pub const KNOWN_RANK: i32 = 2;
pub const KNOWN_BUT_FIRST: i32 = 3;
pub const KNOWN_DTYPE: i32 = 4;

/// By ONNX's number.
pub const DTYPES: [(i32, DType); 13] = [
    (1, DType::F32),
    (2, DType::U8),
    (3, DType::I8),
    (4, DType::U16),
    (5, DType::I16),
    (6, DType::I32),
    (7, DType::I64),
    (9, DType::BOOL),
    (10, DType::F16),
    (11, DType::F64),
    (12, DType::U32),
    (13, DType::U64),
    (16, DType::BF16),
];

pub fn dtype(tensor: &proto::TensorFields) -> Option<DType> {
    DTYPES.iter().find(|pair| pair.0 == tensor.data_type).map(|pair| pair.1)
}

pub fn check(input: &[u8]) -> bool {
    try_model(input).unwrap_or(false)
}

fn try_model(input: &[u8]) -> Option<bool> {
    let mut model = proto::Model::decode(input).ok()?;
    let (graph, mut given) = (model.graph.as_mut()?, HashMap::new());
    for proto::Tensor { fields: mut tensor, .. } in std::mem::take(&mut graph.initializer) {
        let (dtype, known) = (dtype(&tensor)?, std::mem::take(&mut tensor.data_location));
        let count = tensor.dims.iter().fold(1, |count, &size| size.max(0).saturating_mul(count));
        let is_stored = count <= MOST_STORED;
        let data = fitted(&tensor, dtype, if is_stored { count as usize } else { 1 });
        if known != CONSTANT {
            graph.input.push(declaration(&tensor, known).encode_to_vec());
            given.insert(tensor.name, (dtype, tensor.dims, data, is_stored));
            continue;
        }
        tensor.raw_data = Some(data);
        if !is_stored {
            expand(&mut tensor, graph);
        }
        graph.initializer.push(proto::Tensor { fields: tensor, ..Default::default() });
    }
    serve(&model.encode_to_vec());
    let device = if model.ir_version % 2 == 0 { "cpu" } else { "bare" };
    Some(models::run(&accepted(Model::load(&RUNTIME, "input"))?, device, |device, input| {
        let (dtype, shape, data, is_stored) = given.get(&input.name)?;
        match is_stored {
            true => {
                accepted(device.upload(&accepted(Array::from_bytes(*dtype, shape, data.clone()))?))
            }
            false => models::repeated(device, (*dtype, data), shape),
        }
    }))
}

fn fitted(tensor: &proto::TensorFields, dtype: DType, count: usize) -> Bytes {
    let data = tensor.raw_data.as_deref().filter(|data| !data.is_empty()).unwrap_or(&[0]);
    let mask = if dtype == DType::BOOL { 1 } else { u8::MAX };
    data.iter().cycle().take(count * dtype.size()).map(|byte| byte & mask).collect()
}

fn declaration(tensor: &proto::TensorFields, known: i32) -> proto::ValueInfo {
    let dim = |(axis, &size)| {
        let is_known = known == KNOWN_SHAPE || known == KNOWN_BUT_FIRST && axis > 0;
        proto::Dimension { dim_value: is_known.then_some(size), ..Default::default() }
    };
    let shape = proto::Shape { dim: tensor.dims.iter().enumerate().map(dim).collect() };
    let shape = (known != KNOWN_DTYPE).then_some(shape);
    let value_type = proto::Type {
        tensor: Some(proto::TensorType { elem_type: tensor.data_type, shape }),
        ..Default::default()
    };
    proto::ValueInfo { name: tensor.name.clone(), value_type: Some(value_type), rest: None }
}

/// Makes `tensor` a scalar, and adds the nodes that give its name to that in its old shape.
fn expand(tensor: &mut proto::TensorFields, graph: &mut proto::Graph) {
    let [one, sizes] = ["one", "sizes"].map(|part| format!("{} {part}", tensor.name));
    let whole = std::mem::replace(&mut tensor.name, one.clone());
    let fields = proto::TensorFields {
        name: sizes.clone(),
        dims: vec![tensor.dims.len() as i64],
        data_type: 7,
        int64_data: std::mem::take(&mut tensor.dims),
        ..Default::default()
    };
    graph.initializer.push(proto::Tensor { fields, ..Default::default() });
    let (op_type, input, output) = ("Expand".into(), vec![one, sizes], vec![whole]);
    graph.node.push(proto::Node { op_type, input, output, ..Default::default() });
}
