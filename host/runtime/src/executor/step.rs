//! The steps of an executable, and the order in which their values die.

use std::sync::Arc;

use smallvec::SmallVec;

use super::Executable;
use crate::kernels::{Binding, Data, OpContext, Part, Source, Target};
use crate::ops::{Action, Flow, Op};
use crate::{Code, Error, Result};

/// Where a step runs: on the executable's device, or on the CPU behind it.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub(super) enum Place {
    Device,
    Host,
}

impl Place {
    pub(super) fn of(self, device: &Target) -> &Target {
        if self == Self::Host { device.cpu() } else { device }
    }
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Ref {
    Constant(usize),
    Slot(usize),
}

pub(super) enum Callable {
    Kernel(Arc<Binding>),
    Builtin(Op),
    /// A Concat from an input to an output, which may come back as the next input.
    Append(Op),
    /// Routed at each run, as an eager call is.
    Deferred(Op),
    Control(Box<Flow<Executable>>),
    Part(Arc<dyn Part>),
    /// Copies its input from the other place.
    Move,
}

/// What a step's results can differ between.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Varies {
    /// It follows from constants, but was too large to fold, or is a loop.
    Never,
    ByShape,
    ByRun,
}

pub(super) struct Step {
    pub callable: Callable,
    pub place: Place,
    pub inputs: Vec<Option<Ref>>,
    pub outputs: Vec<usize>,
    pub varies: Varies,
    pub label: Arc<str>,
    pub origins: SmallVec<[usize; 1]>,
}

impl Step {
    pub(super) fn slots_read(&self) -> impl Iterator<Item = usize> {
        self.inputs.iter().flatten().filter_map(|input| input.slot())
    }

    /// The same, each after its index among the inputs.
    pub(super) fn indexed_slots(&self) -> impl Iterator<Item = (usize, usize)> {
        self.inputs.iter().enumerate().filter_map(|(index, input)| Some((index, (*input)?.slot()?)))
    }

    pub(super) fn op(&self) -> Option<&Op> {
        match &self.callable {
            Callable::Kernel(binding) => Some(binding.op()),
            Callable::Builtin(op) | Callable::Append(op) | Callable::Deferred(op) => Some(op),
            Callable::Control(_) | Callable::Part(_) | Callable::Move => None,
        }
    }

    /// Runs an op. `dying` has a bit for each input that nothing reads afterwards.
    #[inline]
    pub(super) fn run(
        &self,
        context: &OpContext<'_>,
        inputs: &[Option<Source<'_>>],
        dying: u64,
    ) -> Result<Data> {
        let data = match &self.callable {
            Callable::Kernel(binding) => binding.run(context, inputs, dying),
            Callable::Builtin(op) => context.builtin(op, inputs),
            Callable::Append(op) => context.append(op, inputs),
            Callable::Part(part) => part.run(context, inputs),
            Callable::Deferred(op) => context.apply(op, inputs),
            Callable::Move | Callable::Control(_) => {
                Err(Error::new(Code::Internal, "only an executable can run this step"))
            }
        }?;
        context.settle(&data)?;
        Ok(data)
    }

    fn action(&self) -> Option<Action> {
        if let Callable::Builtin(op) = &self.callable { Some(op.definition.action) } else { None }
    }
}

impl Ref {
    pub(super) fn slot(self) -> Option<usize> {
        if let Self::Slot(slot) = self { Some(slot) } else { None }
    }
}

/// Finds the Concats that join a view of one of the first `inputs` slots and more, to make an output.
pub(super) fn find_appends(steps: &mut [Step], slots: usize, inputs: usize, outputs: &[Ref]) {
    let first = |step: &Step| step.inputs.first().copied()??.slot();
    let mut is_output = vec![false; slots];
    outputs.iter().filter_map(|output| output.slot()).for_each(|slot| is_output[slot] = true);
    for step in steps.iter().rev().filter(|step| matches!(step.action(), Some(Action::Reshape))) {
        first(step).into_iter().for_each(|slot| is_output[slot] |= is_output[step.outputs[0]]);
    }
    let mut is_input: Vec<_> = (0..slots).map(|slot| slot < inputs).collect();
    for step in steps {
        match (step.action().filter(|_| first(step).is_some_and(|it| is_input[it])), &step.callable)
        {
            (Some(Action::Reshape | Action::View(_)), _) => {
                step.outputs.iter().for_each(|&slot| is_input[slot] = true);
            }
            (Some(Action::Concat | Action::Splice(_)), Callable::Builtin(op))
                if is_output[step.outputs[0]] =>
            {
                step.callable = Callable::Append(op.clone());
            }
            _ => {}
        }
    }
}

/// A step's turn in a run.
pub(super) struct Visit {
    pub step: usize,
    /// A bit for each input that is read only here from now on.
    pub dying: u64,
    /// The slots to empty afterwards, which gives their memory back for the next step.
    pub dead: SmallVec<[usize; 2]>,
}

/// The turns of the steps that vary at least this much. The slots that are `live` outlast them.
pub(super) fn visits(steps: &[Step], least: Varies, mut live: Vec<bool>) -> Vec<Visit> {
    let mut visits = Vec::new();
    for (index, step) in steps.iter().enumerate().rev().filter(|(_, step)| step.varies >= least) {
        let is_last = |slot: usize| {
            !live[slot] && step.slots_read().filter(|&read| read == slot).count() == 1
        };
        let dies = |input: &Option<Ref>| input.and_then(Ref::slot).is_some_and(is_last);
        let dying = step
            .inputs
            .iter()
            .take(64)
            .rev()
            .fold(0, |mask, input| mask << 1 | u64::from(dies(input)));
        let touched = step.slots_read().chain(step.outputs.iter().copied());
        let dead = touched.filter(|&slot| !std::mem::replace(&mut live[slot], true)).collect();
        visits.push(Visit { step: index, dying, dead });
    }
    visits.reverse();
    visits
}
