//! Straight stretches: runs of steps whose launches follow from the layouts of what they are given.
//!
//! A step ends one if its shapes or its host-valued inputs can differ between runs, if it claims room in a
//! cache, if it has bodies, or if it crosses between the device and the CPU.

use std::ops::Range;
use std::sync::Arc;

use parking_lot::Mutex;
use smallvec::SmallVec;

use super::Executable;
use super::frame::Frame;
use super::schedule::{Failure, MOST_INPUTS, Schedule};
use super::shape_cache::Key;
use super::step::{Callable, Place, Ref, Step, Visit};
use crate::device::MOST_WORDS;
use crate::kernels::{Datum, OpContext, Source, Target};
use crate::ops::{Action, Role};
use crate::tensor::View;
use crate::{Code, Result};

/// For one shape of the model's inputs, a stretch remembers this many layouts and streams.
const MOST_VARIANTS: usize = 8;

pub(super) struct Stretch {
    /// Among those of the steps that vary by run.
    pub visits: Range<usize>,
    place: Place,
    /// The slots that it reads and that vary by run, each with whether it dies here.
    pub inputs: Vec<(usize, bool)>,
    /// The slots that it fills and that outlast it.
    pub outputs: Vec<usize>,
}

/// Whether a step's launches follow from its inputs' layouts, for one shape of the model's.
fn is_straight(executable: &Executable, step: &Step) -> bool {
    let op = match &step.callable {
        // The host makes an argument afresh for each call of its own impure ops: a random key.
        Callable::Kernel(binding)
            if !binding.defines_outputs()
                && (binding.op().definition.pure || binding.op().definition.custom.is_some()) =>
        {
            binding.op()
        }
        Callable::Builtin(op)
            if matches!(
                op.definition.action,
                Action::Reshape | Action::View(_) | Action::Concat
            ) =>
        {
            op
        }
        _ => return false,
    };
    let is_settled = |(index, input): (usize, &Option<_>)| {
        let slot = input.and_then(Ref::slot);
        op.definition.role(index) != Role::Host
            || slot.is_none_or(|it| executable.homes[it].is_some())
    };
    step.inputs.len() <= MOST_INPUTS && step.inputs.iter().enumerate().all(is_settled)
}

/// The stretches among `visits`, in order.
pub(super) fn find(executable: &Executable, visits: &[Visit], device: &Target) -> Vec<Stretch> {
    let mut stretches = Vec::<Stretch>::new();
    // For each slot, the last stretch to touch it and the visit that it dies at.
    let mut seen = vec![usize::MAX; executable.homes.len()];
    let mut death = seen.clone();
    for (index, visit) in visits.iter().enumerate() {
        visit.dead.iter().for_each(|&slot| death[slot] = index);
    }
    let (mut words, mut recordable) = (0, None);
    for (index, visit) in visits.iter().enumerate() {
        let step = &executable.steps[visit.step];
        if !is_straight(executable, step) {
            continue;
        }
        let kernel =
            if let Callable::Kernel(kernel) = &step.callable { Some(kernel) } else { None };
        let can_record = step.place.of(device).queue().instance.recorder.is_some();
        // A kernel that cannot be recorded must not keep its neighbours from it.
        let own = kernel.filter(|_| can_record).map(|kernel| kernel.is_recordable());
        let continues = stretches.last().is_some_and(|last| {
            (last.visits.end, last.place) == (index, step.place)
                && last.inputs.len() + step.inputs.len() <= MOST_INPUTS
                && words < MOST_WORDS
                && own.zip(recordable).is_none_or(|(own, others)| own == others)
        });
        if !continues {
            let (place, (inputs, outputs)) = (step.place, Default::default());
            stretches.push(Stretch { visits: index..index, place, inputs, outputs });
            (words, recordable) = (0, None);
        }
        words += usize::from(kernel.is_some_and(|kernel| kernel.wants_fault_word()));
        recordable = recordable.or(own);
        let number = stretches.len() - 1;
        let stretch = &mut stretches[number];
        stretch.visits.end += 1;
        for slot in step.slots_read().filter(|&slot| executable.homes[slot].is_none()) {
            if std::mem::replace(&mut seen[slot], number) != number {
                stretch.inputs.push((slot, false));
            }
        }
        step.outputs.iter().for_each(|&slot| seen[slot] = number);
        stretch.outputs.extend(&step.outputs);
    }
    for Stretch { visits, inputs, outputs, .. } in &mut stretches {
        inputs.iter_mut().for_each(|(slot, dies)| *dies = death[*slot] < visits.end);
        outputs.retain(|&slot| death[slot] >= visits.end);
    }
    stretches
}

/// The schedules of one stretch, for one shape of the model's inputs.
#[derive(Default)]
pub(super) struct Schedules(Mutex<Variants>);

#[derive(Default)]
struct Variants {
    /// The most recently used last.
    entries: Vec<(Key, State)>,
    /// How many schedules have been begun. The next waits until its layouts have been seen more
    /// often than that, so a stretch whose shapes depend on data is not scheduled again and again.
    begun: usize,
}

enum State {
    Seen(usize),
    /// Another thread is making it, or it cannot be made or run.
    Unavailable,
    Ready(Arc<Schedule>),
}

enum Found {
    Nothing,
    /// The caller is to make it.
    Due,
    Ready(Arc<Schedule>),
}

impl Schedules {
    #[inline]
    fn find(&self, key: &Key) -> Found {
        let mut variants = self.0.lock();
        let Variants { entries, begun } = &mut *variants;
        match entries.iter().rposition(|entry| entry.0 == *key) {
            Some(position) => entries[position..].rotate_left(1),
            None => entries.push((key.clone(), State::Seen(0))),
        }
        let evicted = (entries.len() > MOST_VARIANTS).then(|| entries.remove(0));
        let state = &mut entries.last_mut().expect("the key's entry is last").1;
        let found = match state {
            State::Ready(schedule) => Found::Ready(Arc::clone(schedule)),
            State::Unavailable => Found::Nothing,
            State::Seen(times) if *times < *begun => {
                *times += 1;
                Found::Nothing
            }
            State::Seen(_) => {
                (*state, *begun) = (State::Unavailable, *begun + 1);
                Found::Due
            }
        };
        // Dropping a schedule can call a plugin, which must not happen under the lock.
        drop(variants);
        drop(evicted);
        found
    }

    fn set(&self, key: &Key, mut state: State) {
        if let Some(entry) = self.0.lock().entries.iter_mut().find(|entry| entry.0 == *key) {
            std::mem::swap(&mut entry.1, &mut state);
        }
        drop(state);
    }
}

impl Stretch {
    /// Runs it by a schedule, if it has one or is due one. Otherwise leaves it to the caller, and
    /// says so. `run` is the context of the whole run.
    pub(super) fn run(
        &self,
        run: &OpContext<'_>,
        frame: &mut Frame<'_>,
        visits: &[Visit],
        schedules: &Schedules,
    ) -> Result<bool> {
        let context = run.on(self.place.of(run.device));
        let Some((key, reusable)) = self.key(&context, frame) else { return Ok(false) };
        let schedule = match schedules.find(&key) {
            Found::Ready(schedule) => schedule,
            Found::Nothing => return Ok(false),
            Found::Due => match Schedule::new(run, context.device, frame, (self, reusable), visits)
            {
                Ok(schedule) => {
                    let schedule = Arc::new(schedule);
                    schedules.set(&key, State::Ready(Arc::clone(&schedule)));
                    schedule
                }
                Err(error) => {
                    // If the steps are at fault, running them says so.
                    tracing::trace!(target: "plugbay::schedule", "not scheduled: {error}");
                    if error.code() == Code::Cancelled {
                        schedules.set(&key, State::Seen(0));
                    }
                    return Ok(false);
                }
            },
        };
        let inputs = self.inputs.iter().filter_map(|&(slot, _)| frame.view(slot));
        let inputs: SmallVec<[_; 8]> = inputs.collect();
        let outputs = match schedule.run(&context, frame.executable, &inputs) {
            Ok(outputs) => outputs,
            Err(Failure { error, is_harmless }) if error.code() == Code::ResourceExhausted => {
                // Step by step, less memory is in use at once.
                schedules.set(&key, State::Unavailable);
                return match is_harmless {
                    true => context.device.queue().release_cached().map(|()| false),
                    false => Err(error),
                };
            }
            Err(failure) => return Err(failure.error),
        };
        drop(inputs);
        for &(slot, _) in self.inputs.iter().filter(|(_, dies)| *dies) {
            frame.slots[slot] = None;
        }
        self.outputs.iter().zip(outputs).for_each(|(&slot, datum)| frame.slots[slot] = Some(datum));
        Ok(true)
    }

    /// All that its schedule depends on, beyond the shape; and of that, a bit for each input that it
    /// may overwrite. `None` if it cannot have a schedule.
    #[inline]
    fn key(&self, context: &OpContext<'_>, frame: &mut Frame<'_>) -> Option<(Key, u128)> {
        let (queue, mut key) = (context.device.queue(), Key::default());
        if context.device.waits_for_each_op() {
            return None;
        }
        key.0.push(Arc::as_ptr(queue).addr() as i64);
        let mut reusable = 0;
        for (index, &(slot, dies)) in self.inputs.iter().enumerate() {
            if let Some(Datum::Array(array)) = &frame.slots[slot] {
                frame.slots[slot] = Some(Datum::View(View::from_array(queue, array).ok()?));
            }
            let view = frame.view(slot).filter(|view| view.is_on(queue))?;
            key.add(Source::View(view).operand());
            view.layout.strides().iter().for_each(|&stride| key.0.push(stride));
            reusable |= u128::from(dies && view.storage.is_reusable(queue)) << index;
        }
        key.0.extend([reusable as i64, (reusable >> 64) as i64]);
        Some((key, reusable))
    }
}
