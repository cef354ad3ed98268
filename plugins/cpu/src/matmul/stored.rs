//! A constant `f32` B, in panels of the narrowest [`Format`] that holds it.
//!
//! A few rows read the panels where they lie. More rows get them from `tiling`, a block at a time. The
//! sums are made in the same order either way, so the format changes no bit of a result.

use std::ops::Range;

use super::format::{Format, Widens};
use super::matrix::Matrix;
use super::microkernel::{CACHE_LINE, HEIGHT, Tiled};
use super::pack::pack;
use super::streams::{LEAD, STREAMS, abreast, read_ahead, share_panels};
use super::tiling::{Encoded, Finish, PRODUCTS_PER_COST, Right, depth_parts};
use crate::disjoint::Disjoint;
use crate::machine::{Machine, share};
use crate::simd::Simd;
use crate::vector::{Vector, with_floats};
use crate::workspace::with_workspace;

/// Fewer weights stay in cache, where widening them would only cost time.
const FEWEST_NARROWED: usize = 16 << 10;
/// Up to this many rows are not worth widening a block of panels for.
const FEW_ROWS: usize = 8;
/// Panels of fewer bytes are taken to be in cache.
const CACHED_BYTES: usize = 128 << 10;
/// The fewest terms that are taken from one panel before the next has its turn.
const SHORTEST_TURN: usize = 8;
/// How many rows of a panel are narrowed at a time.
const NARROWED_ROWS: usize = 1024;

#[derive(Clone, Copy)]
pub struct Stored<'a> {
    simd: Simd,
    format: Format,
    /// Whole panels, as words so that they are aligned.
    words: &'a [f32],
    depth: usize,
    width: usize,
}

pub fn format_for(simd: Simd, b: Matrix<f32>) -> Format {
    if b.rows * b.columns < FEWEST_NARROWED { Format::F32 } else { Format::narrowest(simd, b.span) }
}

/// The words that a B of these sizes takes.
pub fn stored_len(simd: Simd, format: Format, [k, n]: [usize; 2]) -> usize {
    k * n.next_multiple_of(f32::microkernel(simd).width) * format.size() / size_of::<f32>()
}

/// Fills `words` with a matrix that is not empty.
pub fn store(machine: &Machine, format: Format, b: Matrix<f32>, words: &mut [f32]) {
    let (simd, width) = (machine.simd, f32::microkernel(machine.simd).width);
    if format == Format::F32 {
        return super::pack::pack_in_parallel(machine, b, width, words);
    }
    let (row_bytes, cost) = (width * format.size(), 4 * words.len());
    let bytes: &mut [u8] = bytemuck::cast_slice_mut(words);
    machine.for_rows(bytes, b.rows * row_bytes, cost, &|first, bytes| {
        with_workspace(NARROWED_ROWS * width, |wide: &mut [f32]| {
            for (panel, bytes) in (first..).zip(bytes.chunks_mut(b.rows * row_bytes)) {
                let columns = panel * width..b.columns.min((panel + 1) * width);
                for (part, bytes) in bytes.chunks_mut(NARROWED_ROWS * row_bytes).enumerate() {
                    let (top, rows) = (part * NARROWED_ROWS, bytes.len() / row_bytes);
                    pack(simd, b.block(top..top + rows, columns.clone()), width, wide);
                    simd.run(
                        #[inline(always)]
                        |_| format.store(&wide[..rows * width], bytes),
                    );
                }
            }
        });
    });
}

impl<'a> Stored<'a> {
    /// `memory` starts with what [`store`] wrote.
    pub fn new(simd: Simd, format: Format, [k, n]: [usize; 2], memory: &'a [f32]) -> Self {
        let words = &memory[..stored_len(simd, format, [k, n])];
        Self { simd, format, words, depth: k, width: f32::microkernel(simd).width }
    }

    pub fn right(&self) -> Right<'_, f32> {
        if self.format == Format::F32 { Right::Packed(self.words) } else { Right::Encoded(self) }
    }

    /// These rows of a panel.
    #[inline(always)]
    fn rows(&self, panel: usize, rows: Range<usize>) -> &'a [f32] {
        let each = self.width * self.format.size() / size_of::<f32>();
        &self.words[(panel * self.depth + rows.start) * each..][..rows.len() * each]
    }

    /// Whether [`Self::multiply_few`] is the faster way for so many rows.
    pub fn are_few(&self, rows: usize) -> bool {
        let most = if self.format == Format::F32 { HEIGHT } else { FEW_ROWS };
        rows == 1 || rows <= most && size_of_val(self.words) >= CACHED_BYTES
    }

    /// Multiplies a few rows by B, reading it once and in place.
    pub fn multiply_few(
        &self,
        machine: &Machine,
        a: Matrix<f32>,
        finish: Option<Finish<f32>>,
        y: &mut [f32],
    ) {
        assert!(a.is_in_bounds() && a.columns == self.depth);
        let (Self { width, depth, .. }, n, y) = (*self, y.len() / a.rows, Disjoint::new(y));
        let sizes = [size_of_val(self.words), a.rows.max(HEIGHT) * n * depth / PRODUCTS_PER_COST];
        let parts = depth_parts(&f32::microkernel(self.simd), depth);
        let each = padded(a.rows) * width;
        share_panels(machine, n.div_ceil(width), sizes, &|panels| {
            let columns = panels.start * width..n.min(panels.end * width);
            // SAFETY: the ranges are disjoint, and one row is in use at a time.
            let y = |row: usize| unsafe { y.slice(row * n + columns.start, columns.len()) };
            with_workspace(STREAMS * each, |sums: &mut [f32]| {
                for (group, count) in abreast(panels.clone()) {
                    for part in 0..parts {
                        let terms = share(depth, parts, part);
                        let b = group.map(|panel| self.rows(panel, terms.clone()).as_ptr().cast());
                        let (a, b) = (a.block(0..a.rows, terms), (b, count));
                        with_floats!(self.simd, V => match self.format {
                            Format::F32 => sum::<V>(Format::F32, a, b, sums),
                            Format::F16 => sum::<V>(Format::F16, a, b, sums),
                            Format::BF16 => sum::<V>(Format::BF16, a, b, sums),
                        });
                        for (panel, sums) in group[..count].iter().zip(sums.chunks(each)) {
                            for (row, sums) in sums.chunks(width).take(a.rows).enumerate() {
                                let y = &mut y(row)[(panel - panels.start) * width..];
                                for (y, sum) in y.iter_mut().zip(sums) {
                                    *y = if part == 0 { *sum } else { sum + *y };
                                }
                            }
                        }
                    }
                }
            });
            if let Some(finish) = finish {
                (0..a.rows).for_each(|row| finish(row, columns.clone(), y(row)));
            }
        });
    }
}

/// The rows that [`sum`] computes. Several go in strips of four, and a last one of two.
#[inline(always)]
fn padded(rows: usize) -> usize {
    if rows == 1 { 1 } else { rows.next_multiple_of(2) }
}

/// Multiplies A by the first `count` panels, which all arrive from memory together. Registers hold the
/// sums of all for one row, and for more the panels take turns. `sums` gets [`padded`] rows for each.
///
/// # Safety
/// The CPU has `V`'s level. A is in bounds, and every panel has a row of that level's width for each
/// of its columns.
#[inline(always)]
unsafe fn sum<V: Widens>(
    format: Format,
    a: Matrix<f32>,
    (panels, count): ([*const u8; STREAMS], usize),
    sums: &mut [f32],
) {
    let width = vectors_across::<V>() * V::LANES;
    let (row_bytes, each) = (width * format.size(), padded(a.rows) * width);
    sums[..STREAMS * each].fill(0.0);
    let sums = sums.as_mut_ptr();
    // SAFETY: the caller's promise, and the length of `sums` was checked above.
    unsafe {
        if a.rows == 1 {
            return add_terms::<V, 1, STREAMS>(format, a, panels, sums);
        }
        let turn = (LEAD / row_bytes).max(SHORTEST_TURN);
        for first in (0..a.columns).step_by(turn) {
            for (index, panel) in panels[..count].iter().enumerate() {
                for top in (0..a.rows).step_by(4) {
                    let a = a.block(top..a.rows, first..a.columns.min(first + turn));
                    let (b, sums) = (panel.add(first * row_bytes), sums.add(index * each));
                    match a.rows {
                        ..=2 => add_terms::<V, 2, 1>(format, a, [b], sums.add(top * width)),
                        _ => add_terms::<V, 4, 1>(format, a, [b], sums.add(top * width)),
                    }
                }
            }
        }
    }
}

/// Adds to `sums` the products of A's first rows and each panel. A's last row stands in for any that
/// it lacks.
///
/// # Safety
/// As for [`sum`], and `sums` has `ROWS` rows for each panel.
#[inline(always)]
unsafe fn add_terms<V: Widens, const ROWS: usize, const PANELS: usize>(
    format: Format,
    a: Matrix<f32>,
    panels: [*const u8; PANELS],
    sums: *mut f32,
) {
    let across = vectors_across::<V>();
    let row_bytes = across * V::LANES * format.size();
    // SAFETY: the caller's promise.
    unsafe {
        let (mut rows, mut tiles) = ([a.span.as_ptr(); ROWS], [[[V::splat(0.0); 4]; ROWS]; PANELS]);
        for (index, row) in rows.iter_mut().enumerate() {
            *row = row.add(a.position(index.min(a.rows - 1), 0));
        }
        for (row, vectors) in tiles.as_flattened_mut().iter_mut().enumerate() {
            for (at, sum) in vectors[..across].iter_mut().enumerate() {
                *sum = V::load(sums.add((row * across + at) * V::LANES));
            }
        }
        for term in 0..a.columns {
            for (panel, tile) in panels.iter().zip(&mut tiles) {
                let (b, mut weights) = (panel.add(term * row_bytes), [V::splat(0.0); 4]);
                for line in 0..row_bytes.div_ceil(CACHE_LINE) {
                    read_ahead(b.add(line * CACHE_LINE));
                }
                for (at, weights) in weights[..across].iter_mut().enumerate() {
                    *weights = format.load(b, at);
                }
                for (row, sums) in rows.iter().zip(tile) {
                    let factor = V::splat(*row.offset(term as isize * a.column_stride));
                    for (sum, weights) in sums[..across].iter_mut().zip(weights) {
                        *sum = factor.mul_add(weights, *sum);
                    }
                }
            }
        }
        for (row, vectors) in tiles.as_flattened().iter().enumerate() {
            for (at, sum) in vectors[..across].iter().enumerate() {
                sum.store(sums.add((row * across + at) * V::LANES));
            }
        }
    }
}

/// How many vectors wide the `f32` microkernel's panels are at `V`'s level.
pub const fn vectors_across<V: Vector>() -> usize {
    if V::LANES == 16 { 4 } else { 2 }
}

impl Encoded<f32> for Stored<'_> {
    fn unit(&self) -> usize {
        1
    }

    fn decode(&self, depth: Range<usize>, panels: Range<usize>, target: &mut [f32]) {
        let each = depth.len() * self.width;
        for (panel, target) in panels.zip(target.chunks_exact_mut(each)) {
            let from = self.rows(panel, depth.clone()).as_ptr().cast();
            // The rows hold as many values as the target does.
            with_floats!(self.simd, V => {
                for (index, target) in target.chunks_exact_mut(V::LANES).enumerate() {
                    self.format.load::<V>(from, index).store(target.as_mut_ptr());
                }
            });
        }
    }

    fn source(&self, panels: Range<usize>) -> &[f32] {
        self.rows(panels.start, 0..panels.len() * self.depth)
    }
}
