//! `Softmax` and `LogSoftmax` over the middle axis of [outer, n, inner].

use plugbay_api::Result;

use crate::fold::fold;
use crate::kernels::{Call, Kernels, Spec, input, output, sizes, with_type};
use crate::machine::Machine;
use crate::math;
use crate::number::{FLOATS, Number};
use crate::room::ensure_room;
use crate::simd::{Fma, Simd};

/// How many terms of a row are summed in their own precision before they join a 64-bit total.
const BLOCK: usize = 256;
/// Fewer neighbours than this do not fill the vectors of a loop.
const FEW: usize = 32;
/// How many lines with few neighbours are copied side by side, and the longest that are.
const GATHERED: [usize; 2] = [64, 256];
/// About how many elements of an input that is in place are set aside at a time.
const SET_ASIDE: usize = 4 << 10;

pub fn register(kernels: &mut Kernels) -> Result<()> {
    kernels
        .add(Spec::new("Softmax", FLOATS).in_place(0), |machine, call| run(machine, call, false))?;
    kernels
        .add(Spec::new("LogSoftmax", FLOATS).in_place(0), |machine, call| run(machine, call, true))
}

fn run(machine: &Machine, call: &Call, log: bool) -> Result<()> {
    let [outer, n, inner] = sizes(call, 0)?;
    if inner > 1 {
        ensure_room(inner, 32 * machine.tasks_at_once(outer, 6 * outer * n * inner))?;
    }
    with_type!(call.input(0)?.dtype(), floats, T => {
        let x = if call.in_place().is_some() {
            ensure_room(n * inner, size_of::<T>() * machine.tasks_at_once(outer, 6 * outer * n * inner))?;
            None
        } else {
            Some(input(call, 0)?)
        };
        softmax::<T>(machine, x, n, inner, log, output(call)?);
        Ok(())
    })
}

trait Float: Number<Wide = f64> {
    /// Results below this become zero, since denormals are slow to compute with.
    const FLUSHED: f64;

    /// eˣ for x ≤ 0.
    fn decay(self, fma: Fma) -> Self;
}

impl Float for f32 {
    const FLUSHED: f64 = f32::MIN_POSITIVE as f64;

    #[inline(always)]
    fn decay(self, fma: Fma) -> Self {
        math::exp_flushed(fma, self)
    }
}

impl Float for f64 {
    const FLUSHED: f64 = 0.0;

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

/// `power × scale`, where `least` is `FLUSHED / scale`.
#[inline(always)]
fn weight<T: Float>(power: T, scale: T, least: T) -> T {
    (if power < least { T::ZERO } else { power }).mul(scale)
}

/// Without `x`, `y` starts with its values.
fn softmax<T: Float>(
    machine: &Machine,
    x: Option<&[T]>,
    n: usize,
    inner: usize,
    log: bool,
    y: &mut [T],
) {
    let (slab, simd) = (n * inner, machine.simd);
    // A few short rows are not worth setting up the columns for.
    let by_rows = inner == 1 && (n >= FEW || y.len() < FEW * n);
    machine.for_rows(y, slab, 6 * y.len(), &|first, y| {
        let x = x.map(|x| &x[first * slab..][..y.len()]);
        if by_rows {
            for_slabs(x, y, slab, |x, y| {
                simd.run(
                    #[inline(always)]
                    |fma| {
                        for (x, y) in x.chunks(n).zip(y.chunks_mut(n)) {
                            along_row(fma, x, log, y);
                        }
                    },
                )
            });
        } else if inner < FEW && n <= GATHERED[1] && y.len() > slab {
            by_gathering(simd, x, [n, inner], log, y);
        } else {
            let mut columns = Columns::new(inner);
            for_slabs(x, y, slab, |x, y| {
                for (x, y) in x.chunks(slab).zip(y.chunks_mut(slab)) {
                    columns.normalize(simd, x, log, y);
                }
            });
        }
    });
}

/// Calls `visit` with whole slabs of the input and the output. An input that is in place is set aside.
fn for_slabs<T: Float>(
    x: Option<&[T]>,
    y: &mut [T],
    slab: usize,
    mut visit: impl FnMut(&[T], &mut [T]),
) {
    if let Some(x) = x {
        return visit(x, y);
    }
    let mut x = Vec::new();
    for y in y.chunks_mut(SET_ASIDE.next_multiple_of(slab)) {
        y.clone_into(&mut x);
        visit(&x, y);
    }
}

/// Copies the lines of several slabs side by side, so that they fill the vectors.
fn by_gathering<T: Float>(
    simd: Simd,
    x: Option<&[T]>,
    [n, inner]: [usize; 2],
    log: bool,
    y: &mut [T],
) {
    let slabs = (GATHERED[0] / inner).min(y.len() / (n * inner));
    let (width, len) = (slabs * inner, slabs * n * inner);
    let place = |at: usize| at / inner % n * width + at / (n * inner) * inner + at % inner;
    let places: Vec<_> = (0..len).map(place).collect();
    let (mut lines, mut results) = (vec![T::ZERO; len], vec![T::ZERO; len]);
    let mut columns = Columns::new(width);
    for (start, y) in (0..).step_by(len).zip(y.chunks_mut(len)) {
        let x = x.map_or(&*y, |x| &x[start..]);
        x.iter().zip(&places).for_each(|(&x, &place)| lines[place] = x);
        columns.normalize(simd, &lines, log, &mut results);
        y.iter_mut().zip(&places).for_each(|(y, &place)| *y = results[place]);
    }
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
        let (scale, least) = (T::narrow(sum.recip()), T::narrow(sum * T::FLUSHED));
        for y in y {
            *y = weight(*y, scale, least);
        }
    }
}

/// Working space, with an element for each column of a slab.
struct Columns<T> {
    peaks: Vec<T>,
    sums: Vec<f64>,
    /// How many values equal the peak.
    ties: Vec<usize>,
    /// What a logarithm is lowered by, or a power is scaled by.
    norms: Vec<T>,
}

impl<T: Float> Columns<T> {
    fn new(count: usize) -> Self {
        let zeros = || vec![T::ZERO; count];
        Self { peaks: zeros(), sums: vec![0.0; count], ties: vec![0; count], norms: zeros() }
    }

    fn normalize(&mut self, simd: Simd, x: &[T], log: bool, y: &mut [T]) {
        simd.run(
            #[inline(always)]
            |fma| {
                self.add_up(fma, x, log, y);
                self.finish(x, log, y);
            },
        );
    }

    /// Finds the peaks, and leaves each term of the sums in `y`.
    #[inline(always)]
    fn add_up(&mut self, fma: Fma, x: &[T], log: bool, y: &mut [T]) {
        let Self { peaks, sums, .. } = self;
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
    }

    #[inline(always)]
    fn finish(&mut self, x: &[T], log: bool, y: &mut [T]) {
        let Self { peaks, sums, ties, norms } = self;
        let inner = peaks.len();
        if log {
            ties.fill(0);
            for x in x.chunks(inner) {
                for ((ties, x), peak) in ties.iter_mut().zip(x).zip(&*peaks) {
                    *ties += usize::from(x == peak);
                }
            }
            for ((norm, &sum), &ties) in norms.iter_mut().zip(&*sums).zip(&*ties) {
                *norm = T::narrow(log_of_sum(sum, ties));
            }
            for (x, y) in x.chunks(inner).zip(y.chunks_mut(inner)) {
                for (((y, x), &peak), &norm) in y.iter_mut().zip(x).zip(&*peaks).zip(&*norms) {
                    *y = x.sub(peak).sub(norm);
                }
            }
            return;
        }
        // The peaks are no longer needed.
        let leasts = peaks;
        for ((norm, least), &sum) in norms.iter_mut().zip(&mut *leasts).zip(&*sums) {
            (*norm, *least) = (T::narrow(sum.recip()), T::narrow(sum * T::FLUSHED));
        }
        for y in y.chunks_mut(inner) {
            for ((y, &norm), &least) in y.iter_mut().zip(&*norms).zip(&*leasts) {
                *y = weight(*y, norm, least);
            }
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
                let (mut single, mut double) = (vec![0.0; x.len()], wide.clone());
                softmax(machine, Some(x), n, inner, log, &mut single);
                softmax(machine, None, n, inner, log, &mut double);
                assert_close(&single, want, 4e-7);
                assert_close(&double, want, 1e-13);
                assert!(!single.iter().any(|y| y.is_subnormal()));
            }
        }
    }

    #[test]
    fn every_shape_matches_the_definition() {
        let long = [[130, 131, 1], [2, 9001, 1], [7, 50, 37], [2, 300, 3]];
        for [outer, n, inner] in
            long.into_iter().chain([[1, 1, 1], [3, 1, 2], [201, 10, 1], [45, 16, 3]])
        {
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
    fn every_weight_that_is_a_normal_number_is_kept() {
        let x: Vec<f32> = (0..400).map(|step| step as f32 / -4.0).collect();
        let sum: f64 = x.iter().map(|&x| f64::from(x).exp()).sum();
        for machine in machines() {
            let mut y = vec![0.0; x.len()];
            softmax(machine, Some(&x), x.len(), 1, false, &mut y);
            for (&x, &y) in x.iter().zip(&y) {
                let want = Some(f64::from(x).exp() / sum).filter(|&y| (y as f32).is_normal());
                assert!(
                    want.map_or(y == 0.0, |want| (f64::from(y) / want - 1.0).abs() < 4e-7),
                    "{x}"
                );
            }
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
