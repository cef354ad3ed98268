//! The list of suites.

use plugbay::Result;

use crate::{Case, Subject, Verdict, device, filesystem, kernel};

/// Every suite, in the order of the report.
pub(crate) const SUITES: &[Suite] = &[
    Suite {
        name: "filesystem",
        cases: filesystem::cases,
        clean_up: Some(filesystem::clean_up),
        advice: None,
    },
    Suite { name: "device", cases: device::cases, clean_up: None, advice: None },
    Suite { name: "kernel", cases: kernel::cases, clean_up: None, advice: Some(kernel::advice) },
    Suite {
        name: "compiler",
        cases: kernel::compiler::cases,
        clean_up: None,
        advice: Some(kernel::compiler::advice),
    },
];

/// The cases for one sort of thing that a plugin can register. Each function runs in a child process.
pub(crate) struct Suite {
    /// What the name of each of its cases starts with, before a `/`.
    pub name: &'static str,
    /// The cases that apply, under the same names in every process.
    pub cases: fn(&Subject) -> Result<Vec<Case>>,
    /// Removes what the cases left outside their processes, however they ended.
    pub clean_up: Option<fn(&Subject) -> Verdict>,
    /// The report's closing lines.
    pub advice: Option<fn(&Subject) -> Vec<String>>,
}
