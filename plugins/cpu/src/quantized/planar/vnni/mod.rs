//! With AVX-512 VNNI, where a lane adds four products of bytes.

mod depthwise;
mod pointwise;

use std::arch::x86_64::*;

use super::Planar;
use crate::quantized::runs::Steps;

/// The bytes in a vector.
const CHUNK: usize = 64;

#[inline(always)]
fn first(count: usize) -> __mmask64 {
    if count < CHUNK { (1 << count) - 1 } else { !0 }
}

/// Up to a vector of bytes, and then zeros.
#[inline]
#[target_feature(enable = "avx512bw")]
fn load(bytes: &[u8]) -> __m512i {
    // SAFETY: the mask keeps to the slice.
    unsafe { _mm512_maskz_loadu_epi8(first(bytes.len()), bytes.as_ptr().cast()) }
}

/// Writes as much of a vector as fits.
#[inline]
#[target_feature(enable = "avx512bw")]
fn store(bytes: &mut [u8], vector: __m512i) {
    // SAFETY: the mask keeps to the slice.
    unsafe { _mm512_mask_storeu_epi8(bytes.as_mut_ptr().cast(), first(bytes.len()), vector) }
}

/// Rounds as [`Run::bytes`](crate::quantized::runs::Run::bytes) does. Each 16 bytes of the result have four from
/// each vector in turn. Where there are fewer than four vectors, the last is repeated.
#[inline]
#[target_feature(enable = "avx512bw")]
fn requantize<const N: usize>(mut sums: [__m512i; N], factor: f32, steps: Steps) -> __m512i {
    for sum in &mut sums {
        let scaled = _mm512_mul_ps(_mm512_cvtepi32_ps(*sum), _mm512_set1_ps(factor));
        *sum = _mm512_cvtps_epi32(scaled);
    }
    let words = |at: usize| {
        let words = _mm512_packs_epi32(sums[at.min(N - 1)], sums[(at + 1).min(N - 1)]);
        _mm512_adds_epi16(words, _mm512_set1_epi16(steps.zero.into()))
    };
    _mm512_xor_si512(_mm512_packus_epi16(words(0), words(2)), _mm512_set1_epi8(steps.flip as i8))
}
