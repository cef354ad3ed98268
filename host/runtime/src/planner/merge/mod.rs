//! Saves launches by merging nodes, any number at a time. This comes after fusion and narrowing,
//! when types and weights are final.

mod elementwise;
mod masks;
mod products;

use crate::kernels::Target;
use crate::ops::{Facts, Node, Program, Type, Value};
use crate::{Array, Result};

pub(super) fn merge_launches(program: &mut Program, device: &Target) -> Result<()> {
    // A synchronous device pays next to nothing for a call.
    if device.queue().instance.has_streams() {
        masks::merge(program, device)?;
        // Not in bodies: those may share a weight, of which each would then have a copy.
        products::merge(program, device)?;
    }
    elementwise::merge(program, device)
}

/// The nodes that read each value, once for each use.
fn readers(program: &Program) -> Vec<Vec<usize>> {
    let mut readers = vec![Vec::new(); program.values.len()];
    for (index, Node { inputs, .. }) in program.nodes.iter().enumerate() {
        inputs.iter().flatten().for_each(|input| readers[input.0].push(index));
    }
    readers
}

fn add(program: &mut Program, ty: Type, constant: Option<Array>) -> Value {
    let from_shapes = constant.is_some();
    program.values.push(Facts { ty: Some(ty), constant, from_shapes, ..Facts::default() });
    Value(program.values.len() - 1)
}
