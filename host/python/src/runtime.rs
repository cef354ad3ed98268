//! The base class of `plugbay.Runtime`.

use std::num::NonZeroUsize;
use std::path::PathBuf;

use plugbay::fs::Files;
use plugbay::{Placement, PluginInfo};
use pyo3::exceptions::PyValueError;
use pyo3::prelude::*;

use crate::call;
use crate::failure::Failure;

/// Loaded plugins. `plugbay.Runtime` checks and keeps the settings.
#[pyclass(frozen, subclass, module = "plugbay._native")]
pub(crate) struct Runtime {
    pub(crate) inner: plugbay::Runtime,
}

impl Runtime {
    pub(crate) fn files_to_load(&self, mmap: bool) -> Files {
        if mmap { self.inner.files().with_mapping() } else { self.inner.files().clone() }
    }
}

/// `_runtime.Settings`.
#[derive(FromPyObject)]
struct Settings {
    plugins: Vec<PathBuf>,
    isolated_plugins: Vec<PathBuf>,
    options: Vec<(String, String, String)>,
    threads: Option<NonZeroUsize>,
    discover: bool,
    placement: Policy,
    synchronous: bool,
}

/// A placement policy, by its name.
pub(crate) struct Policy(pub Placement);

impl FromPyObject<'_, '_> for Policy {
    type Error = PyErr;

    fn extract(value: Borrowed<'_, '_, PyAny>) -> PyResult<Self> {
        match value.extract()? {
            "copy" => Ok(Self(Placement::Copy)),
            "warn" => Ok(Self(Placement::Warn)),
            "refuse" => Ok(Self(Placement::Refuse)),
            other => Err(PyValueError::new_err(format!(
                "the placement is {other:?}, but must be \"copy\", \"warn\" or \"refuse\""
            ))),
        }
    }
}

#[pymethods]
impl Runtime {
    #[new]
    #[pyo3(signature = (settings, packaged, /))]
    fn new(
        py: Python<'_>,
        settings: &Bound<'_, PyAny>,
        packaged: Vec<(PathBuf, Option<String>)>,
    ) -> PyResult<Self> {
        let settings: Settings = settings.extract().map_err(|error: PyErr| {
            // The outer error names only the Rust struct.
            error.cause(py).unwrap_or(error)
        })?;
        let mut builder = (plugbay::Runtime::builder().discover(settings.discover))
            .foreign_loader(crate::tensorflow::Loader)
            .placement(settings.placement.0)
            .synchronous(settings.synchronous);
        for path in settings.plugins {
            builder = builder.plugin(path);
        }
        for path in settings.isolated_plugins {
            builder = builder.isolated_plugin(path);
        }
        for (path, fault) in packaged {
            builder = match fault {
                None => builder.packaged_plugin(path),
                Some(reason) => builder.broken_package(path, &reason),
            };
        }
        for (plugin, key, value) in &settings.options {
            builder = builder.option(plugin, key, value);
        }
        if let Some(threads) = settings.threads {
            builder = builder.threads(threads);
        }
        Ok(Self { inner: call::detached(py, || builder.build()).map_err(Failure::of_file)? })
    }

    fn _load_plugin(
        &self,
        py: Python<'_>,
        path: PathBuf,
        options: Vec<(String, String)>,
        is_isolated: bool,
    ) -> PyResult<String> {
        let options: Vec<_> = options.iter().map(|(key, value)| (&**key, &**value)).collect();
        let load = || match is_isolated {
            true => self.inner.load_isolated_plugin(path, &options),
            false => self.inner.load_plugin(path, &options),
        };
        call::detached(py, load).map_err(Failure::of_file)
    }

    fn _plugins(&self) -> Vec<Plugin> {
        self.inner.plugins().into_iter().map(Plugin::from).collect()
    }

    /// Each device's name, plugin, description and memory.
    fn _devices(&self, py: Python<'_>) -> PyResult<Vec<(String, String, String, u64)>> {
        let mut found = Vec::new();
        for listing in call::detached(py, || Ok(self.inner.devices()))? {
            for (ordinal, info) in listing.devices.into_iter().flatten().enumerate() {
                let name = format!("{}:{ordinal}", listing.kind);
                found.push((name, listing.plugin.clone(), info.description, info.total_memory));
            }
        }
        Ok(found)
    }
}

/// The fields of `plugbay.PluginInfo`, which Python gets as a `dict`.
#[derive(IntoPyObject)]
struct Plugin {
    name: String,
    version: String,
    description: String,
    path: Option<PathBuf>,
    source: String,
    status: String,
    is_isolated: bool,
    notes: Vec<String>,
    device_kinds: Vec<String>,
    schemes: Vec<String>,
    ops: Vec<String>,
    options: Vec<(String, String, Option<String>, bool)>,
}

impl From<PluginInfo> for Plugin {
    fn from(info: PluginInfo) -> Self {
        Self {
            name: info.name,
            version: info.version,
            description: info.description,
            path: info.path,
            source: info.source.to_string(),
            status: info.status.to_string(),
            is_isolated: info.is_isolated,
            notes: info.notes,
            device_kinds: info.device_kinds,
            schemes: info.schemes.into_iter().map(|scheme| scheme.name).collect(),
            ops: info.ops,
            options: (info.options.into_iter())
                .map(|option| (option.key, option.description, option.value, option.is_secret))
                .collect(),
        }
    }
}
