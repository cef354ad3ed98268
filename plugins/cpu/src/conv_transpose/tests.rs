//! The kernel beside a plain scatter in `f64`, at every SIMD level.

use super::*;
use crate::testing::{assert_close, machines, noise};
use crate::window::plain_windows;

/// From its input size, taps, stride, dilation, leading pad and output size.
fn axis([input, taps, stride, dilation, pad, output]: [usize; 6]) -> Axis {
    Axis { input, output, taps, stride, dilation, pads: [pad, 0] }
}

#[test]
fn each_pixel_is_spread_by_its_taps() {
    // The batch, the groups, and each group's channels and filters.
    let layers: [([usize; 4], &[[usize; 6]]); 7] = [
        ([1, 1, 70, 11], &[[19, 4, 2, 1, 1, 38], [31, 3, 2, 1, 1, 61]]),
        ([2, 3, 1, 2], &[[50, 4, 2, 1, 1, 100], [45, 4, 2, 1, 1, 90]]),
        ([70, 2, 5, 3], &[[3, 2, 1, 2, 0, 5], [3, 3, 3, 1, 2, 9]]),
        ([1, 1, 3, 2], &[[700, 16, 8, 1, 4, 5600]]),
        ([1, 1, 2, 1], &[[4, 2, 9, 3, 5, 7]]),
        ([2, 1, 2, 2], &[[2, 3, 2, 1, 1, 4], [3, 2, 1, 3, 0, 8], [9, 2, 1, 1, 1, 8]]),
        ([1, 1, 2, 1], &[[1, 60, 1, 1, 0, 60], [2, 70, 2, 1, 0, 72]]),
    ];
    for ([batch, groups, channels, filters], axes) in layers {
        let axes: Vec<_> = axes.iter().copied().map(axis).collect();
        // A pixel lands where a convolution the other way would read.
        let back = |axis: &Axis| Axis { input: axis.output, output: axis.input, ..*axis };
        let windows = plain_windows(&axes.iter().map(back).collect::<Vec<_>>());
        let (pixels, taps) = (windows.len(), windows[0].len());
        let (outputs, bias) = (product(&axes, |axis| axis.output), noise(groups * filters, 1));
        let x = noise(batch * groups * channels * pixels, 2);
        let w = noise(groups * channels * filters * taps, 3);
        let mut wanted = Vec::new();
        for plane in 0..batch * groups * filters {
            let mut y = vec![f64::from(bias[plane % bias.len()]); outputs];
            for channel in (plane / filters * channels..).take(channels) {
                let w = &w[(channel % (groups * channels) * filters + plane % filters) * taps..];
                for (window, &x) in windows.iter().zip(&x[channel * pixels..]) {
                    let landed = window.iter().zip(w).filter_map(|(at, &w)| Some(((*at)?, w)));
                    landed.for_each(|(at, w)| y[at] += f64::from(x) * f64::from(w));
                }
            }
            wanted.extend(y);
        }
        for machine in machines() {
            let (mut packed, mut y) = (vec![f32::NAN; w.len()], vec![f32::NAN; wanted.len()]);
            rearrange(machine, &w, [groups, channels], &mut packed);
            let (axes, x, w, bias) = (axes.clone(), &x, &packed, Some(&bias[..]));
            let transposed = Transposed { batch, groups, channels, filters, axes, x, w, bias };
            transposed.compute(machine, &mut y).unwrap();
            assert_close(&y, &wanted, 2e-5);
        }
    }
}
