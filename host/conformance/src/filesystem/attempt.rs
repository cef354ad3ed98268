//! A call of a slot, and what is expected of its result.

use plugbay::{Code, Error, Result};

use crate::case::spelled;
use crate::process::announce;
use crate::{Stop, Verdict};

/// A call that was made, in words, and its result.
#[must_use]
pub(super) struct Attempt<T> {
    pub call: String,
    pub result: Result<T>,
}

impl<T> Attempt<T> {
    pub fn new(call: impl Into<String>, make: impl FnOnce() -> Result<T>) -> Self {
        let call = call.into();
        announce(format_args!("calling {call}"));
        Self { call, result: make() }
    }

    /// It must succeed.
    pub fn ok(self) -> Result<T, Stop> {
        self.result.map_err(|error| Stop::fail(format!("{} succeeds", self.call), failed(&error)))
    }

    /// It must succeed, or fail with one of `codes`.
    pub fn ok_or(self, codes: &[Code]) -> Result<Option<T>, Stop> {
        match self.result {
            _ if codes.is_empty() => self.ok().map(Some),
            Ok(value) => Ok(Some(value)),
            Err(error) if codes.contains(&error.code()) => Ok(None),
            Err(error) => {
                let expected = format!("{} succeeds, or fails with {}", self.call, any_of(codes));
                Err(Stop::fail(expected, failed(&error)))
            }
        }
    }

    /// It must fail with `code`.
    pub fn fails(self, code: Code) -> Verdict {
        self.fails_with(&[code])
    }

    /// It must fail with one of `codes`.
    pub fn fails_with(self, codes: &[Code]) -> Verdict {
        let happened = match self.result {
            Err(error) if codes.contains(&error.code()) => return Ok(()),
            Err(error) => failed(&error),
            Ok(_) => "it succeeded".into(),
        };
        Err(Stop::fail(format!("{} fails with {}", self.call, any_of(codes)), happened))
    }

    /// Only what it leaves behind matters.
    pub fn either_way(self) -> Option<T> {
        self.result.ok()
    }
}

fn failed(error: &Error) -> String {
    format!("it failed with {}: {error}", spelled(error.code()))
}

fn any_of(codes: &[Code]) -> String {
    codes.iter().copied().map(spelled).collect::<Vec<_>>().join(" or ")
}
