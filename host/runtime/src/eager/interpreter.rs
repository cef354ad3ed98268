//! Runs a program op by op, so that tapes, traces and wrappers see each one.

use std::sync::Arc;

use smallvec::SmallVec;

use super::{Device, GradientEdge, Origin, Scope, Tensor, Tensors};
use crate::executor::control;
use crate::kernels::part_of;
use crate::ops::{Action, Flow, Node, Program, Role, Site, Value};
use crate::plugin::check_cancellation;
use crate::{Array, Code, Error, Result};

/// What a trace knows of a node beyond its op.
#[derive(Clone, Default)]
pub(crate) struct Annotation {
    pub label: Option<Arc<str>>,
    /// The node is this edge, and its op means nothing. Its last inputs are its outputs' values.
    pub edge: Option<Arc<GradientEdge>>,
}

#[derive(Default)]
pub(crate) struct Interpreter {
    pub program: Program,
    /// By a node's origin, for a model.
    pub labels: Vec<Arc<str>>,
    /// For each node, for a trace.
    pub annotations: Vec<Annotation>,
    /// Each op comes with what a plan knows of its node, for a wrapper that checks kernels.
    pub is_planned: bool,
}

impl Interpreter {
    /// The size of its constants.
    pub(super) fn bytes(&self) -> usize {
        self.program.values.iter().flat_map(|facts| &facts.constant).map(Array::size).sum()
    }

    /// Runs each node through `scope`. Nodes with no label of their own take `label`.
    pub(crate) fn run(
        &self,
        scope: &Scope,
        device: &Device,
        inputs: &[&Tensor],
        label: Option<&Arc<str>>,
    ) -> Result<Vec<Tensor>> {
        let run = Run { interpreter: self, scope, device, label };
        run.program(&self.program, &self.annotations, inputs.iter().copied().cloned())
    }
}

/// One run, of the program or of a node's bodies.
#[derive(Clone, Copy)]
pub(super) struct Run<'a> {
    interpreter: &'a Interpreter,
    scope: &'a Scope,
    pub device: &'a Device,
    label: Option<&'a Arc<str>>,
}

/// The values so far of the program, or of a body.
struct Frame<'a> {
    program: &'a Program,
    scope: &'a Scope,
    tensors: Vec<Option<Tensor>>,
}

impl Frame<'_> {
    /// A value wherever it is, or a constant on `device`.
    fn get(&self, value: Value, device: &Device) -> Result<Tensor> {
        match (&self.tensors[value.0], &self.program.facts(value).constant) {
            (Some(tensor), _) => Ok(tensor.clone()),
            (None, Some(array)) => self.scope.constant(device, array),
            _ => Err(Error::new(Code::Internal, "a value is used before it is defined")),
        }
    }

    fn on(&self, value: Value, device: &Device) -> Result<Tensor> {
        self.scope.copy(&self.get(value, device)?, device)
    }
}

impl Run<'_> {
    pub(super) fn program(
        &self,
        program: &Program,
        annotations: &[Annotation],
        inputs: impl IntoIterator<Item = Tensor>,
    ) -> Result<Vec<Tensor>> {
        let tensors = vec![None; program.values.len()];
        let mut frame = Frame { program, scope: self.scope, tensors };
        for (value, input) in program.inputs.iter().zip(inputs) {
            frame.tensors[value.0] = Some(input);
        }
        let mut uses = program.uses();
        for (index, node) in program.nodes.iter().enumerate() {
            check_cancellation()?;
            let annotation = annotations.get(index);
            let part = part_of(&node.op).map(|part| Arc::from(part.name()));
            let label = (part.as_ref().or_else(|| annotation?.label.as_ref()))
                .or_else(|| self.interpreter.labels.get(*node.origins.first()?));
            let outputs = match annotation.and_then(|it| it.edge.as_ref()) {
                Some(edge) => self.edge(&frame, node, edge),
                None => Run { label: label.or(self.label), ..*self }.node(&frame, node),
            };
            let outputs = outputs.map_err(|error| label.into_iter().fold(error, Error::context))?;
            for (value, output) in node.outputs.iter().zip(outputs) {
                frame.tensors[value.0] = (uses[value.0] > 0).then_some(output);
            }
            for value in node.inputs.iter().flatten() {
                uses[value.0] -= 1;
                frame.tensors[value.0].take_if(|_| uses[value.0] == 0);
            }
        }
        program.outputs.iter().map(|&value| frame.on(value, self.device)).collect()
    }

    fn edge(&self, frame: &Frame<'_>, node: &Node, edge: &Arc<GradientEdge>) -> Result<Tensors> {
        let inputs = node.inputs.iter().flatten().map(|&value| frame.on(value, self.device));
        let mut inputs = inputs.collect::<Result<Vec<_>>>()?;
        let values = inputs.split_off(inputs.len() - node.outputs.len());
        Ok(self.scope.edge(edge, &inputs.iter().collect::<Vec<_>>(), values)?.into())
    }

    fn node(mut self, frame: &Frame<'_>, node: &Node) -> Result<Tensors> {
        let (op, scope, cpu) = (&node.op, self.scope, self.device.cpu());
        if let Some(control) = op.definition.control.as_ref().filter(|_| !scope.traces())
            && !holds_containers(&control.flow)
        {
            let carried = match &control.flow {
                Flow::If(_) => 0..0,
                Flow::Loop(_, layout) => 2..2 + layout.carried,
            };
            let inputs = node.inputs.iter().enumerate().map(|(index, input)| {
                let fetch = |value| match carried.contains(&index) {
                    true => frame.on(value, self.device),
                    false => frame.get(value, cpu),
                };
                input.map(fetch).transpose()
            });
            let inputs = inputs.collect::<Result<_>>()?;
            return Ok(scope.enter(|| control::run(&mut self, &control.flow, inputs))?.into());
        }
        if matches!(op.definition.action, Action::Container(_)) {
            return Err(Error::unimplemented(
                "a sequence whose length only a run shows cannot be taped, traced or verified; export the model with fixed sizes",
            ));
        }
        if let Action::Describe(describe) = op.definition.action
            && op.definition.pure
            && let [Some(only)] = node.inputs[..]
            && let Some(tensor) = &frame.tensors[only.0]
            && let Some(array) = describe(&Site { op, inputs: &[Some(tensor.operand())] })?
        {
            return Ok([scope.constant(cpu, &array)?].into());
        }
        let mut variables = node.inputs.iter().flatten().flat_map(|value| &frame.tensors[value.0]);
        let on_host = frame.program.facts(node.outputs[0]).from_shapes
            && variables.all(|tensor| tensor.is_on(cpu));
        let device = if on_host { cpu } else { self.device };
        let input = |(index, value): (usize, &Option<Value>)| {
            let fetch = |value| match op.definition.role(index) {
                Role::Host => frame.get(value, cpu),
                _ => frame.on(value, device),
            };
            value.map(fetch).transpose()
        };
        let inputs =
            node.inputs.iter().enumerate().map(input).collect::<Result<SmallVec<[_; 4]>>>()?;
        let inputs: SmallVec<[_; 4]> = inputs.iter().map(Option::as_ref).collect();
        let planned = self.interpreter.is_planned.then_some((frame.program, node));
        scope.apply(device, op, &inputs, Origin { label: self.label, planned })
    }
}

/// A body that passes sequences around can only be run whole.
fn holds_containers(flow: &Flow<Program>) -> bool {
    flow.bodies().iter().any(|body| body.values.iter().any(|facts| facts.container.is_some()))
}
