//! `Resize`: by `nearest` on every type but `f64`, and by `linear` and `cubic` on `f32` and bytes.
//!
//! The output is made a row at a time, straight from the input, so the working memory is a few rows.
//! A *row* is the last axis that changes, with any short ones after it.

mod axis;
mod filtering;
mod nearest;

use std::ops::Range;

use plugbay_api::{DType, Error, Result};

use self::axis::{Axis, Filter, Transform};
use crate::disjoint::Disjoint;
use crate::kernels::{Call, Kernels, Node, Spec, input, output, with_type};
use crate::machine::{Machine, share};

/// The most outputs of a row that are made at a time. It bounds the tables and the buffers.
const COLUMNS: usize = 2048;
/// This many elements after the last axis that changes are a row of their own.
const LONG: usize = 512;
/// This many are worth a loop of their own, at each position of that axis.
const WIDE: usize = 16;
/// The taps of a row multiply with each axis, so with more than these it pays to take one at a time.
const MOST_FILTERED_AXES: usize = 5;

pub fn register(kernels: &mut Kernels) -> Result<()> {
    let dtypes: Vec<_> = DType::ALL.iter().copied().filter(|&dtype| dtype != DType::F64).collect();
    kernels.add(Spec::new("Resize", &dtypes).supports(supports), resize)
}

fn is_nearest(node: &Node) -> Result<bool> {
    Ok(node.attribute("mode").string()? == b"nearest")
}

fn supports(node: &Node) -> Result<()> {
    let x = node.input(0)?;
    let is_filtered = matches!(x.dtype(), DType::F32 | DType::U8 | DType::I8)
        && x.shape().len() <= MOST_FILTERED_AXES;
    match is_filtered || is_nearest(node)? {
        true => Ok(()),
        false => Err(Error::unimplemented("it filters only float32 and bytes, of up to five axes")),
    }
}

fn resize(machine: &Machine, call: &Call) -> Result<()> {
    let (x, y) = (call.input(0)?, call.describe_output(0)?.shape());
    let transform = Transform::of(call)?;
    let (p, q) = input::<f64>(call, 1)?.split_at(y.len());
    let axes = (0..y.len()).map(|at| Axis {
        from: x.shape()[at] as usize,
        to: y[at] as usize,
        scale: [p[at], q[at]],
        transform,
    });
    if is_nearest(call)? {
        let (rows, rounding) = (&Rows::new(axes), nearest::Rounding::of(call)?);
        return with_type!(x.dtype(), width, T => {
            nearest::resize::<T>(machine, rows, rounding, input(call, 0)?, output(call)?)
        });
    }
    let axes = &axes.collect::<Vec<_>>();
    with_type!(x.dtype(), [f32, u8, i8], T => {
        filtering::resize::<T>(machine, axes, Filter::of(call)?, input(call, 0)?, output(call)?)
    })
}

/// The axes of an output that is not empty, as rows.
struct Rows {
    outer: Vec<Axis>,
    last: Axis,
    /// The elements at each position of the last axis.
    inner: usize,
}

impl Rows {
    fn new(axes: impl Iterator<Item = Axis>) -> Self {
        let mut outer = Vec::<Axis>::new();
        for axis in axes {
            match outer.last_mut() {
                Some(last) if last.is_idle() && axis.is_idle() => {
                    *last = Axis::idle(last.to * axis.to)
                }
                _ => outer.push(axis),
            }
        }
        let is_short = |axis: &mut Axis| axis.is_idle() && axis.to < LONG;
        let inner = outer.pop_if(is_short).map_or(1, |axis| axis.to);
        Self { last: outer.pop().unwrap_or(Axis::idle(1)), outer, inner }
    }

    /// How many the input has, and how many the output.
    fn counts(&self) -> [usize; 2] {
        self.outer.iter().fold([1, 1], |[from, to], axis| [from * axis.from, to * axis.to])
    }

    /// Has threads call `task` with parts that cover `y`.
    fn for_parts<T: Send>(
        &self,
        machine: &Machine,
        cost: usize,
        y: &mut [T],
        task: &(dyn Fn(&mut Part<'_, T>) + Sync),
    ) {
        let (count, inner) = (self.counts()[1], self.inner);
        let across = self.last.to.div_ceil(COLUMNS / inner);
        let down = machine.task_count(cost).div_ceil(across).min(count);
        let y = &Disjoint::new(y);
        machine.for_ranges(across * down, cost, &|parts| {
            for part in parts {
                let rows = share(count, down, part / across);
                let columns = share(self.last.to, across, part % across);
                task(&mut Part { rows, columns, inner, width: self.last.to, y });
            }
        });
    }
}

/// Some positions of the last axis in some rows of the output. No two parts overlap.
struct Part<'a, T> {
    rows: Range<usize>,
    columns: Range<usize>,
    inner: usize,
    width: usize,
    y: &'a Disjoint<'a, T>,
}

impl<T> Part<'_, T> {
    /// Each row's number, and the part's elements in it.
    #[inline(always)]
    fn rows(&mut self) -> impl Iterator<Item = (usize, &mut [T])> {
        self.rows.clone().map(|row| {
            let start = (row * self.width + self.columns.start) * self.inner;
            // SAFETY: the elements are this part's alone, and it is borrowed while they are in use.
            (row, unsafe { self.y.slice(start, self.columns.len() * self.inner) })
        })
    }
}
