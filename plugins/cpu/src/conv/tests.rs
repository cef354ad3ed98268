//! Compares the direct and depthwise methods with plain loops in `f64`.

use super::*;
use crate::testing::{assert_close, machines, noise};
use crate::window::{axis, plain_windows};

pub const SAME: [usize; 6] = [13, 3, 1, 1, 1, 1];

/// A convolution of noise, with a bias, a residual and ReLU.
pub(super) fn convolution(
    [batch, groups, channels, filters]: [usize; 4],
    axes: &[[usize; 6]],
) -> Convolution<'static> {
    let axes: Vec<_> = axes.iter().copied().map(axis).collect();
    let [input, output, taps] =
        [product(&axes, |a| a.input), product(&axes, |a| a.output), product(&axes, |a| a.taps)];
    let scale = ((channels * taps) as f32).sqrt().recip();
    let w = noise(groups * filters * channels * taps, 2).into_iter().map(|w| w * scale);
    Convolution {
        batch,
        groups,
        channels,
        filters,
        axes,
        x: noise(batch * groups * channels * input, 1).leak(),
        w: w.collect::<Vec<_>>().leak(),
        bias: Some(noise(groups * filters, 3).leak()),
        residual: Some(noise(batch * groups * filters * output, 4).leak()),
        activation: Activation::Relu,
    }
}

pub(super) fn plain(c: &Convolution) -> Vec<f64> {
    let (windows, input) = (plain_windows(&c.axes), product(&c.axes, |axis| axis.input));
    let mut y = Vec::new();
    for plane in 0..c.batch * c.groups * c.filters {
        let filter = plane % (c.groups * c.filters);
        for window in &windows {
            let mut sum =
                f64::from(c.bias.unwrap()[filter]) + f64::from(c.residual.unwrap()[y.len()]);
            for channel in 0..c.channels {
                let x = &c.x[(plane / c.filters * c.channels + channel) * input..];
                let w = &c.w[(filter * c.channels + channel) * window.len()..];
                for (at, &w) in window.iter().zip(w) {
                    sum += at.map_or(0.0, |at| f64::from(x[at])) * f64::from(w);
                }
            }
            y.push(if c.activation == Activation::Relu { sum.max(0.0) } else { sum });
        }
    }
    y
}

pub fn scratch(count: usize) -> Result<&'static mut [f32]> {
    Ok(vec![f32::NAN; count].leak())
}

#[test]
fn direct_and_depthwise_convolutions_match_the_definition() {
    let (point, halving) = ([7, 1, 1, 1, 0, 0], [37, 3, 2, 1, 1, 1]);
    let cases: [([usize; 4], &[[usize; 6]]); 13] = [
        ([3, 7, 1, 1], &[[7, 7, 1, 1, 3, 3]; 2]),
        ([1, 37, 1, 1], &[SAME, [70, 4, 3, 2, 1, 0]]),
        ([2, 1, 700, 61], &[point, point]),
        ([1, 1, 5, 13], &[[1201, 1, 1, 1, 0, 0]]),
        ([1, 1, 90, 20], &[halving, SAME]),
        ([2, 3, 4, 7], &[SAME, halving]),
        ([1, 1, 1, 9], &[[900, 10, 5, 1, 0, 3]]),
        ([1, 2, 3, 2], &[[5, 2, 1, 3, 2, 0], [6, 1, 2, 1, 1, 1], [30, 3, 1, 14, 0, 0]]),
        ([2, 40, 1, 1], &[halving, halving]),
        ([1, 5, 1, 3], &[SAME, [7, 5, 1, 1, 2, 2]]),
        ([1, 3, 1, 1], &[[300, 31, 1, 2, 60, 0]]),
        ([2, 1, 0, 3], &[SAME]),
        ([1, 1, 2, 3], &[[0, 2, 1, 1, 2, 1]]),
    ];
    for (sizes, axes) in cases {
        let convolution = convolution(sizes, axes);
        let want = plain(&convolution);
        for machine in machines() {
            let mut y = vec![f32::NAN; want.len()];
            convolution.compute(machine, &mut scratch, &mut y).unwrap();
            assert_close(&y, &want, 5e-6);
        }
    }
}
