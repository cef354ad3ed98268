//! Cuts a batch of float matrix products into cache-sized tiles, and shares them among threads.
//!
//! Within a tile, a block of packed B stays in the L2 cache while strips of A pass over it.
//! Every element is summed in the same order whatever the number of threads.

use std::ops::Range;

use smallvec::SmallVec;

use super::matrix::{Batch, Matrix};
use super::microkernel::{HEIGHT, Microkernel, Panels, Tiled, prefetch};
use super::pack::pack;
use crate::disjoint::Disjoint;
use crate::machine::{Machine, share, share_in_units};
use crate::simd::Simd;
use crate::workspace::with_workspace;

/// The most bytes in a block of packed B. Two must stay in a 512 KiB L2 cache beside A and the
/// result: the one in use, and the one being fetched.
const BLOCK_BYTES: usize = 128 << 10;
/// The fewest, and how many each row of A pays for. Nothing hides the wait for a product's first
/// block, so few rows get small ones.
const LEAST_BLOCK_BYTES: usize = 48 << 10;
const BLOCK_BYTES_PER_ROW: usize = 2 << 10;
/// The fewest rows that are worth a pass of their own over packed weights, and the most in a pass.
const PASS_ROWS: Range<usize> = 64..256;
/// About how many bytes of packed B have their pages looked up together.
const RUN_BYTES: usize = 512 << 10;
const PAGE: usize = 4 << 10;
/// A B with no more rows or columns is one block, which takes longer to work out than to multiply.
const TINY: usize = 64;
/// The most of K that is summed in one pass over a tile. Fewer passes are faster.
const DEPTH: usize = 1536;
/// About how many multiply-adds take as long as one elementwise addition.
pub const PRODUCTS_PER_COST: usize = 4;

/// The right-hand side.
#[derive(Clone, Copy)]
pub enum Right<'a, T> {
    /// Packed block by block, as it is needed.
    Plain(Batch<'a, T>),
    /// One matrix, packed ahead of time for the machine's microkernel.
    Packed(&'a [T]),
    /// One matrix in a smaller form, which is decoded block by block, as it is needed.
    Encoded(&'a dyn Encoded<T>),
}

/// Panels for the machine's microkernel, held in fewer bits.
pub trait Encoded<T>: Sync {
    /// How many rows are decoded together. A block starts at a multiple of it.
    fn unit(&self) -> usize;
    /// Writes some rows of each of these panels in turn, as whole units.
    fn decode(&self, depth: Range<usize>, panels: Range<usize>, target: &mut [T]);
    /// The memory that these panels are decoded from.
    fn source(&self, panels: Range<usize>) -> &[T];
}

impl<T> Right<'_, T> {
    /// K is cut at multiples of this.
    fn unit(&self) -> usize {
        if let Self::Encoded(b) = self { b.unit() } else { 1 }
    }
}

/// Finishes some columns of one row of the product, while they are still in cache.
pub type Finish<'a, T> = &'a (dyn Fn(usize, Range<usize>, &mut [T]) + Sync);

/// Writes the products of `a` and `b`, which have `n` columns, to `y`.
pub fn multiply<T: Tiled>(
    machine: &Machine,
    a: Batch<T>,
    b: Right<T>,
    n: usize,
    finish: Option<Finish<T>>,
    y: &mut [T],
) {
    multiply_and_add(machine, (a, b, n), &[], finish, y);
}

/// As [`multiply`], and adds up to two matrices to each product before it is finished. Their rows
/// are contiguous, and there are none if the inner axis is empty.
pub fn multiply_and_add<T: Tiled>(
    machine: &Machine,
    (a, b, n): (Batch<T>, Right<T>, usize),
    addends: &[Matrix<T>],
    finish: Option<Finish<T>>,
    y: &mut [T],
) {
    let (m, k) = (a.first.rows, a.first.columns);
    if y.is_empty() {
        return;
    }
    if k == 0 {
        y.fill(T::zeroed());
        if let Some(finish) = finish {
            y.chunks_mut(n).enumerate().for_each(|(row, y)| finish(row % m, 0..n, y));
        }
        return;
    }
    let (kernel, batch) = (T::microkernel(machine.simd), y.len() / (m * n));
    // A few rows cost as much as a full strip, because the time goes on reading B.
    let cost = (batch * m.max(HEIGHT) * n).saturating_mul(k) / PRODUCTS_PER_COST;
    let (sizes, tasks) = ([batch, m, k, n], machine.task_count(cost));
    let is_tiny = tasks == 1 && k.max(n) <= TINY && m <= PASS_ROWS.end;
    let grid = match b {
        _ if is_tiny => Grid::WHOLE,
        Right::Plain(_) => Grid::for_plain(&kernel, sizes, tasks),
        _ if tasks == 1 => Grid::for_packed(&kernel, sizes, [1, 1]),
        _ => Grid::for_packed(&kernel, sizes, [tasks.min(machine.pool.threads()), tasks]),
    };
    let y = Disjoint::new(y);
    let product = Product { simd: machine.simd, kernel, a, b, n, grid, addends, finish, y };
    let room = match b {
        Right::Plain(_) | Right::Encoded(_) => {
            k.div_ceil(grid.depth_parts).next_multiple_of(b.unit())
                * n.div_ceil(kernel.width).div_ceil(grid.column_parts)
                * kernel.width
        }
        Right::Packed(_) => 0,
    };
    machine.for_short_ranges(batch * grid.row_parts * grid.column_parts, cost, &|tiles| {
        with_workspace(room, |buffer| {
            // SAFETY: the ranges are disjoint, so each tile is computed by one task.
            tiles.for_each(|tile| unsafe { product.compute_tile(tile, buffer) })
        });
    });
}

/// How many near-equal parts of K are each summed from 0, and then added up.
pub fn depth_parts<T>(kernel: &Microkernel<T>, k: usize) -> usize {
    Grid::depths(kernel, k)[0]
}

/// How many near-equal parts each axis of one product is cut into.
#[derive(Clone, Copy)]
struct Grid {
    row_parts: usize,
    column_parts: usize,
    depth_parts: usize,
    /// The column parts in a run of packed B, whose pages are looked up together, or 0.
    run: usize,
}

impl Grid {
    const WHOLE: Self = Self { row_parts: 1, column_parts: 1, depth_parts: 1, run: 0 };

    /// The parts of K, which depend on nothing else, and the bytes in a panel of each and in a block.
    fn depths<T>(kernel: &Microkernel<T>, k: usize) -> [usize; 3] {
        let row_bytes = kernel.width * size_of::<T>();
        // The CPUs that have the widest panels have at least twice the cache.
        let block_bytes = if row_bytes > 64 { 2 * BLOCK_BYTES } else { BLOCK_BYTES };
        // A block holds two panels, so that each strip of A is used more than once, unless one
        // narrow panel saves a second pass.
        let is_whole = row_bytes <= 64 && k <= DEPTH;
        let parts = if is_whole { 1 } else { k.div_ceil(DEPTH.min(block_bytes / 2 / row_bytes)) };
        [parts, k.div_ceil(parts) * row_bytes, block_bytes]
    }

    fn for_plain<T>(kernel: &Microkernel<T>, [batch, m, k, n]: [usize; 4], tasks: usize) -> Self {
        let [depth_parts, panel_bytes, block_bytes] = Self::depths(kernel, k);
        let (strips, panels) = (m.div_ceil(HEIGHT), n.div_ceil(kernel.width));
        let blocks = panels.div_ceil((block_bytes / panel_bytes).max(2));
        // Tasks should get equal numbers of tiles. A cut between columns makes two tasks read A,
        // and one between rows makes two pack B, so the longer side is cut.
        let wanted = tasks.div_ceil(batch);
        let column_parts =
            if n >= m { blocks.next_multiple_of(wanted).min(panels) } else { blocks };
        let row_parts = if n >= m { wanted.div_ceil(column_parts) } else { wanted }.min(strips);
        Self { row_parts, column_parts, depth_parts, run: 0 }
    }

    fn for_packed<T>(
        kernel: &Microkernel<T>,
        [batch, m, k, n]: [usize; 4],
        [threads, tasks]: [usize; 2],
    ) -> Self {
        let [depth_parts, panel_bytes, block_bytes] = Self::depths(kernel, k);
        let (strips, panels) = (m.div_ceil(HEIGHT), n.div_ceil(kernel.width));
        let [threads, tasks] = [threads, tasks].map(|count| count.div_ceil(batch));
        // Where there are enough rows, each thread has its own. They are those that it had in the
        // op before, so they need not come from another core.
        let owners = if m >= threads * PASS_ROWS.start { threads } else { 1 };
        let row_parts = m.div_ceil(PASS_ROWS.end).next_multiple_of(owners);
        let block_bytes =
            (m / row_parts * BLOCK_BYTES_PER_ROW).clamp(LEAST_BLOCK_BYTES, block_bytes);
        let blocks = panels.div_ceil((block_bytes / panel_bytes).max(1));
        let sharers = threads / owners;
        let column_parts =
            blocks.max(tasks.div_ceil(row_parts)).next_multiple_of(sharers).min(panels);
        let row_parts = row_parts.max(tasks.div_ceil(column_parts).min(strips));
        let runs = (k * n * size_of::<T>()).div_ceil(RUN_BYTES).next_multiple_of(sharers);
        Self { row_parts, column_parts, depth_parts, run: column_parts.div_ceil(runs) }
    }
}

/// Has the CPU look up the pages of some weights, several at once. Met one at a time, each small
/// page would stall the product for as long as a read from memory takes.
fn look_up_pages<T>(weights: &[T]) {
    let first = weights.as_ptr().cast::<u8>();
    (0..size_of_val(weights)).step_by(PAGE).for_each(|at| prefetch(first.wrapping_add(at)));
}

struct Product<'a, T: 'static> {
    simd: Simd,
    kernel: Microkernel<T>,
    a: Batch<'a, T>,
    b: Right<'a, T>,
    n: usize,
    grid: Grid,
    addends: &'a [Matrix<'a, T>],
    finish: Option<Finish<'a, T>>,
    y: Disjoint<'a, T>,
}

impl<T: Tiled> Product<'_, T> {
    /// # Safety
    /// Nothing else computes this tile at the same time.
    unsafe fn compute_tile(&self, tile: usize, buffer: &mut [T]) {
        let Self { kernel, grid, n, .. } = *self;
        let (rest, column_part) = (tile / grid.column_parts, tile % grid.column_parts);
        let (index, row_part) = (rest / grid.row_parts, rest % grid.row_parts);
        let a = self.a.matrix(index);
        let rows = share(a.rows, grid.row_parts, row_part);
        let columns = share_in_units(n, kernel.width, grid.column_parts, column_part);
        let start = |row: usize| (index * a.rows + row) * n + columns.start;
        if let Right::Packed(packed) = self.b
            && column_part.checked_rem(grid.run) == Some(0)
        {
            let last = (column_part + grid.run).min(grid.column_parts - 1);
            let end = share_in_units(n, kernel.width, grid.column_parts, last).end;
            look_up_pages(&packed[columns.start * a.columns..end * a.columns]);
        }
        let addends: SmallVec<[_; 2]> =
            self.addends.iter().map(|it| it.block(rows.clone(), columns.clone())).collect();

        for pass in 0..grid.depth_parts {
            let depth = match self.b.unit() {
                1 => share(a.columns, grid.depth_parts, pass),
                unit => share_in_units(a.columns, unit, grid.depth_parts, pass),
            };
            let is_last = pass + 1 == grid.depth_parts;
            let panels = match self.b {
                Right::Packed(packed) => {
                    let from =
                        |column: usize, term: usize| column * a.columns + term * kernel.width;
                    let next = match (is_last, columns.end == n) {
                        (false, _) => from(columns.start, depth.end),
                        (true, false) => from(columns.end, 0),
                        // The next rows start again.
                        (true, true) => 0,
                    };
                    Panels {
                        elements: &packed[from(columns.start, depth.start)..],
                        stride: a.columns * kernel.width,
                        columns: columns.len(),
                        ahead: &packed[next..],
                    }
                }
                Right::Encoded(b) => {
                    let own = columns.start / kernel.width..columns.end.div_ceil(kernel.width);
                    // The next rows start again.
                    let next = if columns.end == n { 0 } else { own.end };
                    let next = next..n.div_ceil(kernel.width).min(next + own.len());
                    b.decode(depth.clone(), own, buffer);
                    Panels {
                        elements: buffer,
                        stride: depth.len().next_multiple_of(b.unit()) * kernel.width,
                        columns: columns.len(),
                        ahead: if is_last { b.source(next) } else { &[] },
                    }
                }
                Right::Plain(b) => {
                    let block = b.matrix(index).block(depth.clone(), columns.clone());
                    pack(self.simd, block, kernel.width, buffer);
                    let stride = depth.len() * kernel.width;
                    Panels { elements: buffer, stride, columns: columns.len(), ahead: &[] }
                }
            };
            let finish = |done: Range<usize>| {
                let Some(finish) = self.finish.filter(|_| is_last) else { return };
                for row in done.map(|row| rows.start + row) {
                    // SAFETY: the row lies in this tile.
                    finish(row, columns.clone(), unsafe {
                        self.y.slice(start(row), columns.len())
                    });
                }
            };
            let (a, place) = (a.block(rows.clone(), depth), (start(rows.start), n));
            let added = (pass > 0, if is_last { &addends[..] } else { &[] });
            // SAFETY: the caller's promise, and tiles do not overlap.
            unsafe { kernel.multiply_and_add(a, panels, &self.y, place, added, finish) };
        }
    }
}
