//! Copying and moving, within a scheme and across schemes.

mod file;
mod overlap;
mod stream;
mod trees;

pub(super) use overlap::is_same;
use stream::Room;

use super::crew::REMOTE_WIDTH;
use super::listing::{self, Detail, is_real_directory};
use super::place::Place;
use super::progress::Meter;
use super::{Capabilities, Entry, EntryKind, TransferOptions, tree};
use crate::{Code, Error, Result};

/// Local copies wait for the disk to sync, which it does for several at a time.
const LOCAL_WIDTH: usize = 8;

/// What all the files of one call share. In its methods, `old` is what stands at the target.
pub(super) struct Transfer<'a> {
    pub meter: Meter<'a>,
    recursive: bool,
    room: Room,
}

/// How many files are worth copying at once between these.
pub(super) fn width(source: &Place, target: &Place) -> usize {
    if source.is_local() && target.is_local() { LOCAL_WIDTH } else { REMOTE_WIDTH }
}

/// What was `found` at a target. A store may let someone write who cannot look.
pub(super) fn overwritable(target: &Place, found: Result<Option<Entry>>) -> Result<Option<Entry>> {
    match found {
        Err(error) if error.code() == Code::PermissionDenied && target.is_flat() => Ok(None),
        found => found,
    }
}

impl<'a> Transfer<'a> {
    pub(super) fn new(options: TransferOptions<'a>) -> Self {
        Self { recursive: options.recursive, meter: Meter::new(options), room: Room::default() }
    }

    pub(super) fn copy(&self, source: &Place, target: &Place, old: Option<Entry>) -> Result<()> {
        if !self.recursive
            && let Some(reader) = file::open_unseen(source, target)?
        {
            check_pair("copy", source, reader.entry(), target, old.as_ref())?;
            self.meter.expect([reader.entry()]);
            return self.copy_open_file(source, reader, target);
        }
        let entry = source.stat()?;
        self.meter.expect([&entry]);
        self.copy_entry(source, &entry, target, old)
    }

    /// As [`copy`](Self::copy), for a source that is known, and that the meter expects.
    pub(super) fn copy_entry(
        &self,
        source: &Place,
        entry: &Entry,
        target: &Place,
        old: Option<Entry>,
    ) -> Result<()> {
        if entry.kind == EntryKind::Directory && !self.recursive {
            let message = "is a directory; copy it recursively";
            return Err(source.error(Code::FailedPrecondition, message));
        }
        check_pair("copy", source, entry, target, old.as_ref())?;
        match entry.kind {
            EntryKind::Directory => self.copy_tree(source, entry, target, old.is_some()),
            _ => self.copy_file(source, entry, target),
        }
    }

    pub(super) fn rename(&self, source: &Place, target: &Place, old: Option<Entry>) -> Result<()> {
        tree::refuse_root(source, "move")?;
        let (source, entry) = &tree::stat_unfollowed(source)?;
        check_pair("move", source, entry, target, old.as_ref())?;
        if is_real_directory(entry) {
            overlap::refuse_nesting("move", source, entry, &[], target)?;
            if old.is_some() && !listing::list(target, Detail::Names, b"")?.is_empty() {
                return Err(target.error(Code::FailedPrecondition, "directory not empty"));
            }
        }
        if source.rename_natively(target)? {
            return Ok(());
        }
        source
            .require(Capabilities::REMOVE, "remove entries, so nothing can be moved out of it")?;
        if is_real_directory(entry) {
            return self.move_tree(source, entry, target, old.is_some());
        }
        if let Some(why) = kind_obstacle(entry) {
            let message = format!("{why}, so it cannot move there");
            return Err(source.error(Code::FailedPrecondition, message));
        }
        // A copy would write through these, where a move must take their place.
        if let Some(old) = old.filter(|old| old.is_link || old.kind == EntryKind::Other) {
            let message = match old.is_link {
                true => {
                    "is a link, which a move from another mount or scheme cannot replace; remove it first"
                }
                false => "a move cannot replace a device or a pipe; copy to it instead",
            };
            return Err(target.error(Code::FailedPrecondition, message));
        }
        self.meter.expect([entry]);
        self.copy_file(source, entry, target)?;
        if !is_unchanged(entry, &source.stat()?) {
            return Err(changed(source));
        }
        source.remove()
    }
}

/// Besides another writer's work, this catches a target that is the source under another scheme.
fn is_unchanged(before: &Entry, after: &Entry) -> bool {
    before == after
        || (before.name == after.name && [before, after].into_iter().all(is_real_directory))
}

fn changed(source: &Place) -> Error {
    source.error(Code::Aborted, "changed while it was being copied, so it was not removed")
}

/// Refuses a target that is the source, or is of another kind.
fn check_pair(
    verb: &str,
    source: &Place,
    entry: &Entry,
    target: &Place,
    old: Option<&Entry>,
) -> Result<()> {
    let is_directory = entry.kind == EntryKind::Directory;
    let (code, why) = match old {
        Some(old) if is_same(source, entry, target, old) => {
            (Code::InvalidArgument, "they are the same entry")
        }
        Some(old) if is_directory == (old.kind == EntryKind::Directory) => return Ok(()),
        Some(_) if is_directory => (Code::FailedPrecondition, "the target is not a directory"),
        Some(_) => (Code::FailedPrecondition, "the target is a directory"),
        None if !is_directory && target.path.ends_with(b"/") => {
            (Code::NotFound, "there is no such directory")
        }
        None => return Ok(()),
    };
    Err(Error::new(code, format!("cannot {verb} {} to {}: {why}", source.uri, target.uri)))
}

fn kind_obstacle(entry: &Entry) -> Option<&'static str> {
    match (entry.kind, entry.is_link) {
        (EntryKind::File, _) | (EntryKind::Directory, false) => None,
        (EntryKind::Directory, true) => Some("is a link to a directory"),
        (_, true) => Some("is a link that leads to no file"),
        (_, false) => Some("is a device, pipe or socket"),
    }
}
