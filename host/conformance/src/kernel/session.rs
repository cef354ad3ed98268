//! Runs trials through one kernel, on one instance of its device.

use std::collections::HashMap;
use std::sync::Mutex;

use plugbay_api::raw::PLUGBAY_KERNEL_DEFINES_OUTPUTS;

use super::launch::{Launcher, Node};
use super::problem::Set;
use super::reference::Reference;
use super::target::{Planner, Target};
use super::trial::{Offsets, Trial};
use crate::device::driver::Stream;
use crate::device::{Bench, THREADS, in_threads, require_recorder};
use crate::{Stop, Verdict};

pub(super) struct Session {
    pub target: Target,
    pub stream: Stream,
    pub launcher: Launcher,
    /// The plugin has no other kernel for the op on this kind of device.
    pub is_only_offer: bool,
    reference: Reference,
    seed: u64,
}

/// Whether the kernel takes a node, and if so, whether it must first be told the sizes.
enum Acceptance {
    AnySizes,
    TheseSizes,
    Declined(String),
}

fn none_ran(refusal: Option<String>) -> Stop {
    Stop::skip(match refusal {
        Some(reason) => format!("supports declined every node: {reason}"),
        None => "the host never calls this op in that way".into(),
    })
}

impl Session {
    /// A plugin may offer one op through several native interfaces, and a device need not have them
    /// all. `is_only_offer` says that it does not.
    pub fn new(
        target: Target,
        bench: &Bench,
        seed: u64,
        is_only_offer: bool,
    ) -> Result<Self, Stop> {
        let stream = bench.stream()?;
        let launcher = Launcher::new(&target.kernel, &stream.device).ok_or_else(|| {
            let (kind, name) = (bench.kind.name(), target.kernel.native_interface());
            match is_only_offer {
                true => Stop::fail(
                    format_args!("{kind}:0 to publish the native interface {name}"),
                    "it does not, so the kernel that names it is never used",
                ),
                false => Stop::skip(format_args!("{kind}:0 lacks the native interface {name}")),
            }
        })?;
        Ok(Self { target, stream, launcher, is_only_offer, reference: Reference::new()?, seed })
    }

    pub fn trials(&self, sets: &[Set], planner: Planner<'_>) -> Result<Vec<Trial>, Stop> {
        self.seeded_trials(sets, self.seed, planner)
    }

    fn seeded_trials(
        &self,
        sets: &[Set],
        seed: u64,
        planner: Planner<'_>,
    ) -> Result<Vec<Trial>, Stop> {
        let mut trials = Vec::new();
        for &set in sets {
            trials.extend(self.target.trials(&self.reference, set, seed, planner)?);
        }
        // The host gives an input's memory only to an output of its type and shape.
        let defines = self.launcher.has(PLUGBAY_KERNEL_DEFINES_OUTPUTS);
        trials.retain(|trial| {
            let (answer, donor) = (&trial.answers[0], trial.plan.in_place);
            let fits = donor.map(|input| trial.problem.input(input)).is_none_or(|input| {
                !defines && input.dtype() == answer.dtype && input.shape() == answer.values.shape()
            });
            fits && trial.has_work()
        });
        Ok(trials)
    }

    /// Models with fixed shapes tell a kernel the sizes, and eager calls do not. The trials with
    /// odd offsets stand for the first, and the rest for the second.
    fn acceptance(&self, trial: &Trial) -> Result<Acceptance, Stop> {
        let ask = |sizes_known| trial.refusal(&self.launcher, &self.stream, sizes_known);
        if trial.plan.offsets != Offsets::Odd && ask(false)?.is_none() {
            return Ok(Acceptance::AnySizes);
        }
        Ok(ask(true)?.map_or(Acceptance::TheseSizes, Acceptance::Declined))
    }

    /// Why the kernel declines the trials, unless it accepts one.
    pub fn refusal_of_all(&self, trials: &[Trial]) -> Result<Option<String>, Stop> {
        let mut first = None;
        for trial in trials {
            match self.acceptance(trial).map_err(|stop| trial.explain(stop))? {
                Acceptance::Declined(reason) => first = first.or(Some(reason)),
                _ => return Ok(None),
            }
        }
        Ok(first)
    }

    /// Runs each trial that the kernel accepts. A node that was prepared with no sizes and no
    /// constants serves every trial that it can.
    pub fn run(&self, sets: &[Set], planner: Planner<'_>) -> Verdict {
        let (launcher, stream) = (&self.launcher, &self.stream);
        let (mut nodes, mut refusal, mut ran) = (HashMap::<_, Node<'_>>::new(), None, false);
        for trial in self.trials(sets, planner)? {
            let mut attempt = || {
                let sizes_known = match self.acceptance(&trial)? {
                    Acceptance::Declined(reason) => {
                        refusal.get_or_insert(reason);
                        return Ok(());
                    }
                    accepted => matches!(accepted, Acceptance::TheseSizes),
                };
                ran = true;
                let mut staged = trial.stage(launcher, stream)?;
                let key = (!sizes_known && trial.plan.constants == 0).then(|| trial.signature());
                let node = match key.as_ref().and_then(|key| nodes.remove(key)) {
                    Some(node) => node,
                    None => staged.prepare(launcher, stream, sizes_known)?,
                };
                staged.verify(&node, stream, staged.compute(&node, stream))?;
                if trial.plan.constants != 0 {
                    let mut again = trial.stage(launcher, stream)?;
                    staged.share_constants(&mut again);
                    again.verify(&node, stream, again.compute(&node, stream))?;
                }
                nodes.extend(key.map(|key| (key, node)));
                Ok(())
            };
            attempt().map_err(|stop| trial.explain(stop))?;
        }
        if ran { Ok(()) } else { Err(none_ran(refusal)) }
    }

    /// Records and replays each trial that the kernel accepts.
    pub fn replay(&self, sets: &[Set], planner: Planner<'_>) -> Verdict {
        require_recorder(&self.stream.device)?;
        let (launcher, stream, mut refusal, mut ran) = (&self.launcher, &self.stream, None, false);
        for trial in self.trials(sets, planner)? {
            let mut attempt = || match self.acceptance(&trial)? {
                Acceptance::Declined(reason) => {
                    refusal.get_or_insert(reason);
                    Ok(())
                }
                accepted => {
                    let mut staged = trial.stage(launcher, stream)?;
                    let sizes_known = matches!(accepted, Acceptance::TheseSizes);
                    let node = staged.prepare(launcher, stream, sizes_known)?;
                    ran = true;
                    staged.replay(&node, stream)
                }
            };
            attempt().map_err(|stop| trial.explain(stop))?;
        }
        if ran { Ok(()) } else { Err(none_ran(refusal)) }
    }

    /// Threads share each node, and have values of their own. Two share a stream as well. All is
    /// staged first, so that the calls follow each other closely enough to overlap.
    pub fn run_concurrently(&self, planner: Planner<'_>) -> Verdict {
        let (launcher, device) = (&self.launcher, &self.stream.device);
        let seeded =
            |thread| self.seeded_trials(&[Set::Ordinary], self.seed.wrapping_add(thread), planner);
        let trials = (0..THREADS as u64).map(seeded).collect::<Result<Vec<_>, _>>()?;
        let (mut nodes, mut refusal) = (Vec::new(), None);
        for (number, trial) in trials[0].iter().enumerate() {
            let sizes_known = match self.acceptance(trial)? {
                Acceptance::Declined(reason) => {
                    refusal = Some(reason);
                    continue;
                }
                accepted => matches!(accepted, Acceptance::TheseSizes),
            };
            let mut staged = trial.stage(launcher, &self.stream)?;
            nodes.push((number, staged.prepare(launcher, &self.stream, sizes_known)?));
        }
        if nodes.is_empty() {
            return Err(none_ran(refusal));
        }
        // Declared after the nodes, so that their work has finished when the nodes are destroyed.
        let streams = (1..THREADS).map(|_| device.stream()).collect::<Result<Vec<_>, _>>()?;
        let stream = |thread: usize| &streams[thread % streams.len()];
        let mut staged = Vec::new();
        for (thread, trials) in trials.iter().enumerate() {
            let stage = |(number, _): &(usize, _)| trials[*number].stage(launcher, stream(thread));
            staged.push(nodes.iter().map(stage).collect::<Result<Vec<_>, _>>()?);
        }
        let outcomes = Mutex::new(Vec::new());
        in_threads(|thread| {
            let calls = staged[thread].iter().zip(&nodes);
            let done: Vec<_> =
                calls.map(|(staged, (_, node))| staged.compute(node, stream(thread))).collect();
            outcomes.lock().unwrap().push((thread, done));
            Ok(())
        })?;
        for (thread, done) in outcomes.into_inner().unwrap() {
            for ((staged, (number, node)), outcome) in staged[thread].iter().zip(&nodes).zip(done) {
                let verdict = staged.verify(node, stream(thread), outcome);
                verdict.map_err(|stop| trials[thread][*number].explain(stop))?;
            }
        }
        Ok(())
    }
}
