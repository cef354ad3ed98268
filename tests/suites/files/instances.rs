//! Which instance serves a URI: laziness, options, layers, forks and plugins that arrive late.

use std::io::{self, Write};
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Barrier;
use std::thread;

use plugbay::fs::{Capabilities, Entry, WriteMode};
use plugbay::{Cancellation, Code};
use plugbay_api::fs::{Filesystem, Location, Reader};
use plugbay_api::{Context, Error, Plugin, Result};

use crate::doubles::{self, basic, with_store};
use crate::own_process;
use crate::scratch::{Scratch, refused};

#[test]
fn an_instance_opens_at_first_use_and_closes_after_its_last_file() {
    let (files, store) = with_store(basic(), &["x"]);
    assert!(store.take_calls().is_empty());
    files.stat("mem://b/x").unwrap();
    let file = files.clone().open("mem://b/x").unwrap();
    drop(files);
    assert_eq!(file.read_at(0, &mut [0]).unwrap(), 1);
    drop(file);
    assert_eq!(
        store.take_calls(),
        ["open", "stat", "open_reader", "read", "close_reader", "close"]
    );
}

#[test]
fn no_lock_is_held_while_an_instance_opens() {
    let (files, store) = with_store(basic(), &["x"]);
    let both_inside = Barrier::new(2);
    store.on_call(move |call| {
        if call == "open" {
            both_inside.wait();
        }
        Ok(())
    });
    thread::scope(|scope| _ = [(); 2].map(|()| scope.spawn(|| files.stat("mem://b/x").unwrap())));
    assert_eq!((store.count("open"), store.count("close")), (2, 1));
}

#[test]
fn options_make_a_second_instance_and_can_rule_capabilities_out() {
    let (files, store) = with_store(basic(), &["x", "east/x"]);
    let east = files.with_options("mem", &[("endpoint", "east/")]).unwrap();
    assert_eq!(east.read("mem://b/x").unwrap(), b"east/x");
    assert_eq!(files.read("mem://b/x").unwrap(), b"x");
    assert_eq!(east.read("alias://b/x").unwrap(), files.read("alias://b/x").unwrap());
    assert_eq!(store.count("open"), 3);
    drop(east);
    assert_eq!(store.count("close"), 1);

    let read_only = files.with_options("mem", &[("endpoint", "read-only/")]).unwrap();
    refused(read_only.write("mem://b/x", b""), Code::Unimplemented, "cannot write");
    let misspelt = files.with_options("mem", &[("endpiont", "")]).map(drop);
    refused(misspelt, Code::InvalidArgument, "did you mean \"endpoint\"");
}

#[test]
fn a_layered_scheme_reads_any_other_through_the_host() {
    let ((files, store), scratch) = (with_store(basic(), &["east/a!/t"]), Scratch::with(&[]));
    store.put("a!/t", "zero\none\ntwo");
    store.quirks.lock().unwrap().transfer_limit = Some(2);
    assert_eq!(files.read("lines://mem://b/a!/t!/1").unwrap(), b"one");
    assert_eq!(files.read("lines://lines://mem://b/a!/t!/2!/0").unwrap(), b"two");
    let path = scratch.put("t", "local");
    assert_eq!(files.map(format!("lines://{}!/0", path.display())).unwrap(), "local");
    refused(files.read("lines://mem://b/no!/0"), Code::NotFound, "mem://b/no: plugin double");
    let under =
        |layers| format!("{}mem://b/a!/t{}", "lines://".repeat(layers), "!/0".repeat(layers));
    assert_eq!(files.read(under(16)).unwrap(), b"zero");
    refused(files.read(under(17)), Code::InvalidArgument, "at most 16 layers");

    let east = files.with_options("mem", &[("endpoint", "east/")]).unwrap();
    assert_eq!(east.read("lines://mem://b/a!/t!/0").unwrap(), b"east/a!/t");
}

#[test]
fn a_cancellation_reaches_a_call_that_is_running_under_a_layer() {
    let ((files, store), cancellation) = (with_store(basic(), &["x"]), Cancellation::default());
    let cancellable = files.with_cancellation(cancellation.clone());
    store.on_call(move |call| {
        if call == "read" {
            cancellation.cancel();
        }
        Ok(())
    });
    let words = "mem://b/x: plugin double: cancelled";
    refused(cancellable.read("lines://mem://b/x!/0"), Code::Cancelled, words);
    assert_eq!(files.read("mem://b/x").unwrap(), b"x");
}

/// Takes over `file://`, and has no files.
struct Usurper;

impl Filesystem for Usurper {
    fn stat(&self, _: Context<'_>, _: Location<'_>) -> Result<Entry> {
        Err(Error::new(Code::NotFound, "nothing here"))
    }

    fn open_reader(&self, _: Context<'_>, _: Location<'_>) -> Result<(Box<dyn Reader>, Entry)> {
        Err(Error::new(Code::NotFound, "nothing here"))
    }
}

#[test]
fn a_plugin_added_later_serves_new_calls_and_open_files_keep_theirs() {
    let (runtime, scratch) = (plugbay_tests::isolated().build().unwrap(), Scratch::with(&["x"]));
    let files = runtime.files();
    let file = files.open(scratch.at("x")).unwrap();
    refused(files.read("mem://b/x"), Code::Unimplemented, "no loaded plugin serves mem://");
    refused(files.read("s3://b/x"), Code::Unimplemented, "install the plugin object-store");
    let store = doubles::link(&runtime, basic(), &["x"]);
    assert_eq!(files.read("mem://b/x").unwrap(), b"x");
    refused(
        files.read("mme://b/x"),
        Code::Unimplemented,
        "The schemes are: alias, file, lines, mem",
    );

    let init = plugbay_api::plugin_init!(Plugin::new("usurper", "1", |registrar| {
        registrar.filesystem("file", Capabilities::NONE, |_| Ok(Usurper))
    }));
    // SAFETY: the SDK made the function.
    unsafe { runtime.link_plugin(init) }.unwrap();
    refused(files.read(scratch.at("x")), Code::NotFound, "plugin usurper");
    assert_eq!(io::read_to_string(file).unwrap(), "x");
    files.stat("mem://b/x").unwrap();
    assert_eq!(store.count("open"), 1);
}

#[test]
fn a_forked_child_gets_its_own_instance_and_leaves_the_parents_alone() {
    own_process::run(|| {
        let ((files, store), scratch) = (with_store(basic(), &["x"]), Scratch::with(&["x"]));
        let (reader, local) =
            (files.open("mem://b/x").unwrap(), files.open(scratch.at("x")).unwrap());
        let mut upload = files.create("mem://b/y", WriteMode::Replace).unwrap();
        let mut staged = files.create(scratch.at("y"), WriteMode::Replace).unwrap();
        upload.write_all(b"parent").and(staged.write_all(b"parent")).unwrap();
        store.take_calls();

        // SAFETY: the only other thread is the test runner's, which is waiting.
        let child = unsafe { libc::fork() };
        if child == 0 {
            let outcome = catch_unwind(AssertUnwindSafe(|| {
                refused(reader.read_at(0, &mut [0]), Code::FailedPrecondition, "forked");
                refused(upload.commit(), Code::FailedPrecondition, "forked");
                assert_eq!(local.read_at(0, &mut [0]).unwrap(), 1);
                files.stat("mem://b/x").unwrap();
                drop((reader, local, staged, files));
                assert_eq!(store.take_calls(), ["open", "stat", "close"]);
            }));
            // SAFETY: it takes no pointer.
            unsafe { libc::_exit(outcome.is_err().into()) }
        }
        let mut status = -1;
        // SAFETY: the status outlives the call.
        assert_eq!((unsafe { libc::waitpid(child, &mut status, 0) }, status), (child, 0));
        upload.commit().and(staged.commit()).unwrap();
        assert_eq!(
            (store.get("y").unwrap(), scratch.text("y")),
            (b"parent".into(), "parent".into())
        );
    });
}
