//! `plugbay install`, and the parts that it shares with `uninstall`. Neither loads a plugin into its
//! own process, so both work whatever is installed.

mod folder;
pub mod probe;
mod project;
pub mod uninstall;

use std::io::{self, Write};
use std::path::{Path, PathBuf};

use plugbay::{Code, Error, Result};

use crate::failure::Outcome;
use crate::logging::say;
use crate::stdout;
use folder::Folder;
use probe::{Prober, Seen};

#[derive(clap::Args)]
pub struct Args {
    /// A plugin's .so, or its project's folder, which is built with cargo or make
    path: PathBuf,
    /// Have every program load it in a child process, where a crash is only an error
    #[arg(long)]
    isolated: bool,
    #[command(flatten)]
    prober: Prober,
}

struct Installed {
    plugin: Seen,
    file: PathBuf,
    replaced: bool,
    /// Whether every other plugin in the folder loads.
    among_sound: bool,
}

pub fn run(Args { path, isolated, prober }: &Args) -> Outcome {
    let Installed { plugin, file, replaced, among_sound } = install(path, *isolated, prober)
        .map_err(|error| error.context(format_args!("cannot install {}", path.display())))?;
    if among_sound {
        warn_of_shadowing(&file, prober);
    }
    let mut out = stdout::lock();
    let title = format!("{} {}", plugin.name, plugin.version);
    let replacing = if replaced { ", replacing the one before" } else { "" };
    let manner = if *isolated { ", to run in a child process" } else { "" };
    writeln!(out, "Installed {} as {}{manner}{replacing}", title.trim_end(), file.display())?;
    Ok(plugin.offers.iter().try_for_each(|offer| writeln!(out, "  {offer}"))?)
}

fn install(path: &Path, is_isolated: bool, prober: &Prober) -> Result<Installed> {
    let place = folder::locate()?;
    let library = match path.metadata() {
        Ok(metadata) if metadata.is_dir() => project::build(path)?,
        Err(error) if error.kind() == io::ErrorKind::NotFound => {
            let message = "it does not exist; give a plugin's .so, or its project's folder";
            return Err(Error::new(Code::NotFound, message));
        }
        _ => path.into(),
    };
    prober.alone(&library)?;

    let folder = Folder::open(place)?;
    let staged = folder.stage(&library)?;
    // The copy is what will be loaded, and it cannot find libraries that lay beside the original.
    let plugin = prober.alone(&staged).map_err(|error| {
        error.context(format_args!("it loads where it is, but not from {}", folder.path.display()))
    })?;
    let file = folder.path.join(folder::file_name(&plugin.name, is_isolated));
    let twin = folder.path.join(folder::file_name(&plugin.name, !is_isolated));

    let (mut older, mut among_sound) = (Vec::new(), true);
    for other in folder.libraries()? {
        match prober.alone(&other) {
            Ok(seen) if seen.name == plugin.name => older.push(other),
            Ok(seen) if other == file => {
                let cause = format!("{} holds the plugin {}", other.display(), seen.name);
                return Err(conflict(&cause, &seen));
            }
            Ok(seen) => {
                prober.load(&[&other, &library]).map_err(|error| {
                    conflict(error.message().trim_end_matches("; remove one of them"), &seen)
                })?;
            }
            Err(_) if other == file || other == twin => older.push(other),
            Err(error) => {
                among_sound = false;
                say(format_args!("warning: {} does not load: {error}", other.display()));
            }
        }
    }
    folder.publish(staged, &file)?;
    older.iter().filter(|old| **old != file).try_for_each(|old| folder.remove(old))?;
    Ok(Installed { plugin, file, replaced: !older.is_empty(), among_sound })
}

fn conflict(cause: &str, Seen { name, .. }: &Seen) -> Error {
    let message = format!(
        "it conflicts with the installed plugin {name}; `plugbay uninstall {name}` makes way\n  \
         {cause}"
    );
    Error::new(Code::AlreadyExists, message)
}

/// Says what the plugin takes from the plugins of other sources, and what it loses to them.
fn warn_of_shadowing(file: &Path, prober: &Prober) {
    let origin = file.display().to_string();
    let plugins = match prober.load(&[]) {
        Ok(plugins) => plugins,
        Err(error) => return say(format_args!("warning: a plugin from elsewhere fails: {error}")),
    };
    for Seen { origin: theirs, name, notes, .. } in &plugins {
        for note in notes.iter().filter(|note| *theirs == origin || note.ends_with(&origin)) {
            say(format_args!("warning: {}: {note}", format!("{name} ({theirs})").trim_start()));
        }
    }
}
