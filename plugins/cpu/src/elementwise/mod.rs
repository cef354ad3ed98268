//! Elementwise ops. Each is a loop over contiguous slices, which `operand` feeds from any layout.

mod binary;
mod bitwise;
mod functions;
pub mod operand;
mod piecewise;
mod select;
mod unary;

use plugbay_api::{DType, Result};

use crate::kernels::{Kernels, Spec};

/// The cost of an element, in additions, for a loop that divides or evaluates a polynomial.
const POLYNOMIAL: usize = 4;
/// The same for a loop that calls a scalar function.
const SCALAR_CALL: usize = 32;

pub fn register(kernels: &mut Kernels) -> Result<()> {
    unary::register(kernels)?;
    binary::register(kernels)?;
    bitwise::register(kernels)?;
    functions::register(kernels)?;
    piecewise::register(kernels)?;
    select::register(kernels)
}

/// A kernel that follows strides, and may overwrite any of its inputs.
fn spec(op: &str, dtypes: &[DType], inputs: u32) -> Spec {
    (0..inputs).fold(Spec::new(op, dtypes).strided(), Spec::in_place)
}
