//! The values of one run, and a step that is worked out on them as it comes.

use std::sync::Arc;

use smallvec::smallvec;

use super::bodies::Bodies;
use super::control;
use super::executable::{Executable, Fallbacks, Outcome};
use super::shape_cache::SMALL;
use super::step::{Callable, Place, Ref, Step, Visit};
use crate::Result;
use crate::kernels::{Datum, OpContext, Source, Sources};
use crate::ops::Operand;
use crate::plugin::check_cancellation;
use crate::tensor::{View, shape};

pub(super) struct Frame<'a> {
    pub executable: &'a Executable,
    pub slots: Vec<Option<Datum>>,
    /// What earlier runs left for the slots that never vary, and for those that vary by shape.
    known: [&'a [Datum]; 2],
    fallbacks: Fallbacks,
}

impl<'a> Frame<'a> {
    #[inline]
    pub(super) fn new(
        executable: &'a Executable,
        inputs: Vec<Datum>,
        known: [&'a [Datum]; 2],
    ) -> Self {
        let mut slots: Vec<_> = inputs.into_iter().map(Some).collect();
        slots.resize_with(executable.homes.len(), || None);
        Self { executable, slots, known, fallbacks: Vec::new() }
    }

    #[inline]
    fn get(&self, input: Ref) -> &Datum {
        match input {
            Ref::Constant(index) => &self.executable.constants[index],
            Ref::Slot(slot) => self.slots[slot].as_ref().unwrap_or_else(|| {
                let home = self.executable.homes[slot];
                let (list, index) = home.expect("a slot is emptied only after its last use");
                &self.known[usize::from(list)][index as usize]
            }),
        }
    }

    #[inline]
    pub(super) fn view(&self, slot: usize) -> Option<&View> {
        if let Some(Datum::View(view)) = &self.slots[slot] { Some(view) } else { None }
    }

    pub(super) fn copies(&self, slots: &[usize]) -> Vec<Datum> {
        slots.iter().map(|&slot| self.get(Ref::Slot(slot)).clone()).collect()
    }

    /// Whether what is left of a step's results is small enough for a schedule to keep. A view holds all
    /// of its storage, which costs nothing only if the executable holds that too.
    pub(super) fn made_little(&self, step: &Step) -> bool {
        let held =
            || self.executable.constants.iter().chain(self.known[0]).flat_map(Datum::storages);
        step.outputs.iter().filter_map(|&slot| self.slots[slot].as_ref()).all(|datum| {
            let Operand { dtype, shape, .. } = datum.source().operand();
            matches!(datum, Datum::View(_) | Datum::Array(_))
                && shape::byte_size(dtype, shape).is_ok_and(|size| size <= SMALL)
                && datum
                    .storages()
                    .all(|it| it.size <= SMALL || held().any(|own| Arc::ptr_eq(own, it)))
        })
    }

    #[inline]
    pub(super) fn finish(self) -> Outcome {
        let outputs = self.executable.outputs.iter().map(|&output| self.get(output).clone());
        Outcome { outputs: outputs.collect(), fallbacks: self.fallbacks }
    }

    /// `run` is the context of the whole run.
    pub(super) fn visit(&mut self, run: &OpContext<'_>, visit: &Visit) -> Result<()> {
        check_cancellation()?;
        let (step, device) = (&self.executable.steps[visit.step], run.device);
        step.announce(run);
        let sources = step.inputs.iter().map(|input| input.map(|input| self.get(input).source()));
        let (sources, context) = (sources.collect::<Sources>(), run.on(step.place.of(device)));
        let outputs = match (&step.callable, sources.first().copied().flatten()) {
            (Callable::Move, Some(source)) => {
                let from = if step.place == Place::Host { device } else { device.cpu() };
                let sent = run.on(from).send(source, context.device);
                drop(sources);
                smallvec![Datum::View(sent?)]
            }
            (Callable::Control(flow), _) => {
                let (name, node) = (flow.name(), &*step.label);
                let _span = tracing::trace_span!(target: "plugbay::op", "op", name, node).entered();
                let inputs =
                    sources.into_iter().map(|source| source.map(Source::to_datum)).collect();
                let mut bodies = Bodies::new(&context, &mut self.fallbacks);
                let outputs = control::run(&mut bodies, flow, inputs);
                outputs.map_err(|error| error.context(&step.label))?.into()
            }
            _ => {
                let outputs = step.run(&context, &sources, visit.dying);
                drop(sources);
                outputs.map_err(|error| error.context(&step.label))?
            }
        };
        if let Some(reason) = context.fallback.take().filter(|_| run.dry_run.is_none()) {
            self.fallbacks.push((step.origins.clone(), reason));
        }
        step.outputs.iter().zip(outputs).for_each(|(&slot, datum)| self.slots[slot] = Some(datum));
        visit.dead.iter().for_each(|&slot| self.slots[slot] = None);
        Ok(())
    }
}

impl Step {
    /// Tells a profiler whose launches come next.
    #[inline]
    pub(super) fn announce(&self, context: &OpContext<'_>) {
        if let Some(profiler) = context.profiler {
            profiler.origin.set(self.origins.first().copied().unwrap_or(usize::MAX));
        }
    }
}
