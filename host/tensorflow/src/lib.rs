//! Filesystem plugins across the border with TensorFlow, in both directions.
//!
//! [`Loader`] lets a runtime load TensorFlow's filesystem plugins, with no TensorFlow installed:
//!
//! ```no_run
//! let runtime = plugbay::Runtime::builder()
//!     .foreign_loader(plugbay_tensorflow::Loader)
//!     .plugin("libtensorflow_io_plugins.so")
//!     .build()?;
//! # Ok::<(), plugbay::Error>(())
//! ```
//!
//! The other direction is reached through `plugbay.tensorflow` in Python, or by giving TensorFlow
//! `libplugbay_tensorflow_export.so`.

mod abi;
#[doc(hidden)]
pub mod export;
mod framework;
mod import;

pub use import::Loader;
