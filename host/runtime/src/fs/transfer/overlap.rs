//! Telling when a transfer's target is its source, or lies inside it, however each is spelt.

use std::iter;
use std::sync::Arc;

use crate::fs::listing::{is_real_directory, parts};
use crate::fs::place::Place;
use crate::fs::uri::trim_slashes;
use crate::fs::{Entry, EntryKind};
use crate::{Error, Result};

/// Whether two places that exist are one entry.
pub(in crate::fs) fn is_same(a: &Place, a_entry: &Entry, b: &Place, b_entry: &Entry) -> bool {
    let spelt_alike = a.authority == b.authority && names(a) == names(b);
    let (a, b) = (&a.instance.scheme, &b.instance.scheme);
    if !Arc::ptr_eq(a, b) {
        // One plugin may serve the same store under two schemes.
        return Arc::ptr_eq(&a.plugin, &b.plugin)
            && spelt_alike
            && a_entry.kind == EntryKind::File
            && (a_entry.size, a_entry.modified) == (b_entry.size, b_entry.modified)
            && a_entry.version == b_entry.version;
    }
    match a_entry.identity.is_empty() || b_entry.identity.is_empty() {
        true => spelt_alike,
        false => a_entry.identity == b_entry.identity,
    }
}

/// Refuses a `target` inside the directory `source`, and a copy of `entries` that would land there.
pub(super) fn refuse_nesting(
    verb: &str,
    source: &Place,
    entry: &Entry,
    entries: &[Entry],
    target: &Place,
) -> Result<()> {
    if !Arc::ptr_eq(&source.instance.scheme, &target.instance.scheme) {
        return Ok(());
    }
    let (from, to) = (names(source), names(target));
    let directories = || entries.iter().filter(|entry| is_real_directory(entry));
    let lands_inside = source.authority == target.authority
        && from.strip_prefix(&to[..]).is_some_and(|rest| {
            directories().any(|directory| parts(&directory.name).eq(rest.iter().copied()))
        });
    let is_inside = if entry.identity.is_empty() || source.is_flat() {
        source.authority == target.authority && to.starts_with(&from)
    } else {
        // Links and `..` make the spelling no guide, so this goes by the nearest entry that exists.
        let nearest = iter::successors(Some(target.clone()), Place::parent)
            .find_map(|place| place.find().transpose())
            .transpose()?;
        nearest.is_some_and(|nearest| {
            iter::once(entry).chain(directories()).any(|it| it.identity == nearest.identity)
        })
    };
    if is_inside || lands_inside {
        let (source, target) = (&source.uri, &target.uri);
        return Err(Error::invalid(format!("cannot {verb} {source} into itself, at {target}")));
    }
    Ok(())
}

/// The names along a path, less the detours that a filesystem with real directories ignores.
fn names(place: &Place) -> Vec<&[u8]> {
    let mut all = parts(trim_slashes(&place.path));
    if place.is_flat() {
        return all.collect();
    }
    // The first is empty if the path is absolute, which keeps it apart from a relative one.
    let mut names = Vec::from_iter(all.next().filter(|&first| first != b"."));
    for name in all {
        match (name, names.last()) {
            (b"" | b".", _) | (b"..", Some([])) => {}
            (b"..", Some(&last)) if last != b".." => _ = names.pop(),
            _ => names.push(name),
        }
    }
    names
}
