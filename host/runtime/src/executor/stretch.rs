//! Straight stretches: runs of steps whose launches follow from the layouts of what they are given.
//!
//! A step ends one if its shapes or its host-valued inputs can differ between runs, if it claims room in a
//! cache, if it has bodies, or if it crosses between the device and the CPU.

use std::collections::HashSet;
use std::ops::Range;
use std::sync::Arc;

use parking_lot::Mutex;
use smallvec::SmallVec;

use super::Executable;
use super::frame::Frame;
use super::schedule::{Failure, MOST_INPUTS, Schedule};
use super::shape_cache::Key;
use super::step::{Callable, Place, Ref, Step, Varies, Visit};
use crate::device::MOST_WORDS;
use crate::kernels::{Datum, OpContext, Source, Target};
use crate::ops::{Action, Role};
use crate::tensor::View;
use crate::{Code, Result};

/// [`Schedules`] remember this many layouts and streams.
const MOST_VARIANTS: usize = 8;

pub(super) struct Stretch {
    /// Among those that it was found in.
    pub visits: Range<usize>,
    /// Of its launches, if it has any.
    place: Option<Place>,
    /// The slots whose memory its launches read, each with whether it dies here.
    pub inputs: Vec<(usize, bool)>,
    /// The slots whose shapes or values go into its schedules, each with whether it dies here.
    pub compared: Vec<(usize, Read, bool)>,
    /// The slots that it fills and that outlast it.
    pub outputs: Vec<usize>,
}

/// How much of a step's input its schedule depends on.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub(super) enum Read {
    /// Nothing, since it is the same in every run that has the schedule.
    Settled,
    Layout,
    Shape,
    Values,
}

/// Whether a step's launches follow from its inputs' layouts, and the values in the slots that are `known`.
pub(super) fn is_straight(step: &Step, known: impl Fn(usize) -> bool) -> bool {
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
        op.definition.role(index) != Role::Host || slot.is_none_or(&known)
    };
    step.inputs.len() <= MOST_INPUTS && step.inputs.iter().enumerate().all(is_settled)
}

/// The stretches among `visits`, in order, for one shape of the model's inputs.
pub(super) fn find_for_a_shape(
    executable: &Executable,
    visits: &[Visit],
    device: &Target,
) -> Vec<Stretch> {
    let is_settled = |slot: usize| executable.homes[slot].is_some();
    let belongs = |index: usize| is_straight(&executable.steps[visits[index].step], is_settled);
    let read = |_: &Step, _, slot| if is_settled(slot) { Read::Settled } else { Read::Layout };
    find(executable, visits, device, &belongs, &read)
}

/// The stretches of the visits whose index `belongs`, in order. `read` takes an input's index and slot.
pub(super) fn find(
    executable: &Executable,
    visits: &[Visit],
    device: &Target,
    belongs: &dyn Fn(usize) -> bool,
    read: &dyn Fn(&Step, usize, usize) -> Read,
) -> Vec<Stretch> {
    let mut stretches = Vec::<Stretch>::new();
    // For each slot, the stretch that makes it and the visit that it dies at.
    let mut maker = vec![usize::MAX; executable.homes.len()];
    let (mut death, mut seen) = (maker.clone(), HashSet::new());
    for (index, visit) in visits.iter().enumerate() {
        visit.dead.iter().for_each(|&slot| death[slot] = index);
    }
    let (mut words, mut recordable) = (0, None);
    for (index, visit) in visits.iter().enumerate() {
        let step = &executable.steps[visit.step];
        if !belongs(index) {
            continue;
        }
        // A step that varies by shape launches nothing in a schedule, wherever it is.
        let place = (step.varies == Varies::ByRun).then_some(step.place);
        let kernel = match &step.callable {
            Callable::Kernel(kernel) if place.is_some() => Some(kernel),
            _ => None,
        };
        let can_record = step.place.of(device).queue().instance.recorder.is_some();
        // A kernel that cannot be recorded must not keep its neighbours from it.
        let own = kernel.filter(|_| can_record).map(|kernel| kernel.is_recordable());
        let continues = stretches.last().is_some_and(|last| {
            last.visits.end == index
                && last.place.zip(place).is_none_or(|(others, own)| others == own)
                && last.inputs.len() + step.inputs.len() <= MOST_INPUTS
                && words < MOST_WORDS
                && own.zip(recordable).is_none_or(|(own, others)| own == others)
        });
        if !continues {
            let (inputs, compared, outputs) = Default::default();
            stretches.push(Stretch { visits: index..index, place, inputs, compared, outputs });
            (words, recordable) = (0, None);
        }
        words += usize::from(kernel.is_some_and(|kernel| kernel.wants_fault_word()));
        recordable = recordable.or(own);
        let number = stretches.len() - 1;
        let stretch = &mut stretches[number];
        stretch.visits.end += 1;
        stretch.place = stretch.place.or(place);
        for (input, slot) in step.indexed_slots().filter(|&(_, slot)| maker[slot] != number) {
            match read(step, input, slot) {
                Read::Settled => {}
                read if !seen.insert((number, slot, read)) => {}
                Read::Layout => stretch.inputs.push((slot, false)),
                read => stretch.compared.push((slot, read, false)),
            }
        }
        step.outputs.iter().for_each(|&slot| maker[slot] = number);
        stretch.outputs.extend(&step.outputs);
    }
    for (number, Stretch { visits, inputs, compared, outputs, .. }) in (0..).zip(&mut stretches) {
        // What is compared by its values can be a constant of the schedule.
        inputs.retain(|&(slot, _)| !seen.contains(&(number, slot, Read::Values)));
        compared.iter_mut().for_each(|(slot, _, dies)| *dies = death[*slot] < visits.end);
        inputs.iter_mut().for_each(|(slot, dies)| *dies = death[*slot] < visits.end);
        outputs.retain(|&slot| death[slot] >= visits.end);
    }
    stretches
}

/// Takes the visits, by the schedules of those stretches that have one.
#[inline]
pub(super) fn run_all(
    context: &OpContext<'_>,
    frame: &mut Frame<'_>,
    visits: &[Visit],
    stretches: &[Stretch],
    schedules: &[Schedules],
) -> Result<()> {
    let mut next = 0;
    for (stretch, schedules) in stretches.iter().zip(schedules) {
        let (before, own) = (&visits[next..stretch.visits.start], &visits[stretch.visits.clone()]);
        before.iter().try_for_each(|visit| frame.visit(context, visit))?;
        let is_done = stretch.run(context, frame, own, schedules)?;
        next = if is_done { stretch.visits.end } else { stretch.visits.start };
    }
    visits[next..].iter().try_for_each(|visit| frame.visit(context, visit))
}

/// The schedules of one stretch.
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
    fn run(
        &self,
        run: &OpContext<'_>,
        frame: &mut Frame<'_>,
        visits: &[Visit],
        schedules: &Schedules,
    ) -> Result<bool> {
        let context = run.on(self.place.unwrap_or(Place::Device).of(run.device));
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
        self.compared.iter().filter(|it| it.2).for_each(|it| frame.slots[it.0] = None);
        self.outputs.iter().zip(outputs).for_each(|(&slot, datum)| frame.slots[slot] = Some(datum));
        Ok(true)
    }

    /// All that its schedule depends on, beyond the shape; and of that, a bit for each input that it
    /// may overwrite. `None` if it cannot have a schedule.
    #[inline]
    fn key(&self, context: &OpContext<'_>, frame: &mut Frame<'_>) -> Option<(Key, u128)> {
        let (queue, mut key) = (context.device.queue(), Key::default());
        // An arena's memory serves several tensors, so another host's error would spoil them all.
        if context.device.waits_for_each_op() || context.device.is_remote() {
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
        for &(slot, read, _) in &self.compared {
            key.add_read(context, frame.slots[slot].as_ref()?, read)?;
        }
        key.0.extend([reusable as i64, (reusable >> 64) as i64]);
        Some((key, reusable))
    }
}
