//! `plugbay.PackedMatMul` on `f32`. The weights are read where they lie, and only a few columns are
//! ever floats at once.

use std::array::from_fn;
use std::ops::Range;

use plugbay_api::{DType, Result};

use crate::disjoint::Disjoint;
use crate::kernels::{Call, Kernels, Spec, input, output, sizes};
use crate::machine::Machine;
use crate::matmul::{Matrix, PRODUCTS_PER_COST, Panels, Tiled, pack};
use crate::room::ensure_room;
use crate::simd::{Fma, Simd};
use crate::workspace::with_workspace;

/// The codes that are unpacked together. Every block has a whole number of such runs.
const RUN: usize = 16;
/// Up to this many rows are not worth packing the weights in panels.
const FEW_ROWS: usize = 4;
/// The most weights in a block of panels, which stays in the L2 cache.
const BLOCK: usize = 24 << 10;

pub fn register(kernels: &mut Kernels) -> Result<()> {
    kernels.add(Spec::new("PackedMatMul", &[DType::F32]).domain("plugbay"), compute)
}

struct Weights<'a> {
    codes: &'a [u8],
    scales: &'a [f32],
    zeros: Option<&'a [u8]>,
    bits: usize,
    block: usize,
    blocks: usize,
}

impl Weights<'_> {
    /// Writes the start of one column, in whole runs. With 4 bits, a run has its bytes' low halves
    /// and then their high ones, which takes no shuffling.
    #[inline(always)]
    fn unpack(&self, column: usize, target: &mut [f32]) {
        let Self { bits, block, blocks, .. } = *self;
        let zeros = self.zeros.map(|all| &all[column * (blocks * bits).div_ceil(8)..]);
        let codes = self.codes[column * blocks * block * bits / 8..].chunks(block * bits / 8);
        let each = target.chunks_mut(block).zip(codes).zip(&self.scales[column * blocks..]);
        for (index, ((target, codes), &scale)) in each.enumerate() {
            let zero = zeros.map_or(1 << (bits - 1), |all| {
                (i32::from(all[index * bits / 8]) >> (index * bits % 8)) & ((1 << bits) - 1)
            });
            let weight = |code: i32| (code - zero) as f32 * scale;
            let runs = target.as_chunks_mut::<RUN>().0.iter_mut();
            if bits == 8 {
                runs.zip(codes.as_chunks::<RUN>().0)
                    .for_each(|(run, codes)| *run = from_fn(|at| weight(codes[at].into())));
                continue;
            }
            for (run, codes) in runs.zip(codes.as_chunks::<{ RUN / 2 }>().0) {
                let codes: [i32; RUN / 2] = from_fn(|at| codes[at].into());
                let halves: [[_; RUN / 2]; 2] =
                    [from_fn(|at| weight(codes[at] & 15)), from_fn(|at| weight(codes[at] >> 4))];
                *run = bytemuck::cast(halves);
            }
        }
    }

    /// Writes a row of A in the order of an unpacked column, with zeros for the codes past K.
    fn reorder(&self, row: &[f32], target: &mut [f32]) {
        for (given, run) in row.chunks(RUN).zip(target.as_chunks_mut::<RUN>().0) {
            let mut whole = [0.0; RUN];
            whole[..given.len()].copy_from_slice(given);
            let split = from_fn(|at| whole[at % (RUN / 2) * 2 + at / (RUN / 2)]);
            *run = if self.bits == 8 { whole } else { split };
        }
    }
}

fn compute(machine: &Machine, call: &Call) -> Result<()> {
    let ([m, k], [n, blocks, _], y) = (sizes(call, 0)?, sizes(call, 1)?, output::<f32>(call)?);
    match call.optional_input(4).map(|bias| bias.values()).transpose()? {
        Some(bias) => y.chunks_mut(n).for_each(|y| y.copy_from_slice(bias)),
        None => y.fill(0.0),
    }
    if k == 0 {
        return Ok(());
    }
    let weights = Weights {
        codes: input(call, 1)?,
        scales: input(call, 2)?,
        zeros: call.optional_input(3).map(|zeros| zeros.values()).transpose()?,
        bits: call.attribute("bits").int()? as usize,
        block: call.attribute("block_size").int()? as usize,
        blocks,
    };
    let (depth, given) = (k.next_multiple_of(RUN), input::<f32>(call, 0)?);
    let a = call.scratch(DType::F32, m * depth)?.values()?;
    machine.for_rows(a, depth, 2 * given.len(), &|first, a| {
        let rows = given[first * k..].chunks(k).zip(a.chunks_mut(depth));
        rows.for_each(|(row, target)| weights.reorder(row, target));
    });

    let width = f32::microkernel(machine.simd).width;
    let each = if m <= FEW_ROWS { 1 } else { (BLOCK / depth / width).max(1) * width };
    let cost = (n * depth).saturating_mul(m + FEW_ROWS) / PRODUCTS_PER_COST;
    ensure_room(2 * each * depth, machine.tasks_at_once(n, cost) * size_of::<f32>())?;
    let (a, y) = (Matrix::dense(a, m, depth), Disjoint::new(y));
    let product = Product { simd: machine.simd, weights, a, n, y };
    machine.for_ranges(n.div_ceil(each), cost, &|parts| {
        with_workspace(2 * each * depth, |buffer| {
            let columns = parts.start * each..n.min(parts.end * each);
            // SAFETY: the ranges are disjoint.
            unsafe {
                match m {
                    ..=FEW_ROWS => product.by_dots(columns, &mut buffer[..depth]),
                    _ => product.by_panels(columns, each, buffer),
                }
            }
        });
    });
    Ok(())
}

struct Product<'a> {
    simd: Simd,
    weights: Weights<'a>,
    /// Reordered.
    a: Matrix<'a, f32>,
    n: usize,
    /// It starts as the bias.
    y: Disjoint<'a, f32>,
}

impl Product<'_> {
    /// # Safety
    /// Nothing else reaches these columns of the result.
    unsafe fn by_dots(&self, columns: Range<usize>, buffer: &mut [f32]) {
        self.simd.run(
            #[inline(always)]
            |fma| {
                for column in columns {
                    self.weights.unpack(column, buffer);
                    for (row, a) in self.a.span.chunks_exact(buffer.len()).enumerate() {
                        // SAFETY: the caller's promise.
                        let y = unsafe { self.y.slice(row * self.n + column, 1) };
                        y[0] += dot(fma, a, buffer);
                    }
                }
            },
        );
    }

    /// Takes `each` columns at a time.
    ///
    /// # Safety
    /// Nothing else reaches these columns of the result.
    unsafe fn by_panels(&self, columns: Range<usize>, each: usize, buffer: &mut [f32]) {
        let (kernel, depth) = (f32::microkernel(self.simd), self.a.columns);
        let (unpacked, elements) = buffer.split_at_mut(each * depth);
        for left in columns.clone().step_by(each) {
            let count = each.min(columns.end - left);
            self.simd.run(
                #[inline(always)]
                |_| {
                    for (column, target) in (left..left + count).zip(unpacked.chunks_mut(depth)) {
                        self.weights.unpack(column, target);
                    }
                },
            );
            pack(
                self.simd,
                Matrix::dense(unpacked, count, depth).transposed(),
                kernel.width,
                elements,
            );
            let b = Panels { elements, stride: depth * kernel.width, columns: count, ahead: &[] };
            // SAFETY: the caller's promise.
            unsafe { kernel.multiply(self.a, b, &self.y, (left, self.n), true, |_| {}) };
        }
    }
}

/// Of whole runs. Two at a time give the multipliers four independent vectors of sums.
#[inline(always)]
fn dot(fma: Fma, a: &[f32], b: &[f32]) -> f32 {
    let ((a, a_rest), (b, b_rest)) = (a.as_chunks::<{ 2 * RUN }>(), b.as_chunks::<{ 2 * RUN }>());
    let mut sums = [0.0; 2 * RUN];
    for (a, b) in a.iter().zip(b) {
        for lane in 0..2 * RUN {
            sums[lane] = fma.mul_add(a[lane], b[lane], sums[lane]);
        }
    }
    let mut sums: [_; RUN] = from_fn(|lane| sums[lane] + sums[lane + RUN]);
    if let Some((a, b)) = a_rest.first_chunk::<RUN>().zip(b_rest.first_chunk::<RUN>()) {
        sums = from_fn(|lane| fma.mul_add(a[lane], b[lane], sums[lane]));
    }
    let sums: [_; RUN / 2] = from_fn(|lane| sums[lane] + sums[lane + RUN / 2]);
    sums.iter().sum()
}
