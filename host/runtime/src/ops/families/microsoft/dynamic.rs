//! The products of dynamic quantisation, and attention that starts with one. Each is written as ONNX's quantiser would write it, which the
//! planner fuses where the device can take it whole.

use super::super::heads::{count, expect_rank, per_head};
use super::super::quantization::check_dtype;
use super::attention::projected;
use super::*;
use crate::ops::builtin;

pub(super) fn ops() -> Vec<Definition> {
    let maybe = |name: &str| data(name).optional();
    let dynamic = [data("A"), data("B"), data("b_scale"), maybe("b_zero_point"), maybe("bias")];
    let given = [
        &["A", "B", "a_scale", "b_scale"].map(data)[..],
        &["a_zero_point", "b_zero_point", "bias"].map(maybe),
    ];
    let attention = [
        &["input", "weight", "bias", "input_scale", "weight_scale"].map(data)[..],
        &["mask_index", "input_zero_point", "weight_zero_point", "past"].map(maybe),
    ];
    vec![
        Definition::composite("com.microsoft.QAttention", attention.concat(), quantized_attention)
            .outputs(2)
            .with("num_heads", Presence::Required, 0)
            .attribute("unidirectional", 0)
            .attribute("scale", 0.0)
            .attribute("mask_filter_value", -10000.0)
            .attribute("do_rotary", 0)
            .attribute("past_present_share_buffer", 0)
            .complete(|op| as_attention(op).map(drop)),
        Definition::composite("com.microsoft.DynamicQuantizeMatMul", dynamic, quantized_first),
        Definition::composite(
            "com.microsoft.MatMulIntegerToFloat",
            given.concat(),
            |b, op, inputs| gives(product(b, op, inputs, [0, 1, 2, 3, 4, 5, 6])),
        ),
    ]
}

/// Attention with the same attributes and outputs, which refuses those that are not honoured.
fn as_attention(op: &Op) -> Result<Op> {
    let attributes = op.named_attributes().map(|(name, value)| (name, value.clone()));
    Op::new(builtin("com.microsoft.Attention"), &attributes.collect::<Vec<_>>(), op.outputs)
}

fn quantized_attention(
    b: &mut Builder<'_>,
    op: &Op,
    inputs: &[Option<Value>],
) -> Result<Option<Values>> {
    b.inspect(op, inputs, |site| {
        let heads = count(op, "num_heads")? as i64;
        expect_rank(site, &[0], 3).and_then(|()| expect_rank(site, &[1], 2))?;
        let width = per_head(site.input(1).shape[1], 3 * heads)
            .map_err(|error| error.context("Q, K and V"))?;
        site.expect_shape(8, &[2, site.input(0).shape[0], heads, UNKNOWN, width])
    })?;
    let packed = product(b, op, inputs, [0, 1, 3, 4, 6, 7, 2])?;
    let rest = [None, None, None, optional(inputs, 5), optional(inputs, 8)];
    projected(b, &as_attention(op)?, packed, &rest)
}

fn quantized_first(
    b: &mut Builder<'_>,
    op: &Op,
    inputs: &[Option<Value>],
) -> Result<Option<Values>> {
    check_dtype("A", b.dtype(required::<1>(inputs)[0])?, &[DType::F32])?;
    let quantized =
        b.apply(Op::new::<&str>(builtin("DynamicQuantizeLinear"), &[], 3)?, &inputs[..1])?;
    let mut inputs = inputs.to_vec();
    inputs.resize(5, None);
    inputs.extend(quantized.into_iter().map(Some));
    gives(product(b, op, &inputs, [5, 1, 6, 2, 7, 3, 4]))
}

/// `places` are those of A, B, their scales, their zero points and the bias. The result has the scales' dtype.
fn product(
    b: &mut Builder<'_>,
    op: &Op,
    inputs: &[Option<Value>],
    places: [usize; 7],
) -> Result<Value> {
    let given = places.map(|at| optional(inputs, at));
    let name =
        |which: usize| op.definition.inputs.get(places[which]).map_or("A's coding", |it| &it.name);
    let [left, right, left_scale, right_scale] = required(&given);
    let dtype = b.dtype(left_scale)?;
    check_dtype(name(2), dtype, &[DType::F32, DType::F16])?;
    let left_scale = b.only_element(name(2), left_scale)?;
    let left_zero = given[4].map(|zero| b.only_element(name(4), zero)).transpose()?;
    let integer = Op::new::<&str>(builtin("MatMulInteger"), &[], 1)?;
    let sums = b.apply(integer, &[Some(left), Some(right), left_zero, given[5]])?[0];
    // A scale is for all the columns or for each, of every matrix of B or of each.
    let (sizes, rank) = (b.ty(right)?.shape.clone(), b.rank_of(right)?);
    let columns = if rank > 1 { sizes[rank - 1] } else { 1 };
    for (which, value) in [3, 6].into_iter().filter_map(|which| Some((which, given[which]?))) {
        check_dtype(name(which), b.dtype(value)?, &[dtype])?;
        let is = |own: i64, wanted| shape::unify(own, wanted).is_some();
        let fits = match (which, &b.ty(value)?.shape[..]) {
            (3, [] | [1]) => true,
            (_, &[own]) => is(own, columns),
            (3, &[ref batch @ .., 1 | UNKNOWN, own]) if batch.len() + 2 == rank => {
                is(own, columns) && batch.iter().zip(&sizes).all(|(&own, &size)| is(own, size))
            }
            _ => false,
        };
        if !fits {
            let (name, ty, sizes) = (name(which), b.ty(value)?, Shown(&sizes));
            return Err(Error::invalid(format!(
                "{name} is {ty}, but needs a value for each column of {sizes}"
            )));
        }
    }
    let mut unit = formula!(b, Mul({ b.single(left_scale)? }, { b.single(right_scale)? }))?;
    if b.rank_of(sums)? == 0 {
        unit = b.only_element(name(3), unit)?;
    } else if b.rank_of(left)? == 1 && b.rank_of(unit)? > 1 {
        unit = formula!(b, Squeeze(unit, { b.ints([-2]) }))?;
    }
    let mut y = formula!(b, Mul({ b.cast(sums, DType::F32)? }, unit))?;
    if let Some(bias) = given[6] {
        y = formula!(b, Add(y, { b.single(bias)? }))?;
    }
    b.cast(y, dtype)
}
