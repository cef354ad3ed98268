//! With AVX2, which multiplies bytes in pairs and adds each pair in 16 bits.

mod depthwise;
mod product;
mod unfold;

use std::arch::x86_64::*;

use bytemuck::cast;

pub use self::depthwise::depthwise;
pub use self::product::{Filters, Repeats, product};
use super::Planar;
use crate::quantized::runs::Steps;
use crate::quantized::tile::add_halves;

/// The sums in a vector.
const LANES: usize = 8;

/// Rounds as [`Run::bytes`](crate::quantized::runs::Run::bytes) does, each vector with its own factor.
/// Each half of the result has four bytes from each vector in turn.
#[inline]
#[target_feature(enable = "avx2")]
fn requantize(mut sums: [__m256i; 4], factors: [f32; 4], steps: Steps) -> __m256i {
    for (sum, factor) in sums.iter_mut().zip(factors) {
        *sum = _mm256_cvtps_epi32(_mm256_mul_ps(_mm256_cvtepi32_ps(*sum), _mm256_set1_ps(factor)));
    }
    let zero = _mm256_set1_epi16(steps.zero.into());
    let words = |at: usize| _mm256_adds_epi16(_mm256_packs_epi32(sums[at], sums[at + 1]), zero);
    _mm256_xor_si256(_mm256_packus_epi16(words(0), words(2)), _mm256_set1_epi8(steps.flip as i8))
}
