//! Convolutions of bytes with one channel in each group, a plane at a time.
//!
//! A plane loses its zero point, is widened to 16 bits and has its padding written out. One
//! multiplication then takes two neighbouring taps for every other place along a row.

use super::convolution::Results;
use super::runs::{RUN, Run, Steps, Taps, with_runs};
use crate::machine::Machine;
use crate::window::Axis;
use crate::workspace::with_workspace;

/// With more filters for each channel, a product is faster.
const MOST_FILTERS: usize = 8;
/// About how many elements are widened at a time. Reading one as soon as it is written would stall.
const WIDENED: usize = 1 << 12;

/// The two axes of a plane.
#[derive(Clone, Copy)]
pub struct Layout {
    pub down: Axis,
    pub along: Axis,
    /// The elements from one widened row to the next, and in a widened plane.
    pitch: usize,
    size: usize,
}

impl Layout {
    /// Whether filters with this many channels, and so many in each group, may go plane by plane.
    pub fn suits(channels: usize, filters: usize) -> bool {
        channels == 1 && filters <= MOST_FILTERS
    }

    /// `None` for more axes, for a longer stride along the last, and for planes that are mostly padding.
    pub fn of(axes: &[Axis]) -> Option<Self> {
        let [down, along] = Axis::plane(axes)?;
        let padded = |axis: Axis| axis.unpadded().end.saturating_add(axis.pads[1]);
        let pitch = padded(along).max(along.pads[0] + along.input.next_multiple_of(RUN));
        let (size, input) = (pitch.saturating_mul(padded(down)), down.input * along.input);
        let fits = along.stride <= 2 && input > 0 && size <= 16 * (input + WIDENED);
        fits.then_some(Self { down, along, pitch, size })
    }

    /// The elements that a task works in.
    pub fn room(&self) -> usize {
        self.size.max(WIDENED) + 2 * RUN + 1
    }

    /// Calls `visit` with each pair of a filter's taps: where it lies from the first, and which they are.
    #[inline(always)]
    fn for_pairs(&self, mut visit: impl FnMut(usize, usize, Option<usize>)) {
        let (down, along) = (self.down, self.along);
        for row in 0..down.taps {
            let mut column = 0;
            while column < along.taps {
                let (tap, is_pair) =
                    (row * along.taps + column, along.dilation == 1 && column + 1 < along.taps);
                visit(
                    row * down.dilation * self.pitch + column * along.dilation,
                    tap,
                    is_pair.then_some(tap + 1),
                );
                column += 1 + usize::from(is_pair);
            }
        }
    }

    /// Writes the plane that `x` starts with. The padding is 0 already, and stays so.
    ///
    /// # Safety
    /// The CPU has `R`'s level.
    #[inline(always)]
    unsafe fn widen<R: Run>(&self, x: &[u8], steps: Steps, wide: &mut [i16]) {
        const KEEP: [[i16; RUN]; 2] = [[-1; RUN], [0; RUN]];
        let (width, runs) = (self.along.input, self.along.input.div_ceil(RUN));
        let last =
            KEEP.as_flattened()[runs * RUN - width..].first_chunk().expect("there are two runs");
        for row in 0..self.down.input {
            let start = (self.down.pads[0] + row) * self.pitch + self.along.pads[0];
            for (run, wide) in wide[start..][..runs * RUN].as_chunks_mut().0.iter_mut().enumerate()
            {
                let (x, mut padded) = (&x[row * width + run * RUN..], [0; RUN]);
                let bytes = x.first_chunk().unwrap_or_else(|| {
                    padded[..x.len()].copy_from_slice(x);
                    &padded
                });
                // SAFETY: the caller's promise.
                *wide = unsafe {
                    R::words(bytes, steps, if run + 1 == runs { last } else { &KEEP[0] })
                };
            }
        }
    }

    /// Writes the plane that `y` starts with, and may overwrite what follows it.
    ///
    /// # Safety
    /// The CPU has `R`'s level, and the taps are those of [`Self::for_pairs`].
    #[inline(always)]
    unsafe fn convolve<R: Run, Y: Copy>(
        &self,
        (wide, taps): (&[i16], &[Taps]),
        y: &mut [Y],
        finish: impl Fn([i32; RUN]) -> [Y; RUN],
    ) {
        let (Self { down, along, pitch, .. }, wide) =
            (*self, wide[..self.size + 2 * RUN + 1].as_ptr());
        for row in 0..down.output {
            let mut column = 0;
            while column < along.output {
                // SAFETY: a run's first window lies in the plane, and the run reads at most two runs
                // on from each of that one's taps.
                let results = finish(unsafe {
                    let first = wide.add(row * down.stride * pitch + column * along.stride);
                    R::windows(first, taps, along.stride)
                });
                // What a run holds past the end of its row is overwritten by the next.
                let y = &mut y[row * along.output + column..];
                match y.first_chunk_mut() {
                    Some(whole) => *whole = results,
                    None => y.copy_from_slice(&{ results }[..y.len()]),
                }
                column += RUN;
            }
        }
    }
}

#[derive(Clone, Copy)]
pub struct Depthwise<'a> {
    pub layout: Layout,
    pub x: &'a [u8],
    pub steps: Steps,
    pub filters: &'a [u8],
    /// What a weight is XORed with to be an `i8`, and each filter's zero point as one.
    pub flip: u8,
    pub zeros: &'a [i32],
    /// The filters for each channel.
    pub each: usize,
    pub bias: Option<&'a [i32]>,
}

impl Depthwise<'_> {
    pub fn compute(self, machine: &Machine, results: &Results) {
        let Layout { down, along, size, .. } = self.layout;
        let (input, output) = (down.input * along.input, down.output * along.output);
        let (planes, at_once) = (self.x.len() / input, (WIDENED / size).max(1));
        let cost = (planes * self.each * output).saturating_mul(2 + down.taps * along.taps / 4);
        machine.for_ranges(planes, cost, &|planes| {
            with_workspace(self.layout.room(), |wide| {
                wide.fill(0);
                let taps = &mut Vec::new();
                with_runs!(machine.simd, R => {
                    for first in planes.clone().step_by(at_once) {
                        let some = first..planes.end.min(first + at_once);
                        for plane in some.clone() {
                            let wide = &mut wide[(plane - first) * size..];
                            self.layout.widen::<R>(&self.x[plane * input..], self.steps, wide);
                        }
                        for result in some.start * self.each..some.end * self.each {
                            // The task's own outputs, from this plane on.
                            let own = [result * output, (planes.end * self.each - result) * output];
                            let wide = &wide[(result / self.each - first) * size..];
                            self.plane::<R>(result % self.zeros.len(), (wide, taps), results, own);
                        }
                    }
                });
            });
        });
    }

    /// # Safety
    /// The CPU has `R`'s level, and nothing else reaches the `count` outputs from `start` on.
    #[inline(always)]
    unsafe fn plane<R: Run>(
        &self,
        filter: usize,
        (wide, taps): (&[i16], &mut Vec<Taps>),
        results: &Results,
        [start, count]: [usize; 2],
    ) {
        let (layout, zero) = (self.layout, self.zeros[filter]);
        let weights = &self.filters[filter * layout.down.taps * layout.along.taps..];
        let weight = |tap: usize| (i32::from((weights[tap] ^ self.flip) as i8) - zero) as i16;
        taps.clear();
        layout.for_pairs(|offset, tap, next| {
            taps.push((offset, [weight(tap), next.map_or(0, weight)]))
        });
        // SAFETY: the caller's promise.
        unsafe {
            let (y, requantizer) = match results {
                Results::Sums(y) => {
                    return layout
                        .convolve::<R, _>((wide, taps), y.slice(start, count), |sums| sums);
                }
                Results::Bytes(y, requantizer) => (y.slice(start, count), requantizer),
            };
            let (bias, steps) =
                ([self.bias.map_or(0, |bias| bias[filter]); RUN], requantizer.steps);
            let factor = R::load(&[requantizer.factors[filter]; RUN]);
            let finish = std::convert::identity(
                #[inline(always)]
                move |sums: [i32; RUN]| R::of_sums(&sums, &bias).mul(factor).bytes(steps),
            );
            // The taps of a filter of 3 by 3 stay in registers.
            match <[Taps; 6]>::try_from(&taps[..]) {
                Ok(six) => layout.convolve::<R, _>((wide, &six), y, finish),
                Err(_) => layout.convolve::<R, _>((wide, taps), y, finish),
            }
        }
    }
}
