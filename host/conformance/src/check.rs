//! Setting up a check.

use std::num::NonZeroUsize;
use std::path::PathBuf;
use std::thread;
use std::time::Duration;

use plugbay::fs::Uri;
use plugbay::{Cancellation, Result};

use crate::subject::{PluginOption, Settings};
use crate::{Report, schedule};

/// A check of one plugin, ready to [`run`](Self::run).
#[must_use]
pub struct Check {
    pub(crate) settings: Settings,
    pub(crate) selection: Vec<String>,
    pub(crate) timeout: Duration,
    pub(crate) jobs: NonZeroUsize,
    pub(crate) program: PathBuf,
    pub(crate) cancellation: Cancellation,
}

impl Check {
    /// How long a case may take unless [`timeout`](Self::timeout) says otherwise.
    pub const DEFAULT_TIMEOUT: Duration = Duration::from_secs(60);

    /// Checks everything that this shared library registers or, given an address such as
    /// `grpc://HOST:PORT/cuda:0`, that device and its kernels.
    pub fn new(plugin: impl Into<PathBuf>) -> Self {
        Self {
            settings: Settings { plugin: plugin.into().into(), ..Settings::default() },
            selection: Vec::new(),
            timeout: Self::DEFAULT_TIMEOUT,
            jobs: thread::available_parallelism().unwrap_or(NonZeroUsize::MIN),
            program: "plugbay".into(),
            cancellation: Cancellation::default(),
        }
    }

    /// Checks the plugin as its users meet it when it runs in a child process.
    pub fn isolated(mut self) -> Self {
        self.settings.is_isolated = true;
        self
    }

    /// Also loads this plugin, without checking it. None is discovered, except to reach an address.
    pub fn plugin(mut self, path: impl Into<PathBuf>) -> Self {
        self.settings.other_plugins.push((path.into().into(), false));
        self
    }

    /// The same, in a child process.
    pub fn isolated_plugin(mut self, path: impl Into<PathBuf>) -> Self {
        self.settings.other_plugins.push((path.into().into(), true));
        self
    }

    /// Sets a plugin's option.
    pub fn option(mut self, plugin: &str, key: &str, value: &str) -> Self {
        let option = PluginOption { plugin: plugin.into(), key: key.into(), value: value.into() };
        self.settings.options.retain(|earlier| earlier.name() != option.name());
        self.settings.options.push(option);
        self
    }

    /// The directory that filesystem cases make their folder in or, for a read-only scheme, read.
    /// By default a temporary folder for the scheme `file`, and `SCHEME:///` for any other.
    pub fn root(mut self, root: impl Into<Uri>) -> Self {
        self.settings.root = Some(root.into().as_bytes().to_vec());
        self
    }

    /// A local folder with the same content as the root. A read-only scheme needs one.
    pub fn expect(mut self, folder: impl Into<PathBuf>) -> Self {
        self.settings.expect = Some(folder.into().into());
        self
    }

    /// Runs only the cases that are named this way: by a whole name, or by its start up to a `/`.
    pub fn case(mut self, name: impl Into<String>) -> Self {
        self.selection.push(name.into());
        self
    }

    /// How long one case may take before it counts as hung.
    pub fn timeout(self, timeout: Duration) -> Self {
        Self { timeout, ..self }
    }

    /// Seeds the random data and operations. 0 by default.
    pub fn seed(mut self, seed: u64) -> Self {
        self.settings.seed = seed;
        self
    }

    /// How many cases run at once. By default, one for each core.
    pub fn jobs(self, jobs: NonZeroUsize) -> Self {
        Self { jobs, ..self }
    }

    /// How the commands that rerun a case name the `plugbay` program.
    pub fn program(self, program: impl Into<PathBuf>) -> Self {
        Self { program: program.into(), ..self }
    }

    /// Once this is cancelled, the check stops its cases, cleans up and fails.
    pub fn cancellation(self, cancellation: Cancellation) -> Self {
        Self { cancellation, ..self }
    }

    /// Runs the cases. Whatever is wrong with the plugin is in the report: an error means that a
    /// [`case`](Self::case) names none, that the check was cancelled, or that no process could start.
    pub fn run(&self) -> Result<Report> {
        self.run_with_progress(|_, _| {})
    }

    /// As [`run`](Self::run), telling `progress` how many cases have ended and how many there are.
    pub fn run_with_progress(&self, progress: impl Fn(usize, usize) + Sync) -> Result<Report> {
        schedule::run(self, &progress)
    }
}
