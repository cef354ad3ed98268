//! The launches of one stretch for inputs of one layout, which a run has only to give addresses to.
//!
//! Buffers are placed at offsets from *bases*: the fault words, then each input, then each block of the
//! arena.

use std::sync::Arc;

use smallvec::SmallVec;

use super::Executable;
use super::arena::{self, Lifetime};
use super::frame::Frame;
use super::replay::Replay;
use super::step::{Varies, Visit};
use super::stretch::Stretch;
use crate::device::{Capture, Fault, Faults, Queue, Storage};
use crate::kernels::{Base, CallFrame, Data, Datum, DryRun, Launch, Log, OpContext, Target, WORDS};
use crate::plugin::{cancellation_scope, check_cancellation};
use crate::tensor::{Layout, View};
use crate::{Cancellation, Code, DType, Error, Result};

/// A stretch reads at most this many values of the run.
pub(super) const MOST_INPUTS: usize = u128::BITS as usize;
/// A cache line, and the widest vector.
const ALIGNMENT: u64 = 64;

/// A run that has overwritten an input cannot start again if memory runs short. So it may take no
/// more than this in advance, and one that needs more goes step by step.
const LARGEST_ARENA_AT_RISK: usize = 16 << 20;

/// Why a run failed.
pub(super) struct Failure {
    pub error: Error,
    /// It has changed nothing, so its steps can be run again.
    pub is_harmless: bool,
}

impl From<Error> for Failure {
    fn from(error: Error) -> Self {
        Self { error, is_harmless: false }
    }
}

/// The inputs and the fault words that a buffer's content depends on, a bit for each.
#[derive(Clone, Copy, Default)]
struct Sources {
    inputs: u128,
    words: u128,
}

enum Output {
    /// In the memory of a base, whose start the layout counts from.
    View(usize, DType, Layout),
    Constant(Datum),
}

/// The memory of one base in one run, and where in that it starts.
pub(super) type Memory<'a> = (&'a Arc<Storage>, usize);

pub(super) struct Schedule {
    /// First, so that a recording goes before what it uses.
    replay: Option<Replay>,
    pub queue: Arc<Queue>,
    launches: Vec<Launch>,
    /// The step of each launch.
    steps: Vec<usize>,
    /// The launch that has each fault word.
    words: Vec<usize>,
    /// The bytes of each base that launches use.
    pub sizes: Vec<usize>,
    pub inputs: usize,
    /// The bases that launches write, and that outlast the run.
    written: Vec<(usize, Sources)>,
    outputs: Vec<Output>,
    constants: Vec<Arc<Storage>>,
    /// Its launches overwrite no input, and have no other effect.
    is_repeatable: bool,
}

impl Drop for Schedule {
    fn drop(&mut self) {
        // What belongs to another stream would be reused or destroyed in that one's order.
        let (queue, _) = (&self.queue, self.replay.take());
        self.constants.retain(|storage| !Arc::ptr_eq(&storage.queue, queue));
        let bindings = self.launches.iter().map(|launch| &launch.binding);
        let bindings: Vec<_> = bindings.filter(|it| it.is_foreign_to(queue)).cloned().collect();
        if !bindings.is_empty() || !self.constants.is_empty() {
            queue.hold((bindings, std::mem::take(&mut self.constants)));
        }
    }
}

/// Takes the stretch's steps with placeholders for its inputs, and leaves the frame as it was. Those
/// that vary by shape are really done. Gives what the others would do, the step of each launch, and the stretch's outputs.
fn rehearse(
    run: &OpContext<'_>,
    queue: &Arc<Queue>,
    frame: &mut Frame<'_>,
    (stretch, reusable): (&Stretch, u128),
    visits: &[Visit],
) -> Result<(Log, Vec<usize>, Vec<Datum>)> {
    let (dry_run, mut real, mut shared) = (DryRun::new(), Vec::new(), Vec::new());
    let compared: Vec<_> = stretch.compared.iter().map(|it| frame.slots[it.0].clone()).collect();
    for (index, &(slot, _)) in stretch.inputs.iter().enumerate() {
        let view = frame.view(slot).expect("a stretch with a key is given views");
        let stand_in = dry_run.stand_in(queue, view);
        // A kernel may overwrite the placeholder only if it may overwrite the input.
        shared.extend((reusable >> index & 1 == 0).then(|| stand_in.clone()));
        real.push(frame.slots[slot].replace(Datum::View(stand_in)));
    }
    let context = OpContext { dry_run: Some(&dry_run), profiler: None, ..run.on(run.device) };
    let for_real = OpContext { dry_run: None, ..context.on(run.device) };
    // Being held, what follows from shapes is not offered to a launch to overwrite.
    let (mut steps, mut held) = (Vec::new(), Vec::new());
    let outcome = visits.iter().try_for_each(|visit| {
        let step = &frame.executable.steps[visit.step];
        if step.varies == Varies::ByRun {
            return frame
                .visit(&context, visit)
                .map(|()| steps.resize(dry_run.launches(), visit.step));
        }
        frame.visit(&for_real, visit)?;
        held.extend(step.outputs.iter().map(|&slot| frame.slots[slot].clone()));
        let too_large =
            || Error::new(Code::ResourceExhausted, "its constants are too large to keep");
        frame.made_little(step).then_some(()).ok_or_else(too_large)
    });
    let outputs = stretch.outputs.iter().filter_map(|&slot| frame.slots[slot].take()).collect();
    let made = visits.iter().flat_map(|visit| &frame.executable.steps[visit.step].outputs);
    made.for_each(|&slot| frame.slots[slot] = None);
    stretch.compared.iter().zip(compared).for_each(|(it, datum)| frame.slots[it.0] = datum);
    stretch.inputs.iter().zip(real).for_each(|(&(slot, _), datum)| frame.slots[slot] = datum);
    outcome.map(|()| (dry_run.finish(), steps, outputs))
}

fn buffer_of(datum: &Datum) -> Option<(usize, &View)> {
    if let Datum::View(view) = datum { Some((view.storage.number()?, view)) } else { None }
}

fn bits(mut set: u128) -> impl Iterator<Item = usize> {
    std::iter::from_fn(move || {
        let lowest = (set != 0).then(|| set.trailing_zeros() as usize)?;
        set &= set - 1;
        Some(lowest)
    })
}

impl Schedule {
    /// For the inputs that the frame has, on `device`, of which those with a bit in `reusable` may be
    /// overwritten. `run` is the context of the whole run.
    pub(super) fn new(
        run: &OpContext<'_>,
        device: &Target,
        frame: &mut Frame<'_>,
        (stretch, reusable): (&Stretch, u128),
        visits: &[Visit],
    ) -> Result<Self> {
        let (queue, inputs) = (device.queue(), stretch.inputs.len());
        let (log, steps, outputs) = rehearse(run, queue, frame, (stretch, reusable), visits)?;
        let Log { sizes: buffers, mut launches, mut constants, words } = log;
        constants.sort_unstable_by_key(Arc::as_ptr);
        constants.dedup_by_key(|storage| Arc::as_ptr(storage));
        // Once is enough: the stream's later work is behind this.
        for storage in constants.iter().filter(|_| queue.instance.has_streams()) {
            storage.check_faults()?;
            storage.prepare_read(queue, &mut Faults::default())?;
        }

        let mut lifetimes: Vec<Option<Lifetime>> = vec![None; buffers.len()];
        let (mut sources, mut is_written) =
            (vec![Sources::default(); buffers.len()], vec![false; buffers.len()]);
        (0..inputs).for_each(|input| sources[1 + input].inputs = 1 << input);
        let mut next_word = words.iter().enumerate().peekable();
        for (index, launch) in launches.iter().enumerate() {
            let word = next_word.next_if(|(_, launch)| **launch == index);
            let mut own = Sources { inputs: 0, words: word.map_or(0, |(word, _)| 1 << word) };
            for buffer in launch.reads().chain(launch.writes()) {
                if buffers[buffer] > 0 {
                    let new =
                        Lifetime { size: buffers[buffer], first: index, last: 0, escapes: false };
                    lifetimes[buffer].get_or_insert(new).last = index;
                }
                own.inputs |= sources[buffer].inputs;
                own.words |= sources[buffer].words;
            }
            launch.writes().for_each(|buffer| (sources[buffer], is_written[buffer]) = (own, true));
        }
        let mut escapes = vec![false; buffers.len()];
        for (buffer, _) in outputs.iter().filter_map(buffer_of) {
            escapes[buffer] = true;
            lifetimes[buffer].iter_mut().for_each(|lifetime| lifetime.escapes = true);
        }

        let own = (1 + inputs..buffers.len()).filter_map(|it| Some((it, lifetimes[it]?)));
        let (numbers, own): (Vec<_>, Vec<_>) = own.unzip();
        let arena = arena::plan(&own, queue.instance.info.alignment.max(ALIGNMENT) as usize);
        let is_repeatable = !is_written[..=inputs].contains(&true)
            && launches.iter().all(|launch| launch.binding.op().definition.pure);
        let size = arena.blocks.iter().fold(0, |sum: usize, &size| sum.saturating_add(size));
        if !is_repeatable && size > LARGEST_ARENA_AT_RISK {
            return Err(Error::new(Code::ResourceExhausted, "its arena is too large to risk"));
        }
        // A buffer of its own that no launch uses is empty, and takes the last base.
        let empty = 1 + inputs + arena.blocks.len();
        let mut places: Vec<_> =
            (0..buffers.len()).map(|it| (if it <= inputs { it } else { empty }, 0)).collect();
        for (number, (block, offset)) in numbers.into_iter().zip(arena.places) {
            places[number] = (1 + inputs + block, offset);
        }
        launches.iter_mut().for_each(|launch| launch.place(|buffer| places[buffer]));

        let output = |datum: &Datum| match buffer_of(datum) {
            Some((buffer, view)) => Output::View(places[buffer].0, view.dtype, view.layout.clone()),
            None => Output::Constant(datum.clone()),
        };
        let outputs: Vec<_> = outputs.iter().map(output).collect();
        let has_empty =
            outputs.iter().any(|it| matches!(it, Output::View(base, ..) if *base == empty));
        let used = (1..=inputs).map(|input| lifetimes[input].map_or(0, |lifetime| lifetime.size));
        let sizes = [4 * words.len()].into_iter().chain(used).chain(arena.blocks);
        let outlasts = |&it: &usize| is_written[it] && escapes[it];
        let mut schedule = Self {
            replay: None,
            queue: Arc::clone(queue),
            is_repeatable,
            launches,
            steps,
            words,
            sizes: sizes.chain(has_empty.then_some(0)).collect(),
            inputs,
            written: (0..buffers.len())
                .filter(outlasts)
                .map(|it| (places[it].0, sources[it]))
                .collect(),
            outputs,
            constants,
        };
        if schedule.launches.iter().all(|launch| launch.binding.is_recordable()) {
            schedule.replay = Replay::new(&schedule, schedule.launches.len());
        }
        Ok(schedule)
    }

    /// The bases whose content a run needs before the launches, and those that it needs after them.
    pub(super) fn ends(&self) -> [Vec<usize>; 2] {
        let written = self.written.iter().map(|&(base, _)| base);
        let ends: [Vec<_>; 2] = [(0..=self.inputs).collect(), written.chain([WORDS]).collect()];
        ends.map(|bases| bases.into_iter().filter(|&base| self.sizes[base] > 0).collect())
    }

    /// Gives the stretch's outputs. The inputs have the layouts that it was made for, and may be
    /// overwritten if those could be.
    pub(super) fn run(
        &self,
        context: &OpContext<'_>,
        executable: &Executable,
        inputs: &[&View],
    ) -> Result<Data, Failure> {
        let run = || self.run_entered(context, executable, inputs);
        if self.replay.is_none() {
            return run();
        }
        // A replay and its copies then share whatever the device must do to make itself current.
        self.queue.instance.ready()?;
        self.queue.instance.entered(run)?
    }

    #[inline]
    fn run_entered(
        &self,
        context: &OpContext<'_>,
        executable: &Executable,
        inputs: &[&View],
    ) -> Result<Data, Failure> {
        let queue = &self.queue;
        let mut faults = SmallVec::<[Faults; 4]>::new();
        if queue.instance.has_streams() {
            faults.resize(inputs.len(), Faults::default());
            for (input, faults) in inputs.iter().zip(&mut faults) {
                input.storage.prepare_read(queue, faults)?;
            }
        }
        let mut own = Own::default();
        let outcome = self.queue_work(context, executable, inputs, &mut own);
        if queue.instance.has_streams() {
            let borrowed = inputs.iter().filter(|input| !Arc::ptr_eq(&input.storage.queue, queue));
            let borrowed: Vec<_> = borrowed.map(|input| Arc::clone(&input.storage)).collect();
            if !borrowed.is_empty() {
                queue.hold(borrowed);
            }
        }
        let is_harmless = self.is_repeatable || !own.has_begun;
        outcome.map_err(|error| Failure { error, is_harmless })?;
        let words = own.words.take();
        if queue.instance.has_streams() {
            let labels = self.words.iter().map(|&launch| &self.launches[launch].binding.label);
            let watched =
                words.map(|words| Fault::watch(words, labels)).transpose()?.unwrap_or_default();
            for &(base, sources) in &self.written {
                let mut all = Faults::default();
                bits(sources.inputs).for_each(|input| all.extend(&faults[input]));
                bits(sources.words).for_each(|word| all.add(Arc::clone(&watched[word])));
                own.memory(inputs, base).expect("results have memory").0.note_write(&all);
            }
        } else if let Some(words) = words
            && let Some((word, error)) = Fault::find(&words, self.words.len())?
        {
            return Err(error
                .context(&executable.steps[self.steps[self.words[word]]].label)
                .into());
        }
        let output = |output: &Output| match output {
            Output::Constant(datum) => datum.clone(),
            &Output::View(base, dtype, ref layout) => {
                let (storage, start) = own.memory(inputs, base).expect("results have memory");
                let layout = layout.clone().shifted((start / dtype.size()) as i64);
                Datum::View(View { dtype, layout, storage: Arc::clone(storage) })
            }
        };
        Ok(self.outputs.iter().map(output).collect())
    }

    #[inline]
    fn queue_work(
        &self,
        context: &OpContext<'_>,
        executable: &Executable,
        inputs: &[&View],
        own: &mut Own,
    ) -> Result<()> {
        let (queue, first_block) = (&self.queue, 1 + self.inputs);
        queue.instance.ready()?;
        own.words = (!self.words.is_empty()).then(|| Fault::words(queue)).transpose()?;
        own.blocks.resize(self.sizes.len() - first_block, None);
        let allocate = |own: &mut Own, base: usize| -> Result<()> {
            if base >= first_block && own.blocks[base - first_block].is_none() {
                own.blocks[base - first_block] = Some(Storage::new(queue, self.sizes[base])?);
            }
            Ok(())
        };
        let is_observed = context.is_observed();
        if let Some(replay) = self.replay.as_ref().filter(|_| !is_observed) {
            check_cancellation()?;
            // A recording has an arena of its own.
            self.outputs.iter().try_for_each(|output| match output {
                Output::View(base, ..) => allocate(own, *base),
                Output::Constant(_) => Ok(()),
            })?;
            // SAFETY: the inputs are ready, `run` holds them, and the rest is this stream's own.
            let replayed = unsafe { replay.run(self, |base| own.memory(inputs, base)) };
            if replayed.inspect_err(|_| own.has_begun = true)? {
                return Ok(());
            }
        }
        (first_block..self.sizes.len()).try_for_each(|base| allocate(own, base))?;
        let base =
            |base| own.memory(inputs, base).map_or(Base::NONE, |(it, start)| Base::of(it, start));
        let bases: SmallVec<[_; 16]> = (0..self.sizes.len()).map(base).collect();
        let mut frame = CallFrame::default();
        let flags = cancellation_scope::flags();
        own.has_begun = true;
        for (launch, &step) in self.launches.iter().zip(&self.steps) {
            flags.iter().try_for_each(Cancellation::check)?;
            // SAFETY: as above, and `new` has made the constants ready.
            let mut call = || unsafe { launch.call(queue, None, &bases, &mut frame) };
            let outcome = if is_observed {
                executable.steps[step].announce(context);
                context.observe(&launch.binding, call)
            } else {
                call()
            };
            outcome.map_err(|error| error.context(&executable.steps[step].label))?;
        }
        Ok(())
    }

    /// Has `capture` record the launches on this memory, which has a storage of each of `sizes`.
    pub(super) fn record(&self, capture: &Capture<'_>, memory: &[Arc<Storage>]) -> Result<()> {
        let bases: Vec<_> = memory.iter().map(|storage| Base::of(storage, 0)).collect();
        let mut frame = CallFrame::default();
        // SAFETY: the recording keeps that memory, and the schedule keeps the constants for longer.
        let record = |launch: &Launch| unsafe {
            launch.call(&self.queue, Some(capture), &bases, &mut frame)
        };
        self.launches.iter().try_for_each(record)
    }
}

/// The memory that one run takes.
#[derive(Default)]
struct Own {
    words: Option<Arc<Storage>>,
    blocks: SmallVec<[Option<Arc<Storage>>; 8]>,
    /// A kernel has been called.
    has_begun: bool,
}

impl Own {
    #[inline]
    fn memory<'a>(&'a self, inputs: &[&'a View], base: usize) -> Option<Memory<'a>> {
        match base.checked_sub(1).map(|index| (index, inputs.get(index))) {
            None => Some((self.words.as_ref()?, 0)),
            Some((_, Some(input))) => Some((&input.storage, input.bytes().start)),
            Some((index, None)) => Some((self.blocks[index - inputs.len()].as_ref()?, 0)),
        }
    }
}
