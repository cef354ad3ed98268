//! Replaces runs of nodes with one op, where a kernel accepts that op. Every replacement is right
//! for all values of the sizes that are not known yet.

mod epilogue;
mod graph;
mod scaling;
mod spelled;

use self::graph::Links;
use crate::dispatch::{has_kernel, runs_on};
use crate::ops::{self, Node, Op, Program, Site, Value};
use crate::{Attribute, Device, Result};

/// One op that does the work of a node and of `inner`, the nodes that lead only to it.
struct Match {
    op: &'static str,
    attributes: Vec<(&'static str, Attribute)>,
    inputs: Vec<Option<Value>>,
    inner: Vec<usize>,
}

pub(super) fn fuse(program: &mut Program, device: &Device) -> Result<()> {
    scaling::fold_into_convolutions(program, device)?;
    // Activations first, so that a product can take them in.
    for pattern in [spelled::gelu, spelled::layer_norm, spelled::log_softmax, epilogue::epilogue] {
        let links = Links::of(program);
        for index in 0..program.nodes.len() {
            let last = &program.nodes[index];
            let candidate = !program.facts(last.outputs[0]).from_shapes;
            let Some(found) = candidate.then(|| pattern(&links.over(program), last)).flatten()
            else {
                continue;
            };
            if let Some(node) = replacement(program, last, found, device)? {
                program.nodes[index] = node;
            }
        }
        program.prune();
    }
    Ok(())
}

/// The fused node, if the device has a kernel for it; or if the CPU has, and would run all the parts.
fn replacement(
    program: &Program,
    last: &Node,
    found: Match,
    device: &Device,
) -> Result<Option<Node>> {
    let parts = || found.inner.iter().map(|&index| &program.nodes[index]).chain([last]);
    let op = Op::new(ops::builtin(found.op), &found.attributes, 1)?;
    let fits = program
        .operands(&found.inputs)
        .is_some_and(|inputs| (op.definition.infer)(&Site { op: &op, inputs: &inputs }).is_ok());
    let origins = parts().flat_map(|part| part.origins.iter().copied()).collect();
    let node = Node { op, inputs: found.inputs.clone(), outputs: last.outputs.clone(), origins };
    if !fits {
        return Ok(None);
    }
    // LogSoftmax is more exact than its spelling even when it is widened or decomposed.
    let serves = if node.op.is("LogSoftmax") { runs_on } else { has_kernel };
    if serves(device, program, &node)? {
        return Ok(Some(node));
    }
    for part in parts() {
        if runs_on(device, program, part)? {
            return Ok(None);
        }
    }
    Ok(has_kernel(device.cpu(), program, &node)?.then_some(node))
}
