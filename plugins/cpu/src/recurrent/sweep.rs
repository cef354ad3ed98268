//! Goes through the steps, and shares the work among threads.
//!
//! A *sweep* is some sequences in one direction. Sweeps are independent, so each thread takes whole
//! ones if there are enough. Otherwise the threads share out the hidden units at every step.

use std::array::from_fn;
use std::ops::Range;

use plugbay_api::Result;

use super::cells::{self, Cell};
use super::gates::{Gates, Part};
use crate::disjoint::Disjoint;
use crate::machine::{Machine, TASK_COST, share, share_in_units};
use crate::matmul::{HEIGHT, Matrix, PRODUCTS_PER_COST};
use crate::room::ensure_room;
use crate::simd::{Fma, Simd};
use crate::workspace::with_workspace;

/// The most rows of X that are multiplied by W at a time, and so the most sequences in a sweep.
const ROWS: usize = 96;
/// What the functions of one gate's unit cost, in multiply-adds.
const GATE_PRODUCTS: usize = 32;

/// One call, whose final states are not empty. The lengths have been checked.
pub struct Recurrence<'a> {
    pub cell: Cell,
    pub backwards: &'a [bool],
    pub steps: usize,
    pub batch: usize,
    pub x: &'a [f32],
    pub w: (Gates, &'a [f32]),
    pub r: (Gates, &'a [f32]),
    pub bias: Option<&'a [f32]>,
    pub lengths: Option<&'a [i32]>,
    pub initial: [Option<&'a [f32]>; 2],
    pub peepholes: Option<&'a [f32]>,
}

impl Recurrence<'_> {
    /// A GRU's second final state is empty.
    pub fn compute(&self, machine: &Machine, y: &mut [f32], last: [&mut [f32]; 2]) -> Result<()> {
        let (ways, depth) = (self.backwards.len(), self.w.0.depth + self.r.0.depth);
        let cost = self.cost(self.batch, depth).saturating_mul(ways * self.steps);
        let threads = machine.tasks_at_once(usize::MAX, cost);
        // A sweep reads all of R at each step, so it is worth a thread only with a strip of rows; or
        // if a step is too short to share.
        let is_short = self.cost(self.batch, self.r.0.depth) < 2 * TASK_COST;
        let most = if is_short { self.batch } else { self.batch.div_ceil(HEIGHT) };
        let each = threads.div_ceil(ways);
        let parts = self.batch.div_ceil(ROWS).next_multiple_of(each).min(most);
        let (sweeps, rows) = (ways * parts, self.batch.div_ceil(parts));
        let is_shared = sweeps < threads && !is_short;
        let at_once = if is_shared { 1 } else { threads.min(sweeps) };
        let room = self.buffers(rows).iter().sum();
        ensure_room(room, at_once * size_of::<f32>())?;

        let (y, last) = (Disjoint::new(y), last.map(Disjoint::new));
        let run = |index: usize| {
            let (way, rows) = (index / parts, share(self.batch, parts, index % parts));
            let helpers = is_shared.then_some(machine);
            let sweep = Sweep { of: self, simd: machine.simd, helpers, way, rows, y: &y };
            // SAFETY: each sweep runs once, and no two have the same direction of a sequence.
            with_workspace(room, |memory| unsafe { sweep.run(memory, &last) });
        };
        if at_once == 1 {
            (0..sweeps).for_each(run)
        } else {
            machine.pool.run(sweeps, &run)
        }
        Ok(())
    }

    /// Of all the gates of some rows. One row costs as much as several, since the time goes on
    /// reading the weights.
    fn cost(&self, rows: usize, depth: usize) -> usize {
        (rows.max(3) * depth + rows * GATE_PRODUCTS).saturating_mul(self.columns())
            / PRODUCTS_PER_COST
    }

    fn columns(&self) -> usize {
        self.cell.gates() * self.r.0.padded
    }

    /// The lengths of the buffers of a sweep with at most this many sequences, as it names them.
    fn buffers(&self, rows: usize) -> [usize; 6] {
        let (state, taken) = (rows * self.r.0.padded, ROWS.min(self.steps * rows));
        let constants = self.columns() + 3 * self.r.0.padded;
        [state, state, state, taken * self.columns(), constants, taken * self.w.0.depth]
    }
}

struct Sweep<'a> {
    of: &'a Recurrence<'a>,
    simd: Simd,
    /// Whose threads share each step, if any do.
    helpers: Option<&'a Machine<'a>>,
    way: usize,
    rows: Range<usize>,
    y: &'a Disjoint<'a, f32>,
}

/// What one step works on. Rows are those of the sweep, and are padded as the gates are.
struct Step<'a> {
    number: usize,
    /// X's share of every gate, to which the state's is added.
    sums: Disjoint<'a, f32>,
    h: &'a [f32],
    next: Disjoint<'a, f32>,
    /// An LSTM's memory, or what a GRU's last product takes or gives.
    other: Disjoint<'a, f32>,
    /// An LSTM's peepholes, or the bias of that product.
    extra: &'a [f32],
}

impl Sweep<'_> {
    fn length(&self, row: usize) -> usize {
        self.of.lengths.map_or(self.of.steps, |all| all[self.rows.start + row] as usize)
    }

    /// Where a row lies in a state, and in each step of Y.
    fn place(&self, row: usize) -> usize {
        (self.way * self.of.batch + self.rows.start + row) * self.of.r.0.hidden
    }

    /// # Safety
    /// Nothing else reaches these units of this row.
    #[expect(clippy::mut_from_ref, reason = "the caller keeps the uses apart")]
    unsafe fn output(&self, step: usize, row: usize, units: &Range<usize>) -> &mut [f32] {
        let hidden = self.of.r.0.hidden;
        let start = step * self.of.backwards.len() * self.of.batch * hidden + self.place(row);
        // SAFETY: the caller's promise.
        unsafe { self.y.slice(start + units.start, units.end.min(hidden) - units.start) }
    }

    /// Calls `task` with runs of units that are disjoint and cover them all.
    fn for_units(&self, cost: usize, task: impl Fn(Range<usize>) + Sync) {
        let (padded, width) = (self.of.r.0.padded, self.of.r.0.panel_width());
        let Some(machine) = self.helpers else { return task(0..padded) };
        // With one run for each thread, a thread as a rule finds its weights in its own cache.
        match machine.tasks_at_once(padded / width, cost) {
            1 => task(0..padded),
            runs => machine.pool.run(runs, &|at| task(share_in_units(padded, width, runs, at))),
        }
    }

    /// # Safety
    /// Nothing else reaches this direction of these sequences, in Y or in the final states.
    unsafe fn run(&self, memory: &mut [f32], last: &[Disjoint<f32>; 2]) {
        let (of, rows, Gates { hidden, padded, .. }) = (self.of, self.rows.len(), self.of.r.0);
        let mut rest = memory;
        let [mut h, mut next, other, sums, constants, x] =
            of.buffers(rows).map(|length| rest.split_off_mut(..length).expect("there is room"));
        let (bias, extra) = constants.split_at_mut(of.columns());
        self.copy_constants(bias, extra);
        for (state, initial) in [&mut *h, &mut *other].into_iter().zip(of.initial) {
            state.fill(0.0);
            for (row, state) in state.chunks_mut(padded).enumerate() {
                let own = initial.map_or(&[][..], |all| &all[self.place(row)..][..hidden]);
                state[..own.len()].copy_from_slice(own);
            }
        }

        let (longest, backwards) =
            ((0..rows).map(|row| self.length(row)).max().unwrap_or(0), of.backwards[self.way]);
        let number = |turn: usize| if backwards { longest - 1 - turn } else { turn };
        let at_once = ROWS / rows;
        for first in (0..longest).step_by(at_once) {
            let numbers = (first..longest.min(first + at_once)).map(number);
            let sums = &mut sums[..numbers.len() * rows * of.columns()];
            self.project(numbers.clone(), bias, x, sums);
            for (number, sums) in numbers.zip(sums.chunks_mut(rows * of.columns())) {
                let [sums, into, other] = [sums, &mut *next, &mut *other].map(Disjoint::new);
                // SAFETY: the caller's promise.
                unsafe { self.step(&Step { number, sums, h, next: into, other, extra }) };
                (h, next) = (next, h);
            }
        }

        let states = if of.cell == Cell::Lstm { 2 } else { 1 };
        for row in 0..rows {
            for step in self.length(row)..of.steps {
                // SAFETY: the caller's promise.
                unsafe { self.output(step, row, &(0..hidden)) }.fill(0.0);
            }
            for (last, state) in last.iter().zip([&*h, &*other]).take(states) {
                // SAFETY: the caller's promise.
                let last = unsafe { last.slice(self.place(row), hidden) };
                match of.lengths.is_some() && self.length(row) == 0 {
                    true => last.fill(0.0),
                    false => last.copy_from_slice(&state[row * padded..][..hidden]),
                }
            }
        }
    }

    /// Writes the bias that goes with X's product, and a step's `extra`.
    fn copy_constants(&self, bias: &mut [f32], extra: &mut [f32]) {
        let (of, gates, Gates { hidden, padded, .. }) =
            (self.of, self.of.cell.gates(), self.of.r.0);
        let add = |sums: &mut [f32], gate: usize, values: &[f32]| {
            sums[gate * padded..].iter_mut().zip(values).for_each(|(sum, value)| *sum += value);
        };
        bias.fill(0.0);
        extra.fill(0.0);
        let all = of.bias.unwrap_or_default().chunks(hidden).skip(self.way * 2 * gates);
        for (index, values) in all.take(2 * gates).enumerate() {
            match of.cell == Cell::GruResetLast && index + 1 == 2 * gates {
                true => add(extra, 0, values),
                false => add(bias, index % gates, values),
            }
        }
        let all = of.peepholes.unwrap_or_default().chunks(hidden).skip(self.way * 3);
        all.take(3).enumerate().for_each(|(gate, values)| add(extra, gate, values));
    }

    /// Writes the bias plus X's product for some steps, in the order given.
    fn project(
        &self,
        steps: impl Iterator<Item = usize>,
        bias: &[f32],
        x: &mut [f32],
        sums: &mut [f32],
    ) {
        let (of, (w, packed)) = (self.of, self.of.w);
        let (each, rows) = (self.rows.len() * w.depth, sums.len() / bias.len());
        for (turn, step) in steps.enumerate() {
            let own = &of.x[(step * of.batch + self.rows.start) * w.depth..][..each];
            x[turn * each..][..each].copy_from_slice(own);
        }
        let (x, sums) = (Matrix::dense(x, rows, w.depth), Disjoint::new(sums));
        self.for_units(of.cost(rows, w.depth), |units| {
            let part = Part { way: self.way, gates: 0..of.cell.gates(), units, reversed: false };
            for (row, gate) in (0..rows).flat_map(|row| part.gates.clone().map(move |at| (row, at)))
            {
                let (left, count) = (gate * w.padded + part.units.start, part.units.len());
                // SAFETY: these units are this task's.
                unsafe { sums.slice(row * bias.len() + left, count) }
                    .copy_from_slice(&bias[left..][..count]);
            }
            // SAFETY: as above.
            unsafe { w.add_product(packed, x, &part, &sums, (0, bias.len())) };
        });
    }

    /// # Safety
    /// As for [`run`](Self::run).
    unsafe fn step(&self, step: &Step<'_>) {
        let (of, rows, (r, packed)) = (self.of, self.rows.len(), self.of.r);
        let (cost, padded, columns) = (of.cost(rows, r.depth), r.padded, of.columns());
        let states =
            |span| Matrix { row_stride: padded as isize, ..Matrix::dense(span, rows, r.depth) };
        let part = |gates, units: &Range<usize>| Part {
            way: self.way,
            gates,
            units: units.clone(),
            reversed: step.number % 2 == 1,
        };
        // SAFETY: a task reaches only its own units, of each gate and each state once. It reads all
        // of `other` only when no task writes to it.
        unsafe {
            let add = |a, gates: Range<usize>, units: &Range<usize>| {
                let place = (gates.start * padded, columns);
                r.add_product(packed, states(a), &part(gates, units), &step.sums, place);
            };
            let gate = |row: usize, gate: usize, units: &Range<usize>| {
                step.sums.slice(row * columns + gate * padded + units.start, units.len())
            };
            let other = |row: usize, units: &Range<usize>| {
                step.other.slice(row * padded + units.start, units.len())
            };
            match of.cell {
                Cell::Lstm => self.for_units(cost, |units| {
                    add(step.h, 0..4, &units);
                    let peepholes = (of.peepholes)
                        .map(|_| from_fn(|gate| &step.extra[gate * padded..][units.clone()]));
                    self.advance(
                        step,
                        &units,
                        #[inline(always)]
                        |fma, row, _, next| {
                            let gates = from_fn(|at| gate(row, at, &units));
                            cells::lstm(fma, gates, peepholes, other(row, &units), next);
                        },
                    );
                }),
                Cell::GruResetLast => self.for_units(cost, |units| {
                    for row in 0..rows {
                        other(row, &units).copy_from_slice(&step.extra[units.clone()]);
                    }
                    let last = part(2..3, &units);
                    for is_last in [last.reversed, !last.reversed] {
                        match is_last {
                            true => r.add_product(
                                packed,
                                states(step.h),
                                &last,
                                &step.other,
                                (0, padded),
                            ),
                            false => add(step.h, 0..2, &units),
                        }
                    }
                    self.advance(
                        step,
                        &units,
                        #[inline(always)]
                        |fma, row, h, next| {
                            let [update, reset, new] = from_fn(|at| gate(row, at, &units));
                            cells::reset_product(fma, reset, other(row, &units), new);
                            cells::gru(fma, [update, new], h, next);
                        },
                    );
                }),
                Cell::GruResetFirst => {
                    self.for_units(cost, |units| {
                        add(step.h, 0..2, &units);
                        self.simd.run(
                            #[inline(always)]
                            |fma| {
                                for row in 0..rows {
                                    let h = &step.h[row * padded..][units.clone()];
                                    cells::reset_state(
                                        fma,
                                        gate(row, 1, &units),
                                        h,
                                        other(row, &units),
                                    );
                                }
                            },
                        );
                    });
                    let scaled = &*step.other.slice(0, rows * padded);
                    self.for_units(cost, |units| {
                        add(scaled, 2..3, &units);
                        self.advance(
                            step,
                            &units,
                            #[inline(always)]
                            |fma, row, h, next| {
                                cells::gru(
                                    fma,
                                    [gate(row, 0, &units), gate(row, 2, &units)],
                                    h,
                                    next,
                                );
                            },
                        );
                    });
                }
            }
        }
    }

    /// Has `cell` turn these units of each row's state into the next, unless its sequence lacks this
    /// step, and copies them to Y.
    ///
    /// # Safety
    /// Nothing else reaches these units.
    #[inline(always)]
    unsafe fn advance(
        &self,
        step: &Step<'_>,
        units: &Range<usize>,
        cell: impl Fn(Fma, usize, &[f32], &mut [f32]),
    ) {
        self.simd.run(
            #[inline(always)]
            |fma| {
                for row in 0..self.rows.len() {
                    let start = row * self.of.r.0.padded + units.start;
                    let h = &step.h[start..][..units.len()];
                    // SAFETY: the caller's promise.
                    let (next, y) = unsafe {
                        (step.next.slice(start, units.len()), self.output(step.number, row, units))
                    };
                    if step.number < self.length(row) {
                        cell(fma, row, h, next);
                        y.copy_from_slice(&next[..y.len()]);
                    } else {
                        next.copy_from_slice(h);
                    }
                }
            },
        );
    }
}
