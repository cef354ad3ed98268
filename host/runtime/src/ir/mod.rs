//! A model as its file states it: named values, and nodes of any op and opset.

mod annotations;
mod arrays;
mod attribute;
mod draws;

use std::any::Any;
use std::collections::{BTreeMap, BTreeSet};
use std::fmt;
use std::sync::Arc;

pub(crate) use annotations::{Annotation, Annotations, Subject};
pub use attribute::Attribute;
pub(crate) use draws::{Counter, Draws, NodePath};

pub(crate) use crate::plugin::canonical_domain;
use crate::tensor::four_bit;
use crate::{Array, DType, escape};

/// A whole model file.
#[derive(Clone, Debug, Default)]
pub(crate) struct Module {
    pub graph: Graph,
    pub opsets: Opsets,
    /// By domain, name and overload.
    pub functions: BTreeMap<(String, String, String), Function>,
    /// The tool that wrote it, and its version. May be empty.
    pub producer: String,
    pub metadata: BTreeMap<String, String>,
    pub annotations: Annotations,
    pub draws: Draws,
}

/// The version of each domain that is used, by [`canonical_domain`].
pub(crate) type Opsets = BTreeMap<String, i64>;

/// An op that a model defines for itself, in terms of others.
#[derive(Clone, Debug)]
pub(crate) struct Function {
    pub graph: Graph,
    /// A domain that is not here has the model's version.
    pub opsets: Opsets,
    pub defaults: Vec<(String, Attribute)>,
    pub annotations: Annotations,
}

/// Nodes and the values between them. Each value has one definition, and each node stands after
/// the nodes that it reads from.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Graph {
    /// What a run is given. One that is also an initializer has that as its default.
    pub(crate) inputs: Vec<ValueInfo>,
    pub(crate) outputs: Vec<ValueInfo>,
    pub(crate) initializers: Vec<(String, Array)>,
    pub(crate) nodes: Vec<Node>,
    /// The names that it takes from the graphs around it.
    pub(crate) captures: BTreeSet<String>,
    pub(crate) annotations: Annotations,
}

/// One use of an op. An empty input or output name stands for an optional one that is left out.
#[derive(Clone, Debug, Default, PartialEq)]
pub(crate) struct Node {
    /// May be empty.
    pub name: String,
    /// As [`canonical_domain`] gives it.
    pub domain: String,
    pub op: String,
    /// Chooses among functions of one name. Usually empty.
    pub overload: String,
    pub inputs: Vec<String>,
    pub outputs: Vec<String>,
    pub attributes: Vec<(String, Attribute)>,
    /// Set by a trace for a step of a rewrite, which no name can find.
    pub definition: Option<Carried>,
    pub annotations: Annotations,
}

/// An op's definition, whose type this layer does not know.
#[derive(Clone, Debug)]
pub(crate) struct Carried(pub Arc<dyn Any + Send + Sync>);

impl PartialEq for Carried {
    fn eq(&self, other: &Self) -> bool {
        Arc::ptr_eq(&self.0, &other.0)
    }
}

impl Node {
    /// Its op, after its domain if that is not ONNX's.
    pub(crate) fn qualified_op(&self) -> String {
        escape::name(&qualified_name(&self.domain, &self.op))
    }

    /// The names that its subgraphs take from outside themselves.
    pub(crate) fn captures(&self) -> impl Iterator<Item = &str> {
        let graphs = self.attributes.iter().filter_map(|(_, value)| match value {
            Attribute::Graph(graph) => Some(graph),
            _ => None,
        });
        graphs.flat_map(|graph| &graph.captures).map(String::as_str)
    }

    /// Every name that it needs.
    pub(crate) fn reads(&self) -> impl Iterator<Item = &str> {
        self.inputs
            .iter()
            .map(String::as_str)
            .chain(self.captures())
            .filter(|name| !name.is_empty())
    }
}

/// `Add` for one of ONNX's ops, and `com.example.Foo` for another.
pub(crate) fn qualified_name(domain: &str, name: &str) -> String {
    if domain.is_empty() { name.into() } else { format!("{domain}.{name}") }
}

/// What a model declares of an input or an output.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct ValueInfo {
    /// Its name.
    pub name: String,
    /// Its element type. An input always declares one.
    pub dtype: Option<DType>,
    /// Its dimensions, if its rank is declared.
    pub shape: Option<Vec<Dim>>,
}

/// A declared dimension.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Dim {
    /// Always this size.
    Fixed(i64),
    /// Any size, which the model has a name for.
    Named(String),
    /// Any size.
    Any,
}

impl ValueInfo {
    /// A value of this type. A dimension is a size, a name for any size, or -1 for any size.
    pub fn new(name: &str, dtype: DType, shape: impl IntoIterator<Item = impl Into<Dim>>) -> Self {
        Self {
            name: name.into(),
            dtype: Some(dtype),
            shape: Some(shape.into_iter().map(Into::into).collect()),
        }
    }
}

impl From<i64> for Dim {
    fn from(size: i64) -> Self {
        if size < 0 { Self::Any } else { Self::Fixed(size) }
    }
}

impl From<&str> for Dim {
    fn from(name: &str) -> Self {
        Self::Named(name.into())
    }
}

/// Prints the type, as in `int64[batch, 128]`.
impl fmt::Display for ValueInfo {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        let size = |dim: &Dim| match dim {
            Dim::Fixed(size) => size.to_string(),
            Dim::Named(name) => escape::name(name),
            Dim::Any => "?".into(),
        };
        let dtype = self.dtype.map_or_else(|| "?".into(), |dtype| dtype.to_string());
        let sizes =
            self.shape.as_ref().map(|dims| dims.iter().map(size).collect::<Vec<_>>().join(", "));
        write!(formatter, "{dtype}[{}]", sizes.as_deref().unwrap_or("..."))
    }
}

/// Whether an op is one of the host's own, or a step of a rewrite, which no other runtime has.
pub(crate) fn is_private(domain: &str, name: &str) -> bool {
    domain == "plugbay" || domain.is_empty() && name.contains('/')
}

/// Each element type, with its number in ONNX's `TensorProto.DataType`.
const ONNX_DTYPES: [(DType, i64); 13] = [
    (DType::F32, 1),
    (DType::U8, 2),
    (DType::I8, 3),
    (DType::U16, 4),
    (DType::I16, 5),
    (DType::I32, 6),
    (DType::I64, 7),
    (DType::BOOL, 9),
    (DType::F16, 10),
    (DType::F64, 11),
    (DType::U32, 12),
    (DType::U64, 13),
    (DType::BF16, 16),
];

/// The element type that ONNX gives this number.
pub(crate) fn dtype_from_onnx(number: i64) -> crate::Result<DType> {
    ONNX_DTYPES.iter().find(|pair| pair.1 == number).map(|pair| pair.0).ok_or_else(|| {
        let name = match number {
            8 => "string",
            14 | 15 => "complex",
            17..=20 | 24 => "8-bit float",
            21 | 22 => {
                return crate::Error::unimplemented(format!(
                    "ONNX element type {number} (4-bit integer) is supported only for a model's \
                     dense constants and for QuantizeLinear's result; use int8 or uint8 here"
                ));
            }
            23 => "4-bit float",
            25 | 26 => "2-bit integer",
            _ => "unknown",
        };
        crate::Error::unimplemented(format!(
            "ONNX element type {number} ({name}) is not supported; \
             the dtypes are bool, 8 to 64-bit integers, float16, bfloat16, float32 and float64"
        ))
    })
}

/// ONNX's number for an element type, or 0, its number for none.
pub(crate) fn dtype_to_onnx(dtype: DType) -> i64 {
    let number = ONNX_DTYPES.iter().find(|pair| pair.0 == dtype).map(|pair| pair.1);
    number.or_else(|| four_bit::to_onnx(dtype)).unwrap_or(0)
}
