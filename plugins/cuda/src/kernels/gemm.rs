//! One strided batch of matrix products: on cuBLASLt where it can go, and else on the plugin's own
//! kernel. Matrices here are row-major, so cuBLASLt is asked for Yᵀ = Bᵀ · Aᵀ.

use std::sync::atomic::Ordering;

use plugbay_api::{DType, Error, Level, Result};

use super::job::{Job, View};
use super::map::Operands;
use crate::modules::catalog::File;
use crate::modules::parameters::{self, Multiply};
use crate::nvidia::blas::{Addresses, MOST_MATRICES, Problem, Storage};

/// How cuBLASLt can read the transpose of `rows × columns` matrices in place, if it can. The
/// strides are of the batch, the rows and the columns.
pub fn storage(rows: i64, columns: i64, [batch_stride, down, across]: [i64; 3]) -> Option<Storage> {
    // An axis of size 1 may have any stride.
    let lying = |length: i64, step: i64, count: i64, apart: i64, transposed| {
        let leading = if count == 1 { length } else { apart };
        let is_dense = (step == 1 || length == 1) && leading >= length && batch_stride >= 0;
        (is_dense && leading.max(count) <= i32::MAX.into()).then_some(Storage {
            rows: length,
            columns: count,
            leading,
            batch_stride,
            transposed,
        })
    };
    lying(columns, across, rows, down, false).or_else(|| lying(rows, down, columns, across, true))
}

/// Queues `y = a · b + bias + residual`, on inputs of this dtype. The rows of `y` have no gaps.
pub fn multiply(job: &Job, dtype: DType, whole: &Multiply) -> Result<()> {
    let output = if whole.is_wide != 0 { DType::F32 } else { dtype };
    for first in (0..whole.batch).step_by(MOST_MATRICES as usize) {
        let advance = |address, stride: i64, dtype| {
            View { address, dtype, ..View::ABSENT }.after(first * stride)
        };
        let part = Multiply {
            a: advance(whole.a, whole.a_strides[0], dtype),
            b: advance(whole.b, whole.b_strides[0], dtype),
            residual: advance(whole.residual, whole.y_stride, dtype),
            y: advance(whole.y, whole.y_stride, output),
            batch: MOST_MATRICES.min(whole.batch - first),
            ..*whole
        };
        let suits_blas = dtype.is_float() && part.k > 0;
        if suits_blas && on_blas(job, dtype, output, &part)? {
            continue;
        }
        let Multiply { batch, m, k, n, .. } = part;
        if suits_blas && !job.gpu.warned_of_slow_product.swap(true, Ordering::Relaxed) {
            let message = format!(
                "cuBLASLt has no algorithm for a {dtype} product of {m}×{k} by {k}×{n}, so it and \
                 any like it run on a much slower kernel"
            );
            job.call.host().log(Level::Warning, &message);
        }
        job.launch_loop((File::Product.of(dtype), "multiply"), batch * m * n, &part)?;
    }
    Ok(())
}

fn on_blas(job: &Job, input: DType, output: DType, product: &Multiply) -> Result<bool> {
    let &Multiply { a, b, bias, residual, y, batch, m, k, n, .. } = product;
    let lying = |rows, columns, [between, down, across]: [i64; 3]| {
        storage(rows, columns, [if batch > 1 { between } else { 0 }, down, across])
    };
    let (Some(left), Some(right), Some(result)) = (
        lying(m, k, product.a_strides),
        lying(k, n, product.b_strides),
        lying(m, n, [product.y_stride, n, 1]),
    ) else {
        return Ok(false);
    };
    let problem = Problem { input, output, batch, a: right, b: left, d: result };
    job.blas(&problem, Addresses { a: b, b: a, c: residual, d: y, bias })
}

/// The `ACTIVATION_` constant for a fused op's attribute.
pub fn activation(job: &Job) -> Result<u32> {
    match job.call.attribute("activation").string()? {
        b"none" => Ok(parameters::ACTIVATION_NONE),
        b"relu" => Ok(parameters::ACTIVATION_RELU),
        b"gelu" => Ok(parameters::ACTIVATION_GELU),
        b"gelu_tanh" => Ok(parameters::ACTIVATION_GELU_TANH),
        other => Err(Error::invalid(format!(
            "{:?} is not an activation",
            String::from_utf8_lossy(other)
        ))),
    }
}

/// Queues `y = activation(sums + bias + residual)`, for views in that order. The sums are float32.
pub fn finish(job: &Job, views: [View; 4], activation: u32) -> Result<()> {
    let mut operands = Operands::new(&views);
    operands.mode = activation;
    operands.launch(job, (File::Product.of(views[0].dtype), "finish"))
}
