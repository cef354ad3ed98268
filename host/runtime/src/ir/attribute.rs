//! The constants that a node gives its op.

use std::fmt;
use std::sync::Arc;

use plugbay_api::kernel::Attribute as AbiAttribute;

use super::Graph;
use crate::Array;
use crate::plugin::Declared;
use crate::tensor::four_bit;

/// The value of an op's attribute.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub enum Attribute {
    /// One integer.
    Int(i64),
    /// One number.
    Float(f64),
    /// Bytes, usually text.
    String(Vec<u8>),
    /// A list of integers.
    Ints(Vec<i64>),
    /// A list of numbers.
    Floats(Vec<f64>),
    /// A list of strings.
    Strings(Vec<Vec<u8>>),
    /// A tensor.
    Tensor(Array),
    #[doc(hidden)]
    Graph(Arc<Graph>),
    /// In a function, the value of the function's own attribute of this name, with ONNX's number
    /// for its kind.
    #[doc(hidden)]
    Reference(String, i32),
    /// A kind whose value no op here reads, in words: "a list of tensors".
    #[doc(hidden)]
    Other(&'static str),
}

impl Attribute {
    /// What kind of value this is, in words.
    pub(crate) fn kind(&self) -> &'static str {
        match self {
            Self::Int(_) => "an integer",
            Self::Float(_) => "a number",
            Self::String(_) => "a string",
            Self::Ints(_) => "a list of integers",
            Self::Floats(_) => "a list of numbers",
            Self::Strings(_) => "a list of strings",
            Self::Reference(..) => "a reference",
            Self::Tensor(_) => "a tensor",
            Self::Graph(_) => "a graph",
            Self::Other(kind) => kind,
        }
    }

    pub(crate) fn declared(value: Declared) -> Self {
        match value {
            Declared::Int(value) => Self::Int(value),
            Declared::Float(value) => Self::Float(value),
            Declared::String(value) => Self::String(value),
            Declared::Ints(values) => Self::Ints(values),
            Declared::Floats(values) => Self::Floats(values),
        }
    }

    /// A copy of a value that a plugin could see, unless it is absent.
    pub(crate) fn from_abi(value: AbiAttribute<'_>) -> Option<Self> {
        Declared::copy(value).map(Self::declared)
    }

    /// The value as a plugin sees it. No form shows a plugin the other kinds.
    pub(crate) fn to_abi(&self) -> AbiAttribute<'_> {
        match self {
            Self::Int(value) => AbiAttribute::Int(*value),
            Self::Float(value) => AbiAttribute::Float(*value),
            Self::String(value) => AbiAttribute::String(value),
            Self::Ints(values) => AbiAttribute::Ints(values),
            Self::Floats(values) => AbiAttribute::Floats(values),
            _ => AbiAttribute::Absent,
        }
    }
}

/// Prints a value as it would be typed, and a tensor or a graph by its kind.
impl fmt::Display for Attribute {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        // Files hold attributes as `float32`, whose shortest spelling is the one that was typed.
        let number = |&value: &f64| {
            if f64::from(value as f32) == value {
                format!("{:?}", value as f32)
            } else {
                format!("{value:?}")
            }
        };
        match self {
            Self::Int(value) => write!(formatter, "{value}"),
            Self::Float(value) => formatter.write_str(&number(value)),
            Self::String(bytes) => write!(formatter, "\"{}\"", bytes.escape_ascii()),
            Self::Ints(values) => write!(formatter, "{values:?}"),
            Self::Floats(values) => {
                write!(formatter, "[{}]", values.iter().map(number).collect::<Vec<_>>().join(", "))
            }
            Self::Tensor(array) => {
                write!(formatter, "{}{:?}", four_bit::name(array.dtype()), array.shape())
            }
            other => write!(formatter, "<{}>", other.kind()),
        }
    }
}

macro_rules! conversions {
    ($($type:ty => $variant:ident),*) => {$(
        impl From<$type> for Attribute {
            fn from(value: $type) -> Self {
                Self::$variant(value.into())
            }
        }
    )*};
}
conversions!(i64 => Int, f64 => Float, &str => String, Vec<i64> => Ints, Vec<f64> => Floats, Array => Tensor);
