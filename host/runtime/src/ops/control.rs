//! Nodes that run other programs: a choice between two, or one repeated.
//!
//! A body is typed once, for every run. What it takes from around it follows its own inputs, and
//! the node's; a constant is copied into it, so that kernels can prepare it.

use std::sync::Arc;

use super::definition::{data, host};
use super::kind::Kind;
use super::{Action, Builder, Definition, Facts, Op, Program, Type, Value, Values};
use crate::tensor::shape::{self, Dims, UNKNOWN};
use crate::{Array, Code, DType, Error, Result};

/// What the definition of one such node holds.
pub(crate) struct Control {
    pub flow: Flow<Program>,
    outputs: Vec<Facts>,
}

#[derive(Clone)]
pub(crate) enum Flow<Body> {
    /// Input 0 chooses the first body if it is true. An error stands for a branch that cannot run
    /// on inputs of these types, which is no fault of the model while it is not taken.
    If([Result<Body>; 2]),
    /// The node takes an optional count, an optional condition, the carried values and the scanned
    /// ones. The body takes its turn's number, the carried values and a slice of each scanned one.
    /// It gives whether to go on, the carried values and a slice of each stacked output.
    Loop(Body, Layout),
}

#[derive(Clone)]
pub(crate) struct Layout {
    pub carried: usize,
    pub scanned: Vec<Sweep>,
    /// Each with the type of its slices, for when there are none.
    pub stacked: Vec<(Sweep, Option<Type>)>,
}

/// An axis that a loop goes along.
#[derive(Clone, Copy, Default)]
pub(crate) struct Sweep {
    pub axis: i64,
    pub backwards: bool,
}

/// A loop to build.
#[derive(Default)]
pub(crate) struct Repeat {
    pub count: Option<Value>,
    pub condition: Option<Value>,
    pub carried: Vec<Value>,
    pub scanned: Vec<(Value, Sweep)>,
    /// Each with what the model declares of its slices.
    pub stacked: Vec<(Sweep, Option<Type>)>,
    pub captures: Vec<Value>,
}

/// What a loop's body starts from.
pub(crate) struct Turn<'a> {
    pub number: Value,
    pub carried: &'a [Value],
    pub slices: &'a [Value],
    pub captured: &'a [Value],
}

impl<Body> Flow<Body> {
    pub(crate) fn try_map<T>(&self, mut map: impl FnMut(&Body) -> Result<T>) -> Result<Flow<T>> {
        let mut branch = |body: &Result<Body>| match body {
            Ok(body) => map(body).map(Ok),
            Err(error) => Ok(Err(error.clone())),
        };
        Ok(match self {
            Self::If([first, second]) => Flow::If([branch(first)?, branch(second)?]),
            Self::Loop(body, layout) => Flow::Loop(map(body)?, layout.clone()),
        })
    }

    pub(crate) fn name(&self) -> &'static str {
        if matches!(self, Self::If(_)) { "If" } else { "Loop" }
    }

    pub(crate) fn bodies(&self) -> Vec<&Body> {
        match self {
            Self::If(branches) => branches.iter().flatten().collect(),
            Self::Loop(body, _) => vec![body],
        }
    }
}

impl Control {
    /// `on_host` says which inputs the bodies want there.
    fn op(self, on_host: impl Iterator<Item = bool>) -> Result<Op> {
        let parameter = |on_host| if on_host { host("input") } else { data("input") }.optional();
        let inputs: Vec<_> = on_host.map(parameter).collect();
        let name = self.flow.name();
        let pure = |body: &&Program| body.nodes.iter().all(|node| node.op.definition.pure);
        let outputs = self.outputs.len();
        let definition = Definition {
            action: Action::Control,
            pure: self.flow.bodies().iter().all(pure),
            control: Some(Arc::new(self)),
            ..Definition::composite(name, inputs, emit).untyped().outputs(outputs)
        };
        Op::new::<&str>(Arc::new(definition), &[], outputs)
    }
}

fn holds_part(op: &Op) -> bool {
    let mut bodies = op.definition.control.iter().flat_map(|control| control.flow.bodies());
    op.definition.part.is_some()
        || bodies.any(|body| body.nodes.iter().any(|node| holds_part(&node.op)))
}

/// Never folds, since a loop may not end.
fn emit(b: &mut Builder<'_>, op: &Op, inputs: &[Option<Value>]) -> Result<Option<Values>> {
    let mut outputs = op.definition.control.as_ref().map_or(vec![], |own| own.outputs.clone());
    let from_shapes = op.definition.pure
        && inputs.iter().flatten().all(|&input| b.program.facts(input).from_shapes)
        && outputs.iter().all(|facts| facts.container.is_none())
        // It would then run on the CPU, where a compiled part cannot.
        && !holds_part(op);
    outputs.iter_mut().for_each(|facts| facts.from_shapes = from_shapes);
    Ok(Some(b.emit(op.clone(), inputs, outputs)))
}

impl Op {
    /// Changes each of the op's bodies, if it has any, in a way that keeps their types.
    pub(crate) fn edit_bodies(
        &mut self,
        mut edit: impl FnMut(&mut Program) -> Result<()>,
    ) -> Result<()> {
        let Some(control) = &self.definition.control else { return Ok(()) };
        let flow = control.flow.try_map(|body| {
            let mut body = body.clone();
            edit(&mut body).map(|()| body)
        })?;
        let on_host = self.definition.inputs.iter().map(|input| input.role == super::Role::Host);
        *self = Control { flow, outputs: control.outputs.clone() }.op(on_host)?;
        Ok(())
    }

    /// Notes that its bodies now give these outputs, none of them carried, in another dtype.
    pub(crate) fn retype_outputs(&mut self, outputs: &[usize], dtype: DType) -> Result<()> {
        let Some(control) = &self.definition.control else { return Ok(()) };
        let mut control = Control { flow: control.flow.clone(), outputs: control.outputs.clone() };
        for &index in outputs {
            control.outputs[index].ty.iter_mut().for_each(|ty| ty.dtype = dtype);
            if let Flow::Loop(_, Layout { carried, stacked, .. }) = &mut control.flow {
                stacked[index - *carried].1.iter_mut().for_each(|ty| ty.dtype = dtype);
            }
        }
        let on_host = self.definition.inputs.iter().map(|input| input.role == super::Role::Host);
        *self = control.op(on_host)?;
        Ok(())
    }
}

fn kinds(body: &Program) -> Vec<Kind> {
    body.outputs.iter().map(|&output| body.facts(output).kind()).collect()
}

impl Builder<'_> {
    /// `build` gets the body's own inputs and its names for `captures`, and gives its outputs.
    fn body(
        &mut self,
        inputs: Vec<Facts>,
        captures: &[Value],
        build: impl FnOnce(&mut Builder<'_>, &[Value], &[Value]) -> Result<Vec<Value>>,
    ) -> Result<Program> {
        let captures: Vec<_> = captures.iter().map(|&v| self.program.facts(v).clone()).collect();
        self.nest(|inner| {
            let inputs: Vec<_> = inputs.into_iter().map(|facts| inner.input(facts)).collect();
            let captured = captures.into_iter().map(|facts| inner.capture(facts));
            let captured = captured.collect::<Result<Vec<_>>>()?;
            build(inner, &inputs, &captured)
        })
    }

    /// Adds the node. Its first `hosted` inputs are read by the host.
    fn control(
        &mut self,
        control: Control,
        (own, hosted): (Vec<Option<Value>>, usize),
        captures: &[Value],
    ) -> Result<Values> {
        let facts = |value| self.program.facts(value);
        let passed = captures.iter().copied().filter(|&value| !self.is_copied(facts(value)));
        let on_host = (0..own.len()).map(|index| index < hosted);
        let op = control.op(on_host.chain(passed.clone().map(|value| facts(value).from_shapes)))?;
        let inputs: Vec<_> = own.into_iter().chain(passed.map(Some)).collect();
        self.apply(op, &inputs)
    }

    /// Adds a choice. `build` makes the branch for each value of the condition.
    pub(crate) fn choose(
        &mut self,
        condition: Value,
        captures: &[Value],
        mut build: impl FnMut(&mut Builder<'_>, bool, &[Value]) -> Result<Vec<Value>>,
    ) -> Result<Values> {
        let mut branch = |taken| match self
            .body(vec![], captures, |inner, _, captured| build(inner, taken, captured))
        {
            Err(error) if error.code() != Code::InvalidArgument => Err(error),
            built => Ok(built),
        };
        let branches = [branch(true)?, branch(false)?];
        let outputs = match &branches {
            [Ok(first), Ok(second)] => {
                let pairs = kinds(first).into_iter().zip(kinds(second));
                pairs.map(|(first, second)| first.join(&second)).collect::<Result<_>>()?
            }
            [Ok(only), _] | [_, Ok(only)] => kinds(only),
            [Err(error), _] => return Err(error.clone()),
        };
        let outputs = outputs.into_iter().map(Facts::from).collect();
        let control = Control { flow: Flow::If(branches), outputs };
        self.control(control, (vec![Some(condition)], 1), captures)
    }

    /// Adds a loop, and gives its carried values and then its stacked ones. `build` gives whether
    /// to go on, if that is in doubt, and then those values. It is called again for as long as the
    /// carried values come out with types that they did not go in with.
    pub(crate) fn repeat(
        &mut self,
        repeat: Repeat,
        mut build: impl FnMut(&mut Builder<'_>, Turn<'_>) -> Result<(Option<Value>, Vec<Value>)>,
    ) -> Result<Values> {
        let Repeat { count, condition, carried, scanned, mut stacked, captures } = repeat;
        let (slices, length) = self.slices(&scanned)?;
        let ty = Some(Type { dtype: DType::I64, shape: Dims::new() });
        let number = Facts { ty, from_shapes: true, ..Facts::default() };
        let mut states: Vec<_> = carried.iter().map(|&v| self.program.facts(v).kind()).collect();
        let (body, results) = loop {
            let inputs = states.iter().cloned().map(Facts::from).chain(slices.iter().cloned());
            let inputs = [number.clone()].into_iter().chain(inputs).collect();
            let body = self.body(inputs, &captures, |inner, inputs, captured| {
                let (carried, slices) = inputs[1..].split_at(carried.len());
                let turn = Turn { number: inputs[0], carried, slices, captured };
                let (go_on, results) = build(inner, turn)?;
                let go_on = go_on.unwrap_or_else(|| inner.constant(Array::scalar(true)));
                Ok([go_on].into_iter().chain(results).collect())
            })?;
            let results = kinds(&body);
            let joined = states.iter().zip(&results[1..]).map(|(state, next)| state.join(next));
            let joined = joined.collect::<Result<Vec<_>>>()?;
            if joined == states {
                break (body, results);
            }
            states = joined;
        };
        let mut outputs: Vec<_> = states.into_iter().map(Facts::from).collect();
        for ((sweep, declared), slice) in stacked.iter_mut().zip(&results[1 + carried.len()..]) {
            if slice.sequence || slice.optional {
                let what = slice.words();
                return Err(Error::invalid(format!("a scan output is {what}, not a tensor")));
            }
            let mut ty = slice.content.ty();
            *declared = ty.clone().or(declared.take());
            if let Some(ty) = &mut ty {
                ty.shape.insert(shape::axis(sweep.axis, ty.shape.len() + 1)?, length);
            }
            outputs.push(Facts { ty, ..Facts::default() });
        }
        let (scanned, sweeps): (Vec<_>, _) = scanned.into_iter().unzip();
        let layout = Layout { carried: carried.len(), scanned: sweeps, stacked };
        let inputs = carried.into_iter().chain(scanned).map(Some);
        let inputs = [count, condition].into_iter().chain(inputs).collect();
        self.control(Control { flow: Flow::Loop(body, layout), outputs }, (inputs, 2), &captures)
    }

    /// A slice of each scanned value, and how many there are.
    fn slices(&self, scanned: &[(Value, Sweep)]) -> Result<(Vec<Facts>, i64)> {
        let mut length = UNKNOWN;
        let slices = scanned.iter().map(|&(value, sweep)| {
            let mut ty = self.program.facts(value).ty.clone();
            if let Some(ty) = &mut ty {
                let own = ty.shape.remove(shape::axis(sweep.axis, ty.shape.len())?);
                length = common_length(length, own)?;
            }
            Ok(Facts { ty, ..Facts::default() })
        });
        Ok((slices.collect::<Result<_>>()?, length))
    }
}

/// The length that two scanned values must share.
pub(crate) fn common_length(first: i64, second: i64) -> Result<i64> {
    shape::unify(first, second).ok_or_else(|| {
        Error::invalid(format!(
            "the scanned inputs must be of one length, but have {first} and {second} steps"
        ))
    })
}

/// The value of a condition.
pub(crate) fn truth(condition: &Array) -> Result<bool> {
    match (condition.dtype(), &condition.bytes()[..]) {
        (DType::BOOL, &[byte]) => Ok(byte != 0),
        _ => Err(Error::invalid(format!(
            "the condition must be one bool, but is {}",
            Type::of(condition)
        ))),
    }
}

/// The value of a count or a position, which `name` describes.
pub(crate) fn integer(name: &str, array: &Array) -> Result<i64> {
    match array.to_indices().as_deref() {
        Ok(&[value]) => Ok(value),
        _ => Err(Error::invalid(format!("{name} must be one int64, but is {}", Type::of(array)))),
    }
}
