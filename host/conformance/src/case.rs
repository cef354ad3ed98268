//! A case, and the ways that it can end.

use std::fmt::Display;

use serde::{Deserialize, Serialize};

use crate::Subject;

/// One behaviour to check.
pub(crate) struct Case {
    pub name: String,
    pub body: Box<dyn Fn(&Subject) -> Verdict>,
    pub alone: bool,
}

impl Case {
    pub fn new(name: impl Into<String>, body: impl Fn(&Subject) -> Verdict + 'static) -> Self {
        Self { name: name.into(), body: Box::new(body), alone: false }
    }

    /// Runs it while no other case does, as one that uses up a shared resource must.
    pub fn alone(self) -> Self {
        Self { alone: true, ..self }
    }
}

/// How a case ends.
pub(crate) type Verdict = Result<(), Stop>;

/// Why a case did not pass.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) enum Stop {
    Fail { expected: String, happened: String },
    Skip(String),
}

impl Stop {
    pub fn fail(expected: impl Display, happened: impl Display) -> Self {
        Self::Fail { expected: expected.to_string(), happened: happened.to_string() }
    }

    pub fn skip(reason: impl Display) -> Self {
        Self::Skip(reason.to_string())
    }
}

impl From<plugbay::Error> for Stop {
    fn from(error: plugbay::Error) -> Self {
        Self::fail("no error", format_args!("{}: {error}", spelled(error.code())))
    }
}

/// A code as `plugbay.h` spells it, such as `NOT_FOUND`.
pub(crate) fn spelled(code: plugbay::Code) -> String {
    let mut name = String::new();
    for letter in format!("{code:?}").chars() {
        if letter.is_uppercase() && !name.is_empty() {
            name.push('_');
        }
        name.push(letter.to_ascii_uppercase());
    }
    name
}
