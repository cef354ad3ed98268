//! Depthwise convolution of channels-last tensors, for which cuDNN has no fast engine with a bias.

use plugbay_api::Result;

use super::library::Weights;
use super::{Layer, direct};
use crate::kernels::job::{Job, div_ceil};
use crate::kernels::view::{PACK_BYTES, View, channels_last_strides};
use crate::modules::catalog::File;
use crate::modules::parameters::{BLOCK, Convolve, Divisor, RUN, Strips};

/// Queues the layer, if its channels are whole packs.
pub fn convolve(job: &Job, layer: &Layer, weights: Weights) -> Result<bool> {
    let Layer { x, bias, residual, y, parameters, .. } = *layer;
    let (window, [depth, height, width]) = (&parameters.window, parameters.window.output);
    let grid = [parameters.filters / y.pack(), div_ceil(width, RUN), height, depth];
    let items = y.shape[0] * grid.iter().product::<i64>();
    let fits = parameters.filters % y.pack() == 0
        && x.count() > 0
        && items.max(direct::reach(window)) <= i32::MAX.into()
        && !layer.has_gelu()
        && y.lies_as(&channels_last_strides(y.shape), PACK_BYTES);
    if !fits {
        return Ok(false);
    }
    let arranged = |view: View| match view.address {
        0 => Ok(0),
        _ => {
            view.arranged(job, &channels_last_strides(view.shape), PACK_BYTES).map(|it| it.address)
        }
    };
    let (bias, residual) = (bias.arranged(job, &[1], PACK_BYTES)?.address, arranged(residual)?);
    let strips = Strips {
        layer: Convolve { x: arranged(x)?, weights: weights()?, bias, residual, ..parameters },
        grid: grid.map(|size| Divisor::new(size as u32)),
        items: items as u32,
        ..Strips::default()
    };
    let name = match (window.taps[2], window.stride[2], window.dilation[2]) {
        (..=3 | 5, 1, 1) => "taps3_by1",
        (_, 1, 1) => "taps4_by1",
        (_, 2, 1) => "taps3_by2",
        _ => "any_steps",
    };
    job.launch((File::Depthwise.of(y.dtype), name), items, BLOCK, &strips).map(|()| true)
}
