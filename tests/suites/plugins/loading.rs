//! Files that cannot load, or load twice, and plugins that fail: none harms the others.

use std::fs;
use std::os::unix::fs::symlink;

use plugbay::{Code, PluginStatus, Runtime};
use plugbay_tests::isolated;

use crate::rig::queue::Queue;
use crate::rig::*;

/// Each bad file, and what its refusal must say.
const CAUSES: &[(&str, &str)] = &[
    ("absent.so", "libplugbay_absent.so"),
    ("dangling.so", "No such file"),
    ("empty.so", "empty"),
    ("folder.so", "not a file"),
    ("foreign.so", "another architecture"),
    ("half.so", "truncated"),
    ("stub.so", "truncated"),
    ("library.so", "does not export plugbay_plugin_init"),
    ("text.so", "not a shared library"),
    ("unresolved.so", "undefined symbol: helper"),
];

#[test]
fn bad_files_are_each_refused_with_their_cause_and_the_good_one_works() {
    child::run(
        |sandbox, command| {
            let folder = sandbox.join("plugins");
            let good = fs::read(c::minimal("good", "fine").write(&folder, "good.so")).unwrap();
            let mut foreign = good.clone();
            foreign[18..20].copy_from_slice(&libc::EM_S390.to_le_bytes());
            for (name, bytes) in [
                ("text.so", &b"INPUT(-lgood)\n"[..]),
                ("empty.so", b""),
                ("half.so", &good[..good.len() / 2]),
                ("stub.so", &good[..10]),
                ("foreign.so", &foreign),
            ] {
                fs::write(folder.join(name), bytes).unwrap();
            }
            fs::create_dir(folder.join("folder.so")).unwrap();
            symlink("nowhere", folder.join("dangling.so")).unwrap();
            c::fixture("no_entry_point.c").write(&folder, "library.so");
            c::fixture("needs_helper.c").write(&folder, "unresolved.so");
            let helper = c::fixture("no_entry_point.c")
                .argument("-Wl,-soname,libplugbay_absent.so")
                .write(sandbox, "helper");
            c::fixture("needs_helper.c")
                .argument(helper.to_str().unwrap())
                .write(&folder, "absent.so");
            command.env("PLUGBAY_PLUGIN_PATH", folder);
        },
        |sandbox| {
            let runtime = Runtime::new().unwrap();
            assert_eq!(content(&runtime, "good").unwrap(), "fine");
            for (file, cause) in CAUSES {
                let info = report(&runtime, file);
                assert_eq!(info.status, PluginStatus::Refused, "{file}");
                assert_mentions(&info.notes[0], &[cause]);
                // Whoever misses a device or a scheme learns what did not load.
                failure(runtime.device("other:0"), &["other", file, cause]);
                failure(content(&runtime, "other"), &["other", file, cause]);
                // A plugin that was asked for by name is an error.
                let path = sandbox.join("plugins").join(file);
                failure(isolated().plugin(path).build(), &[file, cause]);
            }
        },
    );
}

#[test]
fn asking_for_a_device_whose_driver_is_absent_gives_that_reason() {
    let queue = Queue::new(&[("driver", "off")]);
    for name in ["queue:0", "queue"] {
        let error = failure(queue.runtime.device(name), &["the queue driver is not installed"]);
        assert_eq!(error.code(), Code::Unavailable);
    }
    assert_computes(&queue.device("cpu:0"));
}

#[test]
fn asking_for_a_device_that_the_driver_does_not_find_is_an_error() {
    let (none, two) = (Queue::new(&[("devices", "0")]), Queue::new(&[]));
    assert_eq!(failure(none.runtime.device("queue:0"), &["queue:0"]).code(), Code::NotFound);
    assert_eq!(failure(two.runtime.device("queue:2"), &["queue:2"]).code(), Code::NotFound);
    failure(two.runtime.device("qeueu:0"), &["qeueu", "queue"]);
}

#[test]
fn the_same_bytes_are_initialised_once_by_whatever_path() {
    child::run(
        |sandbox, command| {
            let library = c::minimal("once", "one").write(sandbox, "real/a.so");
            fs::copy(library, sandbox.join("real/copy.so")).unwrap();
            symlink("real", sandbox.join("link")).unwrap();
            let folders = ["real", "link", "real"].map(|name| sandbox.join(name));
            command.env("PLUGBAY_PLUGIN_PATH", std::env::join_paths(folders).unwrap());
        },
        |sandbox| {
            let journal = sandbox.join("journal");
            let builder = Runtime::builder().option("once", "journal", journal.to_str().unwrap());
            let runtime = builder.build().unwrap();
            assert_eq!(report(&runtime, "real/a.so").status, PluginStatus::Loaded);
            for twin in ["real/copy.so", "link/a.so", "link/copy.so"] {
                let info = report(&runtime, twin);
                assert_eq!(info.status, PluginStatus::Duplicate, "{twin}");
                assert_mentions(&info.notes[0], &["real/a.so"]);
            }
            assert_eq!(runtime.load_plugin(sandbox.join("link/copy.so"), &[]).unwrap(), "once");
            let listed = runtime.plugins().len();
            runtime.load_plugin(sandbox.join("link/copy.so"), &[]).unwrap();
            assert_eq!(runtime.plugins().len(), listed, "each load of a copy is remembered");
            assert_eq!(content(&runtime, "once").unwrap(), "one");
            drop(runtime);
            assert_eq!(fs::read_to_string(journal).unwrap(), "init\ndestroy\n");
        },
    );
}

#[test]
fn a_plugin_that_fails_after_registering_leaves_nothing_behind() {
    let folder = scratch();
    let gives_up = r#"host->error(PLUGBAY_CODE_UNAVAILABLE, plugbay_str("no licence"))"#;
    // The second ignores the failure of its device, which it registers after its scheme.
    for (name, code, cause) in
        [("FINISH", gives_up, "no licence"), ("SPOIL", "kind.open = NULL", "open is null")]
    {
        let library = c::minimal("late", "failed").define(name, code).write(&folder, name);
        let journal = folder.path().join(format!("{name}.journal"));
        let runtime = isolated().build().unwrap();
        let loaded = runtime.load_plugin(library, &[("journal", journal.to_str().unwrap())]);
        failure(loaded, &[name, "plugin late", cause]);

        assert_eq!(fs::read_to_string(journal).unwrap(), "init\ndestroy\n");
        assert!(runtime.plugins().iter().all(|info| info.name != "late"));
        failure(content(&runtime, "late"), &["late"]);
        failure(runtime.device("late:0"), &["late"]);
        // Its names are free for a build that works.
        runtime.load_plugin(c::minimal("late", "fixed").write(&folder, "fixed"), &[]).unwrap();
        assert_eq!(content(&runtime, "late").unwrap(), "fixed");
    }
}
