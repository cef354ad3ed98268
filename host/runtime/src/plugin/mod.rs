//! Finding, loading and registering plugins, and the services that the host gives them.

pub(crate) mod activity;
mod cancellation;
pub(crate) mod cancellation_scope;
mod code;
mod discovery;
mod foreign;
mod fork;
mod host_table;
mod library;
mod offer;
mod pool;
mod registration;
mod registry;
mod report;
pub(crate) mod secrets;

pub use cancellation::Cancellation;
pub(crate) use cancellation_scope::{cancellation, check_cancellation};
pub(crate) use discovery::{discover, load_packaged, own_folder, user_folder};
pub use foreign::{ForeignLibrary, ForeignLoader, ForeignPlugin};
pub(crate) use fork::{Generation, PerProcess};
pub(crate) use host_table::{HostTable, OpenUri, ReadAt, status};
pub(crate) use library::Init;
pub(crate) use offer::{
    Connector, CustomOp, Declared, DeviceKind, Kernel, Offer, Options, Plugin, Scheme,
    canonical_domain,
};
pub(crate) use pool::Pool;
pub(crate) use registry::{Isolation, Owners, Registry};
pub use report::{KernelInfo, OptionInfo, PluginInfo, PluginSource, PluginStatus, SchemeInfo};
