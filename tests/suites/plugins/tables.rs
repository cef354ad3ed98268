//! Tables from older, newer and wrong builds.

use plugbay::{Array, Code};
use plugbay_tests::isolated;

use crate::rig::*;

#[test]
fn shorter_and_longer_tables_work_with_no_read_past_their_size() {
    let folder = scratch();
    for longer in ["0", "1"] {
        let library = c::fixture("resized.c").define("LONGER", longer).write(&folder, longer);
        let runtime = isolated().plugin(library).build().unwrap();
        assert_computes(&runtime.device("resized:0").unwrap());
        assert_eq!(content(&runtime, "resized").unwrap(), "untagged");

        let cpu = runtime.device("cpu").unwrap();
        let input = cpu.upload(&Array::scalar(0i64)).unwrap();
        let value = |attributes| cpu.call("test.resized.Value", &[&input], attributes);
        assert_eq!(value(&[]).unwrap().to_array().unwrap(), Array::scalar(7i64));
        let negative = [("value", (-1).into())];
        assert_eq!(failure(value(&negative), &["the value is negative"]).code(), Code::OutOfRange);
    }
}

#[test]
fn a_blocking_device_with_only_the_required_slots_runs_ops_by_fallback() {
    let folder = scratch();
    let runtime = isolated().plugin(c::minimal("bare", "").write(&folder, "bare")).build().unwrap();
    let device = runtime.device("bare").unwrap();
    assert_computes(&device);
    assert_eq!(device.fallbacks(), 1);
    assert_eq!(device.memory().unwrap().free, None);

    let other = device.new_stream().unwrap();
    let matrix = device.upload(&Array::new(&[2, 3], [1f32, 2., 3., 4., 5., 6.]).unwrap()).unwrap();
    let turned = other.call("Transpose", &[&matrix], &[]).unwrap();
    assert_eq!(floats(&turned), [1., 4., 2., 5., 3., 6.]);
    assert!(floats(&vector(&device, &[])).is_empty());
    other.synchronize().unwrap();
}

#[track_caller]
fn assert_refused(build: c::Build, parts: &[&str]) {
    let folder = scratch();
    let error = failure(isolated().plugin(build.write(&folder, "libwrong.so")).build(), parts);
    assert_mentions(error, &["libwrong.so"]);
}

#[track_caller]
fn assert_spoils(code: &str, parts: &[&str]) {
    assert_refused(c::minimal("wrong", "").define("SPOIL", code), parts);
}

#[test]
fn a_null_required_slot_is_refused_by_name() {
    for slot in ["list", "open", "allocate", "deallocate", "write", "read"] {
        assert_spoils(&format!("kind.{slot} = NULL"), &[&format!("PlugbayDeviceKind.{slot} is")]);
    }
    for slot in ["stat", "open_reader", "read"] {
        assert_spoils(&format!("files.{slot} = NULL"), &[&format!("PlugbayFilesystem.{slot} is")]);
    }
}

#[test]
fn a_table_that_ends_before_a_required_slot_is_refused_by_name() {
    let cut = "kind.struct_size = offsetof(PlugbayDeviceKind, read)";
    assert_spoils(cut, &["PlugbayDeviceKind.read"]);
    assert_spoils("kind.struct_size = 0", &["PlugbayDeviceKind.struct_size", "sizeof"]);
}

#[test]
fn a_slot_that_another_slot_or_a_capability_needs_is_required() {
    let streams = "memset(&kind.stream_create, 1, sizeof kind.stream_create)";
    assert_spoils(streams, &["stream_destroy", "stream_create"]);
    assert_spoils("kind.pinned_allocate = allocate", &["pinned_deallocate"]);
    assert_spoils("files.capabilities = PLUGBAY_FS_LIST", &["PlugbayFilesystem.list"]);
}

#[test]
fn a_name_that_users_could_not_type_is_refused() {
    assert_spoils(r#"kind.name = plugbay_str("gpu:0")"#, &["gpu:0", "lower-case"]);
    assert_spoils(r#"plugin.name = plugbay_str("my.plugin")"#, &["my.plugin", "lower-case"]);
}

#[test]
fn another_major_version_is_refused_naming_both() {
    let build = c::minimal("wrong", "").edit_header("ABI_MAJOR 1", "ABI_MAJOR 2");
    assert_refused(build, &["built for ABI 2.", "host has ABI 1."]);
}

#[test]
fn a_plugin_that_needs_a_newer_host_is_refused_naming_both_versions() {
    assert_spoils("plugin.minimum_host_minor = 999", &["needs ABI 1.999", "host has ABI 1."]);
}

#[test]
fn a_build_with_swapped_fields_is_refused_naming_one() {
    let build = c::minimal("wrong", "")
        .edit_header("uint64_t total_memory;", "uint64_t  alignment;")
        .edit_header("uint64_t alignment;", "uint64_t total_memory;");
    assert_refused(build, &["another layout", "PlugbayDeviceInfo.total_memory"]);
}
