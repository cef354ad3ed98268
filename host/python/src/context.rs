//! `with` blocks and callbacks, over a runtime whose scopes are closures.
//!
//! A block only notes its setting. Each call then enters the runtime's scope for every setting noted.

use std::cell::{Cell, RefCell};

use plugbay::{Code, Error, Placement, Tape};
use pyo3::exceptions::PyRuntimeError;
use pyo3::prelude::*;

use crate::runtime::Policy;

#[derive(Clone)]
pub(crate) enum Setting {
    Tape(Tape),
    Placement(Placement),
    Synchronous(bool),
}

thread_local! {
    /// Outermost first, each with the address of its Python object. Empty while the runtime is in
    /// their scopes, so that a callback does not enter them twice.
    static BLOCKS: RefCell<Vec<(usize, Setting)>> = const { RefCell::new(Vec::new()) };
    static CALLBACKS: Cell<u32> = const { Cell::new(0) };
    /// What a callback raised, on its way out through the runtime.
    static RAISED: Cell<Option<PyErr>> = const { Cell::new(None) };
}

/// Starts a block on this thread.
pub(crate) fn enter(owner: &Bound<'_, PyAny>, setting: Setting) {
    BLOCKS.with_borrow_mut(|blocks| blocks.push((owner.as_ptr().addr(), setting)));
}

/// Ends the last block that `owner` started. Generators can leave blocks in any order.
pub(crate) fn leave(owner: &Bound<'_, PyAny>) -> PyResult<()> {
    let left = BLOCKS.with_borrow_mut(|blocks| {
        let position = blocks.iter().rposition(|block| block.0 == owner.as_ptr().addr())?;
        Some(blocks.remove(position))
    });
    left.map(drop).ok_or_else(|| {
        PyRuntimeError::new_err("this block was not entered here; leave it on the same thread")
    })
}

/// Runs `work` under this thread's blocks.
#[inline]
pub(crate) fn within<T>(work: impl FnOnce() -> T) -> T {
    if BLOCKS.with_borrow(Vec::is_empty) {
        return work();
    }
    let blocks = scopeguard::guard(BLOCKS.take(), |blocks| BLOCKS.set(blocks));
    let (mut work, mut outcome) = (Some(work), None);
    nest(&blocks, &mut || outcome = work.take().map(|work| work()));
    outcome.expect("the innermost scope runs the work")
}

fn nest(blocks: &[(usize, Setting)], work: &mut dyn FnMut()) {
    let Some(((_, setting), inner)) = blocks.split_first() else { return work() };
    match setting {
        Setting::Tape(tape) => tape.record(|| nest(inner, work)),
        Setting::Placement(placement) => placement.scope(|| nest(inner, work)),
        Setting::Synchronous(on) => plugbay::synchronous(*on, || nest(inner, work)),
    }
}

/// Whether a tape or a trace may be following this thread's ops.
#[pyfunction]
pub(crate) fn is_recording() -> bool {
    let is_tape = |block: &(usize, Setting)| matches!(block.1, Setting::Tape(_));
    CALLBACKS.get() > 0 || BLOCKS.with_borrow(|blocks| blocks.iter().any(is_tape))
}

/// Runs Python code from inside the runtime. [`raised`] then has the exception behind an error.
pub(crate) fn callback<T>(body: impl FnOnce(Python<'_>) -> PyResult<T>) -> plugbay::Result<T> {
    let _depth = scopeguard::guard(CALLBACKS.replace(CALLBACKS.get() + 1), |it| CALLBACKS.set(it));
    let outcome = Python::try_attach(|py| body(py).map_err(|error| RAISED.set(Some(error))));
    outcome
        .and_then(Result::ok)
        .ok_or_else(|| Error::new(Code::Aborted, "a Python callback failed"))
}

/// Takes the exception that a callback on this thread raised.
pub(crate) fn raised() -> Option<PyErr> {
    RAISED.take()
}

/// A setting that holds for the length of a `with` block, on its thread.
#[pyclass(frozen, module = "plugbay._native")]
pub(crate) struct Block(Setting);

#[pymethods]
impl Block {
    fn __enter__(slf: &Bound<'_, Self>) {
        enter(slf, slf.get().0.clone());
    }

    #[pyo3(signature = (*_details))]
    fn __exit__(slf: &Bound<'_, Self>, _details: &Bound<'_, PyAny>) -> PyResult<()> {
        leave(slf)
    }
}

/// Sets what eager ops in a `with` block do with an input that is on another device.
///
/// "copy" copies it, "warn" also gives a `PlacementWarning`, and "refuse" raises `RuntimeError`.
#[pyfunction]
pub(crate) fn placement(policy: Policy) -> Block {
    Block(Setting::Placement(policy.0))
}

/// Waits for each op in a `with` block, so that an error comes from the op that caused it.
#[pyfunction]
#[pyo3(signature = (on = true))]
pub(crate) fn synchronous(on: bool) -> Block {
    Block(Setting::Synchronous(on))
}
