//! Finds the outputs for which Winograd's method may be worse than a plain sum.
//!
//! A plain sum of n terms is off by at most n·u·S, where u is 2⁻²⁴ and S is the sum of the terms'
//! sizes. Winograd's is off by up to about 5·u·T, where T is the size of what its whole tile adds
//! up. So an output stands if S is at least 5·T / n. Computing S would cost as much as the plain sum,
//! but two things that it cannot be below are cheap: the output's own size, and the part of S that
//! comes from each pixel's *leaders*, which are its largest channels.

use super::tiles::Work;
use super::{BAND, BUNDLE};
use crate::simd::Simd;
use crate::vector::{Floats, MOST_LANES};

pub const LEADERS: usize = 4;
pub const MOST_CHANNELS: usize = 1 << 16;
const CHANNEL_BITS: i32 = MOST_CHANNELS as i32 - 1;

/// Winograd's error, in units of u·T. Its root mean square is under 1 for trained networks and for
/// noise.
const ERROR: f32 = 5.0;
/// The most that n counts for: the direct method starts a new sum after so many terms.
const MOST_TERMS: usize = 640;
/// How many times the largest tap times the largest input is added to T. Channels that cancel each
/// other leave their rounding errors in the tile's points, but not their size.
const HIDDEN: f32 = 4.0;

/// A pixel's largest values, from the largest. Each is the high half of the bits of its size, which
/// rounds that down, and then its channel. So they are ordered as integers, with NaN the largest.
pub type Leaders = [i32; LEADERS];

/// Finds the leaders of the pixels with which `x` starts. It is [channels, pixels].
pub fn find_leaders(simd: Simd, x: &[f32], sizes: [usize; 2], leaders: &mut [Leaders]) {
    simd.run(
        #[inline(always)]
        |_| {
            for (index, leaders) in leaders.chunks_mut(MOST_LANES).enumerate() {
                rank(&x[index * MOST_LANES..], sizes, leaders);
            }
        },
    );
}

/// Finds the leaders of up to a vector of pixels, with which `x` starts.
#[inline(always)]
fn rank(x: &[f32], [channels, pixels]: [usize; 2], leaders: &mut [Leaders]) {
    let (mut ranks, mut last) = ([[0; MOST_LANES]; LEADERS], [0.0; MOST_LANES]);
    for channel in 0..channels {
        let x = &x[channel * pixels..];
        let values = match x.first_chunk::<MOST_LANES>() {
            Some(values) => values,
            None => {
                last[..x.len()].copy_from_slice(x);
                &last
            }
        };
        let mut keys = [0; MOST_LANES];
        for (key, value) in keys.iter_mut().zip(values) {
            *key = value.to_bits() as i32 & i32::MAX & !CHANNEL_BITS | channel as i32;
        }
        for rank in &mut ranks {
            for (held, key) in rank.iter_mut().zip(&mut keys) {
                (*held, *key) = ((*held).max(*key), (*held).min(*key));
            }
        }
    }
    // Without this the compiler arranges the vectors of the loop above to suit the one below.
    let ranks = std::hint::black_box(ranks);
    for (lane, leaders) in leaders.iter_mut().enumerate() {
        *leaders = std::array::from_fn(|rank| ranks[rank][lane]);
    }
}

/// How many vectors of filters are screened side by side.
const ABREAST: usize = 4;
/// The pixels along each side of the larger tile.
const SIDE: usize = 6;

/// The leaders of a tile's pixels, as [pixel, rank]. Those of the padding are zeros.
struct TileLeaders {
    sizes: [[f32; LEADERS]; SIDE * SIDE],
    /// Where each one's channel lies among a filter's taps.
    offsets: [[u32; LEADERS]; SIDE * SIDE],
    largest: f32,
}

impl TileLeaders {
    /// Whether S is shown to be as large as is `needed`, for the window from this pixel on. `sums`
    /// are the outputs' sizes, and `weights` their filters, in panels of this width.
    ///
    /// # Safety
    /// The window lies in the tile, and the filters have every leader's channel.
    #[inline(always)]
    unsafe fn reach<V: Floats>(
        &self,
        corner: usize,
        (weights, width): ([*const f32; ABREAST], usize),
        sums: [V; ABREAST],
        needed: [V; ABREAST],
    ) -> bool {
        let mut parts = [sums[0].filled(0.0); ABREAST];
        for rank in 0..LEADERS {
            for tap in 0..9 {
                // SAFETY: the caller's promise.
                unsafe {
                    let pixel = corner + tap / 3 * SIDE + tap % 3;
                    let offset = self.offsets.get_unchecked(pixel)[rank] as usize + tap * width;
                    let input = V::splat(self.sizes.get_unchecked(pixel)[rank]);
                    for (part, weights) in parts.iter_mut().zip(weights) {
                        *part = V::load(weights.add(offset)).abs().mul_add(input, *part);
                    }
                }
            }
            let mut is_shown = true;
            for at in 0..ABREAST {
                is_shown &= sums[at].maximum(parts[at]).is_at_least(needed[at]);
            }
            if is_shown {
                return true;
            }
        }
        false
    }
}

impl Work<'_> {
    #[inline(always)]
    fn leaders_of(&self, [image, top, left]: [usize; 3]) -> TileLeaders {
        let (down, across) = (self.convolution.axes[0], self.convolution.axes[1]);
        let (mut keys, mut largest) = ([[0; LEADERS]; SIDE * SIDE], 0);
        for (row, keys) in keys.chunks_exact_mut(SIDE).enumerate().take(self.plan.side) {
            let row = (top + row).wrapping_sub(down.pads[0]);
            for (column, keys) in keys.iter_mut().enumerate().take(self.plan.side) {
                let column = (left + column).wrapping_sub(across.pads[0]);
                if row < down.input && column < across.input {
                    *keys = self.leaders[(image * down.input + row) * across.input + column];
                    largest = largest.max(keys[0]);
                }
            }
        }
        let size = |key: i32| f32::from_bits((key & !CHANNEL_BITS) as u32);
        let (mut sizes, mut offsets) = ([[0.0; LEADERS]; SIDE * SIDE], [[0; LEADERS]; SIDE * SIDE]);
        for (at, &key) in keys.as_flattened().iter().enumerate() {
            sizes.as_flattened_mut()[at] = size(key);
            offsets.as_flattened_mut()[at] =
                self.filters.channel_offset((key & CHANNEL_BITS) as usize) as u32;
        }
        TileLeaders { sizes, offsets, largest: size(largest) }
    }

    /// Adds to `doubtful` the image, row and column of each pixel of a tile at which some filter of
    /// the band needs a plain sum. `sizes` comes from transforming the tile's outputs.
    ///
    /// # Safety
    /// The CPU has `V`'s level, and nothing else reaches those sums.
    #[inline(always)]
    pub unsafe fn screen<V: Floats>(
        &self,
        tile: usize,
        band: usize,
        sizes: &[f32; BAND],
        doubtful: &mut Vec<[usize; 3]>,
    ) {
        let (height, width) = (self.convolution.axes[0].output, self.convolution.axes[1].output);
        let ([image, top, left], step) = (self.locate(tile), self.plan.side - 2);
        let (leaders, taps) = (self.leaders_of([image, top, left]), self.filters.band(band));
        let (largest_taps, terms) = (self.filters.largest_taps(band), 9 * self.plan.channels);
        // A bit for each pixel of the tile.
        let mut failed = 0_u64;
        let columns = self.columns(band);
        for first in (0..columns).step_by(ABREAST * V::LANES) {
            // SAFETY: the filters are in the band, a leader's channel is one of theirs, and only
            // pixels of the image are read.
            unsafe {
                let zero = V::splat(0.0);
                let (mut needed, mut noise) = ([zero; ABREAST], [zero; ABREAST]);
                let (mut weights, mut y) = ([taps.as_ptr(); ABREAST], [taps.as_ptr(); ABREAST]);
                for at in 0..ABREAST {
                    // The last vector stands in for any that the band lacks.
                    let filter = (first + at * V::LANES).min(columns - V::LANES);
                    let hidden = V::splat(HIDDEN * leaders.largest);
                    let size = V::load(largest_taps.as_ptr().add(filter))
                        .mul_add(hidden, V::load(sizes.as_ptr().add(filter)));
                    // An infinite size becomes NaN, which fails every comparison.
                    let size = size.mul_add(zero, size);
                    needed[at] = size.mul(V::splat(ERROR / terms.min(MOST_TERMS) as f32));
                    // Below twice its error a sum might be zero, or of the other sign.
                    noise[at] = size.mul(V::splat(ERROR * f32::EPSILON));
                    weights[at] = weights[at].add(self.filters.filter_offset(filter));
                    y[at] = self.sums_of(image, band * BAND + filter);
                }
                for row in 0..step.min(height - top) {
                    for column in 0..step.min(width - left) {
                        let (mut sums, mut is_signal) = ([zero; ABREAST], true);
                        for at in 0..ABREAST {
                            let pixel = (top + row) * width + left + column;
                            sums[at] = V::load(y[at].add(pixel * BUNDLE)).abs();
                            is_signal &= sums[at].is_at_least(noise[at]);
                        }
                        let corner = row * SIDE + column;
                        let stands = is_signal
                            && leaders.reach(corner, (weights, self.filters.width), sums, needed);
                        failed |= u64::from(!stands) << corner;
                    }
                }
            }
        }
        while failed != 0 {
            let pixel = failed.trailing_zeros() as usize;
            doubtful.push([image, top + pixel / SIDE, left + pixel % SIDE]);
            failed &= failed - 1;
        }
    }
}
