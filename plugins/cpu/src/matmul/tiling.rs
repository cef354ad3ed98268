//! Cuts a batch of float matrix products into cache-sized tiles, and shares them among threads.
//!
//! Within a tile, a block of packed B stays in the L2 cache while strips of A pass over it.
//! Every element is summed in the same order whatever the number of threads.

use std::ops::Range;

use super::matrix::{Batch, Matrix};
use super::microkernel::{Microkernel, Panels, Tiled};
use super::pack::{pack, packed_len};
use crate::disjoint::Disjoint;
use crate::machine::{Machine, share};

/// The most bytes in a block of B, which must stay in a 512 KiB L2 cache beside A and the result.
const BLOCK_BYTES: usize = 192 << 10;
/// The most of K that is summed in one pass over a tile. Fewer passes are faster.
const DEPTH: usize = 1536;
/// About how many multiply-adds take as long as one elementwise addition.
const PRODUCTS_PER_COST: usize = 4;
/// A cache line, which packed panels start on.
const ALIGNMENT: usize = 64;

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
        y.fill(T::ZERO);
        if let Some(finish) = finish {
            y.chunks_mut(n).enumerate().for_each(|(row, y)| finish(row % m, 0..n, y));
        }
        return;
    }
    let (kernel, batch) = (T::microkernel(machine.simd), y.len() / (m * n));
    // A few rows cost as much as a full strip, because the time goes on reading B.
    let cost = (batch * m.max(kernel.height) * n).saturating_mul(k) / PRODUCTS_PER_COST;
    let grid = Grid::new(&kernel, [batch, m, k, n], machine.task_count(cost));
    let product = Product { kernel, a, b, n, grid, finish, y: Disjoint::new(y) };
    machine.for_ranges(batch * grid.row_parts * grid.column_parts, cost, &|tiles| {
        let mut buffer = Vec::new();
        for tile in tiles {
            // SAFETY: the ranges are disjoint, so each tile is computed by one task.
            unsafe { product.compute_tile(tile, &mut buffer) }
        }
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
        // A block holds at least two panels, so that each strip of A is used more than once.
        let depth_parts = k.div_ceil(DEPTH.min(BLOCK_BYTES / 2 / row_bytes));
        let panel_bytes = k.div_ceil(depth_parts) * row_bytes;
        let (strips, panels) = (m.div_ceil(kernel.height), n.div_ceil(kernel.width));
        let blocks = panels.div_ceil(BLOCK_BYTES / panel_bytes);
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

/// Part `index` of `0..count`, cut into `parts` at multiples of `unit`.
fn share_in_units(count: usize, unit: usize, parts: usize, index: usize) -> Range<usize> {
    let units = share(count.div_ceil(unit), parts, index);
    units.start * unit..count.min(units.end * unit)
}

struct Product<'a, T: 'static> {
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
    unsafe fn compute_tile(&self, tile: usize, buffer: &mut Vec<T>) {
        let Self { kernel, grid, n, .. } = *self;
        let (rest, column_part) = (tile / grid.column_parts, tile % grid.column_parts);
        let (index, row_part) = (rest / grid.row_parts, rest % grid.row_parts);
        let a = self.a.matrix(index);
        let rows = share_in_units(a.rows, kernel.height, grid.row_parts, row_part);
        let columns = share_in_units(n, kernel.width, grid.column_parts, column_part);
        let start = |row: usize| (index * a.rows + row) * n + columns.start;

        for pass in 0..grid.depth_parts {
            let depth = share(a.columns, grid.depth_parts, pass);
            let panels = match self.b {
                Right::Packed(packed) => Panels {
                    elements: &packed[columns.start * a.columns + depth.start * kernel.width..],
                    stride: a.columns * kernel.width,
                    columns: columns.len(),
                },
                Right::Plain(b) => {
                    let block = b.matrix(index).block(depth.clone(), columns.clone());
                    pack_into(buffer, block, kernel.width)
                }
            };
            let finish = self.finish.filter(|_| pass + 1 == grid.depth_parts);
            for strip in strips(rows.clone(), kernel.height) {
                let (a, place) = (a.block(strip.clone(), depth.clone()), (start(strip.start), n));
                // SAFETY: the strip lies in this tile, and tiles do not overlap.
                unsafe { kernel.multiply_strip(a, panels, &self.y, place, pass > 0) };
                let Some(finish) = finish else { continue };
                for row in strip {
                    // SAFETY: as above.
                    finish(row, columns.clone(), unsafe {
                        self.y.slice(start(row), columns.len())
                    });
                }
            }
        }
    }
}

/// Cuts rows into strips of at most `height`. The last two share their rows evenly, because a
/// strip of one or two rows has too few independent sums to keep the multipliers busy.
fn strips(mut rows: Range<usize>, height: usize) -> impl Iterator<Item = Range<usize>> {
    std::iter::from_fn(move || {
        let count = match rows.len() {
            0 => return None,
            left if left <= height => left,
            left => height.min(left.div_ceil(2)),
        };
        rows.start += count;
        Some(rows.start - count..rows.start)
    })
}

fn pack_into<'a, T: Tiled>(buffer: &'a mut Vec<T>, b: Matrix<T>, width: usize) -> Panels<'a, T> {
    let needed = packed_len(b.rows, b.columns, width) + ALIGNMENT / size_of::<T>();
    buffer.resize(needed.max(buffer.len()), T::ZERO);
    let skip = buffer.as_ptr().addr().wrapping_neg() % ALIGNMENT / size_of::<T>();
    let elements = &mut buffer[skip..];
    pack(b, width, elements);
    Panels { elements, stride: b.rows * width, columns: b.columns }
}
