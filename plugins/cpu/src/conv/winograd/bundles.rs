//! Interleaves the input's planes into bundles, and takes the output's apart again.
//!
//! Threads share out these passes as they do the tiles, so that most data stays with one core.

use std::ops::Range;

use super::screen::{Leaders, find_leaders};
use super::{BUNDLE, Winograd};
use crate::conv::Convolution;
use crate::disjoint::Disjoint;
use crate::machine::{Machine, share_in_units};
use crate::transpose::{transpose, transpose_into};
use crate::vector::MOST_LANES;

/// The fewest pixels that are worth reading from each plane in turn.
const LEAST_PIXELS: usize = MOST_LANES;

/// The planes of a bundle, counted across the batch, where an image has `count` of them.
fn planes(image: usize, bundle: usize, count: usize) -> Range<usize> {
    image * count + bundle * BUNDLE..image * count + count.min((bundle + 1) * BUNDLE)
}

impl Winograd {
    /// Fills the bundles and each pixel's leaders from `x`, whose planes have so many pixels.
    pub(super) fn bundle(
        self,
        machine: &Machine,
        (x, size): (&[f32], usize),
        bundled: &mut [f32],
        leaders: &mut [Leaders],
    ) {
        let Some(batch) = leaders.len().checked_div(size) else { return };
        let (bundles, cost) = (self.channels.div_ceil(BUNDLE), 6 * bundled.len());
        let threads = machine.tasks_at_once(usize::MAX, cost);
        let parts = threads.div_ceil(batch).min(size.div_ceil(LEAST_PIXELS));
        let (bundled, leaders) = (Disjoint::new(bundled), Disjoint::new(leaders));
        machine.for_ranges(batch * parts, cost, &|tasks| {
            for (image, part) in tasks.map(|task| (task / parts, task % parts)) {
                let pixels = share_in_units(size, LEAST_PIXELS, parts, part);
                for bundle in 0..bundles {
                    let own = planes(image, bundle, self.channels);
                    let start = (image * bundles + bundle) * size + pixels.start;
                    // SAFETY: these pixels of this image are one task's.
                    let target = unsafe { bundled.slice(start * BUNDLE, pixels.len() * BUNDLE) };
                    if own.len() < BUNDLE {
                        target.fill(0.0);
                    }
                    let source = (&x[own.start * size + pixels.start..], size);
                    transpose(machine.simd, [own.len(), pixels.len()], source, (target, BUNDLE));
                }
                // SAFETY: as above.
                let leaders = unsafe { leaders.slice(image * size + pixels.start, pixels.len()) };
                let x = &x[image * self.channels * size + pixels.start..];
                find_leaders(machine.simd, x, [self.channels, size], leaders);
            }
        });
    }

    /// Writes the finished output. The tiles of each image were shared out in so many `parts`.
    pub(super) fn unbundle(
        self,
        machine: &Machine,
        convolution: &Convolution,
        (sums, parts): (&[f32], usize),
        y: &mut [f32],
    ) {
        let size = convolution.axes[0].output * convolution.axes[1].output;
        let (bundles, parts) =
            (self.filters.div_ceil(BUNDLE), parts.min(size.div_ceil(LEAST_PIXELS)));
        let (simd, cost, y) = (machine.simd, 4 * y.len(), Disjoint::new(y));
        machine.for_ranges(convolution.batch * parts * bundles, cost, &|tasks| {
            for (rest, bundle) in tasks.map(|task| (task / bundles, task % bundles)) {
                let (image, part) = (rest / parts, rest % parts);
                let pixels = share_in_units(size, LEAST_PIXELS, parts, part);
                let own = planes(image, bundle, self.filters);
                let source = &sums[((image * bundles + bundle) * size + pixels.start) * BUNDLE..];
                let start = |plane: usize| plane * size + pixels.start;
                let target = y.address(start(own.start), (own.len() - 1) * size + pixels.len());
                // SAFETY: these pixels of these planes are one task's, and lie in the output.
                unsafe {
                    transpose_into(
                        simd,
                        [pixels.len(), own.len()],
                        (source, BUNDLE),
                        (target, size),
                    );
                    for plane in own {
                        let y = y.slice(start(plane), pixels.len());
                        convolution.finish(simd, plane, start(plane), y);
                    }
                }
            }
        });
    }
}
