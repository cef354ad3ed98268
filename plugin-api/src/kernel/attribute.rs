//! The value of an attribute, and its passage across the ABI in both directions.

use crate::raw::{self, Growable, PlugbayAttribute, PlugbayStr};
use crate::{Error, Result};

/// The value of an attribute.
#[derive(Clone, Copy, Debug, PartialEq)]
#[non_exhaustive]
pub enum Attribute<'a> {
    /// An optional attribute that was not given and has no default.
    Absent,
    /// One integer.
    Int(i64),
    /// One number.
    Float(f64),
    /// Bytes, usually text.
    String(&'a [u8]),
    /// A list of integers.
    Ints(&'a [i64]),
    /// A list of numbers.
    Floats(&'a [f64]),
}

macro_rules! getters {
    ($($name:ident: $variant:ident -> $type:ty, $what:literal;)*) => {$(
        #[doc = concat!("The value, which must be ", $what, ".")]
        pub fn $name(self) -> Result<$type> {
            match self {
                Self::$variant(value) => Ok(value),
                other => Err(Error::invalid(format!(concat!("expected ", $what, ", but the attribute is {:?}"), other))),
            }
        }
    )*};
}

impl<'a> Attribute<'a> {
    getters! {
        int: Int -> i64, "an integer";
        float: Float -> f64, "a number";
        string: String -> &'a [u8], "a string";
        ints: Ints -> &'a [i64], "a list of integers";
        floats: Floats -> &'a [f64], "a list of numbers";
    }

    /// Borrows the value. A kind that this side does not know reads as absent.
    ///
    /// # Safety
    /// What the attribute points to is valid for `'a`.
    #[doc(hidden)]
    pub unsafe fn from_raw(attribute: &PlugbayAttribute) -> Self {
        // SAFETY: the caller's promise.
        unsafe {
            match attribute.kind {
                raw::PLUGBAY_ATTRIBUTE_INT => Self::Int(attribute.integer),
                raw::PLUGBAY_ATTRIBUTE_FLOAT => Self::Float(attribute.number),
                raw::PLUGBAY_ATTRIBUTE_STRING => Self::String(attribute.string.bytes()),
                raw::PLUGBAY_ATTRIBUTE_INTS => {
                    Self::Ints(raw::array(attribute.integers, attribute.count))
                }
                raw::PLUGBAY_ATTRIBUTE_FLOATS => {
                    Self::Floats(raw::array(attribute.numbers, attribute.count))
                }
                _ => Self::Absent,
            }
        }
    }

    /// The C struct, which points into `name` and the value.
    #[doc(hidden)]
    pub fn to_raw(self, name: &str) -> PlugbayAttribute {
        let mut out = PlugbayAttribute { name: name.into(), ..Growable::EMPTY };
        match self {
            Self::Absent => {}
            Self::Int(value) => (out.kind, out.integer) = (raw::PLUGBAY_ATTRIBUTE_INT, value),
            Self::Float(value) => (out.kind, out.number) = (raw::PLUGBAY_ATTRIBUTE_FLOAT, value),
            Self::String(value) => {
                (out.kind, out.string) = (raw::PLUGBAY_ATTRIBUTE_STRING, PlugbayStr::new(value))
            }
            Self::Ints(values) => {
                (out.kind, out.integers, out.count) =
                    (raw::PLUGBAY_ATTRIBUTE_INTS, values.as_ptr(), values.len() as u64);
            }
            Self::Floats(values) => {
                (out.kind, out.numbers, out.count) =
                    (raw::PLUGBAY_ATTRIBUTE_FLOATS, values.as_ptr(), values.len() as u64);
            }
        }
        out
    }
}
