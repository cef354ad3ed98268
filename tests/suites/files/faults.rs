//! Plugins that fail, panic or give answers that cannot be true.

use std::io::Write;

use plugbay::fs::{Capabilities, Entry, Files, WriteMode};
use plugbay::{Code, Result};

use crate::doubles::{basic, cloud, with_store};
use crate::scratch::{Scratch, pattern, refused};

#[test]
fn a_move_out_of_a_store_that_fails_at_any_call_loses_nothing() {
    let content = pattern(1000);
    for n in 0.. {
        let ((files, store), scratch) = (with_store(basic(), &[]), Scratch::with(&[]));
        ["t/a", "t/d/b"].iter().for_each(|key| store.put(key, &content));
        store.quirks.lock().unwrap().transfer_limit = Some(400);
        store.fail_call(n);
        let moved = files.rename("mem://b/t", scratch.at("t"));

        let target = scratch.snapshot();
        let is_whole = ["t/a", "t/d/b"].iter().all(|name| target.get(*name) == Some(&content));
        assert!(is_whole || (target.is_empty() && store.keys().len() == 2), "call {n}");
        if moved.is_ok() {
            assert!(n > 15 && is_whole && store.keys().is_empty(), "call {n}");
            break;
        }
        refused(moved, Code::Unavailable, "plugin double");
    }
}

#[test]
fn a_move_into_a_store_that_fails_at_any_call_keeps_the_source_and_the_old_target() {
    let content = pattern(1000);
    for n in 0.. {
        let ((files, store), scratch) = (with_store(basic(), &["old"]), Scratch::with(&[]));
        store.quirks.lock().unwrap().transfer_limit = Some(400);
        store.fail_call(n);
        if files.rename(scratch.put("x", &content), "mem://b/old").is_ok() {
            assert!(n > 6 && store.get("old").unwrap() == content && scratch.names().is_empty());
            break;
        }
        assert_eq!(
            (store.get("old").unwrap(), &scratch.snapshot()["x"]),
            (b"old".into(), &content)
        );
        assert!(store.count("close_writer") >= store.count("commit"));
    }
}

/// Reaches every callback of the store.
fn use_everything(files: &Files) -> Result<()> {
    files.stat("mem://b/x")?;
    files.read("mem://b/x")?;
    files.map("mem://b/x")?;
    files.open("mem://b/x")?.read_ranges(&[0..1, 0..1])?;
    files.create_dir("mem://b/d")?;
    let mut file = files.create("mem://b/d/a", WriteMode::Truncate)?;
    file.write_all(b"a").and_then(|()| file.flush())?;
    file.commit()?;
    files.copy("mem://b/d/a", "mem://b/d/b")?;
    files.rename("mem://b/d/b", "mem://b/d/c")?;
    files.remove_all("mem://b/d")
}

#[test]
fn a_panic_in_any_callback_is_an_error_that_names_the_plugin() {
    let all = cloud() | Capabilities::MAP | Capabilities::RENAME | Capabilities::TRUNCATE;
    let callbacks = "open stat open_reader read read_ranges map list open_writer write flush commit \
        remove remove_many make_directory rename copy close_reader close_writer close";
    for victim in callbacks.split(' ') {
        let (files, store) = with_store(all, &["x"]);
        store.on_call(move |call| if call == victim { panic!("in {call}") } else { Ok(()) });
        let outcome = use_everything(&files);
        drop(files);
        assert!(store.count(victim) > 0, "{victim} was never called");
        match victim.starts_with("close") {
            // The SDK's commit consumes the writer, so a panic in its drop is the commit's.
            true if victim != "close_writer" => outcome.unwrap(),
            _ => {
                refused(outcome, Code::Internal, &format!("plugin double: panicked: in {victim};"))
            }
        }
    }
}

#[test]
fn impossible_counts_are_errors_not_hangs() {
    let (files, store) = with_store(basic(), &["x"]);
    store.quirks.lock().unwrap().claimed_count = Some(1 << 40);
    refused(files.read("mem://b/x"), Code::Internal, "plugin double: read claimed");
    refused(files.write("mem://b/x", b"abc"), Code::Internal, "plugin double: write claimed");
    store.quirks.lock().unwrap().claimed_count = Some(0);
    refused(files.write("mem://b/x", b"abc"), Code::Internal, "take 0 of 3 bytes");
    assert_eq!(store.get("x").unwrap(), b"x");
}

#[test]
fn a_file_that_ends_before_its_size_is_an_error_not_a_short_file() {
    let ((files, store), scratch) = (with_store(basic(), &["x"]), Scratch::with(&[]));
    store.quirks.lock().unwrap().claimed_size = Some(100);
    refused(files.read("mem://b/x"), Code::DataLoss, "100 bytes");
    refused(files.rename("mem://b/x", scratch.at("x")), Code::DataLoss, "100 bytes");
    assert_eq!((store.keys().len(), scratch.names().len()), (1, 0));
    store.quirks.lock().unwrap().claimed_size = Some(u64::MAX);
    refused(files.map("mem://b/x"), Code::ResourceExhausted, "do not fit in memory");
}

#[test]
fn listings_that_would_never_end_are_errors() {
    let (files, store) = with_store(basic(), &["x"]);
    store.quirks.lock().unwrap().page_token = Some("again");
    refused(files.list("mem://b"), Code::Internal, "plugin double: list gave the same page token");

    let (files, store) = with_store(basic(), &[&"d/".repeat(3000)]);
    refused(files.walk("mem://b"), Code::FailedPrecondition, "cycle");
    assert!(store.count("list") < 3000);
}

#[test]
fn a_listed_name_that_climbs_is_not_deleted_where_directories_are_real() {
    let (files, store) = with_store(Capabilities::LIST | Capabilities::REMOVE, &["d/x"]);
    let lie = |entry: Entry| store.quirks.lock().unwrap().extra_entries = vec![entry];
    lie(Entry::file(1).named("../x"));
    refused(files.remove_all("mem://b/d"), Code::Internal, "list gave the name \"../x\"");
    assert_eq!(store.count("remove"), 0);

    // Passing on all that readdir gives is a slip that does no harm.
    lie(Entry::directory().named(".."));
    files.remove_all("mem://b/d").unwrap();
    assert!(store.keys().is_empty());
}
