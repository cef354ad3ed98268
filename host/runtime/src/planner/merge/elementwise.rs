//! Makes one `plugbay.FusedElementwise` of each run of elementwise ops that has one result.

use std::collections::BTreeSet;

use smallvec::smallvec;

use super::{add, readers};
use crate::kernels::{Target, has_kernel};
use crate::ops::fused_elementwise::{MOST_INPUTS, MOST_STEPS, Step, of_steps};
use crate::ops::{Node, Numerics, Op, Program, Type, Value, builtin};
use crate::tensor::shape::UNKNOWN;
use crate::{Array, Result};

pub(super) fn merge(program: &mut Program, device: &Target) -> Result<()> {
    let kind = &device.queue().instance.kind;
    if device.registry().kernels(kind, "plugbay", "FusedElementwise").is_empty() {
        return Ok(());
    }
    for node in std::mem::take(&mut program.nodes) {
        let nodes = as_outer_product(program, device, &node)?.map_or_else(|| vec![node], Vec::from);
        program.nodes.extend(nodes);
    }
    let mut makers = vec![None; program.values.len()];
    for index in 0..program.nodes.len() {
        let node = &program.nodes[index];
        if is_step(program, node) && has_kernel(device, program, &fused(program, &[index].into())?)?
        {
            makers[node.outputs[0].0] = Some(index);
        }
    }
    let (readers, uses) = (readers(program), program.uses());
    for last in (0..program.nodes.len()).rev() {
        let y = program.nodes[last].outputs[0];
        if makers[y.0].take().is_none() {
            continue;
        }
        // The latest candidate comes first, so that all its readers have been decided.
        let (mut run, mut candidates) = (BTreeSet::new(), BTreeSet::from([last]));
        while let Some(index) = candidates.pop_last().filter(|_| run.len() < MOST_STEPS) {
            let node = &program.nodes[index];
            let x = node.outputs[0].0;
            let is_inner =
                uses[x] == readers[x].len() && readers[x].iter().all(|it| run.contains(it));
            if index != last && (!is_inner || is_costly_to_repeat(program, node, y)) {
                continue;
            }
            run.insert(index);
            if inputs(program, &run).len() > MOST_INPUTS {
                run.remove(&index);
                continue;
            }
            candidates.extend(node.inputs.iter().flatten().filter_map(|input| makers[input.0]));
        }
        let node = fused(program, &run)?;
        if run.len() > 1 && has_kernel(device, program, &node)? {
            run.iter().for_each(|&index| makers[program.nodes[index].outputs[0].0] = None);
            program.nodes[last] = node;
        }
    }
    program.prune();
    let mut ops = program.nodes.iter_mut().map(|node| &mut node.op);
    ops.try_for_each(|op| op.edit_bodies(|body| merge(body, device)))
}

/// A product of a column and a row, as that of positions and frequencies is, can join a run. It is a
/// sum that starts at 0, and so is never −0.
fn as_outer_product(
    program: &mut Program,
    device: &Target,
    node: &Node,
) -> Result<Option<[Node; 3]>> {
    let [Some(left), Some(right)] = node.inputs[..] else { return Ok(None) };
    let y = node.outputs[0];
    let is_product = node.op.is("MatMul") && !program.facts(y).from_shapes;
    let types = is_product.then(|| program.types(&[left, right, y])).flatten();
    let Some([mut column, row, ty]) = types.and_then(|it| <[Type; 3]>::try_from(it).ok()) else {
        return Ok(None);
    };
    let ([.., _, depth @ (1 | UNKNOWN)], [.., 1, _]) = (&mut column.shape[..], &row.shape[..])
    else {
        return Ok(None);
    };
    *depth = 1;
    // This refuses what is no column, which Mul might broadcast.
    let sizes = Array::vector([vec![0_i64; column.shape.len() - 1], vec![1]].concat());
    let (column, sizes) = (add(program, column, None), add(program, Type::of(&sizes), Some(sizes)));
    program.values[column.0].from_shapes = program.facts(left).from_shapes;
    let zero = Array::number(ty.dtype, 0.0)?;
    let (products, zero) = (add(program, ty, None), add(program, Type::of(&zero), Some(zero)));
    let step = |name, attributes: &[(&str, _)], inputs: [Value; 2], output| -> Result<Node> {
        let (op, inputs) = (Op::new(builtin(name), attributes, 1)?, inputs.map(Some).into());
        Ok(Node { op, inputs, outputs: smallvec![output], origins: node.origins.clone() })
    };
    let nodes = [
        step("Reshape", &[("allowzero", 0.into())], [left, sizes], column)?,
        step("Mul", &[], [column, right], products)?,
        step("Add", &[], [products, zero], y)?,
    ];
    let has_kernels =
        has_kernel(device, program, &nodes[1])? && has_kernel(device, program, &nodes[2])?;
    Ok(has_kernels.then_some(nodes))
}

fn is_step(program: &Program, node: &Node) -> bool {
    let facts = program.facts(node.outputs[0]);
    !facts.from_shapes
        && facts.ty.as_ref().is_some_and(|ty| Step::can_be(&node.op, ty.dtype))
        && program.operands(&node.inputs).is_some()
}

/// Whether the node's result is broadcast to `y`, and is more than an instruction or two to compute.
fn is_costly_to_repeat(program: &Program, node: &Node, y: Value) -> bool {
    let sizes = |x: Value| program.facts(x).ty.iter().flat_map(|ty| ty.shape.iter().rev().copied());
    let own = sizes(node.outputs[0]).chain(std::iter::repeat(1));
    node.op.numerics() == Numerics::Rounds
        && !["Add", "Sub", "Mul"].iter().any(|name| node.op.is(name))
        && sizes(y).zip(own).any(|(whole, own)| own == 1 && whole != 1)
}

/// What a run reads from outside it.
fn inputs(program: &Program, run: &BTreeSet<usize>) -> Vec<Value> {
    let nodes = || run.iter().map(|&index| &program.nodes[index]);
    let mut inputs = Vec::new();
    for &input in nodes().flat_map(|node| node.inputs.iter().flatten()) {
        if !inputs.contains(&input) && nodes().all(|node| node.outputs[0] != input) {
            inputs.push(input);
        }
    }
    inputs
}

fn fused(program: &Program, run: &BTreeSet<usize>) -> Result<Node> {
    let (inputs, nodes) = (inputs(program, run), || run.iter().map(|&it| &program.nodes[it]));
    let values: Vec<_> = inputs.iter().copied().chain(nodes().map(|it| it.outputs[0])).collect();
    let step = |node: &Node| {
        let number = |input: &Value| values.iter().position(|value| value == input);
        let operands = node.inputs.iter().flatten().filter_map(number).collect();
        let dtype = program.facts(node.outputs[0]).ty.as_ref()?.dtype;
        Some(Step { dtype, op: node.op.clone(), operands })
    };
    Ok(Node {
        op: of_steps(&Vec::from_iter(nodes().filter_map(step)))?,
        inputs: inputs.into_iter().map(Some).collect(),
        outputs: values.last().copied().into_iter().collect(),
        origins: nodes().flat_map(|node| node.origins.iter().copied()).collect(),
    })
}
