//! `plugbay.ArgMaxPool`: where the greatest element of each window lies.

use std::ops::Range;

use plugbay_api::{DType, Result};

use crate::kernels::{Call, Kernels, Spec, input, output, with_type};
use crate::machine::Machine;
use crate::number::Number;
use crate::room::ensure_room;
use crate::window::{Axis, product, within};

pub fn register(kernels: &mut Kernels) -> Result<()> {
    let dtypes = [DType::F32, DType::F64, DType::I8, DType::U8];
    kernels.add(Spec::new("ArgMaxPool", &dtypes).domain("plugbay"), |machine, call| {
        with_type!(call.input(0)?.dtype(), [f32, f64, i8, u8], T => {
            find::<T, i64>(machine, call, |best| best.map_or(-1, |(_, place)| place as i64))
        })
    })
}

/// `MaxPool` of `float64`, which is too rare for vectors.
pub fn greatest_doubles(machine: &Machine, call: &Call) -> Result<()> {
    find::<f64, f64>(machine, call, |best| best.map_or(f64::NEG_INFINITY, |(value, _)| value))
}

/// An axis, with the stretch of the input that each window covers.
struct Windows {
    axis: Axis,
    spans: Vec<Range<usize>>,
}

impl Windows {
    fn new(axis: Axis) -> Self {
        let span = |output: usize| {
            let start = output * axis.stride;
            let at = |tap: usize| start + tap * axis.dilation - axis.pads[0];
            match within(axis.unpadded(), start, axis.dilation, axis.taps) {
                taps if taps.is_empty() => 0..0,
                taps => at(taps.start)..at(taps.end - 1) + 1,
            }
        };
        Self { axis, spans: (0..axis.output).map(span).collect() }
    }
}

/// `give` makes an output of a window's greatest element and its position, if it has any.
fn find<T: Number, Y: Number>(
    machine: &Machine,
    call: &Call,
    give: impl Fn(Option<(T, usize)>) -> Y + Copy + Sync,
) -> Result<()> {
    let axes = Axis::all(call, call.attribute("kernel_shape").ints()?)?;
    let (x, y) = (input::<T>(call, 0)?, output::<Y>(call)?);
    let (size, window) = (product(&axes, |a| a.output), product(&axes, |a| a.taps.min(a.input)));
    let cost = y.len().saturating_mul(4 * window);
    ensure_room(size + window * machine.tasks_at_once(y.len() / size, cost), 32)?;
    let axes: Vec<_> = axes.into_iter().map(Windows::new).collect();
    machine.for_rows(y, size, cost, &|first, y| {
        let mut rows = Vec::new();
        for (plane, y) in (first..).zip(y.chunks_mut(size)) {
            rows.clear();
            rows.push(plane);
            search(&axes, x, &mut rows, 0, y, give);
        }
    });
    Ok(())
}

/// From `own` on, `rows` has the positions that these windows cover in the axes before `axes`.
fn search<T: Number, Y>(
    axes: &[Windows],
    x: &[T],
    rows: &mut Vec<usize>,
    own: usize,
    y: &mut [Y],
    give: impl Fn(Option<(T, usize)>) -> Y + Copy,
) {
    let [Windows { axis, spans }, inner @ ..] = axes else { return };
    let end = rows.len();
    if !inner.is_empty() {
        for (span, y) in spans.iter().zip(y.chunks_mut(y.len() / axis.output)) {
            for row in own..end {
                let start = rows[row] * axis.input;
                rows.extend(span.clone().step_by(axis.dilation).map(|at| start + at));
            }
            search(inner, x, rows, end, y, give);
            rows.truncate(end);
        }
        return;
    }
    for (span, y) in spans.iter().zip(y) {
        let Some(row) = rows.get(own).filter(|_| !span.is_empty()) else {
            *y = give(None);
            continue;
        };
        let mut place = row * axis.input + span.start;
        let mut best = x[place];
        for row in &rows[own..] {
            let (mut at, end) = (row * axis.input + span.start, row * axis.input + span.end);
            while at < end {
                let wins = (x[at] > best) | (x[at].is_nan() & !best.is_nan());
                (best, place) = std::hint::select_unpredictable(wins, (x[at], at), (best, place));
                at += axis.dilation;
            }
        }
        *y = give(Some((best, place)));
    }
}
