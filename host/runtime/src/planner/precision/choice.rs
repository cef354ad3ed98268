//! Decides which nodes compute in 16 bits, from what they need and what the device has.
//!
//! Products do, and so does what the device has no `float32` kernel for. Any other node follows its
//! inputs, so that a cast stands only where the type has a reason to change.

use super::demand::rounds;
use super::logits::{Logit, switch_of};
use super::survey::{Holder, Need, Survey, dtype, is_arithmetic, is_single, read};
use crate::kernels::{Target, arithmetic_inputs, has_kernel, is_widened, retyped, runs_on};
use crate::ops::{Action, Builder, Facts, Node, Numerics, Op, Program, Type, Value};
use crate::tensor::shape::{Dims, UNKNOWN};
use crate::{Array, DType, Result};

/// A constant of this many bytes is a weight, which must not be held in both types.
const WEIGHT: usize = 1 << 14;

/// What a device offers for one model.
pub(super) struct Kernels<'a> {
    pub device: &'a Target,
    pub half: DType,
    /// It can cast both ways.
    casts: bool,
    /// The model has products, which the rest may follow; and the device takes one in 16 bits.
    has_products: bool,
    takes_products: bool,
}

/// Whether `test` holds for a node of the program or of a body.
pub(super) fn any_node(
    program: &Program,
    test: &impl Fn(&Program, &Node) -> Result<bool>,
) -> Result<bool> {
    for node in program.nodes.iter().filter(|node| !program.facts(node.outputs[0]).from_shapes) {
        if test(program, node)? {
            return Ok(true);
        }
        for body in Holder::of(node).into_iter().flat_map(|holder| holder.bodies) {
            if any_node(body, test)? {
                return Ok(true);
            }
        }
    }
    Ok(false)
}

/// Whether the device has a kernel for a node of `float32`, if it were of `dtype`.
pub(super) fn has_kernel_in(
    device: &Target,
    program: &Program,
    node: &Node,
    dtype: DType,
) -> Result<bool> {
    retyped(program, node, dtype)
        .map_or(Ok(false), |alone| has_kernel(device, &alone, &alone.nodes[0]))
}

pub(super) fn multiplies(node: &Node) -> bool {
    node.op.numerics() == Numerics::Multiplies
}

impl<'a> Kernels<'a> {
    /// `None` if the device has nothing that would make 16 bits worth while.
    pub(super) fn find(program: &Program, device: &'a Target, half: DType) -> Result<Option<Self>> {
        let mut kernels =
            Self { device, half, casts: true, has_products: false, takes_products: false };
        let takes = |program: &Program, node: &Node| {
            Ok(multiplies(node) && kernels.runs_narrow(program, node)?)
        };
        let takes_products = any_node(program, &takes)?;
        let gains = |program: &Program, node: &Node| {
            Ok(has_kernel_in(device, program, node, half)?
                && (rounds(node) || !kernels.runs_wide(program, node)?))
        };
        if !takes_products && !any_node(program, &gains)? {
            return Ok(None);
        }
        kernels.takes_products = takes_products;
        kernels.has_products = any_node(program, &|_, node| Ok(multiplies(node)))?;
        for (from, to) in [(DType::F32, half), (half, DType::F32)] {
            let fold = |op: &Op, inputs: &[Option<&Array>]| device.fold(op, inputs);
            let (mut b, shape) = (Builder::new(&fold), Dims::from_elem(UNKNOWN, 2));
            let x = b.input(Facts { ty: Some(Type { dtype: from, shape }), ..Facts::default() });
            b.cast(x, to)?;
            kernels.casts &= has_kernel(device, &b.program, &b.program.nodes[0])?;
        }
        Ok(Some(kernels))
    }

    /// Whether it would run on the device in 16 bits, and not between casts.
    fn runs_narrow(&self, program: &Program, node: &Node) -> Result<bool> {
        if node.op.numerics() == Numerics::Opaque || program.facts(node.outputs[0]).from_shapes {
            return Ok(false);
        }
        let Some(alone) = retyped(program, node, self.half) else { return Ok(false) };
        let node = &alone.nodes[0];
        Ok(runs_on(self.device, &alone, node)? && !is_widened(self.device, &alone, node)?)
    }

    /// Whether it runs on the device as it is.
    fn runs_wide(&self, program: &Program, node: &Node) -> Result<bool> {
        match retyped(program, node, DType::F32) {
            Some(alone) => runs_on(self.device, &alone, &alone.nodes[0]),
            None => runs_on(self.device, program, node),
        }
    }
}

#[derive(Default)]
pub(super) struct Choice {
    /// For each node: whether it computes in 16 bits, and whether it would run on the device if not.
    pub nodes: Vec<bool>,
    pub runs_wide: Vec<bool>,
    /// For each value, whether it is made in 16 bits, or comes into a body so.
    pub values: Vec<bool>,
    /// For each node, whether it may compute in 16 bits if that saves a cast.
    is_free: Vec<bool>,
}

impl Survey {
    pub(super) fn choose(&mut self, program: &Program, kernels: &Kernels<'_>) -> Result<()> {
        self.choice.values = vec![false; program.values.len()];
        self.follow_inputs(program, kernels)?;
        self.follow_readers(program, kernels);
        Ok(())
    }

    fn follow_inputs(&mut self, program: &Program, kernels: &Kernels<'_>) -> Result<()> {
        let able = program.nodes.iter().map(|node| kernels.runs_narrow(program, node));
        let able = able.collect::<Result<Vec<_>>>()?;
        for (facts, readers) in program.values.iter().zip(&self.readers) {
            let is_wide = |&reader: &usize| !able[reader] || self.needs[reader] != Need::None;
            if facts.constant.as_ref().is_some_and(is_weight) && readers.iter().any(is_wide) {
                readers.iter().for_each(|&it| self.needs[it] = self.needs[it].max(Need::Accuracy));
            }
        }
        for (index, node) in program.nodes.iter().enumerate() {
            let runs_wide = kernels.runs_wide(program, node)?;
            let need = match self.needs[index] {
                Need::Range if kernels.half == DType::F16 => Need::Digits,
                Need::Range if multiplies(node) => Need::None,
                Need::Range | Need::Accuracy if runs_wide && kernels.casts => Need::Accuracy,
                Need::Range | Need::Accuracy => Need::None,
                need => need,
            };
            let data = || arithmetic_inputs(node).map(|input| input.1);
            let is_narrow = |x: Value| self.choice.values[x.0];
            let constant = |x: Value| program.facts(x).constant.as_ref();
            let variables = || data().filter(|&x| constant(x).is_none());
            let chosen = able[index]
                && match node.op.numerics() {
                    // Nothing is left to lose.
                    Numerics::Moves | Numerics::Selects if data().all(is_narrow) => true,
                    _ if need != Need::None => false,
                    _ if !runs_wide => true,
                    Numerics::Multiplies => true,
                    // A cache that comes in and goes out grows in place, and keeps its digits.
                    Numerics::Moves if self.is_output[node.outputs[0].0] => {
                        variables().next().is_some() && variables().all(is_narrow)
                    }
                    // A table of embeddings is a weight like any other.
                    Numerics::Moves if variables().next().is_none() => {
                        kernels.takes_products && data().filter_map(constant).any(is_weight)
                    }
                    Numerics::Rounds if !kernels.has_products => true,
                    _ => variables().any(is_narrow),
                };
            self.choice.nodes.push(chosen);
            self.choice.runs_wide.push(runs_wide);
            let is_cast = node.op.is("Cast") && is_single(program, node.outputs[0]);
            let is_host = program.facts(node.outputs[0]).from_shapes;
            self.choice.is_free.push(need == Need::None && (able[index] || is_cast && !is_host));
            let gives_narrow = chosen && !node.op.definition.fixed_output;
            node.outputs.iter().for_each(|y| self.choice.values[y.0] = gives_narrow);
            if let Some(holder) = Holder::of(node) {
                self.follow_into_bodies(program, index, &holder, kernels)?;
            }
        }
        Ok(())
    }

    /// What a loop carries stays in `float32`. Anything else passes in the type that it has.
    fn follow_into_bodies(
        &mut self,
        program: &Program,
        index: usize,
        holder: &Holder<'_>,
        kernels: &Kernels<'_>,
    ) -> Result<()> {
        let node = &program.nodes[index];
        let mut results: Vec<_> = node.outputs.iter().map(|&y| is_single(program, y)).collect();
        results.iter_mut().take(holder.carried).for_each(|is_narrow| *is_narrow = false);
        for (survey, &body) in self.bodies.get_mut(&index).into_iter().flatten().zip(&holder.bodies)
        {
            survey.choice.values = vec![false; body.values.len()];
            for (_, x, inner) in holder.passed(node).filter(|it| !holder.carries(it.2)) {
                survey.choice.values[body.inputs[inner].0] = self.choice.values[x.0];
            }
            survey.follow_inputs(body, kernels)?;
            for (is_narrow, y) in results.iter_mut().zip(holder.results(body)) {
                *is_narrow &= survey.choice.values[y.0];
            }
        }
        node.outputs
            .iter()
            .zip(results)
            .for_each(|(y, is_narrow)| self.choice.values[y.0] = is_narrow);
        Ok(())
    }

    /// Moves casts back past the nodes that round nothing, where no reader wants `float32`. Gives
    /// whether each value is then read only in 16 bits.
    fn follow_readers(&mut self, program: &Program, kernels: &Kernels<'_>) -> Vec<bool> {
        let mut only_narrow: Vec<_> = self.readers.iter().map(|it| !it.is_empty()).collect();
        program.outputs.iter().for_each(|y| only_narrow[y.0] = false);
        for (index, node) in program.nodes.iter().enumerate().rev() {
            if let Some(holder) = Holder::of(node) {
                let surveys = self.bodies.get_mut(&index).map_or(&mut [][..], Vec::as_mut_slice);
                let inside: Vec<_> = (surveys.iter_mut().zip(&holder.bodies))
                    .map(|(survey, body)| survey.follow_readers(body, kernels))
                    .collect();
                holder.controls(node).for_each(|x| only_narrow[x.0] = false);
                // A loop would cast what it captures in every turn.
                for (_, x, inner) in holder.passed(node) {
                    let is_lifted = holder.is_loop
                        && !holder.carries(inner)
                        && !program.facts(x).from_shapes
                        && inside[0][holder.bodies[0].inputs[inner].0];
                    let input = |body: &Program| body.inputs[inner].0;
                    if is_lifted {
                        surveys[0].choice.values[input(holder.bodies[0])] = true;
                    }
                    only_narrow[x.0] &= surveys[0].choice.values[input(holder.bodies[0])];
                }
                continue;
            }
            let is_constant = |x: Value| program.facts(x).constant.is_some();
            let saves = match node.op.definition.action {
                Action::Reshape => true,
                // A part of a large input is cheaper to cast than all of it.
                Action::View(_) => !node.op.is("Slice"),
                // A float may be a mask, which must first be brought into range.
                _ if node.op.is("Cast") => {
                    let is_term = self.logits[node.outputs[0].0] == Logit::Term;
                    (node.inputs[0].and_then(|x| dtype(program, x)))
                        .is_some_and(|from| from == kernels.half && !is_term || !from.is_float())
                }
                _ if switch_of(program, node).is_some() => true,
                // Each mask is brought into range alone, or two would end up no deeper than one.
                _ if node.op.is("Add") => self.magnitudes[node.outputs[0].0].masks > 1,
                _ => !rounds(node) && arithmetic_inputs(node).all(|(_, x)| is_constant(x)),
            };
            if saves && self.choice.is_free[index] && node.outputs.iter().all(|y| only_narrow[y.0])
            {
                self.choice.nodes[index] = true;
                node.outputs.iter().for_each(|y| self.choice.values[y.0] = true);
            }
            let is_narrow = self.choice.nodes[index] && !node.op.is("Cast");
            for (at, x) in read(node) {
                only_narrow[x.0] &= is_narrow && is_arithmetic(node, at);
            }
        }
        only_narrow
    }
}

fn is_weight(array: &Array) -> bool {
    array.size() >= WEIGHT
}
