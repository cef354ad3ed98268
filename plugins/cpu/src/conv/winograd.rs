//! 3 × 3 convolution by Winograd's method, in a quarter or four ninths of the multiplications.
//!
//! The channels are the vectors' lanes, so the input and the output pass through *bundles*: sixteen
//! planes, interleaved. Each of a tile's points is then one product of [tiles, C] and [C, M].

use std::ops::Range;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;

use plugbay_api::Result;

use super::{Convolution, Scratch, transforms};
use crate::disjoint::Disjoint;
use crate::machine::{Machine, share};
use crate::matmul::{HEIGHT, Matrix, PRODUCTS_PER_COST, Panels, Tiled, pack};
use crate::simd::Simd;
use crate::transpose::transpose;
use crate::vector::{Floats, MOST_LANES, with_floats};
use crate::workspace::with_workspace;

/// The planes in a bundle.
const BUNDLE: usize = MOST_LANES;
/// The filters that are applied together: whole panels, at every level.
const BAND: usize = 64;
/// The most tiles that are transformed together. The filters are read once for each such run.
const RUN: usize = 30;

#[derive(Clone, Copy)]
pub struct Winograd {
    /// The side of a tile of inputs: 4 or 6.
    pub side: usize,
    pub filters: usize,
    pub channels: usize,
}

impl Winograd {
    /// The faster size of tile for an output of this batch, height and width, any of which may be
    /// unknown. With few channels the transforms cost more than they save.
    pub fn choose(filters: usize, channels: usize, output: [i64; 3]) -> Option<Self> {
        let [batch, height, width] = output.map(|size| usize::try_from(size).ok());
        // Networks that have more channels at a layer have fewer pixels there.
        let guess = 3584 / channels.max(filters).max(1) + 1;
        let [height, width] = [height, width].map(|size| size.unwrap_or(guess));
        // Fetching a transformed weight from memory takes as long as using it on this many tiles.
        let cost = |side: usize| {
            let tiles = height.div_ceil(side - 2).saturating_mul(width.div_ceil(side - 2));
            tiles.saturating_mul(batch.unwrap_or(1)).max(24).saturating_mul(side * side)
        };
        let side = if cost(6) < cost(4) { 6 } else { 4 };
        (channels >= 16 && filters >= 16 && height.saturating_mul(width) >= 16).then_some(Self {
            side,
            filters,
            channels,
        })
    }

    fn points(self) -> usize {
        self.side * self.side
    }

    /// The transformed filters are [band, point, panel, channel, width].
    pub fn filters_len(self) -> usize {
        self.filters.next_multiple_of(BAND) * self.points() * self.channels
    }

    pub fn transform_filters(self, machine: &Machine, w: &[f32], transformed: &mut [f32]) {
        let (simd, depth) = (machine.simd, 9 * self.channels);
        let (width, band_len) =
            (f32::microkernel(simd).width, BAND * self.points() * self.channels);
        let w = Matrix::dense(w, self.filters, depth).transposed();
        machine.for_rows(transformed, band_len, 4 * transformed.len(), &|first, bands| {
            with_workspace(BAND * depth, |packed| {
                for (index, band) in (first..).zip(bands.chunks_mut(band_len)) {
                    let own = index * BAND..self.filters.min((index + 1) * BAND);
                    packed[own.len() * depth..].fill(0.0);
                    pack(simd, w.block(0..depth, own), width, packed);
                    with_floats!(simd, V => match self.side {
                        4 => transform_band::<V, 4>(packed, width, band),
                        _ => transform_band::<V, 6>(packed, width, band),
                    });
                }
            });
        });
    }

    /// Gives `false`, with `y` unwritten, if a sum is not finite. A NaN or an infinity spreads over
    /// its whole tile, so only a direct convolution can say which outputs it belongs in.
    pub fn convolve(
        self,
        machine: &Machine,
        convolution: &Convolution,
        transformed: &[f32],
        scratch: Scratch,
        y: &mut [f32],
    ) -> Result<bool> {
        let (simd, batch, axes) = (machine.simd, convolution.batch, &convolution.axes);
        let (inputs, outputs) = (axes[0].input * axes[1].input, axes[0].output * axes[1].output);
        let [bundles_in, bundles_out] = [self.channels, self.filters].map(|n| n.div_ceil(BUNDLE));
        // The planes of a bundle, which is counted across the batch.
        let planes = |bundle: usize, count: usize| {
            let (image, first) =
                (bundle / count.div_ceil(BUNDLE), bundle % count.div_ceil(BUNDLE) * BUNDLE);
            image * count + first..image * count + count.min(first + BUNDLE)
        };
        let x = scratch(batch * bundles_in * inputs * BUNDLE)?;
        machine.for_rows(x, inputs * BUNDLE, 4 * x.len(), &|first, x| {
            for (bundle, x) in (first..).zip(x.chunks_mut(inputs * BUNDLE)) {
                let own = planes(bundle, self.channels);
                if own.len() < BUNDLE {
                    x.fill(0.0);
                }
                transpose(
                    simd,
                    [own.len(), inputs],
                    (&convolution.x[own.start * inputs..], inputs),
                    (x, BUNDLE),
                );
            }
        });

        let sums = scratch(batch * bundles_out * outputs * BUNDLE)?;
        let grid = [0, 1].map(|axis| axes[axis].output.div_ceil(self.side - 2));
        let work =
            Work { plan: self, simd, convolution, grid, x, transformed, sums: Disjoint::new(sums) };
        if !work.compute(machine) {
            return Ok(false);
        }

        let (cost, y) = (4 * y.len(), Disjoint::new(y));
        machine.for_ranges(batch * bundles_out, cost, &|bundles| {
            for bundle in bundles {
                let own = planes(bundle, self.filters);
                // SAFETY: the ranges are disjoint, so each bundle's planes are one task's.
                let y = unsafe { y.slice(own.start * outputs, own.len() * outputs) };
                transpose(
                    simd,
                    [outputs, own.len()],
                    (&sums[bundle * outputs * BUNDLE..], BUNDLE),
                    (y, outputs),
                );
                for (plane, y) in own.zip(y.chunks_mut(outputs)) {
                    convolution.finish(simd, plane, plane * outputs, y);
                }
            }
        });
        Ok(true)
    }
}

/// Transforms panels of [channel, tap, width] into a band.
///
/// # Safety
/// The CPU has `V`'s level.
#[inline(always)]
unsafe fn transform_band<V: Floats, const N: usize>(
    packed: &[f32],
    width: usize,
    band: &mut [f32],
) {
    let point_len = band.len() / (N * N);
    for (index, filter) in packed.chunks_exact(9 * width).enumerate() {
        for lane in (0..width).step_by(V::LANES) {
            // SAFETY: each vector is a checked slice.
            unsafe {
                let mut columns = [[V::splat(0.0); N]; 3];
                for (column, target) in columns.iter_mut().enumerate() {
                    let mut taps = [target[0]; 3];
                    for (row, tap) in taps.iter_mut().enumerate() {
                        *tap = V::load(
                            filter[(3 * row + column) * width + lane..][..V::LANES].as_ptr(),
                        );
                    }
                    *target = transforms::filter(taps);
                }
                for (row, band) in band.chunks_exact_mut(N * point_len).enumerate() {
                    let points: [V; N] =
                        transforms::filter([columns[0][row], columns[1][row], columns[2][row]]);
                    for (column, point) in points.into_iter().enumerate() {
                        point.store(
                            band[column * point_len + index * width + lane..][..V::LANES]
                                .as_mut_ptr(),
                        );
                    }
                }
            }
        }
    }
}

struct Work<'a> {
    plan: Winograd,
    simd: Simd,
    convolution: &'a Convolution<'a>,
    /// The tiles down and across an image.
    grid: [usize; 2],
    /// The input's bundles, and the output's.
    x: &'a [f32],
    sums: Disjoint<'a, f32>,
    transformed: &'a [f32],
}

impl Work<'_> {
    /// Fills `sums`, and says whether all are finite.
    fn compute(&self, machine: &Machine) -> bool {
        let (Winograd { side, filters, channels }, points) = (self.plan, self.plan.points());
        let (tiles, bands) =
            (self.convolution.batch * self.grid[0] * self.grid[1], filters.div_ceil(BAND));
        let cost = (tiles * points).saturating_mul(filters * channels) / PRODUCTS_PER_COST;
        // Tasks that share tiles each transform them, and tasks that share filters each read them.
        let wanted = machine.task_count(cost).min(machine.pool.threads());
        let (strips, mut runs) = (tiles.div_ceil(HEIGHT), tiles.div_ceil(RUN));
        if runs >= wanted || bands < wanted {
            runs = runs.next_multiple_of(wanted).min(strips);
        }
        let band_parts = wanted.div_ceil(runs).min(bands);
        // A cache line between points keeps a tile's from sharing one set of the cache.
        let (longest, pitch) = (tiles.div_ceil(runs), channels.next_multiple_of(BUNDLE));
        let [input_stride, sum_stride] = [pitch, BAND].map(|row| longest * row + BUNDLE);
        let (kernel, finite) = (f32::microkernel(self.simd), AtomicBool::new(true));
        machine.for_ranges(runs * band_parts, cost, &|tasks| {
            with_workspace(points * (input_stride + sum_stride), |memory| {
                let (inputs, products) = memory.split_at_mut(points * input_stride);
                for task in tasks {
                    let run = share(tiles, runs, task / band_parts);
                    with_floats!(self.simd, V => match side {
                        4 => self.transform_inputs::<V, 4>(run.clone(), pitch, inputs),
                        _ => self.transform_inputs::<V, 6>(run.clone(), pitch, inputs),
                    });
                    for band in share(bands, band_parts, task % band_parts) {
                        let columns = BAND.min(filters - band * BAND).next_multiple_of(BUNDLE);
                        let y = Disjoint::new(products);
                        for point in 0..points {
                            let a =
                                Matrix::dense(&inputs[point * input_stride..], run.len(), pitch);
                            let (a, next) = (a.block(0..run.len(), 0..channels), BAND * channels);
                            let elements = &self.transformed[(band * points + point) * next..];
                            let b =
                                Panels { elements, stride: channels * kernel.width, columns, next };
                            // SAFETY: the products are this task's own.
                            unsafe {
                                kernel.multiply(a, b, &y, (point * sum_stride, BAND), false, drop)
                            };
                        }
                        let own = band * BAND..band * BAND + columns;
                        // Each task has its own tiles or its own filters, and so its own sums.
                        let is_finite = with_floats!(self.simd, V => match side {
                            4 => self.transform_outputs::<V, 4>(run.clone(), own, products),
                            _ => self.transform_outputs::<V, 6>(run.clone(), own, products),
                        });
                        finite.fetch_and(is_finite, Relaxed);
                    }
                }
            });
        });
        finite.into_inner()
    }

    /// A tile's image, and the row and column of its first output.
    #[inline(always)]
    fn locate(&self, tile: usize) -> [usize; 3] {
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

    /// Turns [point, tile, band] into these tiles' sums for some filters, which are whole bundles.
    /// Says whether all are finite.
    ///
    /// # Safety
    /// The CPU has `V`'s level, and nothing else reaches those sums.
    #[inline(always)]
    unsafe fn transform_outputs<V: Floats, const N: usize>(
        &self,
        run: Range<usize>,
        filters: Range<usize>,
        products: &[f32],
    ) -> bool {
        let (height, width) = (self.convolution.axes[0].output, self.convolution.axes[1].output);
        let (bundle_len, stride) = (height * width * BUNDLE, products.len() / (N * N));
        let image_len = self.plan.filters.div_ceil(BUNDLE) * bundle_len;
        assert!(run.len() * BAND <= stride && filters.len() <= BAND);
        // SAFETY: the products were checked above, and only pixels of the image are written.
        unsafe {
            // Zero times a sum is NaN unless the sum is finite.
            let (zero, mut check) = (V::splat(0.0), V::splat(0.0));
            for (index, tile) in run.enumerate() {
                let [image, top, left] = self.locate(tile);
                for filter in filters.clone().step_by(V::LANES) {
                    let products = products.as_ptr().add(index * BAND + filter - filters.start);
                    let mut columns = [[zero; N]; N];
                    for (column, values) in columns.iter_mut().enumerate() {
                        let mut points = [zero; N];
                        for (row, point) in points.iter_mut().enumerate() {
                            *point = V::load(products.add((row * N + column) * stride));
                        }
                        *values = transforms::output(points);
                    }
                    let y = self
                        .sums
                        .address(image * image_len + filter / BUNDLE * bundle_len, bundle_len);
                    for row in 0..(N - 2).min(height - top) {
                        let y = y.add(((top + row) * width + left) * BUNDLE + filter % BUNDLE);
                        let (sums, mut total) =
                            (transforms::output(column_of(&columns, row)), zero);
                        for (column, &sum) in sums[..N - 2].iter().enumerate() {
                            if left + column < width {
                                sum.store(y.add(column * BUNDLE));
                                total = total.add(sum);
                            }
                        }
                        check = total.mul_add(zero, check);
                    }
                }
            }
            let mut lanes = [0.0; MOST_LANES];
            check.store(lanes.as_mut_ptr());
            lanes == [0.0; MOST_LANES]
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
