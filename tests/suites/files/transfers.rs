//! Copies and moves, within a scheme and across schemes.

use std::fs;
use std::sync::Arc;

use plugbay::Code::{self, FailedPrecondition, InvalidArgument};
use plugbay::fs::{Capabilities, Files, TransferOptions, Uri};
use plugbay::{Cancellation, Result};

use crate::doubles::{basic, cloud, with_store};
use crate::scratch::{Scratch, local, pattern, refused};

fn copy_tree(files: &Files, source: impl Into<Uri>, target: impl Into<Uri>) -> Result<()> {
    files.copy_with(source, target, TransferOptions::new().recursive(true))
}

#[test]
fn a_file_is_never_copied_or_moved_onto_itself_by_any_spelling() {
    let ((files, store), scratch) = (with_store(basic(), &["x"]), Scratch::with(&["d/x"]));
    let path = scratch.at("d/x");
    fs::hard_link(&path, scratch.at("hard")).unwrap();
    scratch.link("folder", "d");
    let spellings = ["d/x", "d/../d//./x", "hard", "folder/x"].map(|name| scratch.at(name).into());
    let others: [Uri; 2] = [
        scratch.link("soft", "d/x").into(),
        format!("file://{}/%78", scratch.at("d").display()).into(),
    ];
    let pairs = (spellings.into_iter().chain(others).map(|other| (Uri::from(&path), other)))
        .chain(["mem://b/x", "MEM://b/x", "alias://b/x"].map(|it| ("mem://b/x".into(), it.into())));
    for (one, other) in pairs {
        for (source, target) in [(&one, &other), (&other, &one)] {
            refused(files.copy(source, target), InvalidArgument, "the same entry");
            refused(files.rename(source, target), InvalidArgument, "the same entry");
        }
    }
    assert_eq!((scratch.text("d/x"), store.get("x").unwrap()), ("d/x".into(), b"x".into()));
}

#[test]
fn a_short_file_copied_over_a_long_one_leaves_no_tail() {
    let ((files, store), scratch) = (with_store(basic(), &["abc"]), Scratch::with(&["abc"]));
    for source in [Uri::from("mem://b/abc"), scratch.at("abc").into()] {
        store.put("long", "1234567");
        files.copy(&source, scratch.put("long", "1234567")).unwrap();
        files.copy(&source, "mem://b/long").unwrap();
        assert_eq!(
            (scratch.text("long"), store.get("long").unwrap()),
            ("abc".into(), b"abc".into())
        );
    }
}

#[test]
fn a_directory_is_never_copied_or_moved_into_itself() {
    let tree = ["a/a/x", "a/sub/y", "a/x"];
    let ((files, store), scratch) = (with_store(cloud(), &tree), Scratch::with(&tree));
    scratch.link("door", "a/sub");
    let before = scratch.snapshot();
    for target in ["a/new", "a/sub/new", "door/new", "door/../new"] {
        refused(
            copy_tree(&files, scratch.at("a"), scratch.at(target)),
            InvalidArgument,
            "into itself",
        );
        assert_eq!(
            files.rename(scratch.at("a"), scratch.at(target)).unwrap_err().code(),
            InvalidArgument
        );
    }
    refused(copy_tree(&files, "mem://b/a", "mem://b/a/sub/new"), InvalidArgument, "into itself");
    refused(files.rename("mem://b/a/", "mem://b/a/new"), InvalidArgument, "into itself");
    // Here a/a/x would land on a/x, which has yet to be read.
    refused(copy_tree(&files, scratch.at("a"), scratch.at("")), InvalidArgument, "into itself");
    assert_eq!((scratch.snapshot(), store.keys()), (before, tree.map(String::from).into()));

    copy_tree(&files, "mem://b/a", "mem://b/a2").unwrap();
    copy_tree(&files, scratch.at("a"), scratch.at("a/../a2")).unwrap();
    assert_eq!((scratch.text("a2/x"), store.get("a2/x").unwrap()), ("a/x".into(), b"a/x".into()));
}

#[test]
fn a_tree_survives_a_trip_through_a_store_and_another_mount() {
    for capabilities in [cloud() | Capabilities::RENAME, basic()] {
        let (files, store) = with_store(capabilities, &[]);
        let scratch = Scratch::with(&["t/a", "t/d/e/b", "t/d.txt", "t/empty/"]);
        let mount = tempfile::tempdir_in("/dev/shm").unwrap();
        scratch.put("t/large", pattern(3 << 20));
        let before = scratch.snapshot();

        files.rename(scratch.at("t"), "mem://b/up").unwrap();
        assert!(scratch.names().is_empty());
        assert_eq!(store.keys(), ["up/a", "up/d.txt", "up/d/e/b", "up/empty/", "up/large"]);
        files.rename("mem://b/up", "mem://b/over").unwrap();
        files.rename("mem://b/over", mount.path().join("t")).unwrap();
        files.rename(mount.path().join("t"), scratch.at("t")).unwrap();

        assert!(scratch.snapshot() == before);
        assert_eq!((store.keys().len(), fs::read_dir(mount.path()).unwrap().count()), (0, 0));
    }
}

#[test]
fn a_schemes_own_copy_and_rename_are_used() {
    let (files, store) = with_store(cloud() | Capabilities::RENAME, &["x"]);
    files.copy("mem://b/x", "mem://b/y").unwrap();
    files.rename("mem://b/y", "mem://b/z").unwrap();
    assert_eq!([store.count("copy"), store.count("rename"), store.count("read")], [1, 1, 0]);
    assert_eq!(store.keys(), ["x", "z"]);
}

#[test]
fn a_target_of_the_wrong_kind_is_refused_on_every_scheme() {
    let tree = ["d/x", "e/y", "f"];
    let ((files, store), scratch) = (with_store(cloud(), &tree), Scratch::with(&tree));
    for top in [Uri::from("mem://b"), scratch.at("").into()] {
        let at = |name: &str| top.join(name.as_bytes());
        refused(files.copy(at("d"), at("new")), FailedPrecondition, "recursively");
        refused(files.copy(at("f"), at("d")), FailedPrecondition, "the target is a directory");
        refused(files.rename(at("d"), at("f")), FailedPrecondition, "is not a directory");
        refused(files.rename(at("d"), at("e")), FailedPrecondition, "not empty");
        refused(files.rename(at("f"), at("new/")), Code::NotFound, "no such directory");
        copy_tree(&files, at("d"), at("e")).unwrap();
    }
    assert_eq!(store.keys(), ["d/x", "e/x", "e/y", "f"]);
    assert_eq!(scratch.names(), ["d/", "d/x", "e/", "e/x", "e/y", "f"]);
}

#[test]
fn hostile_keys_never_lead_outside_the_target() {
    for capabilities in [cloud(), basic()] {
        let scratch = Scratch::with(&["in/"]);
        let absolute = format!("p/{}", scratch.at("absolute").display());
        let keys = ["p/../x", "p/a/../../../x", "p/./x", "p/nul\0", &absolute, "p/fine"];
        let (files, store) = with_store(capabilities, &keys);

        refused(
            files.rename("mem://b/p", scratch.at("in/t")),
            FailedPrecondition,
            "nothing was moved",
        );
        assert_eq!((scratch.names().len(), store.keys().len()), (1, keys.len()));
        refused(copy_tree(&files, "mem://b/p", scratch.at("in/t")), FailedPrecondition, "outside");
        assert_eq!(scratch.names(), ["in/", "in/t/", "in/t/a/", "in/t/fine"]);
    }
}

#[test]
fn links_to_files_are_copied_and_what_cannot_be_is_reported() {
    let (files, scratch) = (local(), Scratch::with(&["t/x"]));
    scratch.link("t/link", "x");
    scratch.link("t/cycle", ".");
    scratch.pipe("t/pipe");
    let words = "t/cycle: is a link to a directory, so it cannot be copied (nor can 1 more)";
    refused(copy_tree(&files, scratch.at("t"), scratch.at("u")), FailedPrecondition, words);
    assert_eq!([scratch.text("u/x"), scratch.text("u/link")], ["t/x"; 2]);
    assert_eq!(fs::read_dir(scratch.at("u")).unwrap().count(), 2);
}

#[test]
fn a_source_that_changes_during_a_move_is_kept() {
    for (source, target) in [("mem://b/d/x", "file"), ("mem://b/d", "tree")] {
        let ((files, store), scratch) = (with_store(basic(), &["d/x"]), Scratch::with(&[]));
        let other_client = Arc::downgrade(&store);
        store.on_call(move |call| {
            if call == "close_reader" {
                other_client.upgrade().unwrap().put("d/x", "new");
            }
            Ok(())
        });
        refused(files.rename(source, scratch.at(target)), Code::Aborted, "was not removed");
        assert_eq!(store.get("d/x").unwrap(), b"new");
    }
}

#[test]
fn progress_rises_to_the_totals() {
    let ((files, _), scratch) = (with_store(basic(), &[]), Scratch::with(&["t/small"]));
    scratch.put("t/large", pattern(65 << 20));
    for target in [Uri::from("mem://b/t"), scratch.at("u").into()] {
        let (mut seen, total) = (Vec::new(), (65 << 20) + 7);
        let options = TransferOptions::new().recursive(true).progress(|now| {
            assert_eq!((now.total_bytes, now.total_files), (Some(total), 2));
            seen.push((now.bytes, now.files));
        });
        files.copy_with(scratch.at("t"), target, options).unwrap();
        assert!(seen.is_sorted() && seen.iter().any(|&(bytes, files)| bytes > 0 && files == 0));
        assert_eq!((seen[0], seen[seen.len() - 1]), ((0, 0), (total, 2)));
    }
}

#[test]
fn a_cancelled_move_keeps_the_source_and_leaves_no_target() {
    let ((files, store), scratch) = (with_store(basic(), &["d/a"]), Scratch::with(&[]));
    store.put("d/b", pattern(3 << 20));
    let cancellation = Cancellation::default();
    let options = TransferOptions::new().progress(|now| {
        if now.bytes > 1 << 20 {
            cancellation.cancel();
        }
    });
    let moved = files.with_cancellation(cancellation.clone()).rename_with(
        "mem://b/d",
        scratch.at("d"),
        options,
    );
    refused(moved, Code::Cancelled, "cancelled");
    assert_eq!((store.keys().len(), scratch.names().len()), (2, 0));
}

#[test]
fn a_move_that_copies_does_not_write_through_a_link() {
    let ((files, store), scratch) = (with_store(cloud(), &["new"]), Scratch::with(&["blob"]));
    std::os::unix::fs::symlink("blob", scratch.at("link")).unwrap();
    let before = fs::read(scratch.at("blob")).unwrap();
    refused(files.rename("mem://b/new", scratch.at("link")), FailedPrecondition, "is a link");
    assert_eq!(fs::read(scratch.at("blob")).unwrap(), before);
    assert_eq!(store.keys(), ["new"]);
}
