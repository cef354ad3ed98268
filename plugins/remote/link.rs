//! The build script of the network plugins. It hides the C functions that their dependencies export.

fn main() {
    println!("cargo::rustc-link-arg-cdylib=-Wl,--exclude-libs,ALL");
}
