//! `plugbay.Copy`: moves elements between any two strided layouts, bit for bit.

use std::cmp::Reverse;

use plugbay_api::{DType, Element, Result};
use smallvec::SmallVec;

use crate::disjoint::Disjoint;
use crate::kernels::{Kernels, Spec, with_type};
use crate::machine::Machine;

/// The side of a transposed tile. The cache lines that one reads and writes fit in L1 together.
const TILE: usize = 32;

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
fn copy<T: Element>(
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
        // SAFETY: the ranges are disjoint, so the tasks' elements are.
        unsafe { copy_axes(&part, source, &target, axes[split].step((from, to), range.start)) }
    });
}

/// # Safety
/// Nothing else reaches the elements of `target` that the axes cover.
unsafe fn copy_axes<T: Copy>(
    axes: &[Axis],
    source: &[T],
    target: &Disjoint<T>,
    at: (usize, usize),
) {
    // SAFETY: each call covers part of what the caller promised.
    unsafe {
        match *axes {
            [] => {}
            [row] => copy_row(row, source, target, at),
            [column, row] if column.reads_closer_than(row) => {
                for top in (0..column.size).step_by(TILE) {
                    for left in (0..row.size).step_by(TILE) {
                        let part = Axis { size: TILE.min(row.size - left), ..row };
                        for index in top..column.size.min(top + TILE) {
                            copy_row(part, source, target, row.step(column.step(at, index), left));
                        }
                    }
                }
            }
            [column, row] => {
                (0..column.size).for_each(|i| copy_row(row, source, target, column.step(at, i)));
            }
            [outer, ref inner @ ..] => {
                (0..outer.size).for_each(|i| copy_axes(inner, source, target, outer.step(at, i)));
            }
        }
    }
}

/// # Safety
/// Nothing else reaches the elements of `target` that the row covers.
#[inline(always)]
unsafe fn copy_row<T: Copy>(row: Axis, source: &[T], target: &Disjoint<T>, at: (usize, usize)) {
    if row.target != 1 {
        for (from, to) in (0..row.size).map(|index| row.step(at, index)) {
            // SAFETY: the caller's promise.
            unsafe { target.slice(to, 1)[0] = source[from] };
        }
        return;
    }
    // SAFETY: the caller's promise.
    let run = unsafe { target.slice(at.1, row.size) };
    match row.source {
        0 => run.fill(source[at.0]),
        1 => run.copy_from_slice(&source[at.0..][..row.size]),
        _ => run.iter_mut().enumerate().for_each(|(index, y)| *y = source[row.step(at, index).0]),
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::testing::{extent, machines, positions};

    #[test]
    fn elements_move_between_any_layouts_and_gaps_are_kept() {
        let cases: [[&[i64]; 3]; 11] = [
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
