//! Generates the protocol's messages from `plugbay.proto`, with no `protoc`.

fn main() -> Result<(), Box<dyn std::error::Error>> {
    println!("cargo::rerun-if-changed=plugbay.proto");
    let files = protox::compile(["plugbay.proto"], ["."])?;
    let mut config = prost_build::Config::new();
    Ok(config.bytes([".plugbay.v1.Request.data", ".plugbay.v1.Reply.data"]).compile_fds(files)?)
}
