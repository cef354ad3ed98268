//! Making and removing trees of directories.

use super::listing::{self, DEEPEST, Detail, is_real_directory, parts, stays_inside};
use super::place::Place;
use super::progress::Meter;
use super::uri::trim_slashes;
use super::{Capabilities, Entry, EntryKind, unless};
use crate::{Code, Result};

/// How many files one `remove_many` is given. It is S3's limit.
const BATCH: usize = 1000;
/// How many batches go at once. A plugin may make many requests for each.
const BATCHES: usize = 4;

pub(super) fn create_all(directory: &Place) -> Result<()> {
    if parts(trim_slashes(&directory.path)).skip(1).count() > DEEPEST {
        let message = format!("is over {DEEPEST} directories deep; use a shorter path");
        return Err(directory.error(Code::InvalidArgument, message));
    }
    let mut missing = vec![directory.clone()];
    // Climbs until one can be made. A missing bucket ends the climb, as it has no parent.
    while let Some(place) = missing.last() {
        match (ensure_directory(place), place.parent()) {
            (Ok(()), _) => break,
            (Err(error), Some(parent)) if error.code() == Code::NotFound => missing.push(parent),
            (Err(error), _) => return Err(error),
        }
    }
    missing.iter().rev().skip(1).try_for_each(ensure_directory)
}

/// Makes one directory, unless it is there.
pub(super) fn ensure_directory(place: &Place) -> Result<()> {
    let entry = match place.find()? {
        Some(entry) => entry,
        None if place.is_root() => place.stat()?,
        // It will appear with its first file.
        None if place.is_flat() && !place.can(Capabilities::MAKE_DIRECTORY) => {
            place.root().stat()?
        }
        None => match unless(Code::AlreadyExists, place.make_directory())? {
            Some(()) => return Ok(()),
            None => place.stat()?,
        },
    };
    match entry.kind {
        EntryKind::Directory => Ok(()),
        _ => Err(place.error(Code::FailedPrecondition, "exists, and is not a directory")),
    }
}

/// Refuses to `verb` a root, or a directory by a name that does not say which it is.
pub(super) fn refuse_root(place: &Place, verb: &str) -> Result<()> {
    let message = match parts(trim_slashes(&place.path)).next_back() {
        Some(b"") => format!("refusing to {verb} a root or a bucket; name what it holds instead"),
        Some(b"." | b"..") if !place.is_flat() => {
            format!("refusing to {verb} . or ..; give the directory's own name")
        }
        _ => return Ok(()),
    };
    Err(place.error(Code::InvalidArgument, message))
}

/// Describes an entry that is to be removed or moved, and gives the place to do that at. With a
/// trailing slash it must be a directory, but a link to one is still only the link.
pub(super) fn stat_unfollowed(place: &Place) -> Result<(Place, Entry)> {
    let (entry, bare) = (place.stat()?, place.unfollowed());
    let entry = if bare.path == place.path { entry } else { bare.stat()? };
    Ok((bare, entry))
}

/// Fails if `place`, which was not found, may be a directory all the same. A store describes one
/// only to someone who may list it.
pub(super) fn confirm_absent(place: &Place) -> Result<()> {
    if place.is_flat() && place.can(Capabilities::LIST) {
        unless(Code::NotFound, listing::list(place, Detail::Names, b""))?;
    }
    Ok(())
}

/// Removes a file, an empty directory or a link.
pub(super) fn remove_one(place: &Place, meter: &Meter<'_>) -> Result<()> {
    refuse_root(place, "remove")?;
    meter.expect_removals(1);
    place.remove().map(|()| meter.advance(&place.uri, 0, 1))
}

pub(super) fn remove_all(place: &Place, meter: &Meter<'_>) -> Result<()> {
    refuse_root(place, "remove")?;
    place.require(Capabilities::REMOVE, "remove entries")?;
    let (place, entry) = match stat_unfollowed(place) {
        Err(error) if error.code() == Code::NotFound => {
            return confirm_absent(place).and(Err(error));
        }
        found => found?,
    };
    if !is_real_directory(&entry) {
        return remove_one(&place, meter);
    }
    // A bind mount gives the root another name.
    if !entry.identity.is_empty()
        && !place.is_flat()
        && place.root().stat().is_ok_and(|root| root.identity == entry.identity)
    {
        return refuse_root(&place.root(), "remove");
    }
    remove_below(&place, &listing::walk(&place, Detail::Names)?, meter)?;
    remove_emptied(&place)
}

/// Removes a directory once all that its walk gave is gone.
pub(super) fn remove_emptied(top: &Place) -> Result<()> {
    match remove_if_present(top) {
        // The marker `top//` has an empty name, so no walk gives it.
        Err(error) if error.code() == Code::FailedPrecondition && top.is_flat() => {
            top.subdirectory(b"").remove().map_err(|_| error)?;
            remove_if_present(top)
        }
        removed => removed,
    }
}

/// Removes `entries`, which are in the order of a walk of `top`.
pub(super) fn remove_below(top: &Place, entries: &[Entry], meter: &Meter<'_>) -> Result<()> {
    // Where `..` means something, a name that holds it may lead anywhere.
    if let Some(stray) = entries.iter().find(|entry| !top.is_flat() && !stays_inside(&entry.name)) {
        let how = format_args!("list gave the name \"{}\"", stray.name.escape_ascii());
        return Err(top.instance.broke_contract(&top.uri, how));
    }
    meter.expect_removals(entries.len());
    let remove = |entry: &&Entry| {
        let place = match is_real_directory(entry) {
            true => top.subdirectory(&entry.name),
            false => top.child(&entry.name),
        };
        remove_if_present(&place).map(|()| meter.advance(&place.uri, 0, 1))
    };
    let remove_each =
        |entries: Vec<_>| top.files.try_at_once(top.width(), &entries, remove).map(drop);
    let (bulk, single): (Vec<_>, Vec<_>) = (entries.iter().filter(|it| !is_real_directory(it)))
        .partition(|entry| top.can(Capabilities::REMOVE_MANY) && goes_in_bulk(entry));
    remove_in_bulk(top, &bulk, |file| top.child(&file.name), meter)?;
    remove_each(single)?;
    listing::by_depth(entries.iter().filter(|it| is_real_directory(it)))
        .rev()
        .try_for_each(remove_each)
}

/// Whether `remove_many` takes such an entry.
pub(super) fn goes_in_bulk(entry: &Entry) -> bool {
    entry.kind == EntryKind::File && !entry.is_link
}

/// Removes `files`, which `locate` places in the bucket of `near`.
pub(super) fn remove_in_bulk<T: Sync>(
    near: &Place,
    files: &[T],
    locate: impl Fn(&T) -> Place + Sync,
    meter: &Meter<'_>,
) -> Result<()> {
    let remove = |batch: &&[T]| {
        let places: Vec<_> = batch.iter().map(&locate).collect();
        near.remove_many(&places).map(|()| meter.advance(&places[0].uri, 0, places.len()))
    };
    near.files.try_at_once(BATCHES, &Vec::from_iter(files.chunks(BATCH)), remove).map(drop)
}

/// An implicit directory goes with its last file, and someone else may be removing too.
fn remove_if_present(place: &Place) -> Result<()> {
    unless(Code::NotFound, place.remove()).map(drop)
}
