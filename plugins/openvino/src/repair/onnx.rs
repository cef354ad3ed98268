//! As much of ONNX's protobuf schema as a repair needs. What it only passes on stays as bytes.

use prost::Message;

#[derive(Clone, Message)]
pub struct Model {
    #[prost(int64, tag = "1")]
    pub ir_version: i64,
    #[prost(message, required, tag = "7")]
    pub graph: Graph,
    #[prost(bytes = "vec", repeated, tag = "8")]
    pub opset_import: Vec<Vec<u8>>,
}

#[derive(Clone, Message)]
pub struct Graph {
    #[prost(message, repeated, tag = "1")]
    pub node: Vec<Node>,
    #[prost(string, tag = "2")]
    pub name: String,
    #[prost(bytes = "vec", repeated, tag = "5")]
    pub initializer: Vec<Vec<u8>>,
    #[prost(bytes = "vec", repeated, tag = "11")]
    pub input: Vec<Vec<u8>>,
    #[prost(bytes = "vec", repeated, tag = "12")]
    pub output: Vec<Vec<u8>>,
    #[prost(bytes = "vec", repeated, tag = "13")]
    pub value_info: Vec<Vec<u8>>,
}

#[derive(Clone, Message)]
pub struct Node {
    #[prost(string, repeated, tag = "1")]
    pub input: Vec<String>,
    #[prost(string, repeated, tag = "2")]
    pub output: Vec<String>,
    #[prost(string, tag = "3")]
    pub name: String,
    #[prost(string, tag = "4")]
    pub op_type: String,
    #[prost(bytes = "vec", repeated, tag = "5")]
    pub attribute: Vec<Vec<u8>>,
}

impl Node {
    /// An integer attribute, if it is stated.
    pub fn int(&self, name: &str) -> Option<i64> {
        Some(self.find(name)?.i.unwrap_or(0))
    }

    /// Whether the attribute `auto_pad` decides the padding.
    pub fn pads_itself(&self) -> bool {
        self.find("auto_pad").and_then(|it| it.s).is_some_and(|it| it != b"NOTSET")
    }

    /// Whether a Gelu is the one by tanh.
    pub fn is_approximate(&self) -> bool {
        self.find("approximate").and_then(|it| it.s).is_some_and(|it| it == b"tanh")
    }

    fn find(&self, name: &str) -> Option<Attribute> {
        let mut all = self.attribute.iter().filter_map(|it| Attribute::decode(&it[..]).ok());
        all.find(|it| it.name == name)
    }

    pub fn is_set(&self, flag: &str) -> bool {
        self.int(flag).is_some_and(|it| it != 0)
    }
}

#[derive(Message)]
pub struct Attribute {
    #[prost(string, tag = "1")]
    name: String,
    #[prost(float, optional, tag = "2")]
    f: Option<f32>,
    #[prost(int64, optional, tag = "3")]
    i: Option<i64>,
    #[prost(bytes = "vec", optional, tag = "4")]
    s: Option<Vec<u8>>,
    #[prost(int64, repeated, packed = "false", tag = "8")]
    ints: Vec<i64>,
    #[prost(int32, tag = "20")]
    kind: i32,
}

impl Attribute {
    pub fn float(name: &str, value: f32) -> Vec<u8> {
        Self { name: name.into(), f: Some(value), kind: 1, ..Self::default() }.encode_to_vec()
    }

    pub fn int(name: &str, value: i64) -> Vec<u8> {
        Self { name: name.into(), i: Some(value), kind: 2, ..Self::default() }.encode_to_vec()
    }

    pub fn ints(name: &str, ints: Vec<i64>) -> Vec<u8> {
        Self { name: name.into(), ints, kind: 7, ..Self::default() }.encode_to_vec()
    }
}

pub const FLOAT: i64 = 1;
pub const UINT8: i64 = 2;
pub const INT8: i64 = 3;
pub const BOOL: i64 = 9;
pub const FLOAT16: i64 = 10;

#[derive(Message)]
pub struct Initializer {
    #[prost(int64, repeated, tag = "1")]
    pub dims: Vec<i64>,
    #[prost(int64, tag = "2")]
    pub data_type: i64,
    #[prost(string, tag = "8")]
    pub name: String,
    #[prost(bytes = "vec", tag = "9")]
    pub raw_data: Vec<u8>,
}

#[derive(Message)]
pub struct ValueInfo {
    #[prost(string, tag = "1")]
    pub name: String,
    #[prost(message, required, tag = "2")]
    ty: Type,
}

impl ValueInfo {
    pub fn new(name: &str, elem_type: i64, shape: &[i64]) -> Self {
        let dim = shape.iter().map(|&size| Dimension { value: Some(size) }).collect();
        let tensor = TensorType { elem_type, shape: Shape { dim } };
        Self { name: name.into(), ty: Type { tensor } }
    }

    pub fn dtype(&self) -> i64 {
        self.ty.tensor.elem_type
    }

    /// With -1 for an unknown size.
    pub fn shape(&self) -> Vec<i64> {
        self.ty.tensor.shape.dim.iter().map(|dim| dim.value.unwrap_or(-1)).collect()
    }
}

/// A `ValueInfo` with no type.
#[derive(Message)]
pub struct Named {
    #[prost(string, tag = "1")]
    pub name: String,
}

#[derive(Message)]
struct Type {
    #[prost(message, required, tag = "1")]
    tensor: TensorType,
}

#[derive(Message)]
struct TensorType {
    #[prost(int64, tag = "1")]
    elem_type: i64,
    #[prost(message, required, tag = "2")]
    shape: Shape,
}

#[derive(Message)]
struct Shape {
    #[prost(message, repeated, tag = "1")]
    dim: Vec<Dimension>,
}

#[derive(Message)]
struct Dimension {
    #[prost(int64, optional, tag = "1")]
    value: Option<i64>,
}
