//! A URI or a path, as Python programs hold them.

use plugbay::fs::Uri;
use pyo3::prelude::*;
use pyo3::sync::PyOnceLock;

/// A `str`, `bytes` or `os.PathLike`, encoded as `open` would encode it.
pub(crate) struct Location(pub Uri);

impl FromPyObject<'_, '_> for Location {
    type Error = PyErr;

    fn extract(value: Borrowed<'_, '_, PyAny>) -> PyResult<Self> {
        static ENCODE: PyOnceLock<Py<PyAny>> = PyOnceLock::new();
        let bytes = ENCODE.import(value.py(), "os", "fsencode")?.call1((value,))?;
        Ok(Self(bytes.extract::<&[u8]>()?.into()))
    }
}
