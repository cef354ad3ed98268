//! `ConvInteger` and `QLinearConv`, as a product of the filters and a block of windows at a time.
//!
//! Both sides lose their zero points, so the padding is 0, and two neighbouring channels make one pair
//! of `i16`, whose products add up in 32 bits with no saturation. Constant filters are paired once.

use std::ops::Range;

use bytemuck::{cast_slice, cast_slice_mut};
use plugbay_api::{DType, Error, Result};

use super::{BYTES, Requantizer, bytes, flip};
use crate::disjoint::Disjoint;
use crate::kernels::{Call, Kernels, Node, Setup, Spec, output};
use crate::machine::{Machine, share_in_units};
use crate::matmul::{HEIGHT, Matrix, PRODUCTS_PER_COST, Panels, Tiled};
use crate::room::ensure_room;
use crate::simd::Simd;
use crate::weights;
use crate::window::{Axis, Staging};
use crate::workspace::{Lease, with_workspace};

/// The most pairs in a block of windows, which stays in the L2 cache, and the most outputs in one.
const BLOCK: usize = 40 << 10;
const COLUMNS: usize = 512;
/// The filters whose sums are made at a time.
const ROWS: usize = 8 * HEIGHT;
/// The outputs whose windows are copied together.
const PIECE: usize = 8;

pub fn register(kernels: &mut Kernels) -> Result<()> {
    let simd = kernels.simd;
    for (op, x, w) in [("ConvInteger", [0, 2], [1, 3]), ("QLinearConv", [0, 2], [3, 5])] {
        kernels.registrar.prepared_kernel(
            &kernels.kind,
            Spec::new(op, BYTES),
            move |setup| Prepared::new(simd, [x, w], setup),
            Prepared::compute,
        )?;
    }
    Ok(())
}

/// X or W, as `[count, channels, size]`.
struct Operand<'a> {
    values: &'a [u8],
    /// One, or one for each of `count`.
    zeros: &'a [u8],
    flip: u8,
    channels: usize,
    size: usize,
}

impl<'a> Operand<'a> {
    /// From the indices of the input and of its zero point.
    fn of(node: &Node<'a>, [input, zeros]: [usize; 2], channels: usize) -> Result<Self> {
        let input = node.input(input)?;
        Ok(Self {
            values: bytes(input)?,
            zeros: node.optional_input(zeros).map_or(Ok(&[0][..]), bytes)?,
            flip: flip(input),
            channels,
            size: input
                .shape()
                .iter()
                .skip(2)
                .fold(1, |all, &size| all.saturating_mul(size as usize)),
        })
    }

    /// Writes one pair of channels, counted across the tensor. An odd one out is paired with 0.
    #[inline(always)]
    fn pair(&self, index: usize, target: &mut [i32]) {
        let pairs = self.channels.div_ceil(2);
        let (outer, first) = (index / pairs, 2 * (index % pairs));
        let (flip, zero) = (self.flip, i16::from(self.zeros[outer % self.zeros.len()] ^ self.flip));
        let centred = |x: u8| i16::from(x ^ flip) - zero;
        let (low, rest) =
            self.values[(outer * self.channels + first) * self.size..].split_at(self.size);
        target.iter_mut().zip(low).for_each(|(y, &x)| *y = i32::from(centred(x) as u16));
        if first + 1 < self.channels {
            target.iter_mut().zip(rest).for_each(|(y, &x)| *y |= i32::from(centred(x)) << 16);
        }
    }

    fn pair_all(&self, machine: &Machine, target: &mut [i32]) {
        machine.for_rows(target, self.size, self.values.len(), &|first, target| {
            (first..).zip(target.chunks_mut(self.size)).for_each(|(at, y)| self.pair(at, y));
        });
    }
}

struct Prepared {
    simd: Simd,
    /// The indices of X and of W, each with that of its zero point.
    inputs: [[usize; 2]; 2],
    /// Whether W was consumed, and lies paired in the retained memory.
    paired: bool,
    _workspaces: Lease,
}

/// The number of filters, their channels and their window.
fn filter_sizes<'a>(node: &Node<'a>, w: usize) -> Result<(usize, usize, &'a [i64])> {
    match *node.input(w)?.shape() {
        [filters, channels, ref window @ ..] => Ok((filters as usize, channels as usize, window)),
        _ => Err(Error::invalid("w must be [M, C/group, kernel..]")),
    }
}

impl Prepared {
    fn new(simd: Simd, inputs @ [_, w]: [[usize; 2]; 2], setup: &Setup) -> Result<Self> {
        let paired = w.iter().filter_map(|&at| setup.optional_input(at)).all(|it| it.has_data());
        if paired {
            let (filters, channels, _) = filter_sizes(setup, w[0])?;
            let operand = Operand::of(setup, w, channels)?;
            let memory = weights::retain(setup, filters * channels.div_ceil(2) * operand.size)?;
            operand.pair_all(&Machine { simd, pool: setup.host() }, memory);
            setup.consume(w[0] as u32);
        }
        Ok(Self { simd, inputs, paired, _workspaces: Lease })
    }

    fn compute(&self, call: &Call) -> Result<()> {
        let (machine, [x, w]) = (&Machine { simd: self.simd, pool: call.host() }, self.inputs);
        let (filters, channels, window) = filter_sizes(call, w[0])?;
        let groups = call.attribute("group").int()?.max(1) as usize;
        let products = groups * call.input(0)?.shape().first().map_or(0, |&batch| batch as usize);
        let staging = Staging::new(&Axis::all(call, window)?)?;
        let (pairs, x) = (channels.div_ceil(2), Operand::of(call, x, channels)?);
        let depth = pairs * staging.taps.len();
        let scratch = |count| match count {
            0 => Ok(&mut [][..]),
            _ => call.scratch(DType::I32, count)?.values::<i32>(),
        };
        let w = if self.paired {
            weights::retained(call)?
        } else {
            let memory = scratch(filters * depth)?;
            Operand::of(call, w, channels)?.pair_all(machine, memory);
            &*memory
        };
        let staged = scratch((products * pairs).saturating_mul(staging.staged))?;
        stage(machine, &x, &staging, staged)?;
        let work = Work { staging, staged, w, products, groups, filters: filters / groups, pairs };
        if call.describe_output(0)?.dtype() == DType::I32 {
            return work.convolve(machine, output(call)?, |_, sums, y| y.copy_from_slice(sums));
        }
        let requantizer = Requantizer::new(call, filters)?;
        let bias = call.optional_input(8).map(|bias| bias.values::<i32>()).transpose()?;
        work.convolve(
            machine,
            output::<u8>(call)?,
            #[inline(always)]
            |filter, sums, y| {
                let (bias, factor) =
                    (bias.map_or(0, |all| all[filter]), requantizer.factors[filter]);
                requantizer.apply(sums.iter().map(move |sum| (sum.wrapping_add(bias), factor)), y);
            },
        )
    }
}

/// Staging only moves bits, so it takes pairs as it takes floats.
fn stage(machine: &Machine, x: &Operand, staging: &Staging, staged: &mut [i32]) -> Result<()> {
    let cost = 4 * staged.len();
    ensure_room(x.size.min(x.values.len()), 4 * machine.tasks_at_once(usize::MAX, cost))?;
    machine.for_rows(staged, staging.staged, cost, &|first, staged| {
        with_workspace(x.size, |plane| {
            for (index, staged) in (first..).zip(staged.chunks_mut(staging.staged)) {
                machine.simd.run(
                    #[inline(always)]
                    |_| x.pair(index, plane),
                );
                staged.fill(0);
                staging.stage(machine.simd, cast_slice(plane), 0.0, cast_slice_mut(staged));
            }
        });
    });
    Ok(())
}

struct Work<'a> {
    staging: Staging,
    staged: &'a [i32],
    w: &'a [i32],
    /// The groups of all the images.
    products: usize,
    groups: usize,
    /// In each group.
    filters: usize,
    pairs: usize,
}

impl Work<'_> {
    /// `finish` is given a filter's number and some of its sums, and writes their outputs.
    fn convolve<T: Send>(
        &self,
        machine: &Machine,
        y: &mut [T],
        finish: impl Fn(usize, &[i32], &mut [T]) + Sync,
    ) -> Result<()> {
        let (kernel, size) = (i32::microkernel(machine.simd), self.staging.output);
        let (depth, width) = (self.pairs * self.staging.taps.len(), kernel.width);
        let block = (BLOCK / depth.max(1)).min(COLUMNS).next_multiple_of(width).max(width);
        let (blocks, room) = (size.div_ceil(block), (depth + ROWS) * block);
        let cost = y.len().saturating_mul(1 + depth / PRODUCTS_PER_COST);
        ensure_room(room, 4 * machine.tasks_at_once(usize::MAX, cost))?;
        let y = Disjoint::new(y);
        machine.for_ranges(self.products * blocks, cost, &|tiles| {
            with_workspace(room, |buffer| {
                let (sums, elements) = buffer.split_at_mut(ROWS * block);
                for (product, part) in tiles.map(|tile| (tile / blocks, tile % blocks)) {
                    let columns = share_in_units(size, width, blocks, part);
                    self.pack(machine.simd, product, columns.clone(), width, elements);
                    let (stride, count) = (depth * width, columns.len());
                    let b = Panels { elements, stride, columns: count, ahead: &[] };
                    for top in (0..self.filters).step_by(ROWS) {
                        let first = product % self.groups * self.filters + top;
                        let rows = ROWS.min(self.filters - top);
                        if depth == 0 {
                            sums.fill(0);
                        } else {
                            let a = Matrix::dense(&self.w[first * depth..], rows, depth);
                            let target = &Disjoint::new(sums);
                            // SAFETY: the buffer is this task's.
                            unsafe { kernel.multiply(a, b, target, (0, count), false, |_| {}) };
                        }
                        machine.simd.run(
                            #[inline(always)]
                            |_| {
                                for (row, sums) in sums.chunks(count).take(rows).enumerate() {
                                    let plane = product * self.filters + top + row;
                                    // SAFETY: each tile is computed by one task, and none overlap.
                                    let y = unsafe { y.slice(plane * size + columns.start, count) };
                                    finish(first + row, sums, y);
                                }
                            },
                        );
                    }
                }
            });
        });
        Ok(())
    }

    /// Copies some outputs' windows into panels. The columns past the last keep what they held.
    fn pack(
        &self,
        simd: Simd,
        product: usize,
        columns: Range<usize>,
        width: usize,
        panels: &mut [i32],
    ) {
        let Staging { staged: plane, ref taps, .. } = self.staging;
        let (depth, pieces) = (self.pairs * taps.len(), self.staging.pieces(columns, PIECE, width));
        simd.run(
            #[inline(always)]
            |_| {
                // A piece may write past its outputs. The next one writes over that, or none is there.
                for &(from, to) in &pieces {
                    let (place, panel) = (to % width, &mut panels[to / width * depth * width..]);
                    let mut rows = panel.chunks_exact_mut(width);
                    for pair in (product * self.pairs..).take(self.pairs) {
                        let source = &self.staged[pair * plane + from..];
                        for (&tap, row) in taps.iter().zip(&mut rows) {
                            match row[place..].first_chunk_mut::<PIECE>() {
                                Some(whole) => whole.copy_from_slice(&source[tap..][..PIECE]),
                                None => {
                                    row[place..].copy_from_slice(&source[tap..][..width - place])
                                }
                            }
                        }
                    }
                }
            },
        );
    }
}
