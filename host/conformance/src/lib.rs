//! Checks that a plugin keeps the contracts of `plugbay.h`. `plugbay check` is built on this, and
//! a plugin's own tests can call it:
//!
//! ```no_run
//! use plugbay_conformance::Check;
//!
//! let report = Check::new("target/release/libmine.so").run()?;
//! assert!(report.passed(), "{report}");
//! # Ok::<(), plugbay::Error>(())
//! ```
//!
//! The calling process never loads the plugin. Each case runs under a time limit in a new process
//! of the calling program, which this crate takes over before `main`.

mod case;
mod check;
mod device;
mod filesystem;
mod kernel;
mod process;
mod report;
mod rerun;
mod schedule;
mod subject;
mod suites;

pub(crate) use case::{Case, Stop, Verdict};
pub use check::Check;
pub use report::{CaseReport, Failure, Outcome, Report};
pub(crate) use subject::Subject;
