//! The modes `linear` and `cubic`. Blending whole rows is cheap and filtering along one is not, so the
//! second is done on whichever side has fewer rows.

use std::ops::Range;

use bytemuck::Pod;
use plugbay_api::Result;

use super::axis::{Axis, Filter, Windows};
use super::{Part, Rows, WIDE};
use crate::machine::Machine;
use crate::room::ensure_room;
use crate::simd::Fma;
use crate::workspace::with_workspace;

/// How many filtered rows are kept. It is prime, so that rows which are a plane apart seldom clash.
const KEPT: usize = 13;

/// An element that is filtered as a `f32`.
pub trait Pixel: Pod + Into<f32> + Send + Sync {
    fn rounded(value: f32) -> Self;
}

impl Pixel for f32 {
    #[inline(always)]
    fn rounded(value: f32) -> Self {
        value
    }
}

macro_rules! bytes {
    ($($type:ty),*) => {$(
        impl Pixel for $type {
            #[inline(always)]
            fn rounded(value: f32) -> Self {
                crate::math::nearest_integer(value, [Self::MIN.into(), Self::MAX.into()]) as Self
            }
        }
    )*};
}
bytes!(u8, i8);

/// One pass is used unless it would read this many elements for each that the input and output have.
const MOST_READS: usize = 32;

/// Where some axes shrink and others grow, one pass blends the same input again for each new row. If
/// that is much work, they shrink first.
pub fn resize<T: Pixel>(
    machine: &Machine,
    axes: &[Axis],
    filter: Filter,
    x: &[T],
    y: &mut [T],
) -> Result<()> {
    let rows = Rows::new(axes.iter().copied());
    let changing = rows.outer.iter().filter(|axis| !axis.is_idle());
    let taps = changing.map(|axis| filter.taps(axis).min(axis.from));
    let reads = taps.chain([rows.counts()[1], rows.last.from, rows.inner]);
    let (shrinks, grows) = (|it: &Axis| it.to < it.from, |it: &Axis| it.to > it.from);
    if reads.fold(1, usize::saturating_mul) <= MOST_READS * (x.len() + y.len())
        || !(axes.iter().any(shrinks) && axes.iter().any(grows))
    {
        return pass(machine, &rows, filter, x, y);
    }
    let first = axes.iter().map(|it| if shrinks(it) { *it } else { Axis::idle(it.from) });
    let second = axes.iter().map(|it| if shrinks(it) { Axis::idle(it.to) } else { *it });
    ensure_room(2 * x.len() + y.len(), size_of::<f32>())?;
    let wide: Vec<f32> = x.iter().map(|&x| x.into()).collect();
    let mut small = vec![0.0; first.clone().map(|axis| axis.to).product()];
    pass(machine, &Rows::new(first), filter, &wide, &mut small)?;
    let mut wide = vec![0.0; y.len()];
    pass(machine, &Rows::new(second), filter, &small, &mut wide)?;
    y.iter_mut().zip(wide).for_each(|(y, sum)| *y = T::rounded(sum));
    Ok(())
}

fn pass<T: Pixel>(
    machine: &Machine,
    rows: &Rows,
    filter: Filter,
    x: &[T],
    y: &mut [T],
) -> Result<()> {
    let room = |axis: &Axis| Windows::BYTES + 8 * filter.taps(axis).min(axis.from);
    let changing = || rows.outer.iter().filter(|axis| !axis.is_idle());
    changing().try_for_each(|axis| ensure_room(axis.to, room(axis)))?;
    // A task's buffers and weights are each at most a few rows of the input.
    ensure_room(rows.last.from * rows.inner, if rows.last.is_idle() { 0 } else { 64 })?;
    let windows = |axis: &Axis| (!axis.is_idle()).then(|| filter.windows(axis, 0..axis.to));
    let work = Work { rows, x, down: rows.outer.iter().map(windows).collect() };
    let [from, to] = rows.counts();
    let taps: usize = changing().map(|axis| filter.taps(axis).min(axis.from)).product();
    rows.for_parts(machine, x.len() + 4 * y.len(), y, &|part| {
        let along = Along::new(filter, rows, part.columns.clone());
        let length = part.columns.len() * rows.inner;
        let filters_first = from < to && taps <= KEPT && !rows.last.is_idle();
        let spare = if filters_first { KEPT * length } else { along.reach.len() };
        with_workspace(length + spare, |buffer| {
            let (sums, spare) = buffer.split_at_mut(length);
            machine.simd.run(
                #[inline(always)]
                |fma| work.make(fma, part, &along, filters_first, [sums, spare]),
            );
        });
    });
    Ok(())
}

struct Work<'a, T> {
    rows: &'a Rows,
    x: &'a [T],
    /// For each outer axis that changes.
    down: Vec<Option<Windows>>,
}

impl<T: Pixel> Work<'_, T> {
    /// Lists the input rows that an output row blends, with their weights.
    #[inline(always)]
    fn taps(&self, mut row: usize, taps: &mut Vec<(usize, f32)>) {
        taps.clear();
        taps.push((0, 1.0));
        let mut step = 1;
        for (axis, windows) in self.rows.outer.iter().zip(&self.down).rev() {
            let (at, count) = (row % axis.to, taps.len());
            let (start, weights) = windows.as_ref().map_or((at, &[1.0][..]), |it| it.get(at));
            for (nth, weight) in weights.iter().enumerate().skip(1) {
                for index in 0..count {
                    taps.push((taps[index].0 + (start + nth) * step, taps[index].1 * weight));
                }
            }
            for tap in &mut taps[..count] {
                *tap = (tap.0 + start * step, tap.1 * weights[0]);
            }
            (row, step) = (row / axis.to, step * axis.from);
        }
    }

    #[inline(always)]
    fn make(
        &self,
        fma: Fma,
        part: &mut Part<'_, T>,
        along: &Along,
        filters_first: bool,
        [buffer, spare]: [&mut [f32]; 2],
    ) {
        let Rows { last, inner, .. } = *self.rows;
        let source = |row: usize| &self.x[row * last.from * inner..][along.reach.clone()];
        let (mut taps, mut kept) = (Vec::new(), [usize::MAX; KEPT]);
        let is_float = size_of::<T>() == size_of::<f32>();
        for (row, y) in part.rows() {
            self.taps(row, &mut taps);
            let sums = if is_float { bytemuck::cast_slice_mut(y) } else { &mut *buffer };
            if filters_first {
                let length = sums.len();
                let slot = |row: usize| row % KEPT * length..(row % KEPT + 1) * length;
                // A pair's rows are neighbours along one axis, and as a rule have their own slots.
                let is_apart = |pair: &[(usize, f32)]| pair[0].0 % KEPT != pair[1].0 % KEPT;
                let each = if taps.chunks_exact(2).all(is_apart) { 2 } else { 1 };
                for (nth, some) in taps.chunks(each).enumerate() {
                    for &(row, _) in some {
                        if std::mem::replace(&mut kept[row % KEPT], row) != row {
                            along.apply(fma, source(row), &mut spare[slot(row)]);
                        }
                    }
                    let tap = |at: usize| (some[at].1, &spare[slot(some[at].0)]);
                    blend(fma, nth > 0, some.len(), tap, sums);
                }
            } else if last.is_idle() {
                blend(fma, false, taps.len(), |at| (taps[at].1, source(taps[at].0)), sums);
            } else {
                blend(fma, false, taps.len(), |at| (taps[at].1, source(taps[at].0)), spare);
                along.apply(fma, spare, sums);
            }
            if !is_float {
                y.iter_mut().zip(&*buffer).for_each(|(y, &sum)| *y = T::rounded(sum));
            }
        }
    }
}

/// Writes the sum of some weighted rows, or `adds` it. They go two at a time.
#[inline(always)]
fn blend<'a, T: Pixel>(
    fma: Fma,
    adds: bool,
    count: usize,
    tap: impl Fn(usize) -> (f32, &'a [T]),
    sums: &mut [f32],
) {
    for first in (0..count).step_by(2) {
        let (a, row) = tap(first);
        let (terms, adds) = (sums.iter_mut().zip(row), adds || first > 0);
        if first + 1 == count {
            for (sum, &x) in terms {
                *sum = fma.mul_add(a, x.into(), if adds { *sum } else { -0.0 });
            }
            return;
        }
        let (b, next) = tap(first + 1);
        for ((sum, &x), &next) in terms.zip(next) {
            let so_far = fma.mul_add(a, x.into(), if adds { *sum } else { -0.0 });
            *sum = fma.mul_add(b, next.into(), so_far);
        }
    }
}

/// The filter along a part of a row.
struct Along {
    /// The elements of an input row that it reads.
    reach: Range<usize>,
    inner: usize,
    windows: Windows,
    /// For each output element, two places in `reach` and their weights; unless some need more,
    /// or each position has many elements.
    pairs: Vec<([u32; 2], [f32; 2])>,
}

impl Along {
    fn new(filter: Filter, rows: &Rows, columns: Range<usize>) -> Self {
        let Rows { last, inner, .. } = *rows;
        let windows = filter.windows(&last, if last.is_idle() { 0..0 } else { columns.clone() });
        let start = windows.iter().map(|it| it.0).min().unwrap_or(columns.start);
        let end = windows.iter().map(|it| it.0 + it.1.len()).max().unwrap_or(columns.end);
        let (reach, mut pairs) = (start * inner..end * inner, Vec::new());
        if inner < WIDE
            && u32::try_from(reach.len()).is_ok()
            && windows.iter().all(|it| it.1.len() <= 2)
        {
            for (first, weights) in windows.iter() {
                // Two halves of one element keep an infinity, as a weight of 0 would not.
                let (step, weights) = match *weights {
                    [a, b] => (inner, [a, b]),
                    _ => (0, [weights[0] / 2.0; 2]),
                };
                let places = ((first - start) * inner..).take(inner);
                pairs.extend(places.map(|at| ([at as u32, (at + step) as u32], weights)));
            }
        }
        Self { reach, inner, windows, pairs }
    }

    /// `x` is what it reaches.
    #[inline(always)]
    fn apply<T: Pixel>(&self, fma: Fma, x: &[T], y: &mut [f32]) {
        assert!(x.len() == self.reach.len());
        if !self.pairs.is_empty() {
            for (y, &(places, [a, b])) in y.iter_mut().zip(&self.pairs) {
                // SAFETY: the places lie in `reach`.
                let [first, second] = places.map(|at| unsafe { *x.get_unchecked(at as usize) });
                *y = fma.mul_add(a, first.into(), b * second.into());
            }
            return;
        }
        for (y, (first, weights)) in y.chunks_exact_mut(self.inner).zip(self.windows.iter()) {
            let x = &x[first * self.inner - self.reach.start..][..weights.len() * self.inner];
            if let [y] = y {
                *y = dot(fma, weights, x);
                continue;
            }
            blend(fma, false, weights.len(), |at| (weights[at], &x[at * self.inner..]), y);
        }
    }
}

#[inline(always)]
fn dot<T: Pixel>(fma: Fma, weights: &[f32], x: &[T]) -> f32 {
    let ((groups, rest), (x_groups, x_rest)) = (weights.as_chunks::<4>(), x.as_chunks::<4>());
    let mut sums = [0.0; 4];
    for (weights, x) in groups.iter().zip(x_groups) {
        sums = std::array::from_fn(|lane| fma.mul_add(weights[lane], x[lane].into(), sums[lane]));
    }
    let sum = (sums[0] + sums[2]) + (sums[1] + sums[3]);
    rest.iter().zip(x_rest).fold(sum, |sum, (&weight, &x)| fma.mul_add(weight, x.into(), sum))
}
