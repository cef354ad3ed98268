//! `list`: its entries, its hints, its pages and its recursive form.

use plugbay::Code;
use plugbay::fs::{Capabilities as Can, Entry, EntryKind};
use plugbay_api::raw::{
    PLUGBAY_LIST_NAMES_ONLY as NAMES_ONLY, PLUGBAY_LIST_RECURSIVE as RECURSIVE,
};

use super::Catalog;
use crate::filesystem::compare::{describes, ensure, equal, quoted, same_names};
use crate::filesystem::folder::Folder;
use crate::filesystem::samples::{self, Tree, below, children, directories, join};
use crate::{Stop, Verdict};

/// More than the 1000 in a page of the common stores.
const MANY: usize = 1100;

fn names(entries: &[Entry]) -> impl Iterator<Item = &Vec<u8>> {
    entries.iter().map(|entry| &entry.name)
}

/// Gives `check` each entry of each directory of a tree, with its path and the size that is due.
fn each_entry(
    fs: &Folder<'_>,
    flags: u64,
    check: impl Fn(&[u8], &Entry, Option<u64>) -> Verdict,
) -> Verdict {
    let tree = fs.tree()?;
    directories(&tree).try_for_each(|directory| {
        let (entries, wanted) =
            (fs.list_with(directory, flags, b"").ok()?, children(&tree, directory));
        same_names(format!("list of {}", quoted(directory)), names(&entries), wanted.keys())?;
        (entries.iter())
            .try_for_each(|entry| check(&join(directory, &entry.name), entry, wanted[&entry.name]))
    })
}

fn kind_is_right(path: &[u8], entry: &Entry, size: Option<u64>) -> Verdict {
    let kind = if size.is_some() { EntryKind::File } else { EntryKind::Directory };
    equal(format!("the listed kind of {}", quoted(path)), entry.kind, kind)
}

/// The hint may be ignored, so only what has the prefix is compared.
fn keeps_prefix(fs: &Folder<'_>, tree: &Tree, directory: &[u8], prefix: &[u8]) -> Verdict {
    let listing = fs.list_with(directory, 0, prefix);
    let (what, has_it) = (listing.call.clone(), |name: &&Vec<u8>| name.starts_with(prefix));
    same_names(
        what,
        names(&listing.ok()?).filter(has_it),
        children(tree, directory).keys().filter(has_it),
    )
}

pub(super) fn add(all: &mut Catalog<'_>) {
    all.reads("names", |fs| each_entry(fs, 0, |_, _, _| Ok(())));
    all.reads("kinds", |fs| each_entry(fs, 0, kind_is_right));
    all.reads("sizes", |fs| {
        each_entry(fs, 0, |path, entry, size| {
            describes(format!("the entry for {}", quoted(path)), entry, size)
        })
    });
    all.reads("names-only", |fs| each_entry(fs, NAMES_ONLY, kind_is_right));
    all.reads("with-a-slash", |fs| {
        let tree = fs.tree()?;
        directories(&tree).try_for_each(|directory| {
            fs.lists(
                join(directory, b""),
                &children(&tree, directory).into_keys().collect::<Vec<_>>(),
            )
        })
    });
    all.reads("missing", |fs| fs.list(fs.missing()).fails(Code::NotFound));
    all.reads("missing-parent", |fs| fs.list(fs.missing() + "/d").fails(Code::NotFound));
    all.reads("file", |fs| fs.list(fs.sample(100)?.0).fails(Code::FailedPrecondition));
    all.reads("below-a-file", |fs| {
        fs.list(join(&fs.sample(100)?.0, b"d")).fails_with(fs.below_a_file())
    });
    all.reads("prefix-of-names", |fs| {
        let tree = fs.tree()?;
        directories(&tree).try_for_each(|directory| {
            let mut initials: Vec<_> =
                children(&tree, directory).keys().map(|name| name[0]).collect();
            initials.dedup();
            (initials.iter().filter(|initial| initial.is_ascii()))
                .try_for_each(|&initial| keeps_prefix(fs, &tree, directory, &[initial]))
        })
    });
    all.reads("prefix-is-a-whole-name", |fs| {
        let tree = fs.tree()?;
        children(&tree, b"").keys().take(20).try_for_each(|name| keeps_prefix(fs, &tree, b"", name))
    });
    all.reads("prefix-that-matches-nothing", |fs| {
        keeps_prefix(fs, &fs.tree()?, b"", fs.missing().as_bytes())
    });
    all.writes("prefix-is-not-a-pattern", |fs| {
        let tree: Tree = ["[a]1", "a1", "a+ %1"].map(|name| (name.into(), Some(0))).into();
        tree.keys().try_for_each(|name| fs.put(name, ""))?;
        keeps_prefix(fs, &tree, b"", b"[a]")?;
        keeps_prefix(fs, &tree, b"", b"a+ %")
    });
    all.writes("start-of-a-directory-name", |fs| {
        fs.put("directory/f", "")?;
        fs.list("dir").fails(Code::NotFound)
    });
    all.writes_with(Can::MAKE_DIRECTORY, "empty-directory", |fs| {
        fs.make_directory("d").ok()?;
        fs.lists("d", &[""; 0])
    });
    all.writes("times-agree-with-stat", |fs| {
        each_entry(fs, 0, |path, entry, size| {
            let times = entry.modified.zip(fs.stat(path).ok()?.modified).filter(|_| size.is_some());
            // A store's headers have whole seconds where its listings have more.
            let gap = times.and_then(|(a, b)| a.max(b).duration_since(a.min(b)).ok());
            let expected = format!("list and stat give {} the same time", quoted(path));
            ensure(gap.unwrap_or_default().as_secs() < 2, expected, format!("they gave {times:?}"))
        })
    });
    all.writes("sees-a-new-file", |fs| {
        fs.put("a", "")?;
        fs.lists("", &["a"])?;
        fs.put("b", "")?;
        fs.lists("", &["a", "b"])
    });
    all.writes_with(Can::REMOVE, "forgets-a-removed-file", |fs| {
        fs.put_all(&[("a", ""), ("b", "")])?;
        fs.lists("", &["a", "b"])?;
        fs.remove("a").ok()?;
        fs.lists("", &["b"])
    });
    all.writes("rewritten-file-shows-once", |fs| {
        fs.put("f", "old")?;
        fs.overwrite("f", "newer")?;
        fs.lists("", &["f"])?;
        fs.list("").ok()?.iter().try_for_each(|entry| describes("its entry", entry, Some(5)))
    });
}

pub(super) fn add_paging(all: &mut Catalog<'_>) {
    all.crowds("many-files", |fs| fs.lists("", &fs.put_many(MANY)?));
    all.writes("many-directories", |fs| {
        let names: Vec<_> = (0..40).map(|index| format!("d{index}")).collect();
        names.iter().try_for_each(|name| {
            fs.put_all(&[(&format!("{name}/a"), ""), (&format!("{name}/b"), "")])
        })?;
        fs.lists("", &names)
    });
    all.crowds("prefix-holds-on-later-pages", |fs| {
        let tree = fs.put_many(MANY)?.into_iter().map(|name| (name.into(), Some(0))).collect();
        keeps_prefix(fs, &tree, b"", b"f")?;
        keeps_prefix(fs, &tree, b"", b"f9")
    });
    all.crowds("two-listings-in-turn", |fs| {
        let wanted = fs.put_many(MANY)?;
        let (mut entries, mut token) = fs.page("", 0, b"", b"").ok()?;
        if token.is_empty() {
            return Err(Stop::skip(format!("{MANY} entries fit in one page")));
        }
        fs.lists("", &wanted)?;
        while !token.is_empty() && entries.len() <= wanted.len() {
            fs.page("", 0, b"", b"").ok()?;
            let (page, next) = fs.page("", 0, b"", &token).ok()?;
            entries.extend(page);
            token = next;
        }
        same_names("a listing with others between its pages", names(&entries), wanted)
    });
}

/// A recursive listing has every file and every empty directory, and may have the other directories.
fn covers(fs: &Folder<'_>, tree: &Tree, directory: &[u8], flags: u64, prefix: &[u8]) -> Verdict {
    let listing = fs.list_with(directory, RECURSIVE | flags, prefix);
    let (what, mut entries) = (listing.call.clone(), listing.ok()?);
    let inside = below(tree, directory.strip_suffix(b"/").unwrap_or(directory));
    let optional: Vec<_> = inside.keys().flat_map(|path| samples::parents(path)).collect();
    let is_due = |name: &[u8]| name.starts_with(prefix) && !optional.contains(&name);
    entries.retain(|entry| is_due(&entry.name));
    same_names(what, names(&entries), inside.keys().filter(|name| is_due(name)))?;
    entries.iter().try_for_each(|entry| match flags & NAMES_ONLY {
        0 => {
            describes(format!("the entry for {}", quoted(&entry.name)), entry, inside[&entry.name])
        }
        _ => kind_is_right(&entry.name, entry, inside[&entry.name]),
    })
}

pub(super) fn add_recursive(all: &mut Catalog<'_>) {
    all.reads("whole-tree", |fs| covers(fs, &fs.tree()?, b"", 0, b""));
    all.reads("each-subtree", |fs| {
        let tree = fs.tree()?;
        directories(&tree).try_for_each(|directory| covers(fs, &tree, directory, 0, b""))
    });
    all.reads("with-a-slash", |fs| {
        let tree = fs.tree()?;
        directories(&tree)
            .try_for_each(|directory| covers(fs, &tree, &join(directory, b""), 0, b""))
    });
    all.reads("names-only", |fs| covers(fs, &fs.tree()?, b"", NAMES_ONLY, b""));
    all.reads("missing", |fs| fs.list_with(fs.missing(), RECURSIVE, b"").fails(Code::NotFound));
    all.reads("file", |fs| {
        fs.list_with(fs.sample(100)?.0, RECURSIVE, b"").fails(Code::FailedPrecondition)
    });
    all.writes("prefix", |fs| covers(fs, &fs.tree()?, b"", 0, b"d"));
    all.writes_with(Can::MAKE_DIRECTORY, "empty-directories", |fs| {
        let tree: Tree = ["a", "b", "b/c"].map(|name| (name.into(), None)).into();
        tree.keys().try_for_each(|name| fs.make_directory(name).ok())?;
        covers(fs, &tree, b"", 0, b"")
    });
    all.crowds("many-files", |fs| {
        let sized = |name: String| (name.clone().into(), Some(name.len() as u64));
        covers(fs, &fs.put_many(MANY)?.into_iter().map(sized).collect(), b"", 0, b"")
    });
}
