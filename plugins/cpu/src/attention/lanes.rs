//! What attention needs of vectors, besides arithmetic.

use crate::vector::{Floats, MOST_LANES};

pub trait Lanes: Floats {
    /// The sum of the lanes of each.
    fn totals(four: [Self; 4]) -> [f32; 4];

    /// A vector of the same type as this, from the start of `values`.
    #[inline(always)]
    fn read(self, values: &[f32]) -> Self {
        // SAFETY: `self` exists, and the slice is checked.
        unsafe { Self::load(values[..Self::LANES].as_ptr()) }
    }

    #[inline(always)]
    fn write(self, values: &mut [f32]) {
        // SAFETY: the slice is checked.
        unsafe { self.store(values[..Self::LANES].as_mut_ptr()) }
    }

    /// The compiler makes vector instructions of a function that has no branches.
    #[inline(always)]
    fn each(self, function: impl Fn(f32) -> f32) -> Self {
        let mut lanes = [0.0; MOST_LANES];
        self.write(&mut lanes);
        for lane in &mut lanes[..Self::LANES] {
            *lane = function(*lane);
        }
        self.read(&lanes)
    }
}

impl<const LANES: usize> Lanes for [f32; LANES] {
    #[inline(always)]
    fn totals(four: [Self; 4]) -> [f32; 4] {
        four.map(|lanes| lanes.iter().sum())
    }
}

#[cfg(target_arch = "x86_64")]
mod x86 {
    use std::arch::x86_64::*;

    use super::Lanes;

    impl Lanes for __m256 {
        #[inline(always)]
        fn totals([a, b, c, d]: [Self; 4]) -> [f32; 4] {
            // SAFETY: a vector exists only if the CPU has its level, and any bits are floats.
            unsafe {
                let sums = _mm256_hadd_ps(_mm256_hadd_ps(a, b), _mm256_hadd_ps(c, d));
                let high = _mm256_extractf128_ps::<1>(sums);
                std::mem::transmute(_mm_add_ps(_mm256_castps256_ps128(sums), high))
            }
        }
    }

    impl Lanes for __m512 {
        #[inline(always)]
        fn totals([a, b, c, d]: [Self; 4]) -> [f32; 4] {
            // SAFETY: a vector exists only if the CPU has its level.
            unsafe {
                [
                    _mm512_reduce_add_ps(a),
                    _mm512_reduce_add_ps(b),
                    _mm512_reduce_add_ps(c),
                    _mm512_reduce_add_ps(d),
                ]
            }
        }
    }
}
