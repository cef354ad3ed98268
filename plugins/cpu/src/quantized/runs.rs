//! Runs of sixteen elements on their way between bytes, words, sums and floats. The compiler vectorises such changes of
//! width poorly, so they are written out for AVX2 and AVX-512.

use std::array::from_fn;

use super::quantize;
use crate::simd::Simd;

pub const RUN: usize = 16;

/// How a byte is read as a whole number of steps from its zero point, or is made of one.
#[derive(Clone, Copy)]
pub struct Steps {
    /// What a byte is XORed with, which is 0 or 128, so that it keeps its order as a `u8`.
    pub flip: u8,
    /// As such a `u8`.
    pub zero: u8,
}

/// Two neighbouring taps of a filter: how far on they lie, and their weights.
pub type Taps = (usize, [i16; 2]);

/// Making one is unsafe unless the CPU has the type's level, so holding one is the proof that its
/// instructions may run.
pub trait Run: Copy {
    unsafe fn load(values: &[f32; RUN]) -> Self;
    unsafe fn of_bytes(bytes: &[u8; RUN], steps: Steps) -> Self;
    /// The two are added first, which may wrap.
    unsafe fn of_sums(sums: &[i32; RUN], offsets: &[i32; RUN]) -> Self;
    fn add(self, other: Self) -> Self;
    fn mul(self, other: Self) -> Self;
    fn div(self, other: Self) -> Self;
    fn floats(self) -> [f32; RUN];
    /// Rounds to even, and saturates. NaN gives the least.
    fn bytes(self, steps: Steps) -> [u8; RUN];

    /// The steps that some bytes stand for, ANDed with a mask.
    unsafe fn words(bytes: &[u8; RUN], steps: Steps, mask: &[i16; RUN]) -> [i16; RUN];
    /// The sums of windows that start `stride` apart, which is 1 or 2. Two runs must lie at each tap.
    unsafe fn windows(first: *const i16, taps: &[Taps], stride: usize) -> [i32; RUN];
}

impl Run for [f32; RUN] {
    #[inline(always)]
    unsafe fn load(values: &[f32; RUN]) -> Self {
        *values
    }

    #[inline(always)]
    unsafe fn of_bytes(bytes: &[u8; RUN], Steps { flip, zero }: Steps) -> Self {
        from_fn(|at| f32::from(bytes[at] ^ flip) - f32::from(zero))
    }

    #[inline(always)]
    unsafe fn of_sums(sums: &[i32; RUN], offsets: &[i32; RUN]) -> Self {
        from_fn(|at| sums[at].wrapping_add(offsets[at]) as f32)
    }

    #[inline(always)]
    fn add(self, other: Self) -> Self {
        from_fn(|at| self[at] + other[at])
    }

    #[inline(always)]
    fn mul(self, other: Self) -> Self {
        from_fn(|at| self[at] * other[at])
    }

    #[inline(always)]
    fn div(self, other: Self) -> Self {
        from_fn(|at| self[at] / other[at])
    }

    #[inline(always)]
    fn floats(self) -> Self {
        self
    }

    #[inline(always)]
    unsafe fn words(
        bytes: &[u8; RUN],
        Steps { flip, zero }: Steps,
        mask: &[i16; RUN],
    ) -> [i16; RUN] {
        from_fn(|at| (i16::from(bytes[at] ^ flip) - i16::from(zero)) & mask[at])
    }

    #[inline(always)]
    unsafe fn windows(first: *const i16, taps: &[Taps], stride: usize) -> [i32; RUN] {
        let mut sums = [0_i32; RUN];
        for &(offset, weights) in taps {
            // SAFETY: the caller's promise.
            let x = unsafe { &*first.add(offset).cast::<[i16; 2 * RUN]>() };
            let term = |at: usize, tap: usize| i32::from(x[at + tap]) * i32::from(weights[tap]);
            let add = |at: usize, from: usize| sums[at].wrapping_add(term(from, 0) + term(from, 1));
            sums =
                if stride == 1 { from_fn(|at| add(at, at)) } else { from_fn(|at| add(at, 2 * at)) };
        }
        sums
    }

    #[inline(always)]
    fn bytes(self, Steps { flip, zero }: Steps) -> [u8; RUN] {
        from_fn(|at| quantize(self[at], zero.into(), [0, 255]) as u8 ^ flip)
    }
}

#[cfg(target_arch = "x86_64")]
pub mod x86 {
    use std::arch::x86_64::*;

    use bytemuck::cast;

    use super::{RUN, Run, Steps, Taps};

    #[derive(Clone, Copy)]
    pub struct Avx2([__m256; 2]);

    macro_rules! arithmetic {
        ($($name:ident $intrinsic:ident),*) => {$(
            #[inline(always)]
            fn $name(self, Self(other): Self) -> Self {
                // SAFETY: a run exists only if the CPU has its level.
                unsafe { Self([$intrinsic(self.0[0], other[0]), $intrinsic(self.0[1], other[1])]) }
            }
        )*};
    }

    impl Run for Avx2 {
        #[inline(always)]
        unsafe fn load(values: &[f32; RUN]) -> Self {
            Self(cast(*values))
        }

        #[inline(always)]
        unsafe fn of_bytes(bytes: &[u8; RUN], Steps { flip, zero }: Steps) -> Self {
            // SAFETY: the caller's promise, and each load reads half of the bytes.
            unsafe {
                let (flip, zero) = (_mm256_set1_epi32(flip.into()), _mm256_set1_epi32(zero.into()));
                let low = _mm256_cvtepu8_epi32(_mm_loadl_epi64(bytes.as_ptr().cast()));
                let high = _mm256_cvtepu8_epi32(_mm_loadl_epi64(bytes[8..].as_ptr().cast()));
                Self([
                    _mm256_cvtepi32_ps(_mm256_sub_epi32(_mm256_xor_si256(low, flip), zero)),
                    _mm256_cvtepi32_ps(_mm256_sub_epi32(_mm256_xor_si256(high, flip), zero)),
                ])
            }
        }

        #[inline(always)]
        unsafe fn of_sums(sums: &[i32; RUN], offsets: &[i32; RUN]) -> Self {
            let (sums, offsets): ([__m256i; 2], [__m256i; 2]) = (cast(*sums), cast(*offsets));
            // SAFETY: the caller's promise.
            unsafe {
                Self([
                    _mm256_cvtepi32_ps(_mm256_add_epi32(sums[0], offsets[0])),
                    _mm256_cvtepi32_ps(_mm256_add_epi32(sums[1], offsets[1])),
                ])
            }
        }

        arithmetic!(add _mm256_add_ps, mul _mm256_mul_ps, div _mm256_div_ps);

        #[inline(always)]
        fn floats(self) -> [f32; RUN] {
            cast(self.0)
        }

        #[inline(always)]
        unsafe fn words(
            bytes: &[u8; RUN],
            Steps { flip, zero }: Steps,
            mask: &[i16; RUN],
        ) -> [i16; RUN] {
            // SAFETY: the caller's promise.
            unsafe {
                let words =
                    _mm256_cvtepu8_epi16(_mm_xor_si128(cast(*bytes), _mm_set1_epi8(flip as i8)));
                cast(_mm256_and_si256(
                    _mm256_sub_epi16(words, _mm256_set1_epi16(zero.into())),
                    cast(*mask),
                ))
            }
        }

        #[inline(always)]
        unsafe fn windows(first: *const i16, taps: &[Taps], stride: usize) -> [i32; RUN] {
            // SAFETY: the caller's promise.
            unsafe {
                // A vector has the windows that start two apart: the even and the odd, or two halves.
                let starts = [first, first.add(if stride == 1 { 1 } else { RUN })];
                let mut sums = [_mm256_setzero_si256(); 2];
                for &(offset, weights) in taps {
                    let weights = _mm256_set1_epi32(cast(weights));
                    for (sum, start) in sums.iter_mut().zip(starts) {
                        let x = _mm256_loadu_si256(start.add(offset).cast());
                        *sum = _mm256_add_epi32(*sum, _mm256_madd_epi16(x, weights));
                    }
                }
                if stride == 1 {
                    let low = _mm256_unpacklo_epi32(sums[0], sums[1]);
                    let high = _mm256_unpackhi_epi32(sums[0], sums[1]);
                    sums = [
                        _mm256_permute2x128_si256::<0x20>(low, high),
                        _mm256_permute2x128_si256::<0x31>(low, high),
                    ];
                }
                cast(sums)
            }
        }

        #[inline(always)]
        fn bytes(self, Steps { flip, zero }: Steps) -> [u8; RUN] {
            // SAFETY: a run exists only if the CPU has its level.
            unsafe {
                // What does not fit becomes the least integer, which is right for all but the large.
                let most = _mm256_set1_ps(256.0);
                let low = _mm256_cvtps_epi32(_mm256_min_ps(most, self.0[0]));
                let high = _mm256_cvtps_epi32(_mm256_min_ps(most, self.0[1]));
                let words =
                    _mm256_add_epi16(_mm256_packs_epi32(low, high), _mm256_set1_epi16(zero.into()));
                // Packing keeps to the halves of a register, which leaves the quarters out of order.
                let ordered = _mm256_setr_epi32(0, 4, 1, 5, 0, 4, 1, 5);
                let bytes = _mm256_permutevar8x32_epi32(_mm256_packus_epi16(words, words), ordered);
                cast(_mm_xor_si128(_mm256_castsi256_si128(bytes), _mm_set1_epi8(flip as i8)))
            }
        }
    }

    #[derive(Clone, Copy)]
    pub struct Avx512(__m512);

    macro_rules! wide_arithmetic {
        ($($name:ident $intrinsic:ident),*) => {$(
            #[inline(always)]
            fn $name(self, other: Self) -> Self {
                // SAFETY: a run exists only if the CPU has its level.
                unsafe { Self($intrinsic(self.0, other.0)) }
            }
        )*};
    }

    impl Run for Avx512 {
        #[inline(always)]
        unsafe fn load(values: &[f32; RUN]) -> Self {
            // SAFETY: the caller's promise.
            unsafe { Self(_mm512_loadu_ps(values.as_ptr())) }
        }

        #[inline(always)]
        unsafe fn of_bytes(bytes: &[u8; RUN], Steps { flip, zero }: Steps) -> Self {
            // SAFETY: the caller's promise.
            unsafe {
                let wide =
                    _mm512_cvtepu8_epi32(_mm_xor_si128(cast(*bytes), _mm_set1_epi8(flip as i8)));
                Self(_mm512_cvtepi32_ps(_mm512_sub_epi32(wide, _mm512_set1_epi32(zero.into()))))
            }
        }

        #[inline(always)]
        unsafe fn of_sums(sums: &[i32; RUN], offsets: &[i32; RUN]) -> Self {
            // SAFETY: the caller's promise.
            unsafe {
                let (sums, offsets) =
                    (_mm512_loadu_epi32(sums.as_ptr()), _mm512_loadu_epi32(offsets.as_ptr()));
                Self(_mm512_cvtepi32_ps(_mm512_add_epi32(sums, offsets)))
            }
        }

        wide_arithmetic!(add _mm512_add_ps, mul _mm512_mul_ps, div _mm512_div_ps);

        #[inline(always)]
        fn floats(self) -> [f32; RUN] {
            let mut values = [0.0; RUN];
            // SAFETY: a run exists only if the CPU has its level.
            unsafe { _mm512_storeu_ps(values.as_mut_ptr(), self.0) };
            values
        }

        #[inline(always)]
        unsafe fn words(bytes: &[u8; RUN], steps: Steps, mask: &[i16; RUN]) -> [i16; RUN] {
            // SAFETY: the caller's promise.
            unsafe { Avx2::words(bytes, steps, mask) }
        }

        #[inline(always)]
        unsafe fn windows(first: *const i16, taps: &[Taps], stride: usize) -> [i32; RUN] {
            // SAFETY: the caller's promise.
            unsafe { Avx2::windows(first, taps, stride) }
        }

        #[inline(always)]
        fn bytes(self, Steps { flip, zero }: Steps) -> [u8; RUN] {
            // SAFETY: a run exists only if the CPU has its level.
            unsafe {
                let steps = _mm512_max_ps(self.0, _mm512_set1_ps(-f32::from(zero)));
                let steps = _mm512_min_ps(steps, _mm512_set1_ps(f32::from(!zero)));
                let bytes = _mm512_cvtepi32_epi8(_mm512_cvtps_epi32(steps));
                // XORing the highest bit is the same as adding it.
                cast(_mm_add_epi8(bytes, _mm_set1_epi8((zero ^ flip) as i8)))
            }
        }
    }
}

/// Evaluates `$body` with `$R` as the level's [`Run`], which it may make. It takes what it uses by
/// value, since the compiler cannot tell that writing bytes leaves anything else alone.
macro_rules! with_runs {
    ($simd:expr, $R:ident => $body:expr) => {
        // SAFETY: a `Simd` holds only a level whose features were detected.
        unsafe {
            match $simd {
                #[cfg(target_arch = "x86_64")]
                simd if simd.level() == crate::simd::Level::Avx512 => crate::simd::with_avx512(
                    #[inline(always)]
                    move |_| {
                        type $R = crate::quantized::runs::x86::Avx512;
                        $body
                    },
                ),
                #[cfg(target_arch = "x86_64")]
                simd if simd.has_avx2() => crate::simd::with_avx2(
                    #[inline(always)]
                    move |_| {
                        type $R = crate::quantized::runs::x86::Avx2;
                        $body
                    },
                ),
                _ => {
                    type $R = [f32; crate::quantized::runs::RUN];
                    $body
                }
            }
        }
    };
}
pub(super) use with_runs;

/// Maps two inputs, which are at least as long as `y`, a run at a time. The last run overlaps the one
/// before, and what is shorter than a run is padded.
#[inline(always)]
pub fn map_runs<X: Copy + Default, Y: Copy>(
    [a, b]: [&[X]; 2],
    y: &mut [Y],
    map: impl Fn(&[X; RUN], &[X; RUN]) -> [Y; RUN],
) {
    let (a, b) = (&a[..y.len()], &b[..y.len()]);
    for ((y, a), b) in y.as_chunks_mut().0.iter_mut().zip(a.as_chunks().0).zip(b.as_chunks().0) {
        *y = map(a, b);
    }
    match (y.last_chunk_mut(), a.last_chunk(), b.last_chunk()) {
        _ if a.len().is_multiple_of(RUN) => {}
        (Some(y), Some(a), Some(b)) => *y = map(a, b),
        _ => {
            let mut padded = [[X::default(); RUN]; 2];
            padded[0][..a.len()].copy_from_slice(a);
            padded[1][..b.len()].copy_from_slice(b);
            y.copy_from_slice(&map(&padded[0], &padded[1])[..a.len()]);
        }
    }
}

/// Quantises floats that have one scale.
pub fn quantize_bytes(simd: Simd, x: &[f32], (scale, steps): (f32, Steps), y: &mut [u8]) {
    with_runs!(simd, R => {
        let scale = R::load(&[scale; RUN]);
        map_runs([x, x], y, #[inline(always)] |x, _| R::load(x).div(scale).bytes(steps));
    });
}

/// The floats that bytes with one scale stand for.
pub fn dequantize_bytes(simd: Simd, x: &[u8], (scale, steps): (f32, Steps), y: &mut [f32]) {
    with_runs!(simd, R => {
        let scale = R::load(&[scale; RUN]);
        map_runs([x, x], y, #[inline(always)] |x, _| R::of_bytes(x, steps).mul(scale).floats());
    });
}
