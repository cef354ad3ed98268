//! What convolutions and pools share: where their windows lie, and a copy of each input plane in
//! which neighbouring outputs read neighbouring elements.
//!
//! In that *staged* plane the padding is written out, and each strided axis is split by phase. One
//! tap of a row of outputs is then a contiguous run, whatever the rank, strides and dilations.

mod planes;
mod staging;
mod sweep;

use std::ops::Range;

use plugbay_api::{Error, Result};

pub use self::planes::{Fold, Planes};
pub use self::staging::Staging;
use self::sweep::Sweep;
use crate::kernels::{Call, input};

/// Tap `t` of output `o` reads input `o * stride + t * dilation - pads[0]`.
#[derive(Clone, Copy, Debug)]
pub struct Axis {
    pub input: usize,
    pub output: usize,
    pub taps: usize,
    pub stride: usize,
    pub dilation: usize,
    /// The leading pad and the trailing one.
    pub pads: [usize; 2],
}

impl Axis {
    /// One or two axes as two, down and along a plane.
    pub fn plane(axes: &[Self]) -> Option<[Self; 2]> {
        let single = Self { input: 1, output: 1, taps: 1, stride: 1, dilation: 1, pads: [0; 2] };
        match *axes {
            [along] => Some([single, along]),
            [down, along] => Some([down, along]),
            _ => None,
        }
    }

    /// Whether each window is its own pixel.
    pub fn is_pointwise(&self) -> bool {
        (self.taps, self.stride, self.pads) == (1, 1, [0; 2])
    }

    /// The spatial axes of a call whose window has these sizes, and whose last input is the pads.
    pub fn all(call: &Call, window: &[i64]) -> Result<Vec<Self>> {
        let (x, y) = (call.input(0)?.shape(), call.describe_output(0)?.shape());
        let pads = input::<i64>(call, call.input_count().saturating_sub(1))?;
        let (strides, dilations) =
            (call.attribute("strides").ints()?, call.attribute("dilations").ints()?);
        let at_least = |least: i64, name: &str, values: &[i64], index: usize| match values
            .get(index)
        {
            Some(&value) if value >= least => Ok(value as usize),
            _ => Err(Error::invalid(format!(
                "{name} is {values:?}, but needs a value of at least {least} for each spatial axis"
            ))),
        };
        let rank = x.len().max(3) - 2;
        let axis = |index: usize| {
            Ok(Self {
                input: at_least(0, "the input's shape", x, index + 2)?,
                output: at_least(1, "the output's shape", y, index + 2)?,
                taps: at_least(1, "the window", window, index)?,
                stride: at_least(1, "strides", strides, index)?,
                dilation: at_least(1, "dilations", dilations, index)?,
                pads: [at_least(0, "pads", pads, index)?, at_least(0, "pads", pads, rank + index)?],
            })
        };
        (0..rank).map(axis).collect()
    }

    /// Where the input lies in the padded axis.
    pub fn unpadded(self) -> Range<usize> {
        self.pads[0]..self.pads[0] + self.input
    }
}

/// The `i` below `count` for which `start + i * step` lies in `bounds`.
pub fn within(bounds: Range<usize>, start: usize, step: usize, count: usize) -> Range<usize> {
    let first_from = |bound: usize| bound.saturating_sub(start).div_ceil(step).min(count);
    first_from(bounds.start)..first_from(bounds.end)
}

/// The product of one of each axis's sizes.
pub fn product(axes: &[Axis], size: impl Fn(&Axis) -> usize) -> usize {
    axes.iter().map(size).fold(1, usize::saturating_mul)
}

/// For each output of a plane, the input that each tap reads, unless that is padding.
#[cfg(test)]
pub fn plain_windows(axes: &[Axis]) -> Vec<Vec<Option<usize>>> {
    axes.iter().fold(vec![vec![Some(0)]], |windows, axis| {
        let extend = |outer: &[Option<usize>], output: usize| {
            let tap = |outer: Option<usize>, tap: usize| {
                let at = (output * axis.stride + tap * axis.dilation).checked_sub(axis.pads[0])?;
                (at < axis.input).then_some(outer? * axis.input + at)
            };
            outer.iter().flat_map(|&outer| (0..axis.taps).map(move |at| tap(outer, at))).collect()
        };
        windows.iter().flat_map(|outer| (0..axis.output).map(move |at| extend(outer, at))).collect()
    })
}

/// An axis from its input size, taps, stride, dilation and two pads.
#[cfg(test)]
pub fn axis([input, taps, stride, dilation, leading, trailing]: [usize; 6]) -> Axis {
    let output = (input + leading + trailing - (taps - 1) * dilation - 1) / stride + 1;
    Axis { input, output, taps, stride, dilation, pads: [leading, trailing] }
}
