//! Tensors: shapes, strided layouts, and their data on the host or on a device.

mod array;
mod layout;
pub(crate) mod shape;
mod view;

pub use array::{Array, Element};
pub(crate) use layout::Layout;
pub(crate) use view::View;
