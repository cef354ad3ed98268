//! `plugbay completions`: the script with which a shell completes the command's arguments.

use std::io::{self, Write};

use clap::Command;
use clap_complete::Shell;

use crate::failure::Outcome;

#[derive(clap::Args)]
pub struct Args {
    /// The shell that will read the script
    shell: Shell,
}

/// `whole` is the command, without the global options.
pub fn run(args: &Args, whole: &Command) -> Outcome {
    // The generators would offer hidden subcommands too.
    let shown = whole.get_subcommands().filter(|command| !command.is_hide_set()).cloned();
    let command = Command::new("plugbay").version(env!("CARGO_PKG_VERSION")).subcommands(shown);
    // They panic if a write fails.
    let mut script = Vec::new();
    let mut command = crate::Global::add_to(command);
    clap_complete::generate(args.shell, &mut command, "plugbay", &mut script);
    Ok(io::stdout().write_all(&script)?)
}
