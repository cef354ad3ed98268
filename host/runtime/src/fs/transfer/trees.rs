//! Copying and moving a directory's content, many files at a time.

use super::{Transfer, changed, check_pair, is_unchanged, kind_obstacle, overlap, overwritable};
use crate::fs::listing::{self, Detail, stays_inside};
use crate::fs::place::Place;
use crate::fs::progress::Meter;
use crate::fs::{Capabilities, Entry, EntryKind, survey, tree};
use crate::{Cancellation, Code, Result};

impl Transfer<'_> {
    pub(super) fn copy_tree(
        &self,
        source: &Place,
        entry: &Entry,
        target: &Place,
        existed: bool,
    ) -> Result<()> {
        let (entries, left_out): (Vec<_>, Vec<_>) =
            listing::walk(source, Detail::Full)?.into_iter().partition(|it| obstacle(it).is_none());
        overlap::refuse_nesting("copy", source, entry, &entries, target)?;
        self.copy_entries(source, &entries, target, existed)?;
        refuse_obstacles(source, &left_out, "all else was copied")
    }

    pub(super) fn move_tree(
        &self,
        source: &Place,
        entry: &Entry,
        target: &Place,
        existed: bool,
    ) -> Result<()> {
        if !existed {
            tree::confirm_absent(target)?;
        }
        let entries = listing::walk(source, Detail::Full)?;
        refuse_obstacles(source, &entries, "nothing was moved")?;
        overlap::refuse_nesting("move", source, entry, &entries, target)?;
        if let Err(error) = self.copy_entries(source, &entries, target, false) {
            // The target held nothing, so these are the move's own. The failure to report is the copy's.
            let target = target.under(Cancellation::default());
            if tree::remove_below(&target, &entries, &Meter::SILENT).is_ok() && !existed {
                let _ = target.remove();
            }
            return Err(error);
        }
        let now = listing::walk(source, Detail::Full)?;
        if now.len() != entries.len() || entries.iter().zip(&now).any(|(a, b)| !is_unchanged(a, b))
        {
            return Err(changed(source));
        }
        tree::remove_below(source, &entries, &Meter::SILENT)?;
        tree::remove_emptied(source)
    }

    /// Copies `entries`, which are in the order of a walk. Only if `merging` can any be there already.
    fn copy_entries(
        &self,
        source: &Place,
        entries: &[Entry],
        target: &Place,
        merging: bool,
    ) -> Result<()> {
        self.meter.expect(entries);
        make_directories(target, entries, merging)?;
        let files: Vec<_> = entries.iter().filter(|it| it.kind != EntryKind::Directory).collect();
        if merging {
            let targets: Vec<_> = files.iter().map(|file| target.child(&file.name)).collect();
            let olds = survey::find_all(&Vec::from_iter(&targets));
            for ((file, to), old) in files.iter().zip(&targets).zip(olds) {
                let old = overwritable(to, old)?;
                check_pair("copy", &source.child(&file.name), file, to, old.as_ref())?;
            }
        }
        let stop = source.files.cancellation.child();
        let (source, target) = (source.under(stop.clone()), target.under(stop.clone()));
        let copy = |file: &&Entry| {
            (self.copy_file(&source.child(&file.name), file, &target.child(&file.name)))
                .inspect_err(|_| stop.cancel())
        };
        source.files.try_at_once(super::width(&source, &target), &files, copy).map(drop)
    }
}

/// Makes `top`, and the directories among `entries` in it. In a store only an empty one needs making.
fn make_directories(top: &Place, entries: &[Entry], merging: bool) -> Result<()> {
    if !top.is_flat() || entries.is_empty() {
        tree::ensure_directory(top)?;
    }
    let is_needed = |(index, entry): &(usize, &Entry)| {
        let next = entries.get(index + 1).and_then(|it| it.name.strip_prefix(&entry.name[..]));
        entry.kind == EntryKind::Directory
            && !(top.is_flat() && next.is_some_and(|rest| rest.starts_with(b"/")))
    };
    let needed = entries.iter().enumerate().filter(is_needed).map(|(_, entry)| entry);
    let make = |entry: &&Entry| match top.child(&entry.name) {
        place if merging || !top.can(Capabilities::MAKE_DIRECTORY) => {
            tree::ensure_directory(&place)
        }
        place => place.make_directory().or_else(|error| match error.code() {
            Code::AlreadyExists => tree::ensure_directory(&place),
            _ => Err(error),
        }),
    };
    (listing::by_depth(needed))
        .try_for_each(|level| top.files.try_at_once(top.width(), &level, make).map(drop))
}

/// Why an entry of a tree cannot be made anew somewhere else, if it cannot.
fn obstacle(entry: &Entry) -> Option<&'static str> {
    match stays_inside(&entry.name) {
        true => kind_obstacle(entry),
        false => Some("has a name that could lead outside the target"),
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
