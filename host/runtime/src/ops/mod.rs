//! What the host knows about each op: its schema, its shape rule, how a kernel sees it, and how it
//! is written in terms of other ops.
//!
//! `families` holds that knowledge, one [`Definition`] for each op. The rest is what definitions
//! are written with.

mod catalog;
mod custom;
mod definition;
mod families;
#[cfg(test)]
mod forms;
mod op;
mod program;
mod site;

pub(crate) use catalog::{NEWEST_OPSET, builtin, find, find_named, qualified_name};
pub(crate) use custom::stated_type;
pub(crate) use definition::{Action, Arrange, Arrangement, Definition, Feed, Rewrite, Role};
pub(crate) use op::Op;
pub(crate) use program::{Builder, Facts, Node, Program, Value, Values};
pub(crate) use site::{HostValue, Operand, Site, Type, Types};
