//! Work on many files: how much is under way together, and how few calls it takes.

use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};
use std::sync::{Mutex, OnceLock, mpsc};

use plugbay::fs::{Capabilities, TransferOptions, Uri};
use plugbay::{Code, Error};

use crate::doubles::{PATIENCE, Store, basic, cloud, with_store};
use crate::scratch::{Scratch, pattern, refused};

fn recursive<'a>() -> TransferOptions<'a> {
    TransferOptions::new().recursive(true)
}

/// Forty files in four directories of `t`.
fn tree() -> Vec<String> {
    (10..50).map(|number| format!("t/{}/{number}", number / 10)).collect()
}

fn refs(names: &[String]) -> Vec<&str> {
    names.iter().map(String::as_str).collect()
}

/// How many calls of each name the store has had since this was last asked.
fn tally<const N: usize>(store: &Store, names: [&str; N]) -> [usize; N] {
    let counts = names.map(|name| store.count(name));
    store.take_calls();
    counts
}

#[test]
fn a_tree_goes_up_across_and_down_at_once_with_no_call_to_spare() {
    let ((files, store), scratch) = (with_store(cloud(), &[]), Scratch::with(&refs(&tree())));
    let before = scratch.snapshot();
    let calls = ["stat", "list", "make_directory", "commit", "copy", "open_reader"];

    store.gather("commit", 0..40);
    files.copy_with(scratch.at("t"), "mem://b/t", recursive()).unwrap();
    assert_eq!(tally(&store, calls), [1, 0, 0, 40, 0, 0]);
    // Over what is there, one listing stands for a stat of each file.
    files.copy_with(scratch.at("t"), "mem://b/t", recursive()).unwrap();
    assert_eq!(tally(&store, calls), [1, 1, 0, 40, 0, 0]);

    store.gather("copy", 0..40);
    files.copy_with("mem://b/t", "mem://b/u", recursive()).unwrap();
    assert_eq!(tally(&store, calls), [2, 1, 0, 0, 40, 0]);

    let back = Scratch::with(&[]);
    store.gather("read", 0..40);
    files.copy_with("mem://b/u", back.at("t"), recursive()).unwrap();
    assert_eq!(tally(&store, calls), [1, 1, 0, 0, 0, 40]);
    assert_eq!(back.snapshot(), before);

    files.copy("mem://b/u/1/10", back.at("one")).unwrap();
    assert_eq!(tally(&store, calls), [0, 0, 0, 0, 0, 1]);
}

#[test]
fn without_shortcuts_listings_and_removals_are_made_at_once() {
    let (files, store) = with_store(basic(), &refs(&tree()));
    store.gather("list", 1..5);
    assert_eq!(files.glob("mem://b/t/*/*").unwrap().len(), 40);
    store.gather("list", 1..5);
    assert_eq!(files.walk("mem://b/t").unwrap().len(), 44);
    store.gather("remove", 0..40);
    let mut last = (0, 0);
    let options = recursive().progress(|now| last = (now.files, now.total_files));
    assert!(files.remove_many(&["mem://b/t".into()], options)[0].is_ok());
    assert_eq!((store.keys().len(), last), (0, (44, 44)));
}

#[test]
fn many_operands_cost_a_listing_and_not_a_stat_each() {
    let ((files, store), scratch) = (with_store(cloud(), &[]), Scratch::with(&refs(&tree())));
    let local: Vec<Uri> = tree().iter().map(|name| scratch.at(name).into()).collect();
    let remote: Vec<Uri> = (10..50).map(|number| format!("mem://b/d/{number}").into()).collect();
    let all_succeed = |outcomes: Vec<plugbay::Result<()>>| {
        assert_eq!(outcomes.into_iter().map(Result::unwrap).count(), 40);
    };

    store.gather("commit", 0..40);
    all_succeed(files.copy_many(&local, "mem://b/d/", TransferOptions::new()).unwrap());
    assert_eq!(tally(&store, ["stat", "list"]), [0, 1]);
    store.gather("read", 0..40);
    all_succeed(files.copy_many(&remote, scratch.at(""), TransferOptions::new()).unwrap());
    assert_eq!((tally(&store, ["stat", "list"]), scratch.text("49")), ([0, 1], "t/4/49".into()));
    all_succeed(files.remove_many(&remote, TransferOptions::new()));
    assert_eq!(store.take_calls(), ["list", "remove_many"]);

    store.gather("commit", 0..40);
    all_succeed(files.rename_many(&local, "mem://b/e/", TransferOptions::new()).unwrap());
    assert_eq!((store.keys().len(), scratch.at("t/1/10").exists()), (40, false));
}

#[test]
fn a_few_operands_do_not_list_a_long_directory() {
    let (files, store) = with_store(cloud(), &[]);
    (0..1000).for_each(|number| store.put(format!("d/{number}"), ""));
    let uris = ["mem://b/d/1".into(), "mem://b/d/999".into()];
    assert!(files.remove_many(&uris, TransferOptions::new()).iter().all(Result::is_ok));
    assert_eq!((store.count("list"), store.keys().len()), (1, 998));
}

#[test]
fn each_operand_has_its_own_outcome_as_if_they_came_in_turn() {
    let (files, store) = with_store(cloud(), &["a/x", "b/x", "b/y", "b/z", "d/", "d/f", "to/y/in"]);
    let uris =
        |names: &str| Vec::from_iter(names.split(' ').map(|it| Uri::from(format!("mem://b/{it}"))));
    let codes = |outcomes: Vec<plugbay::Result<()>>| {
        Vec::from_iter(outcomes.into_iter().map(|outcome| outcome.err().map(|error| error.code())))
    };
    let copied =
        files.copy_many(&uris("a/x none b/y b/z b/x"), "mem://b/to", TransferOptions::new());
    let failures = [Code::NotFound, Code::FailedPrecondition, Code::AlreadyExists].map(Some);
    assert_eq!(codes(copied.unwrap()), [None, failures[0], failures[1], None, failures[2]]);
    assert_eq!([store.get("to/x"), store.get("to/y")], [Some(b"a/x".into()), None]);

    let removed = files.remove_many(&uris("d/f a/x b d a/x"), TransferOptions::new());
    assert_eq!(codes(removed), [None, None, failures[1], None, failures[0]]);
}

#[test]
fn a_copy_reads_on_while_it_writes() {
    let ((files, store), data) = (with_store(basic(), &[]), pattern(8 << 20));
    store.put("from", &data);
    let (reads, (third_read, heard)) = (AtomicUsize::new(0), mpsc::channel());
    let heard = Mutex::new(Some(heard));
    store.on_call(move |call| {
        if call == "read" && reads.fetch_add(1, SeqCst) == 2 {
            third_read.send(()).unwrap();
        } else if call == "write"
            && let Some(heard) = heard.lock().unwrap().take()
        {
            heard.recv_timeout(PATIENCE).expect("nothing was read during the first write");
        }
        Ok(())
    });
    files.copy("mem://b/from", "mem://b/to").unwrap();
    assert!(store.get("to").unwrap() == data);
}

#[test]
fn large_files_are_open_only_a_few_at_a_time() {
    let ((files, store), scratch) = (with_store(basic(), &[]), Scratch::with(&["t/"]));
    for name in 0..6 {
        let file = std::fs::File::create(scratch.at(format!("t/{name}"))).unwrap();
        file.set_len(100 << 20).unwrap();
    }
    // The first commit tells whether only a few were opened before it.
    let (counted, first) = (AtomicUsize::new(0), OnceLock::new());
    store.on_call(move |call| match call {
        "open_writer" => Ok(_ = counted.fetch_add(1, SeqCst)),
        "commit" => {
            let is_few = first.get_or_init(|| counted.load(SeqCst) <= 2);
            Err(Error::new(Code::Aborted, format!("few: {is_few}")))
        }
        _ => Ok(()),
    });
    refused(files.copy_with(scratch.at("t"), "mem://b/t", recursive()), Code::Aborted, "few: true");
}

#[test]
fn a_plugins_own_copy_reports_its_progress() {
    let (files, _) = with_store(basic() | Capabilities::COPY, &["12345678"]);
    let mut seen = Vec::new();
    let options = TransferOptions::new().progress(|now| seen.push((now.bytes, now.files)));
    files.copy_with("mem://b/12345678", "mem://b/to", options).unwrap();
    assert_eq!(seen, [(0, 0), (4, 0), (8, 1)]);
}

#[test]
fn someone_who_may_not_look_at_a_store_can_copy_into_it_but_not_move() {
    let ((files, store), scratch) = (with_store(cloud(), &[]), Scratch::with(&["t/a", "t/b"]));
    store.on_call(|call| match call {
        "stat" | "list" => Err(Error::new(Code::PermissionDenied, "may only create")),
        _ => Ok(()),
    });
    refused(files.rename(scratch.at("t"), "mem://b/t"), Code::PermissionDenied, "only create");
    files.copy_with(scratch.at("t"), "mem://b/t", recursive()).unwrap();
    assert_eq!(store.keys(), ["t/a", "t/b"]);
}

#[test]
fn a_tree_is_not_moved_to_a_name_that_may_not_be_listed() {
    let ((files, store), scratch) = (with_store(cloud(), &[]), Scratch::with(&["t/a"]));
    store.on_call(|call| match call {
        "list" => Err(Error::new(Code::PermissionDenied, "may not list")),
        _ => Ok(()),
    });
    refused(files.rename(scratch.at("t"), "mem://b/t"), Code::PermissionDenied, "may not list");
    assert!(store.keys().is_empty());
}
