//! The ops on quantised operands, and the rounding that they share.

mod binary;
mod convolution;
mod depthwise;
mod gemm;
mod linear;
mod lstm;
mod packed;
mod panels;
#[cfg(target_arch = "x86_64")]
mod planar;
mod product;
mod runs;
#[cfg(test)]
mod tests;
mod tile;
mod windows;

use plugbay_api::{DType, Result};

use self::gemm::{Block, COLUMNS};
use self::runs::{RUN, Run, Steps, with_runs};
use crate::kernels::{Input, Kernels, Node};
use crate::math::nearest_integer;
use crate::simd::Simd;

const BYTES: &[DType] = &[DType::U8, DType::I8];

pub fn register(kernels: &mut Kernels) -> Result<()> {
    binary::register(kernels)?;
    convolution::register(kernels)?;
    linear::register(kernels)?;
    lstm::register(kernels)?;
    packed::register(kernels)?;
    product::register(kernels)
}

/// Rounds some steps to even, adds the zero point, and keeps the sum within `range`.
#[inline(always)]
fn quantize(steps: f32, zero: i32, range: [i32; 2]) -> i32 {
    nearest_integer(steps, range.map(|end| (end - zero) as f32)) + zero
}

/// What a byte of this input is XORed with, so that it keeps its order and its differences as a `u8`.
fn flip(input: Input<'_>) -> u8 {
    if input.dtype() == DType::I8 { 0x80 } else { 0 }
}

fn bytes<'a>(input: Input<'a>) -> Result<&'a [u8]> {
    input.reinterpret(DType::U8)?.values()
}

/// How the bytes that have this one zero point are read.
fn steps(zero_point: Input) -> Result<Steps> {
    Ok(Steps { flip: flip(zero_point), zero: bytes(zero_point)?[0] ^ flip(zero_point) })
}

/// Turns the sums of a QLinear op into its result.
pub struct Requantizer {
    /// For each filter or column, and then enough for a block to start at any of those.
    factors: Vec<f32>,
    steps: Steps,
}

impl Requantizer {
    fn new(node: &Node, filters: usize) -> Result<Self> {
        let [x, w, y] = [1, 4, 6].map(|index| node.input(index)?.values::<f32>());
        let (x, y) = (x?[0], y?[0]);
        let mut factors: Vec<_> = w?.iter().map(|w| x * w / y).collect();
        factors.resize(filters + COLUMNS, factors[0]);
        Ok(Self { factors, steps: steps(node.input(7)?)? })
    }

    /// Writes the results to the spare memory of a block, whose product starts at this filter.
    fn block(&self, simd: Simd, filter: usize, block: &mut Block) {
        let factors = self.factors[filter + block.columns.start..].as_chunks::<RUN>().0;
        let offsets = &block.offsets.as_chunks::<RUN>().0[..block.columns.len().div_ceil(RUN)];
        let (sums, results, steps) = (&*block.sums, &mut *block.spare, self.steps);
        with_runs!(simd, R => {
            for (sums, results) in sums.iter().zip(results) {
                let runs = sums.as_chunks().0.iter().zip(results.as_chunks_mut().0);
                for ((sums, results), (offsets, factors)) in runs.zip(offsets.iter().zip(factors)) {
                    *results = R::of_sums(sums, offsets).mul(R::load(factors)).bytes(steps);
                }
            }
        });
    }
}
