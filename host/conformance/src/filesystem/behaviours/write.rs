//! The four write modes: what they share, and what sets each apart.

use plugbay::Code;
use plugbay::fs::Capabilities as Can;
use plugbay::fs::WriteMode::{self, Append, CreateNew, Replace, Truncate};

use super::Catalog;
use crate::Verdict;
use crate::filesystem::attempt::Attempt;
use crate::filesystem::compare::{ensure, quoted, same_bytes};
use crate::filesystem::folder::Folder;
use crate::filesystem::samples::{LARGE, MEDIUM};

/// Something was to be made where a directory is, or below a file. A store may hold both.
pub(super) fn clashes(fs: &Folder<'_>, attempt: Attempt<()>, codes: &[Code]) -> Verdict {
    if fs.is_flat() { attempt.ok_or(codes).map(drop) } else { attempt.fails_with(codes) }
}

/// Something was to be made at `name`, whose parent is missing. A store needs none.
pub(super) fn without_parent(fs: &Folder<'_>, attempt: Attempt<()>, name: &str) -> Verdict {
    if fs.is_flat() {
        return attempt.ok().and_then(|()| fs.has(name, "content"));
    }
    attempt.fails(Code::NotFound)?;
    fs.lacks(name)
}

fn in_pieces(fs: &Folder<'_>, mode: WriteMode, content: &[u8], piece: usize) -> Verdict {
    let mut writer = fs.create("f", mode).ok()?;
    content.chunks(piece).try_for_each(|piece| writer.write(piece).ok())?;
    writer.commit().ok()?;
    fs.has("f", content)
}

fn add_shared(all: &mut Catalog<'_>, mode: WriteMode) {
    all.writes("new-file", move |fs| {
        fs.store("f", mode, "content").ok()?;
        fs.holds_only(&[("f", "content")])
    });
    all.writes("nothing-written", move |fs| in_pieces(fs, mode, b"", 1));
    all.writes("every-byte-value", move |fs| {
        let content: Vec<u8> = (0..=255).chain(*b"\r\n\n\0\0").collect();
        in_pieces(fs, mode, &content, content.len())
    });
    all.writes("many-small-writes", move |fs| in_pieces(fs, mode, &fs.noise("f", 700), 7));
    all.writes("large", move |fs| in_pieces(fs, mode, &fs.noise("f", LARGE), (9 << 20) + 1));
    all.writes("size-hint-is-only-a-hint", move |fs| {
        [("low", 1), ("high", 1 << 20)].into_iter().try_for_each(|(name, hint)| {
            fs.create_with_hint(name, mode, Some(hint)).ok()?.finish("content").ok()?;
            fs.has(name, "content")
        })
    });
    all.writes("two-writers-in-turn", move |fs| {
        let (mut a, mut b) = (fs.create("a", mode).ok()?, fs.create("b", mode).ok()?);
        a.write("one ").ok()?;
        b.write("two ").ok()?;
        a.finish("three").ok()?;
        b.finish("four").ok()?;
        fs.holds_only(&[("a", "one three"), ("b", "two four")])
    });
    all.writes("missing-parent", move |fs| {
        without_parent(fs, fs.store("d/f", mode, "content"), "d/f")
    });
    all.writes("below-a-file", move |fs| {
        fs.put("f", "old")?;
        clashes(fs, fs.store("f/g", mode, "new"), &[Code::FailedPrecondition])?;
        fs.has("f", "old")
    });
    all.writes("onto-a-directory", move |fs| {
        fs.put("d/f", "old")?;
        let code = if mode == CreateNew { Code::AlreadyExists } else { Code::FailedPrecondition };
        clashes(fs, fs.store("d", mode, "new"), &[code])?;
        fs.has("d/f", "old")
    });
}

/// The modes in which nothing shows until `commit`.
fn add_staged(all: &mut Catalog<'_>, mode: WriteMode) {
    add_shared(all, mode);
    all.writes("hidden-until-commit", move |fs| {
        let mut writer = fs.create("f", mode).ok()?;
        writer.write(fs.noise("f", MEDIUM)).ok()?;
        fs.lacks("f")?;
        fs.open("f").fails(Code::NotFound)
    });
    all.writes_with(Can::LIST, "unlisted-until-commit", move |fs| {
        fs.put("other", "")?;
        let mut writer = fs.create("f", mode).ok()?;
        writer.write("content").ok()?;
        let is_listed = fs.list("").ok()?.iter().any(|entry| entry.name == b"f");
        ensure(!is_listed, "a file is not listed before its commit", "it is")
    });
    for (name, size) in [("abort-at-once", 0), ("abort", 100), ("abort-after-much", LARGE)] {
        all.writes(name, move |fs| {
            fs.create("f", mode).ok()?.write(fs.noise("f", size)).ok()?;
            fs.lacks("f")?;
            fs.holds_nothing()
        });
    }
    all.writes("name-is-free-after-abort", move |fs| {
        fs.create("f", mode).ok()?.write("given up half way").ok()?;
        fs.store("f", mode, "new").ok()?;
        fs.holds_only(&[("f", "new")])
    });
}

/// The modes in which what is written shows by each `flush`.
fn add_in_place(all: &mut Catalog<'_>, mode: WriteMode) {
    add_shared(all, mode);
    all.writes("shows-by-each-flush", move |fs| {
        let mut writer = fs.create("f", mode).ok()?;
        [("one", "one"), (" two", "one two")].iter().try_for_each(|(piece, so_far)| {
            writer.write(piece).ok()?;
            writer.flush().ok()?;
            fs.has("f", so_far)
        })
    });
    all.writes("flush-repeats-nothing", move |fs| {
        let mut writer = fs.create("f", mode).ok()?;
        writer.flush().ok()?;
        writer.write("once").ok()?;
        writer.flush().ok()?;
        writer.flush().ok()?;
        writer.finish(" more").ok()?;
        fs.has("f", "once more")
    });
    all.writes("abort-keeps-what-was-flushed", move |fs| {
        let mut writer = fs.create("f", mode).ok()?;
        writer.write("flushed").ok()?;
        writer.flush().ok()?;
        drop(writer);
        fs.has("f", "flushed")
    });
}

/// The modes that take the place of what a file held.
fn add_overwriting(all: &mut Catalog<'_>, mode: WriteMode) {
    for (name, new) in
        [("shorter-content", "abc"), ("longer-content", "rather longer"), ("no-content", "")]
    {
        all.writes(name, move |fs| {
            fs.put("f", "1234567")?;
            fs.store("f", mode, new).ok()?;
            fs.holds_only(&[("f", new)])
        });
    }
}

pub(super) fn add_replace(all: &mut Catalog<'_>) {
    add_staged(all, Replace);
    add_overwriting(all, Replace);
    all.writes("old-content-stays-until-commit", |fs| {
        fs.put("f", "old")?;
        let mut writer = fs.create("f", Replace).ok()?;
        writer.write(fs.noise("f", MEDIUM)).ok()?;
        fs.has("f", "old")
    });
    all.writes("abort-keeps-the-old-content", |fs| {
        fs.put("f", "old")?;
        fs.create("f", Replace).ok()?.write("new").ok()?;
        fs.holds_only(&[("f", "old")])
    });
    all.writes("two-writers-of-one-file", |fs| {
        let (mut first, mut second) =
            (fs.create("f", Replace).ok()?, fs.create("f", Replace).ok()?);
        first.write("the first writer").ok()?;
        second.write("second").ok()?;
        second.commit().ok()?;
        fs.has("f", "second")?;
        let won = first.commit().ok_or(&[Code::Aborted])?.is_some();
        fs.holds_only(&[("f", if won { "the first writer" } else { "second" })])
    });
    all.writes("abort-spares-another-writer", |fs| {
        let (mut kept, mut dropped) =
            (fs.create("f", Replace).ok()?, fs.create("f", Replace).ok()?);
        kept.write("kept").ok()?;
        dropped.write("dropped").ok()?;
        drop(dropped);
        kept.commit().ok()?;
        fs.holds_only(&[("f", "kept")])
    });
    all.writes("from-its-own-reader", |fs| {
        fs.put("f", "old")?;
        let (reader, writer) = (fs.open("f").ok()?, fs.create("f", Replace).ok()?);
        writer.finish([reader.read_to_end().ok()?, b" and new".into()].concat()).ok()?;
        fs.has("f", "old and new")
    });
}

pub(super) fn add_create_new(all: &mut Catalog<'_>) {
    add_staged(all, CreateNew);
    for (name, old) in [("name-is-taken", "old"), ("name-is-taken-by-an-empty-file", "")] {
        all.writes(name, move |fs| {
            fs.put("f", old)?;
            fs.store("f", CreateNew, "new").fails(Code::AlreadyExists)?;
            fs.holds_only(&[("f", old)])
        });
    }
    all.writes("name-is-taken-before-commit", |fs| {
        let mut late = fs.create("f", CreateNew).ok()?;
        late.write("late").ok()?;
        // A plugin may hold the name for the first writer.
        if fs.store("f", CreateNew, "early").ok_or(&[Code::AlreadyExists])?.is_none() {
            return late.commit().ok().and_then(|()| fs.holds_only(&[("f", "late")]));
        }
        late.commit().fails(Code::AlreadyExists)?;
        fs.holds_only(&[("f", "early")])
    });
    all.writes_with(Can::REMOVE, "name-is-free-after-remove", |fs| {
        fs.store("f", CreateNew, "old").ok()?;
        fs.remove("f").ok()?;
        fs.store("f", CreateNew, "new").ok()?;
        fs.has("f", "new")
    });
}

pub(super) fn add_truncate(all: &mut Catalog<'_>) {
    add_in_place(all, Truncate);
    add_overwriting(all, Truncate);
    all.writes("old-content-is-gone-by-flush", |fs| {
        fs.put("f", "the old content")?;
        let mut writer = fs.create("f", Truncate).ok()?;
        writer.write("new").ok()?;
        writer.flush().ok()?;
        fs.has("f", "new")
    });
}

pub(super) fn add_append(all: &mut Catalog<'_>) {
    add_in_place(all, Append);
    let additions =
        [("to-a-file", "ab", "cd"), ("to-an-empty-file", "", "cd"), ("nothing", "ab", "")];
    for (name, old, added) in additions {
        all.writes(name, move |fs| {
            fs.put("f", old)?;
            fs.store("f", Append, added).ok()?;
            fs.holds_only(&[("f", [old, added].concat())])
        });
    }
    all.writes("to-a-large-file", |fs| {
        let (name, old) = fs.sample(LARGE)?;
        fs.store(&name, Append, "tail").ok()?;
        fs.has(name, [&old, &b"tail"[..]].concat())
    });
    // More often than a store lets objects be composed in one request.
    all.writes("forty-times", |fs| {
        let lines: Vec<_> = (0..40).map(|line| format!("{line}\n")).collect();
        lines.iter().try_for_each(|line| fs.store("f", Append, line).ok())?;
        fs.holds_only(&[("f", lines.concat())])
    });
    all.writes("abort-keeps-the-old-content", |fs| {
        fs.put("f", "old")?;
        fs.create("f", Append).ok()?.write("new").ok()?;
        let content = fs.read("f")?;
        let is_sound = content.starts_with(b"old") && b"oldnew".starts_with(&content);
        ensure(
            is_sound,
            "\"old\", and at most \"new\" after it",
            format!("it is {}", quoted(content)),
        )
    });
    for (name, old) in [("another-writer-in-between", Some("ab")), ("two-writers-create-it", None)]
    {
        all.writes(name, move |fs| {
            old.map_or(Ok(()), |old| fs.put("f", old))?;
            let slow = fs.create("f", Append).ok()?;
            let first = fs.store("f", Append, "cd").ok_or(&[Code::Aborted])?.map(|()| "cd");
            let second = slow.finish("ef").ok_or(&[Code::Aborted])?.map(|()| "ef");
            ensure(first.or(second).is_some(), "at most one writer is ABORTED", "both were")?;
            let wanted: String = [old, first, second].into_iter().flatten().collect();
            same_bytes("reading after two appends", &fs.read("f")?, wanted.as_bytes())
        });
    }
}
