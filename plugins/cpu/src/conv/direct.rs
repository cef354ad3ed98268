//! Convolution as the product of the filters, read where they lie, and the windows, which are packed
//! one cache-sized block at a time.

use std::ops::Range;

use plugbay_api::Result;

use super::{Convolution, Scratch};
use crate::disjoint::Disjoint;
use crate::machine::{Machine, share, share_in_units};
use crate::matmul::{HEIGHT, Matrix, Microkernel, PRODUCTS_PER_COST, Panels, Tiled};
use crate::simd::Simd;
use crate::vector::{Floats, MOST_LANES, Vector, with_floats};
use crate::window::{Axis, Staging, product};
use crate::workspace::with_workspace;

/// The most elements in a block of windows, which stays in the L2 cache.
const BLOCK: usize = 40 << 10;
/// The fewest and the most outputs of one plane that a block should span.
const COLUMNS: Range<usize> = 64..512;

pub fn convolve(
    machine: &Machine,
    convolution: &Convolution,
    scratch: Scratch,
    y: &mut [f32],
) -> Result<()> {
    let Convolution { batch, groups, channels, filters, ref axes, x, .. } = *convolution;
    // A 1 × 1 convolution reads the input as it is, each plane as one row.
    let is_pointwise = axes.iter().all(Axis::is_pointwise);
    let size = product(axes, |axis| axis.output);
    let flat = [Axis { input: size, output: size, ..axes[0] }];
    let staging = Staging::new(if is_pointwise { &flat } else { axes })?;
    let (source, plane) = if is_pointwise {
        (x, size)
    } else {
        let staged = scratch((batch * groups * channels).saturating_mul(staging.staged))?;
        machine.for_rows(staged, staging.staged, 2 * staged.len(), &|first, staged| {
            for (plane, staged) in (first..).zip(staged.chunks_mut(staging.staged)) {
                staged.fill(0.0);
                staging.stage(machine.simd, &x[plane * staging.input..], 0.0, staged);
            }
        });
        (&*staged, staging.staged)
    };

    let (kernel, depth) = (f32::microkernel(machine.simd), channels * staging.taps.len());
    let passes = depth.div_ceil(BLOCK / COLUMNS.start);
    let panels_in_block = (BLOCK / depth.div_ceil(passes)).min(COLUMNS.end) / kernel.width;
    let cost = y.len().saturating_mul(depth) / PRODUCTS_PER_COST;
    // Tasks that share columns each pack them, so rows are cut only to give every thread a task.
    let (panels, products) = (size.div_ceil(kernel.width), batch * groups);
    let wanted = machine.task_count(cost).min(machine.pool.threads()).div_ceil(products);
    let mut column_parts = panels.div_ceil(panels_in_block);
    if size >= filters || column_parts > 2 * wanted {
        column_parts = column_parts.next_multiple_of(wanted).min(panels);
    }
    let row_parts =
        if column_parts.is_multiple_of(wanted) { 1 } else { wanted.min(filters.div_ceil(HEIGHT)) };

    let y = Disjoint::new(y);
    let work = Work { simd: machine.simd, convolution, staging, source, plane, kernel, passes, y };
    let room = panels.div_ceil(column_parts) * work.panel_stride(depth.div_ceil(passes));
    machine.for_ranges(products * column_parts * row_parts, cost, &|tiles| {
        with_workspace(room, |buffer| {
            for tile in tiles {
                let (rest, row_part) = (tile / row_parts, tile % row_parts);
                let rows = share_in_units(filters, HEIGHT, row_parts, row_part);
                let columns = share_in_units(size, kernel.width, column_parts, rest % column_parts);
                // SAFETY: the ranges are disjoint, so each tile is computed by one task.
                unsafe { work.compute_tile(rest / column_parts, rows, columns, buffer) }
            }
        });
    });
    Ok(())
}

struct Work<'a> {
    simd: Simd,
    convolution: &'a Convolution<'a>,
    staging: Staging,
    /// The staged planes, and the distance from one to the next.
    source: &'a [f32],
    plane: usize,
    kernel: Microkernel<f32>,
    /// How many parts each sum is taken in.
    passes: usize,
    y: Disjoint<'a, f32>,
}

impl Work<'_> {
    /// Each panel is followed by room for the last vector to run over.
    fn panel_stride(&self, depth: usize) -> usize {
        depth * self.kernel.width + MOST_LANES
    }

    /// Computes some filters' outputs in one group, which is counted across the batch.
    ///
    /// # Safety
    /// Nothing else computes these outputs at the same time.
    unsafe fn compute_tile(
        &self,
        group: usize,
        rows: Range<usize>,
        columns: Range<usize>,
        buffer: &mut [f32],
    ) {
        let Convolution { groups, channels, filters, w, .. } = *self.convolution;
        let (size, width) = (self.staging.output, self.kernel.width);
        let depth = channels * self.staging.taps.len();
        let stride = self.panel_stride(depth.div_ceil(self.passes));
        let mut pieces =
            self.staging.pieces(columns.clone(), with_floats!(self.simd, V => V::LANES), width);
        let bits = width.ilog2();
        pieces.iter_mut().for_each(|(_, to)| *to = (*to >> bits) * stride + (*to & (width - 1)));
        let own = Matrix::dense(&w[group % groups * filters * depth..], filters, depth);
        let source = &self.source[group * channels * self.plane..];
        let first = group * filters + rows.start;
        let start = |row: usize| (first + row) * size + columns.start;
        for pass in 0..self.passes {
            let terms = share(depth, self.passes, pass);
            with_floats!(self.simd, V => self.pack::<V>(source, terms.clone(), &pieces, buffer));
            let a = own.block(rows.clone(), terms);
            let b = Panels { elements: buffer, stride, columns: columns.len(), ahead: &[] };
            let finish = |done: Range<usize>| {
                for row in done.filter(|_| pass + 1 == self.passes) {
                    // SAFETY: the row lies in this tile.
                    let y = unsafe { self.y.slice(start(row), columns.len()) };
                    self.convolution.finish(self.simd, first + row, start(row), y);
                }
            };
            // SAFETY: the caller's promise.
            unsafe { self.kernel.multiply(a, b, &self.y, (start(0), size), pass > 0, finish) };
        }
    }

    /// Copies these terms of some windows into panels. Each piece says where a vector comes from and
    /// goes to, in rising order, so what one writes past its outputs is overwritten by another.
    ///
    /// # Safety
    /// The CPU has `V`'s level.
    #[inline(always)]
    unsafe fn pack<V: Floats>(
        &self,
        source: &[f32],
        terms: Range<usize>,
        pieces: &[(usize, usize)],
        panels: &mut [f32],
    ) {
        let (taps, (last_from, last_to)) = (&self.staging.taps, pieces[pieces.len() - 1]);
        let (mut channel, mut tap) = (terms.start / taps.len(), terms.start % taps.len());
        for row in 0..terms.len() {
            let source = &source[channel * self.plane + taps[tap]..];
            let target = &mut panels[row * self.kernel.width..][..last_to + V::LANES];
            if source.len() >= last_from + V::LANES {
                for &(from, to) in pieces {
                    // SAFETY: both sides have room for the last piece, which lies furthest.
                    unsafe {
                        V::load(source.as_ptr().add(from)).store(target.as_mut_ptr().add(to))
                    };
                }
            } else {
                for &(from, to) in pieces {
                    let count = V::LANES.min(source.len() - from);
                    target[to..][..count].copy_from_slice(&source[from..][..count]);
                }
            }
            (channel, tap) =
                if tap + 1 == taps.len() { (channel + 1, 0) } else { (channel, tap + 1) };
        }
    }
}
