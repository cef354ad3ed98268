//! Winograd's transforms along one axis, for a filter of three taps.
//!
//! A tile of `N` inputs gives `N - 2` outputs. The filter and the inputs are evaluated as polynomials
//! at `N` points, multiplied there, and interpolated back. `N` is 4, with the points 0, ±1 and ∞, or
//! 6, with 0, ±A, ±B and ∞.

use crate::vector::Floats;

/// Nearly reciprocal points lose far less precision than ±1 and ±2. Their powers are exact in `f32`.
const A: f32 = 0.625;
const B: f32 = 1.5;

/// Interpolation divides the value at each point by the product of that point's distances from the
/// others. These are the reciprocals for 0, ±A and ±B. They go into the output's constants for
/// nothing, whereas the filters are transformed far more often.
const ZERO: f32 = 1.0 / (A * A * B * B);
const NEAR: f32 = 1.0 / (2.0 * A * A * (A * A - B * B));
const FAR: f32 = 1.0 / (2.0 * B * B * (B * B - A * A));

/// `x × factor + sum`.
#[inline(always)]
fn scaled<V: Floats>(x: V, factor: f32, sum: V) -> V {
    x.mul_add(x.filled(factor), sum)
}

#[inline(always)]
fn times<V: Floats>(x: V, factor: f32) -> V {
    x.mul(x.filled(factor))
}

/// The first values of a tile. The rest repeat the first.
#[inline(always)]
fn tile<V: Floats, const N: usize>(values: &[V]) -> [V; N] {
    let mut tile = [values[0]; N];
    tile[..values.len()].copy_from_slice(values);
    tile
}

/// The filter at each point.
#[inline(always)]
pub fn filter<V: Floats, const N: usize>([first, middle, last]: [V; 3]) -> [V; N] {
    if N == 4 {
        let even = first.add(last);
        return tile(&[first, even.add(middle), even.sub(middle), last]);
    }
    let (near, far) = (scaled(last, A * A, first), scaled(last, B * B, first));
    tile(&[
        first,
        scaled(middle, A, near),
        scaled(middle, -A, near),
        scaled(middle, B, far),
        scaled(middle, -B, far),
        last,
    ])
}

#[inline(always)]
pub fn input<V: Floats, const N: usize>(d: [V; N]) -> [V; N] {
    let d = &d[..];
    if N == 4 {
        return tile(&[d[0].sub(d[2]), d[2].add(d[1]), d[2].sub(d[1]), d[3].sub(d[1])]);
    }
    let (sum, product) = (A * A + B * B, A * A * B * B);
    let (near_even, near_odd) = (scaled(d[2], -B * B, d[4]), scaled(d[1], -B * B, d[3]));
    let (far_even, far_odd) = (scaled(d[2], -A * A, d[4]), scaled(d[1], -A * A, d[3]));
    tile(&[
        scaled(d[0], product, scaled(d[2], -sum, d[4])),
        scaled(near_odd, A, near_even),
        scaled(near_odd, -A, near_even),
        scaled(far_odd, B, far_even),
        scaled(far_odd, -B, far_even),
        scaled(d[1], product, scaled(d[3], -sum, d[5])),
    ])
}

/// Gives the outputs as the first `N - 2` values.
#[inline(always)]
pub fn output<V: Floats, const N: usize>(m: [V; N]) -> [V; N] {
    let m = &m[..];
    let (near_even, near_odd) = (m[1].add(m[2]), m[1].sub(m[2]));
    if N == 4 {
        return tile(&[scaled(near_even, 0.5, m[0]), scaled(near_odd, 0.5, m[3])]);
    }
    let (far_even, far_odd) = (m[3].add(m[4]), m[3].sub(m[4]));
    tile(&[
        scaled(near_even, NEAR, scaled(far_even, FAR, times(m[0], ZERO))),
        scaled(near_odd, NEAR * A, times(far_odd, FAR * B)),
        scaled(near_even, NEAR * (A * A), times(far_even, FAR * (B * B))),
        scaled(near_odd, NEAR * (A * A * A), scaled(far_odd, FAR * (B * B * B), m[5])),
    ])
}

/// The sum of the points' sizes, each times the largest factor that [`output`] gives it.
#[inline(always)]
pub fn output_size<V: Floats, const N: usize>(m: [V; N]) -> V {
    let m = &m[..];
    let (near, last) = (m[1].abs().add(m[2].abs()), m[N - 1].abs());
    if N == 4 {
        return scaled(near, 0.5, m[0].abs().add(last));
    }
    let (ends, far) = (scaled(m[0].abs(), ZERO, last), m[3].abs().add(m[4].abs()));
    scaled(far, FAR * (B * B * B), scaled(near, NEAR.abs(), ends))
}
