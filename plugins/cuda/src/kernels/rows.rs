//! Ops that normalise rows, in one launch: the softmaxes, and layer and RMS normalisation.

use plugbay_api::{DType, Result};

use super::job::{Job, WARP, div_ceil};
use super::view::PACK_BYTES;
use super::{Kernels, Spec};
use crate::modules::catalog::{FLOATS, File};
use crate::modules::parameters::{BLOCK, HELD_IN_PACKS, HELD_SINGLY, LARGEST_BLOCK, Rows};

/// How many loads a thread should have in flight to keep the memory busy.
const LOADS: i64 = 4;

pub fn register(kernels: &mut Kernels) -> Result<()> {
    for (op, logarithm) in [("Softmax", 0), ("LogSoftmax", 1)] {
        kernels.add(Spec::new(op, FLOATS).in_place(0), move |job| {
            let x = job.input(0)?;
            let [outer, n, inner] = x.sizes()?;
            let rows =
                Rows { x: x.address, rows: outer * inner, n, inner, logarithm, ..Rows::default() };
            launch(job, File::Softmax, x.dtype, rows)
        })?;
    }
    for (op, is_centred) in [("LayerNormalization", 1), ("RMSNormalization", 0)] {
        kernels.add(Spec::new(op, FLOATS).in_place(0), move |job| {
            let x = job.input(0)?;
            let [rows, n] = x.sizes()?;
            let (scale, bias) = (job.input(1)?.address, job.optional_input(2)?.address);
            let epsilon = job.node.attribute("epsilon").float()? as f32;
            let rows = Rows {
                x: x.address,
                scale,
                bias,
                rows,
                n,
                inner: 1,
                epsilon,
                is_centred,
                ..Rows::default()
            };
            launch(job, File::LayerNorm, x.dtype, rows)
        })?;
    }
    Ok(())
}

fn launch(job: &Job, file: File, dtype: DType, mut parameters: Rows) -> Result<()> {
    parameters.y = job.output()?.address;
    let Rows { x, y, scale, bias, rows, n, inner, .. } = parameters;
    let (row_bytes, pack) = (n as u64 * dtype.size() as u64, PACK_BYTES / dtype.size() as i64);
    let is_aligned = |bits: u64| inner == 1 && bits.is_multiple_of(PACK_BYTES as u64);
    // The kernels for a row that fits in registers and for a longer one, and the least lanes.
    let (names, held, per_load, least) = if is_aligned(x | y | scale | bias | row_bytes) {
        (["rows_held_packs", "rows_packs"], HELD_IN_PACKS, pack, 1)
    } else if is_aligned(x ^ y) && n >= LOADS * pack {
        (["rows_held_ragged", "rows_ragged"], HELD_IN_PACKS, pack, pack)
    } else {
        (["rows_held", "rows"], HELD_SINGLY, 1, 1)
    };
    let lanes = if inner >= WARP && (n <= held || 8 * rows >= job.resident_threads()) {
        // Neighbouring threads take neighbouring rows, whose elements are neighbours too.
        1
    } else {
        // Up to a warp, which sums without shared memory. More only so that the row fits.
        let wanted = div_ceil(n, LOADS * per_load).clamp(least, WARP);
        (wanted.max(div_ceil(n, held)).min(LARGEST_BLOCK) as u32).next_power_of_two()
    };
    parameters.lanes = lanes;
    let name = names[usize::from(n > i64::from(lanes) * held)];
    job.launch((file.of(dtype), name), rows * i64::from(lanes), lanes.max(BLOCK / 2), &parameters)
}
