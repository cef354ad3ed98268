//! `GridSample`.

use plugbay_api::Result;

use super::taps::{Tap, Taps, or_zero, split};
use crate::disjoint::Disjoint;
use crate::kernels::{Call, input, output};
use crate::machine::{Machine, share};

/// The most taps in a block of points, which stay in the L2 cache beside one channel.
const BLOCK: usize = 16 << 10;

#[derive(Clone, Copy, PartialEq)]
enum Padding {
    Zeros,
    Border,
    Reflection,
}

#[derive(Clone, Copy)]
struct Axis {
    size: usize,
    aligned: bool,
    padding: Padding,
}

impl Axis {
    /// A coordinate from -1 to 1, in pixels.
    #[inline(always)]
    fn coordinate(self, unit: f32) -> f32 {
        let n = self.size as f32;
        let at = match self.aligned {
            true => (unit + 1.0) * 0.5 * (n - 1.0),
            false => ((unit + 1.0) * n - 1.0) * 0.5,
        };
        // From this far out, every tap reads the border.
        if self.padding == Padding::Border { at.clamp(-2.5, n + 1.5) } else { at }
    }

    #[inline(always)]
    fn tap(self, at: i64, weight: f32) -> Tap {
        let n = self.size as i64;
        match self.padding {
            Padding::Zeros => or_zero(at, weight, self.size),
            Padding::Reflection if !(0..n).contains(&at) => {
                // The mirrors are at the end pixels' centres if the corners are aligned, and else at their edges.
                let period = (2 * (n - i64::from(self.aligned))).max(1);
                let phase = at.rem_euclid(period);
                (phase.min(period - i64::from(!self.aligned) - phase) as usize, weight)
            }
            _ => (at.min(n - 1).max(0) as usize, weight),
        }
    }

    #[inline(always)]
    fn nearest(self, unit: f32) -> [Tap; 1] {
        [self.tap(split(self.coordinate(unit).round_ties_even()).0, 1.0)]
    }

    #[inline(always)]
    fn linear(self, unit: f32) -> [Tap; 2] {
        let (below, past) = split(self.coordinate(unit));
        [self.tap(below, 1.0 - past), self.tap(below + 1, past)]
    }

    /// The cubic kernel with a = -0.75.
    #[inline(always)]
    fn cubic(self, unit: f32) -> [Tap; 4] {
        let (below, past) = split(self.coordinate(unit));
        let (short, near) = (1.0 - past, |d: f32| (d * 1.25 - 2.25) * (d * d) + 1.0);
        [
            self.tap(below - 1, past * -0.75 * (short * short)),
            self.tap(below, near(past)),
            self.tap(below + 1, near(short)),
            self.tap(below + 2, short * -0.75 * (past * past)),
        ]
    }
}

pub fn sample(machine: &Machine, call: &Call) -> Result<()> {
    let (shape, x, grid) = (call.input(0)?.shape(), input::<f32>(call, 0)?, input::<f32>(call, 1)?);
    let (batch, channels, rank) = (shape[0] as usize, shape[1] as usize, shape.len() - 2);
    let aligned = call.attribute("align_corners").int()? != 0;
    let padding = match call.attribute("padding_mode").string()? {
        b"zeros" => Padding::Zeros,
        b"border" => Padding::Border,
        _ => Padding::Reflection,
    };
    let width: usize = match call.attribute("mode").string()? {
        b"nearest" => 1,
        b"linear" => 2,
        _ => 4,
    };
    let y = output::<f32>(call)?;
    let (plane, points) = (x.len() / (batch * channels), y.len() / (batch * channels));
    let each = width.pow(rank as u32);
    let cost = (y.len() + 4 * grid.len()).saturating_mul(4 * each);
    let blocks = points.div_ceil(BLOCK / each).max(machine.task_count(cost) / batch).min(points);
    let y = Disjoint::new(y);
    machine.for_ranges(batch * blocks, cost, &|range| {
        let mut taps = Taps::default();
        for block in range {
            let (image, own) = (block / blocks, share(points, blocks, block % blocks));
            let units = &grid[(image * points + own.start) * rank..];
            taps.start(own.clone().map(|_| 1.0));
            for (index, &size) in shape[2..].iter().enumerate() {
                let axis = Axis { size: size as usize, aligned, padding };
                // The grid names the last axis first.
                let unit = |point: usize| units[point * rank + rank - 1 - index];
                machine.simd.run(
                    #[inline(always)]
                    |_| match width {
                        1 => taps.extend(
                            axis.size,
                            #[inline(always)]
                            |at| axis.nearest(unit(at)),
                        ),
                        2 => taps.extend(
                            axis.size,
                            #[inline(always)]
                            |at| axis.linear(unit(at)),
                        ),
                        _ => taps.extend(
                            axis.size,
                            #[inline(always)]
                            |at| axis.cubic(unit(at)),
                        ),
                    },
                );
            }
            let outputs = (image * channels..(image + 1) * channels).map(|channel| {
                // SAFETY: each block of an image's points belongs to one task.
                unsafe { y.slice(channel * points + own.start, own.len()) }
            });
            taps.read(&x[image * channels * plane..], plane, outputs);
        }
    });
    Ok(())
}
