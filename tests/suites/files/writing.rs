//! The four ways of writing a local file, and what each leaves after a failure.

use std::fs::{self, Permissions};
use std::io::{self, BufRead, BufReader, Write};
use std::os::unix::fs::{MetadataExt, OpenOptionsExt, PermissionsExt};
use std::path::Path;
use std::process::Stdio;

use plugbay::Code;
use plugbay::fs::{Capabilities, WriteMode};

use crate::doubles::{basic, with_store};
use crate::own_process;
use crate::scratch::{Scratch, local, pattern, refused};

fn mode(path: impl AsRef<Path>) -> u32 {
    fs::metadata(path).unwrap().mode() & 0o7777
}

#[test]
fn a_replace_shows_only_at_the_commit_and_an_abort_leaves_nothing() {
    let (files, long) = (local(), "n".repeat(255));
    let scratch = Scratch::with(&[&long]);
    for name in [&long, "new"] {
        let before = scratch.snapshot();
        let start = || {
            let mut file = files.create(scratch.at(name), WriteMode::Replace).unwrap();
            file.write_all(b"fresh").and_then(|()| file.flush()).unwrap();
            file
        };
        drop(start());
        assert_eq!(scratch.snapshot(), before);
        let file = start();
        assert_eq!(fs::read(scratch.at(name)).ok().as_ref(), before.get(name));
        file.commit().unwrap();
        assert_eq!(scratch.text(name), "fresh");
    }
    assert_eq!(scratch.names(), ["new", &long]);
}

#[test]
fn a_replace_writes_through_links_even_to_a_file_that_is_missing() {
    let (files, scratch) = (local(), Scratch::with(&["d/real"]));
    scratch.link("d/near", "real");
    for link in [scratch.link("far", "d/near"), scratch.link("dangling", "d/new")] {
        files.write(&link, b"through").unwrap();
        assert!(link.is_symlink());
    }
    assert_eq!([scratch.text("d/real"), scratch.text("d/new")], ["through"; 2]);
}

#[test]
fn old_permissions_are_kept_and_new_ones_follow_the_umask() {
    own_process::run(|| {
        // SAFETY: it takes no pointer.
        unsafe { libc::umask(0o027) };
        let (files, scratch) = (local(), Scratch::with(&["script"]));
        fs::set_permissions(scratch.at("script"), Permissions::from_mode(0o707)).unwrap();
        files.write(scratch.at("script"), b"x").unwrap();
        files.write(scratch.at("new"), b"x").unwrap();
        files.copy(scratch.at("script"), scratch.at("copy")).unwrap();
        files.copy(scratch.at("script"), scratch.at("new")).unwrap();
        assert_eq!(
            ["script", "new", "copy"].map(|name| mode(scratch.at(name))),
            [0o707, 0o640, 0o700]
        );
    });
}

#[test]
fn a_long_copy_keeps_a_private_file_private() {
    let (files, scratch, content) = (local(), Scratch::with(&[]), pattern(65 << 20));
    fs::set_permissions(scratch.put("key", &content), Permissions::from_mode(0o600)).unwrap();
    files.copy(scratch.at("key"), scratch.at("copy")).unwrap();
    assert_eq!(mode(scratch.at("copy")), 0o600);
    assert!(fs::read(scratch.at("copy")).unwrap() == content);
}

#[test]
fn a_read_only_file_is_not_replaced() {
    own_process::run(|| {
        // SAFETY: they take no pointer. Root may write anything, so it becomes nobody.
        assert!(unsafe { libc::geteuid() != 0 || libc::setuid(65534) == 0 });
        let (files, scratch) = (local(), Scratch::with(&["kept"]));
        fs::set_permissions(scratch.at("kept"), Permissions::from_mode(0o444)).unwrap();
        refused(files.write(scratch.at("kept"), b"x"), Code::PermissionDenied, "/kept");
        assert_eq!(scratch.text("kept"), "kept");
    });
}

#[test]
fn a_disk_that_takes_no_more_leaves_the_old_content() {
    own_process::run(|| {
        let (files, scratch) = (local(), Scratch::with(&["old"]));
        let large = scratch.put("large", pattern(1 << 20));
        let limit = libc::rlimit { rlim_cur: 100_000, rlim_max: 100_000 };
        // SAFETY: the limit outlives the call, and ignoring a signal runs no code.
        unsafe {
            libc::signal(libc::SIGXFSZ, libc::SIG_IGN);
            assert_eq!(libc::setrlimit(libc::RLIMIT_FSIZE, &limit), 0);
        }
        let mut file = files.create(scratch.at("old"), WriteMode::Replace).unwrap();
        refused(file.write_all(&pattern(1 << 20)), Code::ResourceExhausted, "/old");
        // A caller that ignores the error must not be able to publish the part that fitted.
        refused(file.commit(), Code::ResourceExhausted, "/old");
        refused(files.copy(large, scratch.at("old")), Code::ResourceExhausted, "/old");
        assert_eq!((scratch.text("old"), scratch.names().len()), ("old".into(), 2));
    });
}

#[test]
fn a_kill_in_the_middle_of_a_replace_leaves_the_old_content_and_no_litter() {
    if let Some(path) = own_process::argument() {
        let mut file = local().create(path, WriteMode::Replace).unwrap();
        file.write_all(&pattern(1 << 20)).unwrap();
        println!("half way");
        io::stdin().read_line(&mut String::new()).unwrap();
        return;
    }
    let scratch = Scratch::with(&["old"]);
    let mut command = own_process::command(scratch.at("old").to_str().unwrap());
    let mut child = command.stdin(Stdio::piped()).stdout(Stdio::piped()).spawn().unwrap();
    let mut lines = BufReader::new(child.stdout.take().unwrap()).lines();
    let reached = lines.any(|line| line.unwrap().ends_with("half way"));
    child.kill().unwrap();
    child.wait().unwrap();

    assert!(reached);
    assert_eq!(scratch.text("old"), "old");
    let unnamed =
        fs::File::options().write(true).custom_flags(libc::O_TMPFILE).open(scratch.at(""));
    assert_eq!(scratch.names().len(), if unnamed.is_ok() { 1 } else { 2 });
}

#[test]
fn create_new_loses_to_a_name_that_is_taken_before_or_meanwhile() {
    let (files, scratch) = (local(), Scratch::with(&["taken"]));
    let create = |name| files.create(scratch.at(name), WriteMode::CreateNew);
    scratch.link("dangling", "nothing");
    refused(create("taken"), Code::AlreadyExists, "/taken");
    refused(create("dangling"), Code::AlreadyExists, "/dangling");

    let (mut first, mut second) = (create("new").unwrap(), create("new").unwrap());
    first.write_all(b"first").and(second.write_all(b"second")).unwrap();
    first.commit().unwrap();
    refused(second.commit(), Code::AlreadyExists, "/new");
    assert_eq!((scratch.text("new"), scratch.names().len()), ("first".into(), 3));
}

#[test]
fn truncate_and_append_show_at_each_flush_and_two_appenders_both_survive() {
    let (files, scratch) = (local(), Scratch::with(&["log"]));
    let open = |mode| files.create(scratch.at("log"), mode).unwrap();
    let mut writers = [open(WriteMode::Truncate), open(WriteMode::Append), open(WriteMode::Append)];
    let mut expected = String::new();
    for (writer, text) in [(0, "ab"), (1, "cd"), (2, "ef"), (1, "gh")] {
        write!(writers[writer], "{text}").and_then(|()| writers[writer].flush()).unwrap();
        expected += text;
        assert_eq!(scratch.text("log"), expected);
    }
    writers.into_iter().for_each(|writer| writer.commit().unwrap());
    assert_eq!(scratch.text("log"), "abcdefgh");
}

#[test]
fn small_writes_share_calls_and_a_bulk_write_is_one() {
    let ((files, store), content) = (with_store(basic(), &[]), pattern(4 << 20));
    let mut file = files.create("mem://b/x", WriteMode::Replace).unwrap();
    content[..30_000].chunks(3).for_each(|piece| file.write_all(piece).unwrap());
    file.write_all(&content[30_000..]).unwrap();
    file.commit().unwrap();
    assert_eq!(store.count("write"), 2);
    assert!(store.get("x").unwrap() == content);
}

#[test]
fn a_scheme_that_cannot_replace_is_written_in_the_way_that_it_has() {
    let (files, store) = with_store(Capabilities::CREATE_NEW, &[]);
    files.write("mem://b/x", b"first").unwrap();
    refused(files.write("mem://b/x", b"second"), Code::Unimplemented, "cannot replace");
    assert_eq!(store.get("x").unwrap(), b"first");

    let (files, store) = with_store(Capabilities::TRUNCATE | Capabilities::REMOVE, &["x"]);
    files.write("mem://b/x", b"second").unwrap();
    store.quirks.lock().unwrap().claimed_count = Some(0);
    assert!(files.write("mem://b/partial", b"lost").is_err());
    assert_eq!((store.get("x").unwrap(), store.keys()), (b"second".into(), vec!["x".into()]));
}
