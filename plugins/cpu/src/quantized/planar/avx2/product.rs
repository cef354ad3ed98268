//! The filters times the pixels. A unit of a filter is broadcast, and meets four terms of each pixel:
//! its channels, or those of the few that its window has.
//!
//! Products are added in 16 bits, as the panels' method has it. Since a vector serves one filter, what
//! passed that method's limit is repeated for that filter alone, and not for all that lie beside it.

use std::ops::Range;

use super::unfold::{RUN, unfold};
use super::*;
use crate::machine::{Machine, share, share_in_units};
use crate::matmul::{CACHE_LINE, prefetch};
use crate::quantized::gemm::cost;
use crate::quantized::panels::Panels;
use crate::quantized::tile::x86::add_halves_256;
use crate::quantized::tile::{Kernel, Method};
use crate::simd::Simd;
use crate::window::{self, Axis};
use crate::workspace::with_workspace;

/// The pixels and the filters in a tile, and the tiles of filters in a panel.
const CHUNK: usize = 2 * LANES;
const FILTERS: usize = 4;
const TILES: usize = 2 * LANES / FILTERS;
/// About how many bytes of the image are interleaved at a time, so that they stay in the L1 cache, and
/// the fewest chunks, which share the fetching of the filters.
const SPAN: usize = 16 << 10;
const LEAST_CHUNKS: usize = 8;
/// With more terms, those chunks would not stay in the L2 cache.
const MOST_TERMS: usize = 2048;
/// The fewest chunks for which a thread is given pixels of its own, and not filters.
const OWN_CHUNKS: usize = 4;
/// The fewest filters that make up for a thread's interleaving all the pixels.
const OWN_FILTERS: usize = 32;

/// Four terms of a chunk of pixels.
type Units = [[i32; LANES]; 2];
/// The same four terms of a panel's filters.
type Weights = [[i32; FILTERS]; TILES];
/// For each of a tile's filters, a unit that it takes again, and the weights. Those may be 0.
type Repeat = [(u32, i32); FILTERS];

/// The repeats of each tile of filters.
pub struct Repeats(Vec<Vec<Repeat>>);

impl Repeats {
    /// Smaller planes of outputs do not use them.
    pub const LEAST_PIXELS: usize = CHUNK;

    /// Whether this level multiplies so, with filters of this many terms.
    pub fn suit(simd: Simd, terms: usize) -> bool {
        let suits = |it: &Kernel| it.method.limits_weights() && it.lanes == LANES;
        Kernel::all(simd).iter().any(suits) && (1..=MOST_TERMS).contains(&terms)
    }

    /// For panels of such a kernel.
    pub fn of(w: &Panels) -> Self {
        assert!(w.kernel.method.limits_weights() && w.kernel.lanes == LANES);
        let mut tiles = Vec::new();
        for shared in w.panels.iter().flat_map(|panel| &panel.repeats) {
            let units = || shared.starts.iter().zip(shared.weights.as_chunks::<LANES>().0);
            for first in (0..LANES).step_by(FILTERS) {
                let mut tile = Vec::new();
                for filter in 0..FILTERS {
                    let own = units().map(|(&start, all)| (start as u32, all[first + filter]));
                    for (at, unit) in own.filter(|unit| unit.1 != 0).enumerate() {
                        tile.resize(tile.len().max(at + 1), Repeat::default());
                        tile[at][filter] = unit;
                    }
                }
                tiles.push(tile);
            }
        }
        Self(tiles)
    }
}

/// One group of packed filters.
#[derive(Clone, Copy)]
pub struct Filters<'a> {
    pub panels: &'a Panels,
    pub units: &'a [i32],
    pub repeats: &'a Repeats,
}

/// Convolves images of this many channels. Says whether that suited them.
pub fn product(
    planar: &Planar,
    machine: &Machine,
    (axes, channels): (&[Axis], usize),
    w: Filters,
) -> bool {
    let (terms, filters, depth) = (w.panels.terms, w.panels.columns, w.panels.depth());
    let (pixels, size) =
        (window::product(axes, |it| it.output), window::product(axes, |it| it.input) * channels);
    let is_pointwise = axes.iter().all(Axis::is_pointwise);
    let windows = Axis::plane(axes).filter(|_| !is_pointwise);
    if pixels < CHUNK || size == 0 || !is_pointwise && windows.is_none() {
        return false;
    }
    let images = planar.x.len() / size;
    let cost = cost(images * pixels, terms, filters);
    let (threads, chunks) = (machine.tasks_at_once(usize::MAX, cost), pixels / CHUNK);
    let span = (SPAN / (depth * size_of::<Units>())).max(LEAST_CHUNKS).min(chunks);
    // A depthwise convolution usually follows such filters, and then finds its planes in its core's cache.
    let expands = images == 1 && filters >= (2 * terms).max(OWN_FILTERS * threads);
    let (spans, parts) = match chunks.div_ceil(span) {
        spans if expands || images * chunks < OWN_CHUNKS * threads => (spans, threads),
        spans => (spans.next_multiple_of(threads.div_ceil(images)).min(chunks), 1),
    };
    let interleaved = (span + 1) * depth * CHUNK;
    let unfolded = if windows.is_some() { interleaved + RUN } else { 0 };
    machine.for_ranges(parts * images * spans, cost, &|tasks| {
        with_workspace(interleaved + unfolded, |memory: &mut [i32]| {
            let (memory, unfolded) = memory.split_at_mut(interleaved);
            let unfolded: &mut [u8] = bytemuck::cast_slice_mut(unfolded);
            let units = memory.as_chunks_mut().0.as_chunks_mut().0;
            for task in tasks {
                let (part, image) = (task / spans / images, task / spans % images);
                // The last span takes the odd pixels too, so that its last chunk can overlap another.
                let own = share(chunks, spans, task % spans);
                let end = if own.end == chunks { pixels } else { own.end * CHUNK };
                let (own, planes) = (own.start * CHUNK..end, (image * filters, pixels));
                let x = &planar.x[image * size..][..size];
                let some = share_in_units(filters, FILTERS, parts, part);
                // SAFETY: a `Planar` proves AVX2, and the tasks' outputs do not overlap.
                unsafe {
                    let Steps { flip, zero } = planar.steps;
                    if let Some(axes) = windows {
                        unfold((x, zero ^ flip), (axes, channels), own.clone(), unfolded);
                        let x = (&unfolded[..terms * own.len()], own.len());
                        interleave(x, flip, 0..own.len(), (units, depth));
                    } else {
                        interleave((x, pixels), flip, own.clone(), (units, depth));
                    }
                    match w.panels.kernel.method {
                        Method::Quads => multiply::<2>(planar, planes, (units, own), w, some),
                        _ => multiply::<1>(planar, planes, (units, own), w, some),
                    }
                }
            }
        });
    });
    true
}

/// Writes `depth` units for each chunk of some pixels, XORed with `flip`.
#[target_feature(enable = "avx2")]
fn interleave(
    (x, pixels): (&[u8], usize),
    flip: u8,
    own: Range<usize>,
    (units, depth): (&mut [Units], usize),
) {
    let (last, flip) = (x.len() / pixels - 1, _mm_set1_epi8(flip as i8));
    for unit in 0..depth {
        // A term that is not there has weights of 0.
        let plane = |at: usize| &x[(4 * unit + at).min(last) * pixels..][own.clone()];
        let planes = [plane(0), plane(1), plane(2), plane(3)];
        for chunk in 0..own.len().div_ceil(CHUNK) {
            let left = (chunk * CHUNK).min(own.len() - CHUNK);
            let row = |at: usize| {
                prefetch(planes[at].as_ptr().wrapping_add(4 * pixels + left));
                let bytes = planes[at][left..].first_chunk::<CHUNK>().expect("it lies within");
                _mm_xor_si128(cast(*bytes), flip)
            };
            let (a, b, c, d) = (row(0), row(1), row(2), row(3));
            let low = [_mm_unpacklo_epi8(a, b), _mm_unpacklo_epi8(c, d)];
            let high = [_mm_unpackhi_epi8(a, b), _mm_unpackhi_epi8(c, d)];
            units[chunk * depth + unit] = cast([
                _mm_unpacklo_epi16(low[0], low[1]),
                _mm_unpackhi_epi16(low[0], low[1]),
                _mm_unpacklo_epi16(high[0], high[1]),
                _mm_unpackhi_epi16(high[0], high[1]),
            ]);
        }
    }
}

/// Writes some filters' results for the pixels whose units are given, `STEP` units at a time. The
/// image's outputs start at this plane.
///
/// # Safety
/// Nothing else reaches those outputs.
#[target_feature(enable = "avx2")]
unsafe fn multiply<const STEP: usize>(
    planar: &Planar,
    (plane, pixels): (usize, usize),
    (units, own): (&[Units], Range<usize>),
    w: Filters,
    filters: Range<usize>,
) {
    let (depth, steps) = (w.panels.depth(), planar.requantizer.steps);
    let panels: &[Weights] = w.units.as_chunks().0.as_chunks().0;
    for top in filters.clone().step_by(FILTERS) {
        let (panel, place) = (top / FILTERS / TILES, top / FILTERS % TILES);
        let weights = (&panels[panel * depth..][..depth], place, &w.repeats.0[top / FILTERS][..]);
        // Each tile fetches its share of the next panel.
        let (ahead, share) =
            (weights.0.as_ptr_range().end.cast::<u8>(), size_of_val(weights.0) / TILES);
        for line in (place * share..(place + 1) * share).step_by(CACHE_LINE) {
            prefetch(ahead.wrapping_add(line));
        }
        let (mut initial, mut factors) = ([0; FILTERS], [0.0; FILTERS]);
        let mut targets: [&mut [u8]; FILTERS] = Default::default();
        for (at, filter) in (top..filters.end.min(top + FILTERS)).enumerate() {
            let total = w.panels.panels[panel].sums[place * FILTERS + at];
            initial[at] =
                planar.bias(filter).wrapping_sub(total.wrapping_mul(planar.steps.zero.into()));
            factors[at] = planar.requantizer.factors[filter];
            // SAFETY: the caller's promise.
            targets[at] =
                unsafe { planar.y.slice((plane + filter) * pixels + own.start, own.len()) };
        }
        let round = |sums, factors| {
            let order = _mm256_setr_epi32(0, 4, 1, 5, 2, 6, 3, 7);
            _mm256_permutevar8x32_epi32(requantize(sums, factors, steps), order)
        };
        for (left, units) in (0..own.len()).step_by(CHUNK).zip(units.chunks_exact(depth)) {
            let end = own.len().min(left + CHUNK);
            if end - left > LANES {
                let ([a, b, c, d], [e, f, g, h]) =
                    (tile::<STEP, 2>(units, weights, initial), factors);
                let first = round([a[0], a[1], b[0], b[1]], [e, e, f, f]);
                let second = round([c[0], c[1], d[0], d[1]], [g, g, h, h]);
                store::<CHUNK>(&mut targets, end, cast([first, second]));
            } else {
                let [[a], [b], [c], [d]] = tile::<STEP, 1>(units, weights, initial);
                store::<LANES>(&mut targets, end, cast(round([a, b, c, d], factors)));
            }
        }
    }
}

/// Writes results so that they stop at `end`. A filter that is not there has an empty target.
#[inline(always)]
fn store<const N: usize>(
    targets: &mut [&mut [u8]; FILTERS],
    end: usize,
    results: [[u8; N]; FILTERS],
) {
    for (target, results) in targets.iter_mut().zip(results) {
        if let Some(target) = target.get_mut(end - N..end) {
            target.copy_from_slice(&results);
        }
    }
}

/// The sums of the filters at one place in a panel, for the last `VECTORS` vectors of a chunk.
#[inline]
#[target_feature(enable = "avx2")]
fn tile<const STEP: usize, const VECTORS: usize>(
    units: &[Units],
    (panel, place, repeats): (&[Weights], usize, &[Repeat]),
    initial: [i32; FILTERS],
) -> [[__m256i; VECTORS]; FILTERS] {
    let mut sums = [[_mm256_setzero_si256(); VECTORS]; FILTERS];
    for (sums, initial) in sums.iter_mut().zip(initial) {
        *sums = [_mm256_set1_epi32(initial); VECTORS];
    }
    let product = |units: &Units, vector: usize, weights: i32| {
        _mm256_maddubs_epi16(cast(units[2 - VECTORS + vector]), _mm256_set1_epi32(weights))
    };
    let add_step =
        |sum, pairs| if STEP > 1 { add_halves_256(sum, pairs) } else { add_halves(sum, pairs) };
    for (units, weights) in units.as_chunks::<STEP>().0.iter().zip(panel.as_chunks::<STEP>().0) {
        for (filter, sums) in sums.iter_mut().enumerate() {
            for (vector, sum) in sums.iter_mut().enumerate() {
                let unit =
                    |at: usize| product(&units[at], vector, weights[at][place % TILES][filter]);
                *sum = add_step(
                    *sum,
                    (1..STEP).fold(unit(0), |words, at| _mm256_add_epi16(words, unit(at))),
                );
            }
        }
    }
    for repeat in repeats {
        for (sums, &(unit, weights)) in sums.iter_mut().zip(repeat) {
            for (vector, sum) in sums.iter_mut().enumerate() {
                *sum = add_halves(*sum, product(&units[unit as usize], vector, weights));
            }
        }
    }
    sums
}
