//! A typed graph of ops in their newest meaning, and the builder that rewrites are written with.

use std::collections::HashMap;
use std::sync::Arc;

use smallvec::{SmallVec, smallvec};

use super::definition::Traced;
use super::kind::Kind;
use super::partial::{self, Partial};
use super::precision::Unrounded;
use super::{Action, Codes, Op, Operand, Site, Type, catalog};
use crate::ir::dtype_to_onnx;
use crate::tensor::shape;
use crate::{Array, Attribute, Code, DType, Error, Result};

/// Folded constants may take this many bytes at a time, plus [`GROWTH`] times those that the program
/// was given. Past that, ops are left for the run.
const ALLOWANCE: usize = 256 << 20;
/// Enough to widen every weight from 16 bits, and to transpose it.
const GROWTH: usize = 4;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) struct Value(pub usize);

pub(crate) type Values = SmallVec<[Value; 1]>;

/// What is known of a value before the program runs.
#[derive(Clone, Default)]
pub(crate) struct Facts {
    /// `None` if its rank is not known.
    pub ty: Option<Type>,
    pub constant: Option<Array>,
    /// It follows from constants and from other values' shapes, so the host computes it.
    pub from_shapes: bool,
    /// Some elements of a list of sizes that is not constant.
    pub partial: Option<Partial>,
    /// What it is, if not a plain tensor. It then has no `ty`.
    pub container: Option<Box<Kind>>,
    /// It is a step in changing another value's precision, which the CPU may take if the device
    /// cannot. That is no fallback.
    pub is_conversion: bool,
    /// The model gives it 4 bits, and it is held in bytes.
    pub is_four_bit: bool,
    /// Set for a weight that has been left quantised.
    pub dequantized: Option<Arc<Dequantized>>,
    /// Set for a weight that has been dequantised, until the planner has had the chance to undo that.
    pub codes: Option<Arc<Codes>>,
}

/// A DequantizeLinear of constants, with its inputs and its origins.
pub(crate) struct Dequantized(Op, Vec<Option<Array>>, SmallVec<[usize; 1]>);

#[derive(Clone)]
pub(crate) struct Node {
    pub op: Op,
    pub inputs: Vec<Option<Value>>,
    pub outputs: Values,
    /// The model's nodes that this stands for.
    pub origins: SmallVec<[usize; 1]>,
}

/// Nodes stand after those that they read from.
#[derive(Clone, Default)]
pub(crate) struct Program {
    pub values: Vec<Facts>,
    pub nodes: Vec<Node>,
    pub inputs: Vec<Value>,
    pub outputs: Vec<Value>,
    /// By origin, why the device's compiler does not run a node.
    pub declined: HashMap<usize, Arc<str>>,
}

impl Program {
    pub(crate) fn facts(&self, value: Value) -> &Facts {
        &self.values[value.0]
    }

    /// The bytes that folding its constants may take.
    pub(crate) fn allowance(&self) -> usize {
        let sizes = self.values.iter().filter_map(|facts| Some(facts.constant.as_ref()?.size()));
        ALLOWANCE + GROWTH * sizes.sum::<usize>()
    }

    /// The operands of a site, if all their types are known.
    pub(crate) fn operands(&self, inputs: &[Option<Value>]) -> Option<Vec<Option<Operand<'_>>>> {
        let operand = |value: Value| {
            let facts = self.facts(value);
            Some(Operand { value: facts.constant.as_ref(), ..Operand::of(facts.ty.as_ref()?) })
        };
        inputs
            .iter()
            .map(|input| input.map_or(Some(None), |value| operand(value).map(Some)))
            .collect()
    }

    /// The types of values, if all are known.
    pub(crate) fn types(&self, values: &[Value]) -> Option<Vec<Type>> {
        values.iter().map(|&value| self.facts(value).ty.clone()).collect()
    }

    /// A program of one node, and which of the node's inputs are that program's.
    pub(crate) fn isolate(&self, node: &Node) -> (Self, Vec<usize>) {
        let (mut alone, mut variables) = (Self::default(), Vec::new());
        let mut add = |value: Value| {
            alone.values.push(self.facts(value).clone());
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

    /// How many inputs of nodes, and outputs of the program, each value is.
    pub(crate) fn uses(&self) -> Vec<usize> {
        let mut uses = vec![0; self.values.len()];
        let read = self.nodes.iter().flat_map(|node| node.inputs.iter().flatten());
        read.chain(&self.outputs).for_each(|value| uses[value.0] += 1);
        uses
    }

    /// For each node, whether it has an effect or an output depends on it.
    pub(crate) fn needed(&self) -> Vec<bool> {
        let mut needed = vec![false; self.values.len()];
        self.outputs.iter().for_each(|output| needed[output.0] = true);
        let is_needed = |node: &Node| {
            let keep =
                !node.op.definition.pure || node.outputs.iter().any(|output| needed[output.0]);
            node.inputs.iter().flatten().for_each(|input| needed[input.0] |= keep);
            keep
        };
        let mut nodes: Vec<_> = self.nodes.iter().rev().map(is_needed).collect();
        nodes.reverse();
        nodes
    }

    /// Drops the nodes that are not [needed](Self::needed).
    pub(crate) fn prune(&mut self) {
        let mut is_needed = self.needed().into_iter();
        self.nodes.retain(|_| is_needed.next() == Some(true));
    }

    /// Appends the nodes of a program that takes `node`'s inputs, and gives its outputs.
    pub(crate) fn splice(&mut self, pieces: Self, node: &Node) -> Vec<Value> {
        let first = self.values.len();
        let mut values: Vec<_> = (first..first + pieces.values.len()).map(Value).collect();
        self.values.extend(pieces.values);
        for (input, &given) in pieces.inputs.iter().zip(node.inputs.iter().flatten()) {
            (self.values[first + input.0], values[input.0]) = (Facts::default(), given);
        }
        self.nodes.extend(pieces.nodes.into_iter().map(|piece| Node {
            inputs: piece.inputs.iter().map(|input| input.map(|it| values[it.0])).collect(),
            outputs: piece.outputs.iter().map(|output| values[output.0]).collect(),
            ..piece
        }));
        pieces.outputs.iter().map(|output| values[output.0]).collect()
    }
}

/// Computes an op on constants.
pub(crate) type Folder<'a> = &'a dyn Fn(&Op, &[Option<&Array>]) -> Result<Vec<Array>>;

/// Adds ops to a program: checks them, lowers them, infers their types and folds constants.
pub(crate) struct Builder<'a> {
    pub program: Program,
    /// What the nodes added next stand for.
    pub origins: SmallVec<[usize; 1]>,
    /// ONNX's ops on tensors are typed and folded, but not lowered.
    pub keeps_whole: bool,
    /// With that, quantised weights are not folded either.
    pub keeps_quantized: bool,
    fold: Folder<'a>,
    /// The bytes that folding may still take.
    pub budget: usize,
    /// The folded constants that no node reads, and their sizes.
    unread: HashMap<Value, usize>,
    /// What some of those were before they were rounded to 16 bits.
    pub(super) unrounded: HashMap<Value, Unrounded>,
    /// The elements of the sequences for which they are known.
    pub(super) sequences: HashMap<Value, Vec<Value>>,
}

impl<'a> Builder<'a> {
    pub(crate) fn new(fold: Folder<'a>) -> Self {
        Self {
            program: Program::default(),
            origins: SmallVec::new(),
            keeps_whole: false,
            keeps_quantized: false,
            fold,
            budget: ALLOWANCE,
            unread: HashMap::new(),
            unrounded: HashMap::new(),
            sequences: HashMap::new(),
        }
    }

    /// Builds another program from this one's budget. `build` gives its outputs.
    pub(super) fn nest(
        &mut self,
        build: impl FnOnce(&mut Builder<'_>) -> Result<Vec<Value>>,
    ) -> Result<Program> {
        let (origins, budget) = (self.origins.clone(), self.budget);
        let Self { keeps_whole, keeps_quantized, .. } = *self;
        let mut inner =
            Self { origins, budget, keeps_whole, keeps_quantized, ..Self::new(self.fold) };
        let mut program = Program { outputs: build(&mut inner)?, ..inner.program };
        self.budget = inner.budget.min(budget);
        program.prune();
        Ok(program)
    }

    /// Builds a program's nodes afresh, for inputs of which `inputs` is known. Folding draws on
    /// `budget`.
    pub(crate) fn rebuild(
        mut self,
        program: &Program,
        inputs: Vec<Facts>,
        budget: &mut usize,
    ) -> Result<Program> {
        let (mut values, mut reads) = (vec![None; program.values.len()], program.uses());
        for (input, facts) in program.inputs.iter().zip(inputs) {
            values[input.0] = Some(self.input(facts));
        }
        self.budget = *budget;
        let own = |b: &mut Self, values: &mut [Option<Value>], old: Value| {
            *values[old.0].get_or_insert_with(|| {
                b.program.values.push(program.facts(old).clone());
                Value(b.program.values.len() - 1)
            })
        };
        // Several old values may become one, which is done with only when they all are.
        let mut awaited = HashMap::<Value, usize>::new();
        for node in &program.nodes {
            let inputs = node.inputs.iter().map(|it| it.map(|it| own(&mut self, &mut values, it)));
            let inputs: Vec<_> = inputs.collect();
            self.origins = node.origins.clone();
            let outputs = self.apply(node.op.clone(), &inputs);
            for (old, new) in node.outputs.iter().zip(outputs.map_err(|it| it.context(&node.op))?) {
                values[old.0] = Some(new);
                *awaited.entry(new).or_default() += usize::from(reads[old.0] > 0);
            }
            for (old, new) in node.inputs.iter().flatten().zip(inputs.into_iter().flatten()) {
                reads[old.0] -= 1;
                if let Some(left) = awaited.get_mut(&new).filter(|_| reads[old.0] == 0) {
                    *left = left.saturating_sub(1);
                    if *left == 0 {
                        self.release(new);
                    }
                }
            }
        }
        let outputs = program.outputs.iter().map(|&it| own(&mut self, &mut values, it)).collect();
        *budget = self.budget.min(*budget);
        let mut program = Program { outputs, ..self.program };
        program.prune();
        Ok(program)
    }

    /// Whether a body has its own copy of such a value: a constant, or a quantised weight.
    pub(super) fn is_copied(&self, facts: &Facts) -> bool {
        facts.constant.is_some() || self.keeps_quantized && facts.dequantized.is_some()
    }

    /// A value of the program around this one: a copy, or else the next input.
    pub(super) fn capture(&mut self, facts: Facts) -> Result<Value> {
        if !self.is_copied(&facts) {
            return Ok(self.input(facts));
        }
        let Some(Dequantized(op, arrays, origins)) = facts.dequantized.as_deref() else {
            return Ok(self.value(facts));
        };
        let inputs: Vec<_> = arrays.iter().map(|it| Some(self.constant(it.clone()?))).collect();
        let around = std::mem::replace(&mut self.origins, origins.clone());
        let outputs = self.apply(op.clone(), &inputs);
        self.origins = around;
        Ok(outputs?[0])
    }

    pub(super) fn elements(&self, sequence: Value) -> Option<&[Value]> {
        self.sequences.get(&sequence).map(Vec::as_slice)
    }

    fn value(&mut self, facts: Facts) -> Value {
        self.budget += facts.constant.as_ref().map_or(0, |array| GROWTH * array.size());
        self.program.values.push(facts);
        Value(self.program.values.len() - 1)
    }

    /// Adds the program's next input.
    pub(crate) fn input(&mut self, facts: Facts) -> Value {
        let value = self.value(facts);
        self.program.inputs.push(value);
        value
    }

    pub(crate) fn constant(&mut self, array: Array) -> Value {
        let ty = Some(Type::of(&array));
        self.value(Facts { ty, constant: Some(array), from_shapes: true, ..Facts::default() })
    }

    pub(super) fn folded(&mut self, array: Array) -> Value {
        let (size, budget) = (array.size(), self.budget);
        let value = self.constant(array);
        self.budget = budget.saturating_sub(size);
        self.unread.insert(value, size);
        value
    }

    /// Says that no op added from now on uses `value`. If it was only a step in folding, it is freed.
    pub(crate) fn release(&mut self, value: Value) {
        self.unrounded.remove(&value);
        if let Some(size) = self.unread.remove(&value) {
            self.program.values[value.0].constant = None;
            self.budget += size;
        }
    }

    /// Adds an op, and gives at least as many outputs as it asks for.
    pub(crate) fn apply(&mut self, op: Op, inputs: &[Option<Value>]) -> Result<Values> {
        let definition = &op.definition;
        let inputs = &inputs[..inputs.iter().rposition(Option::is_some).map_or(0, |last| last + 1)];
        definition.check_inputs(&inputs.iter().map(Option::is_some).collect::<Vec<_>>())?;
        if self.keeps_quantized
            && op.is("DequantizeLinear")
            && let Some(operands) = self.program.operands(inputs)
            && operands[0].is_some_and(|x| x.value.is_some())
        {
            let facts = |input: &Option<_>| input.map(|it| self.program.facts(it).clone());
            let mut facts: Vec<_> = inputs.iter().map(facts).collect();
            facts[0] = facts[0].take().map(|x| Facts { ty: x.ty, ..Facts::default() });
            let mut outputs = Self::predict(self.fold, &op, facts)?;
            let array =
                |it: &Option<Operand<'_>>| it.map_or(Some(None), |it| it.value.cloned().map(Some));
            let arrays = operands.iter().map(array).collect::<Option<_>>();
            outputs[0].dequantized =
                arrays.map(|it| Arc::new(Dequantized(op.clone(), it, self.origins.clone())));
            return Ok(self.emit(op, inputs, outputs));
        }
        if let Some(y) = self.fold_in_single(&op, inputs)? {
            return Ok(smallvec![y]);
        }
        if self.keeps_whole && self.can_stay_whole(&op, inputs) {
            let facts =
                inputs.iter().map(|input| input.map(|value| self.program.facts(value).clone()));
            let mut outputs = Self::predict_within(self.fold, &op, facts.collect(), self.budget)?;
            let constants =
                outputs.iter_mut().map(|facts| facts.constant.take()).collect::<Vec<_>>();
            return Ok(match constants.into_iter().collect::<Option<Vec<_>>>() {
                Some(arrays) => arrays.into_iter().map(|array| self.folded(array)).collect(),
                None => self.emit(op, inputs, outputs),
            });
        }
        let first_new = self.program.values.len();
        if let Some(lower) = definition
            .lower
            .filter(|_| definition.untyped || self.program.operands(inputs).is_some())
            && let Some(outputs) = lower(self, &op, inputs)?
        {
            let steps = (first_new..self.program.values.len()).map(Value);
            steps.filter(|step| !outputs.contains(step)).for_each(|step| self.release(step));
            return Ok(outputs);
        }
        let mut types = SmallVec::new();
        if let Some(operands) = self.program.operands(inputs) {
            let site = Site { op: &op, inputs: &operands };
            types = (definition.infer)(&site)?;
            if let Some(arrays) = self.try_fold(&site, &types)? {
                let outputs: Values = arrays.into_iter().map(|array| self.folded(array)).collect();
                self.note_rounding(&op, inputs, outputs[0]);
                self.note_codes(&op, inputs, outputs[0]);
                return Ok(outputs);
            }
        }
        let mut known = None;
        if let Some(first) = types.first_mut() {
            partial::refine(&self.program, &op, inputs, first);
            known = partial::follow(&self.program, &op, inputs, first);
            if let Some(array) = known.as_ref().and_then(|known| partial::complete(known, first)) {
                return Ok(smallvec![self.folded(array)]);
            }
        }
        let from_shapes = definition.pure
            && inputs.iter().enumerate().all(|(index, input)| {
                definition.reads_only_shape(index)
                    || input.is_none_or(|input| self.program.facts(input).from_shapes)
            });
        let mut types = types.into_iter();
        let outputs = (0..op.outputs).map(|_| Facts {
            ty: types.next(),
            from_shapes,
            partial: known.take(),
            ..Facts::default()
        });
        Ok(self.emit(op, inputs, outputs))
    }

    fn can_stay_whole(&self, op: &Op, inputs: &[Option<Value>]) -> bool {
        let definition = &op.definition;
        // A trace can save ONNX Runtime's own ops as they came. A compiler takes only ONNX's.
        let is_saved = definition.domain == "com.microsoft"
            && definition.traced == Traced::AsItIs
            && !self.keeps_quantized;
        definition.lower.is_some()
            && (definition.domain.is_empty() || is_saved)
            && !matches!(definition.action, Action::Control | Action::Container(_))
            && inputs.iter().flatten().all(|&input| self.program.facts(input).container.is_none())
    }

    /// What would be known of an op's outputs.
    pub(crate) fn predict(
        fold: Folder<'_>,
        op: &Op,
        inputs: Vec<Option<Facts>>,
    ) -> Result<Vec<Facts>> {
        let sizes = inputs.iter().flatten().filter_map(|it| Some(it.constant.as_ref()?.size()));
        let budget = ALLOWANCE + GROWTH * sizes.sum::<usize>();
        Self::predict_within(fold, op, inputs, budget)
    }

    fn predict_within(
        fold: Folder<'_>,
        op: &Op,
        inputs: Vec<Option<Facts>>,
        budget: usize,
    ) -> Result<Vec<Facts>> {
        let mut builder = Builder::new(fold);
        let inputs: Vec<_> = inputs.into_iter().map(|facts| Some(builder.input(facts?))).collect();
        builder.budget = budget;
        let outputs = builder.apply(op.clone(), &inputs)?;
        Ok(outputs
            .iter()
            .take(op.outputs)
            .map(|&output| builder.program.facts(output).clone())
            .collect())
    }

    /// Adds a node as it is.
    pub(super) fn emit(
        &mut self,
        op: Op,
        inputs: &[Option<Value>],
        outputs: impl IntoIterator<Item = Facts>,
    ) -> Values {
        for input in inputs.iter().flatten() {
            self.unread.remove(input);
            self.unrounded.remove(input);
        }
        let outputs: Values = outputs.into_iter().map(|facts| self.value(facts)).collect();
        self.program.nodes.push(Node {
            op,
            inputs: inputs.into(),
            outputs: outputs.clone(),
            origins: self.origins.clone(),
        });
        outputs
    }

    fn try_fold(&self, site: &Site<'_>, types: &[Type]) -> Result<Option<Vec<Array>>> {
        let mut bytes = 0;
        for ty in types {
            bytes = shape::least_size(ty.dtype, &ty.shape)?.saturating_add(bytes);
        }
        if !site.op.definition.pure {
            return Ok(None);
        }
        if let Action::Describe(describe) = site.op.definition.action {
            return Ok(describe(site)?.map(|array| vec![array]));
        }
        let arrays = site
            .inputs
            .iter()
            .map(|input| input.map_or(Some(None), |operand| operand.value.map(Some)));
        let Some(arrays) = arrays.collect::<Option<Vec<_>>>() else { return Ok(None) };
        // Shapes and axes are always folded, since ranks depend on them.
        if bytes > self.budget.max(8 * shape::MAX_RANK) {
            return Ok(None);
        }
        match (self.fold)(site.op, &arrays) {
            // Some other device may have a kernel.
            Err(error) if error.code() == Code::Unimplemented => Ok(None),
            folded => folded.map(Some),
        }
    }

    // What follows is for writing rewrites.

    /// The type of a value. In `lower` and `decompose`, that of every input is known.
    pub(super) fn ty(&self, value: Value) -> Result<&Type> {
        self.program
            .facts(value)
            .ty
            .as_ref()
            .ok_or_else(|| Error::unimplemented("needs to know the rank of its input"))
    }

    pub(super) fn dtype(&self, value: Value) -> Result<DType> {
        self.ty(value).map(|ty| ty.dtype)
    }

    /// Adds one of the host's ops, with one output.
    pub(crate) fn call_with(
        &mut self,
        name: &str,
        inputs: &[Value],
        attributes: &[(&str, Attribute)],
    ) -> Result<Value> {
        let inputs: Vec<_> = inputs.iter().copied().map(Some).collect();
        Ok(self.apply(Op::new(catalog::builtin(name), attributes, 1)?, &inputs)?[0])
    }

    pub(crate) fn call(&mut self, name: &str, inputs: &[Value]) -> Result<Value> {
        self.call_with(name, inputs, &[])
    }

    /// Adds `name(x, number)`.
    pub(super) fn with_number(&mut self, name: &str, x: Value, number: f64) -> Result<Value> {
        let number = self.number(x, number)?;
        self.call(name, &[x, number])
    }

    /// A scalar of the same element type as `like`.
    pub(crate) fn number(&mut self, like: Value, number: f64) -> Result<Value> {
        Ok(self.constant(Array::number(self.dtype(like)?, number)?))
    }

    pub(crate) fn ints(&mut self, values: impl Into<Vec<i64>>) -> Value {
        self.constant(Array::vector(values))
    }

    pub(crate) fn cast(&mut self, x: Value, dtype: DType) -> Result<Value> {
        // Rewrites count on this, even where ops stay whole.
        if self.keeps_whole && self.dtype(x).is_ok_and(|own| own == dtype) {
            return Ok(x);
        }
        self.call_with("Cast", &[x], &[("to", dtype_to_onnx(dtype).into())])
    }
}

/// The first `N` inputs of a rewrite, which the op requires.
pub(super) fn required<const N: usize>(inputs: &[Option<Value>]) -> [Value; N] {
    std::array::from_fn(|index| inputs[index].expect("required inputs were checked"))
}

/// An input of a rewrite that may have been left out.
pub(super) fn optional(inputs: &[Option<Value>], index: usize) -> Option<Value> {
    inputs.get(index).copied().flatten()
}

/// The result of a rewrite that has one output.
pub(super) fn gives(output: Result<Value>) -> Result<Option<Values>> {
    Ok(Some(smallvec![output?]))
}
