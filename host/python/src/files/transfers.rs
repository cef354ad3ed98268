//! Copying, moving and removing, with progress told to a Python function.

use std::sync::OnceLock;

use plugbay::Result;
use plugbay::fs::{self, Progress, TransferOptions, Uri};
use pyo3::prelude::*;

use super::{Files, text};
use crate::failure::Failure;
use crate::invoke::Invoke;
use crate::uri::Location;

type Listener = Option<Py<PyAny>>;

impl Files {
    /// Runs `work` with options that report to `listener`. What that raises cancels the work, and
    /// is raised in its place.
    fn reporting<T: Send>(
        &self,
        py: Python<'_>,
        listener: Listener,
        work: impl Send + FnOnce(&fs::Files, TransferOptions<'_>) -> Result<T>,
    ) -> PyResult<T> {
        let raised = OnceLock::new();
        let outcome = self.call(py, |files, flag| {
            let Some(listener) = &listener else { return work(files, TransferOptions::new()) };
            let report = |now: Progress<'_>| {
                let counts =
                    (text(now.source), now.bytes, now.total_bytes, now.files, now.total_files);
                if raised.get().is_none()
                    && let Some(Err(error)) =
                        Python::try_attach(|py| listener.bind(py).invoke(counts).map(drop))
                {
                    raised.get_or_init(|| error);
                    flag.cancel();
                }
            };
            work(files, TransferOptions::new().progress(report))
        });
        raised.into_inner().map_or(outcome, Err)
    }
}

fn uris(locations: Vec<Location>) -> Vec<Uri> {
    locations.into_iter().map(|location| location.0).collect()
}

fn failures(outcomes: Vec<Result<()>>) -> Vec<PyErr> {
    outcomes.into_iter().filter_map(Result::err).map(|it| Failure::from(it).of_file()).collect()
}

/// Those that take many operands return an exception for each that failed.
#[pymethods]
impl Files {
    fn copy(
        &self,
        py: Python<'_>,
        source: Location,
        target: Location,
        recursive: bool,
        listener: Listener,
    ) -> PyResult<()> {
        self.reporting(py, listener, |files, options| {
            files.copy_with(source.0, target.0, options.recursive(recursive))
        })
    }

    fn rename(
        &self,
        py: Python<'_>,
        source: Location,
        target: Location,
        listener: Listener,
    ) -> PyResult<()> {
        self.reporting(py, listener, |files, options| {
            files.rename_with(source.0, target.0, options)
        })
    }

    fn copy_many(
        &self,
        py: Python<'_>,
        sources: Vec<Location>,
        target: Location,
        recursive: bool,
        listener: Listener,
    ) -> PyResult<Vec<PyErr>> {
        let outcomes = self.reporting(py, listener, |files, options| {
            files.copy_many(&uris(sources), target.0, options.recursive(recursive))
        });
        outcomes.map(failures)
    }

    fn rename_many(
        &self,
        py: Python<'_>,
        sources: Vec<Location>,
        target: Location,
        listener: Listener,
    ) -> PyResult<Vec<PyErr>> {
        let outcomes = self.reporting(py, listener, |files, options| {
            files.rename_many(&uris(sources), target.0, options)
        });
        outcomes.map(failures)
    }

    fn remove_many(
        &self,
        py: Python<'_>,
        operands: Vec<Location>,
        recursive: bool,
        listener: Listener,
    ) -> PyResult<Vec<PyErr>> {
        let outcomes = self.reporting(py, listener, |files, options| {
            Ok(files.remove_many(&uris(operands), options.recursive(recursive)))
        });
        outcomes.map(failures)
    }
}
