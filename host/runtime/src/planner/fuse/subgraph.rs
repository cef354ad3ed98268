//! A replacement of several nodes: one op, with the views that bring it its inputs.

use std::mem;

use smallvec::SmallVec;

use super::Replacement;
use super::matcher::Match;
use crate::kernels::{Target, has_kernel, is_widened, runs_on};
use crate::ops::{Builder, Node, Numerics, Op, Program, Value, is_half};
use crate::{Array, DType, Result};

/// What makes a subgraph worth using.
#[derive(Clone, Copy)]
pub(super) enum Need {
    Nothing,
    /// The device has a kernel for its node of this op; or the CPU has, and would run all the match.
    Kernel(&'static str),
    /// The match would fall back, and the device can run the subgraph's products.
    LessFallback,
    /// The device runs all of it.
    NoFallback,
}

/// Adds the nodes, and gives the result of the last.
type Write = Box<dyn FnOnce(&mut Builder<'_>) -> Result<Value>>;

pub(super) struct Subgraph {
    need: Need,
    write: Write,
    /// The model's nodes outside the match whose work it also does.
    absorbed: Vec<usize>,
}

impl From<Subgraph> for Replacement {
    fn from(subgraph: Subgraph) -> Self {
        Self::Subgraph(subgraph)
    }
}

impl Subgraph {
    pub(super) fn new(
        need: Need,
        write: impl FnOnce(&mut Builder<'_>) -> Result<Value> + 'static,
    ) -> Self {
        Self { need, write: Box::new(write), absorbed: Vec::new() }
    }

    /// It also does the work of the nodes that make these values.
    pub(super) fn absorbing(self, found: &Match<'_>, values: Vec<Value>) -> Self {
        let makers = values.into_iter().filter_map(|value| found.maker(value));
        Self { absorbed: makers.flat_map(|node| node.origins.clone()).collect(), ..self }
    }

    /// The nodes that do the work of `parts`, or none if they do not serve.
    pub(super) fn nodes(
        self,
        program: &mut Program,
        parts: &[usize],
        device: &Target,
    ) -> Result<Vec<Node>> {
        let parts: Vec<_> = parts.iter().map(|&index| program.nodes[index].clone()).collect();
        let last = parts.last().expect("a match has a node");
        let is_wanted = match self.need {
            Need::Nothing => true,
            Need::Kernel(_) | Need::NoFallback => !program.facts(last.outputs[0]).from_shapes,
            Need::LessFallback => !runs_on(device, program, last)?,
        };
        if !is_wanted {
            return Ok(Vec::new());
        }
        let fold = |op: &Op, inputs: &[Option<&Array>]| device.fold(op, inputs);
        let (mut builder, given) = (Builder::new(&fold), program.values.len());
        (builder.program.values, builder.origins) =
            (mem::take(&mut program.values), last.origins.clone());
        let written = (self.write)(&mut builder);
        let mut nodes;
        Program { values: program.values, nodes, .. } = builder.program;
        // An op refuses the types that it does not take, and the match then stays as it is.
        let ends_well = |y| nodes.last().is_some_and(|node| node.outputs[..] == [y]);
        if !written.is_ok_and(ends_well) || !serves(self.need, program, &nodes, &parts, device)? {
            program.values.truncate(given);
            return Ok(Vec::new());
        }
        let does_the_work = |node: &&mut Node| match self.need {
            Need::Kernel(op) => node.op.to_string() == op,
            need => matches!(need, Need::NoFallback),
        };
        let origins = parts.iter().flat_map(|part| part.origins.iter().copied());
        let origins: SmallVec<_> = origins.chain(self.absorbed).collect();
        nodes.iter_mut().filter(does_the_work).for_each(|node| node.origins = origins.clone());
        nodes.last_mut().into_iter().for_each(|node| node.outputs = last.outputs.clone());
        Ok(nodes)
    }
}

fn serves(
    need: Need,
    program: &Program,
    nodes: &[Node],
    parts: &[Node],
    device: &Target,
) -> Result<bool> {
    let running = |nodes: &mut dyn Iterator<Item = &Node>| -> Result<Vec<bool>> {
        nodes.map(|node| runs_on(device, program, node)).collect()
    };
    match need {
        Need::Nothing => Ok(true),
        Need::NoFallback => Ok(!running(&mut nodes.iter())?.contains(&false)),
        Need::LessFallback => {
            let mut products = nodes.iter().filter(|it| it.op.numerics() == Numerics::Multiplies);
            Ok(running(&mut products)?.contains(&true))
        }
        Need::Kernel(op) => {
            let Some(node) = nodes.iter().find(|node| node.op.to_string() == op) else {
                return Ok(false);
            };
            if reaches_kernel(device, program, node)? {
                // What ran wholly on the device must not come to need the CPU for a view.
                return Ok(!running(&mut nodes.iter())?.contains(&false)
                    || running(&mut parts.iter())?.contains(&false));
            }
            Ok(reaches_kernel(device.cpu(), program, node)?
                && !running(&mut parts.iter())?.contains(&true))
        }
    }
}

/// Whether the device has a kernel for the node, as it is or once it has been widened.
fn reaches_kernel(device: &Target, program: &Program, node: &Node) -> Result<bool> {
    if has_kernel(device, program, node)? {
        return Ok(true);
    }
    let (mut wide, _) = program.isolate(node);
    let mut is_narrow = false;
    for facts in &mut wide.values {
        if let Some(ty) = facts.ty.as_mut().filter(|ty| is_half(ty.dtype)) {
            (ty.dtype, facts.constant, is_narrow) = (DType::F32, None, true);
        }
    }
    Ok(is_narrow
        && has_kernel(device, &wide, &wide.nodes[0])?
        && is_widened(device, program, node)?)
}
