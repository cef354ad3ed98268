//! The proxy: devices, ops and filesystems that stand for those of another Plugbay host.
//!
//! It is the client's side of `plugbay.proto`, over any [`Transport`], and it reaches its own host
//! only through the plugin ABI. The runtime uses it for a plugin in a child process, and the plugin
//! `grpc` for another machine.
//!
//! A model crosses whole, and the other host plans it. An eager op crosses as it stands, and is not
//! waited for. So that host checks all that it runs, as it would for any user.

mod arguments;
mod connection;
mod device;
mod files;
mod kernels;
mod ops;
mod plans;
pub mod protocol;
mod register;
mod session;
pub mod tokens;

pub use connection::{Connection, Replies, Transport};
pub use files::{ProxyFile, ProxyFilesystem};
pub use register::{Peer, describe, register_address, register_plugin};
