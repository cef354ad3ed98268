//! Filters with one channel. A unit holds four neighbouring taps of a row, so a vector that is loaded at
//! one place in a padded plane serves every fourth window, or with a stride of 2 every other.

use std::array::from_fn;
use std::hint::select_unpredictable;
use std::ops::Range;

use super::*;
use crate::machine::Machine;
use crate::matmul::{CACHE_LINE, prefetch};
use crate::quantized::depthwise::Layout;
use crate::quantized::panels::LIMIT;
use crate::quantized::planar::lines::Lines;
use crate::quantized::tile::EVEN;
use crate::workspace::with_workspace;

/// The outputs that are made at once.
const BATCH: usize = 4 * LANES;
/// About how many bytes are padded at a time. Reading one as soon as it is written would stall.
const PADDED: usize = 4 << 10;
/// The bytes before a padded plane, which a unit that starts with a weight of 0 may read.
const LEAD: usize = 1;
/// How far past its first window's last unit a batch of outputs reads.
const REACH: usize = 3 * BATCH;

/// Where some taps lie from the start of the lead, and their weights.
type Unit = (usize, i32);

pub fn depthwise(
    planar: &Planar,
    machine: &Machine,
    layout: Layout,
    channels: usize,
    w: (&[u8], u8),
) {
    let lines = &Lines::new(layout, BATCH, 4);
    let (input, output) =
        (lines.down.input * lines.along.input, lines.down.output * lines.along.output);
    let (planes, at_once) = (planar.x.len() / input, (PADDED / lines.size).max(1));
    let lengths =
        [LEAD + at_once * lines.size + REACH, lines.whole.map_or(0, |it| at_once * it + BATCH)];
    let cost = (planes * lines.size).saturating_mul(lines.units.len()) / 2;
    machine.for_ranges(planes, cost, &|planes| {
        with_workspace(lengths.iter().sum(), |memory: &mut [u8]| {
            let (padded, gapped) = memory.split_at_mut(lengths[0]);
            padded.fill(planar.steps.zero);
            for first in planes.clone().step_by(at_once) {
                let (some, x) =
                    (first..planes.end.min(first + at_once), &planar.x[first * input..]);
                // SAFETY: a `Planar` proves AVX2, and each task has planes of its own.
                unsafe {
                    let y = planar.y.slice(first * output, (planes.end - first) * output);
                    pad(lines, (x, planar.steps), some.len(), &mut padded[LEAD..]);
                    convolve_planes(planar, lines, (some, channels), w, (padded, gapped), y);
                }
            }
        });
    });
}

/// Writes the planes that `x` starts with, as unsigned bytes. The padding has the zero point already,
/// and is left so.
#[target_feature(enable = "avx2")]
fn pad(lines: &Lines, (x, steps): (&[u8], Steps), planes: usize, padded: &mut [u8]) {
    let Lines { down, along, pitch, size, .. } = *lines;
    let (width, input, copy) = (along.input, down.input * along.input, &mut Vec::new());
    let (flip, zero) = (_mm256_set1_epi8(steps.flip as i8), _mm256_set1_epi8(steps.zero as i8));
    for plane in 0..planes {
        let x = x.get(plane * input..(plane + 1) * input + BATCH).unwrap_or_else(|| {
            *copy = [&x[plane * input..][..input], &[0; BATCH]].concat();
            copy
        });
        let inside = &mut padded[plane * size + down.pads[0] * pitch + along.pads[0]..];
        let (mut x, mut row) =
            (x.as_ptr(), inside[..(down.input - 1) * pitch + width + BATCH].as_mut_ptr());
        for _ in 0..down.input {
            // SAFETY: both sides were checked to have a vector to spare after their last row.
            unsafe {
                let mut left = 0;
                while left < width {
                    let bytes = _mm256_xor_si256(_mm256_loadu_si256(x.add(left).cast()), flip);
                    _mm256_storeu_si256(row.add(left).cast(), bytes);
                    left += BATCH;
                }
                // This covers what the last vector held past the row, before the next row is written.
                _mm256_storeu_si256(row.add(width).cast(), zero);
            }
            (x, row) = (x.wrapping_add(width), row.wrapping_add(pitch));
        }
    }
}

/// Writes one or two units that are exact for these taps, whose pairs of products are added in 16 bits.
/// Says how many. It has no branches, since they could not be predicted.
#[inline(always)]
fn split(offset: usize, taps: i32, units: &mut [Unit; 2]) -> usize {
    let [a, b, c, d] = cast::<_, [i8; 4]>(taps).map(i16::from);
    let fits = |sum: i16| sum.abs() <= LIMIT;
    let (is_exact, may_shift) = (fits(a + b) & fits(c + d), (d == 0) & fits(b + c));
    let other = select_unpredictable(may_shift, taps << 8, taps & EVEN);
    let start = LEAD + offset - usize::from(!is_exact & may_shift);
    *units = [(start, select_unpredictable(is_exact, taps, other)), (start, taps & !EVEN)];
    2 - usize::from(is_exact | may_shift)
}

/// Writes the results of some padded planes to the start of `y`, and may overwrite what follows them.
#[target_feature(enable = "avx2")]
fn convolve_planes(
    planar: &Planar,
    lines: &Lines,
    (planes, channels): (Range<usize>, usize),
    (weights, flip): (&[u8], u8),
    (padded, gapped): (&[u8], &mut [u8]),
    y: &mut [u8],
) {
    let Lines { down, along, pitch, size, .. } = *lines;
    let (taps, output, units) = (
        down.taps * along.taps,
        down.output * along.output,
        &mut vec![(0, 0); 2 * lines.units.len()],
    );
    // Another core may have had these last.
    let x = planar.x[planes.end * down.input * along.input..].as_ptr();
    let ahead = &mut [x, y.as_ptr().wrapping_add(PADDED / 4)];
    let (results, length) = match lines.whole {
        Some(whole) => (&mut *gapped, whole),
        None => (&mut *y, output),
    };
    let filters = (planes.start % channels..channels).chain((0..channels).cycle());
    for (at, filter) in (0..planes.len()).zip(filters) {
        let (mut count, mut total) = (0, 0_i32);
        for (offset, own) in &lines.units {
            let rest = &weights[filter * taps + own.start..];
            let four = rest
                .first_chunk()
                .copied()
                .unwrap_or_else(|| from_fn(|at| rest.get(at).copied().unwrap_or(0)));
            let taps = (u32::from_le_bytes(four) ^ u32::from_le_bytes([flip; 4]))
                & u32::MAX >> (32 - 8 * own.len());
            total = total.wrapping_add(cast::<_, [i8; 4]>(taps).into_iter().map(i32::from).sum());
            count += split(
                *offset,
                taps as i32,
                units[count..].first_chunk_mut().expect("there are two for each"),
            );
        }
        let units = &units[..count];
        let initial =
            planar.bias(filter).wrapping_sub(total.wrapping_mul(planar.steps.zero.into()));
        let end = (planar.requantizer.factors[filter], planar.requantizer.steps);
        let (x, y) = (&padded[at * size..], &mut results[at * length..]);
        // The units of most filters of 3 by 3 stay in registers.
        match (along.stride, <[Unit; 3]>::try_from(units)) {
            (1, Ok(three)) => convolve::<1>(lines, (x, ahead), (three, initial), end, y),
            (1, Err(_)) => convolve::<1>(lines, (x, ahead), (units, initial), end, y),
            (_, Ok(three)) => convolve::<2>(lines, (x, ahead), (three, initial), end, y),
            (_, Err(_)) => convolve::<2>(lines, (x, ahead), (units, initial), end, y),
        }
    }
    if lines.whole.is_some() {
        for plane in 0..planes.len() {
            for row in 0..down.output {
                let (from, to) =
                    (plane * length + row * pitch, plane * output + row * along.output);
                let mut left = 0;
                while left < along.output {
                    let half = gapped[from + left..].first_chunk().expect("there is one to spare");
                    store::<{ BATCH / 2 }>(&mut y[to + left..], *half);
                    left += BATCH / 2;
                }
            }
        }
    }
}

/// Writes the lines of the plane whose lead `x` starts with, one after another. What a batch holds past
/// the end of its line is overwritten by the next. Meanwhile, inputs and outputs are fetched from `ahead`.
#[inline]
#[target_feature(enable = "avx2")]
fn convolve<const STRIDE: usize>(
    lines: &Lines,
    (x, ahead): (&[u8], &mut [*const u8; 2]),
    (units, initial): (impl AsRef<[Unit]>, i32),
    (factor, steps): (f32, Steps),
    y: &mut [u8],
) {
    let (count, length) = lines.whole.map_or((lines.down.output, lines.along.output), |it| (1, it));
    let furthest = units.as_ref().iter().fold(0, |furthest, unit| unit.0.max(furthest));
    // Where the four vectors of a batch start, and the shuffle that puts each half's results in order.
    let (starts, order): (_, [u8; BATCH]) = match STRIDE {
        1 => ([0, 1, 2, 3], from_fn(|at| (at % 4 * 4 + at / 4 % 4) as u8)),
        _ => (
            [0, 2, BATCH, BATCH + 2],
            from_fn(|at| (at / 8 % 2 * 8 + at % 2 * 4 + at / 2 % 4) as u8),
        ),
    };
    let [mut next_x, mut next_y] = *ahead;
    for line in 0..count {
        let top = line * lines.down.stride * lines.pitch;
        let (x, mut left) = (x[top..][..(length - 1) * STRIDE + furthest + REACH].as_ptr(), 0);
        while left < length {
            (0..STRIDE).for_each(|at| prefetch(next_x.wrapping_add(at * CACHE_LINE)));
            prefetch(next_y);
            (next_x, next_y) =
                (next_x.wrapping_add(STRIDE * STRIDE * BATCH), next_y.wrapping_add(BATCH));
            let mut sums = [_mm256_set1_epi32(initial); 4];
            for &(offset, weights) in units.as_ref() {
                for (sum, start) in sums.iter_mut().zip(starts) {
                    // SAFETY: a vector at any of the starts ends within `REACH`, which was checked.
                    let x =
                        unsafe { _mm256_loadu_si256(x.add(left * STRIDE + offset + start).cast()) };
                    *sum = add_halves(*sum, _mm256_maddubs_epi16(x, _mm256_set1_epi32(weights)));
                }
            }
            let mut bytes = _mm256_shuffle_epi8(requantize(sums, [factor; 4], steps), cast(order));
            if STRIDE == 2 {
                bytes = _mm256_permute4x64_epi64::<0b11_01_10_00>(bytes);
            }
            store::<BATCH>(&mut y[line * length + left..], cast(bytes));
            left += BATCH;
        }
    }
    *ahead = [next_x, next_y];
}

/// Writes as many of some results as fit.
#[inline(always)]
fn store<const N: usize>(y: &mut [u8], batch: [u8; N]) {
    match y.first_chunk_mut() {
        Some(whole) => *whole = batch,
        None => y.copy_from_slice(&{ batch }[..y.len()]),
    }
}
