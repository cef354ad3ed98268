//! Vectors for the loops that must keep their sums in registers, which the compiler cannot be left
//! to arrange. Such a loop is written once over [`Vector`], and each SIMD level supplies a type.

use std::array::from_fn;

use bytemuck::Pod;

use crate::simd::{Fma, with_baseline};

/// The lanes in the widest vector of `f32`. A buffer with this much slack suits every level.
pub const MOST_LANES: usize = 16;

/// A register of elements. Making one is unsafe unless the CPU has the type's level, so holding one
/// is the proof that its instructions may run.
pub trait Vector: Copy {
    type Element: Pod;
    const LANES: usize;
    /// Whether [`Self::mul_add`] is known to be one instruction.
    const IS_FUSED: bool = false;

    /// Runs `body` compiled for the type's level. Mark it `#[inline(always)]`.
    unsafe fn enter<R>(body: impl FnOnce(Fma) -> R) -> R;
    unsafe fn splat(value: Self::Element) -> Self;
    /// Reads `LANES` elements, which need no alignment.
    unsafe fn load(from: *const Self::Element) -> Self;
    fn add(self, other: Self) -> Self;
    /// `self × factor + sum`. An `i32` factor is a pair of `i16`, and both products are added.
    fn mul_add(self, factor: Self, sum: Self) -> Self;

    /// Writes `LANES` elements, which need no alignment.
    #[inline(always)]
    unsafe fn store(self, to: *mut Self::Element) {
        // SAFETY: the caller's promise.
        unsafe { to.cast::<Self>().write_unaligned(self) }
    }
}

/// A vector of `f32`.
pub trait Floats: Vector<Element = f32> {
    /// Reads `2 × LANES` elements, and keeps every other one.
    unsafe fn load_evens(from: *const f32) -> Self;
    fn sub(self, other: Self) -> Self;
    fn mul(self, other: Self) -> Self;
    /// NaN where either is.
    fn maximum(self, other: Self) -> Self;
    fn abs(self) -> Self;
    /// Whether every lane is at least the other's, which a NaN is not.
    fn is_at_least(self, other: Self) -> bool;

    /// A vector of the same type as this, with `value` in each lane.
    #[inline(always)]
    fn filled(self, value: f32) -> Self {
        // SAFETY: `self` exists.
        unsafe { Self::splat(value) }
    }
}

/// Evaluates `$body` compiled for a `Simd`'s level, with `$V` as that level's vector of `f32`.
macro_rules! with_floats {
    ($simd:expr, $V:ident => $body:expr) => {
        match $simd.level() {
            #[cfg(target_arch = "x86_64")]
            $crate::simd::Level::Avx512 => with_floats!(@ std::arch::x86_64::__m512, $V, $body),
            #[cfg(target_arch = "x86_64")]
            $crate::simd::Level::Avx2 => with_floats!(@ std::arch::x86_64::__m256, $V, $body),
            #[cfg(test)]
            $crate::simd::Level::Emulated => with_floats!(@ [f32; 16], $V, $body),
            _ => with_floats!(@ [f32; 4], $V, $body),
        }
    };
    (@ $type:ty, $V:ident, $body:expr) => {{
        type $V = $type;
        // SAFETY: a `Simd` holds only a level whose features were detected.
        unsafe { <$V as $crate::vector::Vector>::enter(#[inline(always)] |_| $body) }
    }};
}
pub(crate) use with_floats;

/// The portable level's vectors, which the compiler maps to the baseline's registers.
macro_rules! arrays {
    ($($type:ty: $add:expr, $mul_add:expr;)*) => {$(
        impl<const LANES: usize> Vector for [$type; LANES] {
            type Element = $type;
            const LANES: usize = LANES;

            #[inline(always)]
            unsafe fn enter<R>(body: impl FnOnce(Fma) -> R) -> R {
                with_baseline(body)
            }

            #[inline(always)]
            unsafe fn splat(value: $type) -> Self {
                [value; LANES]
            }

            #[inline(always)]
            unsafe fn load(from: *const $type) -> Self {
                // SAFETY: the caller's promise.
                unsafe { from.cast::<Self>().read() }
            }

            #[inline(always)]
            fn add(self, other: Self) -> Self {
                from_fn(|lane| $add(self[lane], other[lane]))
            }

            #[inline(always)]
            fn mul_add(self, factor: Self, sum: Self) -> Self {
                from_fn(|lane| $mul_add(self[lane], factor[lane], sum[lane]))
            }
        }
    )*};
}
arrays! {
    f32: |a, b| a + b, |a, b, c| Fma::BASELINE.mul_add(a, b, c);
    f64: |a, b| a + b, |a, b, c| a * b + c;
    i32: i32::wrapping_add, add_products;
}

#[inline(always)]
fn add_products(a: i32, b: i32, sum: i32) -> i32 {
    let low = i32::from(a as i16) * i32::from(b as i16);
    sum.wrapping_add(low).wrapping_add((a >> 16) * (b >> 16))
}

impl<const LANES: usize> Floats for [f32; LANES] {
    #[inline(always)]
    unsafe fn load_evens(from: *const f32) -> Self {
        // SAFETY: the caller's promise.
        from_fn(|lane| unsafe { *from.add(2 * lane) })
    }

    #[inline(always)]
    fn sub(self, other: Self) -> Self {
        from_fn(|lane| self[lane] - other[lane])
    }

    #[inline(always)]
    fn mul(self, other: Self) -> Self {
        from_fn(|lane| self[lane] * other[lane])
    }

    #[inline(always)]
    fn maximum(self, other: Self) -> Self {
        from_fn(|lane| crate::number::Number::maximum(self[lane], other[lane]))
    }

    #[inline(always)]
    fn abs(self) -> Self {
        from_fn(|lane| self[lane].abs())
    }

    #[inline(always)]
    fn is_at_least(self, other: Self) -> bool {
        (0..LANES).fold(true, |all, lane| all & (self[lane] >= other[lane]))
    }
}

#[cfg(target_arch = "x86_64")]
pub mod x86 {
    use std::arch::x86_64::*;

    use super::*;
    use crate::simd::{with_avx2, with_avx512};

    /// Defines methods that are one expression of intrinsics.
    macro_rules! intrinsics {
        ($([$($unsafe:tt)?] $name:ident $arguments:tt = $body:expr;)*) => {$(
            #[inline(always)]
            $($unsafe)? fn $name $arguments -> Self {
                // SAFETY: a vector exists only if the CPU has its level, and a caller that makes
                // one promises that, and that what it reads is in bounds.
                unsafe { $body }
            }
        )*};
    }

    macro_rules! registers {
        ($($type:ty, $element:ty, $enter:ident, $splat:ident, $add:ident, $mul_add:expr, $is_fused:literal;)*) => {$(
            impl Vector for $type {
                type Element = $element;
                const LANES: usize = size_of::<Self>() / size_of::<$element>();
                const IS_FUSED: bool = $is_fused;

                #[inline(always)]
                unsafe fn enter<R>(body: impl FnOnce(Fma) -> R) -> R {
                    // SAFETY: the caller's promise.
                    unsafe { $enter(body) }
                }

                intrinsics! {
                    [unsafe] splat(value: $element) = $splat(value);
                    [unsafe] load(from: *const $element) = from.cast::<Self>().read_unaligned();
                    [] add(self, other: Self) = $add(self, other);
                    [] mul_add(self, factor: Self, sum: Self) = $mul_add(self, factor, sum);
                }
            }
        )*};
    }
    registers! {
        __m256, f32, with_avx2, _mm256_set1_ps, _mm256_add_ps, _mm256_fmadd_ps, true;
        __m256d, f64, with_avx2, _mm256_set1_pd, _mm256_add_pd, _mm256_fmadd_pd, true;
        __m256i, i32, with_avx2, _mm256_set1_epi32, _mm256_add_epi32, add_products_256, false;
        __m512, f32, with_avx512, _mm512_set1_ps, _mm512_add_ps, _mm512_fmadd_ps, true;
        __m512d, f64, with_avx512, _mm512_set1_pd, _mm512_add_pd, _mm512_fmadd_pd, true;
        __m512i, i32, with_avx512, _mm512_set1_epi32, _mm512_add_epi32, add_products_512, false;
    }

    #[inline]
    #[target_feature(enable = "avx2")]
    fn add_products_256(a: __m256i, b: __m256i, sum: __m256i) -> __m256i {
        _mm256_add_epi32(sum, _mm256_madd_epi16(a, b))
    }

    #[inline]
    #[target_feature(enable = "avx512bw")]
    fn add_products_512(a: __m512i, b: __m512i, sum: __m512i) -> __m512i {
        _mm512_add_epi32(sum, _mm512_madd_epi16(a, b))
    }

    /// AVX-512 with VNNI, which multiplies pairs and adds them to a sum in one instruction.
    #[derive(Clone, Copy)]
    #[repr(transparent)]
    pub struct Vnni(pub __m512i);

    /// The compiler splits the intrinsic back into a multiply and an add, to shorten its latency.
    #[inline]
    #[target_feature(enable = "avx512f,avx512vnni")]
    fn add_products_vnni(a: __m512i, b: __m512i, mut sum: __m512i) -> __m512i {
        // SAFETY: the instruction touches only these registers.
        unsafe {
            std::arch::asm!(
                "vpdpwssd {}, {}, {}",
                inout(zmm_reg) sum,
                in(zmm_reg) a,
                in(zmm_reg) b,
                options(pure, nomem, nostack, preserves_flags),
            );
        }
        sum
    }

    impl Vector for Vnni {
        type Element = i32;
        const LANES: usize = 16;
        const IS_FUSED: bool = true;

        #[target_feature(enable = "avx2,fma,avx512f,avx512bw,avx512dq,avx512vl,avx512vnni")]
        unsafe fn enter<R>(body: impl FnOnce(Fma) -> R) -> R {
            body(Fma::BASELINE)
        }

        intrinsics! {
            [unsafe] splat(value: i32) = Self(__m512i::splat(value));
            [unsafe] load(from: *const i32) = Self(__m512i::load(from));
            [] add(self, other: Self) = Self(_mm512_add_epi32(self.0, other.0));
            [] mul_add(self, factor: Self, sum: Self) = Self(add_products_vnni(self.0, factor.0, sum.0));
        }
    }

    impl Floats for __m256 {
        intrinsics! {
            [unsafe] load_evens(from: *const f32) = {
                let pairs = _mm256_shuffle_ps::<0x88>(Self::load(from), Self::load(from.add(8)));
                _mm256_castpd_ps(_mm256_permute4x64_pd::<0xD8>(_mm256_castps_pd(pairs)))
            };
            [] sub(self, other: Self) = _mm256_sub_ps(self, other);
            [] mul(self, other: Self) = _mm256_mul_ps(self, other);
            [] maximum(self, other: Self) =
                _mm256_or_ps(_mm256_max_ps(self, other), _mm256_cmp_ps::<_CMP_UNORD_Q>(self, other));
            [] abs(self) = _mm256_andnot_ps(_mm256_set1_ps(-0.0), self);
        }

        #[inline(always)]
        fn is_at_least(self, other: Self) -> bool {
            // SAFETY: a vector exists only if the CPU has its level.
            unsafe { _mm256_movemask_ps(_mm256_cmp_ps::<_CMP_GE_OQ>(self, other)) == 0xff }
        }
    }

    impl Floats for __m512 {
        intrinsics! {
            [unsafe] load_evens(from: *const f32) = {
                let evens =
                    _mm512_setr_epi32(0, 2, 4, 6, 8, 10, 12, 14, 16, 18, 20, 22, 24, 26, 28, 30);
                _mm512_permutex2var_ps(Self::load(from), evens, Self::load(from.add(16)))
            };
            [] sub(self, other: Self) = _mm512_sub_ps(self, other);
            [] mul(self, other: Self) = _mm512_mul_ps(self, other);
            // The instruction gives its second operand if either is NaN.
            [] maximum(self, other: Self) =
                _mm512_mask_max_ps(self, _mm512_cmp_ps_mask::<_CMP_ORD_Q>(self, self), self, other);
            [] abs(self) = _mm512_abs_ps(self);
        }

        #[inline(always)]
        fn is_at_least(self, other: Self) -> bool {
            // SAFETY: a vector exists only if the CPU has its level.
            unsafe { _mm512_cmp_ps_mask::<_CMP_GE_OQ>(self, other) == u16::MAX }
        }
    }
}
