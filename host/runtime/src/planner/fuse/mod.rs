//! Replaces runs of nodes with one op, where a kernel accepts that op. Every replacement is right
//! for all values of the sizes that are not known yet.

mod angles;
mod epilogue;
mod graph;
mod scaling;
mod spelled;

pub(super) use self::angles::take_as_atan2;
use self::graph::Links;
use crate::kernels::{Target, has_kernel, runs_on, widen_runs};
use crate::ops::{self, Node, Op, Program, Site, Value};
use crate::{Attribute, Result};

/// One op that does the work of a node and of `inner`, the nodes that lead only to it.
struct Match {
    op: &'static str,
    attributes: Vec<(&'static str, Attribute)>,
    inputs: Vec<Option<Value>>,
    inner: Vec<usize>,
}

pub(super) fn fuse(program: &mut Program, device: &Target) -> Result<()> {
    take_as_atan2(program)?;
    // What the device can fuse in 16 bits stays so. What is widened may then fuse in `float32`.
    fuse_patterns(program, device)?;
    if widen_runs(program, device)? {
        fuse_patterns(program, device)?;
    }
    Ok(())
}

fn fuse_patterns(program: &mut Program, device: &Target) -> Result<()> {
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
    device: &Target,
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
    // LogSoftmax is more exact than its spelling even when it is widened or decomposed. So is a
    // 16-bit Gelu, whose spelling has rounded constants.
    let is_half = |types: Vec<ops::Type>| ops::is_half(types[0].dtype);
    let is_better = node.op.is("LogSoftmax")
        || node.op.is("Gelu") && program.types(&node.outputs).is_some_and(is_half);
    let serves = if is_better { runs_on } else { has_kernel };
    if serves(device, program, &node)? {
        return Ok(Some(node));
    }
    if !has_kernel(device.cpu(), program, &node)? {
        return Ok(None);
    }
    for part in parts() {
        if runs_on(device, program, part)? {
            return Ok(None);
        }
    }
    Ok(Some(node))
}
