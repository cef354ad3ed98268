//! The way back through a tape's records, from the targets to the sources.

use std::mem;

use super::Recorder;
use super::log::{End, Log, Recipe, Slot};
use super::taped_op::{Saved, TapedOp};
use crate::plugin::check_cancellation;
use crate::tensor::shape;
use crate::{Code, Error, Placement, Result, Tensor};

pub(super) fn gradients(
    tape: &Recorder,
    targets: &[(&Tensor, &Tensor)],
    sources: &[&Tensor],
) -> Result<Vec<Tensor>> {
    targets.iter().try_for_each(|(target, seed)| check_seed(target, seed))?;
    let mut state = tape.usable()?;
    if !state.started {
        let message = "this tape has recorded nothing; compute the target while it records";
        return Err(Error::new(Code::FailedPrecondition, message));
    }
    let is_late = |target: &&Tensor| {
        state.ended.is_some_and(|end| end.precedes(target.id())) && state.log.slot(target).is_none()
    };
    if let Some(target) = targets.iter().map(|(target, _)| *target).find(is_late) {
        return Err(Error::new(
            Code::FailedPrecondition,
            format!(
                "the tape did not see the target, {target:?}; compute it while the tape records"
            ),
        ));
    }
    let slot_of = |(index, source): (usize, &&Tensor)| {
        state.log.slot(source).ok_or_else(|| {
            let message = format!(
                "source {index}, {source:?}, is not on the tape; `watch` it before it is used"
            );
            Error::new(Code::FailedPrecondition, message)
        })
    };
    let slots = sources.iter().enumerate().map(slot_of).collect::<Result<Vec<_>>>()?;
    let seeds: Vec<_> = targets.iter().map(|(target, _)| state.log.slot(target)).collect();
    let mut sweep = Sweep::new(&state.log, &slots);
    let count = state.log.len();
    state.spent = !tape.persistent;
    let mut own = state.spent.then(|| mem::take(&mut state.log));
    // Rules run ops, which this tape may be recording.
    drop(state);

    Placement::Copy.scope(|| {
        for (slot, (target, seed)) in seeds.into_iter().zip(targets) {
            if let Some(slot) = slot {
                sweep.add(slot, seed.to(target.device())?)?;
            }
        }
        for index in (0..count).rev() {
            check_cancellation()?;
            let visit = match &mut own {
                Some(log) => (sweep.visit(log, index), log.pop()).0,
                None => sweep.visit(&tape.state.lock().log, index),
            };
            visit.map_or(Ok(()), |visit| sweep.go_back(visit))?;
        }
        own.take().into_iter().for_each(Log::recycle);
        let found = |(source, slot): (&&Tensor, &Slot)| match &sweep.gradients[at(*slot)] {
            Some(gradient) => gradient.to(source.device()),
            None => source.full_like(0.0),
        };
        sources.iter().zip(&slots).map(found).collect()
    })
}

fn check_seed(target: &Tensor, seed: &Tensor) -> Result<()> {
    if !target.dtype().is_float() {
        return Err(Error::invalid(format!(
            "the target {target:?} is not floating-point, so it has no gradient"
        )));
    }
    if shape::may_equal(target.shape(), seed.shape()) && target.dtype() == seed.dtype() {
        return Ok(());
    }
    Err(Error::invalid(format!(
        "the gradient for {target:?} must have its dtype and shape, but is {seed:?}"
    )))
}

fn at(slot: Slot) -> usize {
    slot.get() as usize
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Need {
    /// It does not depend on a source.
    None,
    OnTheWay,
    Source,
}

struct Sweep {
    /// By slot, as is the next.
    needs: Vec<Need>,
    gradients: Vec<Option<Tensor>>,
}

/// One record that a gradient has reached.
struct Visit {
    recipe: Recipe,
    /// The inputs that need a gradient.
    wanted: Vec<(usize, Slot)>,
    inputs: Vec<Option<Saved>>,
    outputs: Vec<Saved>,
    gradients: Vec<Option<Tensor>>,
}

impl Sweep {
    fn new(log: &Log, sources: &[Slot]) -> Self {
        let mut needs = vec![Need::None; log.slot_limit()];
        sources.iter().for_each(|&source| needs[at(source)] = Need::Source);
        for (inputs, outputs) in (0..log.len()).map(|index| log.ends(index)) {
            if inputs.iter().filter_map(|end| end.slot).any(|slot| needs[at(slot)] != Need::None) {
                for slot in outputs.iter().filter_map(|end| end.slot) {
                    if needs[at(slot)] == Need::None {
                        needs[at(slot)] = Need::OnTheWay;
                    }
                }
            }
        }
        Self { gradients: vec![None; needs.len()], needs }
    }

    fn add(&mut self, slot: Slot, gradient: Tensor) -> Result<()> {
        let sum = &mut self.gradients[at(slot)];
        *sum = Some(match sum.take() {
            Some(so_far) => (&so_far + &gradient)?,
            None => gradient,
        });
        Ok(())
    }

    fn visit(&mut self, log: &Log, index: usize) -> Option<Visit> {
        let (inputs, outputs) = log.ends(index);
        outputs
            .iter()
            .find(|end| end.slot.is_some_and(|slot| self.gradients[at(slot)].is_some()))?;
        let needed = |end: &End| end.slot.filter(|&slot| self.needs[at(slot)] != Need::None);
        let wanted: Vec<_> = inputs
            .iter()
            .enumerate()
            .filter_map(|(index, end)| Some((index, needed(end)?)))
            .collect();
        let take = |end: &End| match at(end.slot?) {
            slot if self.needs[slot] == Need::Source => self.gradients[slot].clone(),
            slot => self.gradients[slot].take(),
        };
        let gradients = outputs.iter().map(take).collect();
        (!wanted.is_empty()).then(|| Visit {
            recipe: log.recipe(index).clone(),
            wanted,
            inputs: inputs.iter().map(|end| log.saved(end)).collect(),
            outputs: outputs.iter().filter_map(|end| log.saved(end)).collect(),
            gradients,
        })
    }

    fn go_back(&mut self, visit: Visit) -> Result<()> {
        let Visit { recipe, wanted, inputs, outputs, gradients } = visit;
        let device = gradients.iter().flatten().next().expect("a gradient reached it").device();
        match recipe {
            Recipe::Op(op, rule, within) => {
                let step = TapedOp {
                    op: &op,
                    device,
                    inputs: &inputs,
                    outputs: &outputs,
                    gradients: &gradients,
                };
                let explain = |error: Error| match &within {
                    Some(within) => error.context(within),
                    None => error,
                };
                let rule = rule.ok_or_else(|| explain(step.no_gradient("")))?;
                for (index, slot) in wanted {
                    let gradient =
                        (rule.gradient)(&step, index).map_err(|error| match error.code() {
                            Code::Unimplemented => error,
                            _ => error.context(format_args!("the gradient of {op}")),
                        });
                    self.add(slot, gradient.map_err(explain)?)?;
                }
            }
            Recipe::GradientEdge(edge) => {
                let ends = inputs.iter().flatten().chain(&outputs).filter(|_| edge.keeps);
                let kept: Vec<_> = ends.filter_map(Saved::tensor).cloned().collect();
                let given = outputs.iter().zip(&gradients).map(|(output, gradient)| {
                    gradient.clone().map_or_else(|| output.zeros(device), Ok)
                });
                let mut found = (edge.backward)(&kept, &given.collect::<Result<Vec<_>>>()?)?;
                for (index, slot) in wanted {
                    found[index].take().map_or(Ok(()), |gradient| self.add(slot, gradient))?;
                }
            }
        }
        Ok(())
    }
}
