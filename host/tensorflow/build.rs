//! Builds the stand-in for TensorFlow's library, which the crate embeds.

use std::env;
use std::path::PathBuf;

const SOURCE: &str = "src/import/stand_in.c";
const PLACEHOLDERS: &str = include_str!("src/import/placeholders.txt");

fn main() {
    println!("cargo::rerun-if-changed={SOURCE}");
    let out = PathBuf::from(env::var_os("OUT_DIR").expect("cargo sets it"));
    let mut compiler = cc::Build::new().warnings_into_errors(true).get_compiler().to_command();
    let definitions = Vec::from_iter(PLACEHOLDERS.lines().map(|it| format!("NEVER_CALLED({it})")));
    compiler.arg(format!("-DPLACEHOLDERS={}", definitions.join(" ")));
    compiler.args(["-Wall", "-Wextra", "-shared", "-pthread", "-s", SOURCE]);
    compiler.args(["-Wl,-soname,libtensorflow_framework.so.2", "-o"]).arg(out.join("stand_in.so"));
    let status = compiler.status().expect("a C compiler is needed, as it is for linking");
    assert!(status.success(), "{compiler:?} failed");
}
