//! Keeps in `float32` the values between nodes that 16-bit floats would spoil.
//!
//! `choice` says which nodes are computed in `float32`. Such a node reads what another made before
//! that was rounded, and its own result is rounded only for the readers that are left in 16 bits.

mod choice;

use std::collections::HashMap;

use smallvec::{SmallVec, smallvec};

pub(crate) use self::choice::Norms;
use super::Target;
use crate::ir::{dtype_from_onnx, dtype_to_onnx};
use crate::ops::{Facts, Node, Numerics, Op, Program, Role, Type, Value, builtin, is_half};
use crate::{DType, Result};

/// Widens the spelled-out norms, the steps of each lowered op, and whatever `device` would widen
/// one node at a time. Says whether it changed anything.
pub(crate) fn widen_runs(program: &mut Program, device: &Target) -> Result<bool> {
    if !may_hold_halves(program) {
        return Ok(false);
    }
    let chosen = choice::for_device(program, device)?;
    rewrite(program, &chosen, device)
}

/// Widens only the spelled-out norms, and only with ONNX's own ops, for a tape or a trace.
pub(crate) fn widen_norms(program: &mut Program, cpu: &Target) -> Result<bool> {
    if !may_hold_halves(program) {
        return Ok(false);
    }
    for index in 0..program.nodes.len() {
        if let Node { op, inputs, .. } = &program.nodes[index]
            && op.is("CastLike")
            && let Some(to) = inputs[1].and_then(|like| dtype(program, like))
        {
            let node = &mut program.nodes[index];
            node.op = cast(to)?;
            node.inputs.truncate(1);
        }
    }
    let chosen = choice::for_any_device(program);
    rewrite(program, &chosen, cpu)
}

fn dtype(program: &Program, value: Value) -> Option<DType> {
    program.facts(value).ty.as_ref().map(|ty| ty.dtype)
}

/// Whether a value is a 16-bit float, or a tensor whose type only a run shows.
fn may_be_half(program: &Program, value: Value) -> bool {
    dtype(program, value).map_or(program.facts(value).container.is_none(), is_half)
}

fn cast_to(node: &Node) -> Option<DType> {
    node.op.is("Cast").then(|| dtype_from_onnx(node.op.int("to")).ok())?
}

fn may_hold_halves(program: &Program) -> bool {
    program.values.iter().any(|facts| facts.ty.as_ref().is_some_and(|ty| is_half(ty.dtype)))
        || program.inputs.iter().any(|&input| may_be_half(program, input))
        || program.nodes.iter().any(|node| cast_to(node).is_some_and(is_half))
}

/// The inputs whose type is that of the arithmetic.
fn data(node: &Node) -> impl Iterator<Item = Value> {
    let count = if node.op.is("CastLike") { 1 } else { node.inputs.len() };
    let inputs = node.inputs[..count].iter().enumerate();
    inputs.filter(|(index, _)| node.op.definition.role(*index) == Role::Data).filter_map(|it| *it.1)
}

struct Rewriter<'a> {
    program: &'a mut Program,
    device: &'a Target,
    /// The `float32` value that stands for each 16-bit one.
    wide: HashMap<Value, Value>,
    /// For a value of unknown type, one of that type which is computed anyway.
    like: HashMap<Value, Value>,
    /// The value that takes the place of a Cast to `float32`.
    replaced: HashMap<Value, Value>,
    /// How many readers each of the given values has left.
    reads: Vec<usize>,
    origins: SmallVec<[usize; 1]>,
}

fn rewrite(program: &mut Program, chosen: &[bool], device: &Target) -> Result<bool> {
    if !chosen.contains(&true) {
        return Ok(false);
    }
    let (reads, nodes) = (program.uses(), std::mem::take(&mut program.nodes));
    let (wide, like, replaced, origins) = Default::default();
    let mut rewriter = Rewriter { program, device, wide, like, replaced, reads, origins };
    for (node, &is_chosen) in nodes.into_iter().zip(chosen) {
        rewriter.add(node, is_chosen)?;
    }
    let replaced = rewriter.replaced;
    program.outputs.iter_mut().for_each(|value| *value = *replaced.get(value).unwrap_or(value));
    program.prune();
    Ok(true)
}

fn cast(to: DType) -> Result<Op> {
    Op::new(builtin("Cast"), &[("to", dtype_to_onnx(to).into())], 1)
}

impl Rewriter<'_> {
    fn add(&mut self, mut node: Node, is_chosen: bool) -> Result<()> {
        for input in node.inputs.iter_mut().flatten() {
            *input = *self.replaced.get(input).unwrap_or(input);
        }
        self.origins = node.origins.clone();
        match (node.inputs.first().copied().flatten(), node.outputs[0]) {
            (Some(x), y) if is_chosen && node.op.is("CastLike") => {
                let like = node.inputs[1].expect("CastLike has two inputs");
                // The node stays, for the readers that are left in 16 bits.
                self.reads.get_mut(like.0).into_iter().for_each(|reads| *reads += 1);
                let inputs = [*self.wide.get(&x).unwrap_or(&x), self.widened(like)?];
                let wide = self.single_like(y);
                self.push(node.op.clone(), &inputs, wide);
                self.wide.insert(y, wide);
            }
            (Some(x), y) if is_chosen && node.op.numerics() == Numerics::Casts => {
                match (cast_to(&node).is_some_and(is_half), dtype(self.program, x)) {
                    (true, Some(DType::F32)) => _ = self.wide.insert(y, x),
                    (true, _) => {
                        let wide = self.single_like(y);
                        self.push(cast(DType::F32)?, &[x], wide);
                        self.wide.insert(y, wide);
                    }
                    (false, Some(_)) if cast_to(&node) == Some(DType::F32) => {
                        let wide = self.widened(x)?;
                        self.replaced.insert(y, wide);
                    }
                    (false, _) => node.inputs[0] = Some(self.widened(x)?),
                }
            }
            _ if is_chosen => return self.add_widened(node),
            // Nothing need be rounded to learn its shape.
            (Some(x), _) if node.op.is("Shape") || node.op.is("Size") => {
                node.inputs[0] = Some(*self.wide.get(&x).unwrap_or(&x));
            }
            _ => {}
        }
        self.program.nodes.push(node);
        Ok(())
    }

    fn add_widened(&mut self, mut node: Node) -> Result<()> {
        let first = data(&node).next().expect("a chosen node has data");
        let like = *self.like.get(&first).unwrap_or(&first);
        if self.program.types(&node.outputs).is_none() {
            self.reads.get_mut(like.0).into_iter().for_each(|reads| *reads += 1);
        }
        for (index, input) in node.inputs.iter_mut().enumerate() {
            if let Some(input) =
                input.as_mut().filter(|_| node.op.definition.role(index) == Role::Data)
                && may_be_half(self.program, *input)
            {
                *input = self.widened(*input)?;
            }
        }
        if node.op.definition.fixed_output {
            self.program.nodes.push(node);
            return Ok(());
        }
        let narrow = node.outputs.clone();
        node.outputs = narrow.iter().map(|&output| self.single_like(output)).collect();
        let pairs = narrow.into_iter().zip(node.outputs.clone());
        self.program.nodes.push(node);
        for (narrow, wide) in pairs {
            self.wide.insert(narrow, wide);
            match dtype(self.program, narrow) {
                Some(dtype) => self.push(cast(dtype)?, &[wide], narrow),
                None => {
                    self.like.insert(narrow, like);
                    self.push(Op::new::<&str>(builtin("CastLike"), &[], 1)?, &[wide, like], narrow);
                }
            }
        }
        Ok(())
    }

    fn push(&mut self, op: Op, inputs: &[Value], output: Value) {
        let (inputs, origins) = (inputs.iter().copied().map(Some).collect(), self.origins.clone());
        self.program.nodes.push(Node { op, inputs, outputs: smallvec![output], origins });
    }

    /// A new value of `float32`, in the shape of `value`.
    fn single_like(&mut self, value: Value) -> Value {
        let Facts { ty, from_shapes, .. } = self.program.facts(value);
        let ty = ty.as_ref().map(|ty| Type { dtype: DType::F32, ..ty.clone() });
        self.program.values.push(Facts { ty, from_shapes: *from_shapes, ..Facts::default() });
        Value(self.program.values.len() - 1)
    }

    fn widened(&mut self, value: Value) -> Result<Value> {
        if !self.wide.contains_key(&value) {
            let (wide, op) = (self.single_like(value), cast(DType::F32)?);
            match self.program.facts(value) {
                Facts { constant: Some(array), .. } => {
                    let array = self.device.fold(&op, &[Some(array)])?.remove(0);
                    self.program.values[wide.0].constant = Some(array);
                }
                Facts { ty: Some(_), .. } => self.push(op, &[value], wide),
                _ => self.push(Op::widening()?, &[value], wide),
            }
            self.wide.insert(value, wide);
        }
        // A weight goes with its last reader, so that the two copies of a model never add up.
        if let Some(left) = self.reads.get_mut(value.0) {
            *left = left.saturating_sub(1);
            if *left == 0 {
                self.program.values[value.0].constant = None;
            }
        }
        Ok(self.wide[&value])
    }
}
