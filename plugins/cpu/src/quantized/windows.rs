//! Copies the windows of an image whose channels come last into the rows of a matrix.

use std::ops::Range;

use plugbay_api::Result;

use super::gemm::SLACK;
use crate::room::ensure_room;
use crate::window::{Axis, product};

pub struct Windows<'a> {
    axes: &'a [Axis],
    channels: usize,
    /// The bytes from one position to the next along each axis.
    strides: Vec<usize>,
    /// Where the runs of a window that has no padding lie, from its first tap, and their length.
    runs: Vec<usize>,
    length: usize,
}

/// Where the window of this output starts, if it has no padding along the axis.
#[inline(always)]
fn start(axis: &Axis, output: usize) -> Option<usize> {
    let first = (output * axis.stride).checked_sub(axis.pads[0])?;
    (first + (axis.taps - 1) * axis.dilation < axis.input).then_some(first)
}

impl<'a> Windows<'a> {
    /// For at least one axis and one channel.
    pub fn new(axes: &'a [Axis], channels: usize) -> Result<Self> {
        ensure_room(product(axes, |axis| axis.taps), 2 * size_of::<usize>())?;
        let stride = |at: usize| product(&axes[at + 1..], |it| it.input).saturating_mul(channels);
        let strides: Vec<_> = (0..axes.len()).map(stride).collect();
        let (mut runs, mut length) = (vec![0_usize], channels);
        for (index, (axis, &stride)) in axes.iter().zip(&strides).enumerate() {
            if index + 1 == axes.len() && axis.dilation == 1 {
                length *= axis.taps;
                break;
            }
            // These wrap only if every window has padding, and are then not used.
            let step = axis.dilation.wrapping_mul(stride);
            let taps = |&run: &usize| {
                (0..axis.taps).map(move |at| run.wrapping_add(at.wrapping_mul(step)))
            };
            runs = runs.iter().flat_map(taps).collect();
        }
        Ok(Self { axes, channels, strides, runs, length })
    }

    /// Writes the windows of some outputs `stride` apart, with `zero` for the padding. Both the image
    /// and the target have [`SLACK`] bytes to spare.
    #[inline(always)]
    pub fn copy(
        &self,
        (image, zero): (&[u8], u8),
        mut outputs: Range<usize>,
        target: &mut [u8],
        stride: usize,
    ) {
        let (last, outer) = self.axes.split_last().expect("there is an axis");
        let (mut place, mut to) = (vec![0; self.axes.len()], 0);
        while !outputs.is_empty() {
            let mut rest = outputs.start;
            for (index, axis) in place.iter_mut().zip(self.axes).rev() {
                (*index, rest) = (rest % axis.output, rest / axis.output);
            }
            let row = (outer.iter().zip(&place).zip(&self.strides))
                .try_fold(0, |sum, ((axis, &at), stride)| Some(sum + start(axis, at)? * stride));
            let columns = place[outer.len()]..last.output.min(place[outer.len()] + outputs.len());
            outputs.start += columns.len();
            for column in columns {
                if let Some((row, first)) = row.zip(start(last, column)) {
                    for (index, run) in self.runs.iter().enumerate() {
                        let from = row + first * self.channels + run;
                        copy_run(
                            &image[from..],
                            &mut target[to + index * self.length..],
                            self.length,
                        );
                    }
                } else {
                    place[outer.len()] = column;
                    let window = &mut target[to..][..self.runs.len() * self.length];
                    window.fill(zero);
                    self.copy_inside(0, &place, image, window);
                }
                to += stride;
            }
        }
    }

    /// Copies the taps that are not padding, along the axes from `first` on.
    fn copy_inside(&self, first: usize, place: &[usize], image: &[u8], window: &mut [u8]) {
        let Some(axis) = self.axes.get(first) else {
            return window.copy_from_slice(&image[..window.len()]);
        };
        let (origin, each) = (place[first] * axis.stride, window.len() / axis.taps);
        let taps = crate::window::within(axis.unpadded(), origin, axis.dilation, axis.taps);
        let from = |tap: usize| (origin + tap * axis.dilation - axis.pads[0]) * self.strides[first];
        if first + 1 == self.axes.len() && axis.dilation == 1 && !taps.is_empty() {
            let run = &mut window[taps.start * each..taps.end * each];
            return run.copy_from_slice(&image[from(taps.start)..][..run.len()]);
        }
        for tap in taps {
            self.copy_inside(
                first + 1,
                place,
                &image[from(tap)..],
                &mut window[tap * each..][..each],
            );
        }
    }
}

/// Copies at least `length` bytes. A short run is one move, where a call would cost several times that.
#[inline(always)]
fn copy_run(source: &[u8], target: &mut [u8], length: usize) {
    if length <= SLACK {
        target[..SLACK].copy_from_slice(&source[..SLACK]);
    } else {
        target[..length].copy_from_slice(&source[..length]);
    }
}
