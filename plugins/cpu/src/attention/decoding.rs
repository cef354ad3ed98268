//! Attention for a few rows, whose cost is reading K and V. Those are read once and in place. The keys
//! are cut into spans that threads take separately, and the spans' sums are then merged.

use std::ops::Range;

use plugbay_api::Result;

use super::lanes::Lanes;
use super::{Attention, NO_SCORE, Row, take, within};
use crate::fold::fold;
use crate::machine::Machine;
use crate::math;
use crate::number::Number;
use crate::room::ensure_room;
use crate::simd::Fma;
use crate::strided::Strided;
use crate::vector::{Vector, with_floats};
use crate::workspace::with_workspace;

/// With more, a tile is full enough to be faster.
pub const MOST_ROWS: usize = 8;
/// The keys in a span. It is fixed, so that the result does not depend on the threads.
const SPAN: usize = 256;
/// How many keys ahead memory is asked for. The rows of a cache have gaps between them, which the CPU
/// does not foresee.
const AHEAD: usize = 8;
/// This many heads are read together, since a growing cache has them side by side.
const MOST_HEADS: usize = 8;

pub fn attend(machine: &Machine, problem: &Attention, y: &mut [f32]) -> Result<()> {
    let ([batch, keys, kv_heads, width], rows) = (problem.k.shape, problem.rows());
    let (spans, v_width) = (keys.div_ceil(SPAN), problem.v.shape[3]);
    // For each row and span: the greatest score, the total of the weights, and the sums.
    let (line, together) = (2 + v_width, kv_heads.min(MOST_HEADS));
    let room = (together * rows).saturating_mul(width.saturating_add(SPAN));
    let count = (batch * kv_heads * rows * line).saturating_mul(spans);
    ensure_room(count.saturating_add(room), size_of::<f32>())?;
    let mut partials = vec![0.0; count];
    let cost = problem.cost().saturating_mul(4);
    machine.for_rows(&mut partials, rows * line, cost, &|first, partials| {
        with_workspace(room, |memory| {
            let (mut item, mut rest) = (first, partials);
            while !rest.is_empty() {
                let (batch, kv_head) = (item / kv_heads / spans, item % kv_heads);
                let heads = together.min(kv_heads - kv_head).min(rest.len() / (rows * line));
                let (partials, kv_heads_here) =
                    (take(&mut rest, heads * rows * line), kv_head..kv_head + heads);
                let start = item / kv_heads % spans * SPAN;
                let seen = |index| problem.visible(problem.row(batch, kv_head, index));
                let part = within(&(seen(0).start..seen(rows - 1).end), &(start..start + SPAN));
                let keys = start + part.start..start + part.end;
                let span = Span { problem, batch, kv_heads: kv_heads_here, keys };
                item += heads;
                // SAFETY: a `Simd` holds only a level whose features were detected.
                with_floats!(machine.simd, V => {
                    V::enter(#[inline(always)] |fma| span.run(V::splat(0.0), fma, memory, partials))
                });
            }
        });
    });

    let mut sums = vec![0.0; v_width];
    for (head, index) in (0..batch * kv_heads).flat_map(|head| (0..rows).map(move |it| (head, it)))
    {
        let (batch, kv_head) = (head / kv_heads, head % kv_heads);
        let item = |span: usize| (batch * spans + span) * kv_heads + kv_head;
        let parts = (0..spans).map(|span| &partials[(item(span) * rows + index) * line..][..line]);
        let (top, mut total) = (parts.clone().fold(NO_SCORE, |top, part| top.max(part[0])), 0.0);
        sums.fill(0.0);
        for part in parts {
            let carried = math::exp_flushed(Fma::BASELINE, part[0] - top);
            total += carried * part[1];
            sums.iter_mut().zip(&part[2..]).for_each(|(sum, part)| *sum += carried * part);
        }
        let row = problem.row(batch, kv_head, index);
        problem.finish(row, [top, total], &sums, &mut y[problem.place(row)..][..v_width]);
    }
    Ok(())
}

/// Some keys of some heads of K and V.
struct Span<'a> {
    problem: &'a Attention<'a>,
    batch: usize,
    kv_heads: Range<usize>,
    keys: Range<usize>,
}

impl<'a> Span<'a> {
    /// `partials` start as zeros.
    #[inline(always)]
    fn run<V: Lanes>(&self, zero: V, fma: Fma, mut memory: &mut [f32], partials: &mut [f32]) {
        let (problem, count, rows) = (self.problem, self.keys.len(), self.problem.rows());
        let [width, v_width] = problem.widths();
        let (all, line) = (self.kv_heads.len() * rows, 2 + v_width);
        let (scores, queries) = (take(&mut memory, all * SPAN), take(&mut memory, all * width));
        let row = |at: usize| problem.row(self.batch, self.kv_heads.start + at / rows, at % rows);
        for index in 0..all {
            let Row { batch, head, query } = row(index);
            let line = &mut queries[index * width..][..width];
            problem.q.read([batch, query, head, 0], line, |x| x * problem.scale);
        }
        for at in (0..count).step_by(4) {
            for (head, kv_head) in self.kv_heads.clone().enumerate() {
                let keys = self.four(&problem.k, kv_head, at);
                for index in head * rows..(head + 1) * rows {
                    let products = dots(zero, &queries[index * width..][..width], keys);
                    scores[index * SPAN + at..][..4].copy_from_slice(&products);
                }
            }
        }
        let lines = scores.chunks_exact_mut(SPAN).zip(partials.chunks_exact_mut(line));
        for (index, (scores, partial)) in lines.enumerate() {
            partial[..2].copy_from_slice(&self.weigh(fma, row(index), &mut scores[..count]));
            // The repeats of the last key share its weight, since 0 would make NaN of an infinity.
            for at in count..count.next_multiple_of(4) {
                scores[at - 1] /= 2.0;
                scores[at] = scores[at - 1];
            }
        }
        for at in (0..count).step_by(4) {
            for (head, kv_head) in self.kv_heads.clone().enumerate() {
                let values = self.four(&problem.v, kv_head, at);
                for index in head * rows..(head + 1) * rows {
                    let sums = &mut partials[index * line + 2..][..v_width];
                    add_weighted(zero, &scores[index * SPAN + at..][..4], values, sums);
                }
            }
        }
    }

    /// The rows of four keys from `at` on. Past the last key they repeat it.
    #[inline(always)]
    fn four(&self, source: &Strided<'a, f32>, kv_head: usize, at: usize) -> [&'a [f32]; 4] {
        let mut rows = [&[][..]; 4];
        for (row, key) in rows.iter_mut().zip(self.keys.start + at..) {
            *row = source.row([self.batch, key.min(self.keys.end - 1), kv_head]);
            source.prefetch([self.batch, key + AHEAD, kv_head]);
        }
        rows
    }

    /// Makes weights of a row's products. Gives the score that they are relative to, and their total.
    #[inline(always)]
    fn weigh(&self, fma: Fma, row: Row, scores: &mut [f32]) -> [f32; 2] {
        let (problem, count) = (self.problem, scores.len());
        if count == 0 {
            return [NO_SCORE, 0.0];
        }
        if problem.softcap > 0.0 {
            let (cap, inverse) = (problem.softcap, problem.softcap.recip());
            for score in &mut *scores {
                *score = cap * math::tanh(fma, *score * inverse);
            }
        }
        if let Some(mask) = problem.mask {
            let kept = &mut [0; SPAN][..count];
            mask.read(row.with(self.keys.start), kept, |x| x);
            for (score, &kept) in scores.iter_mut().zip(&*kept) {
                *score = if kept == 0 { problem.mask_value } else { *score };
            }
        }
        if let Some(bias) = problem.bias {
            let offsets = &mut [0.0; SPAN][..count];
            bias.read(row.with(self.keys.start), offsets, |x| x);
            scores.iter_mut().zip(&*offsets).for_each(|(score, offset)| *score += offset);
        }
        let own = within(&problem.visible(row), &self.keys);
        scores[..own.start].fill(f32::NEG_INFINITY);
        scores[own.end..].fill(f32::NEG_INFINITY);
        // A NaN is passed over here, and reaches the total.
        let top = fold(scores, NO_SCORE, |x| x, |a, b| if b > a { b } else { a });
        for score in &mut *scores {
            *score = math::exp_flushed(fma, *score - top);
        }
        [top, fold(scores, 0.0, |x| x, Number::add)]
    }
}

/// The dot product of a query with each of four keys of its length.
#[inline(always)]
fn dots<V: Lanes>(zero: V, query: &[f32], keys: [&[f32]; 4]) -> [f32; 4] {
    let (whole, mut sums) = (query.len() / V::LANES * V::LANES, [zero; 4]);
    assert!(keys.iter().all(|key| key.len() == query.len()));
    for at in (0..whole).step_by(V::LANES) {
        // SAFETY: `zero` exists, and all five have a whole vector here.
        unsafe {
            let query = V::load(query.as_ptr().add(at));
            for (sum, key) in sums.iter_mut().zip(keys) {
                *sum = query.mul_add(V::load(key.as_ptr().add(at)), *sum);
            }
        }
    }
    let mut totals = V::totals(sums);
    for at in whole..query.len() {
        totals.iter_mut().zip(keys).for_each(|(total, key)| *total += query[at] * key[at]);
    }
    totals
}

/// Adds four values, each times its weight, to sums of their length.
#[inline(always)]
fn add_weighted<V: Lanes>(zero: V, weights: &[f32], values: [&[f32]; 4], sums: &mut [f32]) {
    let (whole, mut factors) = (sums.len() / V::LANES * V::LANES, [zero; 4]);
    assert!(values.iter().all(|value| value.len() == sums.len()));
    for (factor, &weight) in factors.iter_mut().zip(weights) {
        *factor = zero.filled(weight);
    }
    for at in (0..whole).step_by(V::LANES) {
        // SAFETY: `zero` exists, and all five have a whole vector here.
        unsafe {
            let mut sum = V::load(sums.as_ptr().add(at));
            for (factor, value) in factors.iter().zip(values) {
                sum = factor.mul_add(V::load(value.as_ptr().add(at)), sum);
            }
            sum.store(sums.as_mut_ptr().add(at));
        }
    }
    for at in whole..sums.len() {
        weights.iter().zip(values).for_each(|(weight, value)| sums[at] += weight * value[at]);
    }
}
