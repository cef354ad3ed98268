//! A program's steps on one device, with what runs have worked out about them so far.

use std::collections::HashMap;
use std::sync::{Arc, OnceLock};

use smallvec::SmallVec;

use super::Use;
use super::decoding::Decoding;
use super::frame::Frame;
use super::shape_cache::{Key, ShapeCache, Specialization};
use super::step::{Callable, Place, Ref, Step, Varies, Visit, visits};
use super::stretch::{self, Stretch};
use crate::Result;
use crate::kernels::{Binding, Data, Datum, OpContext, Source};

/// Steps that were planned for the device but needed the CPU: their origins, and why.
pub(crate) type Fallbacks = Vec<(SmallVec<[usize; 1]>, String)>;

/// What a run gives.
pub(crate) struct Outcome {
    pub outputs: Data,
    pub fallbacks: Fallbacks,
}

/// Its inputs are its first slots. Concurrent runs share it, on any streams of its device.
pub(crate) struct Executable {
    /// Before the steps, so that recordings go before what they use.
    shapes: ShapeCache,
    decoding: Option<Decoding>,
    pub(super) steps: Vec<Step>,
    pub(super) constants: Vec<Datum>,
    pub(super) outputs: Vec<Ref>,
    /// Of the steps that never vary, and of those that vary by shape: the results that a step which
    /// varies more, or the caller, reads.
    remembered: [Vec<usize>; 2],
    /// For each slot, its list and its place there, if it is one of those.
    pub(super) homes: Vec<Option<(u8, u32)>>,
    /// The first list's values, once a run has made them.
    invariants: OnceLock<Vec<Datum>>,
    /// By how much a step must vary to be among them.
    visits: [Vec<Visit>; 3],
    /// Of the steps that vary by run. Found when a shape first returns.
    stretches: OnceLock<Vec<Stretch>>,
}

impl Executable {
    pub(super) fn new(
        steps: Vec<Step>,
        constants: Vec<Datum>,
        slots: usize,
        outputs: Vec<Ref>,
        usage: Use,
    ) -> Self {
        let mut live = vec![false; slots];
        outputs.iter().filter_map(|output| output.slot()).for_each(|slot| live[slot] = true);
        let mut homes = vec![None; slots];
        let remembered = [Varies::Never, Varies::ByShape].map(|varies| {
            let mut wanted = live.clone();
            let readers = steps.iter().filter(|step| step.varies > varies);
            readers.flat_map(Step::slots_read).for_each(|slot| wanted[slot] = true);
            let made = steps.iter().filter(|step| step.varies == varies);
            let made = made.flat_map(|step| &step.outputs).copied();
            made.filter(|&slot| wanted[slot]).collect::<Vec<_>>()
        });
        remembered[0].iter().for_each(|&slot| live[slot] = true);
        let decoding = Decoding::new(&steps, &live);
        for (list, slots) in (0..).zip(&remembered) {
            for (index, &slot) in (0..).zip(slots) {
                (homes[slot], live[slot]) = (Some((list, index)), true);
            }
        }
        let visits = [Varies::Never, Varies::ByShape, Varies::ByRun]
            .map(|least| visits(&steps, least, live.clone()));
        let (shapes, (invariants, stretches)) =
            (ShapeCache::new(usage, visits[2].len()), Default::default());
        Self {
            shapes,
            decoding,
            steps,
            constants,
            outputs,
            remembered,
            homes,
            invariants,
            visits,
            stretches,
        }
    }

    /// The one step, if it does nothing but apply that on the device to its inputs in order.
    fn sole_step(&self, inputs: usize) -> Option<&Step> {
        let [step] = &self.steps[..] else { return None };
        let direct = step.place == Place::Device
            && !matches!(step.callable, Callable::Control(_))
            && step.inputs.iter().copied().eq((0..inputs).map(|slot| Some(Ref::Slot(slot))))
            && step.outputs.iter().map(|&slot| Ref::Slot(slot)).eq(self.outputs.iter().copied());
        direct.then_some(step)
    }

    /// The kernel of such a step.
    pub(crate) fn sole_kernel(&self, inputs: usize) -> Option<&Arc<Binding>> {
        if let Callable::Kernel(kernel) = &self.sole_step(inputs)?.callable {
            Some(kernel)
        } else {
            None
        }
    }

    /// Whether warm runs have shown that its launches follow from its inputs' layouts alone.
    pub(crate) fn is_straight(&self) -> bool {
        let covered = |all: &Vec<Stretch>| all.iter().map(|it| it.visits.len()).sum::<usize>();
        self.stretches.get().map(covered) == Some(self.visits[2].len())
    }

    /// Runs it as one op, and remembers nothing of these shapes. Fallback goes to the context.
    #[inline]
    pub(crate) fn apply(
        &self,
        context: &OpContext<'_>,
        inputs: &[Option<Source<'_>>],
    ) -> Result<Data> {
        if let Some(step) = self.sole_step(inputs.len()) {
            return step.run(context, inputs, 0).map_err(|error| error.context(&step.label));
        }
        let inputs = inputs.iter().flatten().map(|source| source.to_datum()).collect();
        let Outcome { outputs, fallbacks } = self.run_first(context, inputs)?.finish();
        fallbacks.into_iter().try_for_each(|(_, reason)| context.fall_back(reason))?;
        Ok(outputs)
    }

    /// Runs it on a stream of the device that it was compiled for.
    pub(crate) fn run(&self, context: &OpContext<'_>, inputs: Vec<Datum>) -> Result<Outcome> {
        let known = self.shapes.get(&Key::of(&inputs));
        Ok(self.run_with(context, inputs, known)?.0)
    }

    /// As [`run`](Self::run), for a caller that keeps what it `last` gave, however large that is.
    pub(super) fn run_again(
        &self,
        context: &OpContext<'_>,
        inputs: Vec<Datum>,
        last: &mut Option<Arc<Specialization>>,
    ) -> Result<Outcome> {
        let key = Key::of(&inputs);
        if last.take_if(|last| last.key != key).is_some() {
            context.device.queue().sizes_changed();
        }
        let known = last.take().or_else(|| self.shapes.get(&key));
        let (outcome, used) = self.run_with(context, inputs, known)?;
        if used.is_none() {
            context.device.queue().sizes_changed();
        }
        *last = used;
        Ok(outcome)
    }

    #[inline]
    fn run_with(
        &self,
        context: &OpContext<'_>,
        inputs: Vec<Datum>,
        known: Option<Arc<Specialization>>,
    ) -> Result<(Outcome, Option<Arc<Specialization>>)> {
        if let Some(known) = known {
            return Ok((self.run_warm(context, inputs, &known)?, Some(known)));
        }
        let key = Key::of(&inputs);
        if let Some((decoding, invariants)) = self.decoding.as_ref().zip(self.invariants.get())
            && decoding.takes(&inputs, &key)
        {
            let mut frame = Frame::new(self, inputs, [invariants, &[]]);
            decoding.run(context, &mut frame)?;
            return Ok((frame.finish(), None));
        }
        let frame = self.run_first(context, inputs)?;
        let made = Arc::new(Specialization::new(key, frame.copies(&self.remembered[1])));
        self.shapes.insert(&made, self.bytes_of(&made.constants));
        Ok((frame.finish(), Some(made)))
    }

    /// Works out every step that depends on the inputs or on their shapes.
    fn run_first(&self, context: &OpContext<'_>, inputs: Vec<Datum>) -> Result<Frame<'_>> {
        let invariants = self.invariants.get();
        let mut frame = Frame::new(self, inputs, [invariants.map_or(&[], Vec::as_slice), &[]]);
        for visit in &self.visits[usize::from(invariants.is_some())] {
            frame.visit(context, visit)?;
        }
        if invariants.is_none() {
            _ = self.invariants.set(frame.copies(&self.remembered[0]));
        }
        Ok(frame)
    }

    fn run_warm(
        &self,
        context: &OpContext<'_>,
        inputs: Vec<Datum>,
        known: &Specialization,
    ) -> Result<Outcome> {
        let invariants = self.invariants.get().expect("the run that made `known` made these");
        let mut frame = Frame::new(self, inputs, [invariants, &known.constants]);
        let visits = &self.visits[2];
        // No lock is held meanwhile, since a child that is forked then would wait for it for ever.
        if self.stretches.get().is_none() {
            _ = self.stretches.set(stretch::find_for_a_shape(self, visits, context.device));
        }
        let stretches = self.stretches.get().expect("they were just set");
        stretch::run_all(context, &mut frame, visits, stretches, known.schedules(stretches.len()))?;
        Ok(frame.finish())
    }

    /// The memory that the constants of one shape keep alive, beyond what it keeps itself.
    fn bytes_of(&self, constants: &[Datum]) -> usize {
        let mut storages: HashMap<_, _, foldhash::fast::FixedState> = (constants.iter())
            .flat_map(Datum::storages)
            .map(|storage| (Arc::as_ptr(storage), storage.size))
            .collect();
        let own = self.constants.iter().chain(self.invariants.get().into_iter().flatten());
        for storage in own.flat_map(Datum::storages) {
            if storages.is_empty() {
                break;
            }
            storages.remove(&Arc::as_ptr(storage));
        }
        let table = |datum: &Datum| if let Datum::Array(array) = datum { array.size() } else { 0 };
        storages.into_values().chain(constants.iter().map(table)).sum()
    }
}
