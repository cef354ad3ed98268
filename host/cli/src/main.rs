//! The `plugbay` command. Each subcommand is a module with an `Args` and a `run`.

mod check;
mod completions;
mod crash;
mod devices;
mod failure;
mod fs;
mod global;
mod inspect;
mod install;
mod interrupt;
mod logging;
mod new;
mod packaged;
mod placement;
mod plugins;
mod progress;
mod run;
mod serve;
mod stdout;

use std::process::ExitCode;

use clap::{CommandFactory, FromArgMatches, Parser, Subcommand};

use failure::Outcome;
use global::Global;

/// Runs models and moves files through plugins for compute devices and filesystems.
#[derive(Parser)]
#[command(name = "plugbay", version)]
struct Cli {
    #[command(subcommand)]
    command: Command,
}

#[derive(Subcommand)]
enum Command {
    /// Run an ONNX model
    Run(run::Args),
    /// Show a model's inputs, outputs and ops, and where each op would run
    Inspect(inspect::Args),
    /// List the devices that plugins offer
    Devices(devices::Args),
    /// Show which plugins loaded and what they offer, and why any did not
    Plugins(plugins::Args),
    /// Work with files on any scheme
    Fs(fs::Args),
    /// Offer this machine's devices to other programs, over gRPC
    Serve(serve::Args),
    /// Start a plugin: write a project that builds as it is
    New(new::Args),
    /// Check that a plugin keeps its contracts
    Check(check::Args),
    /// Copy a plugin into your plugin folder, if it loads
    Install(install::Args),
    /// Remove a plugin from your plugin folder
    Uninstall(install::uninstall::Args),
    /// Print the script with which a shell completes this command
    Completions(completions::Args),
    /// The child process in which install and uninstall load plugins
    #[command(hide = true)]
    Probe(install::probe::Args),
}

fn main() -> ExitCode {
    let matches = Global::add_to(Cli::command()).try_get_matches();
    let matches = matches.unwrap_or_else(|error| failure::without_secrets(error).exit());
    let Cli { command } = Cli::from_arg_matches(&matches).unwrap_or_else(|error| error.exit());
    failure::exit_code(run(command, &Global::gather(&matches)))
}

fn run(command: Command, global: &Global) -> Outcome {
    let timeline = if let Command::Run(args) = &command { args.timeline() } else { None };
    logging::start(global.verbosity, timeline.as_ref().map(run::Timeline::layer));
    crash::report_crashes();
    let builder = global.builder();
    match command {
        Command::Run(args) => run::run(&args, builder, timeline),
        Command::Inspect(args) => inspect::run(&args, builder),
        Command::Devices(args) => devices::run(&args, builder),
        Command::Plugins(args) => plugins::run(&args, builder),
        Command::Fs(args) => fs::run(&args, builder),
        Command::Serve(args) => serve::run(&args, builder),
        Command::New(args) => new::run(&args),
        Command::Check(args) => check::run(&args, global),
        Command::Install(args) => install::run(&args),
        Command::Uninstall(args) => install::uninstall::run(&args),
        Command::Completions(args) => completions::run(&args, &Cli::command()),
        Command::Probe(args) => install::probe::run(&args),
    }
}
