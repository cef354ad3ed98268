//! One node on one device: choosing its kernel, binding that, arranging its arguments and calling it.
//!
//! `route` selects a kernel or a decomposition for a [`Target`]. A [`Binding`] is a kernel that has
//! been prepared for a node. An [`OpContext`] runs it, and does the views and copies around it.
//! In a [`DryRun`] it only lists the launches that it would make. What a [`Compiler`] makes of a whole
//! part of a program is bound and run as a kernel is.

mod append;
mod arrange;
mod binding;
mod cache;
mod channels_last;
mod compiler;
mod context;
mod datum;
mod dry_run;
mod fold;
mod joiner;
mod launch;
mod profiler;
mod remote;
mod retype;
mod route;
mod sequence;
mod splice;
mod synchronous;
mod target;
mod widening;

pub(crate) use binding::Binding;
pub(crate) use cache::Cache;
pub(crate) use channels_last::can_be_channels_last;
pub(crate) use compiler::{Compiler, Description, Graph, Part, as_kernel, lend_node, part_of};
pub(crate) use context::OpContext;
pub(crate) use datum::{Data, Datum, Source, Sources};
pub(crate) use dry_run::{CallFrame, DryRun, Launch, Log, WORDS};
pub(crate) use joiner::Joiner;
pub(crate) use launch::{Base, Callee};
pub(crate) use profiler::Profiler;
pub(crate) use remote::{RemoteModel, RemotePlan};
pub(crate) use retype::{arithmetic_inputs, retyped};
pub use route::Route;
pub(crate) use route::{
    Selection, choose, follows_strides, has_kernel, is_widened, refusal, rewritten, runs_on,
};
pub(crate) use synchronous::SYNCHRONOUS;
pub use synchronous::synchronous;
pub(crate) use target::{Dispatcher, Target};
pub(crate) use widening::{Norms, widen_norms, widen_runs};
