//! `plugbay.h` and its manual are all that a C or C++ author needs.

use std::fs;

use plugbay::DType;
use plugbay_api::raw::FIELDS;
use plugbay_tests::isolated;

use crate::rig::{assert_computes, c, report, scratch};

#[test]
fn the_header_and_its_macros_work_in_strict_c_and_cxx() {
    let folder = scratch();
    // SAFETY: the names are static.
    let last_field = unsafe { FIELDS.last().unwrap().name.text() };
    for standard in ["c99", "c17", "c++11", "c++20"] {
        let build = c::fixture("conveniences.c").standard(standard);
        let flags = ["-fvisibility=hidden", "-Wconversion", "-Wshadow", "-Wl,--no-undefined"];
        let library = flags.into_iter().fold(build, c::Build::argument).write(&folder, standard);
        // Loading compares every offset and size that this compiler chose with rustc's.
        let info = report(&isolated().plugin(library).build().unwrap(), standard);
        assert_eq!((&*info.name, &*info.version), ("conveniences", ""));
        assert_eq!(info.description, last_field);
        assert_eq!(info.kernels[0].dtypes, DType::ALL);
    }
}

#[test]
fn the_manuals_plugin_compiles_loads_and_computes() {
    let manual = fs::read_to_string(c::repository("docs/abi.md")).unwrap();
    let code = manual.split_once("```c\n").unwrap().1.split_once("```").unwrap().0;
    let folder = scratch();
    let source = folder.path().join("toy.c");
    fs::write(&source, code).unwrap();
    let library = c::fixture(source).write(&folder, "libtoy.so");
    let device = isolated().plugin(library).build().unwrap().device("toy:0").unwrap();
    assert_computes(&device);
}
