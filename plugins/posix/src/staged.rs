//! A file that is written out of sight, and then takes its name in one step.

use std::fs::{File, Metadata, OpenOptions, Permissions};
use std::io::{self, ErrorKind};
use std::os::fd::AsRawFd;
use std::os::unix::fs::{MetadataExt, OpenOptionsExt, PermissionsExt, fchown};
use std::path::{self, Path, PathBuf};
use std::process;

use plugbay_api::Result;
use rustix::fs::{Access, AtFlags, CWD, Mode, OFlags};
use rustix::io::Errno;
use tempfile::{Builder, TempPath};

use crate::failure::Explain;
use crate::target::folder_of;

/// A new file's permissions, before the umask.
pub(crate) const NEW_FILE: u32 = 0o666;

pub(crate) struct Staged {
    pub file: File,
    /// Absolute, in case the working directory changes before the commit.
    target: PathBuf,
    /// Its name meanwhile, where the filesystem cannot make a file without one.
    temporary: Option<TempPath>,
    /// Only the process that made the temporary name may remove it.
    process: u32,
}

/// Temporary names do not hold the target's, which may already be as long as a name can be.
fn temporary_names() -> Builder<'static, 'static> {
    let mut builder = Builder::new();
    builder.prefix(".plugbay-").rand_bytes(12);
    builder
}

impl Staged {
    /// Starts the file that will stand at `target`. It takes the owner and permissions of the `old`
    /// one or, if there is none, `mode` less the umask.
    pub(crate) fn new(target: &Path, old: Option<&Metadata>, mode: u32) -> Result<Self> {
        let target = path::absolute(target).explain()?;
        // A rename asks only the directory, and would get round a read-only file.
        if old.is_some()
            && let Err(error @ (Errno::ACCESS | Errno::ROFS)) =
                rustix::fs::accessat(CWD, &target, Access::WRITE_OK, AtFlags::EACCESS)
        {
            return Err(error).explain();
        }
        let (folder, mode) = (folder_of(&target), if old.is_some() { 0o600 } else { mode });
        let (file, temporary) = match unnamed(folder, mode) {
            Some(file) => (file, None),
            None => {
                named(folder, mode).map(|(file, name)| (file, Some(name))).map_err(|error| {
                    error.context(format_args!("cannot make a file in {}", folder.display()))
                })?
            }
        };
        if let Some(old) = old {
            inherit(&file, old);
        }
        Ok(Self { file, target, temporary, process: process::id() })
    }

    /// Syncs the content, gives it the target's name, and syncs that. Unless `replace`, a name that
    /// is taken is an error.
    pub(crate) fn publish(mut self, replace: bool) -> Result<()> {
        sync(&self.file).explain()?;
        let folder = folder_of(&self.target);
        let published = match self.temporary.take() {
            Some(name) if replace => name.persist(&self.target).map_err(|failed| failed.error),
            Some(name) => name.persist_noclobber(&self.target).map_err(|failed| failed.error),
            None => match link(&self.file, &self.target) {
                // A link cannot replace, so the whole file has a second name for an instant.
                Err(error) if replace && error.kind() == ErrorKind::AlreadyExists => {
                    (temporary_names().make_in(folder, |name| link(&self.file, name)))
                        .and_then(|name| name.persist(&self.target).map_err(|failed| failed.error))
                }
                linked => linked,
            },
        };
        published.explain()?;
        match File::open(folder) {
            // A drop box can be written to, but not opened.
            Err(error) if error.kind() == ErrorKind::PermissionDenied => Ok(()),
            opened => opened.and_then(|folder| sync(&folder)).explain(),
        }
    }
}

impl Drop for Staged {
    fn drop(&mut self) {
        if let Some(name) = &mut self.temporary {
            name.disable_cleanup(self.process != process::id());
        }
    }
}

/// A file with no name, which leaves nothing behind even if the process is killed.
fn unnamed(folder: &Path, mode: u32) -> Option<File> {
    let flags = OFlags::TMPFILE | OFlags::WRONLY | OFlags::CLOEXEC;
    let file = File::from(rustix::fs::open(folder, flags, Mode::from_raw_mode(mode)).ok()?);
    // Without /proc it could never be given one.
    descriptor_path(&file).exists().then_some(file)
}

fn named(folder: &Path, mode: u32) -> Result<(File, TempPath)> {
    let create =
        |name: &Path| OpenOptions::new().write(true).create_new(true).mode(mode).open(name);
    Ok(temporary_names().make_in(folder, create).explain()?.into_parts())
}

fn descriptor_path(file: &File) -> PathBuf {
    format!("/proc/self/fd/{}", file.as_raw_fd()).into()
}

fn link(file: &File, name: &Path) -> io::Result<()> {
    Ok(rustix::fs::linkat(CWD, descriptor_path(file), CWD, name, AtFlags::SYMLINK_FOLLOW)?)
}

/// Does what the caller's rights and the filesystem allow. The set-id bits are dropped, as a write
/// in place drops them.
fn inherit(file: &File, old: &Metadata) {
    let _ = fchown(file, Some(old.uid()), Some(old.gid()))
        .or_else(|_| fchown(file, None, Some(old.gid())));
    let _ = file.set_permissions(Permissions::from_mode(old.mode() & 0o777));
}

/// Some filesystems cannot sync at all, or cannot sync a directory.
fn sync(file: &File) -> io::Result<()> {
    file.sync_all().or_else(|error| match error.kind() {
        ErrorKind::InvalidInput | ErrorKind::Unsupported => Ok(()),
        _ => Err(error),
    })
}

#[cfg(test)]
mod tests {
    use std::fs;
    use std::io::Write;

    use plugbay_api::Code;

    use super::*;

    /// As on a filesystem without `O_TMPFILE`.
    fn staged_under_a_name(target: &Path, content: &str) -> Staged {
        let (mut file, name) = named(folder_of(target), 0o666).unwrap();
        file.write_all(content.as_bytes()).unwrap();
        Staged { file, target: target.into(), temporary: Some(name), process: process::id() }
    }

    #[test]
    fn a_temporary_name_is_gone_after_a_commit_a_refusal_or_an_abort() {
        let folder = tempfile::tempdir().unwrap();
        let target = folder.path().join("n".repeat(255));
        staged_under_a_name(&target, "first").publish(false).unwrap();
        staged_under_a_name(&target, "second").publish(true).unwrap();
        let refused = staged_under_a_name(&target, "third").publish(false).unwrap_err();
        drop(staged_under_a_name(&target, "fourth"));

        assert_eq!(refused.code(), Code::AlreadyExists);
        assert_eq!(fs::read_to_string(&target).unwrap(), "second");
        assert_eq!(fs::read_dir(folder.path()).unwrap().count(), 1);
    }
}
