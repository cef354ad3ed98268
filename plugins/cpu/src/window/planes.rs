//! Folds the windows of many planes, each on its own, on the host's threads.
//!
//! A vector holds neighbouring outputs of one row. Where the rows are too short for that, sixteen
//! planes are interleaved, which makes them one plane with one more axis.

use plugbay_api::Result;

use super::{Axis, Staging, Sweep, product};
use crate::machine::Machine;
use crate::transpose::transpose;
use crate::vector::MOST_LANES;
use crate::workspace::with_workspace;

/// The planes that are interleaved.
const BUNDLE: usize = MOST_LANES;
/// The most elements of a padded plane that is interleaved. A bundle stays in the L2 cache.
const LARGEST_INTERLEAVED: usize = 4096;

#[derive(Clone, Copy)]
pub enum Fold<'a> {
    Greatest,
    Sum,
    /// Each plane gives `each` sums, by as many filters. The planes take the filters in turn.
    Weighted {
        filters: &'a [f32],
        each: usize,
    },
}

impl Fold<'_> {
    /// What the padding holds.
    fn fill(self) -> f32 {
        if matches!(self, Self::Greatest) { f32::NEG_INFINITY } else { 0.0 }
    }

    fn results(self) -> usize {
        if let Self::Weighted { each, .. } = self { each } else { 1 }
    }
}

/// Completes a plane of the output, given its number.
pub type Finish<'a> = &'a (dyn Fn(usize, &mut [f32]) + Sync);

pub struct Planes {
    /// The elements in a plane of the input, and in one of the output.
    sizes: [usize; 2],
    is_interleaved: bool,
    staging: Staging,
}

impl Planes {
    /// For this many planes, which each give `results` planes.
    pub fn new(machine: &Machine, axes: &[Axis], [count, results]: [usize; 2]) -> Result<Self> {
        let sizes = [product(axes, |axis| axis.input), product(axes, |axis| axis.output)];
        let padded = product(axes, |axis| axis.unpadded().end.saturating_add(axis.pads[1]));
        // Staging a longer stride than 2 goes an element at a time.
        let is_awkward = axes.last().is_some_and(|axis| axis.output < BUNDLE || axis.stride > 2);
        let is_interleaved =
            is_awkward && results == 1 && count >= BUNDLE && padded <= LARGEST_INTERLEAVED;
        let lanes =
            Axis { input: BUNDLE, output: BUNDLE, taps: 1, stride: 1, dilation: 1, pads: [0; 2] };
        let axes: Vec<_> = axes.iter().copied().chain(is_interleaved.then_some(lanes)).collect();
        let staging = Staging::new(&axes)?;
        let cost = (count * results * sizes[1]).saturating_mul(staging.taps.len());
        staging.ensure_room(machine.tasks_at_once(count, cost))?;
        Ok(Self { sizes, is_interleaved, staging })
    }

    pub fn fold(&self, machine: &Machine, fold: Fold, x: &[f32], finish: Finish, y: &mut [f32]) {
        let (simd, staging, [input, output]) = (machine.simd, &self.staging, self.sizes);
        let (sweep, taps) = (Sweep::new(simd, staging), staging.taps.len());
        let (cost, results) = (y.len().saturating_mul(taps), fold.results());
        if self.is_interleaved {
            return machine.for_rows(y, output, cost, &|first, y| {
                self.fold_bundles(machine, &sweep, fold, (first, x), finish, y);
            });
        }
        machine.for_rows(y, results * output, cost, &|first, y| {
            with_workspace(staging.staged, |staged| {
                staged.fill(fold.fill());
                for own in 0..y.len() / output {
                    let (plane, y) = (first * results + own, &mut y[own * output..]);
                    if own % results == 0 {
                        staging.stage(simd, &x[plane / results * input..], fold.fill(), staged);
                    }
                    match fold {
                        Fold::Greatest => sweep.greatest(staged, y),
                        Fold::Sum => sweep.sum(staged, y),
                        Fold::Weighted { filters, .. } => {
                            sweep.weighted_sum(staged, &filters[plane * taps % filters.len()..], y);
                        }
                    }
                    finish(plane, &mut y[..output]);
                }
            });
        });
    }

    /// Fills `y`, which holds the planes from `first` on.
    fn fold_bundles(
        &self,
        machine: &Machine,
        sweep: &Sweep,
        fold: Fold,
        (first, x): (usize, &[f32]),
        finish: Finish,
        y: &mut [f32],
    ) {
        let (simd, staging, [input, output]) = (machine.simd, &self.staging, self.sizes);
        let taps = staging.taps.len();
        with_workspace(staging.staged + BUNDLE * (input + output + taps), |memory| {
            memory.fill(fold.fill());
            let (staged, rest) = memory.split_at_mut(staging.staged);
            let (inputs, rest) = rest.split_at_mut(BUNDLE * input);
            let (outputs, weights) = rest.split_at_mut(BUNDLE * output);
            for (first, y) in (first..).step_by(BUNDLE).zip(y.chunks_mut(BUNDLE * output)) {
                let count = y.len() / output;
                transpose(simd, [count, input], (&x[first * input..], input), (inputs, BUNDLE));
                staging.stage(simd, inputs, fold.fill(), staged);
                match fold {
                    Fold::Greatest => sweep.greatest(staged, outputs),
                    Fold::Sum => sweep.sum(staged, outputs),
                    Fold::Weighted { filters, .. } => {
                        // The filters start again with each image.
                        let mut lane = 0;
                        while lane < count {
                            let own = &filters[(first + lane) * taps % filters.len()..];
                            let run = (own.len() / taps).min(count - lane);
                            transpose(
                                simd,
                                [run, taps],
                                (own, taps),
                                (&mut weights[lane..], BUNDLE),
                            );
                            lane += run;
                        }
                        sweep.interleaved_sums(staged, weights, outputs);
                    }
                }
                transpose(simd, [output, count], (outputs, BUNDLE), (y, output));
                (first..).zip(y.chunks_mut(output)).for_each(|(plane, y)| finish(plane, y));
            }
        });
    }
}
