//! What the host knows about each op: its schema, its shape rule, how a kernel sees it, and how it
//! is written in terms of other ops.
//!
//! `families` holds that knowledge, one [`Definition`] for each op. The rest is what definitions
//! are written with.

mod catalog;
mod codes;
mod control;
mod custom;
mod definition;
mod downgrade;
mod families;
#[cfg(test)]
mod forms;
mod formula;
mod four_bit;
mod kind;
mod op;
mod opset;
mod part;
mod partial;
mod precision;
mod private_op;
mod program;
mod quantized_matrix;
mod site;

pub(crate) use catalog::{NEWEST_OPSET, builtin, find, find_named};
pub(crate) use codes::Codes;
pub(crate) use control::{
    Control, Flow, Layout as LoopLayout, Repeat, Sweep, common_length, integer, truth,
};
pub(crate) use custom::stated_type;
pub(crate) use definition::{
    Action, Arrange, Arrangement, Definition, Feed, Holding, Meaning, Rewrite, Role, Splice,
};
pub(crate) use downgrade::Standard;
pub(crate) use families::angle::atan2;
pub(crate) use families::attention::{flex_attention, form as attention};
pub(crate) use families::batch_norm::LARGEST_OFFSET;
pub(crate) use families::random::is_seeded;
pub(crate) use families::sequences::{check_length, index as sequence_index, part_lengths};
pub(crate) use families::transformer::rotate_halves;
pub(crate) use families::{convolving, fused_elementwise};
pub(crate) use op::Op;
pub(crate) use opset::TRACED_OPSET;
pub(crate) use precision::{Numerics, is_half};
pub(crate) use private_op::as_reshape;
pub(crate) use program::{Builder, Facts, Node, Program, Value, Values};
pub(crate) use quantized_matrix::QuantizedMatrix;
pub(crate) use site::{HostValue, Operand, Site, Type, Types};

pub(crate) use crate::ir::qualified_name;
