//! The parts of ONNX's protobuf schema that are read and written, over [`Bytes`] so that decoding copies no
//! weight. Field numbers are those of `onnx.proto`.
//!
//! No message contains itself: a subgraph stays encoded until its depth has been checked.

use bytes::{Buf, BufMut, Bytes};
use prost::encoding::{self, DecodeContext, WireType};
use prost::{DecodeError, Message};

#[derive(Message)]
pub(super) struct Model {
    #[prost(int64, tag = "1")]
    pub ir_version: i64,
    #[prost(bytes = "bytes", tag = "2")]
    pub producer_name: Bytes,
    #[prost(bytes = "bytes", tag = "3")]
    pub producer_version: Bytes,
    #[prost(message, optional, tag = "7")]
    pub graph: Option<Graph>,
    #[prost(message, repeated, tag = "8")]
    pub opset_import: Vec<Opset>,
    #[prost(message, repeated, tag = "25")]
    pub functions: Vec<Function>,
    #[prost(message, repeated, tag = "14")]
    pub metadata_props: Vec<Property>,
    /// Its domain, version, doc string, training and configurations of devices.
    #[prost(oneof = "Rest", tags = "4, 5, 6, 20, 26")]
    pub rest: Option<Rest>,
}

/// Text that may not be UTF-8.
#[derive(Message)]
pub(super) struct Property {
    #[prost(bytes = "vec", tag = "1")]
    pub key: Vec<u8>,
    #[prost(bytes = "vec", tag = "2")]
    pub value: Vec<u8>,
}

#[derive(Message)]
pub(super) struct Function {
    #[prost(string, tag = "1")]
    pub name: String,
    #[prost(string, repeated, tag = "4")]
    pub input: Vec<String>,
    #[prost(string, repeated, tag = "5")]
    pub output: Vec<String>,
    #[prost(string, repeated, tag = "6")]
    pub attribute: Vec<String>,
    #[prost(message, repeated, tag = "7")]
    pub node: Vec<Node>,
    #[prost(message, repeated, tag = "9")]
    pub opset_import: Vec<Opset>,
    #[prost(string, tag = "10")]
    pub domain: String,
    #[prost(message, repeated, tag = "11")]
    pub attribute_proto: Vec<Attribute>,
    #[prost(string, tag = "13")]
    pub overload: String,
    /// Its doc string, what it declares of its values, and its metadata.
    #[prost(oneof = "Rest", tags = "8, 12, 14")]
    pub rest: Option<Rest>,
}

#[derive(Message)]
pub(super) struct Opset {
    #[prost(string, tag = "1")]
    pub domain: String,
    #[prost(int64, tag = "2")]
    pub version: i64,
}

#[derive(Message)]
pub(super) struct Graph {
    #[prost(message, repeated, tag = "1")]
    pub node: Vec<Node>,
    #[prost(bytes = "bytes", tag = "2")]
    pub name: Bytes,
    #[prost(message, repeated, tag = "5")]
    pub initializer: Vec<Tensor>,
    /// Each is a [`ValueInfo`], which is saved again whole.
    #[prost(bytes = "vec", repeated, tag = "11")]
    pub input: Vec<Vec<u8>>,
    #[prost(bytes = "vec", repeated, tag = "12")]
    pub output: Vec<Vec<u8>>,
    #[prost(message, repeated, tag = "15")]
    pub sparse_initializer: Vec<SparseTensor>,
    /// Its doc string, what it declares of its values and their quantisation, and its metadata.
    #[prost(oneof = "Rest", tags = "10, 13, 14, 16")]
    pub rest: Option<Rest>,
}

#[derive(Message)]
pub(super) struct Node {
    #[prost(string, repeated, tag = "1")]
    pub input: Vec<String>,
    #[prost(string, repeated, tag = "2")]
    pub output: Vec<String>,
    #[prost(string, tag = "3")]
    pub name: String,
    #[prost(string, tag = "4")]
    pub op_type: String,
    #[prost(message, repeated, tag = "5")]
    pub attribute: Vec<Attribute>,
    #[prost(string, tag = "7")]
    pub domain: String,
    #[prost(string, tag = "8")]
    pub overload: String,
    /// Its doc string, metadata and configurations of devices.
    #[prost(oneof = "Rest", tags = "6, 9, 10")]
    pub rest: Option<Rest>,
}

#[derive(Message)]
pub(super) struct Attribute {
    #[prost(string, tag = "1")]
    pub name: String,
    #[prost(float, optional, tag = "2")]
    pub f: Option<f32>,
    #[prost(int64, optional, tag = "3")]
    pub i: Option<i64>,
    #[prost(bytes = "vec", optional, tag = "4")]
    pub s: Option<Vec<u8>>,
    #[prost(message, optional, boxed, tag = "5")]
    pub t: Option<Box<Tensor>>,
    #[prost(bytes = "bytes", optional, tag = "6")]
    pub g: Option<Bytes>,
    #[prost(float, repeated, tag = "7")]
    pub floats: Vec<f32>,
    #[prost(int64, repeated, tag = "8")]
    pub ints: Vec<i64>,
    #[prost(bytes = "vec", repeated, tag = "9")]
    pub strings: Vec<Vec<u8>>,
    #[prost(int32, tag = "20")]
    pub kind: i32,
    #[prost(string, tag = "21")]
    pub ref_attr_name: String,
    #[prost(message, optional, boxed, tag = "22")]
    pub sparse_tensor: Option<Box<SparseTensor>>,
    /// Its doc string, and a value of a kind that no op reads.
    #[prost(oneof = "Rest", tags = "10, 11, 13, 14, 15, 23")]
    pub rest: Option<Rest>,
}

/// The values of [`Attribute::kind`].
pub(super) mod kind {
    pub const UNDEFINED: i32 = 0;
    pub const FLOAT: i32 = 1;
    pub const INT: i32 = 2;
    pub const STRING: i32 = 3;
    pub const TENSOR: i32 = 4;
    pub const GRAPH: i32 = 5;
    pub const FLOATS: i32 = 6;
    pub const INTS: i32 = 7;
    pub const STRINGS: i32 = 8;
    pub const TENSORS: i32 = 9;
    pub const GRAPHS: i32 = 10;
    pub const SPARSE_TENSOR: i32 = 11;
    pub const TYPE_PROTO: i32 = 13;
}

#[derive(Message)]
pub(super) struct ValueInfo {
    #[prost(string, tag = "1")]
    pub name: String,
    #[prost(message, optional, tag = "2")]
    pub value_type: Option<Type>,
    /// Its doc string and metadata.
    #[prost(oneof = "Rest", tags = "3, 4")]
    pub rest: Option<Rest>,
}

/// One of these is set. Only the presence of those that are not tensors matters.
#[derive(Message)]
pub(super) struct Type {
    #[prost(message, optional, tag = "1")]
    pub tensor: Option<TensorType>,
    #[prost(message, optional, tag = "4")]
    pub sequence: Option<()>,
    #[prost(message, optional, tag = "5")]
    pub map: Option<()>,
    #[prost(message, optional, tag = "7")]
    pub opaque: Option<()>,
    #[prost(message, optional, tag = "8")]
    pub sparse_tensor: Option<()>,
    #[prost(message, optional, tag = "9")]
    pub optional: Option<()>,
}

#[derive(Message)]
pub(super) struct TensorType {
    #[prost(int32, tag = "1")]
    pub elem_type: i32,
    #[prost(message, optional, tag = "2")]
    pub shape: Option<Shape>,
}

#[derive(Message)]
pub(super) struct Shape {
    #[prost(message, repeated, tag = "1")]
    pub dim: Vec<Dimension>,
}

#[derive(Message)]
pub(super) struct Dimension {
    #[prost(int64, optional, tag = "1")]
    pub dim_value: Option<i64>,
    #[prost(string, tag = "2")]
    pub dim_param: String,
}

#[derive(Message)]
pub(super) struct SparseTensor {
    #[prost(message, optional, tag = "1")]
    pub values: Option<Tensor>,
    #[prost(message, optional, tag = "2")]
    pub indices: Option<Tensor>,
    #[prost(int64, repeated, tag = "3")]
    pub dims: Vec<i64>,
}

#[derive(Message)]
pub(super) struct Entry {
    #[prost(string, tag = "1")]
    pub key: String,
    #[prost(bytes = "bytes", tag = "2")]
    pub value: Bytes,
}

/// All of a `TensorProto` but its `float_data` and `double_data`.
#[derive(Message)]
pub(super) struct TensorFields {
    #[prost(int64, repeated, packed = "false", tag = "1")]
    pub dims: Vec<i64>,
    #[prost(int32, tag = "2")]
    pub data_type: i32,
    #[prost(message, optional, tag = "3")]
    pub segment: Option<()>,
    #[prost(int32, repeated, tag = "5")]
    pub int32_data: Vec<i32>,
    #[prost(int64, repeated, tag = "7")]
    pub int64_data: Vec<i64>,
    #[prost(string, tag = "8")]
    pub name: String,
    #[prost(bytes = "bytes", optional, tag = "9")]
    pub raw_data: Option<Bytes>,
    #[prost(uint64, repeated, tag = "11")]
    pub uint64_data: Vec<u64>,
    #[prost(message, repeated, tag = "13")]
    pub external_data: Vec<Entry>,
    #[prost(int32, tag = "14")]
    pub data_location: i32,
    /// Its doc string and metadata.
    #[prost(oneof = "Rest", tags = "12, 16")]
    pub rest: Option<Rest>,
}

/// The value of [`TensorFields::data_location`] for data in another file.
pub(super) const EXTERNAL: i32 = 1;

const FLOAT_DATA: u32 = 4;
const DOUBLE_DATA: u32 = 10;

/// A `TensorProto`. Packed floats are already little-endian elements, so each run of them is kept
/// as a slice of the file, where the derived code would copy them one by one.
#[derive(Debug, Default)]
pub(super) struct Tensor {
    pub fields: TensorFields,
    pub float_data: Vec<Bytes>,
    pub double_data: Vec<Bytes>,
}

impl Message for Tensor {
    fn merge_field(
        &mut self,
        tag: u32,
        wire_type: WireType,
        buffer: &mut impl Buf,
        context: DecodeContext,
    ) -> Result<(), DecodeError> {
        let (runs, unpacked, size) = match tag {
            FLOAT_DATA => (&mut self.float_data, WireType::ThirtyTwoBit, 4),
            DOUBLE_DATA => (&mut self.double_data, WireType::SixtyFourBit, 8),
            _ => return self.fields.merge_field(tag, wire_type, buffer, context),
        };
        if wire_type == unpacked && buffer.remaining() >= size {
            runs.push(buffer.copy_to_bytes(size));
            return Ok(());
        }
        encoding::bytes::merge_repeated(wire_type, runs, buffer, context)
    }

    fn encode_raw(&self, buffer: &mut impl BufMut) {
        self.fields.encode_raw(buffer);
        encoding::bytes::encode_repeated(FLOAT_DATA, &self.float_data, buffer);
        encoding::bytes::encode_repeated(DOUBLE_DATA, &self.double_data, buffer);
    }

    fn encoded_len(&self) -> usize {
        self.fields.encoded_len()
            + encoding::bytes::encoded_len_repeated(FLOAT_DATA, &self.float_data)
            + encoding::bytes::encoded_len_repeated(DOUBLE_DATA, &self.double_data)
    }

    fn clear(&mut self) {
        *self = Self::default();
    }
}

/// The fields of a message that are kept as they were encoded, and never looked into.
///
/// prost has no place for unknown fields, so this is declared as a `oneof` of their numbers, and has
/// the methods that the derived code calls on one.
#[derive(Clone, Debug, Default)]
pub(super) struct Rest(Vec<u8>);

impl Rest {
    fn merge(
        rest: &mut Option<Self>,
        tag: u32,
        wire_type: WireType,
        buffer: &mut impl Buf,
        context: DecodeContext,
    ) -> Result<(), DecodeError> {
        let Self(kept) = rest.get_or_insert_default();
        match wire_type {
            WireType::Varint => {
                encoding::uint64::encode(tag, &encoding::decode_varint(buffer)?, kept);
            }
            WireType::LengthDelimited => {
                let mut value = Vec::new();
                encoding::bytes::merge(wire_type, &mut value, buffer, context)?;
                encoding::bytes::encode(tag, &value, kept);
            }
            // None of the fields has another type.
            _ => encoding::skip_field(wire_type, tag, buffer, context)?,
        }
        Ok(())
    }

    fn encode(&self, buffer: &mut impl BufMut) {
        buffer.put_slice(&self.0);
    }

    fn encoded_len(&self) -> usize {
        self.0.len()
    }
}
