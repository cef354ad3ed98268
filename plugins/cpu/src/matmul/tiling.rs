//! Cuts a batch of float matrix products into cache-sized tiles, and shares them among threads.
//!
//! Within a tile, a block of packed B stays in the L2 cache while strips of A pass over it.
//! Every element is summed in the same order whatever the number of threads.

use std::ops::Range;

use super::matrix::Batch;
use super::microkernel::{HEIGHT, Microkernel, Panels, Tiled};
use super::pack::pack;
use crate::disjoint::Disjoint;
use crate::machine::{Machine, TASK_COST, share, share_in_units};
use crate::simd::Simd;
use crate::workspace::with_workspace;

/// The most bytes in a block of B. Two must stay in a 512 KiB L2 cache beside A and the result: the
/// one in use, and the one being fetched.
const BLOCK_BYTES: usize = 128 << 10;
/// The fewest bytes of packed B in a task, once every thread has one.
const RUN_BYTES: usize = 4 * BLOCK_BYTES;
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
    let mut cost = (batch * m.max(HEIGHT) * n).saturating_mul(k) / PRODUCTS_PER_COST;
    // A task fetches the block after its last, which is wasted if another thread takes that block.
    // So where tasks share out packed columns, each gets a long run of them.
    if matches!(b, Right::Packed(_)) && n >= m && machine.task_count(cost) > 1 {
        let runs = (k * n * size_of::<T>() / RUN_BYTES).max(machine.pool.threads());
        cost = cost.min(runs.saturating_mul(TASK_COST));
    }
    let grid = Grid::new(&kernel, [batch, m, k, n], machine.task_count(cost));
    let product =
        Product { simd: machine.simd, kernel, a, b, n, grid, finish, y: Disjoint::new(y) };
    let room = match b {
        Right::Plain(_) => {
            k.div_ceil(grid.depth_parts)
                * n.div_ceil(kernel.width).div_ceil(grid.column_parts)
                * kernel.width
        }
        Right::Packed(_) => 0,
    };
    machine.for_ranges(batch * grid.row_parts * grid.column_parts, cost, &|tiles| {
        with_workspace(room, |buffer| {
            // SAFETY: the ranges are disjoint, so each tile is computed by one task.
            tiles.for_each(|tile| unsafe { product.compute_tile(tile, buffer) })
        });
    });
}

/// How many near-equal parts each axis of one product is cut into.
#[derive(Clone, Copy)]
struct Grid {
    row_parts: usize,
    column_parts: usize,
    depth_parts: usize,
}

impl Grid {
    fn new<T>(kernel: &Microkernel<T>, [batch, m, k, n]: [usize; 4], tasks: usize) -> Self {
        let row_bytes = kernel.width * size_of::<T>();
        // The CPUs that have the widest panels have at least twice the cache.
        let block_bytes = if row_bytes > 64 { 2 * BLOCK_BYTES } else { BLOCK_BYTES };
        // A block holds at least two panels, so that each strip of A is used more than once.
        let depth_parts = k.div_ceil(DEPTH.min(block_bytes / 2 / row_bytes));
        let panel_bytes = k.div_ceil(depth_parts) * row_bytes;
        let (strips, panels) = (m.div_ceil(HEIGHT), n.div_ceil(kernel.width));
        let blocks = panels.div_ceil(block_bytes / panel_bytes);
        // Tasks should get equal numbers of tiles. A cut between columns makes two tasks read A,
        // and one between rows makes two read B, so the longer side is cut.
        let wanted = tasks.div_ceil(batch);
        if n >= m {
            let column_parts = blocks.next_multiple_of(wanted).min(panels);
            let row_parts = wanted.div_ceil(column_parts).min(strips);
            Self { row_parts, column_parts, depth_parts }
        } else {
            Self { row_parts: wanted.min(strips), column_parts: blocks, depth_parts }
        }
    }
}

struct Product<'a, T: 'static> {
    simd: Simd,
    kernel: Microkernel<T>,
    a: Batch<'a, T>,
    b: Right<'a, T>,
    n: usize,
    grid: Grid,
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
        let rows = share_in_units(a.rows, HEIGHT, grid.row_parts, row_part);
        let columns = share_in_units(n, kernel.width, grid.column_parts, column_part);
        let start = |row: usize| (index * a.rows + row) * n + columns.start;

        for pass in 0..grid.depth_parts {
            let (depth, is_last) =
                (share(a.columns, grid.depth_parts, pass), pass + 1 == grid.depth_parts);
            let panels = match self.b {
                Right::Packed(packed) => {
                    let from =
                        |column: usize, term: usize| column * a.columns + term * kernel.width;
                    let next =
                        if is_last { from(columns.end, 0) } else { from(columns.start, depth.end) };
                    Panels {
                        elements: &packed[from(columns.start, depth.start)..],
                        stride: a.columns * kernel.width,
                        columns: columns.len(),
                        ahead: packed.get(next..).unwrap_or_default(),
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
            // SAFETY: the caller's promise, and tiles do not overlap.
            unsafe { kernel.multiply(a, panels, &self.y, place, pass > 0, finish) };
        }
    }
}
