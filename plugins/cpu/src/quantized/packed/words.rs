//! Vectors of 32-bit words of codes, for each SIMD level.

use std::array::from_fn;

use crate::matmul::Widens;
use crate::vector::Vector;

pub trait Words: Vector<Element = i32> {
    /// The vector of `f32` with as many lanes.
    type Floats: Widens;

    fn and(self, other: Self) -> Self;
    /// With zeros coming in.
    fn shift_right(self, bits: u32) -> Self;
    fn to_floats(self) -> Self::Floats;
    /// Adds to each lane's sums the products of its four bytes, which are under 16, and the four
    /// signed bytes of `factors`. Sums start as 0, and hold 8 such steps with factors from -127 to 127.
    fn add_byte_products(self, factors: Self, sums: Self) -> Self;
    /// The lanes' totals of such sums.
    fn totals(self) -> Self;
}

impl<const LANES: usize> Words for [i32; LANES] {
    type Floats = [f32; LANES];

    #[inline(always)]
    fn and(self, other: Self) -> Self {
        from_fn(|lane| self[lane] & other[lane])
    }

    #[inline(always)]
    fn shift_right(self, bits: u32) -> Self {
        from_fn(|lane| (self[lane] as u32 >> bits) as i32)
    }

    #[inline(always)]
    fn to_floats(self) -> Self::Floats {
        from_fn(|lane| self[lane] as f32)
    }

    #[inline(always)]
    fn add_byte_products(self, factors: Self, sums: Self) -> Self {
        from_fn(|lane| {
            let pairs = self[lane].to_le_bytes().into_iter().zip(factors[lane].to_le_bytes());
            pairs.fold(sums[lane], |sum, (a, b)| sum + i32::from(a) * i32::from(b as i8))
        })
    }

    #[inline(always)]
    fn totals(self) -> Self {
        self
    }
}

#[cfg(target_arch = "x86_64")]
mod x86 {
    use std::arch::x86_64::*;

    use super::Words;
    use crate::vector::x86::Vnni;

    /// Defines methods that are one expression of intrinsics.
    macro_rules! intrinsics {
        ($($name:ident $arguments:tt -> $type:ty = $body:expr;)*) => {$(
            #[inline(always)]
            fn $name $arguments -> $type {
                // SAFETY: a vector exists only if the CPU has its level.
                unsafe { $body }
            }
        )*};
    }

    /// A lane's sums are two of 16 bits, and 8 steps take each to no more than 16 × 15 × 127.
    impl Words for __m256i {
        type Floats = __m256;

        intrinsics! {
            and(self, other: Self) -> Self = _mm256_and_si256(self, other);
            shift_right(self, bits: u32) -> Self =
                _mm256_srl_epi32(self, _mm_cvtsi32_si128(bits as i32));
            to_floats(self) -> __m256 = _mm256_cvtepi32_ps(self);
            add_byte_products(self, factors: Self, sums: Self) -> Self =
                _mm256_add_epi16(sums, _mm256_maddubs_epi16(self, factors));
            totals(self) -> Self = _mm256_madd_epi16(self, _mm256_set1_epi16(1));
        }
    }

    impl Words for __m512i {
        type Floats = __m512;

        intrinsics! {
            and(self, other: Self) -> Self = _mm512_and_si512(self, other);
            shift_right(self, bits: u32) -> Self =
                _mm512_srl_epi32(self, _mm_cvtsi32_si128(bits as i32));
            to_floats(self) -> __m512 = _mm512_cvtepi32_ps(self);
            add_byte_products(self, factors: Self, sums: Self) -> Self =
                _mm512_add_epi16(sums, _mm512_maddubs_epi16(self, factors));
            totals(self) -> Self = _mm512_madd_epi16(self, _mm512_set1_epi16(1));
        }
    }

    impl Words for Vnni {
        type Floats = __m512;

        intrinsics! {
            and(self, other: Self) -> Self = Self(_mm512_and_si512(self.0, other.0));
            shift_right(self, bits: u32) -> Self =
                Self(_mm512_srl_epi32(self.0, _mm_cvtsi32_si128(bits as i32)));
            to_floats(self) -> __m512 = _mm512_cvtepi32_ps(self.0);
            add_byte_products(self, factors: Self, sums: Self) -> Self =
                Self(_mm512_dpbusd_epi32(sums.0, self.0, factors.0));
        }

        #[inline(always)]
        fn totals(self) -> Self {
            self
        }
    }
}
