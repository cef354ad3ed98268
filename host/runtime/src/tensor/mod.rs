//! Tensors: shapes, strided layouts, and their data on the host or on a device.

mod array;
pub(crate) mod four_bit;
mod layout;
mod pages;
mod pending;
pub(crate) mod shape;
mod view;

pub use array::{Array, Element};
pub(crate) use layout::Layout;
pub(crate) use pages::{Arena, Pages};
pub(crate) use pending::{Batch, Identity};
pub(crate) use view::View;
