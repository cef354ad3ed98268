//! Holds each output of Winograd's method to the error bound of a plain sum of its own window.

use super::*;
use crate::activation::Activation;
use crate::conv::tests::{SAME, convolution, plain, scratch};
use crate::testing::{assert_close, machines, noise};

/// The result at each level and size of tile, with that size and the share that was summed again.
fn results(c: &Convolution) -> Vec<(Vec<f32>, usize, f64)> {
    let run = |(machine, side): (&Machine, _)| {
        let winograd = Winograd { side, filters: c.filters, channels: c.channels };
        let packed = scratch(winograd.packed_len()).unwrap();
        winograd.pack(machine, c.w, packed);
        let mut y = vec![f32::NAN; c.residual.unwrap().len()];
        let c = Convolution { w: packed, axes: c.axes.clone(), ..*c };
        let repeated = winograd.convolve(machine, &c, &mut scratch, &mut y).unwrap();
        let all = y.len() / c.filters * c.filters.div_ceil(BAND);
        (y, side, repeated as f64 / all as f64)
    };
    machines().flat_map(|machine| [(machine, 4), (machine, 6)]).map(run).collect()
}

#[test]
fn both_sizes_of_tile_match_the_definition() {
    let cases = [
        ([1, 1, 32, 16], [SAME, SAME]),
        ([2, 1, 35, 35], [[23, 3, 1, 1, 0, 0], [30, 3, 1, 1, 7, 0]]),
        ([1, 1, 70, 150], [[7, 3, 1, 1, 1, 1]; 2]),
        ([1, 1, 131, 40], [[9, 3, 1, 1, 1, 1]; 2]),
        ([1, 1, 40, 20], [[34, 3, 1, 1, 1, 1], [31, 3, 1, 1, 1, 1]]),
        ([3, 1, 33, 65], [[1, 3, 1, 1, 1, 1], [0, 3, 1, 1, 2, 2]]),
    ];
    for (sizes, axes) in cases {
        let convolution = convolution(sizes, &axes);
        let want = plain(&convolution);
        results(&convolution).iter().for_each(|(y, ..)| assert_close(y, &want, 5e-6));
    }
}

/// A value, from noise and from its channel and its pixel or tap.
type Change<'a> = &'a dyn Fn(f32, usize, usize) -> f32;

const KEEP: Change = &|value, _, _| value;

/// A convolution of 13 × 13 pixels, with nothing added to its sums.
fn changed(channels: usize, input: Change, filter: Change) -> Convolution<'static> {
    let c = convolution([1, 1, channels, 19], &[SAME, SAME]);
    let change = |values: &[f32], each: usize, change: Change| {
        let one = |(at, &value)| change(value, at / each % channels, at % each);
        &*values.iter().enumerate().map(one).collect::<Vec<_>>().leak()
    };
    let zeros = |like: Option<&[f32]>| like.map(|like| &*vec![0.0; like.len()].leak());
    Convolution {
        x: change(c.x, 169, input),
        w: change(c.w, 9, filter),
        bias: zeros(c.bias),
        residual: zeros(c.residual),
        activation: Activation::None,
        ..c
    }
}

#[track_caller]
fn assert_within_the_plain_bound(input: Change, filter: Change) {
    for channels in [32, 70] {
        let c = changed(channels, input, filter);
        let want = plain(&c);
        let sizes = plain(&changed(
            channels,
            &|value, channel, at| input(value, channel, at).abs(),
            &|value, channel, at| filter(value, channel, at).abs(),
        ));
        for (y, side, _) in results(&c) {
            for (at, ((&y, &want), size)) in y.iter().zip(&want).zip(&sizes).enumerate() {
                let bound = (9 * channels) as f64 * f64::from(f32::EPSILON) / 2.0 * size;
                let is_close = want.is_finite() && (f64::from(y) - want).abs() <= bound;
                let is_same = f64::from(y) == want || y.is_nan() && want.is_nan();
                assert!(
                    is_close || is_same,
                    "side {side}: {at} is {y:e}, not {want:e} ± {bound:e}"
                );
            }
        }
    }
}

#[test]
fn a_window_of_zeros_gives_zero() {
    assert_within_the_plain_bound(&|x, _, at| if at % 37 == 0 { x } else { 0.0 }, KEEP);
    assert_within_the_plain_bound(&|_, _, at| f32::from(at % 37 == 0), &|_, _, _| 1.0 / 9.0);
}

#[test]
fn a_value_of_any_size_reaches_only_its_own_windows() {
    let sizes = [10.0, 100.0, 300.0, 1e3, 1e4, 1e6, 1e20, 3e38, f32::INFINITY, f32::NAN];
    for size in sizes {
        let lone = |x, channel, at| if channel == 5 && at % 37 == 0 { size } else { x };
        assert_within_the_plain_bound(&lone, KEEP);
        // It may be in a window, and meet a tap of zero.
        assert_within_the_plain_bound(&lone, &|w, _, tap| if tap == 4 { 0.0 } else { w });
    }
}

#[test]
fn huge_channels_that_cancel_each_other_spoil_no_other_window() {
    let taps = noise(9, 5);
    for size in [1e2, 1e4, 1e20] {
        assert_within_the_plain_bound(
            &|x, channel, at| if matches!(channel, 0 | 15) && at % 37 == 0 { size } else { x },
            &|w, channel, tap| match channel {
                0 => taps[tap],
                15 => -taps[tap],
                _ => w,
            },
        );
    }
}

#[test]
fn a_huge_tap_that_meets_a_zero_spoils_nothing() {
    for size in [1e2, 1e4, 1e20, f32::INFINITY] {
        assert_within_the_plain_bound(
            &|x, channel, at| if channel == 3 && at % 7 == 0 { 0.0 } else { x },
            &|w, channel, tap| if (channel, tap) == (3, 2) { size } else { w },
        );
    }
}

#[test]
fn a_filter_that_cancels_gives_zero_where_the_image_is_flat() {
    // Each pair of taps is added in turn, so a plain sum returns to zero.
    let scales = noise(40, 6);
    let difference = [-1.0, 0.0, 1.0, -2.0, 0.0, 2.0, -1.0, 0.0, 1.0];
    let c = changed(40, &|_, _, _| 4.0, &|_, channel, tap| scales[channel] * difference[tap]);
    for (y, ..) in results(&c) {
        assert!(y.chunks(13).all(|row| row[1..12] == [0.0; 11]));
    }
}

#[test]
fn few_outputs_of_a_rectified_layer_are_summed_again() {
    for (_, side, share) in results(&changed(64, &|x, _, _| x.max(0.0), KEEP)) {
        assert!(share < 0.03, "side {side}: {share}");
    }
}

#[test]
fn only_filters_of_few_digits_have_exact_sums() {
    let binomial = [1.0, 2.0, 1.0, 2.0, 4.0, 2.0, 1.0, 2.0, 1.0].map(|tap| tap / 16.0);
    for filter in [&[1.0; 144][..], &binomial, &[0.0, -127.0, 3.0], &[16_777_215.0, 1.0]] {
        assert!(has_exact_sums(filter), "{filter:?}");
    }
    let decayed = [3e-44, -1e-42];
    for filter in [&[0.1; 9][..], &noise(144, 1), &[0.0; 9], &decayed, &[16_777_216.0, 1.0]] {
        assert!(!has_exact_sums(filter), "{filter:?}");
    }
}
