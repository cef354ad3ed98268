//! Folds each window of one plane into one output: the pools, and depthwise convolution.

use super::Staging;
use crate::simd::Simd;
use crate::vector::{Floats, MOST_LANES, Vector, with_floats};

/// How many vectors of outputs are folded side by side.
const ABREAST: usize = 4;

pub struct Sweep<'a> {
    simd: Simd,
    staging: &'a Staging,
    /// Each vector of outputs: how far on its taps lie, and its position. The last may be repeated.
    pieces: Vec<(usize, usize)>,
}

impl<'a> Sweep<'a> {
    pub fn new(simd: Simd, staging: &'a Staging) -> Self {
        let lanes = with_floats!(simd, V => V::LANES);
        let mut pieces = staging.pieces(0..staging.output, lanes, usize::MAX);
        pieces.resize(pieces.len().next_multiple_of(ABREAST), pieces[pieces.len() - 1]);
        Self { simd, staging, pieces }
    }

    /// Writes each window's greatest element to the plane that `y` starts with. Like the other
    /// folds, it may overwrite what follows that plane.
    pub fn greatest(&self, staged: &[f32], y: &mut [f32]) {
        with_floats!(self.simd, V => {
            self.fold::<V>(staged, f32::NEG_INFINITY, y, #[inline(always)] |most, x, _, _| x.maximum(most))
        });
    }

    pub fn sum(&self, staged: &[f32], y: &mut [f32]) {
        with_floats!(self.simd, V => {
            self.fold::<V>(staged, 0.0, y, #[inline(always)] |sum, x, _, _| sum.add(x))
        });
    }

    /// [`Self::weighted_sum`] where the last axis holds `MOST_LANES` planes, which each have their own
    /// weights, interleaved in the same way.
    pub fn interleaved_sums(&self, staged: &[f32], weights: &[f32], y: &mut [f32]) {
        let weights = weights[..self.staging.taps.len() * MOST_LANES].as_ptr();
        with_floats!(self.simd, V => {
            // The position of a whole vector within a tap's weights.
            let lanes = MOST_LANES - V::LANES;
            self.fold::<V>(staged, 0.0, y, #[inline(always)] |sum, x, tap, at| {
                x.mul_add(V::load(weights.add(tap * MOST_LANES + (at & lanes))), sum)
            })
        });
    }

    /// Writes the sum of each window's elements times `weights`.
    pub fn weighted_sum(&self, staged: &[f32], weights: &[f32], y: &mut [f32]) {
        let weights = &weights[..self.staging.taps.len()];
        with_floats!(self.simd, V => {
            self.fold::<V>(staged, 0.0, y, #[inline(always)] |sum, x, tap, _| x.mul_add(x.filled(weights[tap]), sum))
        });
    }

    /// `combine` gets a total, a tap's inputs, that tap, and the position of the outputs.
    ///
    /// # Safety
    /// The CPU has `V`'s level.
    #[inline(always)]
    unsafe fn fold<V: Floats>(
        &self,
        staged: &[f32],
        start: f32,
        y: &mut [f32],
        combine: impl Fn(V, V, usize, usize) -> V,
    ) {
        let staged = staged[..self.staging.staged].as_ptr();
        for pieces in self.pieces.as_chunks::<ABREAST>().0 {
            // SAFETY: every tap of every output lies in a staged plane, with a vector's room after
            // it. A vector goes straight to `y` only if it fits.
            unsafe {
                let mut totals = [V::splat(start); ABREAST];
                for (tap, &offset) in self.staging.taps.iter().enumerate() {
                    for (total, piece) in totals.iter_mut().zip(pieces) {
                        *total =
                            combine(*total, V::load(staged.add(piece.0).add(offset)), tap, piece.1);
                    }
                }
                // What a vector holds past the end of its row is overwritten by the next.
                for (total, &(_, at)) in totals.into_iter().zip(pieces) {
                    let y = &mut y[at..];
                    if y.len() >= V::LANES {
                        total.store(y.as_mut_ptr());
                    } else {
                        let mut apart = [0.0; MOST_LANES];
                        total.store(apart.as_mut_ptr());
                        y.copy_from_slice(&apart[..y.len()]);
                    }
                }
            }
        }
    }
}
