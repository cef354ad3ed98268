//! Attention for many rows. A tile of rows lies across two vectors, one row to a lane, so the softmax
//! never adds up the lanes of a vector, and both products take K and V as they are.

use std::ops::Range;

use plugbay_api::Result;

use super::lanes::Lanes;
use super::{Attention, NO_SCORE, Row, take, within};
use crate::disjoint::Disjoint;
use crate::fold::fold;
use crate::machine::Machine;
use crate::math;
use crate::number::Number;
use crate::room::ensure_room;
use crate::simd::{Fma, Simd};
use crate::strided::Strided;
use crate::transpose::transpose;
use crate::vector::{MOST_LANES, Vector, with_floats};
use crate::workspace::with_workspace;

/// The keys in a block.
const KEYS: usize = 64;
/// The most rows that share one copy of a block, and the most in a tile.
const BAND: usize = 128;
const MOST_IN_TILE: usize = 2 * MOST_LANES;
/// A score this far below the greatest has a weight of exactly 0.
const NEGLIGIBLE: f32 = 105.0;

pub fn attend(machine: &Machine, problem: &Attention, y: &mut [f32]) -> Result<()> {
    let ([batch, _, kv_heads, _], rows) = (problem.k.shape, problem.rows());
    let simd = if rows <= MOST_LANES { machine.simd.at_most_avx2() } else { machine.simd };
    let (heads, cost) = (batch * kv_heads, problem.cost());
    let wanted = machine.task_count(cost).div_ceil(heads);
    let band = rows.div_ceil(wanted).next_multiple_of(MOST_IN_TILE).min(BAND);
    let bands = rows.div_ceil(band);
    let room = Memory::size(problem.widths(), band);
    ensure_room(room, size_of::<f32>() * machine.tasks_at_once(heads * bands, cost))?;
    let y = Disjoint::new(y);
    machine.for_ranges(heads * bands, cost, &|items| {
        with_workspace(room, |memory| {
            for item in items {
                // The last rows of a causal head have the most to do, so they go first.
                let (head, first) = (item / bands, (bands - 1 - item % bands) * band);
                let (batch, kv_head) = (head / kv_heads, head % kv_heads);
                let rows = first..rows.min(first + band);
                let task = Band { problem, simd, batch, kv_head, rows, y: &y };
                let memory = Memory::new(memory, problem.widths(), band);
                // SAFETY: a `Simd` holds only a level whose features were detected.
                with_floats!(simd, V => {
                    V::enter(#[inline(always)] |fma| task.run(V::splat(0.0), fma, memory))
                });
            }
        });
    });
    Ok(())
}

/// Whatever has an element for each row has the rows of a tile side by side.
struct Memory<'a> {
    /// For each tile, its scaled queries and its sums of values.
    queries: &'a mut [f32],
    sums: &'a mut [f32],
    /// For each row, its greatest score and its total of weights.
    tops: &'a mut [f32],
    totals: &'a mut [f32],
    /// The block, with no gaps. Rows of a cache may lie a page apart, where the first-level cache
    /// holds only a few.
    keys: &'a mut [f32],
    values: &'a mut [f32],
    /// For one tile and the block: the scores, what is added to them, and the mask as 0 and 1.
    scores: &'a mut [f32],
    offsets: &'a mut [f32],
    kept: &'a mut [f32],
    /// A tile's rows, one after another.
    lines: &'a mut [f32],
}

impl<'a> Memory<'a> {
    fn parts([width, v_width]: [usize; 2], band: usize) -> [usize; 10] {
        let (tile, line) = (KEYS * MOST_IN_TILE, width.max(v_width).max(KEYS));
        let [queries, sums, keys, values, lines] =
            [(band, width), (band, v_width), (KEYS, width), (KEYS, v_width), (MOST_IN_TILE, line)]
                .map(|(count, each)| count.saturating_mul(each));
        [queries, sums, band, band, keys, values, tile, tile, tile, lines]
    }

    fn size(widths: [usize; 2], band: usize) -> usize {
        Self::parts(widths, band).into_iter().fold(0, usize::saturating_add)
    }

    fn new(mut memory: &'a mut [f32], widths: [usize; 2], band: usize) -> Self {
        let [queries, sums, tops, totals, keys, values, scores, offsets, kept, lines] =
            Self::parts(widths, band).map(|count| take(&mut memory, count));
        Self { queries, sums, tops, totals, keys, values, scores, offsets, kept, lines }
    }
}

/// Some rows of one head of K and V.
struct Band<'a> {
    problem: &'a Attention<'a>,
    simd: Simd,
    batch: usize,
    kv_head: usize,
    rows: Range<usize>,
    y: &'a Disjoint<'a, f32>,
}

impl Band<'_> {
    /// The lanes past the last row repeat it.
    #[inline(always)]
    fn row(&self, index: usize) -> Row {
        let index = (self.rows.start + index).min(self.rows.end - 1);
        self.problem.row(self.batch, self.kv_head, index)
    }

    /// The keys that any of these rows sees.
    #[inline(always)]
    fn seen(&self, first: usize, count: usize) -> Range<usize> {
        let last = self.row(first + count - 1);
        self.problem.visible(self.row(first)).start..self.problem.visible(last).end
    }

    #[inline(always)]
    fn run<V: Lanes>(&self, zero: V, fma: Fma, mut memory: Memory<'_>) {
        let (problem, tile, memory) = (self.problem, 2 * V::LANES, &mut memory);
        let ([width, v_width], count) = (problem.widths(), self.rows.len());
        for first in (0..count).step_by(tile) {
            for lane in 0..tile {
                let Row { batch, head, query } = self.row(first + lane);
                let line = &mut memory.lines[lane * width..][..width];
                problem.q.read([batch, query, head, 0], line, |x| x * problem.scale);
            }
            let queries = &mut memory.queries[first * width..];
            transpose(self.simd, [tile, width], (memory.lines, width), (queries, tile));
        }
        memory.sums[..count.next_multiple_of(tile) * v_width].fill(0.0);
        memory.tops.fill(NO_SCORE);
        memory.totals.fill(0.0);

        let seen = self.seen(0, count);
        // Blocks start at the same keys for every band, so the result does not depend on the threads.
        for start in (seen.start / KEYS * KEYS..seen.end).step_by(KEYS) {
            let block = start.max(seen.start)..seen.end.min(start + KEYS);
            for (at, key) in block.clone().enumerate() {
                let index = [self.batch, key, self.kv_head, 0];
                copy_row(zero, &problem.k, index, &mut memory.keys[at * width..][..width]);
                copy_row(zero, &problem.v, index, &mut memory.values[at * v_width..][..v_width]);
            }
            let mut peak = None;
            for first in (0..count).step_by(tile) {
                self.look_ahead(first, tile, (block.end < seen.end).then_some(block.end));
                let part = within(&self.seen(first, tile), &block);
                let keys = block.start + part.start..block.start + part.end;
                if keys.is_empty() {
                    continue;
                }
                let has_offsets = self.read_offsets(first, tile, &keys, memory);
                let size = (block.len(), &mut peak);
                if !has_offsets || !self.is_negligible(zero, first, keys.len(), size, memory) {
                    self.score(zero, fma, first, (&keys, part.start), has_offsets, memory);
                    self.weigh(zero, fma, first, part, memory);
                }
            }
        }

        for first in (0..count).step_by(tile) {
            let sums = &memory.sums[first * v_width..];
            transpose(self.simd, [v_width, tile], (sums, tile), (memory.lines, v_width));
            for (at, sums) in (first..count.min(first + tile)).zip(memory.lines.chunks(v_width)) {
                let row = self.row(at);
                // SAFETY: each row is in one band, and has its own place.
                let y = unsafe { self.y.slice(problem.place(row), v_width) };
                problem.finish(row, [memory.tops[at], memory.totals[at]], sums, y);
            }
        }
    }

    /// Asks for a tile's share of what is read next: the block at this key, or else the start of the
    /// next head. Rows with gaps between them are more than the CPU foresees.
    #[inline(always)]
    fn look_ahead(&self, first: usize, tile: usize, next: Option<usize>) {
        let (problem, count) = (self.problem, self.rows.len().next_multiple_of(tile));
        let (start, kv_head) = next.map_or((0, self.kv_head + 1), |start| (start, self.kv_head));
        for key in start + first * KEYS / count..start + (first + tile) * KEYS / count {
            problem.k.prefetch([self.batch, key, kv_head]);
            problem.v.prefetch([self.batch, key, kv_head]);
        }
        for row in (first..first + tile).filter(|_| next.is_none()).map(|at| self.row(at)) {
            problem.q.prefetch([row.batch, row.query, row.head + problem.group()]);
        }
    }

    /// Fills in what the bias and the mask do to a tile's scores. Says whether they may do anything.
    #[inline(always)]
    fn read_offsets(
        &self,
        first: usize,
        tile: usize,
        keys: &Range<usize>,
        memory: &mut Memory<'_>,
    ) -> bool {
        let Attention { bias, mask, mask_value, .. } = self.problem;
        let offsets = &mut memory.offsets[..keys.len() * tile];
        if let Some(bias) = bias {
            // That is a padding mask, before the padding.
            if mask.is_none() && bias.strides[1..3] == [0, 0] {
                let line = &mut memory.lines[..keys.len()];
                bias.read(self.row(first).with(keys.start), line, |x| x);
                if line.iter().fold(true, |all, &x| all & (x == 0.0)) {
                    return false;
                }
            }
            self.read_tile(bias, |x| x, (first, tile, keys), memory.lines, offsets);
        } else if mask.is_some() {
            offsets.fill(0.0);
        }
        if let Some(mask) = mask {
            let is_kept = |x| if x == 0 { 0.0 } else { 1.0 };
            self.read_tile(mask, is_kept, (first, tile, keys), memory.lines, memory.kept);
            for (offset, &kept) in offsets.iter_mut().zip(&*memory.kept) {
                *offset += if kept == 0.0 { *mask_value } else { 0.0 };
            }
        }
        bias.is_some() || mask.is_some()
    }

    #[inline(always)]
    fn read_tile<T: Copy>(
        &self,
        source: &Strided<'_, T>,
        convert: impl Fn(T) -> f32 + Copy,
        (first, tile, keys): (usize, usize, &Range<usize>),
        lines: &mut [f32],
        target: &mut [f32],
    ) {
        let count = keys.len();
        if source.strides[1..3] == [0, 0] {
            source.read(self.row(first).with(keys.start), &mut lines[..count], convert);
            for (lanes, &value) in target.chunks_exact_mut(tile).zip(&lines[..count]) {
                lanes.fill(value);
            }
            return;
        }
        for (lane, line) in lines.chunks_exact_mut(count).take(tile).enumerate() {
            source.read(self.row(first + lane).with(keys.start), line, convert);
        }
        transpose(self.simd, [tile, count], (lines, count), (target, tile));
    }

    /// Whether the offsets are sure to leave these keys no weight in any row of a tile. Exporters give
    /// a causal mask as a bias, so only its values show that. `peak` caches a bound on the block's
    /// keys, which is NaN if skipping them would lose a NaN.
    #[inline(always)]
    fn is_negligible<V: Lanes>(
        &self,
        zero: V,
        first: usize,
        count: usize,
        (block, peak): (usize, &mut Option<f32>),
        memory: &Memory<'_>,
    ) -> bool {
        let (tile, [width, v_width]) = (2 * V::LANES, self.problem.widths());
        let (offsets, margin) = (&memory.offsets[..count * tile], zero.filled(NEGLIGIBLE));
        for lane in [0, V::LANES] {
            let (top, mut highest) =
                (zero.read(&memory.tops[first + lane..]), zero.read(&offsets[lane..]));
            // The first key settles most tiles.
            if !top.sub(highest).is_at_least(margin) {
                return false;
            }
            for offsets in offsets.chunks_exact(tile) {
                highest = highest.maximum(zero.read(&offsets[lane..]));
            }
            if peak.is_none() {
                let keys = fold(&memory.keys[..block * width], 0.0, f32::abs, Number::maximum);
                let values = &memory.values[..block * v_width];
                // Twice the bound covers the rounding of the products' sums.
                *peak = Some(2.0 * keys + fold(values, 0.0, |value| 0.0 * value, Number::add));
            }
            let mut size = zero;
            for queries in memory.queries[first * width..][..width * tile].chunks_exact(tile) {
                size = size.add(zero.read(&queries[lane..]).abs());
            }
            let reach = size.mul(zero.filled(peak.unwrap_or(f32::NAN))).add(highest);
            if !top.sub(reach).is_at_least(margin) {
                return false;
            }
        }
        true
    }

    /// Finds a tile's scores for `keys`, which start at `at` in the block.
    #[inline(always)]
    fn score<V: Lanes>(
        &self,
        zero: V,
        fma: Fma,
        first: usize,
        (keys, at): (&Range<usize>, usize),
        has_offsets: bool,
        memory: &mut Memory<'_>,
    ) {
        let (problem, tile, [width, _]) = (self.problem, 2 * V::LANES, self.problem.widths());
        let scores = &mut memory.scores[..keys.len() * tile];
        let queries = &memory.queries[first * width..][..width * tile];
        multiply(zero, (&memory.keys[at * width..], [width, 1]), queries, None, scores);
        if problem.softcap > 0.0 {
            let (cap, inverse) = (problem.softcap, problem.softcap.recip());
            for score in &mut *scores {
                *score = cap * math::tanh(fma, *score * inverse);
            }
        }
        if problem.mask.is_some() {
            for (score, &kept) in scores.iter_mut().zip(&*memory.kept) {
                *score = if kept == 0.0 { 0.0 } else { *score };
            }
        }
        if has_offsets {
            for (score, offset) in scores.iter_mut().zip(&*memory.offsets) {
                *score += offset;
            }
        }
        let [earliest, latest] = [0, tile - 1].map(|lane| problem.visible(self.row(first + lane)));
        if earliest.end < keys.end || latest.start > keys.start {
            for lane in 0..tile {
                let own = within(&problem.visible(self.row(first + lane)), keys);
                for key in (0..own.start).chain(own.end..keys.len()) {
                    scores[key * tile + lane] = f32::NEG_INFINITY;
                }
            }
        }
    }

    /// Makes weights of the scores, and adds a `part` of the block's values to a tile's sums.
    #[inline(always)]
    fn weigh<V: Lanes>(
        &self,
        zero: V,
        fma: Fma,
        first: usize,
        part: Range<usize>,
        memory: &mut Memory<'_>,
    ) {
        let (tile, [_, v_width]) = (2 * V::LANES, self.problem.widths());
        let scores = &mut memory.scores[..part.len() * tile];
        let (tops, totals) = (&mut memory.tops[first..], &mut memory.totals[first..]);
        let old = [zero.read(tops), zero.read(&tops[V::LANES..])];
        let mut new = old;
        for scores in scores.chunks_exact(tile) {
            for half in 0..2 {
                new[half] = new[half].maximum(zero.read(&scores[half * V::LANES..]));
            }
        }
        let (mut added, mut carried) = ([zero; 2], [zero; 2]);
        for scores in scores.chunks_exact_mut(tile) {
            for half in 0..2 {
                let scores = &mut scores[half * V::LANES..];
                let weights = decay(fma, zero.read(scores).sub(new[half]));
                added[half] = added[half].add(weights);
                weights.write(scores);
            }
        }
        for half in 0..2 {
            let totals = &mut totals[half * V::LANES..];
            carried[half] = decay(fma, old[half].sub(new[half]));
            zero.read(totals).mul_add(carried[half], added[half]).write(totals);
            new[half].write(&mut tops[half * V::LANES..]);
        }
        let values = (&memory.values[part.start * v_width..], [1, v_width]);
        let sums = &mut memory.sums[first * v_width..][..v_width * tile];
        multiply(zero, values, scores, Some(carried), sums);
    }
}

#[inline(always)]
fn decay<V: Lanes>(fma: Fma, x: V) -> V {
    x.each(
        #[inline(always)]
        |x| math::exp_weight(fma, x),
    )
}

/// A call of `memcpy` would cost more than a row takes.
#[inline(always)]
fn copy_row<V: Lanes>(zero: V, source: &Strided<'_, f32>, index: [usize; 4], target: &mut [f32]) {
    if !source.has_dense_rows() || !target.len().is_multiple_of(V::LANES) {
        return source.read(index, target, |x| x);
    }
    let row = source.row([index[0], index[1], index[2]]);
    for (target, source) in target.chunks_exact_mut(V::LANES).zip(row.chunks_exact(V::LANES)) {
        zero.read(source).write(target);
    }
}

/// `c = a·b`, plus `c × carried` if that is given. The lines of `b` and `c` are two vectors long,
/// and `a` comes with the strides of its rows and its columns.
#[inline(always)]
fn multiply<V: Lanes>(
    zero: V,
    (a, strides): (&[f32], [usize; 2]),
    b: &[f32],
    carried: Option<[V; 2]>,
    c: &mut [f32],
) {
    let (tile, mut done) = (2 * V::LANES, 0);
    while done * tile < c.len() {
        let (a, c) = ((&a[done * strides[0]..], strides), &mut c[done * tile..]);
        done += match c.len() / tile {
            6 | 7 | 9.. => multiply_rows::<V, 6>(zero, a, b, carried, c),
            4 | 5 | 8 => multiply_rows::<V, 4>(zero, a, b, carried, c),
            2 | 3 => multiply_rows::<V, 2>(zero, a, b, carried, c),
            _ => multiply_rows::<V, 1>(zero, a, b, carried, c),
        };
    }
}

/// The same for the first `ROWS` rows, whose sums stay in registers. Gives that count.
#[inline(always)]
fn multiply_rows<V: Lanes, const ROWS: usize>(
    zero: V,
    (a, [down, across]): (&[f32], [usize; 2]),
    b: &[f32],
    carried: Option<[V; 2]>,
    c: &mut [f32],
) -> usize {
    let (tile, mut sums) = (2 * V::LANES, [[zero; 2]; ROWS]);
    let depth = b.len() / tile;
    assert!(depth == 0 || (ROWS - 1) * down + (depth - 1) * across < a.len());
    let mut column = a.as_ptr();
    for line in b.chunks_exact(tile) {
        let line = [zero.read(line), zero.read(&line[V::LANES..])];
        for (row, sums) in sums.iter_mut().enumerate() {
            // SAFETY: the last element of the last row was checked above.
            let factor = zero.filled(unsafe { *column.add(row * down) });
            *sums = [factor.mul_add(line[0], sums[0]), factor.mul_add(line[1], sums[1])];
        }
        column = column.wrapping_add(across);
    }
    let c = &mut c[..ROWS * tile];
    for (row, sums) in sums.iter().enumerate() {
        for half in 0..2 {
            let c = &mut c[row * tile + half * V::LANES..];
            match carried {
                Some(carried) => zero.read(c).mul_add(carried[half], sums[half]).write(c),
                None => sums[half].write(c),
            }
        }
    }
    ROWS
}
