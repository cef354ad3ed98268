//! `Softmax` and `LogSoftmax` over the middle axis of [outer, n, inner].

use plugbay_api::Result;

use crate::fold::fold;
use crate::kernels::{Call, Kernels, Spec, input, output, sizes, with_type};
use crate::machine::Machine;
use crate::math;
use crate::number::{FLOATS, Number};
use crate::room::ensure_room;
use crate::simd::Fma;

/// How many terms of a row are summed in their own precision before they join a 64-bit total.
const BLOCK: usize = 256;

pub fn register(kernels: &mut Kernels) -> Result<()> {
    kernels.add(Spec::new("Softmax", FLOATS), |machine, call| run(machine, call, false))?;
    kernels.add(Spec::new("LogSoftmax", FLOATS), |machine, call| run(machine, call, true))
}

fn run(machine: &Machine, call: &Call, log: bool) -> Result<()> {
    let [outer, n, inner] = sizes(call, 0)?;
    if inner > 1 {
        ensure_room(inner, 16 * machine.tasks_at_once(outer, 6 * outer * n * inner))?;
    }
    with_type!(call.input(0)?.dtype(), floats, T => {
        softmax::<T>(machine, input(call, 0)?, n, inner, log, output(call)?);
        Ok(())
    })
}

trait Float: Number<Wide = f64> {
    /// eˣ for x ≤ 0. It may be zero where it is negligible beside 1.
    fn decay(self, fma: Fma) -> Self;
}

impl Float for f32 {
    #[inline(always)]
    fn decay(self, fma: Fma) -> Self {
        math::exp_flushed(fma, self)
    }
}

impl Float for f64 {
    #[inline(always)]
    fn decay(self, _: Fma) -> Self {
        self.exp()
    }
}

/// Ignores NaN, which reaches the result through the sum, and so is one instruction.
#[inline(always)]
fn greater<T: Float>(a: T, b: T) -> T {
    if b > a { b } else { a }
}

/// One term of a sum of exponentials. For a logarithm the peak's own 1 is left out: it would absorb
/// the small terms, which are the whole of the peak's result.
#[inline(always)]
fn term<T: Float>(fma: Fma, x: T, peak: T, log: bool) -> T {
    let power = x.sub(peak).decay(fma);
    if log && x == peak { power.sub(power) } else { power }
}

/// The logarithm of a sum from which `term` left out this many peaks.
fn log_of_sum(rest: f64, peaks: usize) -> f64 {
    (rest + (peaks as f64 - 1.0)).ln_1p()
}

fn softmax<T: Float>(machine: &Machine, x: &[T], n: usize, inner: usize, log: bool, y: &mut [T]) {
    let slab = n * inner;
    machine.for_rows(y, slab, 6 * x.len(), &|first, y| {
        let slabs = x[first * slab..].chunks(slab).zip(y.chunks_mut(slab));
        machine.simd.run(
            #[inline(always)]
            |fma| {
                if inner == 1 {
                    for (x, y) in slabs {
                        along_row(fma, x, log, y);
                    }
                } else {
                    let (mut peaks, mut sums) = (vec![T::ZERO; inner], vec![0.0; inner]);
                    for (x, y) in slabs {
                        down_columns(fma, x, log, &mut peaks, &mut sums, y);
                    }
                }
            },
        );
    });
}

#[inline(always)]
fn along_row<T: Float>(fma: Fma, x: &[T], log: bool, y: &mut [T]) {
    let peak = fold(x, T::LOWEST, |x| x, greater);
    for (y, &x) in y.iter_mut().zip(x) {
        *y = term(fma, x, peak, log);
    }
    let mut sum = 0.0;
    for block in y.chunks(BLOCK) {
        sum += fold(block, T::ZERO, |y| y, T::add).widen();
    }
    if log {
        let shift = T::narrow(log_of_sum(sum, x.iter().filter(|&&x| x == peak).count()));
        for (y, x) in y.iter_mut().zip(x) {
            *y = x.sub(peak).sub(shift);
        }
    } else {
        let scale = T::narrow(sum.recip());
        for y in y {
            *y = y.mul(scale);
        }
    }
}

/// `peaks` and `sums` are working space, with an element for each column.
#[inline(always)]
fn down_columns<T: Float>(
    fma: Fma,
    x: &[T],
    log: bool,
    peaks: &mut [T],
    sums: &mut [f64],
    y: &mut [T],
) {
    let inner = peaks.len();
    peaks.fill(T::LOWEST);
    sums.fill(0.0);
    for x in x.chunks(inner) {
        for (peak, &x) in peaks.iter_mut().zip(x) {
            *peak = greater(*peak, x);
        }
    }
    for (x, y) in x.chunks(inner).zip(y.chunks_mut(inner)) {
        for (((y, &x), &peak), sum) in y.iter_mut().zip(x).zip(&*peaks).zip(&mut *sums) {
            *y = term(fma, x, peak, log);
            *sum += y.widen();
        }
    }
    for (column, (sum, &peak)) in sums.iter_mut().zip(&*peaks).enumerate() {
        let ties = || x[column..].iter().step_by(inner).filter(|&&x| x == peak).count();
        *sum = if log { log_of_sum(*sum, ties()) } else { sum.recip() };
    }
    for (x, y) in x.chunks(inner).zip(y.chunks_mut(inner)) {
        for (((y, x), &peak), &norm) in y.iter_mut().zip(x).zip(&*peaks).zip(&*sums) {
            *y = if log { x.sub(peak).sub(T::narrow(norm)) } else { y.mul(T::narrow(norm)) };
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::testing::{assert_close, machines, noise};

    fn check(x: &[f32], n: usize, inner: usize) {
        let wide: Vec<f64> = x.iter().map(|&x| x.into()).collect();
        let mut logs = wide.clone();
        for at in 0..x.len() / n {
            let line = || (0..n).map(|k| (at / inner * n + k) * inner + at % inner);
            let peak = line().map(|at| wide[at]).fold(f64::NEG_INFINITY, f64::max);
            let sum: f64 = line().map(|at| (wide[at] - peak).exp()).sum();
            line().for_each(|at| logs[at] = wide[at] - peak - sum.ln());
        }
        let plain: Vec<f64> = logs.iter().map(|log| log.exp()).collect();
        for machine in machines() {
            for (log, want) in [(false, &plain), (true, &logs)] {
                let (mut single, mut double) = (vec![0.0; x.len()], vec![0.0; x.len()]);
                softmax(machine, x, n, inner, log, &mut single);
                softmax(machine, &wide, n, inner, log, &mut double);
                assert_close(&single, want, 4e-7);
                assert_close(&double, want, 1e-13);
                assert!(!single.iter().any(|y| y.is_subnormal()));
            }
        }
    }

    #[test]
    fn every_shape_matches_the_definition() {
        for [outer, n, inner] in [[1, 1, 1], [130, 131, 1], [2, 9001, 1], [7, 50, 37], [3, 1, 2]] {
            let x: Vec<f32> =
                noise(outer * n * inner, 6).iter().map(|x| 900.0 + 60.0 * x).collect();
            check(&x, n, inner);
        }
    }

    #[test]
    fn masked_values_get_no_weight_and_no_denormals() {
        for mask in [f32::MIN, -10_000.0, -95.0, f32::NEG_INFINITY] {
            let mut x = noise(120, 7);
            x[20..80].fill(mask);
            check(&x, 40, 1);
            check(&x, 40, 3);
        }
    }

    #[test]
    fn nan_spoils_only_its_own_row() {
        let mut x = noise(120, 8);
        x[45] = f32::NAN;
        check(&x, 40, 1);
        check(&x, 40, 3);
    }
}
