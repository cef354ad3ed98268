//! A plugin host for compute devices and filesystems.
//!
//! A [`Runtime`] loads plugins. Every file is then read through a filesystem plugin, and every op
//! runs through a device plugin's kernel.
//!
//! ```
//! use plugbay::{Array, Model, PlanOptions, Runtime, formats};
//!
//! # std::env::set_current_dir(concat!(env!("CARGO_MANIFEST_DIR"), "/../..")).unwrap();
//! let runtime = Runtime::new()?;
//! let cpu = runtime.device("cpu:0")?;
//!
//! // One op.
//! let x = cpu.upload(&Array::vector([1.0_f32, 2.0]))?;
//! assert_eq!(cpu.call("Add", &[&x, &x], &[])?.to_array()?.to_vec::<f32>()?, [2.0, 4.0]);
//!
//! // A model.
//! let plan = Model::load(&runtime, "examples/digits/model.onnx")?.plan(&cpu, &PlanOptions::default())?;
//! let (_, images) = &formats::read_tensors(runtime.files(), "examples/digits/images.npy")?[0];
//! let outputs = plan.run(&[("images", cpu.upload(images)?)])?;
//! assert_eq!(outputs[0].1.shape(), [10]);
//! # Ok::<(), plugbay::Error>(())
//! ```

mod autodiff;
mod child;
mod device;
mod devices;
mod eager;
mod executor;
mod function;
mod ir;
mod isolation;
mod kernels;
mod model;
mod ops;
mod planner;
mod plugin;
mod runtime;
mod spelling;
mod tensor;

pub mod checkpoint;
pub mod dlpack;
#[doc(hidden)]
pub mod escape;
pub mod formats;
pub mod fs;
#[doc(hidden)]
pub mod probe;
#[doc(hidden)]
pub mod serve;
pub mod wrappers;

pub use autodiff::{Tape, custom_gradient};
pub use bytes::Bytes;
pub use device::MemoryUse;
pub use devices::DeviceListing;
pub use eager::{Device, Operand, Placement, Tensor};
pub use function::Function;
pub use half::{bf16, f16};
pub use ir::{Attribute, Dim, ValueInfo};
pub use kernels::{Route, synchronous};
pub use model::Model;
pub use planner::{NodePlan, Plan, PlanOptions, Precision};
pub use plugbay_api::device::DeviceInfo;
pub use plugbay_api::{Code, DType, Error, Result};
pub use plugin::{
    Cancellation, ForeignLibrary, ForeignLoader, ForeignPlugin, KernelInfo, OptionInfo, PluginInfo,
    PluginSource, PluginStatus, SchemeInfo,
};
pub use runtime::{Runtime, RuntimeBuilder};
pub use tensor::{Array, Element};
