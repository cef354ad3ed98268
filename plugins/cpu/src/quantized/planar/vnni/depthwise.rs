//! Filters with one channel. A unit holds four neighbouring taps of a row, so a vector that is loaded at
//! one place in a padded plane serves every fourth window, or with a stride of 2 every other.

use std::array::from_fn;
use std::ops::Range;

use bytemuck::bytes_of;

use super::*;
use crate::machine::Machine;
use crate::quantized::depthwise::Layout;
use crate::quantized::planar::lines::Lines;
use crate::window::Axis;
use crate::workspace::with_workspace;

/// About how many bytes are padded at a time. Reading one as soon as it is written would stall.
const PADDED: usize = 8 << 10;
/// How far past its first window's last unit a chunk of outputs reads.
const REACH: usize = 3 * CHUNK;

/// Where some taps lie from the first, and their weights in every lane.
type Unit = (usize, __m512i);

struct Plan {
    lines: Lines,
    /// Where the four vectors of a chunk start, and the shuffles that put their results in order.
    starts: [usize; 4],
    order: ([u8; CHUNK], [u64; 8]),
}

impl Plan {
    fn new(layout: Layout) -> Self {
        let (starts, order) = if layout.along.stride == 1 {
            let bytes = from_fn(|at| (at % 4 * 4 + at / 4 % 4) as u8);
            ([0, 1, 2, 3], (bytes, [0, 1, 2, 3, 4, 5, 6, 7]))
        } else {
            let bytes = from_fn(|at| (at / 8 % 2 * 8 + at % 2 * 4 + at / 2 % 4) as u8);
            ([0, 2, CHUNK, CHUNK + 2], (bytes, [0, 2, 4, 6, 1, 3, 5, 7]))
        };
        Self { lines: Lines::new(layout, CHUNK, 4), starts, order }
    }

    /// Convolves the padded plane that `x` starts with. The target has the gaps of a whole line.
    #[inline]
    #[target_feature(enable = "avx512bw,avx512vnni")]
    fn plane(
        &self,
        x: &[u8],
        units: impl AsRef<[Unit]>,
        (bias, zero): (i32, u8),
        (factor, steps): (f32, Steps),
        y: &mut [u8],
    ) {
        let (mut surplus, mut furthest) = (_mm512_setzero_si512(), 0);
        for &(offset, unit) in units.as_ref() {
            surplus = _mm512_dpbusd_epi32(surplus, _mm512_set1_epi8(zero as i8), unit);
            furthest = offset.max(furthest);
        }
        let initial = _mm512_sub_epi32(_mm512_set1_epi32(bias), surplus);
        let order = [load(&self.order.0), load(bytes_of(&self.order.1))];
        let (starts, Axis { stride, output, .. }) = (self.starts, self.lines.along);
        let (length, mut top) = (self.lines.whole.unwrap_or(output), 0_usize);
        for y in y.chunks_mut(length) {
            let mut x = x[top..][..(length - 1) * stride + furthest + REACH].as_ptr();
            for y in y.chunks_mut(CHUNK) {
                let mut sums = [initial; 4];
                for &(offset, unit) in units.as_ref() {
                    for (sum, start) in sums.iter_mut().zip(starts) {
                        // SAFETY: a vector at any of the starts ends within `REACH`, which was checked.
                        let x = unsafe { _mm512_loadu_si512(x.add(offset + start).cast()) };
                        *sum = _mm512_dpbusd_epi32(*sum, x, unit);
                    }
                }
                let bytes = _mm512_shuffle_epi8(requantize(sums, factor, steps), order[0]);
                store(y, _mm512_permutexvar_epi64(order[1], bytes));
                x = x.wrapping_add(CHUNK * stride);
            }
            top = top.wrapping_add(self.lines.down.stride.wrapping_mul(self.lines.pitch));
        }
    }
}

/// Copies rows of `width` bytes, XORed with `flip`. Each side comes with the distance between its rows.
#[inline]
#[target_feature(enable = "avx512bw")]
fn copy_rows(
    [rows, width]: [usize; 2],
    flip: u8,
    (source, from): (&[u8], usize),
    (target, to): (&mut [u8], usize),
) {
    let source = source[..(rows - 1) * from + width].as_ptr();
    let target = target[..(rows - 1) * to + width].as_mut_ptr();
    for left in (0..width).step_by(CHUNK) {
        let (mask, flip) = (first(width - left), _mm512_set1_epi8(flip as i8));
        for row in 0..rows {
            // SAFETY: the mask keeps to the row, which was checked above on both sides.
            unsafe {
                let bytes = _mm512_maskz_loadu_epi8(mask, source.add(row * from + left).cast());
                let bytes = _mm512_xor_si512(bytes, flip);
                _mm512_mask_storeu_epi8(target.add(row * to + left).cast(), mask, bytes);
            }
        }
    }
}

impl Planar<'_> {
    pub(in super::super) fn depthwise_with_vnni(
        &self,
        machine: &Machine,
        layout: Layout,
        channels: usize,
        w: (&[u8], u8),
    ) {
        let plan = &Plan::new(layout);
        let planes = self.x.len() / (plan.lines.down.input * plan.lines.along.input);
        let at_once = (PADDED / plan.lines.size).max(1);
        let lengths = [at_once * plan.lines.size + REACH, at_once * plan.lines.whole.unwrap_or(0)];
        let cost = (planes * plan.lines.size).saturating_mul(plan.lines.units.len()) / 3;
        machine.for_ranges(planes, cost, &|planes| {
            with_workspace(lengths.iter().sum(), |memory: &mut [u8]| {
                let (padded, lines) = memory.split_at_mut(lengths[0]);
                padded.fill(self.steps.zero);
                for first in planes.clone().step_by(at_once) {
                    let some = first..planes.end.min(first + at_once);
                    // SAFETY: the CPU has the instructions, and each task has planes of its own.
                    unsafe { self.planes(plan, (some, channels), w, (padded, lines)) };
                }
            });
        });
    }

    /// # Safety
    /// Nothing else reaches the outputs of these planes.
    #[target_feature(enable = "avx512bw,avx512vnni")]
    unsafe fn planes(
        &self,
        plan: &Plan,
        (planes, channels): (Range<usize>, usize),
        (weights, flip): (&[u8], u8),
        (padded, lines): (&mut [u8], &mut [u8]),
    ) {
        let Lines { down, along, pitch, size, .. } = plan.lines;
        let (input, output) = (down.input * along.input, down.output * along.output);
        let x = self.x[planes.start * input..planes.end * input].chunks(input);
        for (x, padded) in x.zip(padded.chunks_mut(size)) {
            let inside = (&mut padded[down.pads[0] * pitch + along.pads[0]..], pitch);
            copy_rows([down.input, along.input], self.steps.flip, (x, along.input), inside);
        }
        // SAFETY: the caller's promise.
        let y = unsafe { self.y.slice(planes.start * output, planes.len() * output) };
        let (results, length) = match plan.lines.whole {
            Some(whole) => (&mut *lines, whole),
            None => (&mut *y, output),
        };
        let filters = (planes.start % channels..channels).chain((0..channels).cycle());
        let (taps, mut all) = (down.taps * along.taps, Vec::new());
        for ((at, y), filter) in (0..planes.len()).zip(results.chunks_mut(length)).zip(filters) {
            let unit = |(offset, own): &(usize, Range<usize>)| {
                let weights = weights[filter * taps..][own.clone()].iter();
                let unit = weights.rfold(0, |unit, weight| unit << 8 | i32::from(weight ^ flip));
                (*offset, _mm512_set1_epi32(unit))
            };
            let (x, start) = (&padded[at * size..], (self.bias(filter), self.steps.zero));
            let end = (self.requantizer.factors[filter], self.requantizer.steps);
            // The units of a filter of 3 by 3 stay in registers.
            if let [a, b, c] = &plan.lines.units[..] {
                plan.plane(x, [unit(a), unit(b), unit(c)], start, end, y);
            } else {
                all.clear();
                all.extend(plan.lines.units.iter().map(unit));
                plan.plane(x, &all, start, end, y);
            }
        }
        if plan.lines.whole.is_some() {
            for (line, y) in lines.chunks(length).zip(y.chunks_mut(output)) {
                copy_rows([down.output, along.output], 0, (line, pitch), (y, along.output));
            }
        }
    }
}
