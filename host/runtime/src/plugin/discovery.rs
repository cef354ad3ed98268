//! Where plugins are looked for.

use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::{env, fs, io};

use super::{PluginSource, Registry};

/// Loads every plugin that the environment offers. One that fails is recorded, and skipped.
pub(crate) fn discover(registry: &Registry) {
    let search_path = env::var_os("PLUGBAY_PLUGIN_PATH").unwrap_or_default();
    // An empty entry would mean the working directory, which is never searched.
    let listed = env::split_paths(&search_path).filter(|folder| !folder.as_os_str().is_empty());
    let beside = env::current_exe().ok().and_then(|file| file.parent().map(Path::to_path_buf));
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
