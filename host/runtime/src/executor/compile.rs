//! Turns a program into an executable for a device: routes each node, binds its kernels, puts constants
//! where they are needed, and adds the copies between the device and the CPU.

use std::collections::HashMap;
use std::sync::Arc;

use plugbay_api::raw::PLUGBAY_KERNEL_DEFINES_OUTPUTS;
use smallvec::SmallVec;

use super::Executable;
use super::prepacked::{Prepacked, Signature};
use super::step::{Callable, Place, Ref, Step, Varies, find_appends};
use crate::kernels::{
    Binding, Callee, Datum, OpContext, Route, Selection, Target, choose, part_of,
};
use crate::ops::{Action, Flow, Node, Program, Role, Type};
use crate::plugin::check_cancellation;
use crate::tensor::shape::Dims;
use crate::tensor::{Identity, View};
use crate::{Array, Code, DType, Error, Result};

/// How one of a program's nodes will run.
pub(crate) struct Decision {
    pub origins: SmallVec<[usize; 1]>,
    pub route: Route,
    /// The kernels that it launches, each with its plugin.
    pub kernels: Vec<String>,
    /// Why it falls back.
    pub reason: Option<String>,
}

/// What a program is.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Use {
    Model,
    /// Of a node. The host reads this many of its first outputs, so they stay wherever they are made.
    Body(usize),
    /// What one op comes to.
    Op,
}

/// A value of some program.
#[derive(Clone)]
enum Item {
    Constant(Array),
    Slot(usize),
}

#[derive(Clone, Copy)]
struct Slot {
    place: Place,
    /// The shapes of the executable's inputs determine its shape.
    stable: bool,
    varies: Varies,
}

struct Compiler<'a> {
    device: &'a Target,
    strict: bool,
    name: &'a dyn Fn(&Node) -> String,
    decisions: Vec<Decision>,
    steps: Vec<Step>,
    slots: Vec<Slot>,
    constants: Vec<Datum>,
    /// Each slot's copy in the other place.
    moved: HashMap<usize, usize>,
    /// Constants on a device, by their data.
    uploaded: HashMap<(Identity, DType, Dims, Place), usize>,
    prepacked: &'a mut Prepacked,
    /// Of the node that is being added.
    label: Arc<str>,
    origins: SmallVec<[usize; 1]>,
    kernels: Vec<String>,
}

/// Compiles `program`, whose inputs will be on `device`, and whose outputs end there. `label`
/// names a node in errors. Under `strict`, any fallback is an error.
pub(crate) fn compile(
    device: &Target,
    program: Program,
    usage: Use,
    strict: bool,
    label: &dyn Fn(&Node) -> String,
) -> Result<(Executable, Vec<Decision>)> {
    compile_body(device, program, (strict, label), &mut Prepacked::default(), usage)
}

/// Inputs that follow from shapes will be on the CPU.
fn compile_body(
    device: &Target,
    mut program: Program,
    (strict, label): (bool, &dyn Fn(&Node) -> String),
    prepacked: &mut Prepacked,
    usage: Use,
) -> Result<(Executable, Vec<Decision>)> {
    let read = if let Use::Body(read) = usage { Some(read) } else { None };
    // Routing comes first, so that a refusal comes before any weight is moved.
    let selections = choose(device, &program, strict, label)?;
    let (steps, constants, moved, uploaded, no_label, origins, kernels) = Default::default();
    let slots = program.inputs.iter().map(|&input| {
        let on_host = program.facts(input).from_shapes && !device.is_cpu();
        Slot {
            place: if on_host { Place::Host } else { Place::Device },
            stable: true,
            varies: Varies::ByRun,
        }
    });
    let mut compiler = Compiler {
        device,
        strict,
        name: label,
        decisions: Vec::new(),
        steps,
        slots: slots.collect(),
        constants,
        moved,
        uploaded,
        prepacked,
        label: no_label,
        origins,
        kernels,
    };

    let mut items = bind(&program, (0..program.inputs.len()).map(Item::Slot));
    let (mut reads, nodes) = (program.uses(), std::mem::take(&mut program.nodes));
    // What was only folded into other constants must not outlive them.
    for value in (0..reads.len()).filter(|&value| reads[value] == 0) {
        (items[value], program.values[value].constant) = (None, None);
    }
    for (node, (selection, reason)) in nodes.iter().zip(selections) {
        check_cancellation()?;
        (compiler.label, compiler.origins) = (label(node).into(), node.origins.clone());
        let route = match selection {
            _ if reason.is_some() => Route::Fallback,
            Selection::Kernel(_) if node.origins.len() > 1 => Route::Fused,
            Selection::Kernel(_) => Route::Kernel,
            Selection::Builtin => Route::View,
            Selection::Decomposed(..) => Route::Decomposed,
            Selection::Host(_) => Route::Host,
            Selection::Control => Route::Nested,
            Selection::Part => Route::Compiled,
            Selection::Deferred => Route::Deferred,
        };
        let place = if reason.is_some() { Place::Host } else { Place::Device };
        compiler
            .add(&program, node, selection, place, &mut items)
            .map_err(|error| error.context(&compiler.label))?;
        // A weight that a kernel has repacked goes now, so that the two copies never add up.
        for value in node.inputs.iter().flatten() {
            reads[value.0] -= 1;
            if reads[value.0] == 0 {
                items[value.0] = None;
                let constant = program.values[value.0].constant.take();
                // Another body may yet read what this one has done with.
                constant
                    .iter()
                    .filter(|_| read.is_none())
                    .for_each(|it| compiler.prepacked.forget(it));
            }
        }
        let kernels = std::mem::take(&mut compiler.kernels);
        compiler.decisions.push(Decision { origins: node.origins.clone(), route, kernels, reason });
    }
    let outputs = program.outputs.iter().enumerate().map(|(index, output)| {
        let item = defined(&items, output.0)?;
        reads[output.0] -= 1;
        if reads[output.0] == 0 {
            (items[output.0], program.values[output.0].constant) = (None, None);
        }
        if index < read.unwrap_or(0) {
            Ok(compiler.anywhere(&item))
        } else {
            compiler.at(&item, Place::Device)
        }
    });
    let outputs = outputs.collect::<Result<Vec<_>>>()?;
    let Compiler { mut steps, slots, constants, decisions, .. } = compiler;
    if usage != Use::Op {
        find_appends(&mut steps, slots.len(), program.inputs.len(), &outputs);
    }
    Ok((Executable::new(steps, constants, slots.len(), outputs, usage), decisions))
}

/// What each of a program's values is before its nodes are added.
fn bind(program: &Program, inputs: impl Iterator<Item = Item>) -> Vec<Option<Item>> {
    let mut items: Vec<_> =
        program.values.iter().map(|facts| facts.constant.clone().map(Item::Constant)).collect();
    program.inputs.iter().zip(inputs).for_each(|(value, item)| items[value.0] = Some(item));
    items
}

fn defined(items: &[Option<Item>], value: usize) -> Result<Item> {
    items[value]
        .clone()
        .ok_or_else(|| Error::new(Code::Internal, "a value is used before it is defined"))
}

impl Compiler<'_> {
    /// On the CPU there is only one place.
    fn actual(&self, place: Place) -> Place {
        if self.device.is_cpu() { Place::Device } else { place }
    }

    fn constant(&mut self, datum: Datum) -> usize {
        self.constants.push(datum);
        self.constants.len() - 1
    }

    fn key(&self, array: &Array, place: Place) -> (Identity, DType, Dims, Place) {
        (array.identity(), array.dtype(), array.shape().into(), self.actual(place))
    }

    /// A constant in a device's memory. It is not kept unless it is passed to `keep`.
    fn upload(&self, array: &Array, place: Place) -> Result<Datum> {
        match self.uploaded.get(&self.key(array, place)) {
            Some(&index) => Ok(self.constants[index].clone()),
            None if array.is_withheld() => Ok(Datum::Described(Type::of(array))),
            None => View::from_array(place.of(self.device).queue(), array).map(Datum::View),
        }
    }

    fn keep(&mut self, array: &Array, place: Place, uploaded: Datum) -> Ref {
        let key = self.key(array, place);
        let index = self.uploaded.get(&key).copied().unwrap_or_else(|| self.constant(uploaded));
        self.uploaded.insert(key, index);
        Ref::Constant(index)
    }

    /// An item in the memory of a place's device.
    fn at(&mut self, item: &Item, place: Place) -> Result<Ref> {
        let place = self.actual(place);
        let slot = match *item {
            Item::Constant(ref array) => {
                return Ok(self.keep(array, place, self.upload(array, place)?));
            }
            Item::Slot(slot) if self.slots[slot].place == place => slot,
            Item::Slot(slot) if self.moved.contains_key(&slot) => self.moved[&slot],
            Item::Slot(slot) => {
                let moved = self.push(
                    Callable::Move,
                    vec![Some(Ref::Slot(slot))],
                    1,
                    Slot { place, ..self.slots[slot] },
                )[0];
                self.moved.insert(slot, moved);
                moved
            }
        };
        Ok(Ref::Slot(slot))
    }

    /// An item as it is, wherever that is.
    fn anywhere(&mut self, item: &Item) -> Ref {
        match item {
            Item::Constant(array) => {
                Ref::Constant(self.constant(Datum::Array(array.clone().aligned())))
            }
            Item::Slot(slot) => Ref::Slot(*slot),
        }
    }

    fn push(
        &mut self,
        callable: Callable,
        inputs: Vec<Option<Ref>>,
        count: usize,
        slot: Slot,
    ) -> Vec<usize> {
        let outputs: Vec<_> = (self.slots.len()..self.slots.len() + count).collect();
        self.slots.resize(self.slots.len() + count, slot);
        let (label, origins) = (Arc::clone(&self.label), self.origins.clone());
        self.steps.push(Step {
            callable,
            place: slot.place,
            inputs,
            outputs: outputs.clone(),
            varies: slot.varies,
            label,
            origins,
        });
        outputs
    }

    /// Adds a node of `program`, whose values are `items`.
    fn add(
        &mut self,
        program: &Program,
        node: &Node,
        selection: Selection,
        place: Place,
        items: &mut [Option<Item>],
    ) -> Result<()> {
        let inputs =
            node.inputs.iter().map(|input| input.map(|value| defined(items, value.0)).transpose());
        let inputs = inputs.collect::<Result<Vec<_>>>()?;
        let outputs = match selection {
            Selection::Host(selection) => {
                return self.add(program, node, *selection, Place::Host, items);
            }
            Selection::Decomposed(parts, selections) => {
                let mut inner = bind(&parts, inputs.into_iter().flatten());
                for (part, selection) in parts.nodes.iter().zip(selections) {
                    self.add(&parts, part, selection, place, &mut inner)?;
                }
                parts
                    .outputs
                    .iter()
                    .map(|output| defined(&inner, output.0))
                    .collect::<Result<_>>()?
            }
            selection => self.add_step(program, node, selection, self.actual(place), &inputs)?,
        };
        node.outputs.iter().zip(outputs).for_each(|(value, item)| items[value.0] = Some(item));
        Ok(())
    }

    fn add_step(
        &mut self,
        program: &Program,
        node: &Node,
        selection: Selection,
        mut place: Place,
        inputs: &[Option<Item>],
    ) -> Result<Vec<Item>> {
        let definition = &node.op.definition;
        let describes = matches!(definition.action, Action::Describe(_));
        let slots = || {
            let slot = |(index, item): (usize, &Option<Item>)| match item {
                Some(Item::Slot(slot)) => Some((definition.role(index), self.slots[*slot])),
                _ => None,
            };
            inputs.iter().enumerate().filter_map(slot)
        };
        let read =
            slots().map(|(role, slot)| match describes && role != Role::Host && slot.stable {
                true => slot.varies.min(Varies::ByShape),
                false => slot.varies,
            });
        let varies =
            if definition.pure { read.max().unwrap_or(Varies::Never) } else { Varies::ByRun };
        let data_shaped = match &selection {
            Selection::Kernel(callee) => {
                callee.kernel.table.flags & PLUGBAY_KERNEL_DEFINES_OUTPUTS != 0
            }
            Selection::Builtin => matches!(definition.action, Action::Container(_)),
            _ => true,
        };
        let stable = varies < Varies::ByRun
            || !data_shaped
                && slots().all(|(role, slot)| {
                    if role == Role::Host { slot.varies < Varies::ByRun } else { slot.stable }
                });
        if let (Action::Reshape, Some(Some(Item::Slot(slot)))) = (definition.action, inputs.first())
        {
            place = self.slots[*slot].place;
        }

        let mut refs = Vec::new();
        for (index, item) in inputs.iter().enumerate() {
            refs.push(match (item, definition.role(index)) {
                (None, _) => None,
                (Some(item), _) if definition.reads_only_shape(index) => Some(self.anywhere(item)),
                (Some(item @ Item::Constant(_)), Role::Host) => Some(self.anywhere(item)),
                (Some(item), Role::Host) => Some(self.at(item, Place::Host)?),
                // A kernel may yet consume it.
                (Some(Item::Constant(_)), _) if matches!(selection, Selection::Kernel(_)) => None,
                (Some(item), _) => Some(self.at(item, place)?),
            });
        }
        let callable = match (selection, &definition.control) {
            (Selection::Kernel(callee), _) => Callable::Kernel(
                self.bind_kernel(program, node, *callee, place, inputs, &mut refs)?,
            ),
            (_, Some(control)) => Callable::Control(Box::new(self.bodies(&control.flow, place)?)),
            (Selection::Part, _) => {
                let part = part_of(&node.op).expect("the planner gives each part its runner");
                let plugin = &self.device.queue().instance.kind.plugin.name;
                self.kernels.push(format!("{} ({plugin})", part.name()));
                Callable::Part(Arc::clone(part))
            }
            (Selection::Deferred, _) => Callable::Deferred(node.op.clone()),
            _ => Callable::Builtin(node.op.clone()),
        };
        Ok(self
            .push(callable, refs, node.outputs.len(), Slot { place, stable, varies })
            .into_iter()
            .map(Item::Slot)
            .collect())
    }

    /// Compiles the bodies of the node that is being added.
    fn bodies(&mut self, flow: &Flow<Program>, place: Place) -> Result<Flow<Executable>> {
        let (device, read) = (place.of(self.device), usize::from(matches!(flow, Flow::Loop(..))));
        flow.try_map(|body| {
            let mut body = body.clone();
            // Those of a decomposition stand for the node that it replaces.
            for node in body.nodes.iter_mut().filter(|node| node.origins.is_empty()) {
                if !body.values[node.outputs[0].0].is_conversion {
                    node.origins = self.origins.clone();
                }
            }
            let (executable, mut decisions) = compile_body(
                device,
                body,
                (self.strict, self.name),
                self.prepacked,
                Use::Body(read),
            )?;
            for decision in decisions.iter_mut().filter(|_| place == Place::Host) {
                (decision.route, decision.kernels) = (Route::Host, Vec::new());
            }
            self.decisions.append(&mut decisions);
            Ok(executable)
        })
    }

    /// Prepares a kernel with the node's constants, and fills in their `refs`.
    fn bind_kernel(
        &mut self,
        program: &Program,
        node: &Node,
        callee: Callee,
        place: Place,
        inputs: &[Option<Item>],
        refs: &mut [Option<Ref>],
    ) -> Result<Arc<Binding>> {
        // Shape arithmetic inside a decomposition would read as fallback.
        if !program.facts(node.outputs[0]).from_shapes {
            self.kernels.push(format!("{} ({})", node.op, callee.kernel.plugin.name));
        }
        let outputs = program.types(&node.outputs).unwrap_or_default();
        let context = OpContext { strict: self.strict, ..OpContext::new(place.of(self.device)) };
        let ty = |index: usize| program.facts(node.inputs[index]?).ty.clone();
        let constant = |index: usize| match &inputs[index] {
            Some(Item::Constant(array)) => Some(array),
            _ => None,
        };
        let signature =
            Signature::new((0..inputs.len()).map(|it| (ty(it), constant(it))), &outputs);
        let earlier = self.prepacked.find(&callee, &signature);
        let is_consumed = |mask: u64, index: usize| mask.unbounded_shr(index as u32) & 1 == 1;
        let mut data = Vec::new();
        for (index, known) in refs.iter().enumerate() {
            data.push(match (constant(index), known) {
                (Some(array), None)
                    if earlier.is_some_and(|it| is_consumed(it.consumed, index)) =>
                {
                    Some(Datum::Described(Type::of(array)))
                }
                (Some(array), None) => Some(self.upload(array, place)?),
                (Some(array), Some(_)) => Some(Datum::Array(array.clone())),
                (None, _) => ty(index).map(Datum::Described),
            });
        }
        let binding = match earlier {
            Some(earlier) => Arc::new(earlier.shared(callee, &context, &self.label)),
            None => {
                let sources: Vec<_> =
                    data.iter().map(|it| it.as_ref().map(Datum::source)).collect();
                let made =
                    Arc::new(Binding::new(callee, &context, &self.label, &sources, &outputs)?);
                let first = (0..inputs.len()).find(|&index| is_consumed(made.consumed, index));
                if let Some(consumed) = first.and_then(constant) {
                    self.prepacked.insert(consumed, signature, &made);
                }
                made
            }
        };
        for (index, (item, datum)) in inputs.iter().zip(data).enumerate() {
            if let (Some(Item::Constant(array)), Some(datum), None) = (item, datum, refs[index]) {
                refs[index] = Some(match is_consumed(binding.consumed, index) {
                    true => Ref::Constant(self.constant(Datum::Described(Type::of(array)))),
                    false => self.keep(array, place, datum),
                });
            }
        }
        Ok(binding)
    }
}
