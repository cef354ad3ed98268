//! The ops on quantised operands, other than `MatMulInteger`, and the rounding that they share.

mod convolution;
mod linear;
mod packed;
mod product;

use plugbay_api::{DType, Result};

use crate::kernels::{Input, Kernels, Node};
use crate::math::nearest_integer;

const BYTES: &[DType] = &[DType::U8, DType::I8];

pub fn register(kernels: &mut Kernels) -> Result<()> {
    convolution::register(kernels)?;
    linear::register(kernels)?;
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

/// Turns the sums of a QLinear op into its result.
struct Requantizer {
    /// For each filter or column.
    factors: Vec<f32>,
    zero: i32,
    range: [i32; 2],
}

impl Requantizer {
    fn new(node: &Node, filters: usize) -> Result<Self> {
        let [x, w, y] = [1, 4, 6].map(|index| node.input(index)?.values::<f32>());
        let (x, y, zero) = (x?[0], y?[0], node.input(7)?);
        let least = -i32::from(flip(zero));
        Ok(Self {
            factors: w?.iter().cycle().take(filters).map(|w| x * w / y).collect(),
            zero: i32::from(bytes(zero)?[0] ^ flip(zero)) + least,
            range: [least, least + 255],
        })
    }

    /// Writes the bits of the results of some sums, each with its factor.
    #[inline(always)]
    fn apply(&self, sums: impl Iterator<Item = (i32, f32)>, y: &mut [u8]) {
        // The compiler cannot tell that writing bytes leaves these alone.
        let Self { zero, range, .. } = *self;
        for (y, (sum, factor)) in y.iter_mut().zip(sums) {
            *y = quantize(sum as f32 * factor, zero, range) as u8;
        }
    }
}
