//! Plugbay's cpu plugin: the `cpu` device and its kernels.
//!
//! The SIMD level is chosen when the plugin loads, and the option `cpu.simd` caps it. Threads come
//! only from the host's pool, so the plugin obeys the host's thread count and survives a fork.
//!
//! Each kernel module has a `register` function, a thin layer that unpacks the call, and routines
//! over plain slices that do the work and are tested without a host.

mod activation;
mod arg_extreme;
mod arg_pool;
mod attention;
mod byte_pool;
mod cast;
mod conv;
mod conv_transpose;
mod copy;
mod determinant;
mod device;
mod dft;
mod disjoint;
mod elementary;
mod elementwise;
mod fold;
mod gather;
mod indexing;
mod kernels;
mod layer_norm;
mod machine;
mod math;
mod matmul;
mod non_zero;
mod norms;
mod number;
mod overlap;
mod pad;
mod pool;
mod quantized;
mod random;
mod range;
mod recurrent;
mod reduce;
mod resize;
mod room;
mod rotary;
mod sampling;
mod scan;
mod simd;
mod softmax;
mod sort;
mod strided;
mod suppression;
#[cfg(test)]
mod testing;
mod transpose;
mod vector;
mod weights;
mod window;
mod workspace;

use plugbay_api::{Plugin, Registrar, Result};

use crate::kernels::Kernels;
use crate::simd::Simd;

/// The plugin, for linking in or exporting.
pub const PLUGIN: Plugin = Plugin::new("cpu", env!("CARGO_PKG_VERSION"), register)
    .description("Runs ops on the CPU, with SIMD chosen at run time")
    .fork_safe();

fn register(registrar: &mut Registrar) -> Result<()> {
    registrar
        .option("simd", "The SIMD level: avx512, avx2 or portable. Default: the CPU's best")?;
    let simd = registrar.host().option("simd")?.unwrap_or_else(Simd::best);
    let kind = registrar.host_device("cpu", move |_| Ok(vec![device::describe(simd)]))?;
    let kernels = &mut Kernels { registrar, kind, simd };
    arg_extreme::register(kernels)?;
    arg_pool::register(kernels)?;
    attention::register(kernels)?;
    cast::register(kernels)?;
    conv::register(kernels)?;
    conv_transpose::register(kernels)?;
    copy::register(kernels)?;
    determinant::register(kernels)?;
    dft::register(kernels)?;
    elementwise::register(kernels)?;
    gather::register(kernels)?;
    indexing::register(kernels)?;
    layer_norm::register(kernels)?;
    matmul::register(kernels)?;
    non_zero::register(kernels)?;
    norms::register(kernels)?;
    overlap::register(kernels)?;
    pad::register(kernels)?;
    pool::register(kernels)?;
    quantized::register(kernels)?;
    random::register(kernels)?;
    range::register(kernels)?;
    recurrent::register(kernels)?;
    reduce::register(kernels)?;
    resize::register(kernels)?;
    rotary::register(kernels)?;
    sampling::register(kernels)?;
    scan::register(kernels)?;
    sort::register(kernels)?;
    suppression::register(kernels)?;
    softmax::register(kernels)
}
