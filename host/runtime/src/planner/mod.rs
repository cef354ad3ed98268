//! From a model as its file states it to a plan for one device.
//!
//! `import` upgrades, checks and folds the nodes; `partition` gives the device's compiler what it
//! takes, and `compiled` has those parts; `fuse` merges the runs of nodes that the device has one
//! kernel for; the executor routes and binds the rest; and `plan` runs the result.

mod compiled;
mod fuse;
mod import;
mod inputs;
mod merge;
mod op_by_op;
mod other_streams;
mod partition;
mod plan;
mod precision;
mod remote;

pub(crate) use compiled::{CACHE_OVERRIDE, export};
pub(crate) use import::{declared_type, import_for_compiler};
pub(crate) use inputs::check_positional;
pub(crate) use op_by_op::{declare_outputs, interpret_as_planned, interpret_as_written};
pub use plan::{NodePlan, Plan, PlanOptions};
pub use precision::Precision;
pub(crate) use remote::encode_report;
