//! Devices that take whole ops and forward them to other devices, with no code of any plugin's.
//!
//! [`Device::parallel`](crate::Device::parallel) and [`Inspector`] come with Plugbay. Implement
//! [`Wrapper`] for another.

mod comparison;
mod inspector;
mod non_finite;
mod parallel;

pub use self::inspector::{Inspector, Tally};
pub use self::parallel::Reduction;
pub use crate::eager::{Call, Wrapper};
