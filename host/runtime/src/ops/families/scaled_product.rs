//! The forms that the planner makes of quantised arithmetic: a product of bytes that ends in floats,
//! and an elementwise op from bytes to bytes.

use super::integer_products::{check_lists, check_operand, list};
use super::matmul::{activate, arrange_fused, fused_shape, with_activation};
use super::quantization::{check_dtype, single};
use super::*;

const OPERATIONS: &[&str] = &["Add", "Sub", "Mul"];

pub(super) fn ops() -> Vec<Definition> {
    let product = "A [M, K] and B [K, N], each uint8 or int8; optional bias [N], optional residual [M, N], and scale [1] or \
                   [N], all fixed as float32; optional zero points of their tensors' dtypes, a scalar for A and [1] or [N] \
                   for B → activation(MatMulInteger's sum × scale + bias + residual), fixed as float32. The activation is \
                   as for FusedMatMul. K may be 0.";
    let binary = "A, B and Y, each uint8 or int8 and of one shape, with their scales and zero points in the order and \
                  the dtypes of QLinearMatMul's, all scalars → Y. It is what `operation`, which is `Add`, `Sub` or `Mul`, \
                  makes of the numbers that A and B stand for, divided by Y's scale, rounded to the nearest, plus Y's zero \
                  point, and saturated.";
    let inputs = [
        data("A"),
        data("B"),
        fixed("bias").optional(),
        fixed("residual").optional(),
        fixed("scale"),
        data("a_zero_point").optional(),
        data("b_zero_point").optional(),
    ];
    let action = Action::Kernel(Arrange::With(arrange_product), product);
    vec![
        with_activation(Definition::new("plugbay.ScaledMatMul", 1, inputs, infer_product, action))
            .fixed_output()
            .numerics(|_| Numerics::Opaque)
            .decompose(scaled_sums),
        Definition::new(
            "plugbay.QLinearBinary",
            1,
            integer_products::linear_inputs(["a", "b"]),
            infer_binary,
            Action::Kernel(Arrange::With(arrange_binary), binary),
        )
        .attribute("operation", "Add")
        .shown()
        .complete(|op| op.choice("operation", OPERATIONS).map(drop))
        .numerics(|_| Numerics::Opaque)
        .decompose(in_floats),
    ]
}

/// Checks that those of these inputs that are given are `float32`.
pub(super) fn check_singles(site: &Site<'_>, indices: &[usize]) -> Result<()> {
    let mut given = indices.iter().filter_map(|&at| Some((at, site.optional(at)?.dtype)));
    given.try_for_each(|(at, dtype)| {
        check_dtype(&site.op.definition.inputs[at].name, dtype, &[DType::F32])
    })
}

fn infer_product(site: &Site<'_>) -> Result<Types> {
    let shape = fused_shape(site)?;
    [[0, 5], [1, 6]].into_iter().try_for_each(|pair| check_operand(site, pair))?;
    check_singles(site, &[2, 3, 4])?;
    check_lists(site, &[5], 1).and_then(|()| check_lists(site, &[4, 6], site.input(1).shape[1]))?;
    Type::one(DType::F32, shape)
}

fn arrange_product(site: &Site<'_>, output: &[i64]) -> Result<Arrangement> {
    let mut arranged = arrange_fused(site, output)?;
    arranged.inputs.extend([list(site, 4), Feed::reshape(&[]), list(site, 6)]);
    Ok(arranged)
}

fn scaled_sums(b: &mut Builder<'_>, op: &Op, inputs: &[Option<Value>]) -> Result<Option<Values>> {
    let [left, right, scale] = required(&[inputs[0], inputs[1], inputs[4]]);
    let left_zero = optional(inputs, 5).map(|zero| single(b, zero)).transpose()?;
    let product = Op::new::<&str>(crate::ops::builtin("MatMulInteger"), &[], 1)?;
    let sums = b.apply(product, &[Some(left), Some(right), left_zero, optional(inputs, 6)])?[0];
    let y = formula!(b, Mul({ b.cast(sums, DType::F32)? }, scale))?;
    let y = inputs[2..4].iter().flatten().try_fold(y, |y, &term| b.call("Add", &[y, term]))?;
    gives(activate(b, op, y))
}

fn infer_binary(site: &Site<'_>) -> Result<Types> {
    [[0, 2], [3, 5], [7, 7]].into_iter().try_for_each(|pair| check_operand(site, pair))?;
    check_singles(site, &[1, 4, 6]).and_then(|()| check_lists(site, &[1, 2, 4, 5, 6, 7], 1))?;
    Type::one(site.input(7).dtype, shape::broadcast(site.input(0).shape, site.input(3).shape)?)
}

fn arrange_binary(_: &Site<'_>, output: &[i64]) -> Result<Arrangement> {
    let feed = |index| match index {
        0 | 3 => Feed::broadcast(output.into(), output),
        _ => Feed::reshape(&[]),
    };
    arrangement((0..8).map(feed), output)
}

fn in_floats(b: &mut Builder<'_>, op: &Op, inputs: &[Option<Value>]) -> Result<Option<Values>> {
    let mut given = required::<8>(inputs);
    for index in [1, 2, 4, 5, 6, 7] {
        given[index] = single(b, given[index])?;
    }
    let reals =
        [b.call("DequantizeLinear", &given[..3])?, b.call("DequantizeLinear", &given[3..6])?];
    let y = b.call(op.choice("operation", OPERATIONS)?, &reals)?;
    gives(b.call("QuantizeLinear", &[y, given[6], given[7]]))
}
