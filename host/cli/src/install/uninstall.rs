//! `plugbay uninstall`: removes a plugin from the user's plugin folder.

use std::ffi::OsString;
use std::io::Write;
use std::path::{Path, PathBuf};

use plugbay::{Code, Error};

use super::folder::{self, Folder};
use super::probe::Prober;
use crate::failure::Outcome;
use crate::stdout;

#[derive(clap::Args)]
pub struct Args {
    /// The plugin's name, or the name of its file in the plugin folder
    name: OsString,
    #[command(flatten)]
    prober: Prober,
}

pub fn run(Args { name, prober }: &Args) -> Outcome {
    let (place, shown) = (folder::locate()?, name.to_string_lossy());
    let absent = |installed: &[String]| {
        let others = match installed {
            [] => "which has no plugins".into(),
            names => format!("which has {}", names.join(", ")),
        };
        let message = format!(
            "{shown:?} is not installed in {}, {others}\n  \
             `plugbay plugins` shows where each plugin comes from",
            place.display()
        );
        Err(Error::new(Code::NotFound, message).into())
    };
    if !place.exists() {
        return absent(&[]);
    }
    let folder = Folder::open(place.clone())?;

    // Files come only from the listing, so no name can lead out of the folder.
    let libraries = folder.libraries()?;
    let own_name = |file: &Path| file.file_name().unwrap_or_default().to_owned();
    let usual =
        [false, true].map(|is_isolated| OsString::from(folder::file_name(&shown, is_isolated)));
    let is_named = |file: &&PathBuf| own_name(file) == *name || usual.contains(&own_name(file));
    let mut chosen: Vec<_> = libraries.iter().filter(is_named).collect();
    if chosen.is_empty() {
        // A file that was copied in by hand has to be asked for its plugin's name.
        let ask = |file: &PathBuf| match prober.alone(file) {
            Ok(seen) => seen.name,
            Err(_) => own_name(file).to_string_lossy().into_owned(),
        };
        let names: Vec<_> = libraries.iter().map(ask).collect();
        let matching = libraries.iter().zip(&names).filter(|(_, name)| **name == shown);
        chosen.extend(matching.map(|(file, _)| file));
        if chosen.is_empty() {
            return absent(&names);
        }
    }
    chosen.iter().try_for_each(|file| folder.remove(file))?;
    let mut out = stdout::lock();
    Ok(chosen.iter().try_for_each(|file| writeln!(out, "Removed {}", file.display()))?)
}
