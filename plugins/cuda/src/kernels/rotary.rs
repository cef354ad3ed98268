//! RotaryEmbedding, in one launch that follows strides.

use plugbay_api::Result;

use super::job::Job;
use super::view::{PACK_BYTES, dense_strides};
use super::{Kernels, Spec};
use crate::modules::catalog::{FLOATS, File};
use crate::modules::parameters::Rotate;

const MANY_ROWS: i64 = 1 << 15;

pub fn register(kernels: &mut Kernels) -> Result<()> {
    kernels.add(Spec::new("RotaryEmbedding", FLOATS).strided(), rotate)
}

fn rotate(job: &Job) -> Result<()> {
    let (x, cos, sin, y) = (job.input(0)?, job.input(1)?, job.input(2)?, job.output()?);
    let ([batch, heads, positions, width], [.., pairs]) = (y.sizes()?, cos.sizes::<3>()?);
    // An export's tables are transposed. Over many rows, a copy of them costs less than packs save.
    let (rows, pack, dense) = (batch * heads * positions, y.pack(), dense_strides(cos.shape));
    let [cos, sin] = match rows >= MANY_ROWS && heads > 1 {
        true => [cos.arranged(job, &dense, PACK_BYTES)?, sin.arranged(job, &dense, PACK_BYTES)?],
        false => [cos, sin],
    };
    let parameters = Rotate {
        x: x.address,
        cos: cos.address,
        sin: sin.address,
        y: y.address,
        x_strides: [0, 1, 2, 3].map(|axis| x.step(axis)),
        cos_strides: [0, 1, 2].map(|axis| cos.step(axis)),
        sin_strides: [0, 1, 2].map(|axis| sin.step(axis)),
        rows,
        heads,
        positions,
        width,
        pairs,
        is_interleaved: job.flag("interleaved")?,
    };
    let is_packed = (pairs | width) % pack == 0
        && [x, cos, sin, y].iter().all(|view| view.has_aligned_rows(pack));
    let (name, count) = if is_packed { ("rotate_packs", pack) } else { ("rotate", 1) };
    let items = parameters.rows * (width - pairs) / count;
    job.launch_loop((File::Rotary.of(y.dtype), name), items, &parameters)
}
