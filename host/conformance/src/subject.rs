//! The plugin under test, as a case sees it.

use std::ffi::OsString;
use std::path::PathBuf;
use std::time::Duration;

use plugbay::fs::Uri;
use plugbay::{PluginInfo, Result, Runtime};
use serde::{Deserialize, Serialize};

use crate::schedule::within;

/// What a child process needs to know of a check. Paths are `OsString`s, which serialise even when
/// they are not UTF-8.
#[derive(Clone, Default, Serialize, Deserialize)]
pub(crate) struct Settings {
    /// A file, or a device's address.
    pub plugin: OsString,
    pub is_isolated: bool,
    /// Each with whether it is isolated.
    pub other_plugins: Vec<(OsString, bool)>,
    pub options: Vec<PluginOption>,
    pub root: Option<Vec<u8>>,
    pub expect: Option<OsString>,
    pub seed: u64,
    /// The cases to run, as `--case` names them. None means all.
    pub selection: Vec<String>,
    /// How long a case may take.
    pub timeout: Duration,
    /// A local folder with a name of its own, which the parent removes at the end.
    pub scratch: OsString,
}

#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct PluginOption {
    pub plugin: String,
    pub key: String,
    pub value: String,
}

impl PluginOption {
    pub fn name(&self) -> String {
        format!("{}.{}", self.plugin, self.key)
    }
}

impl Settings {
    pub fn address(&self) -> Option<&str> {
        self.plugin.to_str().filter(|text| text.contains("://") && !self.is_isolated)
    }

    /// What is checked, with no secret.
    pub fn shown(&self) -> PathBuf {
        self.address()
            .map_or_else(|| self.plugin.clone().into(), |it| Uri::from(it).to_string().into())
    }

    fn runtime(&self) -> Result<Runtime> {
        let (address, own) = (self.address(), (self.plugin.clone(), self.is_isolated));
        let mut builder = Runtime::builder()
            .discover(address.is_some())
            .foreign_loader(plugbay_tensorflow::Loader);
        for (path, is_isolated) in
            address.is_none().then_some(&own).into_iter().chain(&self.other_plugins)
        {
            builder =
                if *is_isolated { builder.isolated_plugin(path) } else { builder.plugin(path) };
        }
        let runtime = (self.options.iter())
            .fold(builder, |builder, set| builder.option(&set.plugin, &set.key, &set.value))
            .build()?;
        address.map_or(Ok(()), |it| plugbay::probe::load_address(&runtime, it)).map(|()| runtime)
    }
}

/// The plugin under test. It exists only in child processes.
pub(crate) struct Subject {
    settings: Settings,
    /// In order of precedence, so the one under test is first.
    plugins: Vec<PluginInfo>,
}

impl Subject {
    pub fn load(settings: Settings) -> Result<Self> {
        plugbay::probe::redirect_cache(settings.scratch.clone().into());
        Ok(Self { plugins: settings.runtime()?.plugins(), settings })
    }

    /// A fresh runtime: the plugin under test, those named with it, and the linked-in ones.
    pub fn runtime(&self) -> Result<Runtime> {
        self.settings.runtime()
    }

    pub fn plugin(&self) -> &PluginInfo {
        &self.plugins[0]
    }

    pub fn seed(&self) -> u64 {
        self.settings.seed
    }

    /// Whether any case under this start of a name may run.
    pub fn selects_any(&self, group: &str) -> bool {
        let selection = &self.settings.selection;
        selection.is_empty() || selection.iter().any(|it| within(it, group) || within(group, it))
    }

    pub fn settings(&self) -> &Settings {
        &self.settings
    }

    /// The options that are set and are no secret, as `PLUGIN.KEY`.
    pub fn public_options(&self) -> Vec<String> {
        let is_shown = |set: &&PluginOption| {
            (self.plugins.iter().filter(|plugin| plugin.name == set.plugin))
                .flat_map(|plugin| &plugin.options)
                .any(|option| option.key == set.key && option.value.as_ref() == Some(&set.value))
        };
        self.settings.options.iter().filter(is_shown).map(PluginOption::name).collect()
    }
}
