//! From a model as its file states it to a plan for one device.
//!
//! `import` upgrades, checks and folds the nodes; `fuse` merges the runs of nodes that the device
//! has one kernel for; the dispatcher routes and binds the rest; and `plan` runs the result.

mod fuse;
mod import;
mod inputs;
mod plan;
mod replay;
mod shape_cache;

pub(crate) use import::declared_type;
pub(crate) use inputs::check_positional;
pub use plan::{NodePlan, Plan, PlanOptions};
pub(crate) use replay::{declare_outputs, script_as_planned, script_as_written};
