//! RotaryEmbedding, in one launch that follows strides.

use plugbay_api::Result;

use super::job::Job;
use super::{Kernels, Spec};
use crate::modules::catalog::{FLOATS, File};
use crate::modules::parameters::Rotate;

pub fn register(kernels: &mut Kernels) -> Result<()> {
    kernels.add(Spec::new("RotaryEmbedding", FLOATS).strided(), rotate)
}

fn rotate(job: &Job) -> Result<()> {
    let (x, cos, sin, y) = (job.input(0)?, job.input(1)?, job.input(2)?, job.output()?);
    let ([batch, heads, positions, width], [.., pairs]) = (y.sizes()?, cos.sizes::<3>()?);
    let parameters = Rotate {
        x: x.address,
        cos: cos.address,
        sin: sin.address,
        y: y.address,
        x_strides: [0, 1, 2, 3].map(|axis| x.step(axis)),
        cos_strides: [0, 1, 2].map(|axis| cos.step(axis)),
        sin_strides: [0, 1, 2].map(|axis| sin.step(axis)),
        rows: batch * heads * positions,
        heads,
        positions,
        width,
        pairs,
        is_interleaved: job.flag("interleaved")?,
    };
    let pack = y.pack();
    let is_packed = (pairs | width) % pack == 0
        && [x, cos, sin, y].iter().all(|view| view.has_aligned_rows(pack));
    let (name, count) = if is_packed { ("rotate_packs", pack) } else { ("rotate", 1) };
    let items = parameters.rows * (width - pairs) / count;
    job.launch_loop((File::Rotary.of(y.dtype), name), items, &parameters)
}
