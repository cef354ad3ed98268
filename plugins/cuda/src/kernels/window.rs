//! The window that pooling and convolution slide over up to three spatial axes, and pooling itself.

use plugbay_api::kernel::Node;
use plugbay_api::{Error, Result};

use super::job::Job;
use super::view::{PACK_BYTES, View, channels_last_strides, dense_strides};
use super::{Kernels, Spec};
use crate::device::Gpu;
use crate::modules::catalog::{FLOATS, File};
use crate::modules::parameters::{Pool, Window};

pub fn register(kernels: &mut Kernels) -> Result<()> {
    let spec = |op| Spec::new(op, FLOATS).channels_last().supports(takes);
    kernels.add(spec("MaxPool"), |job| pool(job, ["MaxPool", "MaxPool_in_packs"], 0))?;
    kernels.add(spec("AveragePool"), |job| {
        pool(job, ["AveragePool", "AveragePool_in_packs"], job.flag("count_include_pad")?)
    })
}

pub fn takes(node: &Node<Gpu>) -> Result<()> {
    match node.input(0)?.shape().len() {
        ..=5 => Ok(()),
        _ => Err(Error::unimplemented("it takes at most three spatial axes")),
    }
}

/// The window from `x` to `y`. The input with the index `pads` has them.
pub fn window(job: &Job, x: &View, y: &View, taps: &[i64], pads: usize) -> Result<Window> {
    // Missing axes come first, and change nothing.
    let three = |values: &[i64], missing: i64| {
        let mut all = [missing; 3];
        all[3 - values.len()..].copy_from_slice(values);
        all
    };
    let (before, after) = job.node.input(pads)?.values::<i64>()?.split_at(taps.len());
    Ok(Window {
        input: three(&x.shape[2..], 1),
        output: three(&y.shape[2..], 1),
        taps: three(taps, 1),
        stride: three(job.node.attribute("strides").ints()?, 1),
        dilation: three(job.node.attribute("dilations").ints()?, 1),
        before: three(before, 0),
        after: three(after, 0),
        input_size: x.shape[2..].iter().product(),
        output_size: y.shape[2..].iter().product(),
        tap_count: taps.iter().product(),
    })
}

fn pool(job: &Job, names: [&'static str; 2], counts_padding: u32) -> Result<()> {
    let (x, y) = (job.input(0)?, job.output()?);
    // An output with one position lies in both orders, and the input then decides.
    let is_channels_last = !y.lies_as(&dense_strides(y.shape), 1)
        || (y.lies_as(&channels_last_strides(y.shape), 1) && x.step(1) == 1);
    let (inner, strides) = match is_channels_last {
        true => (y.shape[1], channels_last_strides(x.shape)),
        false => (1, dense_strides(x.shape)),
    };
    let x = x.arranged(job, &strides, 1)?;
    let parameters = Pool {
        x: x.address,
        y: y.address,
        items: y.count(),
        inner,
        window: window(job, &x, &y, job.node.attribute("kernel_shape").ints()?, 1)?,
        counts_padding,
    };
    let is_packed =
        inner % y.pack() == 0 && (x.address | y.address).is_multiple_of(PACK_BYTES as u64);
    let (name, count) = if is_packed { (names[1], y.pack()) } else { (names[0], 1) };
    job.launch_loop((File::Window.of(x.dtype), name), y.count() / count, &parameters)
}
