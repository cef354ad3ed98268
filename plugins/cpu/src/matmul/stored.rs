//! A constant `f32` B, in panels of the narrowest [`Format`] that holds it.
//!
//! One row reads the panels where they lie. More rows get them from `tiling`, a block at a time. The
//! sums are made in the same order either way, so the format changes no bit of a result.

use std::ops::Range;

use super::format::{Format, Widens};
use super::matrix::Matrix;
use super::microkernel::{CACHE_LINE, HEIGHT, MOST_COLUMNS, Tiled};
use super::pack::pack;
use super::streams::{STREAMS, abreast, read_ahead, share_panels};
use super::tiling::{Encoded, Finish, PRODUCTS_PER_COST, Right, depth_parts};
use crate::disjoint::Disjoint;
use crate::machine::{Machine, share};
use crate::simd::Simd;
use crate::vector::{Vector, with_floats};
use crate::workspace::with_workspace;

/// Fewer weights stay in cache, where widening them would only cost time.
const FEWEST_NARROWED: usize = 16 << 10;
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

    /// Multiplies a matrix of one row by B.
    pub fn multiply_row(
        &self,
        machine: &Machine,
        a: Matrix<f32>,
        finish: Option<Finish<f32>>,
        y: &mut [f32],
    ) {
        assert!(a.is_in_bounds() && a.columns == self.depth);
        let (n, y) = (y.len(), Disjoint::new(y));
        let sizes = [size_of_val(self.words), HEIGHT * n * self.depth / PRODUCTS_PER_COST];
        let parts = depth_parts(&f32::microkernel(self.simd), self.depth);
        share_panels(machine, n.div_ceil(self.width), sizes, &|panels| {
            let columns = panels.start * self.width..n.min(panels.end * self.width);
            // SAFETY: the ranges are disjoint.
            let y = unsafe { y.slice(columns.start, columns.len()) };
            for (group, count) in abreast(panels.clone()) {
                for part in 0..parts {
                    let depth = share(self.depth, parts, part);
                    let (a, mut sums) = (a.block(0..1, depth.clone()), [[0.0; _]; _]);
                    let b = group.map(|panel| self.rows(panel, depth.clone()).as_ptr().cast());
                    with_floats!(self.simd, V => match self.format {
                        Format::F32 => sum::<V>(Format::F32, a, b, &mut sums),
                        Format::F16 => sum::<V>(Format::F16, a, b, &mut sums),
                        Format::BF16 => sum::<V>(Format::BF16, a, b, &mut sums),
                    });
                    for (panel, sums) in group[..count].iter().zip(&sums) {
                        let y = &mut y[(panel - panels.start) * self.width..];
                        for (y, sum) in y.iter_mut().zip(&sums[..self.width]) {
                            *y = if part == 0 { *sum } else { sum + *y };
                        }
                    }
                }
            }
            if let Some(finish) = finish {
                finish(0, columns, y);
            }
        });
    }
}

/// Multiplies a row by each of some panels.
///
/// # Safety
/// The CPU has `V`'s level. A is in bounds, and each panel has a row of that level's width for each
/// of its columns.
#[inline(always)]
unsafe fn sum<V: Widens>(
    format: Format,
    a: Matrix<f32>,
    panels: [*const u8; STREAMS],
    results: &mut [[f32; MOST_COLUMNS]; STREAMS],
) {
    let across = vectors_across::<V>();
    let row_bytes = across * V::LANES * format.size();
    // SAFETY: the caller's promise.
    unsafe {
        let (first, mut sums) = (a.span.as_ptr().add(a.origin), [[V::splat(0.0); 4]; STREAMS]);
        for term in 0..a.columns {
            let factor = V::splat(*first.offset(term as isize * a.column_stride));
            for (panel, sums) in panels.iter().zip(&mut sums) {
                let row = panel.add(term * row_bytes);
                for line in 0..row_bytes.div_ceil(CACHE_LINE) {
                    read_ahead(row.add(line * CACHE_LINE));
                }
                for (index, sum) in sums[..across].iter_mut().enumerate() {
                    *sum = factor.mul_add(format.load(row, index), *sum);
                }
            }
        }
        for (sums, results) in sums.iter().zip(results) {
            for (index, sum) in sums[..across].iter().enumerate() {
                sum.store(results.as_mut_ptr().add(index * V::LANES));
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
