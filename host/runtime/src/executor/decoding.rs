//! Runs that continue a growing cache. Their shapes never come back, but only the steps near the cache
//! see that: the rest get the same layouts, and the same sizes, for every token.
//!
//! Two runs in a row show which steps are *steady* in that way. Stretches of those then have schedules
//! that no shape of the model's owns. Each run compares all that a schedule depends on, so a step that
//! only seemed steady costs time, and never a wrong result.

use std::collections::VecDeque;
use std::hash::BuildHasher;
use std::sync::OnceLock;

use foldhash::fast::FixedState;
use parking_lot::Mutex;

use super::Executable;
use super::frame::Frame;
use super::shape_cache::Key;
use super::step::{Callable, Step, Varies, Visit};
use super::stretch::{self, Read, Schedules, Stretch};
use crate::Result;
use crate::kernels::{Datum, OpContext};
use crate::ops::Role;
use crate::plugin::PerProcess;

/// A shape that returns within this many runs is of a cache that has stopped growing.
const RECENT_SHAPES: usize = 4;

pub(super) struct Decoding {
    /// Of the steps that vary by shape or by run.
    visits: Vec<Visit>,
    /// For each slot, whether it varies by run.
    by_run: Vec<bool>,
    state: PerProcess<State>,
}

#[derive(Default)]
struct State {
    stretches: OnceLock<(Vec<Stretch>, Vec<Schedules>)>,
    shapes: Mutex<VecDeque<u64>>,
    /// For each visit that a stretch could have, a hash of what it was given in the last run.
    surveyed: Mutex<Vec<Option<u64>>>,
}

fn hash(key: &Key) -> u64 {
    FixedState::default().hash_one(&key.0[..])
}

impl Decoding {
    /// `None` unless a step appends to a cache. The slots that are `live` outlast a run.
    pub(super) fn new(steps: &[Step], live: &[bool]) -> Option<Self> {
        steps.iter().find(|step| matches!(step.callable, Callable::Append(_)))?;
        let mut by_run = vec![true; live.len()];
        for step in steps.iter().filter(|step| step.varies < Varies::ByRun) {
            step.outputs.iter().for_each(|&slot| by_run[slot] = false);
        }
        let visits = super::step::visits(steps, Varies::ByShape, live.to_vec());
        Some(Self { visits, by_run, state: PerProcess::default() })
    }

    /// Whether inputs with this key bring a cache back, at a length that is new.
    pub(super) fn takes(&self, inputs: &[Datum], key: &Key) -> bool {
        if !inputs.iter().flat_map(Datum::storages).any(|storage| storage.has_grown()) {
            return false;
        }
        let (mut shapes, shape) = (self.state.get().shapes.lock(), hash(key));
        let is_new = !shapes.contains(&shape);
        shapes.push_front(shape);
        shapes.truncate(RECENT_SHAPES);
        is_new
    }

    pub(super) fn run(&self, context: &OpContext<'_>, frame: &mut Frame<'_>) -> Result<()> {
        match self.state.get().stretches.get() {
            Some((stretches, schedules)) => {
                stretch::run_all(context, frame, &self.visits, stretches, schedules)
            }
            None => self.survey(context, frame),
        }
    }

    /// Runs step by step, and finds the stretches if enough is as it was in the last run. That is not so
    /// for a token after a prompt.
    fn survey(&self, context: &OpContext<'_>, frame: &mut Frame<'_>) -> Result<()> {
        let (executable, state) = (frame.executable, self.state.get());
        let step = |visit: &Visit| &executable.steps[visit.step];
        let mut given = Vec::with_capacity(self.visits.len());
        for visit in &self.visits {
            let key = self.given(context, frame, step(visit));
            frame.visit(context, visit)?;
            let is_kept = step(visit).varies == Varies::ByRun || frame.made_little(step(visit));
            given.push(key.filter(|_| is_kept).as_ref().map(hash));
        }
        let before = std::mem::replace(&mut *state.surveyed.lock(), given.clone());
        let is_steady = |at: usize| given[at].is_some() && before.get(at) == Some(&given[at]);
        let work = (0..given.len()).filter(|&at| step(&self.visits[at]).varies == Varies::ByRun);
        if 4 * work.clone().filter(|&at| is_steady(at)).count() >= work.count() {
            let read = |step: &Step, index, slot| read(executable, step, index, slot);
            let mut stretches =
                stretch::find(executable, &self.visits, context.device, &is_steady, &read);
            // Looking a schedule up costs about as much as a step.
            stretches.retain(|stretch| stretch.visits.len() > 1);
            let schedules = stretches.iter().map(|_| Schedules::default()).collect();
            _ = state.stretches.set((stretches, schedules));
        }
        Ok(())
    }

    /// What a schedule of the step would depend on, if it can have one.
    fn given(&self, context: &OpContext<'_>, frame: &Frame<'_>, step: &Step) -> Option<Key> {
        if step.varies == Varies::ByRun && !stretch::is_straight(step, |slot| !self.by_run[slot]) {
            return None;
        }
        let mut key = Key::default();
        for (index, slot) in step.indexed_slots() {
            match read(frame.executable, step, index, slot) {
                Read::Settled => {}
                read => key.add_read(context, frame.slots[slot].as_ref()?, read)?,
            }
        }
        Some(key)
    }
}

/// Arithmetic on shapes is done as a schedule is made, so that depends on the values that it reads.
fn read(executable: &Executable, step: &Step, index: usize, slot: usize) -> Read {
    let definition = step.op().map(|op| &op.definition);
    if matches!(executable.homes[slot], Some((0, _))) {
        Read::Settled
    } else if definition.is_some_and(|it| it.reads_only_shape(index)) {
        Read::Shape
    } else if step.varies < Varies::ByRun
        || definition.is_some_and(|it| it.role(index) == Role::Host)
    {
        Read::Values
    } else {
        Read::Layout
    }
}
