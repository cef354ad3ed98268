//! Takes runs of tiles from the input's bundles to the output's: transforms, products, and back.

use std::hint::black_box;
use std::ops::Range;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;

use super::filters::Filters;
use super::screen::Leaders;
use super::{BAND, BUNDLE, DEPTH, Winograd, plain, transforms};
use crate::conv::Convolution;
use crate::disjoint::Disjoint;
use crate::machine::{Machine, share};
use crate::matmul::{HEIGHT, Matrix, PRODUCTS_PER_COST, Panels, Tiled};
use crate::simd::Simd;
use crate::vector::{Floats, with_floats};
use crate::workspace::with_workspace;

/// The most tiles that are transformed together. The filters are transformed for each such run.
const RUN: usize = 30;
/// The filters that are transformed together, unless a panel has more.
const SPAN: usize = 32;

pub struct Work<'a> {
    pub plan: Winograd,
    pub simd: Simd,
    pub convolution: &'a Convolution<'a>,
    /// The tiles down and across an image.
    pub grid: [usize; 2],
    /// The input's bundles, and the output's.
    pub x: &'a [f32],
    pub sums: Disjoint<'a, f32>,
    /// For each pixel of the input.
    pub leaders: &'a [Leaders],
    pub filters: Filters<'a>,
}

impl Work<'_> {
    /// Fills `sums`. Gives how many times a band's outputs at one pixel were summed again, and in
    /// how many parts the threads shared out the tiles.
    pub fn compute(&self, machine: &Machine) -> (usize, usize) {
        let (Winograd { side, filters, channels, .. }, points) = (self.plan, self.plan.points());
        let (tiles, bands) =
            (self.convolution.batch * self.grid[0] * self.grid[1], filters.div_ceil(BAND));
        let cost = (tiles * points).saturating_mul(filters * channels) / PRODUCTS_PER_COST;
        // Tasks that share tiles each transform them, and so do tasks that share filters.
        let wanted = machine.task_count(cost).min(machine.pool.threads());
        let (strips, mut runs) = (tiles.div_ceil(HEIGHT), tiles.div_ceil(RUN));
        if runs >= wanted || bands < wanted {
            runs = runs.next_multiple_of(wanted).min(strips);
        }
        let band_parts = wanted.div_ceil(runs).min(bands);
        // A cache line between points keeps a tile's from sharing one set of the cache.
        let (longest, pitch) = (tiles.div_ceil(runs), channels.next_multiple_of(BUNDLE));
        let [inputs_len, products_len, block_len] =
            [longest * pitch, longest * BAND, DEPTH * self.span()]
                .map(|len| points * (len + BUNDLE));
        let repeated = AtomicUsize::new(0);
        machine.for_ranges(runs * band_parts, cost, &|tasks| {
            with_workspace(inputs_len + products_len + block_len.max(plain::SPACE), |memory| {
                let (inputs, rest) = memory.split_at_mut(inputs_len);
                let (products, block) = rest.split_at_mut(products_len);
                let mut doubtful = Vec::new();
                for task in tasks {
                    let run = share(tiles, runs, task / band_parts);
                    with_floats!(self.simd, V => match side {
                        4 => self.transform_inputs::<V, 4>(run.clone(), pitch, inputs),
                        _ => self.transform_inputs::<V, 6>(run.clone(), pitch, inputs),
                    });
                    for band in share(bands, band_parts, task % band_parts) {
                        let transformed = &mut block[..block_len];
                        self.multiply(run.len(), band, (inputs, pitch), transformed, products);
                        // Each task has its own tiles or its own filters, and so its own sums.
                        for (index, tile) in run.clone().enumerate() {
                            let mut sizes = [0.0; BAND];
                            let from = (&*products, index);
                            with_floats!(self.simd, V => match side {
                                4 => self.transform_outputs::<V, 4>(tile, band, from, &mut sizes),
                                _ => self.transform_outputs::<V, 6>(tile, band, from, &mut sizes),
                            });
                            with_floats!(self.simd, V => {
                                self.screen::<V>(tile, band, &sizes, &mut doubtful)
                            });
                        }
                        // SAFETY: as above.
                        unsafe { self.sum_plainly(&doubtful, band, block) };
                        repeated.fetch_add(doubtful.len(), Relaxed);
                        doubtful.clear();
                    }
                }
            });
        });
        (repeated.into_inner(), wanted.min(runs))
    }

    fn span(&self) -> usize {
        SPAN.max(self.filters.width)
    }

    /// The filters of a band, in whole bundles.
    #[inline(always)]
    pub fn columns(&self, band: usize) -> usize {
        BAND.min(self.plan.filters - band * BAND).next_multiple_of(BUNDLE)
    }

    /// Where the sums of an image start for the vector that begins with this filter. Those of each
    /// pixel lie `BUNDLE` further on.
    #[inline(always)]
    pub fn sums_of(&self, image: usize, filter: usize) -> *mut f32 {
        let len = self.convolution.axes[0].output * self.convolution.axes[1].output * BUNDLE;
        let bundle = image * self.plan.filters.div_ceil(BUNDLE) + filter / BUNDLE;
        self.sums.address(bundle * len, len).wrapping_add(filter % BUNDLE)
    }

    /// Fills `products`, which is [point, tile, band], from [point, tile, pitch]. `block` is working
    /// space.
    fn multiply(
        &self,
        tiles: usize,
        band: usize,
        (inputs, pitch): (&[f32], usize),
        block: &mut [f32],
        products: &mut [f32],
    ) {
        let (kernel, points) = (f32::microkernel(self.simd), self.plan.points());
        let [input_stride, block_stride, product_stride] =
            [inputs.len(), block.len(), products.len()].map(|len| len / points);
        let (columns, products) = (self.columns(band), Disjoint::new(products));
        let (span, width, all) = (self.span(), kernel.width, self.plan.channels);
        for left in (0..columns).step_by(span) {
            let (first, columns) = (band * BAND + left, span.min(columns - left));
            for channels in self.filters.passes() {
                for offset in (0..columns).step_by(width) {
                    let taps = self.filters.taps(first + offset, channels.clone());
                    let own = width.min(columns - offset);
                    let target = (&mut block[offset * DEPTH..], block_stride);
                    with_floats!(self.simd, V => match self.plan.side {
                        4 => self.filters.transform::<V, 4>(taps, own, target),
                        _ => self.filters.transform::<V, 6>(taps, own, target),
                    });
                }
                // The products fetch the taps that are transformed next.
                let (filter, from) =
                    if channels.end < all { (first, channels.end) } else { (first + span, 0) };
                let mut ahead = (filter..filter + span).step_by(width).flat_map(|filter| {
                    let taps = self.filters.taps(filter, from..all.min(from + DEPTH));
                    taps.chunks(9 * DEPTH * span / points)
                });
                for point in 0..points {
                    let a = Matrix::dense(&inputs[point * input_stride..], tiles, pitch);
                    let b = Panels {
                        elements: &block[point * block_stride..],
                        stride: DEPTH * width,
                        columns,
                        ahead: ahead.next().unwrap_or_default(),
                    };
                    let a = a.block(0..tiles, channels.clone());
                    let place = (point * product_stride + left, BAND);
                    // SAFETY: the products are borrowed here alone.
                    unsafe { kernel.multiply(a, b, &products, place, channels.start > 0, drop) };
                }
            }
        }
    }

    /// A tile's image, and the row and column of its first output.
    #[inline(always)]
    pub fn locate(&self, tile: usize) -> [usize; 3] {
        let (rest, step) = (tile / self.grid[1], self.plan.side - 2);
        [rest / self.grid[0], rest % self.grid[0] * step, tile % self.grid[1] * step]
    }

    /// Fills [point, tile, pitch] for some tiles.
    ///
    /// # Safety
    /// The CPU has `V`'s level.
    #[inline(always)]
    unsafe fn transform_inputs<V: Floats, const N: usize>(
        &self,
        run: Range<usize>,
        pitch: usize,
        target: &mut [f32],
    ) {
        let (down, across) = (self.convolution.axes[0], self.convolution.axes[1]);
        let (bundle_len, stride) = (down.input * across.input * BUNDLE, target.len() / (N * N));
        assert!(run.len() * pitch <= stride);
        for (index, tile) in run.enumerate() {
            let [image, top, left] = self.locate(tile);
            let (top, left) = (top.wrapping_sub(down.pads[0]), left.wrapping_sub(across.pads[0]));
            let x = self.x[image * (pitch / BUNDLE) * bundle_len..][..pitch / BUNDLE * bundle_len]
                .as_ptr();
            for channel in (0..pitch).step_by(V::LANES) {
                // SAFETY: only pixels of the image are read, and the target was checked above.
                unsafe {
                    let x = x.wrapping_add(channel / BUNDLE * bundle_len + channel % BUNDLE);
                    let mut rows = [[V::splat(0.0); N]; N];
                    for (row, values) in rows.iter_mut().enumerate() {
                        let row = top.wrapping_add(row);
                        if row >= down.input {
                            continue;
                        }
                        let mut pixels = [V::splat(0.0); N];
                        for (column, pixel) in pixels.iter_mut().enumerate() {
                            let column = left.wrapping_add(column);
                            if column < across.input {
                                *pixel = V::load(x.add((row * across.input + column) * BUNDLE));
                            }
                        }
                        *values = transforms::input(pixels);
                    }
                    let target = target.as_mut_ptr().add(index * pitch + channel);
                    // Hidden, or the compiler keeps a pointer for each point, on the stack.
                    let stride = black_box(stride);
                    for column in 0..N {
                        for (row, point) in
                            transforms::input(column_of(&rows, column)).iter().enumerate()
                        {
                            point.store(target.add((row * N + column) * stride));
                        }
                    }
                }
            }
        }
    }

    /// Turns one tile of [point, tile, band] into its sums. For each filter, `sizes` gets the most
    /// that a sum of the tile could be if none of its points cancelled.
    ///
    /// # Safety
    /// The CPU has `V`'s level, and nothing else reaches those sums.
    #[inline(always)]
    unsafe fn transform_outputs<V: Floats, const N: usize>(
        &self,
        tile: usize,
        band: usize,
        (products, index): (&[f32], usize),
        sizes: &mut [f32; BAND],
    ) {
        let (height, width) = (self.convolution.axes[0].output, self.convolution.axes[1].output);
        let ([image, top, left], stride) = (self.locate(tile), products.len() / (N * N));
        assert!((index + 1) * BAND <= stride);
        for filter in (0..self.columns(band)).step_by(V::LANES) {
            // SAFETY: the products were checked above, and only pixels of the image are written.
            unsafe {
                let (products, zero) =
                    (products.as_ptr().add(index * BAND + filter), V::splat(0.0));
                let (mut columns, mut column_sizes) = ([[zero; N]; N], [zero; N]);
                for column in 0..N {
                    let mut points = [zero; N];
                    for (row, point) in points.iter_mut().enumerate() {
                        *point = V::load(products.add((row * N + column) * stride));
                    }
                    columns[column] = transforms::output(points);
                    column_sizes[column] = transforms::output_size(points);
                }
                transforms::output_size(column_sizes).store(sizes.as_mut_ptr().add(filter));
                let y = self.sums_of(image, band * BAND + filter);
                for row in 0..(N - 2).min(height - top) {
                    let y = y.add(((top + row) * width + left) * BUNDLE);
                    let sums = transforms::output(column_of(&columns, row));
                    for (column, &sum) in sums[..N - 2].iter().enumerate() {
                        if left + column < width {
                            sum.store(y.add(column * BUNDLE));
                        }
                    }
                }
            }
        }
    }
}

#[inline(always)]
fn column_of<V: Copy, const N: usize>(rows: &[[V; N]; N], column: usize) -> [V; N] {
    let mut values = rows[0];
    for (value, row) in values.iter_mut().zip(rows) {
        *value = row[column];
    }
    values
}
