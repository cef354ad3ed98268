//! The calls under `plugbay.Files`.

mod buffers;
mod handles;
mod transfers;

use std::ffi::OsString;
use std::os::unix::ffi::OsStringExt;
use std::time::UNIX_EPOCH;

use plugbay::fs::{self, EntryKind, Uri, WriteMode};
use plugbay::{Cancellation, Code, Error, Result};
use pyo3::exceptions::{PyIsADirectoryError, PyNotADirectoryError, PyOSError};
use pyo3::prelude::*;
use pyo3::types::PyMemoryView;

use crate::arrays::Memory;
use crate::call;
use crate::failure::{Failure, os_error};
use crate::runtime::Runtime;
use crate::uri::Location;
use buffers::Borrowed;
use handles::{Reader, Writer};

pub(crate) fn register(module: &Bound<'_, PyModule>) -> PyResult<()> {
    module.add_class::<Files>()?;
    module.add_class::<Reader>()?;
    module.add_class::<Writer>()
}

/// A runtime's filesystems, under one choice of options.
#[pyclass(frozen, module = "plugbay._native")]
struct Files(fs::Files);

/// The fields of `plugbay.Entry`, with the time in seconds.
type Fields = (OsString, OsString, &'static str, Option<u64>, Option<f64>, bool, Vec<u8>);

fn fields(uri: &Uri, entry: fs::Entry) -> Fields {
    let kind = match entry.kind {
        EntryKind::File => "file",
        EntryKind::Directory => "directory",
        _ => "other",
    };
    let seconds = entry.modified.map(|time| match time.duration_since(UNIX_EPOCH) {
        Ok(since) => since.as_secs_f64(),
        Err(before) => -before.duration().as_secs_f64(),
    });
    let name = OsString::from_vec(entry.name);
    (text(uri), name, kind, entry.size, seconds, entry.is_link, entry.version)
}

fn listed(directory: &Uri, entries: Vec<fs::Entry>) -> Vec<Fields> {
    entries.into_iter().map(|entry| fields(&directory.join(&entry.name), entry)).collect()
}

/// Python gets this as `os.fsdecode` would give it.
fn text(uri: &Uri) -> OsString {
    OsString::from_vec(uri.as_bytes().into())
}

impl Files {
    fn call<T: Send>(
        &self,
        py: Python<'_>,
        work: impl Send + FnOnce(&fs::Files, &Cancellation) -> Result<T>,
    ) -> PyResult<T> {
        call::interruptible(py, |flag| work(&self.0.with_cancellation(flag.clone()), flag))
            .map_err(Failure::of_file)
    }

    /// A call that needs `uri` to be a `wanted`, if anything in particular. The runtime has one code
    /// for every wrong kind of entry, where Python has two exceptions, so it looks at what is there.
    fn call_at<T: Send>(
        &self,
        py: Python<'_>,
        uri: &Uri,
        wanted: Option<EntryKind>,
        work: impl Send + FnOnce(&fs::Files, &Cancellation) -> Result<T>,
    ) -> PyResult<T> {
        let mut found = None;
        let outcome = self.call(py, |files, flag| {
            work(files, flag).inspect_err(|error| {
                if error.code() == Code::FailedPrecondition {
                    let kind = files.stat(uri).map(|entry| entry.kind).map_err(|it| it.code());
                    found = Some((kind, error.to_string()));
                }
            })
        });
        outcome.map_err(|error| match (found, wanted) {
            _ if !error.is_instance_of::<PyOSError>(py) => error,
            (Some((Ok(EntryKind::Directory), message)), Some(EntryKind::File)) => {
                os_error(PyIsADirectoryError::new_err(message), libc::EISDIR)
            }
            (Some((Ok(EntryKind::File), message)), Some(EntryKind::Directory))
            | (Some((Err(Code::FailedPrecondition), message)), _) => {
                os_error(PyNotADirectoryError::new_err(message), libc::ENOTDIR)
            }
            _ => error,
        })
    }
}

const FILE: Option<EntryKind> = Some(EntryKind::File);
const DIRECTORY: Option<EntryKind> = Some(EntryKind::Directory);

#[pymethods]
impl Files {
    #[new]
    fn new(runtime: &Runtime) -> Self {
        Self(runtime.inner.files().clone())
    }

    fn with_options(&self, scheme: &str, options: Vec<(String, String)>) -> PyResult<Self> {
        let options: Vec<_> = options.iter().map(|(key, value)| (&**key, &**value)).collect();
        Ok(Self(self.0.with_options(scheme, &options).map_err(Failure::from)?))
    }

    fn capabilities(&self, py: Python<'_>, uri: Location) -> PyResult<Vec<&'static str>> {
        Ok(self.call(py, |files, _| files.capabilities(uri.0))?.names().collect())
    }

    fn stat(&self, py: Python<'_>, uri: Location) -> PyResult<Fields> {
        let entry = self.call_at(py, &uri.0, None, |files, _| files.stat(&uri.0))?;
        Ok(fields(&uri.0, entry.named(uri.0.file_name())))
    }

    fn is_same(&self, py: Python<'_>, a: Location, b: Location) -> PyResult<bool> {
        self.call(py, |files, _| files.is_same(a.0, b.0))
    }

    fn entries(&self, py: Python<'_>, uri: Location) -> PyResult<Vec<Fields>> {
        self.call_at(py, &uri.0, DIRECTORY, |files, _| Ok(listed(&uri.0, files.list(&uri.0)?)))
    }

    fn names(&self, py: Python<'_>, uri: Location) -> PyResult<Vec<OsString>> {
        let entries = self.call_at(py, &uri.0, DIRECTORY, |files, _| files.list_names(&uri.0))?;
        Ok(entries.into_iter().map(|entry| OsString::from_vec(entry.name)).collect())
    }

    fn walk(&self, py: Python<'_>, uri: Location) -> PyResult<Vec<Fields>> {
        self.call_at(py, &uri.0, DIRECTORY, |files, _| Ok(listed(&uri.0, files.walk(&uri.0)?)))
    }

    fn glob(&self, py: Python<'_>, pattern: Location) -> PyResult<Vec<OsString>> {
        Ok(self.call(py, |files, _| files.glob(pattern.0))?.iter().map(text).collect())
    }

    fn open(&self, py: Python<'_>, uri: Location) -> PyResult<Reader> {
        let file = self.call_at(py, &uri.0, FILE, |files, _| files.open(&uri.0))?;
        Ok(Reader::new(uri.0, file))
    }

    fn map<'py>(&self, py: Python<'py>, uri: Location) -> PyResult<Bound<'py, PyMemoryView>> {
        let content = self.call_at(py, &uri.0, FILE, |files, _| files.map(&uri.0))?;
        PyMemoryView::from(Bound::new(py, Memory::shared(content))?.as_any())
    }

    fn write(&self, py: Python<'_>, uri: Location, data: &Bound<'_, PyAny>) -> PyResult<()> {
        let data = Borrowed::new(data)?;
        let data = data.bytes();
        self.call_at(py, &uri.0, FILE, |files, _| files.write(&uri.0, data))
    }

    /// `mode` is the name of a capability.
    fn create(&self, py: Python<'_>, uri: Location, mode: &str) -> PyResult<Writer> {
        let mode = match mode {
            "append" => WriteMode::Append,
            "create-new" => WriteMode::CreateNew,
            "truncate" => WriteMode::Truncate,
            _ => WriteMode::Replace,
        };
        let uri = &uri.0;
        self.call_at(py, uri, FILE, |files, flag| {
            // Someone may write who cannot look, so a failure to look is none.
            let is_local = uri.scheme().is_none_or(|scheme| scheme == "file");
            let must_look = is_local || matches!(mode, WriteMode::Append | WriteMode::CreateNew);
            let old = must_look.then(|| files.stat(uri).ok()).flatten();
            // A store would tell only at the commit, and Python programs expect it from `open`.
            if mode == WriteMode::CreateNew && old.is_some() {
                return Err(Error::new(Code::AlreadyExists, "already exists").context(uri));
            }
            let is_on_disk = is_local && old.as_ref().is_none_or(|old| old.kind == EntryKind::File);
            let kept = old.filter(|_| mode == WriteMode::Append);
            let (file, position) = (files.create(uri, mode)?, kept.and_then(|old| old.size));
            Ok(Writer::new(
                uri.clone(),
                file,
                mode,
                position.unwrap_or(0),
                is_on_disk,
                flag.clone(),
            ))
        })
    }

    fn mkdir(&self, py: Python<'_>, uri: Location, parents: bool) -> PyResult<()> {
        self.call_at(py, &uri.0, DIRECTORY, |files, _| match parents {
            true => files.create_dir_all(&uri.0),
            false => files.create_dir(&uri.0),
        })
    }
}
