//! What the suites and benchmarks share, starting with finding what the build made.

pub mod computations;
pub mod gradients;

use std::path::{Path, PathBuf};

use plugbay::{Runtime, RuntimeBuilder};

/// A file in the target folder, such as `plugbay` or `libplugbay_plugin_cpu.so`.
pub fn built(name: &str) -> PathBuf {
    let this = std::env::current_exe().expect("the test knows its own path");
    let path =
        this.parent().and_then(Path::parent).expect("tests run from the deps folder").join(name);
    assert!(
        path.exists(),
        "{} is missing; run `cargo build --release --workspace` first",
        path.display()
    );
    path
}

/// A runtime with the linked-in plugins, and none from the machine.
pub fn isolated() -> RuntimeBuilder {
    Runtime::builder().discover(false)
}
