//! Routing ops to kernels, and running them.
//!
//! `route` decides how a node will run on a device. `assemble` turns a program into a [`Routine`]
//! of bound kernels, views and copies. The planner does that for a model, and `eager` for one op.

mod arrange;
mod assemble;
mod binding;
mod control;
mod datum;
mod eager;
mod handles;
mod launch;
mod postpone;
mod route;
mod route_cache;
mod routine;
mod runner;
mod sequence;

pub(crate) use assemble::assemble;
pub(crate) use datum::{Datum, Source};
pub use handles::{Device, Tensor};
pub use route::Route;
pub(crate) use route::{has_kernel, rewritten, runs_on};
pub(crate) use routine::{Context, Memo, Routine};
pub(crate) use runner::Runner;
