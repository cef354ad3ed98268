//! Products of `f32` with a vector on one side. Each element of the other side is used once, so
//! packing it would cost more than the product.

use super::matrix::{Batch, Matrix};
use super::tiling::Finish;
use crate::machine::Machine;
use crate::simd::Fma;
use crate::vector::{Floats, MOST_LANES, with_floats};

/// How many terms are added up before they join the total, which keeps a long sum accurate.
const TERMS: usize = 1024;
/// How many rows, or vectors of one row, are read side by side.
const ABREAST: usize = 4;
/// The most outputs whose partial sums are kept at once.
const COLUMNS: usize = 2048;

#[derive(Clone, Copy)]
pub enum Thin {
    /// Each output is a row of A times a column of B, both contiguous.
    Dots,
    /// A is one row, and the result is a weighted sum of B's contiguous rows.
    Rows,
}

impl Thin {
    pub fn of(a: Matrix<f32>, b: Matrix<f32>) -> Option<Self> {
        let (m, k, n) = (a.rows, a.columns, b.columns);
        if m.min(n) == 1 && k >= MOST_LANES && a.column_stride == 1 && b.row_stride == 1 {
            return Some(Self::Dots);
        }
        (m == 1 && k > 0 && n >= MOST_LANES && b.column_stride == 1).then_some(Self::Rows)
    }

    pub fn multiply(
        self,
        machine: &Machine,
        [a, b]: [Batch<f32>; 2],
        finish: Option<Finish<f32>>,
        y: &mut [f32],
    ) {
        let (m, k, n) = (a.first.rows, a.first.columns, b.first.columns);
        machine.for_rows(y, 1, y.len().saturating_mul(k), &|mut first, mut rest| {
            while !rest.is_empty() {
                let (index, row, left) = (first / (m * n), first / n % m, first % n);
                let count = rest.len().min(n - left).min(COLUMNS);
                let y = rest.split_off_mut(..count).unwrap_or_default();
                let a = a.matrix(index).block(row..row + 1, 0..k);
                let b = b.matrix(index).block(0..k, left..left + count);
                match self {
                    Self::Dots => with_floats!(machine.simd, V => dots::<V>(a, b.transposed(), y)),
                    Self::Rows => machine.simd.run(
                        #[inline(always)]
                        |fma| add_rows(fma, a, b, y),
                    ),
                }
                if let Some(finish) = finish {
                    finish(row, left..left + count, y);
                }
                first += count;
            }
        });
    }
}

/// The elements of a contiguous row.
#[inline(always)]
fn row_of<'a>(matrix: Matrix<'a, f32>, row: usize) -> &'a [f32] {
    &matrix.span[matrix.position(row, 0)..][..matrix.columns]
}

/// Multiplies A's only row by each row of `columns`.
///
/// # Safety
/// The CPU has `V`'s level.
#[inline(always)]
unsafe fn dots<V: Floats>(a: Matrix<f32>, columns: Matrix<f32>, y: &mut [f32]) {
    for (column, y) in y.iter_mut().enumerate() {
        let mut total = 0.0;
        for (a, b) in row_of(a, 0).chunks(8 * TERMS).zip(row_of(columns, column).chunks(8 * TERMS))
        {
            let (mut lanes, mut at) = ([0.0; MOST_LANES], 0);
            // SAFETY: the two slices are equally long, and only whole vectors are read.
            unsafe {
                let (x, w, mut sums) = (a.as_ptr(), b.as_ptr(), [V::splat(0.0); ABREAST]);
                while at + ABREAST * V::LANES <= a.len() {
                    for sum in &mut sums {
                        *sum = V::load(x.add(at)).mul_add(V::load(w.add(at)), *sum);
                        at += V::LANES;
                    }
                }
                let mut sum = sums[0].add(sums[1]).add(sums[2].add(sums[3]));
                while at + V::LANES <= a.len() {
                    sum = V::load(x.add(at)).mul_add(V::load(w.add(at)), sum);
                    at += V::LANES;
                }
                sum.store(lanes.as_mut_ptr());
            }
            for half in [8, 4, 2, 1] {
                (0..half).for_each(|lane| lanes[lane] += lanes[lane + half]);
            }
            total += a[at..].iter().zip(&b[at..]).fold(lanes[0], |sum, (a, b)| sum + a * b);
        }
        *y = total;
    }
}

#[inline(always)]
fn add_rows(fma: Fma, a: Matrix<f32>, b: Matrix<f32>, y: &mut [f32]) {
    let mut partial = Vec::new();
    for start in (0..b.rows).step_by(TERMS) {
        let sums = if start == 0 {
            y.fill(0.0);
            &mut *y
        } else {
            partial.clear();
            partial.resize(y.len(), 0.0);
            &mut partial[..]
        };
        let (mut row, end) = (start, b.rows.min(start + TERMS));
        while row + ABREAST <= end {
            let [p, q, r, s] = [0, 1, 2, 3].map(|at| a.at(0, row + at));
            let pairs = |at| row_of(b, row + at).iter().zip(row_of(b, row + at + 1));
            for (sum, ((&w, &x), (&y, &z))) in sums.iter_mut().zip(pairs(0).zip(pairs(2))) {
                let half = fma.mul_add(q, x, fma.mul_add(p, w, *sum));
                *sum = fma.mul_add(s, z, fma.mul_add(r, y, half));
            }
            row += ABREAST;
        }
        for row in row..end {
            let factor = a.at(0, row);
            for (sum, &value) in sums.iter_mut().zip(row_of(b, row)) {
                *sum = fma.mul_add(factor, value, *sum);
            }
        }
        y.iter_mut().zip(&partial).for_each(|(y, sum)| *y += sum);
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::testing::{assert_close, machines, noise};

    #[test]
    fn a_vector_on_either_side_matches_a_plain_loop() {
        let cases =
            [[1, 16, 1], [37, 91, 1], [1, 9001, 5], [1, 1, 16], [1, 7, 4100], [1, 2051, 33]];
        for [m, k, n] in cases {
            let (left, right) = (noise(m * k, 1), noise(k * n, 2));
            let a = Matrix::dense(&left, m, k);
            let layouts = [Matrix::dense(&right, k, n), Matrix::dense(&right, n, k).transposed()];
            let mut thin =
                layouts.into_iter().filter_map(|b| Some((Thin::of(a, b)?, b))).peekable();
            assert!(thin.peek().is_some());
            for (thin, b) in thin {
                let term = |at: usize, k| f64::from(a.at(at / n, k)) * f64::from(b.at(k, at % n));
                let sum = |at| (0..k).map(|k| term(at, k)).sum::<f64>() + at as f64;
                let want: Vec<_> = (0..m * n).map(sum).collect();
                let number: Finish<f32> = &|row, columns, y| {
                    y.iter_mut().zip(columns).for_each(|(y, at)| *y += (row * n + at) as f32);
                };
                for machine in machines() {
                    let mut y = vec![f32::NAN; m * n];
                    thin.multiply(machine, [a.into(), b.into()], Some(number), &mut y);
                    assert_close(&y, &want, 3e-5);
                }
            }
        }
    }
}
