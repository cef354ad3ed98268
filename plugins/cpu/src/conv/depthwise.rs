//! Convolution in which each filter reads one channel.

use plugbay_api::Result;

use super::Convolution;
use crate::machine::Machine;
use crate::window::{Staging, Sweep};
use crate::workspace::with_workspace;

pub fn convolve(machine: &Machine, convolution: &Convolution, y: &mut [f32]) -> Result<()> {
    let Convolution { filters, groups, x, w, .. } = *convolution;
    let (simd, staging) = (machine.simd, Staging::new(&convolution.axes)?);
    let (size, taps) = (staging.output, staging.taps.len());
    let cost = y.len().saturating_mul(taps);
    staging.ensure_room(machine.tasks_at_once(y.len() / (filters * size), cost))?;
    let sweep = Sweep::new(simd, &staging);
    machine.for_rows(y, filters * size, cost, &|first, y| {
        with_workspace(staging.staged, |staged| {
            staged.fill(0.0);
            for (own, channel) in (first..first + y.len() / (filters * size)).enumerate() {
                staging.stage(simd, &x[channel * staging.input..], 0.0, staged);
                for filter in 0..filters {
                    let y = &mut y[(own * filters + filter) * size..];
                    sweep.weighted_sum(
                        staged,
                        &w[(channel % groups * filters + filter) * taps..],
                        y,
                    );
                    let plane = channel * filters + filter;
                    convolution.finish(simd, plane, plane * size, &mut y[..size]);
                }
            }
        });
    });
    Ok(())
}
