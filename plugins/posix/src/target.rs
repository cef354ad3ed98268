//! What a path that is about to be written leads to.

use std::fs::{self, File, Metadata};
use std::io::{self, ErrorKind};
use std::os::fd::AsFd;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use plugbay_api::Result;
use rustix::fs::PROC_SUPER_MAGIC;
use rustix::io::Errno;

use crate::failure::{Explain, wrong_kind};

/// As many links as Linux follows.
const MOST_LINKS: usize = 40;

pub(crate) enum Target {
    /// A regular file, or a free name. The path's last part is not a link.
    File(PathBuf, Option<Box<Metadata>>),
    /// A device, pipe or socket.
    Special,
    /// A link in `/proc` to a file that a process has open, such as `/dev/stdout` leads to. Renaming
    /// over that file would cut the process off from it.
    Descriptor(PathBuf),
}

impl Target {
    /// Follows links, even to a file that does not exist yet.
    pub(crate) fn find(path: &Path) -> Result<Self> {
        let mut path = path.to_path_buf();
        for _ in 0..MOST_LINKS {
            let metadata = match fs::symlink_metadata(&path) {
                Err(error) if error.kind() == ErrorKind::NotFound => return Self::free(path),
                found => found.explain()?,
            };
            if metadata.is_file() {
                return Ok(Self::File(path, Some(metadata.into())));
            } else if metadata.is_dir() {
                return Err(wrong_kind("is a directory"));
            } else if !metadata.is_symlink() {
                return Ok(Self::Special);
            }
            let folder = folder_of(&path);
            if rustix::fs::statfs(folder).is_ok_and(|mount| mount.f_type == PROC_SUPER_MAGIC) {
                return Ok(Self::Descriptor(path));
            }
            path = folder.join(fs::read_link(&path).explain()?);
        }
        Err(Errno::LOOP).explain()
    }

    /// A name that is not taken.
    pub(crate) fn free(path: PathBuf) -> Result<Self> {
        match path.as_os_str().as_bytes().rsplit(|&byte| byte == b'/').next() {
            Some(b"" | b"." | b"..") => Err(wrong_kind("names a directory, not a file")),
            _ => Ok(Self::File(path, None)),
        }
    }
}

/// The directory that holds `path`.
pub(crate) fn folder_of(path: &Path) -> &Path {
    path.parent().filter(|folder| !folder.as_os_str().is_empty()).unwrap_or(Path::new("."))
}

/// This process's own stdout or stderr, if `link` leads to it. Opening it anew would lose its
/// position, and would empty a file that the shell opened for appending.
pub(crate) fn standard_stream(link: &Path) -> Option<File> {
    let stream = match link.file_name()?.as_bytes() {
        b"1" => io::stdout().as_fd().try_clone_to_owned(),
        b"2" => io::stderr().as_fd().try_clone_to_owned(),
        _ => return None,
    };
    let stream = File::from(stream.ok()?);
    let (ours, named) = (stream.metadata().ok()?, fs::metadata(link).ok()?);
    ((ours.dev(), ours.ino()) == (named.dev(), named.ino())).then_some(stream)
}
