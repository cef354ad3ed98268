//! Local entries: describing, listing, making and removing them.

use std::ffi::OsStr;
use std::fs;
use std::os::unix::ffi::OsStrExt;

use plugbay::Code::{AlreadyExists, FailedPrecondition, InvalidArgument, NotFound};
use plugbay::fs::{EntryKind, Uri};

use crate::scratch::{Scratch, local, names, refused};

#[test]
fn stat_and_list_agree_with_the_operating_system() {
    let (files, scratch) = (local(), Scratch::with(&["d/", "file"]));
    scratch.link("to-d", "d");
    scratch.link("to-file", "file");
    scratch.link("to-nothing", "nothing");
    scratch.pipe("pipe");
    let expected = [
        ("d", EntryKind::Directory, false, None),
        ("file", EntryKind::File, false, Some(4)),
        ("pipe", EntryKind::Other, false, None),
        ("to-d", EntryKind::Directory, true, None),
        ("to-file", EntryKind::File, true, Some(4)),
        ("to-nothing", EntryKind::Other, true, None),
    ];
    let (full, brief) =
        (files.list(scratch.at("")).unwrap(), files.list_names(scratch.at("")).unwrap());
    assert_eq!((full.len(), brief.len()), (6, 6));
    for ((name, kind, is_link, size), (full, brief)) in
        expected.into_iter().zip(full.iter().zip(brief))
    {
        assert_eq!((full.kind, full.is_link, full.size), (kind, is_link, size), "{name}");
        assert_eq!((&brief.name[..], brief.kind, brief.is_link), (name.as_bytes(), kind, is_link));
        assert_eq!(&files.stat(scratch.at(name)).unwrap().named(name), full);
    }
    assert_eq!(full[1].modified, fs::metadata(scratch.at("file")).unwrap().modified().ok());
    assert_eq!(full[1].identity, full[4].identity);
    assert_ne!(full[1].identity, full[0].identity);
}

#[test]
fn a_replace_changes_the_version_though_size_and_time_are_the_same() {
    let (files, scratch) = (local(), Scratch::with(&["one"]));
    let before = files.stat(scratch.at("one")).unwrap();
    files.write(scratch.at("one"), b"two").unwrap();
    fs::File::open(scratch.at("one")).unwrap().set_modified(before.modified.unwrap()).unwrap();
    assert_ne!(files.stat(scratch.at("one")).unwrap().version, before.version);
}

#[test]
fn failures_have_the_agreed_codes_and_name_the_path() {
    let (files, scratch) = (local(), Scratch::with(&["d/x", "f"]));
    let at = |name| scratch.at(name);
    scratch.link("loop", "loop");
    refused(files.read(at("no")), NotFound, "/no: plugin posix: no such file or directory");
    refused(files.write(at("no/x"), b""), NotFound, "/no/x");
    refused(files.create_dir(at("no/x")), NotFound, "/no/x");
    refused(files.remove_all(at("no")), NotFound, "/no");
    refused(files.create_dir(at("d")), AlreadyExists, "/d");
    refused(files.read(at("d")), FailedPrecondition, "is a directory");
    refused(files.write(at("d"), b""), FailedPrecondition, "is a directory");
    refused(files.write(at("new/"), b""), FailedPrecondition, "names a directory");
    refused(files.write(at("loop"), b""), FailedPrecondition, "symbolic links");
    refused(files.list(at("f")), FailedPrecondition, "not a directory");
    refused(files.write(at("f/x"), b""), FailedPrecondition, "not a directory");
    refused(files.create_dir_all(at("f/x/y")), FailedPrecondition, "not a directory");
    refused(files.create_dir_all(at("f")), FailedPrecondition, "not a directory");
    refused(files.remove_all(at("f/")), FailedPrecondition, "not a directory");
    refused(files.remove(at("d")), FailedPrecondition, "not empty");
    assert_eq!(scratch.names(), ["d/", "d/x", "f", "loop"]);
}

#[test]
fn odd_names_are_kept_byte_for_byte() {
    let odd: [&[u8]; 8] =
        [b"[foo]", b"a b+c", b"line\nbreak", b"q?#1", b"x%2Fy", b"x*", "ä".as_bytes(), b"\xff\xfe"];
    for scheme in ["", "file://"] {
        let (files, scratch) = (local(), Scratch::with(&["from/"]));
        let on_disk = |folder, name| scratch.at(folder).join(OsStr::from_bytes(name));
        odd.iter().for_each(|name| fs::write(on_disk("from", name), name).unwrap());
        let top = Uri::from(format!("{scheme}{}", scratch.0.path().display()));
        let (from, to) = (top.join(b"from"), top.join(b"to"));
        files.create_dir(&to).unwrap();

        let listed: Vec<_> = files.list(&from).unwrap().into_iter().map(|it| it.name).collect();
        assert_eq!(listed, odd);
        for name in odd {
            assert_eq!(from.join(name).file_name(), name);
            assert_eq!(files.stat(from.join(name)).unwrap().size, Some(name.len() as u64));
            assert_eq!(files.read(from.join(name)).unwrap(), name);
            files.copy(from.join(name), to.join(name)).unwrap();
            files.remove(from.join(name)).unwrap();
            assert_eq!(fs::read(on_disk("to", name)).unwrap(), name);
            assert!(!on_disk("from", name).exists());
        }
    }
}

#[test]
fn create_dir_all_makes_what_is_missing_even_in_a_race() {
    let (files, scratch) = (local(), Scratch::with(&["a/"]));
    std::thread::scope(|scope| {
        for _ in 0..4 {
            scope.spawn(|| files.create_dir_all(scratch.at("a/b//c/../d/")).unwrap());
        }
    });
    assert_eq!(scratch.names(), ["a/", "a/b/", "a/b/c/", "a/b/d/"]);
}

#[test]
fn walks_end_and_deletes_remove_links_not_their_targets() {
    let (files, scratch) =
        (local(), Scratch::with(&["outside/kept", "tree/sub/x", "tree/sub.txt"]));
    scratch.link("tree/self", ".");
    scratch.link("tree/out", "../outside");
    scratch.link("tree/dangling", "nothing");
    let all = ["dangling", "out", "self", "sub", "sub/x", "sub.txt"];
    assert_eq!(names(&files.walk(scratch.at("tree")).unwrap()), all);
    let expected = all.map(|name| Uri::from(scratch.at("tree").join(name)));
    assert_eq!(files.glob(scratch.at("tree/**")).unwrap(), expected);

    // A shell completes a link to a directory with a trailing slash.
    scratch.link("door", "outside");
    files.remove_all(scratch.at("door/")).unwrap();
    files.remove_all(scratch.at("tree")).unwrap();
    assert_eq!(scratch.names(), ["outside/", "outside/kept"]);
}

#[test]
fn a_recursive_delete_refuses_dot_and_dot_dot() {
    let (files, scratch) = (local(), Scratch::with(&["a/b/x"]));
    for name in ["a/b/.", "a/b/..", "a/b/../"] {
        refused(files.remove_all(scratch.at(name)), InvalidArgument, "refusing");
    }
    assert_eq!(scratch.names(), ["a/", "a/b/", "a/b/x"]);
}

#[test]
fn the_shared_library_serves_files_as_the_linked_plugin_does() {
    let library = plugbay_tests::built("libplugbay_plugin_posix.so");
    let runtime = plugbay_tests::isolated().linked_plugins(false).plugin(library).build().unwrap();
    let (files, scratch) = (runtime.files(), Scratch::with(&[]));
    files.write(scratch.at("a"), b"content").unwrap();
    files.rename(scratch.at("a"), scratch.at("b")).unwrap();
    assert_eq!(files.map(scratch.at("b")).unwrap(), "content");
    assert_eq!(scratch.names(), ["b"]);
}
