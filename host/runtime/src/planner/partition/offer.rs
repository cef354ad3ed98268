//! Asks a compiler about each node of a program, and writes those that it declines as other ops.

use std::collections::HashMap;
use std::sync::Arc;

use super::chains::{self, Written};
use super::stability::{Decided, Stability, has_known_shape};
use super::{Offered, Verdict, is_refusal};
use crate::kernels::{Compiler, has_kernel, runs_on};
use crate::ops::{self, Action, Builder, Facts, Node, Op, Program, Rewrite, Standard, Type, Value};
use crate::planner::compiled::{Settings, export};
use crate::plugin::check_cancellation;
use crate::{Array, DType, Result};

/// No rewrite leads back to its own op, so this only stops a mistake in one.
const MOST_REWRITES: usize = 16;

/// Yes, or why not.
type Answer = Result<(), Arc<str>>;

pub(in crate::planner) struct Offerer<'a> {
    compiler: Compiler<'a>,
    settings: Settings,
    /// By a node's model and flags. Layers repeat, and an SDK may take milliseconds to answer.
    answers: HashMap<(Vec<u8>, Vec<u32>), Answer>,
    /// The bytes that folding may still take.
    pub(super) budget: usize,
}

impl<'a> Offerer<'a> {
    pub(in crate::planner) fn new(
        compiler: Compiler<'a>,
        settings: Settings,
        program: &Program,
    ) -> Self {
        Self { compiler, settings, answers: HashMap::new(), budget: program.allowance() }
    }

    pub(super) fn offer(&mut self, mut program: Program, stability: Stability) -> Result<Offered> {
        chains::separate_outputs(&mut program);
        self.offer_at(program, stability, 0)
    }

    /// A part whose sizes have become known, in ops that the compiler takes; or why it does not.
    pub(in crate::planner) fn offer_whole(
        &mut self,
        program: Program,
    ) -> Result<Result<Program, Arc<str>>> {
        let Offered { program, verdicts, .. } = self.offer(program, Stability::default())?;
        let objection = |(node, verdict): (&Node, Verdict)| match verdict {
            Verdict::Declined(reason, _) => Some(reason),
            _ if program.facts(node.outputs[0]).from_shapes => {
                Some(format!("the result of {} does not fold to a constant", node.op).into())
            }
            _ => None,
        };
        Ok(program.nodes.iter().zip(verdicts).find_map(objection).map_or(Ok(program), Err))
    }

    /// `depth` counts the rewrites that made the program.
    fn offer_at(
        &mut self,
        mut program: Program,
        mut stability: Stability,
        depth: usize,
    ) -> Result<Offered> {
        let (mut verdicts, mut written) = (Vec::new(), Vec::new());
        let mut renamed: Vec<_> = (0..program.values.len()).map(Value).collect();
        for original in std::mem::take(&mut program.nodes) {
            check_cancellation()?;
            let inputs = original.inputs.iter().map(|input| input.map(|it| renamed[it.0]));
            let node = Node { inputs: inputs.collect(), ..original.clone() };
            let first = program.nodes.len();
            let mut pieces = None;
            let answer = self.ask(&program, &stability, &node)?;
            if answer.is_err() && depth < MOST_REWRITES {
                pieces = self.rewrite(&program, &stability, &node, depth)?;
            }
            if let Some(pieces) = pieces {
                let outputs = program.splice(pieces.program, &node);
                node.outputs.iter().zip(outputs).for_each(|(old, new)| renamed[old.0] = new);
                verdicts.extend(pieces.verdicts);
            } else {
                let is_arithmetic = program.facts(node.outputs[0]).from_shapes;
                verdicts.push(match answer {
                    Ok(()) if is_arithmetic => Verdict::Shared,
                    Ok(()) => Verdict::Accepted,
                    Err(reason) => {
                        let runs = is_arithmetic || runs_on(self.compiler.device, &program, &node)?;
                        Verdict::Declined(reason, runs)
                    }
                });
                program.nodes.push(node);
            }
            program.nodes[first..].iter().for_each(|node| stability.note(&program, node));
            written.push(Written { node: original, pieces: first..program.nodes.len() });
        }
        if depth == 0 {
            chains::keep_whole(&program, &written, &mut verdicts);
        }
        program.outputs.iter_mut().for_each(|output| *output = renamed[output.0]);
        let mut is_needed = program.needed().into_iter();
        verdicts.retain(|_| is_needed.next() == Some(true));
        program.prune();
        Ok(Offered { program, verdicts, stability })
    }

    /// A declined node as other ops. It is lowered as on any device. As for kernels, it is then
    /// decomposed only if the device has none for it, and if no piece would fall back.
    fn rewrite(
        &mut self,
        program: &Program,
        stability: &Stability,
        node: &Node,
        depth: usize,
    ) -> Result<Option<Offered>> {
        let (definition, device) = (&node.op.definition, self.compiler.device);
        let is_typed = program.operands(&node.inputs).is_some();
        let is_hosts = matches!(definition.action, Action::Control | Action::Container(_));
        if is_hosts || !is_typed && !definition.untyped {
            return Ok(None);
        }
        let mut pieces = |rewrite: Option<Rewrite>| -> Result<Option<Offered>> {
            let fold = |op: &Op, inputs: &[Option<&Array>]| device.fold(op, inputs);
            let (mut b, mut inner) = (Builder::new(&fold), Stability::default());
            (b.keeps_whole, b.origins) = (true, node.origins.clone());
            let mut input = |value: Value| {
                let input = b.input(program.facts(value).clone());
                inner.set(input, stability.of(program, value));
                input
            };
            let inputs: Vec<_> = node.inputs.iter().map(|it| it.map(&mut input)).collect();
            b.budget = self.budget;
            let outputs = rewrite.map(|rewrite| rewrite(&mut b, &node.op, &inputs)).transpose()?;
            self.budget = b.budget.min(self.budget);
            let Some(outputs) = outputs.flatten() else { return Ok(None) };
            let mut pieces = Program { outputs: outputs.into_vec(), ..b.program };
            pieces.outputs.truncate(node.outputs.len());
            pieces.prune();
            self.offer_at(pieces, inner, depth + 1).map(Some)
        };
        if let Some(lowered) = pieces(definition.lower)? {
            return Ok(Some(lowered));
        }
        if !is_typed
            || matches!(definition.action, Action::Kernel(..)) && has_kernel(device, program, node)?
        {
            return Ok(None);
        }
        let is_private_reshape = node.op.is_private_reshape();
        let decompose = is_private_reshape.then_some(ops::as_reshape as Rewrite);
        Ok(pieces(decompose.or(definition.decompose))?.filter(|pieces| {
            let falls_back = |verdict: &_| matches!(verdict, Verdict::Declined(_, false));
            // A call for each turn of a loop would be slower than the CPU's kernel for the whole.
            let loops = pieces.program.nodes.iter().any(|it| it.op.definition.control.is_some());
            let is_declined = |verdict: &_| matches!(verdict, Verdict::Declined(..));
            (pieces.verdicts.is_empty() || !pieces.verdicts.iter().all(is_declined))
                && !pieces.verdicts.iter().any(falls_back)
                && (!loops || self.settings.strict)
        }))
    }

    fn ask(&mut self, program: &Program, stability: &Stability, node: &Node) -> Result<Answer> {
        let (definition, op) = (&node.op.definition, &node.op);
        let no = |why: &str| Ok(Err(format!("{op} is not compiled, since {why}").into()));
        if !definition.pure || matches!(definition.action, Action::Control | Action::Container(_)) {
            return no("the host runs control flow, sequences and ops with effects");
        }
        if program.operands(&node.inputs).is_none() || program.types(&node.outputs).is_none() {
            return no("a rank is not known");
        }
        if self.compiler.needs_fixed_shapes() {
            let is_arithmetic = program.facts(node.outputs[0]).from_shapes;
            let is_settled = node.inputs.iter().flatten().all(|&input| {
                let is_folded_later = stability.of(program, input) == Decided::Value
                    && program.facts(input).constant.is_none();
                has_known_shape(program, input) && !is_folded_later
            });
            match stability.through(program, node) {
                // It will have been folded before the compiler sees the part.
                Decided::Value if is_arithmetic => return Ok(Ok(())),
                _ if is_arithmetic => return no("it is arithmetic on shapes"),
                Decided::Nothing => return no("a size depends on the data"),
                _ if op.is_private_reshape() && !is_settled => {
                    return self.ask_as_reshape(program, node);
                }
                _ => {}
            }
        }
        self.ask_compiler(program, stability, node)
    }

    /// Asks about the Reshape that a private op will be, once its sizes are known.
    fn ask_as_reshape(&mut self, program: &Program, node: &Node) -> Result<Answer> {
        let [x, y] = [node.inputs[0].expect("a reshape has an input"), node.outputs[0]];
        let rank = program.facts(y).ty.as_ref().map_or(0, |ty| ty.shape.len() as i64);
        let ty = Some(Type { dtype: DType::I64, shape: [rank][..].into() });
        let sizes = Facts { ty, from_shapes: true, ..Facts::default() };
        let values = vec![program.facts(x).clone(), sizes, program.facts(y).clone()];
        let node = Node {
            op: Op::new::<&str>(ops::builtin("Reshape"), &[], 1)?,
            inputs: vec![Some(Value(0)), Some(Value(1))],
            outputs: [Value(2)].into(),
            origins: node.origins.clone(),
        };
        let mut stability = Stability::default();
        stability.set(Value(1), Decided::Value);
        self.ask_compiler(&Program { values, ..Program::default() }, &stability, &node)
    }

    fn ask_compiler(
        &mut self,
        program: &Program,
        stability: &Stability,
        node: &Node,
    ) -> Result<Answer> {
        let Self { compiler, settings, answers, .. } = self;
        let subject = || format!("the compiler for {}", compiler.device.name());
        let standard = match Standard::of(program, node, compiler.opset())? {
            Ok(standard) => standard,
            Err(reason) => {
                return Ok(Err(format!("{} cannot be given it: {reason}", subject()).into()));
            }
        };
        let describe = |value| {
            let is_decided = stability.of(program, value) == Decided::Value;
            export::describe(program, value, is_decided && compiler.needs_fixed_shapes())
        };
        let inputs: Vec<_> = standard.inputs.iter().map(|it| it.and_then(describe)).collect();
        let outputs: Vec<_> = node.outputs.iter().map(|&it| describe(it)).collect();
        let flags = inputs.iter().chain(&outputs).flatten().map(|it| it.flags).collect();
        let key = (export::node(program, (&standard, &node.outputs), compiler.opset())?, flags);
        if let Some(answer) = answers.get(&key) {
            return Ok(answer.clone());
        }
        let precision = settings.precision.dtype();
        let answer = match compiler.supports((&standard, &key.0), &inputs, &outputs, precision) {
            Ok(()) => Ok(()),
            Err(error) if is_refusal(&error) => {
                Err(format!("{} declined {} ({error})", subject(), standard.op).into())
            }
            Err(error) => return Err(error.context(&node.op)),
        };
        answers.insert(key, answer.clone());
        Ok(answer)
    }
}
