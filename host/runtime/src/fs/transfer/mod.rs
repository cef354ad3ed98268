//! Copying and moving, within a scheme and across schemes.

mod overlap;
mod progress;

pub(super) use overlap::is_same;
use progress::Meter;
pub use progress::{Progress, TransferOptions};

use super::listing::{self, Detail, is_real_directory, stays_inside};
use super::place::Place;
use super::writer::{overwrite, uncancelled};
use super::{Capabilities, Entry, EntryKind, FileReader, tree};
use crate::{Code, Error, Result};

pub(super) fn copy(source: &Place, target: &Place, options: TransferOptions<'_>) -> Result<()> {
    let (entry, old) = (source.stat()?, target.find()?);
    if entry.kind == EntryKind::Directory && !options.recursive {
        return Err(source.error(Code::FailedPrecondition, "is a directory; copy it recursively"));
    }
    check_pair("copy", source, &entry, target, old.as_ref())?;
    if entry.kind != EntryKind::Directory {
        return copy_file(source, &entry, target, &mut Meter::new(options, [&entry]));
    }
    let (entries, left_out): (Vec<_>, Vec<_>) =
        listing::walk(source, Detail::Full)?.into_iter().partition(|it| obstacle(it).is_none());
    overlap::refuse_nesting("copy", source, &entry, &entries, target)?;
    copy_tree(source, &entries, target, old.is_some(), &mut Meter::new(options, &entries))?;
    refuse_obstacles(source, &left_out, "all else was copied")
}

pub(super) fn rename(source: &Place, target: &Place, options: TransferOptions<'_>) -> Result<()> {
    tree::refuse_root(source, "move")?;
    let (source, entry) = &tree::stat_unfollowed(source)?;
    let old = target.find()?;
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
    source.require(Capabilities::REMOVE, "remove entries, so nothing can be moved out of it")?;
    if is_real_directory(entry) {
        return move_tree(source, entry, target, old.is_some(), options);
    }
    if let Some(why) = kind_obstacle(entry) {
        return Err(
            source.error(Code::FailedPrecondition, format!("{why}, so it cannot move there"))
        );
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
    copy_file(source, entry, target, &mut Meter::new(options, [entry]))?;
    if !is_unchanged(entry, &source.stat()?) {
        return Err(changed(source));
    }
    source.remove()
}

fn move_tree(
    source: &Place,
    entry: &Entry,
    target: &Place,
    existed: bool,
    options: TransferOptions<'_>,
) -> Result<()> {
    let entries = listing::walk(source, Detail::Full)?;
    refuse_obstacles(source, &entries, "nothing was moved")?;
    overlap::refuse_nesting("move", source, entry, &entries, target)?;
    if let Err(error) =
        copy_tree(source, &entries, target, false, &mut Meter::new(options, &entries))
    {
        // The target held nothing, so these are the move's own. The failure to report is the copy's.
        let target = uncancelled(target);
        if tree::remove_below(&target, &entries).is_ok() && !existed {
            let _ = target.remove();
        }
        return Err(error);
    }
    let now = listing::walk(source, Detail::Full)?;
    if now.len() != entries.len() || entries.iter().zip(&now).any(|(a, b)| !is_unchanged(a, b)) {
        return Err(changed(source));
    }
    tree::remove_below(source, &entries)?;
    tree::remove_if_present(source)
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

/// Why an entry of a tree cannot be made anew somewhere else, if it cannot.
fn obstacle(entry: &Entry) -> Option<&'static str> {
    match stays_inside(&entry.name) {
        true => kind_obstacle(entry),
        false => Some("has a name that could lead outside the target"),
    }
}

fn kind_obstacle(entry: &Entry) -> Option<&'static str> {
    match (entry.kind, entry.is_link) {
        (EntryKind::File, _) | (EntryKind::Directory, false) => None,
        (EntryKind::Directory, true) => Some("is a link to a directory"),
        (_, true) => Some("is a link that leads to no file"),
        (_, false) => Some("is a device, pipe or socket"),
    }
}

fn refuse_obstacles(source: &Place, entries: &[Entry], outcome: &str) -> Result<()> {
    let mut obstacles = entries.iter().filter_map(|entry| Some((entry, obstacle(entry)?)));
    let Some((first, why)) = obstacles.next() else { return Ok(()) };
    let others = match obstacles.count() {
        0 => String::new(),
        count => format!(" (nor can {count} more)"),
    };
    let message = format!("{why}, so it cannot be copied{others}; {outcome}");
    Err(source.child(&first.name).error(Code::FailedPrecondition, message))
}

/// Copies `entries`, which are in the order of a walk. Only if `merging` can any be there already.
fn copy_tree(
    source: &Place,
    entries: &[Entry],
    target: &Place,
    merging: bool,
    meter: &mut Meter<'_>,
) -> Result<()> {
    // In a store only an empty directory needs a marker.
    if !target.is_flat() || entries.is_empty() {
        tree::ensure_directory(target)?;
    }
    for (index, entry) in entries.iter().enumerate() {
        let to = target.child(&entry.name);
        if entry.kind == EntryKind::Directory {
            let next = entries.get(index + 1).and_then(|it| it.name.strip_prefix(&entry.name[..]));
            if !target.is_flat() || !next.is_some_and(|rest| rest.starts_with(b"/")) {
                tree::ensure_directory(&to)?;
            }
            continue;
        }
        let from = source.child(&entry.name);
        if merging {
            check_pair("copy", &from, entry, &to, to.find()?.as_ref())?;
        }
        copy_file(&from, entry, &to, meter)?;
    }
    Ok(())
}

fn copy_file(source: &Place, entry: &Entry, target: &Place, meter: &mut Meter<'_>) -> Result<()> {
    meter.advance(&source.uri, 0);
    if entry.kind == EntryKind::File && source.copy_natively(target)? {
        meter.finish_file(&source.uri, entry.size.unwrap_or(0));
        return Ok(());
    }
    let mut reader = FileReader::open(source.clone())?;
    let size = reader.entry().size;
    let report = |bytes| meter.advance(&source.uri, bytes);
    overwrite(target, size, |writer| writer.put_all(&mut reader, size, report))?;
    meter.finish_file(&source.uri, 0);
    Ok(())
}
