//! Tracing: running a closure on tensors that have no values, and recording its ops.

use std::collections::HashMap;
use std::mem;
use std::sync::Arc;

use parking_lot::Mutex;

use super::weights::Stored;
use super::{Function, Source, distinct, graph};
use crate::eager::{Annotation, GradientEdge, Interceptor, Interpreter, Operation, Scope, Tensors};
use crate::ir::{self, Module, NodePath};
use crate::ops::{Builder, Facts, Node, Op, Program, Role, Type, Value, builtin, is_seeded};
use crate::tensor::shape::{self, MAX_RANK};
use crate::{Array, Code, Device, Error, Result, Tensor, ValueInfo, planner};

/// One of a trace's values.
#[derive(Clone, Default)]
pub(super) struct Traced {
    /// Its type, and what is known of it while tracing.
    pub facts: Facts,
    pub name: Option<String>,
    /// Set for a constant of the graph, or for a weight.
    pub array: Option<Array>,
    /// The tensor that a weight was captured from.
    pub weight: Option<Tensor>,
}

#[derive(Default)]
pub(super) struct Trace {
    pub values: Vec<Traced>,
    pub nodes: Vec<(Node, Annotation)>,
    /// The declared inputs are the first values. These come after them, once the trace is over.
    pub weights: Vec<usize>,
    pub inputs: usize,
    /// Each value that the graph has, by its final name.
    pub names: HashMap<String, usize>,
}

struct Tracer(Mutex<State>);

#[derive(Default)]
struct State {
    trace: Trace,
    /// By tensor id.
    ids: HashMap<u64, usize>,
    /// The short constants, each of which the graph has once.
    constants: HashMap<Array, usize>,
}

impl Function {
    /// Runs `body` once, on tensors that have these types and no values, and records its ops. It
    /// gives a tensor for each name in `outputs`.
    ///
    /// Floating-point tensors from outside become the function's weights, and others its constants.
    /// Rust's own control flow happens only now. `device` is what the tensors say that they are on;
    /// the function can then be called on any.
    ///
    /// ```
    /// use plugbay::{DType, Dim, Function, ValueInfo};
    ///
    /// # let cpu = plugbay::Runtime::new()?.device("cpu")?;
    /// let w = cpu.tensor_of(&[2, 1], [3.0_f32, -1.0])?;
    /// let x = ValueInfo::new("x", DType::F32, [Dim::from("batch"), 2.into()]);
    /// let layer = Function::trace(&cpu, &[x], &["y"], |x| Ok(vec![x[0].matmul(w.named("w"))?.relu()?]))?;
    /// let y = layer.call(&cpu, &[&cpu.tensor_of(&[2, 2], [1.0_f32, 1.0, 0.0, 1.0])?])?;
    /// assert_eq!(y[0].to_vec::<f32>()?, [2.0, 0.0]);
    /// # Ok::<(), plugbay::Error>(())
    /// ```
    pub fn trace(
        device: &Device,
        inputs: &[ValueInfo],
        outputs: &[&str],
        body: impl FnOnce(&[Tensor]) -> Result<Vec<Tensor>>,
    ) -> Result<Self> {
        distinct(
            inputs.iter().map(|input| &*input.name).chain(outputs.iter().copied()),
            "inputs and outputs",
        )?;
        let mut state = State::default();
        let declare = |input: &ValueInfo| {
            let ty = planner::declared_type(input)?.ok_or_else(|| {
                Error::invalid(format!(
                    "the input {:?} needs a dtype and a rank to be traced",
                    input.name
                ))
            })?;
            let facts = Facts { ty: Some(ty), ..Facts::default() };
            let value =
                state.add(Traced { facts, name: Some(input.name.clone()), ..Traced::default() });
            Ok(state.tensor(value, device))
        };
        let symbols = inputs.iter().map(declare).collect::<Result<Vec<_>>>()?;
        state.trace.inputs = inputs.len();
        let tracer = Arc::new(Tracer(Mutex::new(state)));
        // Tapes from outside see nothing: they see the function when it is called.
        let results = Scope::default().with(tracer.clone()).enter(|| body(&symbols))?;
        if results.len() != outputs.len() {
            let (given, named) = (results.len(), outputs.len());
            return Err(Error::invalid(format!(
                "the trace gave {given} tensors, but {named} outputs are named"
            )));
        }
        let mut state = mem::take(&mut *tracer.0.lock());
        let results =
            results.iter().map(|tensor| state.value(tensor)).collect::<Result<Vec<_>>>()?;
        let mut trace = state.trace;
        let module = graph::finish(&mut trace, inputs, outputs, &results)?;
        let tensors =
            trace.weights.iter().map(|&value| trace.values[value].weight.take()).collect();
        let stored = Arc::new(Stored::local(&module));
        Ok(Self::of(Arc::new(Source::new(module, stored, Some(Arc::new(trace)))), tensors))
    }
}

impl Trace {
    pub(super) fn ty(&self, name: &str) -> Option<&Type> {
        self.values[*self.names.get(name)?].facts.ty.as_ref()
    }

    pub(super) fn info(&self, name: &str) -> ValueInfo {
        graph::info(name, self.ty(name))
    }

    /// Whether these outputs depend on a `detach` or a custom gradient.
    pub(super) fn states_gradients(&self, outputs: &[ValueInfo]) -> bool {
        let outputs: Vec<_> = outputs.iter().map(|output| self.names[&output.name]).collect();
        let nodes = graph::needed(&self.nodes, self.values.len(), &outputs);
        nodes.iter().any(|(_, annotation)| annotation.edge.is_some())
    }

    /// The nodes that the module's outputs need, with the weights as inputs after the declared ones.
    pub(super) fn interpreter(&self, module: &Module, device: &Device) -> Interpreter {
        let graph = &module.graph;
        let outputs: Vec<_> = graph.outputs.iter().map(|output| self.names[&output.name]).collect();
        let needed = graph::needed(&self.nodes, self.values.len(), &outputs);
        let (mut nodes, annotations): (Vec<_>, _) = needed.into_iter().unzip();
        // A seeded node shares its sequence with the one that it was written as.
        let written = graph.nodes.iter().filter(|node| node.op != "Identity");
        let written =
            written.filter_map(|node| Some((self.names.get(node.outputs.first()?)?, node)));
        let written: HashMap<_, _> = written.collect();
        for Node { op, outputs, .. } in nodes.iter_mut().filter(|node| is_seeded(&node.op)) {
            let path = |node: &&ir::Node| NodePath::root(device.name()).join(&node.outputs);
            op.draws = written.get(&outputs[0].0).map(|node| module.draws.of(path(node)));
        }
        let facts = |value: &Traced| Facts { constant: value.array.clone(), ..value.facts.clone() };
        let program = Program {
            values: self.values.iter().map(facts).collect(),
            nodes,
            inputs: (0..self.inputs).chain(self.weights.iter().copied()).map(Value).collect(),
            outputs: outputs.into_iter().map(Value).collect(),
            ..Program::default()
        };
        Interpreter { program, annotations, ..Interpreter::default() }
    }
}

/// Sizes and axes are no longer than this, and the types of later values depend on them.
fn is_short(shape: &[i64]) -> bool {
    (0..=2 * MAX_RANK as i64).contains(&shape::product(shape))
}

impl State {
    fn add(&mut self, traced: Traced) -> usize {
        self.trace.values.push(traced);
        self.trace.values.len() - 1
    }

    fn push(&mut self, op: Op, inputs: Vec<Option<usize>>, outputs: &[usize], note: Annotation) {
        let inputs = inputs.into_iter().map(|input| input.map(Value)).collect();
        let outputs = outputs.iter().copied().map(Value).collect();
        self.trace.nodes.push((Node { op, inputs, outputs, origins: Default::default() }, note));
    }

    /// A new tensor for a value, which has a type.
    fn tensor(&mut self, value: usize, device: &Device) -> Tensor {
        let Facts { ty, constant, .. } = self.trace.values[value].facts.clone();
        let tensor = Tensor::symbolic(ty.expect("traced values have types"), constant, device);
        self.ids.insert(tensor.id(), value);
        tensor
    }

    fn constant(&mut self, array: &Array) -> usize {
        let short = is_short(array.shape()).then(|| array.clone());
        if let Some(&value) = short.as_ref().and_then(|array| self.constants.get(array)) {
            return value;
        }
        let facts = Facts {
            ty: Some(Type::of(array)),
            constant: short.clone(),
            from_shapes: true,
            ..Facts::default()
        };
        let value = self.add(Traced { facts, array: Some(array.clone()), ..Traced::default() });
        self.constants.extend(short.map(|array| (array, value)));
        value
    }

    /// The value of a tensor, which is captured if it comes from outside.
    fn value(&mut self, tensor: &Tensor) -> Result<usize> {
        if let Some(&value) = self.ids.get(&tensor.id()) {
            return Ok(value);
        }
        if tensor.is_symbolic() && tensor.to_array().is_err() {
            let message = format!(
                "{tensor:?} belongs to another trace; pass it to this function as an input"
            );
            return Err(Error::new(Code::FailedPrecondition, message));
        }
        let uncaptured = |error: Error| error.context("a trace cannot capture it");
        let tensor = &tensor.kept().map_err(uncaptured)?;
        let array = tensor.to_array().map_err(uncaptured)?;
        let value = if tensor.dtype().is_float() && !tensor.is_symbolic() {
            let facts = Facts { ty: Some(tensor.ty()), ..Facts::default() };
            self.add(Traced { facts, array: Some(array), weight: Some(tensor.clone()), name: None })
        } else {
            self.constant(&array)
        };
        self.ids.insert(tensor.id(), value);
        Ok(value)
    }
}

impl Interceptor for Tracer {
    fn call(&self, here: &Scope, operation: &Operation<'_>) -> Result<Tensors> {
        let (op, cpu) = (operation.op(), operation.device.cpu().target());
        let types: Vec<_> = operation.inputs.iter().map(|input| input.map(Tensor::ty)).collect();
        if !op.is_traced_whole(&types)
            && let Some(outputs) = operation.expand(here, &|_| false)?
        {
            return Ok(outputs);
        }
        // Only the tracing thread takes this lock, so it may be held while the CPU folds.
        let mut state = self.0.lock();
        let inputs = operation
            .inputs
            .iter()
            .map(|input| input.map(|tensor| state.value(tensor)).transpose());
        let inputs = inputs.collect::<Result<Vec<_>>>().map_err(|error| error.context(op))?;
        let known = |(index, input): (usize, &Option<usize>)| {
            let Traced { facts, array, .. } = &state.trace.values[(*input)?];
            let read = array.clone().filter(|_| op.definition.role(index) == Role::Host);
            Some(Facts { constant: facts.constant.clone().or(read), ..facts.clone() })
        };
        let facts: Vec<_> = inputs.iter().enumerate().map(known).collect();
        let fold = |op: &Op, inputs: &[Option<&Array>]| cpu.fold(op, inputs);
        let predicted = Builder::predict(&fold, op, facts).map_err(|error| error.context(op))?;
        if predicted.iter().any(|facts| facts.ty.is_none()) {
            return Err(Error::unimplemented(format!(
                "{op}: cannot be traced, as its result is not a tensor of known rank; give it constant axes, or a shape of known length"
            )));
        }
        let mut add = |mut facts: Facts| {
            facts.constant = facts.constant.filter(|array| is_short(array.shape()));
            state.add(Traced { facts, ..Traced::default() })
        };
        let outputs: Vec<_> = predicted.into_iter().map(&mut add).collect();
        let tensors = outputs.iter().map(|&value| state.tensor(value, operation.device)).collect();
        let label = operation.origin.label.cloned();
        state.push(Op::clone(op), inputs, &outputs, Annotation { label, edge: None });
        Ok(tensors)
    }

    fn edge(
        &self,
        _: &Scope,
        edge: &Arc<GradientEdge>,
        inputs: &[&Tensor],
        values: Vec<Tensor>,
    ) -> Result<Vec<Tensor>> {
        let mut state = self.0.lock();
        let read = inputs.iter().copied().chain(&values).map(|tensor| state.value(tensor));
        let read = read.collect::<Result<Vec<_>>>()?;
        let mut alias = |&value: &usize| {
            let facts = state.trace.values[value].facts.clone();
            state.add(Traced { facts, ..Traced::default() })
        };
        let outputs: Vec<_> = read[inputs.len()..].iter().map(&mut alias).collect();
        let tensors = outputs
            .iter()
            .zip(&values)
            .map(|(&value, like)| state.tensor(value, like.device()))
            .collect();
        let annotation = Annotation { label: None, edge: Some(Arc::clone(edge)) };
        let identity = Op::new::<&str>(builtin("Identity"), &[], 1)?;
        state.push(identity, read.into_iter().map(Some).collect(), &outputs, annotation);
        Ok(tensors)
    }

    fn follows(&self, _: &Tensor) -> bool {
        true
    }

    fn traces(&self) -> bool {
        true
    }

    fn constant(&self, _: &Scope, device: &Device, array: &Array) -> Result<Tensor> {
        let mut state = self.0.lock();
        let value = state.constant(array);
        Ok(state.tensor(value, device))
    }

    fn name(&self, _: &Scope, tensor: &Tensor, name: &str) {
        let mut state = self.0.lock();
        // A tensor that cannot be captured is reported where it is used.
        if let Ok(value) = state.value(tensor) {
            state.trace.values[value].name.get_or_insert_with(|| name.into());
        }
    }
}
