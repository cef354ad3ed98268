//! `plugbay check`: runs the conformance suites on a plugin.

use std::env;
use std::ffi::OsString;
use std::io::{self, IsTerminal, Write};
use std::num::NonZeroUsize;
use std::path::PathBuf;
use std::sync::LazyLock;
use std::time::Duration;

use indicatif::{ProgressBar, ProgressStyle};
use plugbay::Cancellation;
use plugbay_conformance::{Check, Report};

use crate::failure::{Failure, Outcome};
use crate::global::{self, Global, Named};
use crate::stdout;

#[derive(clap::Args)]
pub struct Args {
    /// The plugin's shared library, or the address of a server's device. With none, the first
    /// --isolated-plugin is checked, in its child process
    #[arg(value_name = "PLUGIN.so")]
    library: Option<PathBuf>,
    /// The directory to work under or, for a read-only scheme, to read [default: a temporary folder
    /// for the scheme `file`, else SCHEME:///]
    #[arg(long, value_name = "URI")]
    root: Option<OsString>,
    /// For a read-only scheme, a local folder with the same content as the root
    #[arg(long, value_name = "DIR", requires = "root")]
    expect: Option<PathBuf>,
    /// Run only this case, or the cases under this start of a name (repeatable)
    #[arg(long = "case", value_name = "NAME")]
    cases: Vec<String>,
    /// How long a case may take before it counts as hung [default: 60]
    #[arg(long, value_name = "SECONDS", value_parser = seconds)]
    timeout: Option<Duration>,
    /// Seed the random data and operations
    #[arg(long, value_name = "N", default_value_t = 0)]
    seed: u64,
    /// How many cases run at once [default: one for each core]
    #[arg(long, value_name = "N")]
    jobs: Option<NonZeroUsize>,
    /// Print JSON instead of text
    #[arg(long)]
    json: bool,
    /// Also write a JUnit XML report
    #[arg(long, value_name = "URI")]
    junit: Option<OsString>,
}

pub fn seconds(text: &str) -> Result<Duration, &'static str> {
    let duration = text.parse().ok().and_then(|seconds| Duration::try_from_secs_f64(seconds).ok());
    duration.filter(|duration| !duration.is_zero()).ok_or("it takes a number of seconds above 0")
}

pub fn run(args: &Args, global: &Global) -> Outcome {
    let bar =
        if io::stderr().is_terminal() { ProgressBar::no_length() } else { ProgressBar::hidden() };
    bar.set_style(
        ProgressStyle::with_template("{pos}/{len} cases {wide_bar}").expect("it is valid"),
    );
    let report = configure(args, global)?.run_with_progress(|_, total| {
        bar.set_length(total as u64);
        bar.inc(1);
    });
    bar.finish_and_clear();
    let report = report?;

    let text = if args.json { report.to_json() + "\n" } else { report.to_string() };
    let printed = stdout::lock().write_all(text.as_bytes());
    if let Some(target) = &args.junit {
        write_junit(&report, target, global)?;
    }
    // A closed pipe must not turn a failed check into a success.
    if report.passed() { Ok(printed?) } else { Err(Failure::Reported) }
}

fn configure(args: &Args, global: &Global) -> Outcome<Check> {
    let mut others = global.plugins().to_vec();
    let mut check = match (&args.library, others.iter().position(|it| it.is_isolated)) {
        (Some(library), _) => Check::new(library),
        (None, Some(first)) => Check::new(others.remove(first).path).isolated(),
        (None, None) => {
            let message =
                "give the PLUGIN.so to check, or a device's address, or --isolated-plugin FILE";
            return Err(Failure::Usage(message.into()));
        }
    };
    check = check.seed(args.seed).cancellation(on_interrupt());
    check = env::args_os().take(1).fold(check, Check::program);
    check =
        others.into_iter().fold(check, |check, Named { path, is_isolated }| match is_isolated {
            true => check.isolated_plugin(path),
            false => check.plugin(path),
        });
    check = global
        .options()
        .fold(check, |check, (plugin, key, value)| check.option(plugin, key, value));
    check = args.root.iter().cloned().fold(check, Check::root);
    check = args.expect.iter().fold(check, Check::expect);
    check = args.cases.iter().fold(check, Check::case);
    check = args.timeout.into_iter().fold(check, Check::timeout);
    Ok(args.jobs.into_iter().fold(check, Check::jobs))
}

/// The first SIGINT, SIGTERM or SIGHUP lets the check clean up. A second one ends the process.
fn on_interrupt() -> Cancellation {
    static INTERRUPTED: LazyLock<Cancellation> = LazyLock::new(Cancellation::default);
    extern "C" fn interrupt(signal: libc::c_int) {
        INTERRUPTED.cancel();
        // SAFETY: `signal` may be called from a handler.
        unsafe { libc::signal(signal, libc::SIG_DFL) };
    }
    let cancellation = INTERRUPTED.clone();
    for signal in [libc::SIGINT, libc::SIGTERM, libc::SIGHUP] {
        // SAFETY: the flag exists by now, so the handler only stores to an atomic.
        unsafe {
            let before = libc::signal(signal, interrupt as *const () as libc::sighandler_t);
            // That is how nohup asks for a command to go on.
            if signal == libc::SIGHUP && before == libc::SIG_IGN {
                libc::signal(signal, libc::SIG_IGN);
            }
        }
    }
    cancellation
}

/// A local report is written with no plugin but the linked-in ones, so that a broken plugin that is
/// installed cannot lose it.
fn write_junit(report: &Report, target: &OsString, global: &Global) -> Outcome {
    let text = target.to_string_lossy();
    let mut builder = global::new_builder().discover(false);
    if text.contains("://") && !text.starts_with("file://") {
        builder =
            global.plugins().iter().fold(builder.discover(true), |all, named| named.add_to(all));
        builder = (global.options().filter(|(plugin, ..)| *plugin != report.name))
            .fold(builder, |builder, (plugin, key, value)| builder.option(plugin, key, value));
    }
    Ok(builder.build()?.files().write(target.clone(), report.to_junit().as_bytes())?)
}
