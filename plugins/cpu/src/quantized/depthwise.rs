//! Convolutions of bytes with one channel in each group, a few planes at a time in `f32`, which holds
//! their sums exactly.

use plugbay_api::Result;

use super::convolution::Results;
use super::gemm::for_products;
use super::runs::{RUN, Run, Steps, dequantize_bytes, map_runs, with_runs};
use crate::machine::Machine;
use crate::room::ensure_room;
use crate::window::{Axis, Fold, Planes, product};

/// About how many elements of the input are widened at a time.
const WIDENED: usize = 1 << 14;
/// Planes are folded this many at a time, if they are small.
const BUNDLE: usize = 16;

pub struct Depthwise<'a> {
    pub axes: &'a [Axis],
    /// It is not empty.
    pub x: &'a [u8],
    pub steps: Steps,
    /// Less their zero points.
    pub filters: &'a [f32],
    /// The filters for each channel.
    pub each: usize,
    pub bias: Option<&'a [i32]>,
}

impl Depthwise<'_> {
    /// With more filters for each channel, a product is faster.
    pub const FILTERS: usize = 3;
    /// With more taps, a sum could need more digits than `f32` has.
    pub const TAPS: usize = (1 << 24) / (255 * 255);

    pub fn compute(&self, machine: &Machine, results: &Results) -> Result<()> {
        let Self { axes, x, steps, filters, each, .. } = *self;
        let [input, output, taps] = [
            product(axes, |axis| axis.input),
            product(axes, |axis| axis.output),
            product(axes, |axis| axis.taps),
        ];
        let (channels, cost) = (filters.len() / (taps * each), x.len() / input * each * output);
        let count = match WIDENED / input.max(output) {
            few @ ..BUNDLE => few.max(1),
            many => many / BUNDLE * BUNDLE,
        };
        let count = count.min(channels.div_ceil(machine.pool.threads()).next_multiple_of(BUNDLE));
        let (count, simd) = (count.min(channels), machine.simd);
        let (planes, runs) = (Planes::new(machine, axes, [count, each])?, channels.div_ceil(count));
        let all = (x.len() / (channels * input) * runs, cost.saturating_mul(taps));
        for_products(machine, all, &|machine, indices| {
            ensure_room(count * (input + each * output), 4)?;
            let (mut wide, mut sums) = (vec![0.0; count * input], vec![0.0; count * each * output]);
            for (image, first) in indices.map(|index| (index / runs, index % runs * count)) {
                let (start, count) = (image * channels + first, count.min(channels - first));
                let (x, wide) = (&x[start * input..][..count * input], &mut wide[..count * input]);
                dequantize_bytes(simd, x, (1.0, steps), wide);
                // SAFETY: each plane is finished once.
                let finish = |plane: usize, sums: &mut [f32]| unsafe {
                    self.write(
                        machine,
                        results,
                        [first * each + plane, start * each + plane],
                        sums,
                    );
                };
                let fold = Fold::Weighted { filters: &filters[first * each * taps..], each };
                planes.fold(machine, fold, wide, &finish, &mut sums[..count * each * output]);
            }
            Ok(())
        })
    }

    /// # Safety
    /// Nothing else reaches this plane of the output.
    unsafe fn write(
        &self,
        machine: &Machine,
        results: &Results,
        [filter, plane]: [usize; 2],
        sums: &[f32],
    ) {
        let (bias, size) = ([self.bias.map_or(0, |bias| bias[filter]); RUN], sums.len());
        match results {
            Results::Sums(y) => {
                // SAFETY: the caller's promise.
                let y = unsafe { y.slice(plane * size, size) };
                with_runs!(machine.simd, R => {
                    map_runs([sums; 2], y, #[inline(always)] |sums, _| R::load(sums).integers());
                });
            }
            Results::Bytes(y, requantizer) => {
                // SAFETY: the caller's promise.
                let y = unsafe { y.slice(plane * size, size) };
                let (factor, steps) = (requantizer.factors[filter], requantizer.steps);
                with_runs!(machine.simd, R => {
                    let factor = R::load(&[factor; RUN]);
                    map_runs([sums; 2], y, #[inline(always)] |sums, _| {
                        R::of_sums(&R::load(sums).integers(), &bias).mul(factor).bytes(steps)
                    });
                });
            }
        }
    }
}
