//! Filters with one channel. A unit holds four neighbouring taps of a row, so a vector that is loaded at
//! one place in a padded plane serves every fourth window, or with a stride of 2 every other.

use std::array::from_fn;
use std::ops::Range;

use bytemuck::bytes_of;

use super::*;
use crate::machine::Machine;
use crate::quantized::depthwise::Layout;
use crate::window::Axis;
use crate::workspace::with_workspace;

/// About how many bytes are padded at a time. Reading one as soon as it is written would stall.
const PADDED: usize = 8 << 10;
/// How far past its first window's last unit a chunk of outputs reads.
const REACH: usize = 3 * CHUNK;

/// How the outputs of a plane are covered by lines, and what lies where in a padded plane.
struct Plan {
    down: Axis,
    along: Axis,
    pitch: usize,
    size: usize,
    /// A line is one row. For short ones it is the whole plane, with gaps between its rows, and this long.
    whole: Option<usize>,
    /// Where each unit lies from the first, and for each tap its unit and the bit that it starts at.
    offsets: Vec<usize>,
    taps: Vec<(usize, u32)>,
    /// Where the four vectors of a chunk start, and the shuffles that put their results in order.
    starts: [usize; 4],
    order: ([u8; CHUNK], [u64; 8]),
}

impl Plan {
    fn new(Layout { down, along, .. }: Layout) -> Self {
        let padded = |axis: Axis| axis.unpadded().end + axis.pads[1];
        let (pitch, size) = (padded(along), padded(along) * padded(down));
        let (mut offsets, mut taps) = (Vec::new(), Vec::new());
        for row in 0..down.taps {
            for column in (0..along.taps).map(|tap| tap * along.dilation) {
                let offset = row * down.dilation * pitch + column / 4 * 4;
                offsets.extend((offsets.last() != Some(&offset)).then_some(offset));
                taps.push((offsets.len() - 1, column as u32 % 4 * 8));
            }
        }
        let whole = Some((down.output - 1) * pitch + along.output).filter(|whole| {
            down.stride == along.stride
                && 3 * whole.div_ceil(CHUNK) < 2 * down.output * along.output.div_ceil(CHUNK)
        });
        let (starts, order) = if along.stride == 1 {
            let bytes = from_fn(|at| (at % 4 * 4 + at / 4 % 4) as u8);
            ([0, 1, 2, 3], (bytes, [0, 1, 2, 3, 4, 5, 6, 7]))
        } else {
            let bytes = from_fn(|at| (at & 8 | at % 2 * 4 | at / 2 % 4) as u8);
            ([0, 2, CHUNK, CHUNK + 2], (bytes, [0, 2, 4, 6, 1, 3, 5, 7]))
        };
        Self { down, along, pitch, size, whole, offsets, taps, starts, order }
    }

    /// Writes the results of the windows that follow one another from the start of `x`.
    #[inline]
    #[target_feature(enable = "avx512bw,avx512vnni")]
    fn line(&self, x: &[u8], units: &[(usize, i32)], filter: (i32, f32, Steps), y: &mut [u8]) {
        let ((initial, factor, steps), stride) = (filter, self.along.stride);
        let furthest = units.iter().fold(0, |most, unit| unit.0.max(most));
        let x = x[..(y.len() - 1) * stride + furthest + REACH].as_ptr();
        for (chunk, y) in y.chunks_mut(CHUNK).enumerate() {
            let mut sums = [_mm512_set1_epi32(initial); 4];
            for &(offset, unit) in units {
                for (sum, start) in sums.iter_mut().zip(self.starts) {
                    // SAFETY: a vector at any of the starts ends within `REACH`, which was checked.
                    let x = unsafe {
                        _mm512_loadu_si512(x.add(chunk * CHUNK * stride + offset + start).cast())
                    };
                    *sum = _mm512_dpbusd_epi32(*sum, x, _mm512_set1_epi32(unit));
                }
            }
            let bytes = _mm512_shuffle_epi8(requantize(sums, factor, steps), load(&self.order.0));
            store(y, _mm512_permutexvar_epi64(load(bytes_of(&self.order.1)), bytes));
        }
    }

    /// Convolves the padded plane that `x` starts with. The target has the gaps of a whole line.
    #[inline]
    #[target_feature(enable = "avx512bw,avx512vnni")]
    fn plane(&self, x: &[u8], units: &[(usize, i32)], filter: (i32, f32, Steps), y: &mut [u8]) {
        let length = self.whole.unwrap_or(self.along.output);
        let mut start = 0;
        for y in y.chunks_mut(length) {
            self.line(&x[start..], units, filter, y);
            start = start.wrapping_add(self.down.stride.wrapping_mul(self.pitch));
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
    /// Convolves each of these channels with a filter of its own, whose weights are XORed with `flip`
    /// to be `i8`.
    pub fn depthwise(&self, machine: &Machine, layout: Layout, channels: usize, w: (&[u8], u8)) {
        let plan = &Plan::new(layout);
        let planes = self.x.len() / (plan.down.input * plan.along.input);
        let at_once = (PADDED / plan.size).max(1);
        let lengths = [at_once * plan.size + REACH, at_once * plan.whole.unwrap_or(0)];
        let cost = (planes * plan.size).saturating_mul(plan.offsets.len()) / 3;
        machine.for_ranges(planes, cost, &|planes| {
            with_workspace(lengths.iter().sum(), |memory: &mut [u8]| {
                let (padded, lines) = memory.split_at_mut(lengths[0]);
                padded.fill(self.steps.zero);
                let units = &mut Vec::from_iter(plan.offsets.iter().map(|&offset| (offset, 0)));
                for first in planes.clone().step_by(at_once) {
                    let some = first..planes.end.min(first + at_once);
                    // SAFETY: the CPU has the instructions, and each task has planes of its own.
                    unsafe { self.planes(plan, (some, channels), w, (padded, lines, units)) };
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
        (padded, lines, units): (&mut [u8], &mut [u8], &mut [(usize, i32)]),
    ) {
        let Plan { down, along, pitch, size, .. } = *plan;
        let (input, output) = (down.input * along.input, down.output * along.output);
        let x = self.x[planes.start * input..planes.end * input].chunks(input);
        for (x, padded) in x.zip(padded.chunks_mut(size)) {
            let inside = (&mut padded[down.pads[0] * pitch + along.pads[0]..], pitch);
            copy_rows([down.input, along.input], self.steps.flip, (x, along.input), inside);
        }
        // SAFETY: the caller's promise.
        let y = unsafe { self.y.slice(planes.start * output, planes.len() * output) };
        let (results, length) = match plan.whole {
            Some(whole) => (&mut *lines, whole),
            None => (&mut *y, output),
        };
        let filters = (planes.start % channels..channels).chain((0..channels).cycle());
        for ((at, y), filter) in
            results.chunks_mut(length).take(planes.len()).enumerate().zip(filters)
        {
            let mut total = 0_i32;
            units.iter_mut().for_each(|unit| unit.1 = 0);
            for (&(unit, bit), weight) in plan.taps.iter().zip(&weights[filter * plan.taps.len()..])
            {
                units[unit].1 |= i32::from(weight ^ flip) << bit;
                total = total.wrapping_add(((weight ^ flip) as i8).into());
            }
            let Requantizer { factors, steps } = self.requantizer;
            let (x, filter) =
                (&padded[at * size..], (self.initial(filter, total), factors[filter], *steps));
            // The units of a filter of 3 by 3 stay in registers.
            match <[_; 3]>::try_from(&*units) {
                Ok(three) => plan.plane(x, &three, filter, y),
                Err(_) => plan.plane(x, units, filter, y),
            }
        }
        if plan.whole.is_some() {
            for (line, y) in lines.chunks(length).zip(y.chunks_mut(output)) {
                copy_rows([down.output, along.output], 0, (line, pitch), (y, along.output));
            }
        }
    }
}
