//! Writes out the ops that hold products, where the device can take only those in 16 bits.

use std::collections::HashMap;

use super::choice::{any_node, has_kernel_in, multiplies};
use super::survey::has_epilogue;
use crate::kernels::{Target, retyped, rewritten};
use crate::ops::{Node, Program, Value};
use crate::{DType, Result};

/// Replaces each such node with its decomposition, whose steps then get a precision each.
pub(super) fn expose(program: &mut Program, device: &Target, half: DType) -> Result<()> {
    let mut replaced: HashMap<Value, Value> = HashMap::new();
    for mut node in std::mem::take(&mut program.nodes) {
        node.inputs.iter_mut().flatten().for_each(|x| *x = *replaced.get(x).unwrap_or(x));
        node.op.edit_bodies(|body| expose(body, device, half))?;
        let Some(parts) = parts(program, &node, device, half)? else {
            program.nodes.push(node);
            continue;
        };
        let mut values: Vec<_> =
            (0..parts.values.len()).map(|at| Value(program.values.len() + at)).collect();
        program.values.extend(parts.values);
        for (input, &given) in parts.inputs.iter().zip(node.inputs.iter().flatten()) {
            program.values[values[input.0].0].constant = None;
            values[input.0] = given;
        }
        for mut part in parts.nodes {
            part.inputs
                .iter_mut()
                .flatten()
                .chain(&mut part.outputs)
                .for_each(|x| *x = values[x.0]);
            program.nodes.push(Node { origins: node.origins.clone(), ..part });
        }
        replaced
            .extend(node.outputs.iter().zip(&parts.outputs).map(|(&y, own)| (y, values[own.0])));
    }
    program.outputs.iter_mut().for_each(|y| *y = *replaced.get(y).unwrap_or(y));
    program.prune();
    Ok(())
}

fn parts(program: &Program, node: &Node, device: &Target, half: DType) -> Result<Option<Program>> {
    let definition = &node.op.definition;
    let Some(decompose) = definition.decompose.filter(|_| multiplies(node)) else {
        return Ok(None);
    };
    // The device's own kernel for a whole op is better than 16 bits for a part. An epilogue is not.
    if program.facts(node.outputs[0]).from_shapes
        || retyped(program, node, half).is_none()
        || has_kernel_in(device, program, node, half)?
        || !has_epilogue(node) && has_kernel_in(device, program, node, DType::F32)?
    {
        return Ok(None);
    }
    let Some(mut parts) = rewritten(device, program, node, decompose)? else { return Ok(None) };
    expose(&mut parts, device, half)?;
    let is_taken = |parts: &Program, part: &Node| {
        Ok(multiplies(part) && has_kernel_in(device, parts, part, half)?)
    };
    Ok(any_node(&parts, &is_taken)?.then_some(parts))
}
