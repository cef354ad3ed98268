//! Linear quantisation. Only the integer product has a form: the rest is arithmetic around it.

use smallvec::smallvec;

use super::convolution::{convolving, multiply_windows, per_channel};
use super::matmul::Product;
use super::windows::{completed, filtering};
use super::*;
use crate::ir::dtype_from_onnx;
use crate::ops::Operand;

const BYTES: &[DType] = &[DType::U8, DType::I8];

pub(super) fn ops() -> Vec<Definition> {
    let text = "A, B, as for MatMul, each uint8 or int8; optional zero points of their dtypes, [batch.., M, 1] and \
                [batch.., 1, N] → (A − a_zero_point)·(B − b_zero_point), fixed as int32. Only the sum may wrap.";
    let optional = |name| data(name).optional();
    let blocked = |definition: Definition| {
        definition.attribute("axis", 1).attribute("block_size", 0).attribute("output_dtype", 0)
    };
    let convolves = |definition| filtering(definition).attribute("group", 1);
    let linear = |names: [&str; 2]| {
        let parts = |name| ["", "_scale", "_zero_point"].map(|part| data(&format!("{name}{part}")));
        [&parts(names[0])[..], &parts(names[1]), &parts("y")[1..]].concat()
    };
    vec![
        blocked(Definition::composite(
            "QuantizeLinear",
            [data("x"), data("y_scale"), optional("y_zero_point")],
            quantize,
        ))
        .attribute("saturate", 1)
        .attribute("precision", 0),
        blocked(Definition::composite(
            "DequantizeLinear",
            [data("x"), data("x_scale"), optional("x_zero_point")],
            dequantize,
        )),
        Definition::composite("DynamicQuantizeLinear", [data("x")], quantize_dynamically)
            .outputs(3),
        Definition::new(
            "MatMulInteger",
            10,
            [data("A"), data("B"), optional("a_zero_point"), optional("b_zero_point")],
            infer_product,
            Action::Kernel(Arrange::With(arrange_product), text),
        )
        .fixed_output()
        .lower(|b, op, inputs| {
            let Some(given) = super::optional(inputs, 2) else { return Ok(None) };
            let mut inputs = inputs.to_vec();
            inputs[2] = Some(per_row(b, given)?);
            (inputs[2] != Some(given)).then(|| b.apply(op.clone(), &inputs)).transpose()
        })
        .decompose(|b, _, inputs| {
            let [left, right] = required(inputs);
            let left = centred(b, left, super::optional(inputs, 2), DType::I32)?;
            let right = centred(b, right, super::optional(inputs, 3), DType::I32)?;
            gives(b.call("MatMul", &[left, right]))
        }),
        convolves(Definition::composite(
            "ConvInteger",
            [data("x"), data("w"), optional("x_zero_point"), optional("w_zero_point")],
            integer_convolution,
        )),
        Definition::composite("QLinearMatMul", linear(["a", "b"]), linear_product),
        convolves(Definition::composite(
            "QLinearConv",
            [linear(["x", "w"]), vec![optional("B")]].concat(),
            linear_convolution,
        )),
    ]
}

fn check_dtype(name: &str, dtype: DType, allowed: &[DType]) -> Result<()> {
    if allowed.contains(&dtype) {
        return Ok(());
    }
    let allowed: Vec<_> = allowed.iter().map(DType::to_string).collect();
    Err(Error::invalid(format!("{name} must be {}, but is {dtype}", allowed.join(" or "))))
}

/// `x - zero_point`, in a wider type.
fn centred(b: &mut Builder<'_>, x: Value, zero_point: Option<Value>, wide: DType) -> Result<Value> {
    let x = b.cast(x, wide)?;
    let Some(zero_point) = zero_point else { return Ok(x) };
    let zero_point = b.cast(zero_point, wide)?;
    b.call("Sub", &[x, zero_point])
}

/// Rounds `float32` steps to even, adds the zero point, and clamps the sum to `dtype`.
fn saturate(
    b: &mut Builder<'_>,
    steps: Value,
    zero_point: Option<Value>,
    dtype: DType,
) -> Result<Value> {
    check_dtype("the quantised type", dtype, &[DType::U8, DType::I8, DType::U16, DType::I16])?;
    let mut y = b.call("Round", &[steps])?;
    if let Some(zero_point) = zero_point {
        let zero_point = b.cast(zero_point, DType::F32)?;
        y = b.call("Add", &[y, zero_point])?;
    }
    let count = f64::from(1 << (8 * dtype.size()));
    let least = if matches!(dtype, DType::I8 | DType::I16) { -count / 2.0 } else { 0.0 };
    let y = b.with_number("Max", y, least)?;
    let y = b.with_number("Min", y, least + count - 1.0)?;
    b.cast(y, dtype)
}

/// A scale or zero point that has one element, as a scalar.
fn single(b: &mut Builder<'_>, value: Value) -> Result<Value> {
    let scalar = b.ints([]);
    b.call("Reshape", &[value, scalar])
        .map_err(|error| error.context("a per-tensor scale or zero point"))
}

/// A scale or zero point of a product's left side, where a vector has one value for each row.
fn per_row(b: &mut Builder<'_>, value: Value) -> Result<Value> {
    if !matches!(b.ty(value)?.shape[..], [size] if size != 1) {
        return Ok(value);
    }
    let last = b.ints([1]);
    b.call("Unsqueeze", &[value, last])
}

/// A scale or zero point for the whole of `x`, for each index of an axis, or for each block along
/// it, shaped to broadcast against `x`.
fn spread(b: &mut Builder<'_>, op: &Op, value: Value, x: Value) -> Result<Value> {
    let (own, sizes, block) =
        (b.ty(value)?.shape.clone(), b.ty(x)?.shape.clone(), op.int("block_size"));
    if matches!(own[..], [] | [1]) {
        return single(b, value);
    }
    let axis = shape::axis(op.int("axis"), sizes.len())?;
    let mut wanted = if block > 0 { sizes.clone() } else { smallvec![sizes[axis]] };
    if block > 0 && sizes[axis] != UNKNOWN {
        wanted[axis] = sizes[axis].unsigned_abs().div_ceil(block as u64) as i64;
    }
    let mut pairs = own.iter().zip(&wanted);
    if block < 0 || own.len() != wanted.len() || pairs.any(|(&a, &b)| shape::unify(a, b).is_none())
    {
        return Err(Error::invalid(format!(
            "for x {} with axis = {axis} and block_size = {block}, the scale and zero point must be \
             scalars or {}, not {}",
            Shown(&sizes),
            Shown(&wanted),
            Shown(&own)
        )));
    }
    if block == 0 {
        return per_channel(b, value, sizes.len() - axis + 1);
    }
    let axis = axis as i64;
    let size = b.call_with("Shape", &[x], &[("start", axis.into()), ("end", (axis + 1).into())])?;
    let [zero, one, block] = [0, 1, block].map(|number| b.constant(Array::scalar(number)));
    let positions = b.call("Range", &[zero, size, one])?;
    let blocks = b.call("Div", &[positions, block])?;
    b.call_with("Gather", &[value, blocks], &[("axis", axis.into())])
}

/// The dtype that an attribute names, if it is not 0.
fn named_dtype(op: &Op, attribute: &str) -> Result<Option<DType>> {
    Some(op.int(attribute)).filter(|&code| code != 0).map(dtype_from_onnx).transpose()
}

fn quantize(b: &mut Builder<'_>, op: &Op, inputs: &[Option<Value>]) -> Result<Option<Values>> {
    let ([x, scale], stated) = (required(inputs), named_dtype(op, "output_dtype")?);
    let zero_point = optional(inputs, 2).map(|value| spread(b, op, value, x)).transpose()?;
    let dtype = zero_point.map(|value| b.dtype(value)).transpose()?.or(stated).unwrap_or(DType::U8);
    check_dtype("y_zero_point", dtype, &[stated.unwrap_or(dtype)])?;
    let precision = named_dtype(op, "precision")?.unwrap_or(b.dtype(scale)?);
    let precision = if precision.is_float() { precision } else { DType::F64 };
    let scale = spread(b, op, scale, x)?;
    let pair = [b.cast(x, precision)?, b.cast(scale, precision)?];
    let steps = b.call("Div", &pair)?;
    let steps = b.cast(steps, DType::F32)?;
    gives(saturate(b, steps, zero_point, dtype))
}

fn dequantize(b: &mut Builder<'_>, op: &Op, inputs: &[Option<Value>]) -> Result<Option<Values>> {
    let [x, scale] = required(inputs);
    let dtype = b.dtype(x)?;
    check_dtype("x", dtype, &[DType::U8, DType::I8, DType::U16, DType::I16, DType::I32])?;
    let zero_point = optional(inputs, 2).map(|value| spread(b, op, value, x)).transpose()?;
    zero_point.map_or(Ok(()), |value| check_dtype("x_zero_point", b.dtype(value)?, &[dtype]))?;
    let result = named_dtype(op, "output_dtype")?.unwrap_or(b.dtype(scale)?);
    check_dtype("the result", result, &[DType::F32, DType::F16, DType::BF16])?;
    let scale = spread(b, op, scale, x)?;
    let factors = [centred(b, x, zero_point, DType::F32)?, b.cast(scale, DType::F32)?];
    let y = b.call("Mul", &factors)?;
    gives(b.cast(y, result))
}

fn quantize_dynamically(
    b: &mut Builder<'_>,
    _: &Op,
    inputs: &[Option<Value>],
) -> Result<Option<Values>> {
    let [x] = required(inputs);
    check_dtype("x", b.dtype(x)?, &[DType::F32])?;
    // The range always holds zero.
    let mut bound = |reduction, choice| {
        let extreme = b.call_with(reduction, &[x], &[("keepdims", 0.into())])?;
        b.with_number(choice, extreme, 0.0)
    };
    let (least, most) = (bound("ReduceMin", "Min")?, bound("ReduceMax", "Max")?);
    let range = b.call("Sub", &[most, least])?;
    let choices =
        [b.call("Equal", &[most, least])?, b.number(x, 1.0)?, b.with_number("Div", range, 255.0)?];
    let scale = b.call("Where", &choices)?;
    let below = b.call("Neg", &[least])?;
    let below = b.call("Div", &[below, scale])?;
    let zero_point = saturate(b, below, None, DType::U8)?;
    let steps = b.call("Div", &[x, scale])?;
    Ok(Some(smallvec![saturate(b, steps, Some(zero_point), DType::U8)?, scale, zero_point]))
}

/// The shapes that a product's zero points are broadcast to.
fn zero_point_shapes(site: &Site<'_>, product: &Product) -> [Dims; 2] {
    let (m, n) = (product.m.unwrap_or(1), product.n.unwrap_or(1));
    let has_batch = site.input(1).shape.len() > 2;
    [product.with([m, 1]), if has_batch { product.with([1, n]) } else { smallvec![1, n] }]
}

fn infer_product(site: &Site<'_>) -> Result<Types> {
    let (product, names) = (Product::of(site)?, &site.op.definition.inputs);
    for (side, wanted) in zero_point_shapes(site, &product).iter().enumerate() {
        check_dtype(&names[side].name, site.input(side).dtype, BYTES)?;
        let Some(Operand { dtype, shape: own, .. }) = site.optional(side + 2) else { continue };
        let name = &names[side + 2].name;
        check_dtype(name, dtype, &[site.input(side).dtype])?;
        let mut sizes = own.iter().rev().zip(wanted.iter().rev());
        if own.len() > wanted.len() || sizes.any(|(&a, &b)| a != 1 && shape::unify(a, b).is_none())
        {
            let (own, wanted) = (Shown(own), Shown(wanted));
            return Err(Error::invalid(format!("{name} {own} does not broadcast to {wanted}")));
        }
    }
    Type::one(DType::I32, product.shape())
}

fn arrange_product(site: &Site<'_>, output: &[i64]) -> Result<Arrangement> {
    let mut arranged = matmul::arrange(site, output)?;
    let [rows, columns] = zero_point_shapes(site, &Product::of(site)?);
    let mut folded = arranged.output.clone();
    folded[arranged.output.len() - 1] = 1;
    arranged
        .inputs
        .extend([Feed::broadcast(rows, &folded), Feed::broadcast(columns.clone(), &columns)]);
    Ok(arranged)
}

/// The padding is x's zero point, which stands for 0.
fn integer_convolution(
    b: &mut Builder<'_>,
    op: &Op,
    inputs: &[Option<Value>],
) -> Result<Option<Values>> {
    let [x, w] = required(inputs);
    let op = completed(op, &b.ty(x)?.shape)?;
    convolution::output_shape(&op, &b.ty(x)?.shape, &b.ty(w)?.shape)?;
    let x_zero = optional(inputs, 2).map(|value| single(b, value)).transpose()?;
    let mut w_zero = optional(inputs, 3);
    if let Some(value) = &mut w_zero {
        let filters = b.call_with("Shape", &[w], &[("end", 1.into())])?;
        let parts = [b.call("Expand", &[*value, filters])?, b.ints([op.int("group"), -1, 1])];
        *value = b.call("Reshape", &parts)?;
    }
    let fill = x_zero.map_or_else(|| b.number(x, 0.0), Ok)?;
    gives(multiply_windows(b, &op, [x, w], fill, |b, [filters, windows]| {
        let product = Op::new::<&str>(crate::ops::builtin("MatMulInteger"), &[], 1)?;
        Ok(b.apply(product, &[Some(filters), Some(windows), w_zero, x_zero])?[0])
    }))
}

/// Quantises `int32` sums, given the scales of their two factors and of the result.
fn requantize(
    b: &mut Builder<'_>,
    sums: Value,
    scales: [Value; 3],
    zero_point: Value,
) -> Result<Value> {
    let [left, right, result] = scales.map(|scale| b.cast(scale, DType::F32));
    let unit = b.call("Mul", &[left?, right?])?;
    let factors = [b.cast(sums, DType::F32)?, b.call("Div", &[unit, result?])?];
    let steps = b.call("Mul", &factors)?;
    saturate(b, steps, Some(zero_point), b.dtype(zero_point)?)
}

fn linear_product(b: &mut Builder<'_>, _: &Op, inputs: &[Option<Value>]) -> Result<Option<Values>> {
    let [left, left_scale, left_zero, right, right_scale, right_zero, scale, zero] =
        required(inputs);
    let sums = b.call("MatMulInteger", &[left, right, left_zero, right_zero])?;
    let (scales, zero) =
        ([per_row(b, left_scale)?, right_scale, per_row(b, scale)?], per_row(b, zero)?);
    gives(requantize(b, sums, scales, zero))
}

fn linear_convolution(
    b: &mut Builder<'_>,
    op: &Op,
    inputs: &[Option<Value>],
) -> Result<Option<Values>> {
    let [x, x_scale, x_zero, w, w_scale, w_zero, scale, zero] = required(inputs);
    let rank = b.ty(x)?.shape.len();
    let mut sums = b.call_with("ConvInteger", &[x, w, x_zero, w_zero], &convolving(op))?;
    if let Some(bias) = optional(inputs, 8) {
        let bias = per_channel(b, bias, rank)?;
        sums = b.call("Add", &[sums, bias])?;
    }
    let scales = [single(b, x_scale)?, per_channel(b, w_scale, rank)?, single(b, scale)?];
    let zero = single(b, zero)?;
    gives(requantize(b, sums, scales, zero))
}
