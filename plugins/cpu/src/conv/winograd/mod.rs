//! 3 × 3 convolution by Winograd's method, in a quarter or four ninths of the multiplications.
//!
//! The channels are the vectors' lanes, so the input and the output pass through *bundles*: sixteen
//! planes, interleaved. Each of a tile's points is then one product of [tiles, C] and [C, M].
//!
//! The method mixes all the inputs of a tile, so `screen` finds the outputs that it may have
//! spoilt, and `plain` sums those again from their own windows.

mod bundles;
mod filters;
mod plain;
mod screen;
#[cfg(test)]
mod tests;
mod tiles;
mod transforms;

use plugbay_api::Result;

use self::filters::Filters;
pub use self::filters::has_exact_sums;
use self::tiles::Work;
use super::{Convolution, Scratch};
use crate::disjoint::Disjoint;
use crate::machine::Machine;
use crate::vector::MOST_LANES;

/// The planes in a bundle.
const BUNDLE: usize = MOST_LANES;
/// The filters that are applied together: whole panels, at every level.
const BAND: usize = 64;
/// The channels that are summed in one pass. More would be a little faster, and less accurate.
const DEPTH: usize = 64;

#[derive(Clone, Copy)]
pub struct Winograd {
    /// The side of a tile of inputs: 4 or 6.
    side: usize,
    filters: usize,
    channels: usize,
}

impl Winograd {
    /// The faster size of tile for an output of this batch, height and width, any of which may be
    /// unknown. With few channels the transforms and the screening cost more than they save.
    pub fn choose(filters: usize, channels: usize, output: [i64; 3]) -> Option<Self> {
        let [batch, height, width] = output.map(|size| usize::try_from(size).ok());
        // Networks that have more channels at a layer have fewer pixels there.
        let guess = 3584 / channels.max(filters).max(1) + 1;
        let [height, width] = [height, width].map(|size| size.unwrap_or(guess));
        // Transforming a weight takes as long as using it on five tiles.
        let cost = |side: usize| {
            let tiles = height.div_ceil(side - 2).saturating_mul(width.div_ceil(side - 2));
            tiles.saturating_mul(batch.unwrap_or(1)).saturating_add(5).saturating_mul(side * side)
        };
        let side = if cost(6) < cost(4) { 6 } else { 4 };
        let is_large = filters >= 16 && height.saturating_mul(width) >= 16;
        (is_large && (32..=screen::MOST_CHANNELS).contains(&channels)).then_some(Self {
            side,
            filters,
            channels,
        })
    }

    fn points(self) -> usize {
        self.side * self.side
    }

    /// Gives how many times a band's outputs at one pixel were summed again.
    pub fn convolve(
        self,
        machine: &Machine,
        convolution: &Convolution,
        scratch: Scratch,
        y: &mut [f32],
    ) -> Result<usize> {
        let (simd, batch, axes) = (machine.simd, convolution.batch, &convolution.axes);
        let (inputs, outputs) = (axes[0].input * axes[1].input, axes[0].output * axes[1].output);
        let [bundles_in, bundles_out] = [self.channels, self.filters].map(|n| n.div_ceil(BUNDLE));
        let x = scratch(batch * bundles_in * inputs * BUNDLE)?;
        let leaders = bytemuck::cast_slice_mut(scratch(batch * inputs * screen::LEADERS)?);
        self.bundle(machine, (convolution.x, inputs), x, leaders);

        let sums = scratch(batch * bundles_out * outputs * BUNDLE)?;
        let work = Work {
            plan: self,
            simd,
            convolution,
            grid: [0, 1].map(|axis| axes[axis].output.div_ceil(self.side - 2)),
            x,
            leaders,
            filters: Filters::new(self, simd, convolution.w),
            sums: Disjoint::new(sums),
        };
        let (repeated, row_parts) = work.compute(machine);
        self.unbundle(machine, convolution, (sums, row_parts.div_ceil(batch)), y);
        Ok(repeated)
    }
}
