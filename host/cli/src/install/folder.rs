//! The user's plugin folder, which one command changes at a time.

use std::fs::{self, File, Permissions};
use std::io;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};

use plugbay::{Code, Error, Result, Runtime};
use tempfile::TempPath;

/// How the name of a copy starts until it is published.
const STAGED: &str = ".installing-";

pub struct Folder {
    pub path: PathBuf,
    /// Holds the lock.
    handle: File,
}

/// Where the folder is, or would be.
pub fn locate() -> Result<PathBuf> {
    Runtime::user_plugin_folder().ok_or_else(|| {
        let message = "there is no plugin folder; set HOME or XDG_DATA_HOME to an absolute path";
        Error::new(Code::FailedPrecondition, message)
    })
}

/// The entries of a folder that are named as shared libraries, in order.
pub fn libraries_in(folder: &Path) -> io::Result<Vec<PathBuf>> {
    let entries = fs::read_dir(folder)?.map(|entry| Ok(entry?.path()));
    let mut files = entries.collect::<io::Result<Vec<_>>>()?;
    files.retain(|file| file.as_os_str().as_bytes().ends_with(b".so"));
    files.sort();
    Ok(files)
}

/// The name of a plugin's file, by which it is found even if it no longer loads.
/// The name also says whether it is loaded in a child process.
pub fn file_name(plugin: &str, is_isolated: bool) -> String {
    format!("libplugbay_plugin_{plugin}{}.so", if is_isolated { ".isolated" } else { "" })
}

fn unusable(folder: &Path, error: io::Error) -> Error {
    let error = Error::from(error);
    let message = format!(
        "cannot change {}: {error}; fix that, or set XDG_DATA_HOME to another folder",
        folder.display()
    );
    Error::new(error.code(), message)
}

/// Clears up after commands that were killed. What cannot be removed does no harm.
fn remove_abandoned_copies(folder: &Path) {
    for entry in fs::read_dir(folder).into_iter().flatten().flatten() {
        if entry.file_name().as_bytes().starts_with(STAGED.as_bytes()) {
            let _ = fs::remove_file(entry.path());
        }
    }
}

impl Folder {
    /// Makes the folder if need be, and waits for any other command that is changing it.
    pub fn open(path: PathBuf) -> Result<Self> {
        let handle = fs::create_dir_all(&path).and_then(|()| File::open(&path));
        let handle = handle.map_err(|error| unusable(&path, error))?;
        // Some network filesystems cannot lock a folder. Each change is still atomic there.
        if handle.lock().is_ok() {
            remove_abandoned_copies(&path);
        }
        Ok(Self { path, handle })
    }

    pub fn libraries(&self) -> Result<Vec<PathBuf>> {
        libraries_in(&self.path).map_err(|error| unusable(&self.path, error))
    }

    /// Copies a library in, under a name that no runtime loads. Dropping the result removes it.
    pub fn stage(&self, library: &Path) -> Result<TempPath> {
        let mut source = File::open(library)?;
        let mut copy = || {
            let mut staged = tempfile::Builder::new()
                .prefix(STAGED)
                .permissions(Permissions::from_mode(0o755))
                .tempfile_in(&self.path)?;
            io::copy(&mut source, staged.as_file_mut())?;
            staged.as_file().sync_all()?;
            Ok(staged.into_temp_path())
        };
        copy().map_err(|error| unusable(&self.path, error))
    }

    /// Gives a staged copy its name in one step. A process that has the old file loaded keeps it.
    pub fn publish(&self, staged: TempPath, target: &Path) -> Result<()> {
        staged.persist(target).map_err(|failed| unusable(target, failed.error))?;
        // The plugin is in place, whether or not this filesystem can sync a folder.
        let _ = self.handle.sync_all();
        Ok(())
    }

    /// Removes one of [`libraries`](Self::libraries). If it is a link, what it leads to stays.
    pub fn remove(&self, library: &Path) -> Result<()> {
        fs::remove_file(library).map_err(|error| unusable(library, error))
    }
}
