//! Lays out a staged plane, and copies an input plane into one.

use std::collections::BTreeMap;
use std::ops::Range;

use plugbay_api::{Error, Result};

use super::{Axis, product, within};
use crate::room::ensure_room;
use crate::simd::Simd;
use crate::vector::{Floats, MOST_LANES, with_floats};

/// The most that a layout's lists take while they grow, with the pieces of its rows.
const BYTES_PER_TAP: usize = 128;
const BYTES_PER_ROW: usize = 64;

/// Positions of a padded axis that are a stride apart, and neighbours once staged.
struct Phase {
    start: usize,
    length: usize,
    /// Where they go.
    staged: usize,
}

/// One axis of a staged plane.
struct Staged {
    phases: Vec<Phase>,
    /// Where each tap of the first output lies.
    taps: Vec<usize>,
    length: usize,
}

impl Staged {
    /// Taps share a phase if their runs of positions overlap or touch.
    fn new(axis: &Axis) -> Self {
        let (mut phases, mut latest) = (Vec::<Phase>::new(), BTreeMap::<usize, usize>::new());
        let place = |start: usize| {
            let shift = |phase: &Phase| (start - phase.start) / axis.stride;
            let index = latest.entry(start % axis.stride).or_insert(phases.len());
            if phases.get(*index).is_none_or(|phase| shift(phase) > phase.length) {
                *index = phases.len();
                phases.push(Phase { start, length: 0, staged: 0 });
            }
            let shift = shift(&phases[*index]);
            phases[*index].length = shift + axis.output;
            (*index, shift)
        };
        let places: Vec<_> = (0..axis.taps).map(|tap| tap * axis.dilation).map(place).collect();
        let mut length = 0;
        for phase in &mut phases {
            (phase.staged, length) = (length, phase.length.saturating_add(length));
        }
        let taps = places.into_iter().map(|(index, shift)| phases[index].staged + shift).collect();
        Self { phases, taps, length }
    }

    /// The runs that come from the input and not the padding, in staged order.
    fn runs(&self, axis: &Axis) -> impl Iterator<Item = Run> {
        self.phases.iter().filter_map(|phase| {
            let inside = within(axis.unpadded(), phase.start, axis.stride, phase.length);
            (!inside.is_empty()).then(|| Run {
                from: phase.start + inside.start * axis.stride - axis.pads[0],
                to: phase.staged + inside.start,
                length: inside.len(),
            })
        })
    }
}

/// Elements that are a stride apart in the input, and neighbours once staged.
#[derive(Clone, Copy)]
struct Run {
    from: usize,
    to: usize,
    length: usize,
}

pub struct Staging {
    /// The elements in an input plane, in an output plane, and in a staged one. The last leaves
    /// room to read or write a vector from any of its positions.
    pub input: usize,
    pub output: usize,
    pub staged: usize,
    /// Where each tap of the first output lies.
    pub taps: Vec<usize>,
    /// How much further on the taps of each row of outputs lie.
    rows: Vec<usize>,
    runs: Vec<Run>,
    /// The last axis's stride.
    step: usize,
}

/// Every `outer * size + inner`, in order.
fn nest(outer: &[usize], size: usize, inner: impl Iterator<Item = usize> + Clone) -> Vec<usize> {
    outer.iter().flat_map(|outer| inner.clone().map(move |inner| outer * size + inner)).collect()
}

impl Staging {
    /// For at least one axis, none of which has an empty output.
    pub fn new(axes: &[Axis]) -> Result<Self> {
        let (input, output) = (product(axes, |axis| axis.input), product(axes, |axis| axis.output));
        let bounded = |size: usize| {
            let most = input.saturating_add(output).saturating_mul(256).max(1 << 24);
            (size <= most).then_some(size).ok_or_else(|| {
                Error::invalid(
                    "the windows are nearly all padding; use a smaller window or smaller pads",
                )
            })
        };
        ensure_room(bounded(product(axes, |axis| axis.taps))?, BYTES_PER_TAP)?;
        let width = axes.last().map_or(1, |axis| axis.output);
        ensure_room(output / width, BYTES_PER_ROW)?;
        let (mut taps, mut rows, mut size) = (vec![0], vec![0], 1_usize);
        let mut runs = vec![Run { from: 0, to: 0, length: 1 }];
        for (index, axis) in axes.iter().enumerate() {
            let staged = Staged::new(axis);
            size = bounded(size.saturating_mul(staged.length))?;
            let is_last = index + 1 == axes.len();
            taps = nest(&taps, staged.length, staged.taps.iter().copied());
            rows = nest(&rows, staged.length, 0..if is_last { 1 } else { axis.output });
            // Before the last axis, each position starts rows of its own.
            let split = |run: Run| {
                (0..if is_last { 1 } else { run.length }).map(move |at| Run {
                    from: run.from + at * axis.stride,
                    to: run.to + at,
                    ..run
                })
            };
            let count = staged.runs(axis).map(|run| if is_last { 1 } else { run.length }).sum();
            ensure_room(count, 2 * size_of::<Run>() * (runs.len() + 1))?;
            let own: Vec<_> = staged.runs(axis).flat_map(split).collect();
            let inside = |outer: Run| {
                let (from, to) = (outer.from * axis.input, outer.to * staged.length);
                own.iter().map(move |run| Run { from: from + run.from, to: to + run.to, ..*run })
            };
            runs = runs.into_iter().flat_map(inside).collect();
        }
        let step = axes.last().map_or(1, |axis| axis.stride);
        Ok(Self { input, output, staged: size + MOST_LANES, taps, rows, runs, step })
    }

    /// Fails unless there is room to sweep a staged plane in each of so many tasks.
    pub fn ensure_room(&self, tasks: usize) -> Result<()> {
        // An output may have a divisor and its share of a piece, in lists that double.
        ensure_room(self.staged.saturating_mul(tasks).saturating_add(4 * self.output), 4)
    }

    /// Cuts some outputs of a plane into pieces that each lie in one row, and in one multiple of
    /// `group` counted from the first. Each has up to `lanes` outputs. Gives how far from the first
    /// output's taps each piece's lie, and the piece's position in `outputs`.
    pub fn pieces(&self, outputs: Range<usize>, lanes: usize, group: usize) -> Vec<(usize, usize)> {
        let width = self.output / self.rows.len();
        let (mut row, mut column) = (outputs.start / width, outputs.start % width);
        let (mut pieces, mut done, mut room) = (Vec::new(), 0, group);
        while done < outputs.len() {
            pieces.push((self.rows[row] + column, done));
            let count = lanes.min(width - column).min(room);
            (done, column) = (done + count, column + count);
            room = if room == count { group } else { room - count };
            if column == width {
                (row, column) = (row + 1, 0);
            }
        }
        pieces
    }

    /// Copies the plane that `x` starts with into `staged`, whose padding already holds `fill`.
    pub fn stage(&self, simd: Simd, x: &[f32], fill: f32, staged: &mut [f32]) {
        let staged = &mut staged[..self.staged];
        with_floats!(simd, V => match self.step {
            1 => self.copy_runs::<V>(x, 1, fill, staged),
            2 => self.copy_runs::<V>(x, 2, fill, staged),
            step => self.copy_runs::<V>(x, step, fill, staged),
        });
    }

    /// # Safety
    /// The CPU has `V`'s level.
    #[inline(always)]
    unsafe fn copy_runs<V: Floats>(&self, x: &[f32], step: usize, fill: f32, staged: &mut [f32]) {
        for &Run { from, to, length } in &self.runs {
            let (source, target) = (&x[from..], &mut staged[to..][..length + V::LANES]);
            if step > 2 || source.len() < length.next_multiple_of(V::LANES) * step {
                (0..length).for_each(|at| target[at] = source[at * step]);
                continue;
            }
            // SAFETY: both sides have room for whole vectors. What the last one writes past the
            // run is padding, which is restored, or belongs to a later run.
            unsafe {
                let (source, target) = (source.as_ptr(), target.as_mut_ptr());
                let mut at = 0;
                while at < length {
                    let from = source.add(at * step);
                    (if step == 1 { V::load(from) } else { V::load_evens(from) })
                        .store(target.add(at));
                    at += V::LANES;
                    // Keeps a loop of a few turns from becoming a call to `memcpy`.
                    std::hint::black_box(());
                }
                V::splat(fill).store(target.add(length));
            }
        }
    }
}
