//! The ways into the runtime. Each lets other Python threads run, and then passes on what was logged.

use plugbay::Cancellation;
use pyo3::prelude::*;

use crate::failure::Failure;
use crate::{context, events, interrupt};

/// Runs work that Ctrl-C has no way to stop.
pub(crate) fn detached<T: Send>(
    py: Python<'_>,
    work: impl Send + FnOnce() -> plugbay::Result<T>,
) -> Result<T, Failure> {
    let outcome = py.detach(work);
    finish(py, outcome)
}

/// Runs work under a new flag that Ctrl-C sets. Models heed it by themselves, and files once they
/// are given it.
pub(crate) fn interruptible<T: Send>(
    py: Python<'_>,
    work: impl Send + FnOnce(&Cancellation) -> plugbay::Result<T>,
) -> Result<T, Failure> {
    let flag = Cancellation::default();
    interruptible_by(py, &flag, || work(&flag))
}

/// As [`interruptible`], for a handle that keeps the flag that it was opened with.
pub(crate) fn interruptible_by<T: Send>(
    py: Python<'_>,
    flag: &Cancellation,
    work: impl Send + FnOnce() -> plugbay::Result<T>,
) -> Result<T, Failure> {
    let outcome = interrupt::cancelling(py, flag, || py.detach(|| flag.scope(work)))?;
    let signalled = py.check_signals();
    let outcome = finish(py, outcome);
    signalled?;
    outcome
}

/// Runs a few ops, under the thread's tapes and settings.
pub(crate) fn ops<T: Send>(
    py: Python<'_>,
    work: impl Send + FnOnce() -> plugbay::Result<T>,
) -> Result<T, Failure> {
    detached(py, || context::within(work))
}

/// As [`ops`], for so many that Ctrl-C should not wait for the last.
pub(crate) fn long_ops<T: Send>(
    py: Python<'_>,
    work: impl Send + FnOnce() -> plugbay::Result<T>,
) -> Result<T, Failure> {
    interruptible(py, |_| context::within(work))
}

/// Ends a call. A warning that a filter turns into an exception takes the place of a result.
#[inline]
pub(crate) fn finish<T>(py: Python<'_>, outcome: plugbay::Result<T>) -> Result<T, Failure> {
    let outcome = outcome.map_err(|error| context::raised().map_or(error.into(), Failure::Python));
    let delivered = events::deliver(py);
    let value = outcome?;
    delivered?;
    Ok(value)
}
