//! Open files, under `plugbay.FileReader` and `plugbay.FileWriter`.

use std::ffi::OsString;
use std::io::{Read, Seek, SeekFrom, Write};
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Mutex, PoisonError};

use plugbay::fs::{FileReader, FileWriter, Uri, WriteMode};
use plugbay::{Cancellation, Error, Result};
use pyo3::prelude::*;
use pyo3::types::PyBytes;

use super::buffers::{Borrowed, new_bytes};
use super::text;
use crate::call;
use crate::failure::Failure;

/// A file that is read at offsets. Its `str` is its URI without secrets.
#[pyclass(frozen, module = "plugbay._native")]
pub(super) struct Reader {
    uri: Uri,
    file: FileReader,
}

impl Reader {
    pub(super) fn new(uri: Uri, file: FileReader) -> Self {
        Self { uri, file }
    }

    /// Each call has a flag of its own, so the file is still good after a Ctrl-C.
    fn call<T: Send>(
        &self,
        py: Python<'_>,
        work: impl Send + FnOnce(FileReader) -> Result<T>,
    ) -> PyResult<T> {
        call::interruptible(py, |flag| work(self.file.with_cancellation(flag.clone())))
            .map_err(Failure::of_file)
    }
}

#[pymethods]
impl Reader {
    #[getter]
    fn uri(&self) -> OsString {
        text(&self.uri)
    }

    #[getter]
    fn size(&self) -> Option<u64> {
        self.file.entry().size
    }

    #[getter]
    fn version(&self) -> &[u8] {
        &self.file.entry().version
    }

    fn __str__(&self) -> String {
        self.uri.to_string()
    }

    fn read_into(&self, py: Python<'_>, offset: u64, buffer: &Bound<'_, PyAny>) -> PyResult<usize> {
        let mut buffer = Borrowed::new(buffer)?;
        let room = buffer.bytes_mut()?;
        self.call(py, |file| file.read_at(offset, room))
    }

    /// The stated size is only a guess: the file may have none, or may have grown or shrunk.
    fn read<'py>(
        &self,
        py: Python<'py>,
        offset: u64,
        limit: Option<u64>,
    ) -> PyResult<Bound<'py, PyBytes>> {
        let limit = limit.unwrap_or(u64::MAX);
        let expected = self.size().unwrap_or(0).saturating_sub(offset).min(limit);
        let (head, (count, tail)) = new_bytes(py, expected, |room| {
            self.call(py, |mut file| {
                let (count, mut tail) = (file.read_at(offset, room)?, Vec::new());
                if count == room.len() {
                    file.seek(SeekFrom::Start(offset + expected))?;
                    file.take(limit - expected).read_to_end(&mut tail)?;
                }
                Ok((count, tail))
            })
        })?;
        if count as u64 == expected && tail.is_empty() {
            return Ok(head);
        }
        PyBytes::new_with(py, count + tail.len(), |whole| {
            whole[..count].copy_from_slice(&head.as_bytes()[..count]);
            whole[count..].copy_from_slice(&tail);
            Ok(())
        })
    }

    fn read_ranges(&self, py: Python<'_>, ranges: Vec<(u64, u64)>) -> PyResult<Vec<Vec<u8>>> {
        let ranges: Vec<_> = ranges.into_iter().map(|(start, end)| start..end).collect();
        self.call(py, |file| file.read_ranges(&ranges))
    }
}

/// A local disk takes less than this too quickly for Ctrl-C to need to stop it.
const QUICK: usize = 16 << 20;

/// A file being written. Its `str` is its URI without secrets.
#[pyclass(frozen, module = "plugbay._native")]
pub(super) struct Writer {
    uri: Uri,
    /// Locked only without the GIL.
    file: Mutex<Option<FileWriter>>,
    /// The flag that the file was opened with. Once Ctrl-C has set it, nothing can be committed.
    flag: Cancellation,
    /// Whether it is a plain local file, which waits for no server and no reader.
    is_on_disk: bool,
    position: AtomicU64,
    /// Whether nothing is visible before the commit.
    #[pyo3(get)]
    is_atomic: bool,
}

impl Writer {
    pub(super) fn new(
        uri: Uri,
        file: FileWriter,
        mode: WriteMode,
        position: u64,
        is_on_disk: bool,
        flag: Cancellation,
    ) -> Self {
        let is_atomic = matches!(mode, WriteMode::Replace | WriteMode::CreateNew);
        let (file, position) = (Mutex::new(Some(file)), position.into());
        Self { uri, file, flag, is_on_disk, position, is_atomic }
    }

    /// Runs work that adds `length` bytes. To cancel it costs the file all that is not yet visible,
    /// so work that will be quick is left to finish.
    fn call(
        &self,
        py: Python<'_>,
        length: usize,
        work: impl Send + FnOnce(&mut Option<FileWriter>) -> Option<Result<()>>,
    ) -> PyResult<()> {
        let work = || {
            work(&mut self.file.lock().unwrap_or_else(PoisonError::into_inner))
                .unwrap_or_else(|| Err(Error::invalid("the file is closed").context(&self.uri)))
        };
        let done = match self.is_on_disk && length < QUICK {
            true => call::detached(py, work),
            false => call::interruptible_by(py, &self.flag, work),
        };
        done.map_err(Failure::of_file)
    }
}

#[pymethods]
impl Writer {
    #[getter]
    fn uri(&self) -> OsString {
        text(&self.uri)
    }

    #[getter]
    fn position(&self) -> u64 {
        self.position.load(Ordering::Relaxed)
    }

    #[getter]
    fn is_cancelled(&self) -> bool {
        self.flag.check().is_err()
    }

    fn __str__(&self) -> String {
        self.uri.to_string()
    }

    fn write(&self, py: Python<'_>, data: &Bound<'_, PyAny>) -> PyResult<usize> {
        let data = Borrowed::new(data)?;
        let data = data.bytes();
        self.call(py, data.len(), |file| {
            Some(file.as_mut()?.write_all(data).map_err(Error::from))
        })?;
        self.position.fetch_add(data.len() as u64, Ordering::Relaxed);
        Ok(data.len())
    }

    fn flush(&self, py: Python<'_>) -> PyResult<()> {
        self.call(py, 0, |file| Some(file.as_mut()?.flush().map_err(Error::from)))
    }

    fn commit(&self, py: Python<'_>) -> PyResult<()> {
        self.call(py, 0, |file| Some(file.take()?.commit()))
    }

    fn abort(&self, py: Python<'_>) {
        py.detach(|| *self.file.lock().unwrap_or_else(PoisonError::into_inner) = None);
    }
}
