//! `Det`, by Gaussian elimination with partial pivoting, in `f64`.

use plugbay_api::Result;

use crate::kernels::{Kernels, Spec, input, output, sizes, with_type};
use crate::number::{FLOATS, Number};
use crate::room::ensure_room;
use crate::simd::Simd;

pub fn register(kernels: &mut Kernels) -> Result<()> {
    kernels.add(Spec::new("Det", FLOATS), |machine, call| {
        let [count, n, _] = sizes(call, 0)?;
        with_type!(call.input(0)?.dtype(), floats, T => {
            let x = input::<T>(call, 0)?;
            let cost = n.saturating_mul(x.len());
            ensure_room(n * n, 8 * machine.tasks_at_once(count, cost))?;
            machine.for_rows(output::<T>(call)?, 1, cost, &|first, y| {
                let mut matrix = Vec::new();
                for (at, y) in (first..).zip(y) {
                    matrix.clear();
                    matrix.extend(x[at * n * n..][..n * n].iter().map(|x| x.widen()));
                    *y = T::narrow(determinant(machine.simd, &mut matrix, n));
                }
            });
            Ok(())
        })
    })
}

fn determinant(simd: Simd, mut rows: &mut [f64], n: usize) -> f64 {
    // The exponent is kept apart, so that only the final product has to be in range.
    let (mut product, mut exponent) = (1.0, 0_i32);
    for column in 0..n {
        let pivot;
        (pivot, rows) = rows.split_at_mut(n);
        let size = |row: &[f64]| row[column].abs();
        let largest = rows.chunks_mut(n).max_by(|a, b| size(a).total_cmp(&size(b)));
        if let Some(row) = largest.filter(|row| size(row).total_cmp(&size(pivot)).is_gt()) {
            pivot.swap_with_slice(row);
            product = -product;
        }
        let (fraction, power) = libm::frexp(product * pivot[column]);
        (product, exponent) = (fraction, exponent.saturating_add(power));
        if pivot[column] != 0.0 {
            simd.run(
                #[inline(always)]
                |_| eliminate(pivot, column, rows),
            );
        }
    }
    libm::ldexp(product, exponent)
}

/// Takes from each row the multiple of `pivot` that would make this column zero.
#[inline(always)]
fn eliminate(pivot: &[f64], column: usize, rows: &mut [f64]) {
    for row in rows.chunks_exact_mut(pivot.len()) {
        let factor = row[column] / pivot[column];
        row[column + 1..].iter_mut().zip(&pivot[column + 1..]).for_each(|(x, p)| *x -= factor * p);
    }
}
