//! Packs the right side of a product of bytes into panels, for the method that suits its weights.

use bytemuck::{cast_slice, cast_slice_mut};

use super::tile::{Kernel, Method, Panel, Repeats, WIDEST};
use crate::disjoint::Disjoint;
use crate::machine::Machine;
use crate::matmul::Matrix;
use crate::simd::Simd;
use crate::transpose::transpose;

/// The most that the weights of one sign may come to in a 16-bit sum: 255 times it still fits.
pub const LIMIT: i16 = 128;
/// The most terms in a step.
const STEP: usize = 8;
/// The terms of a panel that are read at a time.
const BAND: usize = 8 * STEP;
/// The steps that are looked at to choose a method.
const SAMPLES: usize = 256;

/// One term of each of a panel's columns.
type Row = [i8; WIDEST];

/// The right side, K by N.
#[derive(Clone, Copy)]
pub struct Weights<'a> {
    pub values: Matrix<'a, u8>,
    /// What a byte is XORed with, so that it keeps its differences as an `i8`.
    pub flip: u8,
}

impl Weights<'_> {
    /// Fills `rows` with the terms from `top` on of up to `width` columns. What is not there is 0.
    #[inline(always)]
    fn read(&self, simd: Simd, [top, left]: [usize; 2], width: usize, rows: &mut [Row]) {
        let (all, flip) = (self.values, self.flip);
        let part =
            all.block(top..all.rows.min(top + rows.len()), left..all.columns.min(left + width));
        let rows: &mut [[u8; WIDEST]] = cast_slice_mut(rows);
        rows.fill([flip; WIDEST]);
        if part.row_stride == 1 && part.column_stride > 1 {
            let source = (&part.span[part.origin..], part.column_stride as usize);
            transpose(simd, [part.columns, part.rows], source, (rows.as_flattened_mut(), WIDEST));
        } else {
            for (index, row) in rows.iter_mut().enumerate().take(part.rows) {
                match part.row(index) {
                    Some(values) if values.len() == 16 => row[..16].copy_from_slice(values),
                    Some(values) => row[..values.len()].copy_from_slice(values),
                    None => (0..part.columns).for_each(|at| row[at] = part.at(index, at)),
                }
            }
        }
        rows.as_flattened_mut().iter_mut().for_each(|weight| *weight ^= flip);
    }

    /// The kernel that is likely to be fastest, going by a sample of the weights. Any is exact.
    pub fn kernel(&self, simd: Simd) -> Kernel {
        self.fastest(simd, Kernel::all(simd), |repeats| repeats.starts.len() as f64)
    }

    /// The same among those that limit the weights, which the level must have, if each column is repeated
    /// on its own.
    #[cfg(target_arch = "x86_64")]
    pub fn kernel_by_columns(&self, simd: Simd) -> Kernel {
        let all = &Kernel::all(simd)[1..];
        // A tile waits for the column that has the most.
        let share = 1.5 / all[0].lanes as f64;
        self.fastest(simd, all, |it| {
            share * it.weights.iter().filter(|&&it| it != 0).count() as f64
        })
    }

    /// `count` says as how many whole vectors of units some repeats count.
    fn fastest(&self, simd: Simd, all: &[Kernel], count: impl Fn(&Repeats) -> f64) -> Kernel {
        let Matrix { rows, columns, .. } = self.values;
        let (width, steps) = (all[0].width(), rows.div_ceil(STEP));
        let blocks = steps * columns.div_ceil(width);
        let time = |kernel: &Kernel| {
            let (mut repeats, each) = (<[Repeats; 2]>::default(), 4 * kernel.method.units());
            let samples = if kernel.method.limits_weights() { blocks.min(SAMPLES) } else { 0 };
            for sample in 0..samples {
                // Even spacing alone could land on the same step of every panel.
                let block = sample * blocks / samples + sample % (blocks / samples);
                let mut terms = [[0; WIDEST]; STEP];
                self.read(simd, [block % steps * STEP, block / steps * width], width, &mut terms);
                terms.chunks_mut(each).for_each(|step| limit(kernel, step, 0, &mut repeats));
            }
            let repeated: f64 = repeats.iter().map(&count).sum();
            // Measured with AVX2, in picoseconds for each product.
            let usual = match kernel.method {
                Method::Words => 13.8,
                Method::Pairs => 10.6,
                Method::Quads | Method::Dot => 9.0,
            };
            usual * (1.0 + 1.2 * repeated / (2 * samples * STEP / 4).max(1) as f64)
        };
        let timed = all.iter().map(|kernel| (time(kernel), *kernel));
        timed.min_by(|a, b| a.0.total_cmp(&b.0)).map_or(all[0], |best| best.1)
    }
}

/// Leaves in a step's rows as much of each weight as its 16-bit sum can take. Gives the rest.
#[inline(always)]
fn take_excess(step: &mut [Row]) -> [Row; STEP] {
    let mut rest = [[0; WIDEST]; STEP];
    let mut bounds = [[[-LIMIT; WIDEST], [LIMIT; WIDEST]]; 2];
    for (term, (row, rest)) in step.iter_mut().zip(&mut rest).enumerate() {
        // Each half of a unit has a sum of its own.
        let [least, most] = &mut bounds[term / 2 % 2];
        for column in 0..WIDEST {
            let kept = i16::from(row[column]).max(least[column]).min(most[column]);
            least[column] -= kept.min(0);
            most[column] -= kept.max(0);
            (row[column], rest[column]) = (kept as i8, row[column].wrapping_sub(kept as i8));
        }
    }
    rest
}

/// The units of four rows.
#[inline(always)]
fn interleave(rows: &[Row]) -> [i32; WIDEST] {
    let rows: &[[u8; WIDEST]] = cast_slice(&rows[..4]);
    let mut units = [0; WIDEST];
    for (column, unit) in units.iter_mut().enumerate() {
        let term = |at: usize| i32::from(rows[at][column]) << (8 * at);
        *unit = term(0) | term(1) | term(2) | term(3);
    }
    units
}

/// Brings the step at unit `start` within the method's limit, and has its units repeated for the rest.
/// That is seldom in any but the last.
#[inline(always)]
fn limit(kernel: &Kernel, step: &mut [Row], start: usize, repeats: &mut [Repeats; 2]) {
    for (unit, rest) in (start..).zip(take_excess(step).as_chunks_mut::<4>().0) {
        while *rest != [[0; WIDEST]; 4] {
            let mut again = *rest;
            rest.copy_from_slice(&take_excess(&mut again)[..4]);
            for (weights, repeats) in interleave(&again).chunks(kernel.lanes).zip(&mut *repeats) {
                if weights.iter().any(|&weights| weights != 0) {
                    repeats.push(kernel, unit, weights);
                }
            }
        }
    }
}

impl Repeats {
    /// Adds a unit, to the last step if that has room and stays within the limit.
    fn push(&mut self, kernel: &Kernel, start: usize, weights: &[i32]) {
        if !self.starts.len().is_multiple_of(kernel.method.units()) {
            let last = cast_slice::<_, [i8; 2]>(&self.weights[self.weights.len() - kernel.lanes..]);
            let fits = |(a, b): (&[i8; 2], &[i8; 2])| {
                let all = [a[0], a[1], b[0], b[1]].map(i16::from);
                [1, -1]
                    .iter()
                    .all(|sign| all.iter().map(|it| (sign * it).max(0)).sum::<i16>() <= LIMIT)
            };
            if !last.iter().zip(cast_slice(weights)).all(fits) {
                self.end_step(kernel);
            }
        }
        self.starts.push(start);
        self.weights.extend(weights);
    }

    /// Fills the last step with weights of 0.
    fn end_step(&mut self, kernel: &Kernel) {
        let units = self.starts.len().next_multiple_of(kernel.method.units());
        self.starts.resize(units, 0);
        self.weights.resize(units * kernel.lanes, 0);
    }
}

/// A packed matrix, but for its units, which are in memory that the host gave.
pub struct Panels {
    pub kernel: Kernel,
    pub terms: usize,
    pub columns: usize,
    pub panels: Vec<Panel>,
}

impl Panels {
    /// Ready to [`pack`](Self::pack) a matrix of this size.
    pub fn new(kernel: Kernel, terms: usize, columns: usize) -> Self {
        Self { kernel, terms, columns, panels: Vec::new() }
    }

    /// The units in a column, which are whole steps.
    pub fn depth(&self) -> usize {
        self.terms.div_ceil(4).next_multiple_of(self.kernel.method.units())
    }

    /// The units in all the panels.
    pub fn units(&self) -> usize {
        self.depth() * self.columns.next_multiple_of(self.kernel.width())
    }

    pub fn pack(&mut self, machine: &Machine, weights: Weights, units: &mut [i32]) {
        let (kernel, each, cost) =
            (self.kernel, self.depth() * self.kernel.width(), 8 * self.units());
        self.panels.clear();
        self.panels.resize(self.columns.div_ceil(kernel.width()), Panel::default());
        let units = Disjoint::new(units);
        machine.for_rows(&mut self.panels, 1, cost, &|first, panels| {
            for (index, panel) in (first..).zip(panels) {
                // SAFETY: each panel is packed by one task.
                let units = unsafe { units.slice(index * each, each) };
                machine.simd.at_most_avx2().run(
                    #[inline(always)]
                    |_| panel.pack(machine.simd, &kernel, weights, index * kernel.width(), units),
                );
            }
        });
    }
}

impl Panel {
    #[inline(always)]
    fn pack(
        &mut self,
        simd: Simd,
        kernel: &Kernel,
        weights: Weights,
        left: usize,
        units: &mut [i32],
    ) {
        let (method, width, mut band) = (kernel.method, kernel.width(), [[0; WIDEST]; BAND]);
        let (mut sums, mut surplus) = ([0_i32; WIDEST], [0_i32; WIDEST]);
        for (top, units) in (0..).step_by(BAND).zip(units.chunks_mut(BAND / 4 * width)) {
            let band = &mut band[..units.len() / width * 4];
            weights.read(simd, [top, left], width, band);
            for row in &*band {
                sums.iter_mut().zip(row).for_each(|(sum, &it)| *sum = sum.wrapping_add(it.into()));
            }
            if method.limits_weights() {
                for (index, step) in band.chunks_mut(4 * method.units()).enumerate() {
                    limit(kernel, step, top / 4 + index * method.units(), &mut self.repeats);
                }
            }
            for (rows, units) in band.chunks(4).zip(units.chunks_mut(width)) {
                let mut all = interleave(rows);
                if method == Method::Words {
                    for (unit, surplus) in all.iter_mut().zip(&mut surplus) {
                        *unit ^= i32::from_ne_bytes([0x80; 4]);
                        *surplus = surplus.wrapping_add(neighbours(*unit));
                    }
                }
                for (units, all) in units.as_chunks_mut::<8>().0.iter_mut().zip(all.as_chunks().0) {
                    *units = *all;
                }
            }
        }
        self.repeats.iter_mut().for_each(|repeats| repeats.end_step(kernel));
        (self.sums, self.surplus) = (sums, surplus);
    }
}

/// The product of a unit's first two terms plus that of its last two, which are unsigned.
#[inline(always)]
pub fn neighbours(unit: i32) -> i32 {
    let term = |at: i32| unit >> (8 * at) & 0xff;
    term(0) * term(1) + term(2) * term(3)
}
