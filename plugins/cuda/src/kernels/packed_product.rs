//! `plugbay.PackedMatMul`. A few rows multiply the 4-bit codes as they lie. For more, the weights
//! are written out in full, some columns at a time, for cuBLASLt.

use plugbay_api::Result;

use super::job::{Grid, Job, div_ceil};
use super::view::{PACK_BYTES, View};
use super::{Kernels, Spec, matmul};
use crate::modules::catalog::{FLOATS, File};
use crate::modules::parameters::{ACTIVATION_NONE, BLOCK, PACKED_COLUMNS, PackedProduct};

/// The fused kernel reads the codes again for every 8 rows, which by then costs more than unpacking.
const MOST_ROWS: i64 = 48;
const MOST_SCRATCH: i64 = 256 << 20;

pub fn register(kernels: &mut Kernels) -> Result<()> {
    kernels.add_prepared(
        Spec::new("PackedMatMul", FLOATS).domain("plugbay"),
        |setup| Ok((1..4).all(|index| setup.optional_input(index).is_none_or(|it| it.has_data()))),
        |&has_constant_weights, call| multiply(&Job::new(call)?, has_constant_weights),
    )
}

fn multiply(job: &Job, has_constant_weights: bool) -> Result<()> {
    let (x, codes, scales, y) = (job.input(0)?, job.input(1)?, job.input(2)?, job.output()?);
    let (zeros, bias) = (job.optional_input(3)?, job.optional_input(4)?);
    let ([rows, k], [n, blocks]) = (x.sizes()?, scales.sizes()?);
    let (bits, block) =
        (job.node.attribute("bits").int()?, job.node.attribute("block_size").int()?);
    let whole = PackedProduct {
        x: x.address,
        weights: codes.address,
        scales: scales.address,
        zeros: zeros.address,
        bias: bias.address,
        y: y.address,
        rows,
        n,
        k,
        bits: bits as u32,
        block_shift: block.ilog2(),
        has_constant_weights: has_constant_weights.into(),
    };
    let is_fused = job.gpu.context.card.capability >= 80
        && rows <= MOST_ROWS
        && bits == 4
        && (32..=256).contains(&block)
        && (1..1 << 30).contains(&codes.count())
        && k % 8 == 0
        && (x.address | codes.address).is_multiple_of(PACK_BYTES as u64);
    if is_fused {
        let module =
            File::PackedProduct.specialized(y.dtype, &[block, (zeros.address != 0).into()]);
        let grid = Grid::new([div_ceil(n, PACKED_COLUMNS), div_ceil(rows, 8), 1], BLOCK.into());
        return job.launch_grid((module, "packed_product"), grid, &whole);
    }

    let pitch = blocks * block;
    let at_once = (MOST_SCRATCH / (pitch.max(1) * y.width()) / 8).max(1) * 8;
    (0..n).step_by(at_once as usize).try_for_each(|first| {
        job.reusing_scratch(|| {
            let columns = at_once.min(n - first);
            let address = job.scratch(columns * pitch * y.width())?;
            let part = |view: &View| view.after(first * (view.count() / n));
            let (weights, scales, zeros) = (part(&codes), part(&scales), part(&zeros));
            let unpack =
                PackedProduct { weights, scales, zeros, y: address, n: columns, k: pitch, ..whole };
            if pitch > 0 {
                job.launch_loop(
                    (File::Product.of(y.dtype), "dequantize"),
                    columns * pitch / 8,
                    &unpack,
                )?;
            }
            let weights =
                View { address, dtype: y.dtype, shape: &[k, columns], strides: &[1, pitch] };
            let y =
                View { address: y.after(first), shape: &[rows, columns], strides: &[n, 1], ..y };
            let bias = View { address: bias.after(first), shape: &[columns], strides: &[1], ..y };
            matmul::fused(job, [x, weights, y], [bias, View::ABSENT], ACTIVATION_NONE)
        })
    })
}
