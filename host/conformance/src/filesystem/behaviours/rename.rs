//! `rename`. A plugin may decline a directory, but not a file that stays within one folder.

use std::sync::atomic::{AtomicBool, Ordering};

use plugbay::Code;
use plugbay::fs::Capabilities as Can;

use super::Catalog;
use super::write::{clashes, without_parent};
use crate::filesystem::attempt::Attempt;
use crate::filesystem::compare::ensure;
use crate::filesystem::folder::Folder;
use crate::filesystem::samples::{LARGE, together};
use crate::{Stop, Verdict};

const TREE: [(&str, &str); 3] = [("d/a", "1"), ("d/e/b", "2"), ("d2/c", "3")];
const REFUSED: &[Code] = &[Code::FailedPrecondition, Code::Unimplemented];

/// The cases that `rename` shares with `copy`. `transfer` calls the slot.
pub(super) fn add_shared(
    all: &mut Catalog<'_>,
    transfer: fn(&Folder<'_>, &str, &str) -> Attempt<()>,
    keeps_source: bool,
) {
    let moves = [
        ("file", "f", "content", "g", None),
        ("empty-file", "f", "", "g", None),
        ("over-a-longer-file", "f", "abc", "g", Some("1234567")),
        ("over-a-shorter-file", "f", "1234567", "g", Some("abc")),
        ("to-a-longer-name", "f", "content", "f.bak", None),
        ("into-a-directory", "f", "content", "d/f", None),
        ("out-of-a-directory", "d/f", "content", "f", None),
    ];
    for (name, source, content, target, old) in moves {
        all.writes(name, move |fs| {
            fs.put_all(&[("d/other", "other"), (source, content)])?;
            old.map_or(Ok(()), |old| fs.put(target, old))?;
            transfer(fs, source, target).ok()?;
            let mut after = vec![("d/other", "other"), (target, content)];
            match keeps_source {
                true => after.push((source, content)),
                false => fs.lacks(source)?,
            }
            fs.holds_only(&after)
        });
    }
    all.writes("large-file", move |fs| {
        let content = fs.noise("f", LARGE);
        fs.put("f", &content)?;
        match transfer(fs, "f", "g").ok_or(&[Code::Unimplemented])? {
            Some(()) => fs.has("g", content),
            None => fs.holds_only(&[("f", content)]),
        }
    });
    all.writes("onto-itself", move |fs| {
        fs.put("f", "content")?;
        transfer(fs, "f", "f").either_way();
        fs.holds_only(&[("f", "content")])
    });
    all.writes("missing-source", move |fs| {
        transfer(fs, "missing", "g").fails(Code::NotFound)?;
        fs.lacks("g")
    });
    all.writes("missing-source-spares-the-target", move |fs| {
        fs.put("g", "old")?;
        transfer(fs, "missing", "g").either_way();
        fs.holds_only(&[("g", "old")])
    });
    all.writes("source-below-a-file", move |fs| {
        fs.put("f", "content")?;
        transfer(fs, "f/x", "g").fails_with(fs.below_a_file())
    });
    all.writes("missing-parent", move |fs| {
        fs.put("f", "content")?;
        without_parent(fs, transfer(fs, "f", "d/g"), "d/g")?;
        if fs.is_flat() { Ok(()) } else { fs.has("f", "content") }
    });
    for (name, target) in [("target-below-a-file", "d/g/x"), ("file-onto-a-directory", "d")] {
        all.writes(name, move |fs| {
            fs.put_all(&[("f", "content"), ("d/g", "old")])?;
            let attempt = transfer(fs, "f", target);
            let holder = if attempt.result.is_ok() { target } else { "f" };
            clashes(fs, attempt, &[Code::FailedPrecondition])?;
            fs.has(holder, "content")?;
            fs.has("d/g", "old")
        });
    }
}

pub(super) fn add(all: &mut Catalog<'_>) {
    add_shared(all, |fs, source, target| fs.rename(source, target), false);
    all.writes("swap-through-a-third-name", |fs| {
        fs.put_all(&[("a", "first"), ("b", "second")])?;
        [("a", "t"), ("b", "a"), ("t", "b")]
            .iter()
            .try_for_each(|(from, to)| fs.rename(from, to).ok())?;
        fs.holds_only(&[("a", "second"), ("b", "first")])
    });
    all.writes("file-leaves-longer-names", |fs| {
        fs.put_all(&[("f", "1"), ("f2", "2"), ("f3/x", "3")])?;
        fs.rename("f", "g").ok()?;
        fs.holds_only(&[("g", "1"), ("f2", "2"), ("f3/x", "3")])
    });
    all.writes("directory", |fs| {
        fs.put_all(&TREE)?;
        // A scheme that cannot list is cleaned up by name.
        for moved in ["n", "n/a", "n/e", "n/e/b"] {
            fs.claim(moved.as_bytes());
        }
        if fs.rename("d", "n").ok_or(&[Code::Unimplemented])?.is_none() {
            return fs.holds_only(&TREE);
        }
        fs.lacks("d")?;
        fs.holds_only(&[("n/a", "1"), ("n/e/b", "2"), ("d2/c", "3")])
    });
    all.writes_with(Can::MAKE_DIRECTORY, "empty-directory", |fs| {
        fs.make_directory("d").ok()?;
        let moved = fs.rename("d", "n").ok_or(&[Code::Unimplemented])?.is_some();
        let (present, absent) = if moved { ("n", "d") } else { ("d", "n") };
        fs.has_directory(present)?;
        fs.lacks(absent)
    });
    for (name, target) in [("directory-onto-a-file", "d2/c"), ("directory-onto-a-full-one", "d2")] {
        all.writes(name, move |fs| {
            fs.put_all(&TREE)?;
            fs.rename("d", target).fails_with(REFUSED)?;
            fs.holds_only(&TREE)
        });
    }
    all.writes("directory-into-itself", |fs| {
        fs.put_all(&TREE)?;
        fs.rename("d", "d/e/n").fails_with(&[REFUSED, &[Code::InvalidArgument]].concat())?;
        fs.holds_only(&TREE)
    });
    all.writes_with(Can::ATOMIC_RENAME, "atomic-target-is-always-whole", |fs| {
        always_whole(fs, |content| {
            fs.put("next", content).and_then(|()| fs.rename("next", "f").ok())
        })
    });
    all.writes_with(Can::ATOMIC_RENAME, "atomic-race-has-one-winner", |fs| {
        (0..5).try_for_each(|round| {
            fs.put("f", "content")?;
            let claim = |thread| {
                fs.rename("f", format!("{round}-{thread}")).ok_or(&[Code::NotFound, Code::Aborted])
            };
            one_winner("renames of one file", &together(6, claim)?).map(drop)
        })
    });
}

/// The index of the only racer that succeeded.
pub(super) fn one_winner(what: &str, results: &[Option<()>]) -> Result<usize, Stop> {
    let count = results.iter().flatten().count();
    let expected = format!("exactly one of {} {what} at once succeeds", results.len());
    ensure(count == 1, expected, format!("{count} did"))?;
    Ok(results.iter().position(Option::is_some).unwrap_or_default())
}

/// While `publish` gives "f" one content after another, it is never missing or half written.
pub(super) fn always_whole(fs: &Folder<'_>, publish: impl Fn(&[u8]) -> Verdict + Sync) -> Verdict {
    let contents: Vec<_> =
        (0..12).map(|round| vec![b'a' + round as u8; 70_000 + round * 1000]).collect();
    fs.put("f", &contents[0])?;
    let done = AtomicBool::new(false);
    let look = || {
        let size = fs.stat("f").ok()?.size;
        let is_known =
            size.is_none_or(|size| contents.iter().any(|whole| whole.len() as u64 == size));
        ensure(is_known, "stat gives the size of a whole content", format!("it gave {size:?}"))?;
        // A read may fail when its file is replaced, and only a pinned one may not mix.
        let read =
            fs.open("f").ok()?.read_to_end().either_way().filter(|_| fs.can(Can::PINNED_READS));
        let odd = read.filter(|read| !contents.contains(read)).map(|read| read.len());
        let happened =
            format!("it gave {} bytes that were never published", odd.unwrap_or_default());
        ensure(odd.is_none(), "a reader gives one whole content", happened)
    };
    together(3, |thread| {
        if thread == 0 {
            let published = contents[1..].iter().try_for_each(|content| publish(content));
            done.store(true, Ordering::Relaxed);
            return published;
        }
        while !done.load(Ordering::Relaxed) {
            look()?;
        }
        Ok(())
    })?;
    fs.has("f", &contents[contents.len() - 1])
}
