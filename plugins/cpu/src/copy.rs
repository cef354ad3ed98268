//! `plugbay.Copy`: moves elements between any two strided layouts, bit for bit.

use std::cmp::Reverse;

use plugbay_api::{DType, Element, Result};
use smallvec::SmallVec;

use crate::disjoint::Disjoint;
use crate::kernels::{Kernels, Spec, with_type};
use crate::machine::Machine;
use crate::number::Number;
use crate::simd::Simd;
use crate::transpose::transpose;

/// The side of a transposed tile. The cache lines that one reads and writes fit in L1 together.
const TILE: usize = 32;
/// The same for a tile that is transposed in registers, which uses each cache line up at once.
const WIDE_TILE: usize = 128;
/// Rows shorter than this cost more to start than to copy.
const SHORT: usize = 8;

pub fn register(kernels: &mut Kernels) -> Result<()> {
    kernels.add(Spec::new("Copy", DType::ALL).domain("plugbay").strided(), |machine, call| {
        let (x, y) = (call.input(0)?, call.output(0)?);
        let axes = plan(x.shape(), x.strides(), y.strides());
        with_type!(x.dtype(), width, T => {
            let (source, target) = (x.reinterpret(T::DTYPE)?, y.reinterpret(T::DTYPE)?);
            copy::<T>(machine, &axes, source.span()?, target.span()?);
            Ok(())
        })
    })
}

#[derive(Clone, Copy, Debug, PartialEq)]
struct Axis {
    size: usize,
    source: isize,
    target: isize,
}

impl Axis {
    /// The positions in the source and the target that lie `steps` further along.
    #[inline(always)]
    fn step(self, (from, to): (usize, usize), steps: usize) -> (usize, usize) {
        let along = |at: usize, stride: isize| at.wrapping_add_signed(steps as isize * stride);
        (along(from, self.source), along(to, self.target))
    }

    /// Cuts it into parts of at most `most` steps, and gives each with its first step.
    #[inline(always)]
    fn parts(self, most: usize) -> impl Iterator<Item = (usize, Self)> {
        let part = move |first| (first, Self { size: most.min(self.size - first), ..self });
        (0..self.size).step_by(most).map(part)
    }

    /// Whether stepping along this axis reads closer elements than stepping along `row` does.
    fn reads_closer_than(self, row: Self) -> bool {
        self.source != 0 && self.source.abs() < row.source.abs()
    }
}

type Axes = SmallVec<[Axis; 6]>;

/// Orders the axes as the target lies in memory, and merges those that step evenly on both sides.
/// If the source's closest axis is another one, it comes second to last, to be tiled with the last.
fn plan(shape: &[i64], source: &[i64], target: &[i64]) -> Axes {
    let mut axes: Axes = (shape.iter().zip(source).zip(target))
        .filter(|((size, _), _)| **size != 1)
        .map(|((&size, &source), &target)| Axis {
            size: size as usize,
            source: source as isize,
            target: target as isize,
        })
        .collect();
    axes.sort_unstable_by_key(|axis| Reverse(axis.target.abs()));
    axes.dedup_by(|inner, outer| {
        let size = inner.size as isize;
        let even = outer.source == inner.source * size && outer.target == inner.target * size;
        if even {
            *outer = Axis { size: outer.size * inner.size, ..*inner };
        }
        even
    });
    match &mut axes[..] {
        [] => axes.push(Axis { size: 1, source: 1, target: 1 }),
        [outer @ .., row] => {
            let closer = (0..outer.len()).filter(|&index| outer[index].reads_closer_than(*row));
            if let Some(closest) = closer.min_by_key(|&index| outer[index].source.abs()) {
                outer[closest..].rotate_left(1);
            }
        }
    }
    axes
}

/// Each side is its memory and the position of index zero in it. No two elements of the target
/// share a position, as the form guarantees.
fn copy<T: Number>(
    machine: &Machine,
    axes: &Axes,
    (source, from): (&[T], usize),
    (target, to): (&mut [T], usize),
) {
    let cost = axes.iter().map(|axis| axis.size).product();
    let tasks = machine.task_count(cost);
    let largest = || (0..axes.len()).max_by_key(|&index| axes[index].size).unwrap_or(0);
    let split = axes.iter().position(|axis| axis.size >= tasks).unwrap_or_else(largest);
    let target = Disjoint::new(target);
    machine.for_ranges(axes[split].size, cost, &|range| {
        let mut part = axes.clone();
        part[split].size = range.len();
        let at = axes[split].step((from, to), range.start);
        // SAFETY: the ranges are disjoint, so the tasks' elements are.
        unsafe { copy_axes(machine.simd, &part, source, &target, at) }
    });
}

/// # Safety
/// Nothing else reaches the elements of `target` that the axes cover.
unsafe fn copy_axes<T: Number>(
    simd: Simd,
    axes: &[Axis],
    source: &[T],
    target: &Disjoint<T>,
    at: (usize, usize),
) {
    // SAFETY: each call covers part of what the caller promised.
    unsafe {
        match *axes {
            [] => {}
            [row] => copy_row(simd, row, source, target, at),
            [column, row] if row.size < SHORT && column.size > row.size => {
                copy_tiles(simd, [row, column], source, target, at);
            }
            [column, row] if is_plain_transpose::<T>(column, row) => {
                let matrix = target.slice(at.1, column.size * row.size);
                transpose_tiles(simd, [column, row], &source[at.0..], matrix);
            }
            [column, row] if column.reads_closer_than(row) => {
                copy_tiles(simd, [column, row], source, target, at);
            }
            [column, row] => {
                (0..column.size)
                    .for_each(|i| copy_row(simd, row, source, target, column.step(at, i)));
            }
            [outer, ref inner @ ..] => {
                (0..outer.size)
                    .for_each(|i| copy_axes(simd, inner, source, target, outer.step(at, i)));
            }
        }
    }
}

/// Whether the axes fill a matrix that has no gaps, and suit the transpose in registers.
fn is_plain_transpose<T>(column: Axis, row: Axis) -> bool {
    let is_dense = row.target == 1 && column.target == row.size as isize;
    matches!(size_of::<T>(), 1 | 4)
        && is_dense
        && column.source == 1
        && row.source > 1
        && column.size >= SHORT
}

fn transpose_tiles<T: Number>(
    simd: Simd,
    [column, row]: [Axis; 2],
    source: &[T],
    target: &mut [T],
) {
    let stride = row.source as usize;
    for (top, tall) in column.parts(WIDE_TILE) {
        for (left, wide) in row.parts(WIDE_TILE) {
            let from = (&source[left * stride + top..], stride);
            let to = (&mut target[top * row.size + left..], row.size);
            transpose(simd, [wide.size, tall.size], from, to);
        }
    }
}

/// Copies along `row`, a tile at a time. Where there are few rows, the tiles are wider.
///
/// # Safety
/// Nothing else reaches the elements of `target` that the axes cover.
unsafe fn copy_tiles<T: Copy>(
    simd: Simd,
    [column, row]: [Axis; 2],
    source: &[T],
    target: &Disjoint<T>,
    at: (usize, usize),
) {
    for (top, tall) in column.parts(TILE) {
        for (left, part) in row.parts(TILE * TILE / tall.size) {
            for index in top..top + tall.size {
                // SAFETY: the caller's promise.
                unsafe {
                    copy_row(simd, part, source, target, row.step(column.step(at, index), left))
                };
            }
        }
    }
}

/// # Safety
/// Nothing else reaches the elements of `target` that the row covers.
#[inline(always)]
unsafe fn copy_row<T: Copy>(
    simd: Simd,
    row: Axis,
    source: &[T],
    target: &Disjoint<T>,
    at: (usize, usize),
) {
    match (row.source, row.target) {
        // SAFETY: the caller's promise.
        (0, 1) => unsafe { target.slice(at.1, row.size) }.fill(source[at.0]),
        (1, 1) => {
            // SAFETY: the caller's promise.
            unsafe { target.slice(at.1, row.size) }.copy_from_slice(&source[at.0..][..row.size])
        }
        (stride @ 2..=4, 1) if row.size >= TILE => {
            // SAFETY: the caller's promise.
            deinterleave(simd, stride as usize, &source[at.0..], unsafe {
                target.slice(at.1, row.size)
            });
        }
        _ if row.size == 0 => {}
        _ => {
            let last = row.step(at, row.size - 1);
            assert!(at.0.max(last.0) < source.len(), "read outside the input");
            target.address(last.1, 1);
            let (from, to) = (source.as_ptr().wrapping_add(at.0), target.address(at.1, 1));
            for index in 0..row.size as isize {
                // SAFETY: both ends of the row are in bounds, and the caller promises the rest.
                unsafe { *to.offset(index * row.target) = *from.offset(index * row.source) };
            }
        }
    }
}

/// Takes every second, third or fourth element. Only a constant stride becomes shuffles of vectors.
#[inline(never)]
fn deinterleave<T: Copy>(simd: Simd, stride: usize, source: &[T], target: &mut [T]) {
    #[inline(always)]
    fn every<T: Copy, const N: usize>(source: &[T], target: &mut [T]) {
        target.iter_mut().zip(source.as_chunks::<N>().0).for_each(|(y, group)| *y = group[0]);
    }
    // The source may end within the last group.
    let Some((last, target)) = target.split_last_mut() else { return };
    *last = source[target.len() * stride];
    simd.run(
        #[inline(always)]
        move |_| match stride {
            2 => every::<T, 2>(source, target),
            3 => every::<T, 3>(source, target),
            _ => every::<T, 4>(source, target),
        },
    );
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::testing::{extent, machines, positions};

    #[test]
    fn elements_move_between_any_layouts_and_gaps_are_kept() {
        let cases: [[&[i64]; 3]; 18] = [
            [&[], &[], &[]],
            [&[1, 1], &[7, 9], &[0, 0]],
            [&[100_003], &[1], &[1]],
            [&[100_003], &[-1], &[2]],
            [&[333, 257], &[1, 333], &[257, 1]],
            [&[333, 257], &[257, 1], &[1, 340]],
            [&[333, 257], &[0, 1], &[300, 1]],
            [&[333, 257], &[1, 0], &[-257, 1]],
            [&[2, 12, 128, 33], &[50688, 33, 396, 1], &[50688, 4224, 33, 1]],
            [&[35, 3, 5, 67], &[-1, 35, 0, 105], &[1005, 335, 67, 1]],
            [&[2, 133, 259], &[34447, 1, 133], &[34447, 259, 1]],
            [&[2000, 3], &[1, 2000], &[3, 1]],
            [&[3, 2000], &[1, 3], &[2000, 1]],
            [&[2000, 3], &[7, -1], &[5, 1]],
            [&[333], &[2], &[1]],
            [&[5, 333], &[1400, 4], &[333, 1]],
            [&[40, 50], &[1, -40], &[50, 1]],
            [&[2; 8], &[1, 2, 4, 8, 16, 32, 64, 128], &[128, 64, 32, 16, 8, 4, 2, 1]],
        ];
        for [shape, source_strides, target_strides] in cases {
            let (from, to) = (positions(shape, source_strides), positions(shape, target_strides));
            let source: Vec<u32> = (0..extent(&from) as u32).collect();
            let mut want = vec![u32::MAX; extent(&to)];
            from.iter().zip(&to).for_each(|(&from, &to)| want[to] = source[from]);
            let axes = plan(shape, source_strides, target_strides);
            for machine in machines() {
                let mut target = vec![u32::MAX; want.len()];
                copy(machine, &axes, (&source, from[0]), (&mut target, to[0]));
                assert!(target == want, "shape {shape:?} from strides {source_strides:?}");
            }
        }
    }

    #[test]
    fn matching_layouts_become_one_run() {
        let axes = plan(&[4, 1, 3, 5], &[1, 77, 20, 4], &[1, 0, 20, 4]);
        assert_eq!(axes[..], [Axis { size: 60, source: 1, target: 1 }]);
    }
}
