//! The devices and tensors that users hold, and one op on them now.
//!
//! An op is compiled as a model's node is, and cached. On its way to the device it passes through
//! the thread's [`Scope`] of tapes and traces, and through any [`Wrapper`]. An [`Interpreter`] sends
//! a whole program that way, op by op.

mod call;
mod control;
mod device;
mod expansion;
mod intercept;
mod interpreter;
mod methods;
mod placement;
mod route_cache;
mod spare;
mod tensor;
mod thread;
mod wrapper;

pub use device::Device;
pub(crate) use device::Tenancy;
pub(crate) use intercept::{GradientEdge, Interceptor, Operation, Origin, Scope};
pub(crate) use interpreter::{Annotation, Interpreter};
pub use methods::Operand;
pub use placement::Placement;
use placement::device_for;
pub use tensor::Tensor;
pub(crate) use tensor::Tensors;
pub(crate) use thread::{Inheritance, Moment, Settings};
pub use wrapper::{Call, Wrapper};
