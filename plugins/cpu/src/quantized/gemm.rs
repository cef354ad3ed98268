//! Multiplies unsigned bytes by packed signed ones, a block at a time, on the host's threads.
//!
//! The tiles multiply the bytes as they are. The zero points come off afterwards, by the sums of the
//! rows and of the columns. All of that wraps alike, so the result is exact whenever it fits.

use std::ops::Range;

use bytemuck::cast_slice_mut;
use plugbay_api::Result;

use super::panels::{Panels, neighbours};
use super::tile::{EVEN, WIDEST};
use crate::machine::{Machine, share_in_units};
use crate::matmul::PRODUCTS_PER_COST;
use crate::room::ensure_room;
use crate::workspace::with_workspace;

/// The most rows and columns in a block of sums.
pub const ROWS: usize = 128;
pub const COLUMNS: usize = 128;
/// The most bytes of A that are in use at a time. They stay in the L2 cache.
const A_BYTES: usize = 256 << 10;
/// The fewest rows for which a thread is given rows of its own, and not columns.
const OWN_ROWS: usize = 48;
/// How far past the end of a row of A its source may write.
pub const SLACK: usize = 32;

/// Writes some rows of A, in order and this many bytes apart.
pub type Source<'a> = &'a (dyn Fn(Range<usize>, &mut [u8], usize) + Sync);

pub struct Product<'a> {
    pub rows: usize,
    pub a: Source<'a>,
    pub b: (&'a Panels, &'a [i32]),
    /// One for each row, or one for all; and likewise for the columns.
    pub a_zeros: &'a [i32],
    pub b_zeros: &'a [i32],
    pub bias: Option<&'a [i32]>,
}

/// Some of the result, which is each row of sums plus the offsets. Past its columns are any values.
pub struct Block<'a> {
    pub rows: Range<usize>,
    pub columns: Range<usize>,
    pub sums: &'a mut [[i32; COLUMNS]],
    pub offsets: &'a [i32; COLUMNS],
    /// Memory for whoever finishes it.
    pub spare: &'a mut [[u8; COLUMNS]],
}

/// What a product of these sizes costs. A few rows take as long as reading the weights does.
pub fn cost(rows: usize, terms: usize, columns: usize) -> usize {
    rows.max(3).saturating_mul(columns).saturating_mul(1 + terms / (2 * PRODUCTS_PER_COST))
}

/// One value for all, or the one at this place.
#[inline(always)]
pub fn own<T: Copy>(values: &[T], index: usize) -> T {
    values[if values.len() == 1 { 0 } else { index }]
}

impl Product<'_> {
    /// Gives `finish` blocks that cover the result once.
    pub fn compute(&self, machine: &Machine, finish: &(dyn Fn(Block) + Sync)) -> Result<()> {
        let (b, kernel) = (self.b.0, self.b.0.kernel);
        let cost = cost(self.rows, b.terms, b.columns);
        let threads = machine.tasks_at_once(usize::MAX, cost);
        let (stride, height) = (b.depth() * kernel.method.widening(), kernel.height());
        let most = (A_BYTES / (4 * stride).max(1)).clamp(height, ROWS) / height * height;
        let (blocks, parts) = match self.rows.div_ceil(most) {
            blocks if self.rows >= OWN_ROWS * threads => (blocks.next_multiple_of(threads), 1),
            blocks => (blocks, threads.min(b.panels.len())),
        };
        let most = most.min(self.rows);
        let narrow = if kernel.method.widening() > 1 { most * b.depth() + SLACK } else { 0 };
        let lengths = [most * COLUMNS, most * COLUMNS / 4, most * stride + SLACK, narrow, most];
        ensure_room(lengths.iter().sum(), 4 * threads)?;
        machine.for_ranges(blocks * parts, cost, &|tasks| {
            with_workspace(lengths.iter().sum(), |mut memory: &mut [i32]| {
                let [sums, spare, a, narrow, initial] =
                    lengths.map(|length| memory.split_off_mut(..length).expect("there is room"));
                let offsets = &mut [0; COLUMNS + WIDEST];
                for (block, part) in tasks.map(|task| (task % blocks, task / blocks)) {
                    let rows = share_in_units(self.rows, height, blocks, block);
                    if rows.is_empty() {
                        continue;
                    }
                    let initial = &mut initial[..rows.len()];
                    let row_sums = self.read(machine, rows.clone(), [a, narrow, initial]);
                    let all = share_in_units(b.columns, kernel.width(), parts, part);
                    for left in all.clone().step_by(COLUMNS) {
                        let columns = left..all.end.min(left + COLUMNS);
                        self.multiply(machine, (initial, a), columns.clone(), sums, offsets);
                        let sums = &mut sums.as_chunks_mut().0[..rows.len()];
                        self.correct(machine, (rows.start, &row_sums), columns.clone(), sums);
                        let spare = &mut cast_slice_mut(spare).as_chunks_mut().0[..rows.len()];
                        let offsets = offsets.first_chunk().expect("there are more");
                        finish(Block { rows: rows.clone(), columns, sums, offsets, spare });
                    }
                }
            });
        });
        Ok(())
    }

    /// Fills `a` with the units of some rows, by way of `narrow` if they are widened, and `initial` with
    /// what cancels the method's surplus. Gives the sum of each row less its zero points, if B's zero
    /// points make that matter.
    fn read(
        &self,
        machine: &Machine,
        rows: Range<usize>,
        [a, narrow, initial]: [&mut [i32]; 3],
    ) -> Vec<i32> {
        let (b, is_widened, depth) = (self.b.0, !narrow.is_empty(), self.b.0.depth());
        let (bytes, stride) =
            (cast_slice_mut(if is_widened { &mut *narrow } else { &mut *a }), 4 * depth);
        (self.a)(rows.clone(), bytes, stride);
        let mut sums = Vec::new();
        if self.b_zeros.iter().fold(0, |any, zero| any | zero) != 0 {
            sums.extend(rows.clone().enumerate().map(|(index, row)| {
                let terms = bytes[index * stride..][..b.terms].iter();
                let sum = terms.fold(0_i32, |sum, &term| sum.wrapping_add(term.into()));
                sum.wrapping_sub(own(self.a_zeros, row).wrapping_mul(b.terms as i32))
            }));
        }
        initial.fill(0);
        if is_widened && depth > 0 {
            let rows = narrow.chunks(depth).zip(a.as_chunks_mut().0.chunks_mut(depth));
            machine.simd.run(
                #[inline(always)]
                |_| {
                    initial.iter_mut().zip(rows).for_each(
                        #[inline(always)]
                        |(it, (units, wide))| *it = widen(units, wide),
                    )
                },
            );
        }
        sums
    }

    /// Writes the plain sums of some columns, and what each column lacks in every row.
    fn multiply(
        &self,
        machine: &Machine,
        (initial, a): (&[i32], &[i32]),
        columns: Range<usize>,
        sums: &mut [i32],
        offsets: &mut [i32; COLUMNS + WIDEST],
    ) {
        let ((b, units), zero) = (self.b, if let [zero] = *self.a_zeros { zero } else { 0 });
        let (depth, width) = (b.depth(), b.kernel.width());
        let panels = &b.panels[columns.start / width..columns.end.div_ceil(width)];
        let (a, units) = ((a, depth * b.kernel.method.widening()), &units[columns.start * depth..]);
        b.kernel.multiply((initial, depth), a, (units, panels), (sums, COLUMNS));
        machine.simd.run(
            #[inline(always)]
            |_| {
                for (at, panel) in (0..).step_by(width).zip(panels) {
                    // Each writes over the excess of the one before.
                    let mut own = panel.sums;
                    for (own, surplus) in own.iter_mut().zip(panel.surplus) {
                        *own = own.wrapping_mul(-zero).wrapping_sub(surplus);
                    }
                    offsets[at..][..WIDEST].copy_from_slice(&own);
                }
            },
        );
        for (offset, &bias) in offsets.iter_mut().zip(self.bias.map_or(&[][..], |it| &it[columns]))
        {
            *offset = offset.wrapping_add(bias);
        }
    }

    /// Takes off what differs from row to row.
    fn correct(
        &self,
        machine: &Machine,
        (top, row_sums): (usize, &[i32]),
        columns: Range<usize>,
        sums: &mut [[i32; COLUMNS]],
    ) {
        if self.a_zeros.len() == 1 && row_sums.is_empty() {
            return;
        }
        let (b, count, mut factors) = (self.b.0, columns.len(), [0; COLUMNS]);
        let mut subtract = |rows: &[i32], factors: &[i32]| {
            machine.simd.run(
                #[inline(always)]
                |_| {
                    for (sums, &row) in sums.iter_mut().zip(rows) {
                        for (sum, factor) in sums.iter_mut().zip(factors) {
                            *sum = sum.wrapping_sub(factor.wrapping_mul(row));
                        }
                    }
                },
            );
        };
        if self.a_zeros.len() > 1 {
            let panels = &b.panels[columns.start / b.kernel.width()..];
            for (factors, panel) in factors.chunks_mut(b.kernel.width()).zip(panels) {
                factors.copy_from_slice(&panel.sums[..factors.len()]);
            }
            subtract(&self.a_zeros[top..], &factors[..count]);
        }
        if !row_sums.is_empty() {
            factors.iter_mut().zip(columns).for_each(|(it, at)| *it = own(self.b_zeros, at));
            subtract(row_sums, &factors[..count]);
        }
    }
}

/// Splits each unit of a row into its even terms and its odd ones. Gives the negative of what that
/// row adds to its results: the products of its neighbours, and its share of making B unsigned.
#[inline(always)]
fn widen(units: &[i32], wide: &mut [[i32; 2]]) -> i32 {
    let mut surplus = 0_i32;
    for (&unit, wide) in units.iter().zip(wide) {
        *wide = [unit & EVEN, unit >> 8 & EVEN];
        let halves = wide[0] + wide[1];
        surplus =
            surplus.wrapping_add(neighbours(unit) + 128 * ((halves & 0xffff) + (halves >> 16)));
    }
    surplus.wrapping_neg()
}

/// Calls `task` with runs of some independent products, and the machine for them: one thread each if
/// there are enough to go round, and otherwise all threads for one after another.
pub fn for_products(
    machine: &Machine,
    (count, cost): (usize, usize),
    task: &(dyn Fn(&Machine, Range<usize>) -> Result<()> + Sync),
) -> Result<()> {
    let threads = machine.tasks_at_once(usize::MAX, cost);
    if count < 4 * threads && !count.is_multiple_of(threads) {
        return task(machine, 0..count);
    }
    let failure = std::sync::OnceLock::new();
    machine.for_ranges(count, cost, &|products| {
        if let Err(error) = task(&machine.alone(), products) {
            _ = failure.set(error);
        }
    });
    failure.into_inner().map_or(Ok(()), Err)
}
