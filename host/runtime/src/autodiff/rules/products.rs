//! Gradients of the ops that take most of a transformer's time: MatMul and LayerNormalization.

use super::Keeps::{Inputs, Others};
use super::*;
use crate::DType;
use crate::tensor::shape::{self, UNKNOWN};

pub(super) fn find(name: &str, op: &Op, inputs: &[Option<&Tensor>]) -> Option<Rule> {
    match name {
        "MatMul" => rule(Others, matmul),
        "LayerNormalization" if op.outputs == 1 && inputs.len() > 1 => rule(Inputs, layer_norm),
        _ => None,
    }
}

fn matmul(s: &TapedOp<'_>, index: usize) -> Result<Tensor> {
    // A vector is a matrix of one row on the left, and of one column on the right.
    let (mut g, mut other) = (s.g().clone(), s.x(1 - index).clone());
    for (side, axis) in [(1, -1), (0, -2)] {
        if s.rank(side) == 1 {
            g = g.unsqueeze(axis)?;
            other = if side == index { other } else { other.unsqueeze(axis)? };
        }
    }
    let gradient = match index {
        0 => g.matmul(&other.transpose(-1, -2)?)?,
        // One product sums over the batch too, and takes no matrix for each of its entries.
        _ if s.rank(1) <= 2 => other.flatten(-1)?.transpose(0, 1)?.matmul(&g.flatten(-1)?)?,
        _ => other.transpose(-1, -2)?.matmul(&g)?,
    };
    let own = s.input(index).shape();
    if own.len() == 1 {
        return sum_to(gradient.squeeze(index as i64 - 2)?, own, None);
    }
    let unsure = own[..own.len() - 2].contains(&UNKNOWN) && s.rank(1 - index) > 2;
    sum_to(gradient, own, unsure.then(|| s.sizes(index)).transpose()?)
}

/// The statistics are computed again, which lets the way forward be one kernel.
fn layer_norm(s: &TapedOp<'_>, index: usize) -> Result<Tensor> {
    if index == 2 {
        return s.unbroadcast(s.g().clone(), 2);
    }
    let (dtype, rank) = (s.g().dtype(), s.rank(0));
    let wide = |tensor: &Tensor| tensor.cast(if dtype.size() < 4 { DType::F32 } else { dtype });
    let axes: Vec<_> = (shape::axis(s.op.int("axis"), rank)? as i64..rank as i64).collect();
    let mean = |tensor: &Tensor| tensor.mean(&axes, true);
    let (x, g) = (wide(s.x(0))?, wide(s.g())?);
    let centred = (&x - mean(&x))?;
    let deviation = (mean(&(&centred * &centred)?)? + s.op.float("epsilon"))?.sqrt()?;
    let normalized = (centred / &deviation)?;
    if index == 1 {
        return s.unbroadcast((g * normalized)?, 1)?.cast(dtype);
    }
    let scaled = (g * wide(s.x(1)))?;
    let along = (&normalized * mean(&(&scaled * &normalized)?))?;
    ((&scaled - mean(&scaled) - along) / deviation)?.cast(dtype)
}
