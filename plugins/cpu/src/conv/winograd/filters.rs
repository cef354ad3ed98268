//! The filters: which of them suit Winograd's method, and how they are kept.
//!
//! They are only rearranged at load, and transformed a block at a time as they are used. Transformed
//! ones would take up to four times the memory, beside the originals that a plain sum needs.

use std::hint::black_box;
use std::ops::Range;

use super::{BAND, DEPTH, Winograd, transforms};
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
    /// The elements for each band: [panel, channel, tap, width], and then the size of each filter's
    /// largest tap.
    fn band_len(self) -> usize {
        (9 * self.channels + 1) * BAND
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
                let (panels, largest) = band.split_at_mut(terms * BAND);
                pack(simd, columns.block(0..terms, own.clone()), width, panels);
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

    /// The channels of each pass.
    pub fn passes(self) -> impl Iterator<Item = Range<usize>> {
        let channels = self.plan.channels;
        (0..channels).step_by(DEPTH).map(move |first| first..channels.min(first + DEPTH))
    }

    /// A band's panels, and whatever follows them.
    pub fn band(self, band: usize) -> &'a [f32] {
        &self.packed[band * self.plan.band_len()..]
    }

    /// The taps of some channels in the panel that starts with this filter. There are none past the
    /// last band.
    pub fn taps(self, filter: usize, channels: Range<usize>) -> &'a [f32] {
        if filter >= self.plan.filters.next_multiple_of(BAND) {
            return &[];
        }
        let panel = &self.band(filter / BAND)[self.filter_offset(filter % BAND)..];
        &panel[self.channel_offset(channels.start)..self.channel_offset(channels.end)]
    }

    /// The size of the largest tap of each filter of a band.
    pub fn largest_taps(self, band: usize) -> &'a [f32] {
        &self.band(band)[9 * self.plan.channels * BAND..][..BAND]
    }

    /// How far a channel's first tap lies from the first channel's. Each tap is `width` further on.
    #[inline(always)]
    pub fn channel_offset(self, channel: usize) -> usize {
        9 * channel * self.width
    }

    /// How far a filter's taps lie from those of its band's first.
    #[inline(always)]
    pub fn filter_offset(self, filter: usize) -> usize {
        let lane = filter & (self.width - 1);
        (filter - lane) * 9 * self.plan.channels + lane
    }

    /// Fills [point, channel, width], whose points lie `stride` apart, for the first `columns`
    /// filters of a panel's taps.
    ///
    /// # Safety
    /// The CPU has `V`'s level.
    #[inline(always)]
    pub unsafe fn transform<V: Floats, const N: usize>(
        self,
        taps: &[f32],
        columns: usize,
        (target, stride): (&mut [f32], usize),
    ) {
        let len = taps.len() / (9 * self.width) * self.width;
        assert!(columns <= self.width && (N * N - 1) * stride + len <= target.len());
        for at in (0..len).step_by(self.width) {
            for lane in (0..columns).step_by(V::LANES) {
                // Hidden, or the compiler keeps a pointer for each point, on the stack.
                let (width, stride) = (black_box(self.width), black_box(stride));
                // SAFETY: both sides were checked above.
                unsafe {
                    let taps = taps.as_ptr().add(9 * at + lane);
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
