//! Routing ops to kernels, and running them.
//!
//! `route` decides how a node will run on a device. `assemble` turns a program into a [`Routine`]
//! of bound kernels, views and copies. The planner does that for a model, and `eager` for one op.
//! On its way there, an eager op passes through the thread's [`Scope`] of tapes and traces, and
//! through any [`Wrapper`].

mod arrange;
mod assemble;
mod binding;
mod control;
mod datum;
mod eager;
mod expansion;
mod handles;
mod intercept;
mod joiner;
mod launch;
mod placement;
mod postpone;
mod prepacked;
mod route;
mod route_cache;
mod routine;
mod runner;
mod script;
mod sequence;
mod tensor;
mod thread;
mod unroll;
mod widening;
mod wrapper;

pub(crate) use assemble::assemble;
pub(crate) use datum::{Datum, Source};
pub use handles::Device;
pub(crate) use handles::Tenancy;
pub(crate) use intercept::{Interceptor, Link, Operation, Origin, Scope};
pub use placement::Placement;
pub(crate) use placement::device_for;
pub use route::Route;
pub(crate) use route::{has_kernel, rewritten, runs_on};
pub(crate) use routine::{Memo, Routine};
pub(crate) use runner::Runner;
pub(crate) use script::{Act, Line, Script};
pub use tensor::Tensor;
pub(crate) use tensor::Tensors;
pub use thread::synchronous;
pub(crate) use thread::{Inheritance, Moment, Settings, cancellation, check_cancellation};
pub(crate) use widening::{widen_norms, widen_runs};
pub use wrapper::{Call, Wrapper};
