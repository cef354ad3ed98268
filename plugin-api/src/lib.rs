//! Write a Plugbay plugin in safe Rust.
//!
//! A plugin is a `cdylib` that describes itself with a [`Plugin`], registers devices, kernels, ops
//! or filesystems, and calls [`export_plugin!`] once. A device may also be a [`compiler`]. This one adds a device that can run `Neg`:
//!
//! ```
//! use plugbay_api::device::DeviceInfo;
//! use plugbay_api::kernel::KernelSpec;
//! use plugbay_api::{DType, Plugin, Registrar, Result};
//!
//! fn register(registrar: &mut Registrar) -> Result<()> {
//!     let toy = registrar.host_device("toy", |_| Ok(vec![DeviceInfo::new("A toy")]))?;
//!     registrar.kernel(&toy, KernelSpec::new("Neg", &[DType::F32]), |call| {
//!         let input = call.input(0)?.values::<f32>()?;
//!         for (y, x) in call.output(0)?.values::<f32>()?.iter_mut().zip(input) {
//!             *y = -x;
//!         }
//!         Ok(())
//!     })
//! }
//!
//! plugbay_api::export_plugin!(Plugin::new("toy", "1.0", register));
//! ```
//!
//! A panic in any callback is caught inside the plugin and reaches the host as an error, so do not
//! build with `panic = "abort"`. [`raw`] is the C ABI underneath.

#[doc(hidden)]
pub mod boundary;
pub mod compiler;
mod connector;
pub mod device;
mod dtype;
mod error;
pub mod fs;
mod host;
pub mod kernel;
mod plugin;
pub mod raw;

pub use dtype::{DType, Element};
pub use error::{Code, Error, Result};
pub use host::{Context, Host, HostFile, Level};
pub use plugin::{Plugin, Registrar};
