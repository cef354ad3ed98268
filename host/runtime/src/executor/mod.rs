//! Whole programs on one device: compiling one to an [`Executable`], and running that.
//!
//! The first run of a shape works out each step as it comes. When the shape returns, each straight
//! `stretch` of steps gets a `schedule`: its launches, with their memory placed in an `arena`. A
//! device that can record then gets to `replay` it. In `decoding` no shape returns, and the stretches
//! are of the steps that do not see the cache grow.

mod arena;
mod bodies;
mod compile;
pub(crate) mod control;
mod decoding;
mod executable;
mod frame;
mod prepacked;
mod replay;
mod schedule;
mod shape_cache;
mod step;
mod stretch;

pub(crate) use compile::{Use, compile};
pub(crate) use executable::Executable;
