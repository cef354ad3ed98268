//! Names the library, and keeps it loaded: its threads and thread-local values outlive a `dlclose`.

fn main() {
    println!("cargo::rustc-cdylib-link-arg=-Wl,-soname,libplugbay.so.1,-z,nodelete");
}
