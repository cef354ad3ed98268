//! The reductions, from [outer, n, inner] to [outer, inner].
//!
//! Sums and products are accumulated in 64 bits and in blocks, so the error stays small for any n.
//! The blocks are fixed, so a result does not depend on the number of threads.

use plugbay_api::{DType, Result};

use crate::fold::fold;
use crate::kernels::{Call, Kernels, Spec, input, output, sizes, with_type};
use crate::machine::Machine;
use crate::number::{NUMBERS, NUMBERS_AND_BOOL, Number};
use crate::simd::Simd;

/// How many values along n are combined before they join the total.
const BLOCK: usize = 8192;
/// How many neighbouring outputs are accumulated together when `inner` is not 1.
const COLUMNS: usize = 256;

pub fn register(kernels: &mut Kernels) -> Result<()> {
    macro_rules! numeric {
        ($reduction:expr) => {
            |machine: &Machine, call: &Call<'_>| {
                with_type!(call.input(0)?.dtype(), numbers, T => {
                    run::<T, _>(machine, call, $reduction)
                })
            }
        };
    }
    kernels.add(Spec::new("ReduceSum", NUMBERS), numeric!(sum()))?;
    kernels.add(Spec::new("ReduceMean", NUMBERS), numeric!(mean()))?;
    kernels.add(Spec::new("ReduceProd", NUMBERS), numeric!(product()))?;
    kernels.add(Spec::new("ReduceMax", NUMBERS_AND_BOOL), |machine, call| {
        match call.input(0)?.dtype() {
            DType::BOOL => run(machine, call, Reduction { finish: truth, ..maximum() }),
            _ => numeric!(maximum())(machine, call),
        }
    })?;
    kernels.add(Spec::new("ReduceMin", NUMBERS_AND_BOOL), |machine, call| {
        match call.input(0)?.dtype() {
            DType::BOOL => run(machine, call, Reduction { finish: truth, ..minimum() }),
            _ => numeric!(minimum())(machine, call),
        }
    })
}

fn run<T: Number, A: Number>(machine: &Machine, call: &Call, how: Reduction<T, A>) -> Result<()> {
    let [_, n, inner] = sizes(call, 0)?;
    how.reduce(machine, input(call, 0)?, n, inner, output(call)?);
    Ok(())
}

/// A way to reduce values of type `T` through totals of type `A`.
#[derive(Clone, Copy)]
struct Reduction<T, A> {
    identity: A,
    combine: fn(A, A) -> A,
    /// The total of a row.
    fold_row: fn(Simd, &[T]) -> A,
    /// Adds each row to the totals. Rows start at the given distance from each other.
    fold_columns: fn(Simd, &[T], usize, &mut [A]),
    /// The result, from the total and n.
    finish: fn(A, usize) -> T,
}

macro_rules! reduction {
    ($identity:expr, $lift:expr, $combine:expr, $finish:expr) => {
        Reduction {
            identity: $identity,
            combine: $combine,
            fold_row: |simd, row| {
                T::vectorised(
                    simd,
                    #[inline(always)]
                    |_| fold(row, $identity, $lift, $combine),
                )
            },
            fold_columns: |simd, rows, stride, totals| {
                T::vectorised(
                    simd,
                    #[inline(always)]
                    move |_| {
                        for row in rows.chunks(stride) {
                            for (total, &value) in totals.iter_mut().zip(row) {
                                *total = $combine(*total, $lift(value));
                            }
                        }
                    },
                )
            },
            finish: $finish,
        }
    };
}

fn sum<T: Number>() -> Reduction<T, T::Wide> {
    reduction!(T::Wide::ZERO, T::widen, T::Wide::add, |total, _| T::narrow(total))
}

/// The mean of nothing is NaN, or zero for integers.
fn mean<T: Number>() -> Reduction<T, T::Wide> {
    Reduction { finish: |total: T::Wide, n| T::narrow(total.div(Number::from_count(n))), ..sum() }
}

fn product<T: Number>() -> Reduction<T, T::Wide> {
    reduction!(T::Wide::ONE, T::widen, T::Wide::mul, |total, _| T::narrow(total))
}

fn maximum<T: Number>() -> Reduction<T, T> {
    reduction!(T::LOWEST, std::convert::identity, T::maximum, |total, _| total)
}

fn minimum<T: Number>() -> Reduction<T, T> {
    reduction!(T::HIGHEST, std::convert::identity, T::minimum, |total, _| total)
}

fn truth(total: u8, _: usize) -> u8 {
    (total != 0).into()
}

impl<T: Number, A: Number> Reduction<T, A> {
    fn reduce(self, machine: &Machine, x: &[T], n: usize, inner: usize, y: &mut [T]) {
        if n == 0 {
            y.fill((self.finish)(self.identity, 0));
        } else if inner > 1 {
            machine.for_rows(y, 1, x.len(), &|first, y| {
                self.reduce_columns(machine.simd, x, n, inner, first, y);
            });
        } else if n <= BLOCK {
            machine.for_rows(y, 1, x.len(), &|first, y| {
                for (y, row) in y.iter_mut().zip(x[first * n..].chunks(n)) {
                    *y = (self.finish)((self.fold_row)(machine.simd, row), n);
                }
            });
        } else {
            self.reduce_long_rows(machine, x, n, y);
        }
    }

    /// Shares out blocks, not rows, so that even a single row uses every thread.
    fn reduce_long_rows(self, machine: &Machine, x: &[T], n: usize, y: &mut [T]) {
        let blocks = n.div_ceil(BLOCK);
        let mut totals = vec![self.identity; y.len() * blocks];
        machine.for_rows(&mut totals, 1, x.len(), &|first, totals| {
            for (index, total) in (first..).zip(totals) {
                let rest = &x[index / blocks * n..][index % blocks * BLOCK..n];
                *total = (self.fold_row)(machine.simd, &rest[..rest.len().min(BLOCK)]);
            }
        });
        for (y, totals) in y.iter_mut().zip(totals.chunks(blocks)) {
            *y = (self.finish)(totals.iter().copied().fold(self.identity, self.combine), n);
        }
    }

    /// Computes `y`, the outputs from `first` on.
    fn reduce_columns(
        self,
        simd: Simd,
        x: &[T],
        n: usize,
        inner: usize,
        mut first: usize,
        mut y: &mut [T],
    ) {
        let (mut totals, mut partials) = ([self.identity; COLUMNS], [self.identity; COLUMNS]);
        while !y.is_empty() {
            let (outer, column) = (first / inner, first % inner);
            let width = COLUMNS.min(inner - column).min(y.len());
            let (totals, partials) = (&mut totals[..width], &mut partials[..width]);
            totals.fill(self.identity);
            for rows in x[outer * n * inner..][column..n * inner].chunks(BLOCK * inner) {
                partials.fill(self.identity);
                (self.fold_columns)(simd, rows, inner, partials);
                for (total, &partial) in totals.iter_mut().zip(&*partials) {
                    *total = (self.combine)(*total, partial);
                }
            }
            y.iter_mut().zip(totals).for_each(|(y, total)| *y = (self.finish)(*total, n));
            (first, y) = (first + width, &mut y[width..]);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::testing::{assert_close, machines, noise};

    fn reduced<T: Number, A: Number>(how: Reduction<T, A>, x: &[T]) -> T {
        let mut y = [T::ZERO];
        how.reduce(machines().last().unwrap(), x, x.len(), 1, &mut y);
        y[0]
    }

    #[test]
    fn every_shape_matches_a_plain_loop() {
        let shapes = [[1, 1, 1], [700, 131, 1], [3, 30_001, 1], [5, 77, 301], [2, 20_000, 3]];
        for [outer, n, inner] in shapes {
            let x = noise(outer * n * inner, 3);
            let plain = |combine: fn(f64, f64) -> f64| -> Vec<f64> {
                let value =
                    |at: usize, k: usize| x[(at / inner * n + k) * inner + at % inner].into();
                let total = |at| (0..n).map(|k| value(at, k)).reduce(combine).unwrap();
                (0..outer * inner).map(total).collect()
            };
            for machine in machines() {
                let mut y = vec![0.0f32; outer * inner];
                sum().reduce(machine, &x, n, inner, &mut y);
                assert_close(&y, &plain(|a, b| a + b), 1e-7);
                product().reduce(machine, &x, n, inner, &mut y);
                assert_close(&y, &plain(|a, b| a * b), 1e-7);
                maximum().reduce(machine, &x, n, inner, &mut y);
                assert_close(&y, &plain(f64::max), 0.0);
                minimum().reduce(machine, &x, n, inner, &mut y);
                assert_close(&y, &plain(f64::min), 0.0);
            }
        }
    }

    #[test]
    fn tens_of_millions_of_floats_sum_accurately() {
        assert_eq!(reduced(mean(), &vec![0.1f32; 30_000_000]), 0.1);
    }

    #[test]
    fn nothing_reduces_to_the_identity() {
        assert_eq!((reduced(sum::<f32>(), &[]), reduced(product::<i8>(), &[])), (0.0, 1));
        assert_eq!(reduced(maximum::<f32>(), &[]), f32::NEG_INFINITY);
        assert_eq!(reduced(Reduction { finish: truth, ..minimum() }, &[]), 1);
        assert!(reduced(mean::<f32>(), &[]).is_nan() && reduced(mean::<i32>(), &[]) == 0);
    }

    #[test]
    fn nan_anywhere_reaches_the_extremes() {
        for at in 0..50 {
            let mut x = noise(50, 4);
            x[at] = f32::NAN;
            assert!(reduced(maximum(), &x).is_nan() && reduced(minimum(), &x).is_nan());
        }
    }

    #[test]
    fn integer_sums_wrap_but_narrow_means_do_not() {
        assert_eq!((reduced(sum(), &[100i8; 3]), reduced(mean(), &[100i8; 3])), (44, 100));
    }
}
