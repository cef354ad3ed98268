//! The border with TensorFlow. This module is itself the filesystem plugin that TensorFlow loads,
//! so that both use one runtime.

use plugbay::{Code, Error, ForeignLibrary, ForeignLoader, ForeignPlugin, Result};
use pyo3::prelude::*;

use crate::runtime::Runtime;

plugbay_tensorflow::export_entry_point!();

#[pymethods]
impl Runtime {
    /// Chooses what TensorFlow gets when it next loads this module, and names those schemes.
    fn _offer_to_tensorflow(&self, taken: Vec<String>) -> Vec<String> {
        plugbay_tensorflow::export::offer(&self.inner, &taken)
    }
}

/// Loads TensorFlow's plugins, unless the stand-in for its library would break a later import.
pub(crate) struct Loader;

impl ForeignLoader for Loader {
    fn entry_point(&self) -> &str {
        plugbay_tensorflow::Loader.entry_point()
    }

    fn load(&self, library: &ForeignLibrary<'_>) -> Result<ForeignPlugin> {
        // If even looking for it fails, so would the import.
        if Python::attach(may_be_imported_later).unwrap_or(false) {
            return Err(Error::new(
                Code::FailedPrecondition,
                "it is a TensorFlow plugin, and TensorFlow is installed here but could not be \
                 imported after it; import tensorflow first",
            ));
        }
        plugbay_tensorflow::Loader.load(library)
    }
}

fn may_be_imported_later(py: Python<'_>) -> PyResult<bool> {
    if py.import("sys")?.getattr("modules")?.contains("tensorflow")? {
        return Ok(false);
    }
    let found = py.import("importlib.util")?.call_method1("find_spec", ("tensorflow",))?;
    // Any folder of that name on the path is found too, as a package with no origin.
    Ok(!found.is_none() && !found.getattr("origin")?.is_none())
}
