//! The reductions, from [outer, n, inner] to [outer, inner], and `plugbay.ChannelSum`.
//!
//! Sums and products are accumulated in 64 bits and in blocks, so the error stays small for any n.
//! The blocks are fixed, so a result does not depend on the number of threads.

use plugbay_api::{DType, Result};
use smallvec::{SmallVec, smallvec};

use crate::fold::fold;
use crate::kernels::{Call, Kernels, Spec, input, output, sizes, with_type};
use crate::machine::Machine;
use crate::number::{FLOATS, NUMBERS, NUMBERS_AND_BOOL, Number};
use crate::simd::Simd;

/// How many values along n are combined before they join the total.
const BLOCK: usize = 8192;
/// How many neighbouring outputs are accumulated together. Their totals stay in the L1 cache, and
/// the runs that are read for them are long enough for the CPU to fetch ahead.
const OUTPUTS: usize = 2048;

/// Small reductions allocate nothing.
type Totals<A> = SmallVec<[A; 32]>;

/// Makes a [`Reduction::finish`] from the result for one total and n.
macro_rules! finishing {
    (|$total:ident, $n:pat_param| $result:expr) => {
        |totals: &[_], $n: usize, y: &mut [_]| {
            y.iter_mut().zip(totals).for_each(|(y, &$total)| *y = $result);
        }
    };
}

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
    kernels.add(Spec::new("ReduceL1", FLOATS), |machine, call| {
        with_type!(call.input(0)?.dtype(), floats, T => run::<T, _>(machine, call, sum_of_sizes()))
    })?;
    kernels.add(Spec::new("ReduceSumSquare", FLOATS), |machine, call| {
        with_type!(call.input(0)?.dtype(), floats, T => run::<T, _>(machine, call, sum_of_squares()))
    })?;
    // The square of a `float64` could overflow, so that is left to the host, which scales it first.
    kernels.add(Spec::new("ReduceL2", &[DType::F32]), |machine, call| {
        let finish = finishing!(|total, _| f64::sqrt(total) as f32);
        run(machine, call, Reduction { finish, ..sum_of_squares::<f32>() })
    })?;
    kernels.add(Spec::new("ChannelSum", &[DType::F32]).domain("plugbay"), |machine, call| {
        let how = if call.attribute("mean").int()? != 0 { mean::<f32>() } else { sum() };
        how.reduce_channels(machine, input(call, 0)?, sizes(call, 0)?, output(call)?);
        Ok(())
    })?;
    kernels.add(Spec::new("ReduceMax", NUMBERS_AND_BOOL), |machine, call| {
        match call.input(0)?.dtype() {
            DType::BOOL => run(machine, call, Reduction { finish: truth, ..maximum() }),
            DType::F32 => run(machine, call, float_maximum()),
            _ => numeric!(maximum())(machine, call),
        }
    })?;
    kernels.add(Spec::new("ReduceMin", NUMBERS_AND_BOOL), |machine, call| {
        match call.input(0)?.dtype() {
            DType::BOOL => run(machine, call, Reduction { finish: truth, ..minimum() }),
            DType::F32 => run(machine, call, float_minimum()),
            _ => numeric!(minimum())(machine, call),
        }
    })
}

/// The level at which to [`fold`] rows of `n`. In short ones, adding up AVX-512's lanes costs more
/// than they save. Integers may be reordered, which the compiler then does with its slow gathers.
pub fn level_for<T: Number>(simd: Simd, n: usize) -> Simd {
    if n < 512 || !T::DTYPE.is_float() { simd.at_most_avx2() } else { simd }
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
    /// Writes the total of each row of the given length.
    fold_rows: fn(Simd, &[T], usize, &mut [A]),
    /// Adds each row to the totals. Rows start at the given distance from each other.
    fold_columns: fn(Simd, &[T], usize, &mut [A]),
    /// Writes the results, from the totals and n.
    finish: fn(&[A], usize, &mut [T]),
}

macro_rules! reduction {
    ($identity:expr, $lift:expr, $combine:expr, $($finish:tt)*) => {
        Reduction {
            identity: $identity,
            combine: $combine,
            fold_rows: |simd, rows, n, totals| {
                T::vectorised(
                    level_for::<T>(simd, n),
                    #[inline(always)]
                    move |_| {
                        for (total, row) in totals.iter_mut().zip(rows.chunks(n)) {
                            *total = fold(row, $identity, $lift, $combine);
                        }
                    },
                )
            },
            fold_columns: |simd, rows, stride, totals| {
                T::vectorised(
                    simd,
                    #[inline(always)]
                    move |_| {
                        // Four rows at a time keep more reads in flight, and write each total once.
                        let (width, mut rest) = (totals.len(), rows);
                        while rest.len() >= 3 * stride + width {
                            let row = |at: usize| &rest[at * stride..][..width];
                            let four = row(0).iter().zip(row(1)).zip(row(2).iter().zip(row(3)));
                            for (total, ((&a, &b), (&c, &d))) in totals.iter_mut().zip(four) {
                                let half = $combine($combine(*total, $lift(a)), $lift(b));
                                *total = $combine($combine(half, $lift(c)), $lift(d));
                            }
                            rest = rest.get(4 * stride..).unwrap_or_default();
                        }
                        for row in rest.chunks(stride) {
                            for (total, &value) in totals.iter_mut().zip(row) {
                                *total = $combine(*total, $lift(value));
                            }
                        }
                    },
                )
            },
            finish: finishing!($($finish)*),
        }
    };
}

fn sum<T: Number>() -> Reduction<T, T::Wide> {
    reduction!(T::Wide::ZERO, T::widen, T::Wide::add, |total, _| T::narrow(total))
}

/// The mean of nothing is NaN, or zero for integers.
fn mean<T: Number>() -> Reduction<T, T::Wide> {
    let finish = finishing!(|total, n| T::narrow(T::Wide::div(total, Number::from_count(n))));
    Reduction { finish, ..sum() }
}

fn sum_of_sizes<T: Number>() -> Reduction<T, T::Wide> {
    reduction!(T::Wide::ZERO, |x: T| x.magnitude().widen(), T::Wide::add, |total, _| T::narrow(
        total
    ))
}

fn sum_of_squares<T: Number>() -> Reduction<T, T::Wide> {
    reduction!(T::Wide::ZERO, |x: T| x.widen().mul(x.widen()), T::Wide::add, |total, _| T::narrow(
        total
    ))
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

/// Turns the bits of a float into an integer of the same order, or back.
#[inline(always)]
fn in_order(bits: i32) -> i32 {
    bits ^ (bits >> 31 & i32::MAX)
}

/// Comparing integers takes one quick instruction, where floats that keep a NaN take three slow ones.
macro_rules! float_extreme {
    ($identity:expr, $nan:expr, $combine:expr) => {{
        type T = f32;
        reduction!(
            in_order($identity.to_bits() as i32),
            |x: T| if x.is_nan() { $nan } else { in_order(x.to_bits() as i32) },
            $combine,
            |total, _| f32::from_bits(in_order(total) as u32)
        )
    }};
}

fn float_maximum() -> Reduction<f32, i32> {
    float_extreme!(f32::NEG_INFINITY, i32::MAX, Ord::max)
}

fn float_minimum() -> Reduction<f32, i32> {
    float_extreme!(f32::INFINITY, i32::MIN, Ord::min)
}

fn truth(totals: &[u8], _: usize, y: &mut [u8]) {
    y.iter_mut().zip(totals).for_each(|(y, &total)| *y = (total != 0).into());
}

impl<T: Number, A: Number> Reduction<T, A> {
    fn reduce(self, machine: &Machine, x: &[T], n: usize, inner: usize, y: &mut [T]) {
        if n == 0 {
            y.chunks_mut(1).for_each(|y| (self.finish)(&[self.identity], 0, y));
        } else if inner > 1 {
            machine.for_rows(y, 1, x.len(), &|first, y| {
                self.reduce_columns(machine.simd, x, n, inner, first, y);
            });
        } else if n <= BLOCK {
            machine.for_rows(y, 1, x.len(), &|first, y| {
                let mut totals: Totals<A> = smallvec![self.identity; y.len().min(OUTPUTS)];
                for (y, rows) in y.chunks_mut(OUTPUTS).zip(x[first * n..].chunks(OUTPUTS * n)) {
                    (self.fold_rows)(machine.simd, rows, n, &mut totals[..y.len()]);
                    (self.finish)(&totals, n, y);
                }
            });
        } else {
            self.reduce_long_rows(machine, x, n, y);
        }
    }

    /// Reduces the first and the last of three axes.
    fn reduce_channels(
        self,
        machine: &Machine,
        x: &[T],
        [batch, channels, n]: [usize; 3],
        y: &mut [T],
    ) {
        machine.for_rows(y, 1, x.len(), &|first, y| {
            for (first, y) in (first..).step_by(OUTPUTS).zip(y.chunks_mut(OUTPUTS)) {
                let mut totals: Totals<A> = smallvec![self.identity; y.len()];
                let mut partials = totals.clone();
                for image in x.chunks((channels * n).max(1)) {
                    (self.fold_rows)(machine.simd, &image[first * n..], n, &mut partials);
                    self.accumulate(&mut totals, &partials);
                }
                (self.finish)(&totals, batch * n, y);
            }
        });
    }

    fn accumulate(self, totals: &mut [A], partials: &[A]) {
        for (total, &partial) in totals.iter_mut().zip(partials) {
            *total = (self.combine)(*total, partial);
        }
    }

    /// Shares out blocks, not rows, so that even a single row uses every thread.
    fn reduce_long_rows(self, machine: &Machine, x: &[T], n: usize, y: &mut [T]) {
        let blocks = n.div_ceil(BLOCK);
        let mut totals = vec![self.identity; y.len() * blocks];
        machine.for_rows(&mut totals, 1, x.len(), &|first, totals| {
            for (index, total) in (first..).zip(totals.chunks_mut(1)) {
                let rest = &x[index / blocks * n..][index % blocks * BLOCK..n];
                (self.fold_rows)(machine.simd, rest, BLOCK, total);
            }
        });
        for (y, totals) in y.chunks_mut(1).zip(totals.chunks(blocks)) {
            (self.finish)(&[totals.iter().copied().fold(self.identity, self.combine)], n, y);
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
        let mut totals: Totals<A> = smallvec![self.identity; OUTPUTS.min(inner)];
        let mut partials = Totals::new();
        while !y.is_empty() {
            let (outer, column) = (first / inner, first % inner);
            let width = OUTPUTS.min(inner - column).min(y.len());
            let totals = &mut totals[..width];
            totals.fill(self.identity);
            let mut blocks = x[outer * n * inner..][column..n * inner].chunks(BLOCK * inner);
            (self.fold_columns)(simd, blocks.next().unwrap_or_default(), inner, totals);
            for rows in blocks {
                partials.clear();
                partials.resize(width, self.identity);
                (self.fold_columns)(simd, rows, inner, &mut partials);
                self.accumulate(totals, &partials);
            }
            (self.finish)(totals, n, &mut y[..width]);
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
        let shapes = [
            [1, 1, 1],
            [700, 131, 1],
            [3, 30_001, 1],
            [5, 77, 301],
            [2, 20_000, 3],
            [4100, 3, 1],
            [2, 3, 4100],
        ];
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
                float_maximum().reduce(machine, &x, n, inner, &mut y);
                assert_close(&y, &plain(f64::max), 0.0);
                float_minimum().reduce(machine, &x, n, inner, &mut y);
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
        assert_eq!(reduced(float_maximum(), &[]), f32::NEG_INFINITY);
        assert_eq!(reduced(float_minimum(), &[]), f32::INFINITY);
        assert_eq!(reduced(Reduction { finish: truth, ..minimum() }, &[]), 1);
        assert!(reduced(mean::<f32>(), &[]).is_nan() && reduced(mean::<i32>(), &[]) == 0);
    }

    #[test]
    fn nan_anywhere_reaches_the_extremes() {
        for at in 0..50 {
            let mut x = noise(50, 4);
            x[at] = [f32::NAN, -f32::NAN][at % 2];
            assert!(reduced(float_maximum(), &x).is_nan() && reduced(float_minimum(), &x).is_nan());
            assert!(reduced(maximum(), &x).is_nan() && reduced(minimum(), &x).is_nan());
        }
    }

    #[test]
    fn integer_sums_wrap_but_narrow_means_do_not() {
        assert_eq!((reduced(sum(), &[100i8; 3]), reduced(mean(), &[100i8; 3])), (44, 100));
    }
}
