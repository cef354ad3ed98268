//! The filters times the pixels. A unit of a filter is broadcast, and meets four channels of each pixel.

use std::ops::Range;

use super::*;
use crate::machine::{Machine, share_in_units};
use crate::matmul::{CACHE_LINE, prefetch};
use crate::quantized::gemm::cost;
use crate::quantized::panels::Panels;
use crate::quantized::tile::WIDEST;
use crate::workspace::with_workspace;

/// The filters in a tile, which has a chunk of pixels.
const FILTERS: usize = 4;
/// The pixels in a vector of units.
const LANES: usize = 16;
/// About how many bytes of the image are interleaved at a time. They stay in the L1 cache.
const SPAN: usize = 16 << 10;
/// With more channels, a chunk of them would not stay in the L2 cache.
const MOST_CHANNELS: usize = 4096;
/// The fewest chunks for which a thread is given pixels of its own, and not filters.
const OWN_CHUNKS: usize = 4;

/// Four channels of a chunk of pixels.
type Units = [[u8; CHUNK]; 4];

/// Swaps the two digits of each unit's place, in base 4.
#[inline]
#[target_feature(enable = "avx512f")]
fn swap_digits(units: __m512i) -> __m512i {
    _mm512_permutexvar_epi32(
        _mm512_setr_epi32(0, 4, 8, 12, 1, 5, 9, 13, 2, 6, 10, 14, 3, 7, 11, 15),
        units,
    )
}

impl Planar<'_> {
    pub(in super::super) fn pointwise_with_vnni(
        &self,
        machine: &Machine,
        pixels: usize,
        w: (&Panels, &[i32]),
    ) -> bool {
        let (channels, filters) = (w.0.terms, w.0.columns);
        if pixels < LANES || !(1..=MOST_CHANNELS).contains(&channels) {
            return false;
        }
        let images = self.x.len() / (channels * pixels);
        let cost = cost(images * pixels, channels, filters);
        let (threads, chunks) = (machine.tasks_at_once(usize::MAX, cost), pixels.div_ceil(CHUNK));
        let span = (SPAN / (CHUNK * channels)).max(1);
        let (spans, parts) = match chunks.div_ceil(span) {
            spans if images * chunks >= OWN_CHUNKS * threads => (spans.max(threads / images), 1),
            spans => (spans, threads),
        };
        machine.for_ranges(parts * images * spans, cost, &|tasks| {
            with_workspace(span * w.0.depth() * size_of::<Units>(), |memory: &mut [u8]| {
                let units = memory.as_chunks_mut().0.as_chunks_mut().0;
                for task in tasks {
                    let (part, image) = (task / spans / images, task / spans % images);
                    let own = share_in_units(pixels, CHUNK, spans, task % spans);
                    let some = share_in_units(filters, FILTERS, parts, part);
                    let x = &self.x[image * channels * pixels..][..channels * pixels];
                    // SAFETY: the CPU has the instructions, and the tasks' outputs do not overlap.
                    unsafe {
                        self.interleave((x, pixels), own.clone(), units);
                        self.multiply((image * filters, pixels), (units, own), w, some);
                    }
                }
            });
        });
        true
    }

    /// Writes the units of some pixels, chunk after chunk.
    #[target_feature(enable = "avx512bw")]
    fn interleave(&self, (x, pixels): (&[u8], usize), own: Range<usize>, units: &mut [Units]) {
        let (depth, flip) = (x.len().div_ceil(4 * pixels), _mm512_set1_epi8(self.steps.flip as i8));
        for (unit, planes) in x.chunks(4 * pixels).enumerate() {
            for (chunk, left) in own.clone().step_by(CHUNK).enumerate() {
                // A channel that is not there has weights of 0.
                let row = |at: usize| {
                    let plane = at * pixels;
                    let bytes = planes.get(plane + left..plane + own.end).unwrap_or_default();
                    swap_digits(_mm512_xor_si512(load(bytes), flip))
                };
                let (a, b, c, d) = (row(0), row(1), row(2), row(3));
                let low = [_mm512_unpacklo_epi8(a, b), _mm512_unpacklo_epi8(c, d)];
                let high = [_mm512_unpackhi_epi8(a, b), _mm512_unpackhi_epi8(c, d)];
                let vectors = [
                    _mm512_unpacklo_epi16(low[0], low[1]),
                    _mm512_unpackhi_epi16(low[0], low[1]),
                    _mm512_unpacklo_epi16(high[0], high[1]),
                    _mm512_unpackhi_epi16(high[0], high[1]),
                ];
                for (units, vector) in units[chunk * depth + unit].iter_mut().zip(vectors) {
                    store(units, vector);
                }
            }
        }
    }

    /// Writes some filters' results for the pixels whose units are given. The image's outputs start at
    /// this plane.
    ///
    /// # Safety
    /// Nothing else reaches those outputs.
    #[target_feature(enable = "avx512bw,avx512vnni")]
    unsafe fn multiply(
        &self,
        (plane, pixels): (usize, usize),
        (units, own): (&[Units], Range<usize>),
        (w, weights): (&Panels, &[i32]),
        filters: Range<usize>,
    ) {
        const TILES: usize = WIDEST / FILTERS;
        assert!(w.kernel.width() == WIDEST);
        let (depth, steps) = (w.depth(), self.requantizer.steps);
        let panels = weights.as_chunks::<FILTERS>().0.as_chunks::<TILES>().0;
        for top in filters.clone().step_by(FILTERS) {
            let (panel, count) = (top / WIDEST, FILTERS.min(filters.end - top));
            let weights = (&panels[panel * depth..][..depth], top % WIDEST / FILTERS);
            // Each tile fetches its share of the next panel.
            let ahead = panels.as_ptr().wrapping_add((panel + 1) * depth).cast::<u8>();
            let share = depth * size_of::<[i32; FILTERS]>();
            for line in (weights.1 * share..(weights.1 + 1) * share).step_by(CACHE_LINE) {
                prefetch(ahead.wrapping_add(line));
            }
            let (mut initial, mut factors) = ([0; FILTERS], [0.0; FILTERS]);
            for (at, filter) in (top..top + count).enumerate() {
                let total = w.panels[panel].sums[filter % WIDEST];
                initial[at] =
                    self.bias(filter).wrapping_sub(total.wrapping_mul(self.steps.zero.into()));
                factors[at] = self.requantizer.factors[filter];
            }
            for (units, left) in units.chunks(depth).zip(own.clone().step_by(CHUNK)) {
                let length = CHUNK.min(own.end - left);
                let results = match length.div_ceil(LANES) {
                    1 => tile::<1>(units, weights, initial, (factors, steps)),
                    2 => tile::<2>(units, weights, initial, (factors, steps)),
                    3 => tile::<3>(units, weights, initial, (factors, steps)),
                    _ => tile::<4>(units, weights, initial, (factors, steps)),
                };
                for (plane, results) in (plane + top..).zip(results).take(count) {
                    // SAFETY: the caller's promise.
                    store(unsafe { self.y.slice(plane * pixels + left, length) }, results);
                }
            }
        }
    }
}

/// Each filter's results for the first `VECTORS` vectors of a chunk. The filters are one tile of a panel.
#[inline]
#[target_feature(enable = "avx512bw,avx512vnni")]
fn tile<const VECTORS: usize>(
    units: &[Units],
    (panel, tile): (&[[[i32; FILTERS]; WIDEST / FILTERS]], usize),
    initial: [i32; FILTERS],
    (factors, steps): ([f32; FILTERS], Steps),
) -> [__m512i; FILTERS] {
    let mut sums = [[_mm512_setzero_si512(); VECTORS]; FILTERS];
    for (sums, initial) in sums.iter_mut().zip(initial) {
        *sums = [_mm512_set1_epi32(initial); VECTORS];
    }
    for (units, weights) in units.iter().zip(panel) {
        for (sums, weight) in sums.iter_mut().zip(weights[tile]) {
            for (sum, units) in sums.iter_mut().zip(units) {
                *sum = _mm512_dpbusd_epi32(*sum, load(units), _mm512_set1_epi32(weight));
            }
        }
    }
    let mut results = [_mm512_setzero_si512(); FILTERS];
    for (at, results) in results.iter_mut().enumerate() {
        *results = swap_digits(requantize(sums[at], factors[at], steps));
    }
    results
}
