//! Options that users give plugins.

use plugbay::Code;
use plugbay_tests::isolated;

use crate::rig::*;

#[test]
fn an_option_reaches_its_plugin_and_no_other() {
    let folder = scratch();
    let [one, two] = ["one", "two"].map(|name| c::minimal(name, "default").write(&folder, name));
    let runtime = isolated().plugin(one).plugin(two).option("one", "content", "a=b, ä").build();
    let runtime = runtime.unwrap();
    assert_eq!(content(&runtime, "one").unwrap(), "a=b, ä");
    assert_eq!(content(&runtime, "two").unwrap(), "default");
}

#[test]
fn an_unknown_option_or_plugin_is_refused_with_the_likely_name() {
    let folder = scratch();
    let library = c::minimal("store", "").write(&folder, "library");
    let with = |plugin, key| isolated().plugin(&library).option(plugin, key, "x").build();
    let error = failure(with("store", "contnet"), &["store", "contnet", "content"]);
    assert_eq!(error.code(), Code::InvalidArgument);
    failure(with("stoer", "content"), &["stoer", "store"]);

    let runtime = isolated().build().unwrap();
    failure(runtime.load_plugin(&library, &[("contnet", "x")]), &["contnet", "content"]);
    failure(content(&runtime, "store"), &["store"]);
}

#[test]
fn a_bad_value_is_refused_by_the_options_name() {
    let runtime = isolated().plugin(queue::library()).option("queue", "memory", "plenty").build();
    failure(runtime, &["plugin queue", "option memory"]);
}

#[test]
fn a_secret_is_never_shown() {
    let folder = scratch();
    let library = c::minimal("store", "").write(&folder, "library");
    let runtime = isolated().build().unwrap();
    let misspelt = failure(runtime.load_plugin(&library, &[("tokne", "hunter2")]), &["tokne"]);
    runtime.load_plugin(&library, &[("token", "hunter2"), ("content", "public")]).unwrap();
    let changed = failure(runtime.load_plugin(&library, &[("token", "hunter3")]), &[]);

    let shown = format!("{:?} {misspelt:?} {changed:?}", runtime.plugins());
    assert!(!shown.contains("hunter"), "{shown}");
    let values: Vec<_> = report(&runtime, library).options.into_iter().map(|o| o.value).collect();
    assert_eq!(values, [None, Some("public".into()), Some("(secret)".into())]);
}

#[test]
fn options_given_with_a_load_hold_and_a_second_load_cannot_change_them() {
    let folder = scratch();
    let library = c::minimal("store", "default").write(&folder, "library");
    let runtime = isolated().build().unwrap();
    for _ in 0..2 {
        assert_eq!(runtime.load_plugin(&library, &[("content", "first")]).unwrap(), "store");
    }
    failure(runtime.load_plugin(&library, &[("content", "second")]), &["other options"]);
    assert_eq!(content(&runtime, "store").unwrap(), "first");
}
