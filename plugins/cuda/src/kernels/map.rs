//! Plans the launches of an elementwise kernel over strided operands: as few axes as possible, in
//! packs where they allow it, and in pieces small enough for 32-bit arithmetic.

use std::array::from_fn;

use plugbay_api::{DType, Result};
use smallvec::SmallVec;

use super::job::{Grid, Job, Kernel, div_ceil};
use super::view::{PACK_BYTES, View};
use crate::modules::catalog::File;
use crate::modules::parameters::{BLOCK, Divisor, MOST_AXES, Map, OPERANDS, TILE};
use crate::nvidia::context::Function;

/// The most elements between the lowest and the highest that one launch touches in an operand.
const REACH: i64 = i32::MAX as i64 - 1;

/// One axis, and each operand's stride along it. The output is operand 0.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Axis {
    pub size: i64,
    pub strides: [i64; OPERANDS],
}

pub type Axes = SmallVec<[Axis; MOST_AXES]>;

/// The axes that are longer than 1, from the output's finest stride up, with neighbours merged
/// where every operand allows. An operand with no strides stays where it is.
pub fn collapse(shape: &[i64], operands: &[&[i64]]) -> Axes {
    let stride = |operand: usize, axis| operands.get(operand).and_then(|strides| strides.get(axis));
    let mut axes: Axes = (shape.iter().enumerate().rev().filter(|(_, size)| **size > 1))
        .map(|(axis, &size)| Axis {
            size,
            strides: from_fn(|operand| *stride(operand, axis).unwrap_or(&0)),
        })
        .collect();
    axes.sort_by_key(|axis| axis.strides[0].abs());
    axes.dedup_by(|outer, inner| {
        let merges = outer.strides == inner.strides.map(|stride| stride * inner.size);
        if merges {
            inner.size *= outer.size;
        }
        merges
    });
    axes
}

/// Calls `launch` for pieces that cover the axes, with each operand's offset in elements.
fn cut(
    mut axes: Axes,
    offsets: [i64; OPERANDS],
    limit: i64,
    launch: &mut dyn FnMut(Axes, [i64; OPERANDS]) -> Result<()>,
) -> Result<()> {
    axes.retain(|axis| axis.size > 1);
    let reach = |axis: &Axis, operand: usize| (axis.size - 1) * axis.strides[operand].abs();
    let too_far = (0..OPERANDS)
        .find(|&operand| axes.iter().map(|axis| reach(axis, operand)).sum::<i64>() > limit);
    let halved = match too_far {
        Some(operand) => (0..axes.len()).max_by_key(|&index| reach(&axes[index], operand)),
        None if axes.len() > MOST_AXES => (1..axes.len()).min_by_key(|&index| axes[index].size),
        None => None,
    };
    let Some(index) = halved else { return launch(axes, offsets) };
    let Axis { size, strides } = axes[index];
    // A cut at a multiple of the longest pack leaves the second piece as well aligned as the first.
    let first = if size >= 2 * PACK_BYTES { size / 2 / PACK_BYTES * PACK_BYTES } else { size / 2 };
    let mut rest = axes.clone();
    (axes[index].size, rest[index].size) = (first, size - first);
    cut(axes, offsets, limit, launch)?;
    cut(rest, from_fn(|operand| offsets[operand] + first * strides[operand]), limit, launch)
}

/// The output and the inputs of an elementwise kernel, which have one shape.
pub struct Operands<'a> {
    views: &'a [View<'a>],
    pub mode: u32,
    /// `alpha` and `beta`.
    pub coefficients: [f32; 2],
    pub fault: u64,
    /// Whether the kernel can take a pack of elements in one thread.
    pub takes_packs: bool,
}

impl<'a> Operands<'a> {
    pub fn new(views: &'a [View<'a>]) -> Self {
        Self { views, mode: 0, coefficients: [0.0; 2], fault: 0, takes_packs: true }
    }

    pub fn launch(&self, job: &Job, kernel: Kernel) -> Result<()> {
        self.pieces(|axes, map| job.launch(kernel, map.items.into(), BLOCK, &with_axes(map, &axes)))
    }

    /// The same for a generated kernel, whose operands these are.
    pub fn launch_function(&self, job: &Job, function: Function) -> Result<()> {
        self.pieces(|axes, map| {
            let grid = Grid::covering(map.items.into(), BLOCK);
            // SAFETY: every generated kernel takes a `Map`.
            unsafe { job.launch_function(function, grid, &with_axes(map, &axes)) }
        })
    }

    fn pieces(&self, mut launch: impl FnMut(Axes, Map) -> Result<()>) -> Result<()> {
        let strides = from_fn::<_, OPERANDS, _>(|operand| {
            self.views.get(operand).map_or(&[][..], |view| view.strides)
        });
        cut(
            collapse(self.views[0].shape, &strides),
            [0; OPERANDS],
            REACH,
            &mut |mut axes, offsets| {
                if axes.is_empty() {
                    axes.push(Axis { size: 1, strides: [0; OPERANDS] });
                }
                let [alpha, beta] = self.coefficients;
                let mut map =
                    Map { fault: self.fault, mode: self.mode, alpha, beta, ..Map::default() };
                for (operand, view) in self.views.iter().enumerate() {
                    map.addresses[operand] = view.after(offsets[operand]);
                }
                let count: i64 = axes.iter().map(|axis| axis.size).product();
                let pack = PACK_BYTES / self.views.iter().map(View::width).max().unwrap_or(1);
                let packs =
                    if self.fits_packs(&axes, map.addresses, pack) { count / pack } else { 0 };
                (map.packs, map.items) = (packs as u32, (count - packs * (pack - 1)) as u32);
                launch(axes, map)
            },
        )
    }

    /// Whether each operand either repeats an element along the first axis, or has aligned packs
    /// there. Only a single axis may have elements left over.
    fn fits_packs(&self, axes: &[Axis], addresses: [u64; OPERANDS], pack: i64) -> bool {
        let (first, outer) = (axes[0], &axes[1..]);
        let fits = |(operand, view): (usize, &View)| match first.strides[operand] {
            0 => operand > 0,
            1 => {
                addresses[operand].is_multiple_of((pack * view.width()) as u64)
                    && outer.iter().all(|axis| axis.strides[operand] % pack == 0)
            }
            _ => false,
        };
        self.takes_packs
            && (outer.is_empty() || first.size % pack == 0)
            && self.views.iter().enumerate().all(fits)
    }
}

fn with_axes(mut map: Map, axes: &[Axis]) -> Map {
    map.rank = axes.len() as u32;
    for (index, axis) in axes.iter().enumerate() {
        map.sizes[index] = Divisor::new(axis.size as u32);
        map.strides[index] = axis.strides.map(|stride| stride as i32);
    }
    map
}

/// The one of `names`, which are for 1, 2, 4 bytes and so on, that moves this many.
pub fn by_width(file: File, names: &[&'static str], bytes: i64) -> Kernel {
    (file.untyped(), names[bytes.ilog2() as usize])
}

pub fn copy(job: &Job, target: View, source: View) -> Result<()> {
    let tile = i64::from(TILE);
    Operands::new(&[target, source]).pieces(|mut axes, map| {
        // With shorter sides, most of a tile's threads would idle.
        let is_long = |axis: &Axis| axis.size >= tile / 2;
        let is_scattered =
            is_long(&axes[0]) && axes[0].strides[0] == 1 && axes[0].strides[1].abs() > 1;
        let along =
            axes.iter().position(|axis| is_scattered && is_long(axis) && axis.strides[1] == 1);
        let (names, threads) = match along {
            Some(along) => {
                axes.swap(1, along);
                let tiles: i64 = axes[..2].iter().map(|axis| div_ceil(axis.size, tile)).product();
                let planes: i64 = axes[2..].iter().map(|axis| axis.size).product();
                (
                    ["transpose1", "transpose2", "transpose4", "transpose8"],
                    tiles * planes * i64::from(BLOCK),
                )
            }
            None => (["copy1", "copy2", "copy4", "copy8"], map.items.into()),
        };
        job.launch(
            by_width(File::Movement, &names, target.width()),
            threads,
            BLOCK,
            &with_axes(map, &axes),
        )
    })
}

/// Scratch memory that holds this many bytes of 0.
pub fn zeros(job: &Job, bytes: i64) -> Result<u64> {
    let y =
        [View { address: job.scratch(bytes)?, dtype: DType::U8, shape: &[bytes], strides: &[1] }];
    Operands::new(&y).launch(job, (File::Movement.untyped(), "clear")).map(|()| y[0].address)
}

/// Copies that give a kernel the strides that it needs, which have no gaps.
impl<'a> View<'a> {
    /// A copy in scratch memory.
    pub fn gathered(self, job: &Job, strides: &'a [i64]) -> Result<Self> {
        let target = job.scratch_like(View { strides, ..self })?;
        copy(job, target, self).map(|()| target)
    }

    /// The view itself if it [lies so](Self::lies_as), or is absent, and otherwise a copy.
    pub fn arranged(self, job: &Job, strides: &'a [i64], alignment: i64) -> Result<Self> {
        match self.address == 0 || self.lies_as(strides, alignment) {
            true => Ok(View { strides, ..self }),
            false => self.gathered(job, strides),
        }
    }

    /// Has `write` fill the view, by way of scratch memory unless it lies so.
    pub fn written_as(
        self,
        job: &Job,
        strides: &'a [i64],
        write: impl FnOnce(Self) -> Result<()>,
    ) -> Result<()> {
        if self.lies_as(strides, 1) {
            return write(View { strides, ..self });
        }
        let draft = job.scratch_like(View { strides, ..self })?;
        write(draft).and_then(|()| copy(job, self, draft))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn pieces(shape: &[i64], operands: &[&[i64]], limit: i64) -> Vec<(Axes, [i64; OPERANDS])> {
        let mut pieces = Vec::new();
        let mut keep = |axes, offsets| {
            pieces.push((axes, offsets));
            Ok(())
        };
        cut(collapse(shape, operands), [0; OPERANDS], limit, &mut keep).unwrap();
        pieces
    }

    /// Each element's offsets in the output and the input.
    fn elements(
        axes: impl Iterator<Item = (i64, i64, i64)>,
        origin: (i64, i64),
    ) -> Vec<(i64, i64)> {
        axes.fold(vec![origin], |so_far, (size, y, x)| {
            (0..size)
                .flat_map(|i| so_far.iter().map(move |at| (at.0 + i * y, at.1 + i * x)))
                .collect()
        })
    }

    #[test]
    fn pieces_pair_the_same_elements_as_the_whole_and_stay_within_the_limits() {
        let dense: Vec<i64> = (0..10).map(|axis| 512 >> axis).collect();
        let reversed: Vec<i64> = dense.iter().rev().copied().collect();
        let cases: [[&[i64]; 3]; 4] = [
            [&[1000], &[1], &[-3]],
            [&[7, 1, 45, 3], &[135, 99, 3, 1], &[0, 5, 1, 45]],
            [&[3, 50], &[1, 3], &[5000, 1]],
            [&[2; 10], &dense, &reversed],
        ];
        for ([shape, y, x], limit) in cases.into_iter().flat_map(|case| [(case, 40), (case, REACH)])
        {
            let mut found = Vec::new();
            for (axes, offsets) in pieces(shape, &[y, x], limit) {
                let sides = axes.iter().map(|axis| (axis.size, axis.strides[0], axis.strides[1]));
                let piece = elements(sides, (offsets[0], offsets[1]));
                assert!(axes.len() <= MOST_AXES);
                assert!(piece.iter().all(|at| (at.0 - offsets[0]).abs().max((at.1 - offsets[1]).abs()) <= limit));
                found.extend(piece);
            }
            let mut whole =
                elements((0..shape.len()).map(|axis| (shape[axis], y[axis], x[axis])), (0, 0));
            found.sort_unstable();
            whole.sort_unstable();
            assert_eq!(found, whole);
        }
    }

    #[test]
    fn a_dense_tensor_past_two_to_the_31_is_cut_into_a_few_aligned_runs() {
        let pieces =
            pieces(&[3, 1_500_000_001], &[&[1_500_000_001, 1], &[1_500_000_001, 1]], REACH);
        let mut next = 0;
        for (axes, offsets) in &pieces {
            assert!(axes.len() == 1 && axes[0].size <= i32::MAX.into());
            assert_eq!((offsets[0], offsets[1], next % PACK_BYTES), (next, next, 0));
            next += axes[0].size;
        }
        assert_eq!((next, pieces.len()), (4_500_000_003, 4));
    }
}
