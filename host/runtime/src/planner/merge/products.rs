//! Makes one product of those that share an input, as Q, K and V do, by joining their weights. Each
//! result is then a view of some columns.

use std::collections::HashMap;

use smallvec::smallvec;

use super::{add, readers};
use crate::kernels::{Target, follows_strides, has_kernel};
use crate::ops::{Action, Node, Op, Program, Type, Value, builtin};
use crate::{Array, Result};

/// Joined results are all in memory at once, where each might have gone before the next was made.
const MOST_JOINED: usize = 4;

pub(super) fn merge(program: &mut Program, device: &Target) -> Result<()> {
    let (readers, uses) = (readers(program), program.uses());
    let mut replaced = HashMap::new();
    for sharing in readers.iter().filter(|readers| readers.len() > 1) {
        let mut groups = Vec::<Vec<usize>>::new();
        for &index in sharing {
            let node = &program.nodes[index];
            let is_own = |weight: &Value| uses[weight.0] == 1;
            if column_axes(program, node).is_none()
                || !node.inputs[1..].iter().flatten().all(is_own)
                || !is_read_in_place(program, device, (&readers, &uses), node.outputs[0])?
            {
                continue;
            }
            let mut open = groups.iter_mut().rev().take(8).filter(|it| it.len() < MOST_JOINED);
            match open.find(|it| are_alike(program, &program.nodes[it[0]], node)) {
                Some(group) => group.push(index),
                None => groups.push(vec![index]),
            }
        }
        for group in groups.into_iter().filter(|group| group.len() > 1) {
            if let Some(nodes) = joined(program, device, &group)? {
                replaced.extend(group.iter().map(|&index| (index, Vec::new())));
                replaced.insert(group[0], nodes);
            }
        }
    }
    let nodes = std::mem::take(&mut program.nodes).into_iter().enumerate();
    let replace = |(index, node)| replaced.remove(&index).unwrap_or_else(|| vec![node]);
    program.nodes = nodes.flat_map(replace).collect();
    Ok(())
}

fn weight(program: &Program, input: Option<Value>) -> Option<&Array> {
    program.facts(input?).constant.as_ref()
}

/// If the node multiplies a variable by constants, the axis of each of those that counts columns.
fn column_axes(program: &Program, node: &Node) -> Option<&'static [usize]> {
    let axes: &[usize] = match (&*node.op.definition.domain, &*node.op.definition.name) {
        ("", "MatMul") | ("plugbay", "FusedMatMul") => &[1, 0],
        ("plugbay", "PackedMatMul") => &[0; 4],
        _ => return None,
    };
    let facts = program.facts(node.outputs[0]);
    let mut rest = node.inputs[1..].iter().enumerate().filter(|(_, input)| input.is_some());
    let fits = facts.ty.is_some()
        && !facts.from_shapes
        && rest.all(|(index, &input)| index < axes.len() && weight(program, input).is_some())
        && (axes[0] == 0 || weight(program, node.inputs[1])?.shape().len() == 2);
    fits.then_some(axes)
}

fn are_alike(program: &Program, first: &Node, second: &Node) -> bool {
    let dtypes = |node: &Node| {
        let dtype = |index| Some(weight(program, *node.inputs.get(index)?)?.dtype());
        [1, 2, 3, 4].map(dtype)
    };
    first.inputs[0] == second.inputs[0]
        && first.op.definition.name == second.op.definition.name
        && first.op.attributes == second.op.attributes
        && dtypes(first) == dtypes(second)
}

/// Whether no reader would need a copy of `y`, were there gaps between its rows.
fn is_read_in_place(
    program: &Program,
    device: &Target,
    (readers, uses): (&[Vec<usize>], &[usize]),
    y: Value,
) -> Result<bool> {
    let mut views = vec![y];
    while let Some(view) = views.pop() {
        if uses[view.0] != readers[view.0].len() {
            return Ok(false);
        }
        for reader in readers[view.0].iter().map(|&index| &program.nodes[index]) {
            match reader.op.definition.action {
                Action::Reshape | Action::View(_) if reader.inputs[0] == Some(view) => {
                    views.extend(&reader.outputs);
                }
                Action::Reshape | Action::View(_) | Action::Describe(_) => {}
                Action::Concat | Action::Splice(_) => {}
                _ if follows_strides(device, program, reader)? => {}
                _ => return Ok(false),
            }
        }
    }
    Ok(true)
}

/// The one product and the Split that do the work of `group`, if the device has a kernel for that.
fn joined(program: &mut Program, device: &Target, group: &[usize]) -> Result<Option<Vec<Node>>> {
    let parts: Vec<_> = group.iter().map(|&index| program.nodes[index].clone()).collect();
    let outputs: Vec<_> = parts.iter().map(|part| part.outputs[0]).collect();
    let (Some(mut types), Some(axes)) = (program.types(&outputs), column_axes(program, &parts[0]))
    else {
        return Ok(None);
    };
    let last = types[0].shape.len() - 1;
    let widths: Vec<_> = types.iter().map(|ty| ty.shape[last]).collect();
    types[0].shape[last] = widths.iter().sum();
    if device.copy_kernel(types[0].dtype, last + 1)?.is_none() {
        return Ok(None);
    }

    let mut product = Node {
        outputs: smallvec![add(program, types.swap_remove(0), None)],
        origins: parts.iter().flat_map(|part| part.origins.iter().copied()).collect(),
        ..parts[0].clone()
    };
    let weights = || (1..parts[0].inputs.len()).filter(|&it| parts[0].inputs[it].is_some());
    for index in weights() {
        let pieces = parts.iter().filter_map(|part| weight(program, part.inputs[index]));
        let (mut types, axis) = (Vec::from_iter(pieces.map(Type::of)), axes[index - 1]);
        types[0].shape[axis] = types.iter().map(|ty| ty.shape[axis]).sum();
        product.inputs[index] = Some(add(program, types.swap_remove(0), None));
    }
    if !has_kernel(device, program, &product)? {
        return Ok(None);
    }
    for index in weights() {
        // Each piece goes now, so that the two copies of a model never add up.
        let pieces = parts.iter().filter_map(|part| part.inputs[index]);
        let pieces: Vec<_> = pieces.map(|it| program.values[it.0].constant.take()).collect();
        let concat = Op::new(builtin("Concat"), &[("axis", (axes[index - 1] as i64).into())], 1)?;
        let whole = device.fold(&concat, &Vec::from_iter(pieces.iter().map(Option::as_ref)))?.pop();
        let facts = &mut program.values[product.inputs[index].expect("it was added above").0];
        (facts.constant, facts.from_shapes) = (whole, true);
    }
    let widths = Array::vector(widths);
    let split = Node {
        op: Op::new(builtin("Split"), &[("axis", (-1).into())], outputs.len())?,
        inputs: vec![Some(product.outputs[0]), Some(add(program, Type::of(&widths), Some(widths)))],
        outputs: outputs.into(),
        origins: product.origins.clone(),
    };
    Ok(Some(vec![product, split]))
}
