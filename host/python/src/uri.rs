//! A URI or a path, as Python programs hold them.

use plugbay::fs::Uri;
use pyo3::exceptions::PyValueError;
use pyo3::prelude::*;
use pyo3::sync::PyOnceLock;
use pyo3::types::{PyBytes, PyString};

use crate::invoke::Invoke;

/// A `str`, `bytes` or `os.PathLike`, encoded as `open` would encode it.
pub(crate) struct Location(pub Uri);

impl FromPyObject<'_, '_> for Location {
    type Error = PyErr;

    fn extract(value: Borrowed<'_, '_, PyAny>) -> PyResult<Self> {
        static ENCODE: PyOnceLock<Py<PyAny>> = PyOnceLock::new();
        let bytes = ENCODE.import(value.py(), "os", "fsencode")?.invoke((value,))?;
        let text = bytes.extract::<&[u8]>()?;
        if !value.is_instance_of::<PyString>() && !value.is_instance_of::<PyBytes>() {
            refuse_collapsed(text)?;
        }
        Ok(Self(text.into()))
    }
}

/// `pathlib` turns `gs://b/k` into `gs:/b/k`, which would be read or made as a local path.
fn refuse_collapsed(text: &[u8]) -> PyResult<()> {
    let Some(colon) = text.windows(2).position(|pair| pair == b":/") else { return Ok(()) };
    let restored = Uri::from([&text[..colon], b":/", &text[colon + 1..]].concat());
    match restored.scheme() {
        Some(scheme) if Uri::from(text).scheme().is_none() => Err(PyValueError::new_err(format!(
            "this path object has lost a slash of {scheme}://; give a URI as a str, or a local \
             path from the root"
        ))),
        _ => Ok(()),
    }
}

/// A URI as messages show it, with no password or query.
#[pyfunction]
pub(crate) fn without_secrets(uri: Location) -> String {
    uri.0.to_string()
}
