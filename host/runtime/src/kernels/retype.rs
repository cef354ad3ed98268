//! A node of `float32` as it would be in another type, for asking a device about it.

use crate::DType;
use crate::ops::{Action, Facts, Node, Program, Role, Site, Type, Value};

/// The inputs whose elements the node reads in the type of its arithmetic, with their positions.
pub(crate) fn arithmetic_inputs(node: &Node) -> impl Iterator<Item = (usize, Value)> {
    let definition = &node.op.definition;
    let count = match definition.action {
        Action::Describe(_) => 0,
        Action::Reshape | Action::View(_) => 1,
        _ => node.inputs.len(),
    };
    let inputs = node.inputs.iter().take(count).enumerate();
    inputs
        .filter_map(|(at, input)| Some((at, (*input)?)))
        .filter(|it| definition.role(it.0) == Role::Data)
}

/// A program of that one node, with no constant data. `None` unless all its data is `float32`, and
/// its results follow that type or have a fixed one.
pub(crate) fn retyped(program: &Program, node: &Node, dtype: DType) -> Option<Program> {
    let definition = &node.op.definition;
    if definition.custom.is_some() || definition.control.is_some() {
        return None;
    }
    arithmetic_inputs(node).next()?;
    let (mut alone, _) = program.isolate(node);
    let node = alone.nodes[0].clone();
    let outputs = node.outputs.iter().copied().filter(|_| !definition.fixed_output);
    for value in arithmetic_inputs(&node).map(|input| input.1).chain(outputs) {
        let ty = alone.facts(value).ty.clone().filter(|ty| ty.dtype == DType::F32)?;
        alone.values[value.0] = Facts { ty: Some(Type { dtype, ..ty }), ..Facts::default() };
    }
    let site = Site { op: &node.op, inputs: &alone.operands(&node.inputs)? };
    let (inferred, wanted) = ((definition.infer)(&site).ok()?, alone.types(&node.outputs)?);
    let agree = inferred.iter().zip(&wanted).all(|(a, b)| a.dtype == b.dtype);
    (agree && inferred.len() >= wanted.len()).then_some(alone)
}
