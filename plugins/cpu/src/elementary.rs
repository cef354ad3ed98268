//! The logarithm, and the circular and hyperbolic functions, of `f32`, in loops that vectorise.
//!
//! Each is computed in `f64`, to about nine digits, and rounded once. So it is as exact as the C
//! library's, and nothing overflows or cancels on the way. Polynomials are lowest degree first.

use std::f64::consts::{FRAC_1_PI, FRAC_1_SQRT_2, FRAC_PI_2, LN_2, LOG2_E, PI};

use crate::simd::Fma;

/// The circular functions take sizes below this. Larger ones need more digits of π.
pub const LARGEST_ANGLE: f32 = (1 << 20) as f32;

/// Below this size, an odd function whose slope at 0 is 1 rounds to its argument.
const TINY: f32 = 1.0 / (1 << 13) as f32;

/// Adding this rounds to an integer, and leaves that integer in the low bits of the sum.
const ROUNDER: f64 = 1.5 * (1u64 << 52) as f64;

#[inline(always)]
fn polynomial<const N: usize>(fma: Fma, x: f64, coefficients: [f64; N]) -> f64 {
    let mut sum = coefficients[N - 1];
    for degree in (0..N - 1).rev() {
        sum = fma.mul_add_double(sum, x, coefficients[degree]);
    }
    sum
}

/// sin(x + shift·π), for a shift of 0 or ½: ±sin r, where r is the distance to the nearest zero.
#[inline(always)]
fn shifted_sine(fma: Fma, x: f32, shift: f64) -> f64 {
    // π in two parts, the first so short that its product with the number of turns is exact.
    const HIGH: f64 = 843_314_856.0 / (1 << 28) as f64;
    const LOW: f64 = 1.984187159361081e-09;
    const FACTORIALS: [f64; 7] = [1.0, -6.0, 120.0, -5040.0, 362880.0, -39916800.0, 6227020800.0];
    let x = f64::from(x);
    let rounded = fma.mul_add_double(x, FRAC_1_PI, shift) + ROUNDER;
    let turns = rounded - ROUNDER - shift;
    let r = fma.mul_add_double(turns, -LOW, fma.mul_add_double(turns, -HIGH, x));
    let sine = r * polynomial(fma, r * r, FACTORIALS.map(f64::recip));
    f64::from_bits(sine.to_bits() ^ (rounded.to_bits() << 63))
}

/// For sizes below [`LARGEST_ANGLE`].
#[inline(always)]
pub fn sin(fma: Fma, x: f32) -> f32 {
    shifted_sine(fma, x, 0.0) as f32
}

/// For sizes below [`LARGEST_ANGLE`].
#[inline(always)]
pub fn cos(fma: Fma, x: f32) -> f32 {
    shifted_sine(fma, x, 0.5) as f32
}

/// For sizes below [`LARGEST_ANGLE`].
#[inline(always)]
pub fn tan(fma: Fma, x: f32) -> f32 {
    (shifted_sine(fma, x, 0.0) / shifted_sine(fma, x, 0.5)) as f32
}

/// asin |x| up to ½, and acos |x| beyond, which is twice the arcsine of √((1 − |x|) / 2).
#[inline(always)]
fn smaller_arc(fma: Fma, x: f32) -> f64 {
    // asin(s) / s in s², for s ≤ ½, interpolated at Chebyshev's points.
    const ASIN: [f64; 7] = [
        1.0,
        0.166666663374,
        0.075000945437,
        0.0445994014904,
        0.0311006630424,
        0.0171492372366,
        0.0336908487249,
    ];
    let size = f64::from(x.abs());
    let gap = 0.5 - 0.5 * size;
    let twice_root = 2.0 * gap.sqrt();
    let (factor, square) = if size <= 0.5 { (size, size * size) } else { (twice_root, gap) };
    factor * polynomial(fma, square, ASIN)
}

#[inline(always)]
pub fn asin(fma: Fma, x: f32) -> f32 {
    let arc = smaller_arc(fma, x);
    ((if f64::from(x.abs()) <= 0.5 { arc } else { FRAC_PI_2 - arc }) as f32).copysign(x)
}

#[inline(always)]
pub fn acos(fma: Fma, x: f32) -> f32 {
    let (arc, x) = (smaller_arc(fma, x).copysign(x.into()), f64::from(x));
    let far = arc + if x < 0.0 { PI } else { 0.0 };
    (if x.abs() <= 0.5 { FRAC_PI_2 - arc } else { far }) as f32
}

#[inline(always)]
pub fn atan(fma: Fma, x: f32) -> f32 {
    // atan(t) / t in t², for t ≤ 1, interpolated at Chebyshev's points.
    const ATAN: [f64; 11] = [
        1.0,
        -0.333333330811,
        0.199999493211,
        -0.142840037938,
        0.110882616223,
        -0.0893182675299,
        0.0703191419347,
        -0.0489605132155,
        0.0263050004063,
        -0.00914462942264,
        0.00148869187033,
    ];
    let size = f64::from(x.abs());
    let inverse = size.recip();
    let t = if size > 1.0 { inverse } else { size };
    let arc = t * polynomial(fma, t * t, ATAN);
    ((if size > 1.0 { FRAC_PI_2 - arc } else { arc }) as f32).copysign(x)
}

/// x is m·2ⁿ with m near 1, and ln m is the series for 2 atanh((m − 1) / (m + 1)). x is not denormal.
#[inline(always)]
fn logarithm(fma: Fma, x: f64) -> f64 {
    const ODD: [f64; 6] = [1.0, 3.0, 5.0, 7.0, 9.0, 11.0];
    let biased = x.to_bits().wrapping_add(1f64.to_bits() - FRAC_1_SQRT_2.to_bits()) >> 52;
    let m = f64::from_bits(x.to_bits().wrapping_sub(biased.wrapping_sub(1023) << 52));
    let n = f64::from_bits(ROUNDER.to_bits() | biased) - (ROUNDER + 1023.0);
    let s = (m - 1.0) / (m + 1.0);
    let y = fma.mul_add_double(n, LN_2, s * polynomial(fma, s * s, ODD.map(|odd| 2.0 / odd)));
    let y = if x == f64::INFINITY { x } else { y };
    let outside = if x == 0.0 { f64::NEG_INFINITY } else { f64::NAN };
    if x > 0.0 { y } else { outside }
}

#[inline(always)]
pub fn log(fma: Fma, x: f32) -> f32 {
    logarithm(fma, x.into()) as f32
}

/// e to the |x|, or to the 90 if that is less: half of that is already too large for `f32`.
#[inline(always)]
fn growth(fma: Fma, x: f32) -> f64 {
    const FACTORIALS: [f64; 10] =
        [1.0, 1.0, 2.0, 6.0, 24.0, 120.0, 720.0, 5040.0, 40320.0, 362880.0];
    let size = f64::from(if x.abs() > 90.0 { 90.0 } else { x.abs() });
    let rounded = fma.mul_add_double(size, LOG2_E, ROUNDER);
    let r = fma.mul_add_double(rounded - ROUNDER, -LN_2, size);
    let power_of_two = f64::from_bits(rounded.to_bits().wrapping_add(1023) << 52);
    polynomial(fma, r, FACTORIALS.map(f64::recip)) * power_of_two
}

/// An odd function of `x`, from its value at |x|, which has cancelled if that is tiny.
#[inline(always)]
fn odd(x: f32, value: f64) -> f32 {
    let y = (value as f32).copysign(x);
    if x.abs() < TINY { x } else { y }
}

#[inline(always)]
pub fn sinh(fma: Fma, x: f32) -> f32 {
    let power = growth(fma, x);
    odd(x, 0.5 * power - 0.5 / power)
}

#[inline(always)]
pub fn cosh(fma: Fma, x: f32) -> f32 {
    let power = growth(fma, x);
    (0.5 * power + 0.5 / power) as f32
}

#[inline(always)]
pub fn asinh(fma: Fma, x: f32) -> f32 {
    let size = f64::from(x.abs());
    odd(x, logarithm(fma, size + (size * size + 1.0).sqrt()))
}

#[inline(always)]
pub fn acosh(fma: Fma, x: f32) -> f32 {
    let wide = f64::from(x);
    let y = logarithm(fma, wide + (wide * wide - 1.0).sqrt()) as f32;
    if x < 1.0 { f32::NAN } else { y }
}

#[inline(always)]
pub fn atanh(fma: Fma, x: f32) -> f32 {
    let size = f64::from(x.abs());
    odd(x, 0.5 * logarithm(fma, (1.0 + size) / (1.0 - size)))
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::simd::Simd;

    /// Checks every binade of both signs, the neighbours of 1 and of the multiples of π / 2, and
    /// the special values, as far as they lie below `limit`. A zero must have the right sign.
    fn check(ours: fn(Fma, f32) -> f32, exact: fn(f64) -> f64, limit: Option<f32>) {
        let patterns = (0..=u32::MAX).step_by(32_749).map(f32::from_bits);
        let near_one = (0..2000).map(|step| f32::from_bits(1f32.to_bits() - 1000 + step));
        let zeros = (1..700_000).step_by(23).map(|turns| (f64::from(turns) * FRAC_PI_2) as f32);
        let special = [0.0, 0.5, TINY, 89.4, 89.5, 1e-45, f32::MAX, f32::INFINITY, f32::NAN];
        let inputs = patterns.chain(near_one.chain(zeros).chain(special).flat_map(|x| [x, -x]));
        let levels: Vec<_> = Simd::available().collect();
        for x in inputs.filter(|x| !limit.is_some_and(|limit| x.abs() >= limit)) {
            let want = exact(x.into());
            let ulp = (want.abs().log2().floor() - 23.0).max(-149.0).exp2();
            for simd in &levels {
                let got = simd.run(|fma| ours(fma, x));
                let close = want.is_normal() && (f64::from(got) - want).abs() <= 0.54 * ulp;
                let same =
                    got.to_bits() == (want as f32).to_bits() || got.is_nan() && want.is_nan();
                assert!(close || same, "{simd}: f({x:e}) = {got:e}, not {want:e}");
            }
        }
    }

    #[test]
    fn the_circular_functions_are_almost_correctly_rounded() {
        check(sin, f64::sin, Some(LARGEST_ANGLE));
        check(cos, f64::cos, Some(LARGEST_ANGLE));
        check(tan, f64::tan, Some(LARGEST_ANGLE));
        check(asin, f64::asin, None);
        check(acos, f64::acos, None);
        check(atan, f64::atan, None);
    }

    #[test]
    fn the_logarithm_and_the_hyperbolic_functions_are_almost_correctly_rounded() {
        check(log, f64::ln, None);
        check(sinh, f64::sinh, None);
        check(cosh, f64::cosh, None);
        check(asinh, libm::asinh, None);
        check(acosh, |x| if x < 1.0 { f64::NAN } else { libm::acosh(x) }, None);
        check(atanh, libm::atanh, None);
    }
}
