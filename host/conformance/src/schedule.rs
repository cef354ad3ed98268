//! The course of a check: load, list, run the cases side by side, clean up and advise.

use std::sync::atomic::{AtomicUsize, Ordering};
use std::time::Instant;
use std::{panic, thread};

use plugbay::{Cancellation, Error, Result};

use crate::process::{self, Ended, Job, Request};
use crate::report::is_preliminary;
use crate::rerun::Rerun;
use crate::subject::Settings;
use crate::suites::SUITES;
use crate::{CaseReport, Check, Failure, Outcome, Report, Stop, Verdict};

const LOAD: &str = "plugin/load";
const EXIT: &str = "plugin/exit";

type Progress<'a> = &'a (dyn Fn(usize, usize) + Sync);

struct Run<'a> {
    check: &'a Check,
    settings: Settings,
    rerun: Rerun<'a>,
    full_exit: bool,
}

struct Planned {
    suite: usize,
    name: String,
    alone: bool,
}

pub(crate) fn run(check: &Check, progress: Progress<'_>) -> Result<Report> {
    let start = Instant::now();
    let scratch = tempfile::Builder::new().prefix("plugbay-check-").rand_bytes(10).tempdir();
    let scratch =
        scratch.map_err(|error| Error::from(error).context("cannot make a temporary folder"))?;
    let mut run = Run {
        check,
        settings: Settings {
            scratch: scratch.path().into(),
            timeout: check.timeout,
            selection: check.selection.clone(),
            ..check.settings.clone()
        },
        rerun: Rerun { check, public_options: Vec::new() },
        full_exit: true,
    };
    let mut report = Report::new(check.settings.shown(), check.settings.seed);
    if run.load(&mut report)? {
        let planned = run.plan(&mut report)?;
        let ran = run.cases(&planned, progress).map(|cases| report.cases.extend(cases));
        run.finish(&planned, &mut report)?;
        ran?;
    }
    check.cancellation.check()?;
    report.duration = start.elapsed();
    Ok(report)
}

/// Whether `name` is `group` or is in it.
pub(crate) fn within(name: &str, group: &str) -> bool {
    let rest = name.strip_prefix(group.trim_end_matches('/'));
    rest.is_some_and(|rest| rest.is_empty() || rest.starts_with('/'))
}

/// Logs a case as it ends, as a check that is stopped gives no report.
fn log(CaseReport { name, outcome, duration }: &CaseReport) {
    match outcome {
        Outcome::Passed => tracing::info!("{name} passed in {duration:.1?}"),
        Outcome::Skipped(reason) => tracing::info!("{name} was skipped: {reason}"),
        Outcome::Failed(Failure { expected, happened, .. }) => {
            tracing::info!("{name} FAILED: expected {expected}; {happened}");
        }
    }
}

impl Run<'_> {
    fn job(&self, job: Job) -> Result<Ended> {
        let Check { timeout, cancellation, .. } = self.check;
        let (limit, stop) = match job {
            // It has the files of every case to remove.
            Job::CleanUp(_) => (timeout.saturating_mul(5), &Cancellation::default()),
            _ => (*timeout, cancellation),
        };
        let request = Request { settings: self.settings.clone(), job, full_exit: self.full_exit };
        process::run(&request, limit, stop)
            .map_err(|error| Error::from(error).context("cannot run a child process"))
    }

    fn is_selected(&self, name: &str) -> bool {
        let selection = &self.check.selection;
        selection.is_empty() || selection.iter().any(|group| within(name, group))
    }

    /// Says whether the plugin loads.
    fn load(&mut self, report: &mut Report) -> Result<bool> {
        let ended = self.job(Job::Load)?;
        let Ok(answer) = &ended.answer else {
            report.cases.push(self.conclude(LOAD, LOAD, &ended));
            return Ok(false);
        };
        (report.name, report.version) = (answer.name.clone(), answer.version.clone());
        self.rerun.public_options.clone_from(&answer.public_options);
        self.full_exit = ended.exit.is_ok();
        for (name, verdict) in [(LOAD, Ok(())), (EXIT, ended.exit.clone())] {
            if self.is_selected(name) {
                report.cases.push(self.describe(name, name, verdict, &ended));
            }
        }
        Ok(true)
    }

    /// The cases to run. A suite that cannot list its own is one failure.
    fn plan(&self, report: &mut Report) -> Result<Vec<Planned>> {
        let selection = &self.check.selection;
        let (mut planned, mut unlisted) = (Vec::new(), Vec::new());
        for (index, suite) in SUITES.iter().enumerate() {
            if !selection.is_empty() && !selection.iter().any(|name| within(name, suite.name)) {
                continue;
            }
            let ended = self.job(Job::List(index))?;
            match ended.answer {
                Ok(answer) => planned.extend(
                    (answer.cases.into_iter().filter(|case| self.is_selected(&case.name)))
                        .map(|case| Planned { suite: index, name: case.name, alone: case.alone }),
                ),
                Err(_) => {
                    let name = format!("{}/set-up", suite.name);
                    report.cases.push(self.conclude(&name, suite.name, &ended));
                    unlisted.push(suite.name);
                }
            }
        }
        let names = || planned.iter().map(|case| &*case.name).chain([LOAD, EXIT]);
        let is_known = |wanted: &&String| {
            names().any(|name| within(name, wanted))
                || unlisted.iter().any(|suite| within(wanted, suite))
        };
        if let Some(unknown) = selection.iter().find(|wanted| !is_known(wanted)) {
            return Err(Error::invalid(format!(
                "no case is named {unknown:?} for this plugin; --json without --case names them all"
            )));
        }
        report.only_loading_was_asked_for =
            !selection.is_empty() && planned.iter().all(|case| is_preliminary(&case.name));
        Ok(planned)
    }

    fn cases(&self, planned: &[Planned], progress: Progress<'_>) -> Result<Vec<CaseReport>> {
        let done = AtomicUsize::new(0);
        let mut reports = Vec::new();
        for (alone, jobs) in [(false, self.check.jobs.get()), (true, 1)] {
            let queue: Vec<_> =
                planned.iter().enumerate().filter(|(_, case)| case.alone == alone).collect();
            let next = AtomicUsize::new(0);
            let work = || {
                let mut reports = Vec::new();
                while let Some(&(index, case)) = queue.get(next.fetch_add(1, Ordering::Relaxed)) {
                    self.check.cancellation.check()?;
                    let ended = self.job(Job::Case(case.suite, case.name.clone()))?;
                    let report = self.conclude(&case.name, &case.name, &ended);
                    log(&report);
                    reports.push((index, report));
                    progress(done.fetch_add(1, Ordering::Relaxed) + 1, planned.len());
                }
                Result::<_>::Ok(reports)
            };
            thread::scope(|scope| {
                let workers: Vec<_> =
                    (0..jobs.min(queue.len())).map(|_| scope.spawn(work)).collect();
                workers.into_iter().try_for_each(|worker| {
                    let ended = worker.join().unwrap_or_else(|panic| panic::resume_unwind(panic));
                    ended.map(|theirs| reports.extend(theirs))
                })
            })?;
        }
        reports.sort_by_key(|&(index, _)| index);
        Ok(reports.into_iter().map(|(_, report)| report).collect())
    }

    /// Cleans up after each suite that ran, and asks for advice. Either shows as a case only if it
    /// goes wrong.
    fn finish(&self, planned: &[Planned], report: &mut Report) -> Result<()> {
        for (index, suite) in SUITES.iter().enumerate() {
            let cleans = suite.clean_up.is_some() && planned.iter().any(|case| case.suite == index);
            let advises = suite.advice.is_some() && self.check.selection.is_empty();
            let steps = [
                (cleans, "clean-up", Job::CleanUp(index)),
                (advises, "advice", Job::Advise(index)),
            ];
            for (_, step, job) in steps.into_iter().filter(|step| step.0) {
                let ended = self.job(job)?;
                match &ended.answer {
                    Ok(answer) => report.advice.extend_from_slice(&answer.advice),
                    Err(_) => {
                        let name = format!("{}/{step}", suite.name);
                        report.cases.push(self.conclude(&name, suite.name, &ended));
                    }
                }
            }
        }
        Ok(())
    }

    fn conclude(&self, name: &str, selector: &str, ended: &Ended) -> CaseReport {
        let verdict = match &ended.answer {
            Ok(_) => ended.exit.clone(),
            Err(skip @ Stop::Skip(_)) => ended.exit.clone().and(Err(skip.clone())),
            Err(failure) => Err(failure.clone()),
        };
        self.describe(name, selector, verdict, ended)
    }

    /// `selector` is what `--case` takes to do it again.
    fn describe(&self, name: &str, selector: &str, verdict: Verdict, ended: &Ended) -> CaseReport {
        let outcome = match verdict {
            Ok(()) => Outcome::Passed,
            Err(Stop::Skip(reason)) => Outcome::Skipped(self.rerun.censor(&reason)),
            Err(Stop::Fail { expected, happened }) => Outcome::Failed(Failure {
                expected: self.rerun.censor(&expected),
                happened: self.rerun.censor(&happened),
                output: self.rerun.censor(&ended.output),
                rerun: self.rerun.command(selector),
            }),
        };
        CaseReport { name: name.into(), outcome, duration: ended.duration }
    }
}
