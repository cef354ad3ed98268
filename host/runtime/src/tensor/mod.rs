//! Tensors: shapes, strided layouts, and their data on the host or on a device.

mod array;
pub(crate) mod shape;

pub use array::{Array, Element};
