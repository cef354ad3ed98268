//! The check as a plugin's author calls it from `cargo test`.

use std::fs;

use plugbay::{Cancellation, Code};
use plugbay_conformance::{Check, Outcome};
use plugbay_tests::built;

const POSIX: &str = "libplugbay_plugin_posix.so";

#[test]
fn a_test_checks_a_plugin_without_loading_it() {
    let report = Check::new(built(POSIX)).case("filesystem/file/read").run().unwrap();

    assert!(report.passed(), "{report}");
    assert_eq!(report.name, "posix");
    let case = report.cases.iter().find(|case| case.name == "filesystem/file/read/at-the-end");
    assert!(matches!(case.unwrap().outcome, Outcome::Passed));
    assert!(!fs::read_to_string("/proc/self/maps").unwrap().contains(POSIX));
}

#[test]
fn a_file_that_is_no_plugin_is_a_failure_in_the_report() {
    let report = Check::new(concat!(env!("CARGO_MANIFEST_DIR"), "/Cargo.toml")).run().unwrap();

    assert!(!report.passed());
    let [(name, failure)] = report.failures().collect::<Vec<_>>()[..] else { panic!("{report}") };
    assert_eq!(name, "plugin/load");
    assert!(failure.happened.contains("not a shared library"), "{report}");
}

#[test]
fn a_check_that_is_cancelled_half_way_leaves_nothing() {
    let (root, flag) = (tempfile::tempdir().unwrap(), Cancellation::default());
    let entries = || fs::read_dir(root.path()).unwrap().count();
    let check = Check::new(built(POSIX)).root(root.path()).cancellation(flag.clone());

    let ended = check.run_with_progress(|done, _| {
        if done == 5 {
            assert_eq!(entries(), 1);
            flag.cancel();
        }
    });

    assert_eq!(ended.unwrap_err().code(), Code::Cancelled);
    assert_eq!(entries(), 0);
}
