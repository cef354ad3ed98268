//! A straight run of bound kernels, views and copies, with when each value dies.

use std::collections::{HashMap, HashSet};
use std::sync::{Arc, OnceLock};

use smallvec::{SmallVec, smallvec};

use super::bodies::Bodies;
use super::control;
use crate::kernels::{Binding, Data, Datum, OpContext, Source, Sources, Target};
use crate::ops::{Flow, Op};
use crate::plugin::check_cancellation;
use crate::{Code, Error, Result};

/// Where a step runs: on the executable's device, or on the CPU behind it.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub(crate) enum Place {
    Device,
    Host,
}

impl Place {
    pub(super) fn of(self, device: &Target) -> &Target {
        if self == Self::Host { device.cpu() } else { device }
    }
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Ref {
    Constant(usize),
    Slot(usize),
}

pub(crate) enum Callable {
    Kernel(Arc<Binding>),
    Builtin(Op),
    /// Routed at each run, as an eager call is.
    Deferred(Op),
    Control(Box<Flow<Executable>>),
    /// Copies its input from the other place.
    Move,
}

/// What a step's results can differ between.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Varies {
    /// It follows from constants, but was too large to fold, or is a loop.
    Never,
    ByShape,
    ByRun,
}

pub(crate) struct Step {
    pub callable: Callable,
    pub place: Place,
    pub inputs: Vec<Option<Ref>>,
    pub outputs: Vec<usize>,
    pub varies: Varies,
    pub label: Arc<str>,
    pub origins: SmallVec<[usize; 1]>,
}

impl Step {
    pub(crate) fn binding(&self) -> Option<&Arc<Binding>> {
        if let Callable::Kernel(binding) = &self.callable { Some(binding) } else { None }
    }

    fn slots_read(&self) -> impl Iterator<Item = usize> {
        self.inputs
            .iter()
            .filter_map(|input| if let Some(Ref::Slot(slot)) = input { Some(*slot) } else { None })
    }

    /// Runs an op. `dying` has a bit for each input that nothing reads afterwards.
    #[inline]
    pub(crate) fn run(
        &self,
        context: &OpContext<'_>,
        inputs: &[Option<Source<'_>>],
        dying: u64,
    ) -> Result<Data> {
        let data = match &self.callable {
            Callable::Kernel(binding) => binding.run(context, inputs, dying),
            Callable::Builtin(op) => context.builtin(op, inputs),
            Callable::Deferred(op) => context.apply(op, inputs),
            Callable::Move | Callable::Control(_) => {
                Err(Error::new(Code::Internal, "only an executable can run this step"))
            }
        }?;
        context.settle(&data)?;
        Ok(data)
    }
}

struct Visit {
    step: usize,
    /// A bit for each input that is read only here from now on.
    dying: u64,
    /// The slots to empty afterwards, which gives their memory back for the next step.
    dead: Vec<usize>,
}

/// The results of the steps that need not run again: for one shape of the inputs, or for any.
pub(crate) struct ShapeConstants(Vec<Datum>);

/// Steps that were planned for the device but needed the CPU: their origins, and why.
pub(crate) type Fallbacks = Vec<(SmallVec<[usize; 1]>, String)>;

/// What a run gives.
pub(crate) struct Outcome {
    pub outputs: Data,
    /// Made by a run that was given none.
    pub memo: Option<ShapeConstants>,
    pub fallbacks: Fallbacks,
}

/// The executable's inputs are its first slots. Concurrent runs share it.
pub(crate) struct Executable {
    steps: Vec<Step>,
    constants: Vec<Datum>,
    slots: usize,
    outputs: Vec<Ref>,
    /// Of the steps that never vary, and of those that vary by shape: the results that a step which
    /// varies more, or the caller, reads.
    remembered: [Vec<usize>; 2],
    /// The first of those, once a run has made them.
    invariants: OnceLock<ShapeConstants>,
    /// By how much a step must vary to be among them.
    schedules: [Vec<Visit>; 3],
}

impl Executable {
    pub(super) fn new(
        steps: Vec<Step>,
        constants: Vec<Datum>,
        slots: usize,
        outputs: Vec<Ref>,
    ) -> Self {
        let results = || {
            outputs
                .iter()
                .filter_map(|output| if let Ref::Slot(slot) = output { Some(*slot) } else { None })
        };
        let remembered = [Varies::Never, Varies::ByShape].map(|varies| {
            let readers = steps.iter().filter(|step| step.varies > varies);
            let wanted: HashSet<_> = readers.flat_map(Step::slots_read).chain(results()).collect();
            let made = steps.iter().filter(|step| step.varies == varies);
            let made = made.flat_map(|step| &step.outputs).copied();
            made.filter(|slot| wanted.contains(slot)).collect::<Vec<_>>()
        });

        let schedule = |least: Varies| {
            let mut live = vec![false; slots];
            results().chain(remembered.concat()).for_each(|slot| live[slot] = true);
            let mut visits = Vec::new();
            for (index, step) in
                steps.iter().enumerate().rev().filter(|(_, step)| step.varies >= least)
            {
                let dies = |input: &Option<Ref>| matches!(input, Some(Ref::Slot(slot)) if !live[*slot] && step.slots_read().filter(|read| read == slot).count() == 1);
                let dying = step
                    .inputs
                    .iter()
                    .take(64)
                    .rev()
                    .fold(0, |mask, input| mask << 1 | u64::from(dies(input)));
                let touched = step.slots_read().chain(step.outputs.iter().copied());
                let dead =
                    touched.filter(|&slot| !std::mem::replace(&mut live[slot], true)).collect();
                visits.push(Visit { step: index, dying, dead });
            }
            visits.reverse();
            visits
        };
        let schedules = [Varies::Never, Varies::ByShape, Varies::ByRun].map(schedule);
        Self {
            steps,
            constants,
            slots,
            outputs,
            remembered,
            invariants: OnceLock::new(),
            schedules,
        }
    }

    /// The memory that one of its memos keeps alive, beyond what the executable keeps itself.
    pub(crate) fn bytes_of(&self, memo: &ShapeConstants) -> usize {
        let mut storages: HashMap<_, _> = (memo.0.iter().flat_map(Datum::storages))
            .map(|storage| (Arc::as_ptr(storage), storage.size))
            .collect();
        let own =
            self.constants.iter().chain(self.invariants.get().into_iter().flat_map(|it| &it.0));
        for storage in own.flat_map(Datum::storages) {
            storages.remove(&Arc::as_ptr(storage));
        }
        let table = |datum: &Datum| if let Datum::Array(array) = datum { array.size() } else { 0 };
        storages.into_values().chain(memo.0.iter().map(table)).sum()
    }

    /// The one step, if the executable does nothing but apply it on the device to the inputs in order.
    pub(crate) fn sole_step(&self, inputs: usize) -> Option<&Step> {
        let [step] = &self.steps[..] else { return None };
        let direct = step.place == Place::Device
            && !matches!(step.callable, Callable::Control(_))
            && step.inputs.iter().copied().eq((0..inputs).map(|slot| Some(Ref::Slot(slot))))
            && step.outputs.iter().map(|&slot| Ref::Slot(slot)).eq(self.outputs.iter().copied());
        direct.then_some(step)
    }

    /// Runs on the device that it was compiled for. `memo` is from a run on inputs of the same shapes.
    pub(crate) fn run(
        &self,
        device: &Target,
        inputs: impl Iterator<Item = Datum>,
        memo: Option<&ShapeConstants>,
        strict: bool,
    ) -> Result<Outcome> {
        let mut slots: Vec<Option<Datum>> = inputs.map(Some).collect();
        slots.resize_with(self.slots, || None);
        // A run that made a memo also made the invariants.
        let known = [self.invariants.get(), memo];
        for (remembered, memo) in self.remembered.iter().zip(known) {
            for (&slot, datum) in remembered.iter().zip(memo.map_or(&[][..], |memo| &memo.0)) {
                slots[slot] = Some(datum.clone());
            }
        }
        let mut fallbacks = Vec::new();
        for visit in &self.schedules[known.iter().flatten().count()] {
            check_cancellation()?;
            let step = &self.steps[visit.step];
            let sources = step
                .inputs
                .iter()
                .map(|input| input.map(|input| self.get(&slots, input).source()))
                .collect::<Sources>();
            let context = OpContext { strict, ..OpContext::new(step.place.of(device)) };
            let outputs = match (&step.callable, sources.first().copied().flatten()) {
                (Callable::Move, Some(source)) => {
                    let from = if step.place == Place::Host { device } else { device.cpu() };
                    smallvec![Datum::View(OpContext::new(from).send(source, context.device)?)]
                }
                (Callable::Control(flow), _) => {
                    let (name, node) = (flow.name(), &*step.label);
                    let _span =
                        tracing::trace_span!(target: "plugbay::op", "op", name, node).entered();
                    let inputs = sources.iter().map(|source| source.map(Source::to_datum));
                    let mut bodies = Bodies::new(&context, &mut fallbacks);
                    control::run(&mut bodies, flow, inputs.collect())
                        .map_err(|error| error.context(&step.label))?
                        .into()
                }
                _ => step
                    .run(&context, &sources, visit.dying)
                    .map_err(|error| error.context(&step.label))?,
            };
            drop(sources);
            fallbacks.extend(context.fallback.take().map(|reason| (step.origins.clone(), reason)));
            step.outputs.iter().zip(outputs).for_each(|(&slot, datum)| slots[slot] = Some(datum));
            visit.dead.iter().for_each(|&slot| slots[slot] = None);
        }
        let remember = |remembered: &[usize]| {
            ShapeConstants(
                remembered.iter().map(|&slot| self.get(&slots, Ref::Slot(slot)).clone()).collect(),
            )
        };
        if known[0].is_none() {
            _ = self.invariants.set(remember(&self.remembered[0]));
        }
        let outputs = self.outputs.iter().map(|&output| self.get(&slots, output).clone()).collect();
        let memo = memo.is_none().then(|| remember(&self.remembered[1]));
        Ok(Outcome { outputs, memo, fallbacks })
    }

    fn get<'a>(&'a self, slots: &'a [Option<Datum>], input: Ref) -> &'a Datum {
        match input {
            Ref::Constant(index) => &self.constants[index],
            Ref::Slot(slot) => {
                slots[slot].as_ref().expect("a slot is emptied only after its last use")
            }
        }
    }
}
