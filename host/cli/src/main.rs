//! The `plugbay` command. Each subcommand is a module with an `Args` and a `run`.

mod failure;
mod fs;
mod global;
mod logging;
mod plugins;
mod progress;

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
    /// Show which plugins loaded and what they offer, and why any did not
    Plugins(plugins::Args),
    /// Work with files on any scheme
    Fs(fs::Args),
}

fn main() -> ExitCode {
    let matches = Global::add_to(Cli::command()).get_matches();
    let Cli { command } = Cli::from_arg_matches(&matches).unwrap_or_else(|error| error.exit());
    failure::exit_code(run(command, &Global::gather(&matches)))
}

fn run(command: Command, global: &Global) -> Outcome {
    logging::start(global.verbosity, None);
    let builder = global.builder();
    match command {
        Command::Plugins(args) => plugins::run(&args, builder),
        Command::Fs(args) => fs::run(&args, builder),
    }
}
