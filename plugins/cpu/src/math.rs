//! Transcendental functions of `f32`, written without branches or calls so that loops vectorise.
//!
//! The polynomials are minimax fits (Lawson's algorithm, each coefficient rounded to `f32` before
//! the next was refitted). Each states what it approximates and where, lowest degree first.

use std::f32::consts::{FRAC_1_SQRT_2, FRAC_2_PI, LN_2, LOG2_E};

use crate::simd::Fma;

/// Adding this rounds to an integer, and leaves that integer in the low bits of the sum.
const ROUNDER: f32 = 1.5 * (1 << 23) as f32;

#[inline(always)]
fn polynomial<const N: usize>(fma: Fma, x: f32, coefficients: [f32; N]) -> f32 {
    let mut sum = coefficients[N - 1];
    for degree in (0..N - 1).rev() {
        sum = fma.mul_add(sum, x, coefficients[degree]);
    }
    sum
}

/// Unlike `f32::min`, keeps NaN.
#[inline(always)]
fn at_most(x: f32, limit: f32) -> f32 {
    if x > limit { limit } else { x }
}

/// Unlike `f32::max`, keeps NaN.
#[inline(always)]
fn at_least(x: f32, limit: f32) -> f32 {
    if x < limit { limit } else { x }
}

/// The whole number within `bounds` that is nearest to `x`, or the even one of two. NaN gives the
/// least. The bounds are whole, and below 2²² in size.
#[inline(always)]
pub fn nearest_integer(x: f32, [least, most]: [f32; 2]) -> i32 {
    let bounded = if x > least { at_most(x, most) } else { least };
    (bounded + ROUNDER).to_bits().wrapping_sub(ROUNDER.to_bits()) as i32
}

/// 2ⁿ, for n from -126 to 127. Only the low nine bits of `n` count.
#[inline(always)]
fn power_of_two(n: i32) -> f32 {
    f32::from_bits((n.wrapping_add(127) << 23) as u32)
}

/// Splits eˣ into m·2ⁿ with m near 1. Returns m, and n + `ROUNDER`.
#[inline(always)]
fn split_exp(fma: Fma, x: f32) -> (f32, f32) {
    // ln 2 in two parts, the first so short that its product with n is exact (Cody and Waite).
    const HIGH: f32 = 355.0 / 512.0;
    const LOW: f32 = (std::f64::consts::LN_2 - HIGH as f64) as f32;
    // eʳ for |r| ≤ ln 2 / 2.
    const EXP: [f32; 7] =
        [1.0, 1.0, 0.49999994, 0.16666521, 0.041668266, 0.008368676, 0.0013820743];
    let rounded = fma.mul_add(x, LOG2_E, ROUNDER);
    let n = rounded - ROUNDER;
    let r = fma.mul_add(n, -LOW, fma.mul_add(n, -HIGH, x));
    (polynomial(fma, r, EXP), rounded)
}

#[inline(always)]
pub fn exp(fma: Fma, x: f32) -> f32 {
    let (m, rounded) = split_exp(fma, at_most(at_least(x, -104.0), 89.0));
    let n = rounded.to_bits().wrapping_sub(ROUNDER.to_bits()) as i32;
    // Two factors reach both the denormals and infinity, which one cannot.
    m * power_of_two(n >> 1) * power_of_two(n.wrapping_sub(n >> 1))
}

/// eˣ − 1, by Taylor's series where the difference would cancel.
#[inline(always)]
pub fn expm1(fma: Fma, x: f32) -> f32 {
    let series = [1.0, 2.0, 6.0, 24.0, 120.0, 720.0, 5040.0, 40320.0].map(f32::recip);
    let (near, far) = (x * polynomial(fma, x, series), exp(fma, x) - 1.0);
    if x.abs() < 0.5 { near } else { far }
}

/// ln(1 + x). The sum is m·2ⁿ with m near 1, and ln m is the series for 2 atanh((m − 1) / (m + 1)).
#[inline(always)]
pub fn log1p(fma: Fma, x: f32) -> f32 {
    let sum = 1.0 + x;
    let n = sum.to_bits().wrapping_sub(FRAC_1_SQRT_2.to_bits()) as i32 >> 23;
    let m = f32::from_bits(sum.to_bits().wrapping_sub((n << 23) as u32));
    let s = (m - 1.0) / (m + 1.0);
    let series = polynomial(fma, s * s, [2.0, 2.0 / 3.0, 2.0 / 5.0, 2.0 / 7.0, 2.0 / 9.0]);
    let rounded_away = (x - (sum - 1.0)) / sum;
    let y = fma.mul_add(n as f32, LN_2, fma.mul_add(s, series, rounded_away));
    let y = if (x == 0.0) | (x == f32::INFINITY) { x } else { y };
    let outside = if x == -1.0 { f32::NEG_INFINITY } else { f32::NAN };
    if x > -1.0 { y } else { outside }
}

/// eˣ for x ≤ 0, or zero where that would be denormal: denormals are slow to compute with.
#[inline(always)]
pub fn exp_flushed(fma: Fma, x: f32) -> f32 {
    const LOWEST: f32 = -87.336;
    let (m, rounded) = split_exp(fma, at_least(x, LOWEST));
    let y = m * power_of_two(rounded.to_bits() as i32);
    if x < LOWEST { 0.0 } else { y }
}

/// 2ʳ for |r| ≤ 1/2.
#[expect(clippy::approx_constant, reason = "a fitted value that lies near ln 2")]
const EXP2: [f32; 6] = [1.0, 0.693147, 0.24022247, 0.055507112, 0.009671294, 0.0013269406];

/// eˣ for x ≤ 0, within (3 + |x|)·10⁻⁷ of its value, and zero below about -87.7. It takes two thirds
/// of the steps of [`exp_flushed`], and suits weights that are only added up.
#[inline(always)]
pub fn exp_weight(fma: Fma, x: f32) -> f32 {
    // The sum's low bits are then the exponent's field, which at its lowest makes a factor of zero.
    const BIASED: f32 = ROUNDER + 127.0;
    let x = at_least(x, -88.0);
    let rounded = fma.mul_add(x, LOG2_E, BIASED);
    let fraction = fma.mul_add(x, LOG2_E, BIASED - rounded);
    polynomial(fma, fraction, EXP2) * f32::from_bits(rounded.to_bits() << 23)
}

/// 2ˣ for x from -125 to 0, within 2e-7 of its value.
#[inline(always)]
fn exp2(fma: Fma, x: f32) -> f32 {
    let rounded = x + ROUNDER;
    polynomial(fma, x - (rounded - ROUNDER), EXP2) * power_of_two(rounded.to_bits() as i32)
}

#[inline(always)]
pub fn erf(fma: Fma, x: f32) -> f32 {
    // erf(x) / x - 1 in x², for |x| ≤ 0.875.
    const NEAR: [f32; 6] =
        [0.12837915, -0.37612504, 0.112819076, -0.02676947, 0.0049967575, -0.00060061767];
    // log₂ erfc(x) from 0.875 to 4, past which erf rounds to 1.
    const FAR: [f32; 7] = [
        -0.0004210606,
        -1.6262249,
        -0.9205592,
        -0.14862943,
        0.03134266,
        -0.0041835345,
        0.0002587606,
    ];
    let a = at_most(x.abs(), 4.0);
    let near = fma.mul_add(polynomial(fma, a * a, NEAR), a, a);
    let far = 1.0 - exp2(fma, polynomial(fma, a, FAR));
    (if a < 0.875 { near } else { far }).copysign(x)
}

#[inline(always)]
pub fn tanh(fma: Fma, x: f32) -> f32 {
    // (tanh(x) / x - 1) / x² in x², for |x| ≤ 0.625.
    const NEAR: [f32; 5] = [-0.33333284, 0.13331486, -0.053743172, 0.020649709, -0.005716203];
    let a = at_most(x.abs(), 10.0);
    let near = fma.mul_add(polynomial(fma, a * a, NEAR) * (a * a), a, a);
    let (m, rounded) = split_exp(fma, a + a);
    let far = 1.0 - 2.0 / fma.mul_add(m, power_of_two(rounded.to_bits() as i32), 1.0);
    (if a < 0.625 { near } else { far }).copysign(x)
}

/// The logistic function of `x`, given e^-|x|, which cannot overflow.
#[inline(always)]
fn logistic(x: f32, decay: f32) -> f32 {
    (if x < 0.0 { decay } else { 1.0 }) / (1.0 + decay)
}

/// e^-|x|.
#[inline(always)]
fn decay(fma: Fma, x: f32) -> f32 {
    let (m, rounded) = split_exp(fma, at_least(-x.abs(), -104.0));
    // The first factor is a normal number, and the second reaches the denormals.
    m * power_of_two(rounded.to_bits().wrapping_add(64) as i32) * power_of_two(-64)
}

#[inline(always)]
pub fn sigmoid(fma: Fma, x: f32) -> f32 {
    logistic(x, decay(fma, x))
}

/// [`sigmoid`] of each element, in two passes for the reason that [`gelu_in_place`] gives.
#[inline(always)]
pub fn sigmoid_of_each(fma: Fma, x: &[f32], y: &mut [f32]) {
    for (x, y) in x.chunks(256).zip(y.chunks_mut(256)) {
        for (y, &x) in y.iter_mut().zip(x) {
            *y = decay(fma, x);
        }
        for (y, &x) in y.iter_mut().zip(x) {
            *y = logistic(x, *y);
        }
    }
}

/// x·Φ(x), as max(x, 0) - |x|·Φ(-|x|): one formula for both signs, with no cancellation.
#[inline(always)]
pub fn gelu(fma: Fma, x: f32) -> f32 {
    gelu_from_tail(fma, x, log2_tail(fma, x))
}

/// [`gelu`] of each element, in two passes: the CPU overlaps the iterations of two short chains of
/// dependent operations far better than those of one long chain.
#[inline(always)]
pub fn gelu_in_place(fma: Fma, values: &mut [f32]) {
    let mut tails = [0.0; 128];
    for block in values.chunks_mut(tails.len()) {
        for (tail, &x) in tails.iter_mut().zip(&*block) {
            *tail = log2_tail(fma, x);
        }
        for (x, &tail) in block.iter_mut().zip(&tails) {
            *x = gelu_from_tail(fma, *x, tail);
        }
    }
}

/// |x|, or zero from 6.5 on, where |x|·Φ(-|x|) is below 3e-10.
#[inline(always)]
fn tail_argument(x: f32) -> f32 {
    if x.abs() < 6.5 { x.abs() } else { 0.0 }
}

#[inline(always)]
fn log2_tail(fma: Fma, x: f32) -> f32 {
    // log₂ Φ(-x) from 0 to 6.5.
    const TAIL: [f32; 9] = [
        -1.0,
        -1.1511079,
        -0.45917717,
        -0.052610215,
        0.0072524613,
        -0.00029732793,
        -0.00011425444,
        2.3239829e-5,
        -1.4149913e-6,
    ];
    polynomial(fma, tail_argument(x), TAIL)
}

#[inline(always)]
fn gelu_from_tail(fma: Fma, x: f32, log2_tail: f32) -> f32 {
    fma.mul_add(-tail_argument(x), exp2(fma, log2_tail), at_least(x, 0.0))
}

/// x/2·(1 + tanh u), as x·sigmoid(2u), where u = √(2/π)·(x + 0.044715·x³).
#[inline(always)]
pub fn gelu_tanh(fma: Fma, x: f32) -> f32 {
    let scale = 2.0 * FRAC_2_PI.sqrt();
    let twice_u = x * fma.mul_add(x * x, scale * 0.044715, scale);
    // The bound keeps -∞ from meeting a factor of zero.
    at_least(x, f32::MIN) * logistic(x, exp_flushed(fma, -twice_u.abs()))
}

/// The functions that the standard library lacks for `f64`.
pub mod double {
    use std::f64::consts::{FRAC_1_SQRT_2, FRAC_2_PI};

    pub fn sigmoid(x: f64) -> f64 {
        let decay = (-x.abs()).exp();
        (if x < 0.0 { decay } else { 1.0 }) / (1.0 + decay)
    }

    pub fn gelu(x: f64) -> f64 {
        0.5 * x.max(f64::MIN) * libm::erfc(-x * FRAC_1_SQRT_2)
    }

    pub fn gelu_tanh(x: f64) -> f64 {
        x.max(f64::MIN) * sigmoid(2.0 * FRAC_2_PI.sqrt() * (x + 0.044715 * x * x * x))
    }
}

#[cfg(test)]
mod tests {
    use std::f64::consts::{PI, SQRT_2};

    use super::*;
    use crate::simd::Simd;

    /// Checks every binade of both signs, a fine grid, and the special values.
    fn check(ours: fn(Fma, f32) -> f32, exact: fn(f64) -> f64, ulps: f64, absolute: f64) {
        let patterns = (0..=u32::MAX).step_by(8191).map(f32::from_bits);
        let grid = (-220_000..220_000).map(|step| step as f32 / 2000.0);
        let special = [0.0, -0.0, f32::INFINITY, f32::NEG_INFINITY, f32::NAN, f32::MAX, f32::MIN];
        for x in patterns.chain(grid).chain(special) {
            let want = exact(x.into());
            let ulp = (want.abs().log2().floor() - 23.0).max(-149.0).exp2();
            for simd in Simd::available() {
                let got = simd.run(|fma| ours(fma, x));
                let close =
                    want.is_finite() && (f64::from(got) - want).abs() <= (ulps * ulp).max(absolute);
                let same = got == want as f32 || got.is_nan() && want.is_nan();
                assert!(close || same, "{simd}: f({x:e}) = {got:e}, not {want:e}");
            }
        }
    }

    fn exact_gelu(x: f64) -> f64 {
        if x < -50.0 { 0.0 } else { 0.5 * x * (1.0 + libm::erf(x / SQRT_2)) }
    }

    fn exact_gelu_tanh(x: f64) -> f64 {
        let u = (2.0 / PI).sqrt() * (x + 0.044715 * x.powi(3));
        if x < -50.0 { 0.0 } else { 0.5 * x * (1.0 + u.tanh()) }
    }

    #[test]
    fn exp_is_within_two_ulp() {
        check(exp, f64::exp, 2.0, 0.0);
        check(|fma, x| exp_flushed(fma, -x.abs()), |x| (-x.abs()).exp(), 2.0, 1.18e-38);
    }

    #[test]
    fn a_weight_is_near_the_exponential_until_it_vanishes() {
        for simd in Simd::available() {
            let weight = |x: f32| simd.run(|fma| exp_weight(fma, x));
            for x in (0..87_000).map(|step| step as f32 / -1000.0) {
                let error = f64::from(weight(x)) / f64::from(x).exp() - 1.0;
                assert!(error.abs() <= 1e-7 * f64::from(3.0 - x), "{simd}: {x}");
            }
            assert_eq!([0.0, -88.0, f32::MIN, f32::NEG_INFINITY].map(weight), [1.0, 0.0, 0.0, 0.0]);
            assert!(weight(f32::NAN).is_nan());
        }
    }

    #[test]
    fn erf_is_within_two_ulp() {
        check(erf, libm::erf, 2.0, 0.0);
    }

    #[test]
    fn tanh_is_within_two_ulp() {
        check(tanh, f64::tanh, 2.0, 0.0);
    }

    #[test]
    fn sigmoid_is_within_three_ulp() {
        check(sigmoid, |x| 1.0 / (1.0 + (-x).exp()), 3.0, 0.0);
    }

    #[test]
    fn both_gelus_are_within_three_ulp_or_1e_7() {
        check(gelu, exact_gelu, 3.0, 1e-7);
        check(gelu_tanh, exact_gelu_tanh, 3.0, 1e-7);
    }

    #[test]
    fn the_double_gelus_match_their_definitions() {
        for x in (-100..100).map(|step| f64::from(step) / 10.0).chain([f64::NEG_INFINITY]) {
            assert!((double::gelu(x) - exact_gelu(x)).abs() < 1e-14);
            assert!((double::gelu_tanh(x) - exact_gelu_tanh(x)).abs() < 1e-14);
        }
        assert!(double::gelu(f64::NAN).is_nan() && double::gelu_tanh(f64::NAN).is_nan());
    }
}
