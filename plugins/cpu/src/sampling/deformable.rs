//! `DeformConv`, as the product of the filters and the windows, which are sampled one cache-sized
//! block at a time.

use std::ops::Range;

use plugbay_api::Result;

use super::taps::{Tap, Taps, or_zero, split};
use crate::disjoint::Disjoint;
use crate::kernels::{Call, input, output};
use crate::machine::Machine;
use crate::matmul::{Matrix, Microkernel, PRODUCTS_PER_COST, Panels, Tiled, pack};
use crate::room::ensure_room;
use crate::simd::Simd;
use crate::window::{Axis, product};
use crate::workspace::with_workspace;

/// The most outputs of one plane in a block. It is a multiple of every panel's width.
const COLUMNS: usize = 64;
/// About the most terms of each sum that a block holds.
const DEPTH: usize = 576;

struct Work<'a> {
    simd: Simd,
    kernel: Microkernel<f32>,
    axes: Vec<Axis>,
    /// The elements in a plane of X, in a window, and in a plane of Y.
    sizes: [usize; 3],
    groups: usize,
    /// The channels and the filters in each group.
    channels: usize,
    filters: usize,
    /// The sets of offsets, among which all the channels are shared.
    parts: usize,
    x: &'a [f32],
    w: &'a [f32],
    offsets: &'a [f32],
    bias: Option<&'a [f32]>,
    mask: Option<&'a [f32]>,
    y: Disjoint<'a, f32>,
}

pub fn convolve(machine: &Machine, call: &Call) -> Result<()> {
    let (shape, y) = (call.input(1)?.shape(), output::<f32>(call)?);
    let optional = |index| call.optional_input(index).map(|_| input::<f32>(call, index));
    let (axes, groups) = (Axis::all(call, &shape[2..])?, call.attribute("group").int()? as usize);
    let sizes @ [_, window, size] = [
        product(&axes, |axis| axis.input),
        product(&axes, |axis| axis.taps),
        product(&axes, |axis| axis.output),
    ];
    let (filters, channels) = (shape[0] as usize / groups, shape[1] as usize);
    let (images, blocks) = (y.len() / (groups * filters * size), size.div_ceil(COLUMNS));
    let cost = (images * size * groups)
        .saturating_mul((channels * window).saturating_mul(16 + filters / PRODUCTS_PER_COST));
    let room = (groups * channels).min(DEPTH.div_ceil(window)) * window * COLUMNS;
    // The taps, and the block both as it is read and as it is packed.
    let each = ((4 * size_of::<Tap>()) << axes.len()) + 2 * size_of::<f32>();
    ensure_room(room, each * machine.tasks_at_once(images * blocks, cost))?;
    let work = Work {
        simd: machine.simd,
        kernel: f32::microkernel(machine.simd),
        axes,
        sizes,
        groups,
        channels,
        filters,
        parts: call.attribute("offset_group").int()? as usize,
        x: input(call, 0)?,
        w: input(call, 1)?,
        offsets: input(call, 2)?,
        bias: optional(3).transpose()?,
        mask: optional(4).transpose()?,
        y: Disjoint::new(y),
    };
    machine.for_ranges(images * blocks, cost, &|range| {
        let mut taps = Taps::default();
        with_workspace(2 * room, |buffer| {
            for block in range {
                let left = block % blocks * COLUMNS;
                // SAFETY: the ranges are disjoint, so each block is computed by one task.
                unsafe {
                    work.compute(block / blocks, left..size.min(left + COLUMNS), &mut taps, buffer)
                }
            }
        });
    });
    Ok(())
}

impl Work<'_> {
    /// Finds where each tap of these outputs' windows lies. `part` is counted across the batch.
    fn place(&self, part: usize, columns: Range<usize>, taps: &mut Taps) {
        let ([_, window, size], rank, count) = (self.sizes, self.axes.len(), columns.len());
        match self.mask {
            Some(mask) => {
                let planes = mask[part * window * size..].chunks(size).take(window);
                taps.start(planes.flat_map(|plane| &plane[columns.clone()]).copied());
            }
            None => taps.start((0..window * count).map(|_| 1.0)),
        }
        let mut places = Vec::with_capacity(window * count);
        for (index, axis) in self.axes.iter().enumerate() {
            let inner = &self.axes[index + 1..];
            let (outputs, elements) =
                (product(inner, |axis| axis.output), product(inner, |axis| axis.taps));
            let mut origins = [0; COLUMNS];
            for (origin, column) in origins.iter_mut().zip(columns.clone()) {
                *origin =
                    (column / outputs % axis.output * axis.stride) as i64 - axis.pads[0] as i64;
            }
            places.clear();
            for tap in 0..window {
                let step = (tap / elements % axis.taps * axis.dilation) as i64;
                let offsets = &self.offsets[((part * window + tap) * rank + index) * size..];
                let pairs = offsets[columns.clone()].iter().zip(&origins);
                places.extend(pairs.map(|(offset, origin)| offset + (origin + step) as f32));
            }
            self.simd.run(
                #[inline(always)]
                |_| {
                    taps.extend(
                        axis.input,
                        #[inline(always)]
                        |point| {
                            let (below, past) = split(places[point]);
                            [
                                or_zero(below, 1.0 - past, axis.input),
                                or_zero(below + 1, past, axis.input),
                            ]
                        },
                    )
                },
            );
        }
    }

    /// Computes these outputs of each of an image's planes.
    ///
    /// # Safety
    /// Nothing else computes them at the same time.
    unsafe fn compute(
        &self,
        image: usize,
        columns: Range<usize>,
        taps: &mut Taps,
        buffer: &mut [f32],
    ) {
        let Self { sizes: [plane, window, size], groups, channels, filters, kernel, .. } = *self;
        let ((packed, windows), count) = (buffer.split_at_mut(buffer.len() / 2), columns.len());
        let (all, step) = (groups * channels, DEPTH.div_ceil(window));
        let start = |filter: usize| (image * groups * filters + filter) * size + columns.start;
        for filter in 0..groups * filters {
            // SAFETY: the caller's promise.
            let y = unsafe { self.y.slice(start(filter), count) };
            y.fill(self.bias.map_or(0.0, |bias| bias[filter]));
        }
        for block in runs(0..all, step) {
            let rows = |channel: usize| (channel - block.start) * window * count;
            for run in runs(block.clone(), all / self.parts) {
                let first = image * all + run.start;
                if run.start % (all / self.parts) == 0 {
                    self.place(first / (all / self.parts), columns.clone(), taps);
                }
                let outputs = windows[rows(run.start)..rows(run.end)].chunks_mut(window * count);
                taps.read(&self.x[first * plane..], plane, outputs);
            }
            for run in runs(block.clone(), channels) {
                let (group, first) = (run.start / channels, run.start % channels * window);
                let a = Matrix::dense(self.w, groups * filters, channels * window).block(
                    group * filters..(group + 1) * filters,
                    first..first + run.len() * window,
                );
                let b = Matrix::dense(&windows[rows(run.start)..], a.columns, count);
                pack(self.simd, b, kernel.width, packed);
                let stride = a.columns * kernel.width;
                let b = Panels { elements: packed, stride, columns: count, ahead: &[] };
                // SAFETY: the caller's promise.
                unsafe {
                    kernel.multiply(a, b, &self.y, (start(group * filters), size), true, |_| ())
                };
            }
        }
    }
}

/// Cuts a range at each multiple of `unit`.
fn runs(whole: Range<usize>, unit: usize) -> impl Iterator<Item = Range<usize>> {
    (whole.start / unit..whole.end.div_ceil(unit))
        .map(move |at| whole.start.max(at * unit)..whole.end.min((at + 1) * unit))
}
