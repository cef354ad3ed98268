//! What Plugbay's network filesystem plugins share.
//!
//! - [`Runtime`] and [`Engine`] run requests for a blocking caller, with cancellation, retries and
//!   stall timeouts.
//! - [`reader`] turns ranged requests for one version of an object into a fast [`Reader`].
//! - [`upload`] writes objects, so that a retry or an abort loses nothing.
//! - [`directories`] lays directories over a store's flat keys.
//! - [`Access`] keeps an endpoint and its credential together.
//! - [`redact`] keeps secrets out of messages.
//!
//! [`Reader`]: plugbay_api::fs::Reader

mod access;
mod checksum;
pub mod directories;
pub mod discovery;
mod engine;
mod failure;
mod gate;
mod options;
mod reader;
mod request;
mod retry;
pub mod sigpipe;
mod throttle;
pub mod upload;

pub use access::{Access, Role};
pub use checksum::{Algorithm, Checksum, Crc32c};
pub use engine::{Engine, Reservation, Runtime, Task};
pub use failure::{redact, status_error, transport_error};
pub use gate::guarded;
pub use options::Switch;
pub use reader::{Body, FIRST_READ, Opened, Source, reader};
pub use retry::Backoff;
