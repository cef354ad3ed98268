//! A graph that is replayed op by op, so that tapes, traces and wrappers see each one.

use std::sync::Arc;

use smallvec::SmallVec;

use super::thread::check_cancellation;
use super::unroll::unroll;
use super::{Device, Link, Origin, Scope, Tensor, Tensors};
use crate::ops::{Action, Flow, Node, Op, Program, Role, Site, Value};
use crate::{Array, Code, Error, Result};

#[derive(Clone)]
pub(crate) enum Act {
    Op(Op),
    /// An If or a loop, with its bodies.
    Control(Op, Arc<Flow<Script>>),
    /// Of the line's inputs, this many are the link's. The rest are the values of its outputs.
    Link(Arc<Link>, usize),
}

impl Act {
    pub(crate) fn of(op: &Op) -> Self {
        Self::labelled(op, &|_| None, false)
    }

    fn labelled(op: &Op, label: &dyn Fn(&Node) -> Option<Arc<str>>, as_planned: bool) -> Self {
        // A body that passes sequences around can only be run whole.
        let script =
            |body: &Program| match body.values.iter().any(|facts| facts.container.is_some()) {
                true => Err(Error::unimplemented("it holds a sequence")),
                false => Ok(Script::of(body, label, as_planned)),
            };
        match op.definition.control.as_ref().map(|control| control.flow.try_map(script)) {
            Some(Ok(flow)) => Self::Control(op.clone(), Arc::new(flow)),
            _ => Self::Op(op.clone()),
        }
    }

    pub(crate) fn op(&self) -> Option<&Op> {
        match self {
            Self::Op(op) | Self::Control(op, _) => Some(op),
            Self::Link(..) => None,
        }
    }
}

/// One step, on numbered values.
#[derive(Clone)]
pub(crate) struct Line {
    pub act: Act,
    pub inputs: Vec<Option<usize>>,
    pub outputs: Vec<usize>,
    /// It is arithmetic on shapes, which belongs on the CPU.
    pub from_shapes: bool,
    pub label: Option<Arc<str>>,
    /// As [`Origin::planned`].
    pub planned: Option<(Program, Vec<usize>)>,
}

impl Line {
    pub(crate) fn new(act: Act, inputs: Vec<Option<usize>>, outputs: Vec<usize>) -> Self {
        Self { act, inputs, outputs, from_shapes: false, label: None, planned: None }
    }
}

pub(crate) struct Script {
    /// For each value, if it is one.
    constants: Vec<Option<Array>>,
    inputs: Vec<usize>,
    /// Each with the values that nothing reads after it.
    lines: Vec<(Line, Vec<usize>)>,
    outputs: Vec<usize>,
}

impl Script {
    pub(crate) fn new(
        constants: Vec<Option<Array>>,
        inputs: Vec<usize>,
        lines: Vec<Line>,
        outputs: Vec<usize>,
    ) -> Self {
        let mut live = vec![false; constants.len()];
        outputs.iter().for_each(|&output| live[output] = true);
        let with_dead = |line: Line| {
            let touched = line.inputs.iter().flatten().chain(&line.outputs).copied();
            let dead =
                touched.filter(|&value| !std::mem::replace(&mut live[value], true)).collect();
            (line, dead)
        };
        let mut lines: Vec<_> = lines.into_iter().rev().map(with_dead).collect();
        lines.reverse();
        Self { constants, inputs, lines, outputs }
    }

    /// `as_planned` keeps what a plan would know of each node, for a wrapper that checks kernels.
    pub(crate) fn of(
        program: &Program,
        label: &dyn Fn(&Node) -> Option<Arc<str>>,
        as_planned: bool,
    ) -> Self {
        let numbers = |values: &[Value]| values.iter().map(|value| value.0).collect();
        let line = |node: &Node| Line {
            act: Act::labelled(&node.op, label, as_planned),
            inputs: node.inputs.iter().map(|input| input.map(|value| value.0)).collect(),
            outputs: numbers(&node.outputs),
            from_shapes: program.facts(node.outputs[0]).from_shapes,
            label: label(node),
            planned: as_planned.then(|| alone(program, node)),
        };
        Self::new(
            program.values.iter().map(|facts| facts.constant.clone()).collect(),
            numbers(&program.inputs),
            program.nodes.iter().map(line).collect(),
            numbers(&program.outputs),
        )
    }

    /// The size of its constants.
    pub(super) fn bytes(&self) -> usize {
        self.constants.iter().flatten().map(Array::size).sum()
    }

    /// Runs each line through `scope`. Lines with no label of their own take `label`.
    pub(crate) fn replay(
        &self,
        scope: &Scope,
        device: &Device,
        inputs: &[&Tensor],
        label: Option<&Arc<str>>,
    ) -> Result<Tensors> {
        let mut replay = Replay { script: self, scope, values: vec![None; self.constants.len()] };
        for (&value, &input) in self.inputs.iter().zip(inputs) {
            replay.values[value] = Some(input.clone());
        }
        for (line, dead) in &self.lines {
            check_cancellation()?;
            let outputs = replay.line(line, device, line.label.as_ref().or(label));
            let outputs = outputs.map_err(|error| match &line.label {
                Some(label) => error.context(label),
                None => error,
            })?;
            for (&value, output) in line.outputs.iter().zip(outputs) {
                replay.values[value] = Some(output);
            }
            dead.iter().for_each(|&value| replay.values[value] = None);
        }
        self.outputs.iter().map(|&value| replay.on(value, device)).collect()
    }
}

struct Replay<'a> {
    script: &'a Script,
    scope: &'a Scope,
    values: Vec<Option<Tensor>>,
}

impl Replay<'_> {
    /// A value wherever it is, or a constant on `device`.
    fn get(&self, value: usize, device: &Device) -> Result<Tensor> {
        match (&self.values[value], &self.script.constants[value]) {
            (Some(tensor), _) => Ok(tensor.clone()),
            (None, Some(array)) => self.scope.constant(device, array),
            _ => Err(Error::new(Code::Internal, "a value is used before it is defined")),
        }
    }

    fn on(&self, value: usize, device: &Device) -> Result<Tensor> {
        self.scope.copy(&self.get(value, device)?, device)
    }

    fn line(&self, line: &Line, device: &Device, label: Option<&Arc<str>>) -> Result<Tensors> {
        let (read, cpu) = (line.inputs.iter().flatten(), device.cpu());
        let op = match &line.act {
            Act::Control(_, flow) if !self.scope.traces() => {
                let inputs = line
                    .inputs
                    .iter()
                    .map(|input| input.map(|value| self.get(value, cpu)).transpose());
                return unroll(
                    flow,
                    self.scope,
                    device,
                    &inputs.collect::<Result<Vec<_>>>()?,
                    label,
                );
            }
            Act::Op(op) | Act::Control(op, _) => op,
            Act::Link(link, count) => {
                let mut inputs =
                    read.map(|&value| self.on(value, device)).collect::<Result<Vec<_>>>()?;
                let values = inputs.split_off(*count);
                return Ok(self
                    .scope
                    .link(link, &inputs.iter().collect::<Vec<_>>(), values)?
                    .into());
            }
        };
        if matches!(op.definition.action, Action::Container(_)) {
            return Err(Error::unimplemented(
                "a sequence whose length only a run shows cannot be taped, traced or verified; export the model with fixed sizes",
            ));
        }
        let mut variables = read.filter_map(|&value| self.values[value].as_ref());
        if let Action::Describe(describe) = op.definition.action
            && op.definition.pure
            && let [Some(only)] = line.inputs[..]
            && let Some(tensor) = &self.values[only]
            && let Some(array) = describe(&Site { op, inputs: &[Some(tensor.operand())] })?
        {
            return Ok([self.scope.constant(cpu, &array)?].into());
        }
        let on_host = line.from_shapes && variables.all(|tensor| tensor.is_on(cpu));
        let device = if on_host { cpu } else { device };
        let input = |(index, value): (usize, &Option<usize>)| {
            let fetch = |value| match op.definition.role(index) {
                Role::Host => self.get(value, cpu),
                _ => self.on(value, device),
            };
            value.map(fetch).transpose()
        };
        let inputs =
            line.inputs.iter().enumerate().map(input).collect::<Result<SmallVec<[_; 4]>>>()?;
        let inputs: SmallVec<[_; 4]> = inputs.iter().map(Option::as_ref).collect();
        self.scope.apply(device, op, &inputs, Origin { label, planned: line.planned.as_ref() })
    }
}

/// A program of one node, and which of the node's inputs are that program's.
pub(super) fn alone(program: &Program, node: &Node) -> (Program, Vec<usize>) {
    let (mut alone, mut variables) = (Program::default(), Vec::new());
    let mut add = |value: Value| {
        alone.values.push(program.facts(value).clone());
        Value(alone.values.len() - 1)
    };
    let inputs: Vec<_> = node.inputs.iter().map(|input| input.map(&mut add)).collect();
    let outputs: SmallVec<_> = node.outputs.iter().map(|&output| add(output)).collect();
    for (index, input) in inputs.iter().enumerate() {
        if let Some(value) = input.filter(|&value| alone.facts(value).constant.is_none()) {
            alone.inputs.push(value);
            variables.push(index);
        }
    }
    alone.outputs = outputs.to_vec();
    alone.nodes.push(Node { inputs, outputs, ..node.clone() });
    (alone, variables)
}
