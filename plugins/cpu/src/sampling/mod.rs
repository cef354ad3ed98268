//! The ops that read an image between its pixels: `GridSample`, `RoiAlign` and `DeformConv`.

mod deformable;
mod grid;
mod regions;
mod taps;

use plugbay_api::{DType, Result};

use crate::kernels::{Kernels, Spec};

pub fn register(kernels: &mut Kernels) -> Result<()> {
    kernels.add(Spec::new("GridSample", &[DType::F32]), grid::sample)?;
    kernels.add(Spec::new("RoiAlign", &[DType::F32]), regions::align)?;
    kernels.add(Spec::new("DeformConv", &[DType::F32]), deformable::convolve)
}
