//! Gives a convolution to cuDNN, with its operands as that needs them.

use plugbay_api::Result;

use super::Layer;
use super::weights::Order;
use crate::kernels::job::Job;
use crate::kernels::map;
use crate::kernels::view::{PACK_BYTES, View, channels_last_strides, dense_strides};
use crate::modules::parameters::{ACTIVATION_RELU, Convolve};
use crate::nvidia::cudnn::{Addresses, Problem};

/// Gives the address of the weights, which it may first have to copy.
pub type Weights<'a> = &'a dyn Fn() -> Result<u64>;

/// Queues the layer, if cuDNN takes it. It is contiguous, unless the weights come with their order.
pub fn convolve(job: &Job, layer: &Layer, channels_last: Option<(Order, Weights)>) -> Result<bool> {
    let Layer { x, weights, bias, residual, y, parameters } = *layer;
    let Convolve { window, filters, group_channels, activation, .. } = parameters;
    let strides_of = if channels_last.is_some() { channels_last_strides } else { dense_strides };
    let order = channels_last.map_or(Order::ChannelsLast, |(order, _)| order);
    let shape =
        |first, second, [depth, height, width]: [i64; 3]| [first, second, depth, height, width];
    let (has_residual, has_relu) = (residual.address != 0, activation == ACTIVATION_RELU);
    let problem = Problem {
        dtype: y.dtype,
        rank: y.shape.len().max(4),
        x: shape(x.shape[0], order.channels(x.shape[1]), window.input),
        w: shape(filters, order.channels(group_channels), window.taps),
        y: shape(y.shape[0], filters, window.output),
        stride: window.stride,
        dilation: window.dilation,
        before: window.before,
        after: window.after,
        is_channels_last: channels_last.is_some(),
        allows_tf32: job.gpu.tf32,
        has_bias: bias.address != 0 || has_residual || has_relu,
        has_residual,
        has_relu,
    };
    // Many engines index in 32 bits.
    let fits = |count: i64| (1..=i32::MAX.into()).contains(&count);
    let steps = [window.before, window.after, window.stride, window.dilation];
    let is_taken =
        [problem.x, problem.w, problem.y].iter().all(|sizes| fits(sizes.iter().product()))
            && steps.as_flattened().iter().all(|&step| step == 0 || fits(step))
            && !layer.has_gelu()
            && y.lies_as(&strides_of(y.shape), PACK_BYTES);
    let Some(cudnn) = job.gpu.cudnn().filter(|_| is_taken) else { return Ok(false) };
    let Some(size) = cudnn.workspace(&job.current, &problem)? else { return Ok(false) };

    let arranged =
        |view: View| Ok(view.arranged(job, &strides_of(view.shape), PACK_BYTES)?.address);
    let (x, w): (Result<u64>, _) = match channels_last {
        Some((order, weights)) => (order.arrange(job, x, None), weights()),
        None => (arranged(x), arranged(weights)),
    };
    let bias = match bias.address {
        0 if problem.has_bias => map::zeros(job, filters * y.width())?,
        _ => bias.arranged(job, &[1], PACK_BYTES)?.address,
    };
    let residual = if has_residual { arranged(residual)? } else { 0 };
    let workspace = if size == 0 { 0 } else { job.scratch(size + 256)?.next_multiple_of(256) };
    let at = Addresses { x: x?, w: w?, bias, residual, y: y.address };
    // SAFETY: these are the call's arguments and its scratch, which last until the work is done.
    unsafe { cudnn.convolve(&job.current, job.stream, &problem, &at, (workspace, size)) }
}
