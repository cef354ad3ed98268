//! A plugin host for compute devices and filesystems.

mod ir;
mod plugin;
mod runtime;
mod spelling;
mod tensor;

pub mod formats;
pub mod fs;

pub use ir::{Attribute, Dim, ValueInfo};
pub use plugbay_api::{Code, DType, Error, Result};
pub use plugin::{
    Cancellation, KernelInfo, OptionInfo, PluginInfo, PluginSource, PluginStatus, SchemeInfo,
};
pub use runtime::{Runtime, RuntimeBuilder};
pub use tensor::{Array, Element};
