//! The C ABI. `include/plugbay.h` is generated from this module, comments included, and its
//! opening comment gives the rules that hold for every struct and slot.
//!
//! Later versions append fields, so end a struct's literal with `..Growable::EMPTY`, and a pattern
//! with `..`. Source that names every field would stop compiling; its binary would still load.

mod base;
mod compiler;
mod cuda;
mod device;
mod fields;
mod filesystem;
mod growth;
mod host;
mod kernel;
mod recorder;
mod remote;

pub use base::*;
pub use compiler::*;
pub use cuda::*;
pub use device::*;
pub use fields::FIELDS;
pub use filesystem::*;
pub use growth::{Growable, array};
pub use host::*;
pub use kernel::*;
pub use recorder::*;
pub use remote::*;
