//! Where plugins are looked for.

use std::ffi::OsStr;
use std::io::{BufRead, BufReader};
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::{env, fs, io};

use super::{PluginSource, Registry};

/// Loads every plugin that the environment offers. One that fails is recorded, and skipped.
pub(crate) fn discover(registry: &Registry) {
    let search_path = env::var_os("PLUGBAY_PLUGIN_PATH").unwrap_or_default();
    // An empty entry would mean the working directory, which is never searched.
    let listed = env::split_paths(&search_path).filter(|folder| !folder.as_os_str().is_empty());
    let beside = own_folder();
    let folders = (listed.map(|folder| (PluginSource::SearchPath, folder)))
        .chain(user_folder().map(|folder| (PluginSource::UserFolder, folder)))
        .chain(beside.map(|folder| (PluginSource::Shipped, folder)));

    for (position, (source, folder)) in folders.enumerate() {
        let prefix = if source == PluginSource::Shipped { "libplugbay_plugin_" } else { "" };
        match libraries_in(&folder, prefix) {
            Ok(files) => {
                files.iter().for_each(|file| registry.load_discovered(file, source, position))
            }
            Err(error)
                if error.kind() == io::ErrorKind::NotFound
                    && source != PluginSource::SearchPath => {}
            Err(error) => {
                registry.refuse(
                    &folder,
                    source,
                    position,
                    format!("cannot list this plugin folder: {error}"),
                );
            }
        }
    }
}

/// Loads the plugins that a front found in packages, each with the reason if it is known to be broken.
pub(crate) fn load_packaged(registry: &Registry, found: Vec<(PathBuf, Option<String>)>) {
    for (path, fault) in found {
        match fault {
            None => registry.load_discovered(&path, PluginSource::Package, 0),
            Some(reason) => registry.refuse(&path, PluginSource::Package, 0, reason),
        }
    }
}

/// The folder of the executable or shared library that holds this code, with links resolved.
///
/// The kernel is asked because `dladdr` gives a name as it was typed, which may be relative to a
/// working directory that has since changed.
pub(crate) fn own_folder() -> Option<PathBuf> {
    let address = own_folder as *const () as usize;
    let maps = BufReader::new(fs::File::open("/proc/self/maps").ok()?);
    maps.split(b'\n').map_while(Result::ok).find_map(|line| {
        let mut bounds = line.split(|byte| b"- ".contains(byte));
        let mut bound = || usize::from_str_radix(str::from_utf8(bounds.next()?).ok()?, 16).ok();
        (bound()?..bound()?).contains(&address).then_some(())?;
        let file = &line[line.iter().position(|&byte| byte == b'/')?..];
        Some(Path::new(OsStr::from_bytes(file)).parent()?.into())
    })
}

/// `$XDG_DATA_HOME/plugbay/plugins`, by default under `~/.local/share`.
pub(crate) fn user_folder() -> Option<PathBuf> {
    let absolute = |folder: &PathBuf| folder.is_absolute();
    let data = env::var_os("XDG_DATA_HOME").map(PathBuf::from).filter(absolute);
    let data =
        data.or_else(|| env::home_dir().filter(absolute).map(|home| home.join(".local/share")))?;
    Some(data.join("plugbay/plugins"))
}

fn libraries_in(folder: &Path, prefix: &str) -> io::Result<Vec<PathBuf>> {
    let mut files = Vec::new();
    for entry in fs::read_dir(folder)? {
        let name = entry?.file_name();
        if name.as_bytes().starts_with(prefix.as_bytes()) && name.as_bytes().ends_with(b".so") {
            files.push(folder.join(name));
        }
    }
    files.sort();
    Ok(files)
}
