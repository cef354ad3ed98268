//! One strided batch of matrix products: on cuBLASLt where it can go, and else on the plugin's own
//! kernel. Matrices here are row-major, so cuBLASLt is asked for Yᵀ = Bᵀ · Aᵀ.

use std::sync::atomic::Ordering;

use plugbay_api::{DType, Error, Level, Result};

use super::job::Job;
use super::map::Operands;
use super::view::View;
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

/// Queues `y = a · b + bias + residual`, on inputs of this dtype.
pub fn multiply(job: &Job, dtype: DType, whole: &Multiply) -> Result<()> {
    let output = if whole.is_wide != 0 { DType::F32 } else { dtype };
    let is_spoilt = |problem| job.gpu.blas.errata.spoils_batch(&problem);
    let at_once =
        if problem(dtype, output, whole).is_some_and(is_spoilt) { 1 } else { MOST_MATRICES };
    for first in (0..whole.batch).step_by(at_once as usize) {
        let advance = |address, stride: i64, dtype| {
            View { address, dtype, ..View::ABSENT }.after(first * stride)
        };
        let part = Multiply {
            a: advance(whole.a, whole.a_strides[0], dtype),
            b: advance(whole.b, whole.b_strides[0], dtype),
            residual: advance(whole.residual, whole.y_strides[0], dtype),
            y: advance(whole.y, whole.y_strides[0], output),
            batch: at_once.min(whole.batch - first),
            ..*whole
        };
        let Multiply { a, b, bias, residual, y, batch, m, k, n, .. } = part;
        if let Some(problem) = problem(dtype, output, &part)
            && job.blas(&problem, Addresses { a: b, b: a, c: residual, d: y, bias })?
        {
            continue;
        }
        if dtype.is_float()
            && k > 0
            && !job.gpu.warned_of_slow_product.swap(true, Ordering::Relaxed)
        {
            let message = format!(
                "cuBLASLt has no algorithm for a {dtype} product of {m}×{k} by {k}×{n}, so it and \
                 any like it run on a much slower kernel"
            );
            job.node.host().log(Level::Warning, &message);
        }
        job.launch_loop((File::Product.of(dtype), "multiply"), batch * m * n, &part)?;
    }
    Ok(())
}

/// The product as cuBLASLt would be given it, if it is of a kind that cuBLASLt takes.
fn problem(input: DType, output: DType, product: &Multiply) -> Option<Problem> {
    let &Multiply { batch, m, k, n, y_strides, .. } = product;
    if !input.is_float() || k == 0 {
        return None;
    }
    let lying = |rows, columns, [between, down, across]: [i64; 3]| {
        storage(rows, columns, [if batch > 1 { between } else { 0 }, down, across])
    };
    let (a, b) = (lying(k, n, product.b_strides)?, lying(m, k, product.a_strides)?);
    Some(Problem { input, output, batch, a, b, d: lying(m, n, [y_strides[0], y_strides[1], 1])? })
}

/// The `ACTIVATION_` constant for a fused op's attribute.
pub fn activation(job: &Job) -> Result<u32> {
    match job.node.attribute("activation").string()? {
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
