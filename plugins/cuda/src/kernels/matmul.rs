//! MatMul and FusedMatMul. Transposed, padded and broadcast operands are read where they lie.

use std::array::from_fn;

use plugbay_api::kernel::Node;
use plugbay_api::{DType, Error, Result};

use super::job::Job;
use super::map::{Axis, Operands, collapse};
use super::view::{PACK_BYTES, Strides, View, dense_strides};
use super::{Kernels, Spec, gemm};
use crate::device::Gpu;
use crate::modules::catalog::{FLOATS, File, NUMBERS};
use crate::modules::parameters::{ACTIVATION_NONE, ACTIVATION_RELU, Multiply, OPERANDS};

/// cuBLASLt takes one stride for a batch. Operands whose batch has several are multiplied in up to
/// this many calls. Beyond that, copying them takes fewer launches.
const MOST_CALLS: i64 = 4;

pub fn register(kernels: &mut Kernels) -> Result<()> {
    kernels.add(Spec::new("MatMul", NUMBERS).strided(), |job| {
        product(job, [job.input(0)?, job.input(1)?, job.output()?], 0, 0)
    })?;
    let spec = Spec::new("FusedMatMul", FLOATS).domain("plugbay").strided();
    kernels.add(spec.supports(can_activate), |job| {
        let addends = [job.optional_input(2)?, job.optional_input(3)?];
        fused(job, [job.input(0)?, job.input(1)?, job.output()?], addends, gemm::activation(job)?)
    })
}

/// The form applies GELU to a sum that has not been rounded. Writing that out in float32 costs more
/// than the two ops that it stands for.
fn can_activate(node: &Node<Gpu>) -> Result<()> {
    match node.attribute("activation").string()? {
        b"gelu" | b"gelu_tanh" if node.input(0)?.dtype() != DType::F32 => {
            Err(Error::unimplemented("GELU is faster as a kernel of its own, in 16 bits"))
        }
        _ => Ok(()),
    }
}

/// A batch of matrices' sizes, and strides with the batch's as 0.
fn matrix(view: &View) -> ([i64; 2], [i64; 3]) {
    let rows = view.shape.len() - 2;
    let stride = |axis| *view.strides.get(axis).unwrap_or(&0);
    ([view.shape[rows], view.shape[rows + 1]], [0, stride(rows), stride(rows + 1)])
}

/// Strides with no gaps that keep a transposed matrix so, as that copy moves whole packs.
fn compact_strides(view: &View) -> Strides {
    let (([rows, _], [_, down, _]), mut strides) = (matrix(view), dense_strides(view.shape));
    if let [.., new_down, new_across] = &mut strides[..]
        && down == 1
    {
        (*new_down, *new_across) = (1, rows);
    }
    strides
}

/// Queues `y = a · b`, whose dtype is theirs or float32. The elements of its rows are neighbours.
pub fn product(job: &Job, [a, b, y]: [View; 3], bias: u64, residual: u64) -> Result<()> {
    let (a_strides, b_strides);
    let (mut a, mut b) = (a, b);
    let batch = &y.shape[..y.shape.len() - 2];
    let longest = |axes: &[Axis]| (0..axes.len()).max_by_key(|&index| axes[index].size);
    let axes = collapse(batch, &[y.strides, a.strides, b.strides]);
    let calls = longest(&axes).map_or(1, |index| batch.iter().product::<i64>() / axes[index].size);
    let needs_copy = |view: &View| {
        let (([rows, columns], strides), own) =
            (matrix(view), collapse(batch, &[y.strides, view.strides]));
        let is_unreadable = gemm::storage(rows, columns, strides).is_none()
            || own.iter().any(|axis| axis.strides[1] < 0);
        view.address != 0
            && ((is_unreadable && view.dtype.is_float()) || (calls > MOST_CALLS && own.len() > 1))
    };
    if needs_copy(&a) {
        a_strides = compact_strides(&a);
        a = a.gathered(job, &a_strides)?;
    }
    if needs_copy(&b) {
        b_strides = compact_strides(&b);
        b = b.gathered(job, &b_strides)?;
    }

    let (([m, k], mut a_strides), ([_, n], mut b_strides)) = (matrix(&a), matrix(&b));
    let mut axes = match k {
        0 => collapse(batch, &[y.strides]),
        _ => collapse(batch, &[y.strides, a.strides, b.strides]),
    };
    let Axis { size: batch, strides } =
        longest(&axes).map_or(Axis { size: 1, strides: [0; OPERANDS] }, |index| axes.remove(index));
    (a_strides[0], b_strides[0]) = (strides[1], strides[2]);
    for call in 0..axes.iter().map(|axis| axis.size).product() {
        let (mut rest, mut offsets) = (call, [0; OPERANDS]);
        for axis in &axes {
            offsets =
                from_fn(|operand| offsets[operand] + rest % axis.size * axis.strides[operand]);
            rest /= axis.size;
        }
        let parameters = Multiply {
            a: a.after(offsets[1]),
            b: b.after(offsets[2]),
            bias,
            residual,
            y: y.after(offsets[0]),
            batch,
            m,
            k,
            n,
            a_strides,
            b_strides,
            y_strides: [strides[0], matrix(&y).1[1]],
            is_wide: (y.dtype != a.dtype).into(),
        };
        gemm::multiply(job, a.dtype, &parameters)?;
    }
    Ok(())
}

/// cuBLASLt adds the bias and the residual. Its activations are not used: its GELU is the tanh
/// approximation, and its ReLU is not documented to keep a NaN.
pub fn fused(
    job: &Job,
    [a, b, y]: [View; 3],
    [bias, residual]: [View; 2],
    activation: u32,
) -> Result<()> {
    let ([m, n], errata) = (y.sizes()?, &job.gpu.blas.errata);
    // On bfloat16 that does not lie in whole packs, cuBLASLt rounds a sum before it adds the bias.
    let is_packed = |view: &View| {
        let steps = [0, 1].map(|axis| view.step(axis));
        view.address.is_multiple_of(PACK_BYTES as u64)
            && steps.contains(&1)
            && steps.iter().all(|&step| step == 1 || step % y.pack() == 0)
    };
    let rounds_twice = y.dtype == DType::BF16
        && (bias.address | residual.address) != 0
        && !((n | a.shape[1]) % y.pack() == 0
            && [a, b, y].iter().all(is_packed)
            && (residual.address == 0 || is_packed(&residual)));
    if rounds_twice || errata.spoils_addends(m, n, bias.address != 0, residual.address != 0) {
        let strides = [n, 1];
        let sums = job.scratch_like(View { dtype: DType::F32, strides: &strides, ..y })?;
        product(job, [a, b, sums], 0, 0)?;
        let bias = View { strides: &[0, *bias.strides.first().unwrap_or(&0)], ..bias };
        return gemm::finish(job, [y, sums, bias, residual], activation);
    }
    // No preference tells cuBLASLt the bias's alignment, and its kernels may read it in packs.
    let bias = bias.arranged(job, &[1], PACK_BYTES)?.address;
    product(job, [a, b, y], bias, residual.arranged(job, y.strides, 1)?.address)?;
    match activation {
        ACTIVATION_NONE => Ok(()),
        ACTIVATION_RELU => Operands::new(&[y, y]).launch(job, (File::Unary.of(y.dtype), "Relu")),
        _ => gemm::finish(job, [y, y, View::ABSENT, View::ABSENT], activation),
    }
}
