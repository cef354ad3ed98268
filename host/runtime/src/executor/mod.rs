//! Whole programs on one device: compiling one to an [`Executable`], and running that.

mod bodies;
mod compile;
pub(crate) mod control;
mod executable;
mod prepacked;

pub(crate) use compile::compile;
pub(crate) use executable::{Executable, ShapeConstants};
