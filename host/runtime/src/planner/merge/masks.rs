//! Gives attention a boolean mask in place of the bias of 0 and −∞ that an exporter makes of it, as
//! some do afresh in every layer.

use crate::Result;
use crate::kernels::{Target, has_kernel};
use crate::ops::attention::{BIAS, MASK, NAME};
use crate::ops::{Node, Program, Value};

pub(super) fn merge(program: &mut Program, device: &Target) -> Result<()> {
    let mut masks = vec![None; program.values.len()];
    for index in 0..program.nodes.len() {
        let node = &program.nodes[index];
        masks[node.outputs[0].0] = mask_behind(program, node);
        let input = |index: usize| node.inputs.get(index).copied().flatten();
        if node.op.to_string() != NAME
            || input(MASK).is_some()
            || node.op.float("mask_value") != f64::NEG_INFINITY
        {
            continue;
        }
        let Some(mask) = input(BIAS).and_then(|bias| masks[bias.0]) else { continue };
        let mut masked = node.clone();
        masked.inputs.resize(masked.inputs.len().max(MASK + 1), None);
        (masked.inputs[BIAS], masked.inputs[MASK]) = (None, Some(mask));
        if has_kernel(device, program, &masked)? {
            program.nodes[index] = masked;
        }
    }
    program.prune();
    Ok(())
}

/// The mask, if the node is `Where(mask, 0, −∞)` and has that one's shape.
fn mask_behind(program: &Program, node: &Node) -> Option<Value> {
    let [Some(mask), Some(seen), Some(hidden)] = node.inputs[..] else { return None };
    let number = |value| program.facts(value).constant.as_ref()?.only_number();
    let fits = node.op.is("Where")
        && program.facts(mask).ty.as_ref()?.shape.len() == 4
        && [number(seen)?, number(hidden)?] == [0.0, f64::NEG_INFINITY];
    fits.then_some(mask)
}
