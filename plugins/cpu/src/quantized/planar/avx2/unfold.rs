//! Copies what each term of a filter meets, for some outputs, to a plane of its own.

use std::ops::Range;

use super::*;
use crate::window::{Axis, within};

/// The bytes that are written at once. The last run of a row ends in what is written next, and the
/// last of all up to this far past the planes.
pub const RUN: usize = 16;

/// The terms are each tap's channels in turn, and `padding` stands for what is not in the image.
#[target_feature(enable = "avx2")]
pub fn unfold(
    (image, padding): (&[u8], u8),
    ([down, along], channels): ([Axis; 2], usize),
    outputs: Range<usize>,
    planes: &mut [u8],
) {
    let (top, first) = (outputs.start / along.output, outputs.start % along.output);
    let mut to = 0;
    for tap in 0..down.taps * along.taps {
        let [above, before] = [tap / along.taps * down.dilation, tap % along.taps * along.dilation];
        let rows = within(down.unpadded(), above, down.stride, down.output);
        let columns = within(along.unpadded(), before, along.stride, along.output);
        for channel in 0..channels {
            let (mut row, mut left, end) = (top, first, to + outputs.len());
            while to < end {
                let right = along.output.min(left + end - to);
                let (start, stop) = (columns.start.max(left), columns.end.min(right));
                let target = &mut planes[to..];
                if rows.contains(&row) && start < stop {
                    let line = channel * down.input + row * down.stride + above - down.pads[0];
                    let from = line * along.input + start * along.stride + before - along.pads[0];
                    fill(padding, start - left, target);
                    copy(&image[from..], along.stride, stop - start, &mut target[start - left..]);
                    fill(padding, right - stop, &mut target[stop - left..]);
                } else {
                    fill(padding, right - left, target);
                }
                (row, left, to) = (row + 1, 0, to + right - left);
            }
        }
    }
}

#[inline(always)]
fn fill(padding: u8, count: usize, target: &mut [u8]) {
    target.as_chunks_mut().0[..count.div_ceil(RUN)].iter_mut().for_each(|it| *it = [padding; RUN]);
}

/// Copies `count` bytes that lie `stride` apart.
#[inline]
#[target_feature(enable = "avx2")]
fn copy(source: &[u8], stride: usize, count: usize, target: &mut [u8]) {
    let runs = &mut target.as_chunks_mut::<RUN>().0[..count.div_ceil(RUN)];
    let fits = source.len() / RUN / stride.min(2) >= runs.len();
    match stride {
        1 if fits => runs.copy_from_slice(&source.as_chunks().0[..runs.len()]),
        2 if fits => {
            for (run, &both) in runs.iter_mut().zip(source.as_chunks::<{ 2 * RUN }>().0) {
                let [low, high]: [__m128i; 2] =
                    cast(_mm256_and_si256(cast(both), _mm256_set1_epi16(0xff)));
                *run = cast(_mm_packus_epi16(low, high));
            }
        }
        _ => (0..count).for_each(|at| target[at] = source[at * stride]),
    }
}
