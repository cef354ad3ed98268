//! Describing many entries in few round trips: in a store, one listing stands for many stats.

use std::collections::HashMap;
use std::sync::Arc;

use super::listing::{self, stays_inside};
use super::place::Place;
use super::{Capabilities, Entry, EntryKind};
use crate::{Code, Result};

/// A listing is given up once it has cost a page for every so many entries that are wanted.
const STATS_PER_PAGE: usize = 32;

/// The entry at each place, where there is one.
pub(super) fn find_all(places: &[&Place]) -> Vec<Result<Option<Entry>>> {
    let Some(first) = places.first() else { return Vec::new() };
    if let Some(entries) = by_listing(places) {
        return entries.into_iter().map(Ok).collect();
    }
    let width = places.iter().map(|place| place.width()).max().unwrap_or(1);
    first.files.at_once(width, places, |place| place.find())
}

/// As [`find_all`], if the places are in one bucket and a short listing covers them all.
pub(super) fn by_listing(places: &[&Place]) -> Option<Vec<Option<Entry>>> {
    let [first, _, ..] = places else { return None };
    let is_listed = |place: &&Place| {
        Arc::ptr_eq(&place.instance, &first.instance)
            && place.authority == first.authority
            && place.path.strip_prefix(b"/").is_some_and(stays_inside)
    };
    if !first.is_flat() || !first.can(Capabilities::LIST) || !places.iter().all(is_listed) {
        return None;
    }
    let shared =
        |place: &&Place| first.path.iter().zip(&place.path).take_while(|(a, b)| a == b).count();
    let common = &first.path[..places.iter().map(shared).min()?];
    let start = common.iter().rposition(|&byte| byte == b'/')? + 1;
    // A store takes only whole characters as a prefix.
    let prefix = common[start..].utf8_chunks().next().map_or("", |chunk| chunk.valid());
    let is_deep = places.iter().any(|place| place.path[start..].contains(&b'/'));
    if is_deep && !first.can(Capabilities::LIST_RECURSIVE) {
        return None;
    }
    let top = Place { path: common[..start].into(), ..Place::clone(first) };
    let most_pages = 1 + places.len() / STATS_PER_PAGE;
    let listed = match listing::if_short(&top, is_deep, prefix.as_bytes(), most_pages) {
        Err(error) if error.code() == Code::NotFound => Vec::new(),
        // Someone who may not list may still be able to stat.
        listed => listed.ok()??,
    };
    let mut by_name = HashMap::new();
    for entry in &listed {
        // Of an object and a directory with one name, a stat gives the object.
        let known = by_name.entry(&entry.name[..]).or_insert(entry);
        if entry.kind != EntryKind::Directory {
            *known = entry;
        }
    }
    let find = |place: &&Place| Some(Entry::clone(by_name.get(&place.path[start..])?).named([]));
    Some(places.iter().map(find).collect())
}
