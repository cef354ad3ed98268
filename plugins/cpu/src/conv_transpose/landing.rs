//! Where each tap of each pixel lands in an output plane, and adding the terms there.
//!
//! While a plane is being summed, each of its rows is split by *phase*: the outputs that lie a stride
//! apart are neighbours. One tap of a line of pixels then lands on a contiguous run.

use std::array::from_fn;
use std::ops::Range;

use plugbay_api::Result;

use crate::room::ensure_room;
use crate::simd::{Fma, Simd};
use crate::window::{Axis, product, within};

/// The inputs for which a tap lands in the output, and where the first does.
type Reach = (Range<usize>, usize);

pub struct Landings {
    /// The elements in an input plane, in a filter and in an output plane.
    pub pixels: usize,
    pub taps: usize,
    pub outputs: usize,
    /// The axes before the last, each with the reach of each tap.
    outer: Vec<(Axis, Vec<Reach>)>,
    last: Axis,
    /// For each tap of the last axis, the pixels of a line that land in the row, and where the first does.
    runs: Vec<(Range<usize>, usize)>,
}

/// Some neighbours in one line of the input.
pub struct Line {
    pub image: usize,
    number: usize,
    pixels: Range<usize>,
    /// Where they start in their block.
    column: usize,
}

/// What one filter makes of a block of pixels.
#[derive(Clone, Copy)]
pub enum Terms<'a> {
    /// A row for each tap, and the distance between the rows.
    Rows(&'a [f32], usize),
    /// The pixels of one channel, and the weight of each tap.
    Scaled(&'a [f32], &'a [f32]),
}

fn reached(axis: &Axis, tap: usize) -> Reach {
    let (pad, shift) = (axis.pads[0], tap * axis.dilation);
    match within(pad..pad + axis.output, shift, axis.stride, axis.input) {
        inputs if inputs.is_empty() => (inputs, 0),
        inputs => (inputs.clone(), inputs.start * axis.stride + shift - pad),
    }
}

/// Where a phase starts in a row that is split.
fn phase_start(axis: &Axis, phase: usize) -> usize {
    phase * (axis.output / axis.stride) + phase.min(axis.output % axis.stride)
}

impl Landings {
    /// For at least one axis, none of which is empty.
    pub fn new(axes: &[Axis]) -> Result<Self> {
        let (&last, outer) = axes.split_last().expect("there is a spatial axis");
        ensure_room(axes.iter().map(|axis| axis.taps).sum(), 3 * size_of::<usize>())?;
        let reaches = |axis: &Axis| (*axis, (0..axis.taps).map(|tap| reached(axis, tap)).collect());
        let run = |tap: usize| {
            let (inputs, first) = reached(&last, tap);
            (inputs, phase_start(&last, first % last.stride) + first / last.stride)
        };
        Ok(Self {
            pixels: product(axes, |axis| axis.input),
            taps: product(axes, |axis| axis.taps),
            outputs: product(axes, |axis| axis.output),
            outer: outer.iter().map(reaches).collect(),
            last,
            runs: (0..last.taps).map(run).collect(),
        })
    }

    /// Once this many pixels have been added, which is at least one: how much of a plane, in whole
    /// rows, no other will land in, and how much they may have landed in.
    pub fn progress(&self, done: usize) -> [usize; 2] {
        let Some((axis, _)) = self.outer.first().filter(|_| done < self.pixels) else {
            return [if done < self.pixels { 0 } else { self.outputs }, self.outputs];
        };
        let next = done / (self.pixels / axis.input) * axis.stride;
        let place = |at: usize| at.saturating_sub(axis.pads[0]).min(axis.output);
        [next, next + (axis.taps - 1) * axis.dilation + 1]
            .map(|at| place(at) * (self.outputs / axis.output))
    }

    /// Cuts a block of pixels, which are counted across the images, at the ends of their lines.
    pub fn cut(&self, block: Range<usize>, lines: &mut Vec<Line>) {
        let (width, height) = (self.last.input, self.pixels / self.last.input);
        let (mut image, mut number) = (block.start / self.pixels, block.start / width % height);
        let (mut start, mut column) = (block.start % width, 0);
        lines.clear();
        while column < block.len() {
            let count = (width - start).min(block.len() - column);
            lines.push(Line { image, number, pixels: start..start + count, column });
            (image, number) =
                if number + 1 == height { (image + 1, 0) } else { (image, number + 1) };
            (start, column) = (0, column + count);
        }
    }

    /// Where the row starts that a line lands in, by a tap of the axes before the last.
    #[inline(always)]
    fn row(&self, mut tap: usize, mut line: usize) -> Option<usize> {
        let (mut start, mut step) = (0, self.last.output);
        for (index, (axis, reaches)) in self.outer.iter().enumerate().rev() {
            let mut own = (tap, line);
            if index > 0 {
                own = (tap % axis.taps, line % axis.input);
                (tap, line) = (tap / axis.taps, line / axis.input);
            }
            let (inputs, first) = Some(&reaches[own.0]).filter(|it| it.0.contains(&own.1))?;
            start += (first + (own.1 - inputs.start) * axis.stride) * step;
            step *= axis.output;
        }
        Some(start)
    }

    /// Adds the terms of some lines to a plane.
    pub fn add(&self, simd: Simd, lines: &[Line], terms: Terms<'_>, y: &mut [f32]) {
        simd.run(
            #[inline(always)]
            |fma| {
                for outer in 0..self.taps / self.last.taps {
                    for (inner, (pixels, first)) in self.runs.iter().enumerate() {
                        let tap = outer * self.runs.len() + inner;
                        let (values, factor) = match terms {
                            Terms::Rows(rows, stride) => (&rows[tap * stride..], 1.0),
                            Terms::Scaled(pixels, weights) => (pixels, weights[tap]),
                        };
                        for line in lines {
                            let start = line.pixels.start.max(pixels.start);
                            let end = line.pixels.end.min(pixels.end);
                            if let Some(row) = self.row(outer, line.number).filter(|_| start < end)
                            {
                                let x = &values[line.column + start - line.pixels.start..];
                                let y = &mut y[row + first + start - pixels.start..];
                                add_run(fma, factor, &x[..end - start], &mut y[..end - start]);
                            }
                        }
                    }
                }
            },
        );
    }

    /// Puts each of some rows in its order. `spare` holds at least one.
    pub fn interleave(&self, simd: Simd, y: &mut [f32], spare: &mut [f32]) {
        let Axis { output, stride, .. } = self.last;
        let split = &mut spare[..output];
        simd.run(
            #[inline(always)]
            |_| {
                for row in y.chunks_exact_mut(output).filter(|_| stride > 1) {
                    split.copy_from_slice(row);
                    if stride == 2 {
                        let (even, odd) = split.split_at(output.div_ceil(2));
                        row[output - 1] = even[even.len() - 1];
                        for (y, (&even, &odd)) in
                            row.as_chunks_mut().0.iter_mut().zip(even.iter().zip(odd))
                        {
                            *y = [even, odd];
                        }
                        continue;
                    }
                    for phase in 0..stride.min(output) {
                        let own = &split[phase_start(&self.last, phase)..];
                        row[phase..].iter_mut().step_by(stride).zip(own).for_each(|(y, &x)| *y = x);
                    }
                }
            },
        );
    }
}

/// Runs are short, so the last vector overlaps the one before it, and there is no loop for the rest.
#[inline(always)]
fn add_run(fma: Fma, factor: f32, x: &[f32], y: &mut [f32]) {
    let sum = |x: &[f32; 8], y: &[f32; 8]| from_fn(|lane| fma.mul_add(factor, x[lane], y[lane]));
    let Some(last) = x.last_chunk().zip(y.last_chunk()).map(|(x, y)| sum(x, y)) else {
        return y.iter_mut().zip(x).for_each(|(y, &x)| *y = fma.mul_add(factor, x, *y));
    };
    for (y, x) in y.as_chunks_mut().0.iter_mut().zip(x.as_chunks().0) {
        *y = sum(x, y);
    }
    y.last_chunk_mut::<8>().into_iter().for_each(|y| *y = last);
}
