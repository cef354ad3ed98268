//! What a check found.

mod json;
mod junit;
mod text;

use std::path::PathBuf;
use std::time::Duration;

/// What a check found. It displays as the text that `plugbay check` prints.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct Report {
    /// The plugin's file.
    pub path: PathBuf,
    /// The plugin's name, or empty if it did not load.
    pub name: String,
    /// The plugin's own version.
    pub version: String,
    /// The seed of the random cases.
    pub seed: u64,
    /// Every case that ran.
    pub cases: Vec<CaseReport>,
    /// What would help the plugin most.
    pub advice: Vec<String>,
    /// How long it all took.
    pub duration: Duration,
    pub(crate) only_loading_was_asked_for: bool,
}

/// What became of one case.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct CaseReport {
    /// Its name, such as `filesystem/file/read/at-the-end`.
    pub name: String,
    /// How it ended.
    pub outcome: Outcome,
    /// How long its process lived.
    pub duration: Duration,
}

/// How a case ended.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub enum Outcome {
    /// The plugin did as it should.
    Passed,
    /// The plugin did something else, crashed or hung.
    Failed(Failure),
    /// The case could not be tried, for this reason.
    Skipped(String),
}

/// Why a case failed. The values of secret options are left out.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Failure {
    /// What should have happened.
    pub expected: String,
    /// What did.
    pub happened: String,
    /// The end of what the process printed and logged.
    pub output: String,
    /// A shell command that runs the case again.
    pub rerun: String,
}

const NOTHING_CHECKED: &str =
    "nothing could be checked: no case applies to what the plugin registers";

impl Report {
    pub(crate) fn new(path: PathBuf, seed: u64) -> Self {
        Self { path, seed, ..Self::default() }
    }

    /// Whether something was checked, and nothing failed.
    pub fn passed(&self) -> bool {
        self.failures().next().is_none() && !self.checked_nothing()
    }

    /// The name of each case that failed, and why it did.
    pub fn failures(&self) -> impl Iterator<Item = (&str, &Failure)> {
        self.cases.iter().filter_map(|case| match &case.outcome {
            Outcome::Failed(failure) => Some((&*case.name, failure)),
            _ => None,
        })
    }

    fn checked_nothing(&self) -> bool {
        let counts = |case: &CaseReport| match case.outcome {
            Outcome::Passed => self.only_loading_was_asked_for || !is_preliminary(&case.name),
            Outcome::Failed(_) => true,
            Outcome::Skipped(_) => false,
        };
        !self.cases.iter().any(counts)
    }
}

/// That a plugin loads, or that an op's examples can be read, says too little to call it checked.
pub(crate) fn is_preliminary(case: &str) -> bool {
    matches!(case.split('/').collect::<Vec<_>>()[..], ["plugin", ..] | ["kernel", _, "examples"])
}

impl CaseReport {
    /// The suite and, if the name has one, the scheme, device or op.
    fn group(&self) -> &str {
        let end = self.name.match_indices('/').take(2).last();
        &self.name[..end.map_or(self.name.len(), |(at, _)| at)]
    }
}

#[derive(Default)]
struct Tally {
    passed: usize,
    failed: usize,
    skipped: usize,
}

impl Tally {
    fn of<'a>(cases: impl IntoIterator<Item = &'a CaseReport>) -> Self {
        let mut tally = Self::default();
        for case in cases {
            match case.outcome {
                Outcome::Passed => tally.passed += 1,
                Outcome::Failed(_) => tally.failed += 1,
                Outcome::Skipped(_) => tally.skipped += 1,
            }
        }
        tally
    }
}
