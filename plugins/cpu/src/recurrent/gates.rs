//! W or R in panels, and its product with some rows. Each gate is padded to whole panels, so a run of
//! hidden units is a run of panels in every gate, and threads can share out the units.

use std::array::from_fn;
use std::ops::Range;

use crate::disjoint::Disjoint;
use crate::machine::Machine;
use crate::matmul::{Matrix, Microkernel, Panels, Tiled, pack};
use crate::simd::Simd;
use crate::vector::{Floats, with_floats};

/// The most weights that several rows pass over together. They stay in the L2 cache.
const BLOCK: usize = 32 << 10;
/// The vectors of sums that one row needs, to keep the multipliers busy.
const SUMS: usize = 8;

#[derive(Clone, Copy)]
pub struct Gates {
    simd: Simd,
    kernel: Microkernel<f32>,
    ways: usize,
    count: usize,
    pub hidden: usize,
    /// The columns of one gate: `hidden`, and then zeros.
    pub padded: usize,
    pub depth: usize,
}

/// Some of a product's columns, in one direction.
pub struct Part {
    pub way: usize,
    pub gates: Range<usize>,
    /// In whole panels.
    pub units: Range<usize>,
    /// Whether to start with the last. After a pass in the other order, those are still in cache.
    pub reversed: bool,
}

impl Gates {
    pub fn new(simd: Simd, [ways, count, hidden, depth]: [usize; 4]) -> Self {
        let kernel = f32::microkernel(simd);
        let padded = hidden.next_multiple_of(kernel.width);
        Self { simd, kernel, ways, count, hidden, padded, depth }
    }

    pub fn panel_width(&self) -> usize {
        self.kernel.width
    }

    pub fn packed_len(&self) -> usize {
        self.ways * self.count * self.padded * self.depth
    }

    /// Fills the start of `packed` from `[ways, gates × hidden, depth]`, which is not empty.
    pub fn pack(&self, machine: &Machine, weights: &[f32], packed: &mut [f32]) {
        let Self { simd, kernel, hidden, padded, depth, .. } = *self;
        let packed = &mut packed[..self.packed_len()];
        machine.for_rows(packed, padded * depth, weights.len(), &|first, packed| {
            for (gate, packed) in (first..).zip(packed.chunks_mut(padded * depth)) {
                let own = Matrix::dense(&weights[gate * hidden * depth..], hidden, depth);
                pack(simd, own.transposed(), kernel.width, packed);
            }
        });
    }

    /// Adds a part of the product of `a` and the weights to rows of `sums` that lie `stride` apart.
    /// The part's first gate begins at `start`. Each sum is taken in one order, however many rows
    /// there are.
    ///
    /// # Safety
    /// Nothing else reaches the part's columns of those rows.
    pub unsafe fn add_product(
        &self,
        packed: &[f32],
        a: Matrix<f32>,
        part: &Part,
        sums: &Disjoint<f32>,
        (start, stride): (usize, usize),
    ) {
        let Self { kernel, padded, depth, .. } = *self;
        if depth == 0 {
            return;
        }
        let packed = &packed[(part.way * self.count + part.gates.start) * padded * depth..];
        let (runs, length) = match part.units.len() == padded {
            true => (1, part.gates.len() * padded),
            false => (part.gates.len(), part.units.len()),
        };
        let block = match a.rows {
            1 => length,
            _ => (BLOCK / depth / kernel.width).max(2) * kernel.width,
        };
        let blocks = length.div_ceil(block);
        let mut all = in_order(runs * blocks, part.reversed)
            .map(|index| {
                let done = index % blocks * block;
                let left = index / blocks * padded + part.units.start + done;
                (left, &packed[left * depth..][..block.min(length - done) * depth])
            })
            .peekable();
        while let Some((left, elements)) = all.next() {
            let (columns, ahead) = (elements.len() / depth, all.peek().map_or(&[][..], |it| it.1));
            if let Some(row) = a.row(0).filter(|_| a.rows == 1) {
                // SAFETY: the caller's promise.
                let sums = unsafe { sums.slice(start + left, columns) };
                let (width, reversed) = (kernel.width, part.reversed);
                with_floats!(self.simd, V => add_row::<V>(row, elements, width, reversed, sums));
            } else {
                let b = Panels { elements, stride: depth * kernel.width, columns, ahead };
                // SAFETY: the caller's promise.
                unsafe { kernel.multiply(a, b, sums, (start + left, stride), true, |_| {}) };
            }
        }
    }
}

#[inline(always)]
fn in_order(count: usize, reversed: bool) -> impl Iterator<Item = usize> {
    (0..count).map(move |index| if reversed { count - 1 - index } else { index })
}

/// Adds the product of one row and some whole panels to `y`.
///
/// # Safety
/// The CPU has `V`'s level.
#[inline(always)]
unsafe fn add_row<V: Floats>(
    row: &[f32],
    panels: &[f32],
    width: usize,
    reversed: bool,
    y: &mut [f32],
) {
    assert!(width.is_multiple_of(V::LANES) && y.len().is_multiple_of(width));
    assert!(panels.len() == y.len() * row.len());
    for group in in_order(y.len().div_ceil(SUMS * V::LANES), reversed) {
        // A group that is cut short repeats its last vector, and stores the same sums again.
        let columns: [_; SUMS] =
            from_fn(|at| ((group * SUMS + at) * V::LANES).min(y.len() - V::LANES));
        let (mut from, mut left) = ([panels.as_ptr(); SUMS], columns[0] / width * width);
        for (from, column) in from.iter_mut().zip(columns) {
            left += if column - left < width { 0 } else { width };
            *from = from.wrapping_add(left * row.len() + column - left);
        }
        // SAFETY: the caller's promise. Each vector lies in one panel, which has a row for each
        // term, and in `y`.
        unsafe {
            let mut sums = [V::splat(0.0); SUMS];
            for (term, &factor) in row.iter().enumerate() {
                let factor = V::splat(factor);
                for (sum, from) in sums.iter_mut().zip(from) {
                    *sum = factor.mul_add(V::load(from.add(term * width)), *sum);
                }
            }
            for (sum, column) in sums.iter_mut().zip(columns) {
                *sum = sum.add(V::load(y.as_ptr().add(column)));
            }
            for (sum, column) in sums.into_iter().zip(columns) {
                sum.store(y.as_mut_ptr().add(column));
            }
        }
    }
}
