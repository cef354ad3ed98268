//! Holds `f32` weights in 16 bits where that changes none of them, and widens them in registers.
//!
//! That is so for a 16-bit model, whose arithmetic the host widens, and for a `float32` export of a
//! 16-bit checkpoint.

use std::array::from_fn;

use crate::simd::Simd;
use crate::vector::Floats;

/// The difference between the exponent biases of `f32` and `f16`, in an `f32`'s place.
const REBIAS: u32 = 112 << 23;
const INFINITY: u32 = f32::INFINITY.to_bits();
const HALF_INFINITY: u32 = 0x7c00;
/// A number whose last place is that of a subnormal `f16`.
const SUBNORMAL_ALIGNER: f32 = 0.5;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Format {
    F32,
    F16,
    BF16,
}

impl Format {
    /// The smallest that holds all these values exactly.
    pub fn narrowest(simd: Simd, values: &[f32]) -> Self {
        simd.run(
            #[inline(always)]
            |_| {
                let (mut low_bits, mut changed_bits) = (0, 0);
                for part in values.chunks(1024) {
                    for &x in part {
                        low_bits |= x.to_bits() << 16;
                        changed_bits |= x.to_bits() ^ from_half(to_half(x)).to_bits();
                    }
                    if low_bits != 0 && changed_bits != 0 {
                        return Self::F32;
                    }
                }
                if low_bits == 0 { Self::BF16 } else { Self::F16 }
            },
        )
    }

    /// The bytes of one value.
    #[inline(always)]
    pub fn size(self) -> usize {
        if self == Self::F32 { 4 } else { 2 }
    }

    /// Writes values that the format holds exactly.
    #[inline(always)]
    pub fn store(self, values: &[f32], target: &mut [u8]) {
        if self == Self::F32 {
            return target.copy_from_slice(bytemuck::cast_slice(values));
        }
        for (target, &x) in target.as_chunks_mut().0.iter_mut().zip(values) {
            let bits = if self == Self::F16 { to_half(x) } else { x.to_bits() >> 16 };
            *target = (bits as u16).to_ne_bytes();
        }
    }

    /// Reads vector `index` of some values.
    ///
    /// # Safety
    /// The CPU has `V`'s level. The vector is in bounds, and `first` is aligned for one value.
    #[inline(always)]
    pub unsafe fn load<V: Widens>(self, first: *const u8, index: usize) -> V {
        // SAFETY: the caller's promise.
        unsafe {
            match self {
                Self::F32 => V::load(first.cast::<f32>().add(index * V::LANES)),
                Self::F16 => V::load_f16(first.cast::<u16>().add(index * V::LANES)),
                Self::BF16 => V::load_bf16(first.cast::<u16>().add(index * V::LANES)),
            }
        }
    }
}

/// The bits of the `f16` that equals `x`, if one does. Unlike `half`'s conversions, this and its
/// inverse vectorise at every level.
#[inline(always)]
fn to_half(x: f32) -> u32 {
    let size = x.abs().to_bits();
    let bits = if size >= INFINITY {
        HALF_INFINITY | ((size >> 13) & 0x3ff)
    } else if size >= REBIAS + (1 << 23) {
        ((size - REBIAS) >> 13).min(HALF_INFINITY)
    } else {
        (x.abs() + SUBNORMAL_ALIGNER).to_bits() - SUBNORMAL_ALIGNER.to_bits()
    };
    bits | ((x.to_bits() >> 16) & 0x8000)
}

#[inline(always)]
fn from_half(half: u32) -> f32 {
    let size = half & 0x7fff;
    let bits = if size >= HALF_INFINITY {
        INFINITY | (size << 13)
    } else if size >= 0x400 {
        (size << 13) + REBIAS
    } else {
        (f32::from_bits(SUBNORMAL_ALIGNER.to_bits() + size) - SUBNORMAL_ALIGNER).to_bits()
    };
    f32::from_bits(bits | ((half & 0x8000) << 16))
}

/// A vector of `f32` that can be read from `LANES` narrower numbers.
pub trait Widens: Floats {
    unsafe fn load_f16(from: *const u16) -> Self;
    unsafe fn load_bf16(from: *const u16) -> Self;
    unsafe fn load_u8(from: *const u8) -> Self;
}

/// Defines the methods of [`Widens`], each by one expression.
macro_rules! loads {
    ($from:ident: $($name:ident($type:ty) = $body:expr;)*) => {$(
        #[inline(always)]
        unsafe fn $name($from: *const $type) -> Self {
            // SAFETY: the caller promises the level, and that the numbers are in bounds.
            unsafe { $body }
        }
    )*};
}

impl<const LANES: usize> Widens for [f32; LANES] {
    loads! { from:
        load_f16(u16) = from_fn(|lane| from_half((*from.add(lane)).into()));
        load_bf16(u16) = from_fn(|lane| f32::from_bits(u32::from(*from.add(lane)) << 16));
        load_u8(u8) = from_fn(|lane| (*from.add(lane)).into());
    }
}

#[cfg(target_arch = "x86_64")]
mod x86 {
    use std::arch::x86_64::*;

    use super::Widens;

    impl Widens for __m256 {
        loads! { from:
            load_f16(u16) = _mm256_cvtph_ps(_mm_loadu_si128(from.cast()));
            load_bf16(u16) = {
                let words = _mm256_cvtepu16_epi32(_mm_loadu_si128(from.cast()));
                _mm256_castsi256_ps(_mm256_slli_epi32::<16>(words))
            };
            load_u8(u8) = _mm256_cvtepi32_ps(_mm256_cvtepu8_epi32(_mm_loadl_epi64(from.cast())));
        }
    }

    impl Widens for __m512 {
        loads! { from:
            load_f16(u16) = _mm512_cvtph_ps(_mm256_loadu_si256(from.cast()));
            load_bf16(u16) = {
                let words = _mm512_cvtepu16_epi32(_mm256_loadu_si256(from.cast()));
                _mm512_castsi512_ps(_mm512_slli_epi32::<16>(words))
            };
            load_u8(u8) = _mm512_cvtepi32_ps(_mm512_cvtepu8_epi32(_mm_loadu_si128(from.cast())));
        }
    }
}

#[cfg(test)]
mod tests {
    use half::{bf16, f16};

    use super::*;
    use crate::testing::machines;
    use crate::vector::{Vector, with_floats};

    fn every(convert: fn(u16) -> f32) -> Vec<f32> {
        (0..=u16::MAX).map(convert).collect()
    }

    #[test]
    fn every_16_bit_value_is_kept_in_16_bits_and_read_back() {
        let halves = every(|bits| f16::from_bits(bits).to_f32());
        let brains = every(|bits| bf16::from_bits(bits).to_f32());
        for (format, values) in [(Format::F16, halves), (Format::BF16, brains)] {
            let mut stored = vec![0_u16; values.len()];
            format.store(&values, bytemuck::cast_slice_mut(&mut stored));
            for simd in machines().map(|machine| machine.simd) {
                assert_eq!(Format::narrowest(simd, &values), format);
                let mut read = vec![0.0_f32; values.len()];
                with_floats!(simd, V => {
                    for (index, read) in read.chunks_mut(V::LANES).enumerate() {
                        format.load::<V>(stored.as_ptr().cast(), index).store(read.as_mut_ptr());
                    }
                });
                assert!(read.iter().zip(&values).all(|(a, b)| a.to_bits() == b.to_bits()));
            }
        }
    }

    #[test]
    fn one_value_that_16_bits_would_change_keeps_them_all_in_32() {
        let only_in_f16 = 1.0 + 2.0_f32.powi(-10);
        let strays = [1.0 + 2.0_f32.powi(-11), 65536.0, 3.0 * 2.0_f32.powi(-25), 1e-40, f32::MAX];
        for stray in strays {
            let mut values = vec![only_in_f16; 3000];
            values[2999] = stray;
            assert_eq!(Format::narrowest(Simd::best(), &values), Format::F32, "{stray:e}");
        }
    }
}
