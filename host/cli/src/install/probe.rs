//! Loads plugins in a child process, so that one that crashes or hangs harms only the child.

use std::collections::BTreeSet;
use std::io::{self, Read, Seek, SeekFrom};
use std::os::unix::process::ExitStatusExt;
use std::path::{Path, PathBuf};
use std::process::{Child, Command, ExitStatus, Stdio};
use std::time::{Duration, Instant};
use std::{env, fs, thread};

use plugbay::{Code, Error, PluginInfo, PluginSource, Result, Runtime};
use serde::{Deserialize, Serialize};

use crate::failure::Outcome;
use crate::{global, packaged};

/// What a child saw of one plugin.
#[derive(Deserialize, Serialize)]
pub struct Seen {
    pub name: String,
    pub version: String,
    /// One line for each device, scheme and op, and for the kernels of each kind of device.
    pub offers: Vec<String>,
    /// Its file, for showing.
    pub origin: String,
    /// What it lost to other plugins.
    pub notes: Vec<String>,
}

/// What a child writes: the plugins in order of precedence, or why they did not load.
type Report = Result<Vec<Seen>, String>;

/// The parent's side.
#[derive(clap::Args)]
pub struct Prober {
    /// How long a plugin may take to load
    #[arg(long, value_name = "SECONDS", default_value_t = 20)]
    #[arg(value_parser = clap::value_parser!(u32).range(1..))]
    timeout: u32,
}

impl Prober {
    /// Loads one plugin, with no other.
    pub fn alone(&self, plugin: &Path) -> Result<Seen> {
        let seen = self.load(&[plugin])?.into_iter().next();
        seen.ok_or_else(|| Error::new(Code::Internal, "the child process reported no plugin"))
    }

    /// Loads these plugins together or, if there are none, all that any command would.
    pub fn load(&self, plugins: &[&Path]) -> Result<Vec<Seen>> {
        let refuse = |reason| Err(Error::new(Code::FailedPrecondition, reason));
        let (status, report, said) = self
            .run_child(plugins)
            .map_err(|error| Error::from(error).context("cannot try it in a child process"))?;
        let Some(status) = status else {
            return refuse(format!(
                "it was still loading after {} s; fix the hang, or raise --timeout{said}",
                self.timeout
            ));
        };
        match (status.signal(), report) {
            (Some(_), _) => refuse(format!(
                "it crashed when it was loaded, with {status}; fix it, or get another build{said}"
            )),
            (None, Some(report)) if status.success() => report.or_else(refuse),
            (None, _) => refuse(format!(
                "it ended the process that loaded it, with {status}; a plugin must return an \
                 error instead{said}"
            )),
        }
    }

    /// The child's status unless it ran out of time, its report, and the last line that it printed.
    fn run_child(
        &self,
        plugins: &[&Path],
    ) -> io::Result<(Option<ExitStatus>, Option<Report>, String)> {
        // Files, not pipes: a plugin may print anything, or leave a process that holds them open.
        let (report, mut output) = (tempfile::NamedTempFile::new()?, tempfile::tempfile()?);
        let child = Command::new(env::current_exe()?)
            .args(["probe", "--"])
            .arg(report.path())
            .args(plugins)
            .stdin(Stdio::null())
            .stdout(output.try_clone()?)
            .stderr(output.try_clone()?)
            .spawn()?;
        let status = wait(child, Duration::from_secs(self.timeout.into()))?;

        let mut tail = Vec::new();
        output.seek(SeekFrom::Start(output.metadata()?.len().saturating_sub(300)))?;
        output.take(300).read_to_end(&mut tail)?;
        let said = (String::from_utf8_lossy(&tail).trim().lines().last())
            .map_or_else(String::new, |line| format!("\n  its last output: {line}"));
        Ok((status, serde_json::from_slice(&fs::read(report.path())?).ok(), said))
    }
}

/// Waits for a child, and kills it if that takes longer than `limit`.
fn wait(mut child: Child, limit: Duration) -> io::Result<Option<ExitStatus>> {
    let start = Instant::now();
    while start.elapsed() < limit {
        if let Some(status) = child.try_wait()? {
            return Ok(Some(status));
        }
        thread::sleep(Duration::from_millis(5));
    }
    child.kill()?;
    child.wait().map(|_| None)
}

/// The child's side.
#[derive(clap::Args)]
pub struct Args {
    report: PathBuf,
    plugins: Vec<PathBuf>,
}

pub fn run(Args { report, plugins }: &Args) -> Outcome {
    // Rust's handler lets a SIGSEGV that was raised pass once. A host in C or Python would die of it.
    // SAFETY: the default action is always valid.
    unsafe { libc::signal(libc::SIGSEGV, libc::SIG_DFL) };
    // A plugin that hangs must not outlive a parent that was killed.
    // SAFETY: it takes a signal's number, and touches no memory.
    unsafe { libc::prctl(libc::PR_SET_PDEATHSIG, libc::SIGKILL) };
    let builder = match plugins.is_empty() {
        true => packaged::builder(),
        false => global::new_builder().discover(false).linked_plugins(false),
    };
    let seen: Report = match plugins.iter().fold(builder, |all, file| all.plugin(file)).build() {
        Ok(runtime) => Ok(runtime.plugins().iter().map(|one| describe(&runtime, one)).collect()),
        // The parent names the file itself.
        Err(error) => Err(plugins.iter().fold(error.to_string(), |message, file| {
            message.replacen(&format!("cannot load {}: ", file.display()), "", 1)
        })),
    };
    Ok(fs::write(report, serde_json::to_vec(&seen).map_err(io::Error::other)?)?)
}

fn describe(runtime: &Runtime, plugin: &PluginInfo) -> Seen {
    let mut offers = Vec::new();
    // Listing devices starts their drivers, which only the plugins in question need.
    if plugin.source == PluginSource::Explicit {
        for listing in runtime.devices().iter().filter(|it| plugin.device_kinds.contains(&it.kind))
        {
            let kind = &listing.kind;
            match &listing.devices {
                Ok(devices) if devices.is_empty() => {
                    offers.push(format!("device {kind}: none found"))
                }
                Ok(devices) => offers.extend(devices.iter().enumerate().map(|(ordinal, info)| {
                    format!("device {kind}:{ordinal}  {}", info.description).trim_end().into()
                })),
                Err(error) => offers.push(format!("device {kind}: none yet ({error})")),
            }
        }
    }
    offers.extend(plugin.schemes.iter().map(|scheme| format!("scheme {}://", scheme.name)));
    offers.extend(BTreeSet::from_iter(plugin.ops.iter().map(|op| format!("op {op}"))));
    for kind in BTreeSet::from_iter(plugin.kernels.iter().map(|kernel| &kernel.device_kind)) {
        let kernels = plugin.kernels.iter().filter(|kernel| kernel.device_kind == *kind);
        let count = BTreeSet::from_iter(kernels.map(|kernel| (&kernel.domain, &kernel.op))).len();
        offers
            .push(format!("kernels for {count} op{} on {kind}", if count == 1 { "" } else { "s" }));
    }
    Seen {
        name: plugin.name.clone(),
        version: plugin.version.clone(),
        offers,
        origin: (plugin.path.as_ref())
            .map_or("linked in".into(), |path| path.display().to_string()),
        notes: plugin.notes.clone(),
    }
}
