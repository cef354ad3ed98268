//! `RMSNormalization`, `InstanceNormalization`, `BatchNormalization` and `LpNormalization`.
//!
//! Statistics are summed in 64 bits, and a mean is taken off before anything is scaled.

use plugbay_api::Result;

use crate::fold::{fold, sum};
use crate::kernels::{Kernels, Spec, input, output, sizes, with_type};
use crate::machine::Machine;
use crate::number::{FLOATS, Number};

/// The columns whose norms are found together.
const COLUMNS: usize = 256;

pub fn register(kernels: &mut Kernels) -> Result<()> {
    kernels.add(Spec::new("RMSNormalization", FLOATS), |machine, call| {
        let epsilon = call.attribute("epsilon").float()?;
        with_type!(call.input(0)?.dtype(), floats, T => {
            by_root_mean_square::<T>(machine, input(call, 0)?, input(call, 1)?, epsilon, output(call)?);
            Ok(())
        })
    })?;
    kernels.add(Spec::new("InstanceNormalization", FLOATS), |machine, call| {
        let ([_, _, area], epsilon) = (sizes(call, 0)?, call.attribute("epsilon").float()?);
        with_type!(call.input(0)?.dtype(), floats, T => {
            let factors = [input(call, 1)?, input(call, 2)?];
            by_planes::<T>(machine, (input(call, 0)?, area), factors, None, epsilon, output(call)?);
            Ok(())
        })
    })?;
    kernels.add(Spec::new("BatchNormalization", FLOATS), |machine, call| {
        let ([_, _, area], epsilon) = (sizes(call, 0)?, call.attribute("epsilon").float()?);
        with_type!(call.input(0)?.dtype(), floats, T => {
            let factors = [input(call, 1)?, input(call, 2)?];
            let given = Some([input(call, 3)?, input(call, 4)?]);
            by_planes::<T>(machine, (input(call, 0)?, area), factors, given, epsilon, output(call)?);
            Ok(())
        })
    })?;
    kernels.add(Spec::new("LpNormalization", FLOATS), |machine, call| {
        let ([_, n, inner], squares) = (sizes(call, 0)?, call.attribute("p").int()? == 2);
        with_type!(call.input(0)?.dtype(), floats, T => {
            to_unit_length::<T>(machine, input(call, 0)?, [n, inner], squares, output(call)?);
            Ok(())
        })
    })
}

fn by_root_mean_square<T: Number<Wide = f64>>(
    machine: &Machine,
    x: &[T],
    scale: &[T],
    epsilon: f64,
    y: &mut [T],
) {
    let n = scale.len();
    machine.for_rows(y, n, 2 * x.len(), &|first, y| {
        machine.simd.run(
            #[inline(always)]
            |_| {
                for (x, y) in x[first * n..].chunks(n).zip(y.chunks_mut(n)) {
                    let mean = sum(x, |x| x.widen() * x.widen()) / n as f64;
                    let factor = (mean + epsilon).sqrt().recip();
                    for ((y, &x), &scale) in y.iter_mut().zip(x).zip(scale) {
                        *y = T::narrow(x.widen() * factor).mul(scale);
                    }
                }
            },
        );
    });
}

/// X is [N, C, area]. Each plane has its channel's `given` mean and variance, or else its own.
fn by_planes<T: Number<Wide = f64>>(
    machine: &Machine,
    (x, area): (&[T], usize),
    [scale, bias]: [&[T]; 2],
    given: Option<[&[T]; 2]>,
    epsilon: f64,
    y: &mut [T],
) {
    let factor_of =
        |channel: usize, variance: f64| scale[channel].widen() / (variance + epsilon).sqrt();
    if let (1, Some([mean, variance])) = (area, given) {
        let factor = |(channel, variance): (_, &T)| T::narrow(factor_of(channel, variance.widen()));
        let factors: Vec<_> = variance.iter().enumerate().map(factor).collect();
        return by_columns(machine, x, [mean, &factors, bias], y);
    }
    machine.for_rows(y, area, 2 * x.len(), &|first, y| {
        machine.simd.run(
            #[inline(always)]
            |_| {
                let channels = (0..scale.len()).cycle().skip(first % scale.len());
                let planes = x[first * area..].chunks(area).zip(y.chunks_mut(area));
                for ((x, y), channel) in planes.zip(channels) {
                    let (mean, variance) = match given {
                        Some([mean, variance]) => {
                            (mean[channel].widen(), variance[channel].widen())
                        }
                        None => moments(x),
                    };
                    let (factor, bias) = (T::narrow(factor_of(channel, variance)), bias[channel]);
                    // The mean in two parts, since `T` may not hold all of it.
                    let high = T::narrow(mean);
                    let low = T::narrow(if mean.is_finite() { mean - high.widen() } else { 0.0 });
                    for (y, &x) in y.iter_mut().zip(x) {
                        *y = x.sub(high).sub(low).mul(factor).add(bias);
                    }
                }
            },
        );
    });
}

#[inline(always)]
fn moments<T: Number<Wide = f64>>(x: &[T]) -> (f64, f64) {
    let mean = sum(x, T::widen) / x.len() as f64;
    (mean, sum(x, |x| (x.widen() - mean) * (x.widen() - mean)) / x.len() as f64)
}

/// `(x - mean) * factor + bias`, where each of those is a row.
fn by_columns<T: Number>(machine: &Machine, x: &[T], [mean, factor, bias]: [&[T]; 3], y: &mut [T]) {
    let n = mean.len();
    machine.for_rows(y, n, x.len(), &|first, y| {
        for (x, y) in x[first * n..].chunks(n).zip(y.chunks_mut(n)) {
            let terms = x.iter().zip(mean).zip(factor.iter().zip(bias));
            for (y, ((&x, &mean), (&factor, &bias))) in y.iter_mut().zip(terms) {
                *y = x.sub(mean).mul(factor).add(bias);
            }
        }
    });
}

/// What brings a vector with this greatest size into a range where its squares can be summed.
#[inline(always)]
fn rescaling(peak: f64) -> f64 {
    match peak {
        1e100.. => 2_f64.powi(-600),
        ..1e-100 => 2_f64.powi(600),
        _ => 1.0,
    }
}

/// X is [outer, n, inner]. A vector of zeros stays as it is.
fn to_unit_length<T: Number<Wide = f64>>(
    machine: &Machine,
    x: &[T],
    [n, inner]: [usize; 2],
    squares: bool,
    y: &mut [T],
) {
    // No square of a narrower float leaves the range of `f64`.
    let may_overflow = const { size_of::<T>() == 8 };
    let term = move |x: f64| x.abs() * if squares { x.abs() } else { 1.0 };
    let inverse = move |total: f64| match total {
        0.0 => 1.0,
        _ => (if squares { total.sqrt() } else { total }).recip(),
    };
    machine.for_rows(y, n * inner, 2 * x.len(), &|first, y| {
        machine.simd.run(
            #[inline(always)]
            |_| {
                for (x, y) in x[first * n * inner..].chunks(n * inner).zip(y.chunks_mut(n * inner))
                {
                    if inner == 1 {
                        let peak = || fold(x, 0.0, |x| x.widen().abs(), f64::max);
                        let scale = if may_overflow { rescaling(peak()) } else { 1.0 };
                        let factor = inverse(sum(x, |x| term(x.widen() * scale)));
                        for (y, x) in y.iter_mut().zip(x) {
                            *y = T::narrow(x.widen() * scale * factor);
                        }
                        continue;
                    }
                    for start in (0..inner).step_by(COLUMNS) {
                        let columns = start..inner.min(start + COLUMNS);
                        let (mut scales, mut totals) = ([0.0; COLUMNS], [0.0; COLUMNS]);
                        let scales = &mut scales[..columns.len()];
                        let totals = &mut totals[..columns.len()];
                        let rows = || x.chunks(inner).map(|row| &row[columns.clone()]);
                        for row in rows().take(if may_overflow { n } else { 0 }) {
                            for (peak, x) in scales.iter_mut().zip(row) {
                                *peak = x.widen().abs().max(*peak);
                            }
                        }
                        for scale in &mut *scales {
                            *scale = if may_overflow { rescaling(*scale) } else { 1.0 };
                        }
                        for row in rows() {
                            for ((total, scale), x) in totals.iter_mut().zip(&*scales).zip(row) {
                                *total += term(x.widen() * scale);
                            }
                        }
                        totals.iter_mut().for_each(|total| *total = inverse(*total));
                        for (row, y) in rows().zip(y.chunks_mut(inner)) {
                            let factors = scales.iter().zip(&*totals);
                            for ((y, x), (scale, factor)) in
                                y[start..].iter_mut().zip(row).zip(factors)
                            {
                                *y = T::narrow(x.widen() * scale * factor);
                            }
                        }
                    }
                }
            },
        );
    });
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::testing::{assert_close, machines, noise};

    fn wide(values: &[f32]) -> Vec<f64> {
        values.iter().map(|&x| x.into()).collect()
    }

    #[test]
    fn planes_match_the_definition_even_around_a_large_mean() {
        for (batch, channels, area) in [(1, 1, 1), (9000, 13, 1), (3, 7, 5001)] {
            let x: Vec<f32> = noise(batch * channels * area, 1).iter().map(|x| x + 1e5).collect();
            let (scale, bias) = (noise(channels, 2), noise(channels, 3));
            let statistics = [vec![1e5; channels], vec![0.25; channels]];
            for given in [None, Some([&statistics[0][..], &statistics[1][..]])] {
                let mut want = Vec::new();
                for (plane, channel) in wide(&x).chunks(area).zip((0..channels).cycle()) {
                    let mean = plane.iter().sum::<f64>() / area as f64;
                    let spread =
                        plane.iter().map(|x| (x - mean).powi(2)).sum::<f64>() / area as f64;
                    let (mean, spread) = if given.is_some() { (1e5, 0.25) } else { (mean, spread) };
                    let (scale, bias) = (f64::from(scale[channel]), f64::from(bias[channel]));
                    want.extend(
                        plane.iter().map(|x| (x - mean) / (spread + 0.01).sqrt() * scale + bias),
                    );
                }
                for machine in machines() {
                    let mut y = vec![0.0; x.len()];
                    by_planes(machine, (&x, area), [&scale, &bias], given, 0.01, &mut y);
                    assert_close(&y, &want, 5e-7);
                }
            }
        }
    }

    #[test]
    fn unit_vectors_do_not_depend_on_the_size_of_their_input() {
        for (outer, n, inner) in [(300, 257, 1), (5, 40, 600)] {
            let x = wide(&noise(outer * n * inner, 4));
            let norm = |at: usize| {
                let start = at / (n * inner) * n * inner + at % inner;
                (0..n).map(|i| x[start + i * inner].powi(2)).sum::<f64>().sqrt()
            };
            let want: Vec<_> = (0..x.len()).map(|at| x[at] / norm(at)).collect();
            for (machine, size) in machines().zip([1e300, 1e-300, 1.0].into_iter().cycle()) {
                let (x, mut y) = (Vec::from_iter(x.iter().map(|x| x * size)), vec![0.0; x.len()]);
                to_unit_length(machine, &x, [n, inner], true, &mut y);
                assert_close(&y, &want, 1e-14);
            }
        }
    }
}
