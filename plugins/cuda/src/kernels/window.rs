//! The window that pooling and convolution slide over up to three spatial axes, and pooling itself.

use plugbay_api::kernel::Node;
use plugbay_api::{Error, Result};

use super::job::{Job, View};
use super::{Kernels, Spec};
use crate::device::Gpu;
use crate::modules::catalog::{FLOATS, File};
use crate::modules::parameters::{Pool, Window};

pub fn register(kernels: &mut Kernels) -> Result<()> {
    kernels.add(spec("MaxPool"), |job| pool(job, "MaxPool", 0))?;
    kernels.add(spec("AveragePool"), |job| pool(job, "AveragePool", job.flag("count_include_pad")?))
}

pub fn spec(op: &str) -> Spec {
    Spec::new(op, FLOATS).supports(|node: &Node<Gpu>| match node.input(0)?.shape().len() {
        ..=5 => Ok(()),
        _ => Err(Error::unimplemented("it takes at most three spatial axes")),
    })
}

/// The window from `x` to `y`. The input with the index `pads` has them.
pub fn window(job: &Job, x: &View, y: &View, taps: &[i64], pads: usize) -> Result<Window> {
    // Missing axes come first, and change nothing.
    let three = |values: &[i64], missing: i64| {
        let mut all = [missing; 3];
        all[3 - values.len()..].copy_from_slice(values);
        all
    };
    let (before, after) = job.call.input(pads)?.values::<i64>()?.split_at(taps.len());
    Ok(Window {
        input: three(&x.shape[2..], 1),
        output: three(&y.shape[2..], 1),
        taps: three(taps, 1),
        stride: three(job.call.attribute("strides").ints()?, 1),
        dilation: three(job.call.attribute("dilations").ints()?, 1),
        before: three(before, 0),
        after: three(after, 0),
        input_size: x.shape[2..].iter().product(),
        output_size: y.shape[2..].iter().product(),
        tap_count: taps.iter().product(),
    })
}

fn pool(job: &Job, name: &'static str, counts_padding: u32) -> Result<()> {
    let (x, y) = (job.input(0)?, job.output()?);
    let parameters = Pool {
        x: x.address,
        y: y.address,
        items: y.count(),
        window: window(job, &x, &y, job.call.attribute("kernel_shape").ints()?, 1)?,
        counts_padding,
    };
    job.launch_loop((File::Window.of(x.dtype), name), y.count(), &parameters)
}
