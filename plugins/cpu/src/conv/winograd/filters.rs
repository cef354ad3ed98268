//! The filters: which of them suit Winograd's method, and how they are kept.
//!
//! They are only rearranged at load, and transformed a block at a time as they are used. Transformed
//! ones would take up to four times the memory, beside the originals that a plain sum needs.

use std::ops::Range;

use super::{BAND, Winograd, transforms};
use crate::fold::fold;
use crate::machine::Machine;
use crate::matmul::{Matrix, Tiled, pack};
use crate::simd::Simd;
use crate::vector::Floats;

/// Whether a plain sum of this filter's taps rounds nothing, so that its results for small integers
/// are exact. That is so if the taps are multiples of one power of two, and add up to at most 2²⁴
/// of it: ones, Sobel's, a binomial blur. A filter of zeros gives zeros by any method.
pub fn has_exact_sums(filter: &[f32]) -> bool {
    let (mut total, mut unit) = (0.0, f64::INFINITY);
    for size in filter.iter().map(|&tap| f64::from(tap).abs()).filter(|&size| size != 0.0) {
        let odd = (size.to_bits() << 12 >> 12) | (1 << 52);
        total += size;
        unit = unit.min(size / (odd >> odd.trailing_zeros()) as f64);
        if total > unit * f64::from(1 << 24) {
            return false;
        }
    }
    // Weights that have decayed to subnormal numbers have few digits for another reason.
    (unit as f32).is_normal()
}

impl Winograd {
    /// The elements in a block, which is [panel, channel, tap, width] for the filters of one band.
    #[inline(always)]
    fn block_len(self) -> usize {
        BAND * self.depth * 9
    }

    /// The elements for each band: its blocks, and then the size of each filter's largest tap.
    fn band_len(self) -> usize {
        self.channels.div_ceil(self.depth) * self.block_len() + BAND
    }

    pub fn packed_len(self) -> usize {
        self.filters.div_ceil(BAND) * self.band_len()
    }

    pub fn pack(self, machine: &Machine, w: &[f32], packed: &mut [f32]) {
        let (simd, terms) = (machine.simd, 9 * self.channels);
        let width = f32::microkernel(simd).width;
        let columns = Matrix::dense(w, self.filters, terms).transposed();
        machine.for_rows(packed, self.band_len(), 2 * packed.len(), &|first, bands| {
            for (index, band) in (first..).zip(bands.chunks_mut(self.band_len())) {
                let own = index * BAND..self.filters.min((index + 1) * BAND);
                if own.len() < BAND {
                    band.fill(0.0);
                }
                let (blocks, largest) = band.split_at_mut(self.band_len() - BAND);
                for (block, target) in blocks.chunks_mut(self.block_len()).enumerate() {
                    let rows = block * 9 * self.depth..terms.min((block + 1) * 9 * self.depth);
                    for (left, panel) in
                        own.clone().step_by(width).zip(target.chunks_mut(9 * self.depth * width))
                    {
                        let part = columns.block(rows.clone(), left..own.end.min(left + width));
                        pack(simd, part, width, panel);
                    }
                }
                for (largest, filter) in largest.iter_mut().zip(own) {
                    let taps = &w[filter * terms..][..terms];
                    *largest = fold(taps, 0.0, f32::abs, |a, b| if b > a { b } else { a });
                }
            }
        });
    }
}

/// What [`Winograd::pack`] made.
#[derive(Clone, Copy)]
pub struct Filters<'a> {
    plan: Winograd,
    /// The filters in a panel.
    pub width: usize,
    packed: &'a [f32],
}

impl<'a> Filters<'a> {
    pub fn new(plan: Winograd, simd: Simd, packed: &'a [f32]) -> Self {
        Self { plan, width: f32::microkernel(simd).width, packed }
    }

    /// The channels of each block.
    pub fn blocks(self) -> impl Iterator<Item = Range<usize>> {
        let channels = self.plan.channels;
        (0..channels)
            .step_by(self.plan.depth)
            .map(move |first| first..channels.min(first + self.plan.depth))
    }

    /// A band's blocks from the one that starts with this channel, and whatever follows them.
    pub fn starting_at(self, band: usize, channel: usize) -> &'a [f32] {
        let start =
            band * self.plan.band_len() + channel.div_ceil(self.plan.depth) * self.plan.block_len();
        &self.packed[start..]
    }

    /// The size of the largest tap of each filter of a band.
    pub fn largest_taps(self, band: usize) -> &'a [f32] {
        &self.starting_at(band, self.plan.channels)[..BAND]
    }

    /// How far a channel's first tap lies from the first channel's. Each tap is `width` further on.
    #[inline(always)]
    pub fn channel_offset(self, channel: usize) -> usize {
        let own = channel & (self.plan.depth - 1);
        9 * ((channel - own) * BAND + own * self.width)
    }

    /// How far a filter's taps lie from those of its band's first.
    #[inline(always)]
    pub fn filter_offset(self, filter: usize) -> usize {
        let lane = filter & (self.width - 1);
        (filter - lane) * 9 * self.plan.depth + lane
    }

    /// Fills [point, panel, depth, width] for the first `columns` filters of a block.
    ///
    /// # Safety
    /// The CPU has `V`'s level.
    #[inline(always)]
    pub unsafe fn transform<V: Floats, const N: usize>(
        self,
        block: &[f32],
        [channels, columns]: [usize; 2],
        target: &mut [f32],
    ) {
        let (width, stride) = (self.width, target.len() / (N * N));
        assert!(block.len() >= self.plan.block_len() && stride >= BAND * self.plan.depth);
        assert!(channels <= self.plan.depth && columns <= BAND);
        for left in (0..columns).step_by(width) {
            for channel in 0..channels {
                let at = left * self.plan.depth + channel * width;
                for lane in (0..width.min(columns - left)).step_by(V::LANES) {
                    // SAFETY: both sides were checked above.
                    unsafe {
                        let taps = block.as_ptr().add(9 * at + lane);
                        let mut columns = [[V::splat(0.0); N]; 3];
                        for (column, values) in columns.iter_mut().enumerate() {
                            *values = transforms::filter([
                                V::load(taps.add(column * width)),
                                V::load(taps.add((3 + column) * width)),
                                V::load(taps.add((6 + column) * width)),
                            ]);
                        }
                        let ([first, middle, last], mut target) =
                            (columns, target.as_mut_ptr().add(at + lane));
                        for row in 0..N {
                            let points: [V; N] =
                                transforms::filter([first[row], middle[row], last[row]]);
                            for point in points {
                                point.store(target);
                                target = target.wrapping_add(stride);
                            }
                        }
                    }
                }
            }
        }
    }
}
