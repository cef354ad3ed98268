//! Entries, from what `stat` and `readdir` say.

use std::fs::{self, DirEntry, FileType, Metadata};
use std::io::{self, ErrorKind};
use std::os::unix::ffi::OsStringExt;
use std::os::unix::fs::MetadataExt;
use std::path::Path;

use plugbay_api::fs::{Entry, EntryKind, ListRequest};
use plugbay_api::{Context, Result};
use rustix::fs::{FsWord, PROC_SUPER_MAGIC};

use crate::failure::Explain;

const SYSFS_MAGIC: FsWord = 0x6265_6572;

/// Describes what `path` leads to.
pub(crate) fn path(path: &Path) -> io::Result<Entry> {
    Ok(followed(path, &fs::symlink_metadata(path)?))
}

fn followed(path: &Path, own: &Metadata) -> Entry {
    if !own.is_symlink() {
        return entry(path, own);
    }
    let mut entry = entry(path, fs::metadata(path).as_ref().unwrap_or(own));
    entry.is_link = true;
    entry
}

/// Describes the entry at `path`, which has `metadata`.
pub(crate) fn entry(path: &Path, metadata: &Metadata) -> Entry {
    let mut entry = of_type(metadata.file_type());
    entry.modified = metadata.modified().ok();
    entry.identity = format!("{:x}:{:x}", metadata.dev(), metadata.ino()).into();
    if metadata.is_file() {
        entry.size = (!is_generated(path, metadata)).then_some(metadata.len());
        // A program can set the modification time back, but not the change time.
        let (seconds, nanoseconds) = (metadata.ctime(), metadata.ctime_nsec());
        entry.version =
            format!("{:x}-{:x}-{seconds:x}.{nanoseconds:x}", metadata.ino(), metadata.len()).into();
    }
    entry
}

/// Whether the kernel makes the content up as it is read, so that the stated size means nothing.
fn is_generated(path: &Path, metadata: &Metadata) -> bool {
    metadata.blocks() == 0
        && rustix::fs::statfs(path)
            .is_ok_and(|mount| [PROC_SUPER_MAGIC, SYSFS_MAGIC].contains(&mount.f_type))
}

fn of_type(file_type: FileType) -> Entry {
    let mut entry = Entry::default();
    entry.is_link = file_type.is_symlink();
    if file_type.is_file() {
        entry.kind = EntryKind::File;
    } else if file_type.is_dir() {
        entry.kind = EntryKind::Directory;
    }
    entry
}

/// Lists a whole directory.
pub(crate) fn directory(
    context: Context<'_>,
    path: &Path,
    request: ListRequest<'_>,
) -> Result<Vec<Entry>> {
    let mut entries = Vec::new();
    for item in fs::read_dir(path).explain()? {
        context.check()?;
        let item = item.explain()?;
        let name = item.file_name().into_vec();
        if name.starts_with(request.prefix) {
            entries.extend(listed(&item, request.names_only).map(|entry| entry.named(name)));
        }
    }
    Ok(entries)
}

/// Nothing if the entry has gone meanwhile. One that cannot be examined still has its name.
fn listed(item: &DirEntry, names_only: bool) -> Option<Entry> {
    let file_type = item.file_type().ok();
    if names_only && file_type.is_some_and(|file_type| !file_type.is_symlink()) {
        return file_type.map(of_type);
    }
    match item.metadata() {
        Ok(metadata) => Some(followed(&item.path(), &metadata)),
        Err(error) if error.kind() == ErrorKind::NotFound => None,
        Err(_) => Some(file_type.map(of_type).unwrap_or_default()),
    }
}
