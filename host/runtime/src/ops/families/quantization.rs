//! Linear quantisation, between floats and integers. The forms have a scale for the whole tensor or
//! for each index of an axis, as libraries do. Blocks are arithmetic.

use smallvec::smallvec;

use super::convolution::per_channel;
use super::*;
use crate::ir::{dtype_from_onnx, dtype_to_onnx};
use crate::ops::is_half;

const QUANTIZED: &[DType] = &[DType::U8, DType::I8, DType::U16, DType::I16];
const REAL: &[DType] = &[DType::F32, DType::F16, DType::BF16];

pub(super) fn ops() -> Vec<Definition> {
    let there = "X [outer, n, inner], a float of at most 32 bits; scale [n], fixed as float32; optional zero point [n], \
                 of Y's dtype → Y, of X's shape and an 8-bit or 16-bit integer: X / scale in float32, rounded to even, \
                 plus the zero point, and saturated. With one scale for all of X, n is 1. NaN may give any value.";
    let back = "X [outer, n, inner], an 8-bit or 16-bit integer or int32; scale [n], fixed as float32; optional zero \
                point [n], of X's dtype → Y, of X's shape and a float of at most 32 bits: (X − zero point) × scale in \
                float32. With one scale for all of X, n is 1.";
    let define = |name, side: &str, infer, text| {
        let zero_point = data(&format!("{side}_zero_point")).optional();
        let inputs = [data("x"), fixed(&format!("{side}_scale")), zero_point];
        Definition::new(name, 13, inputs, infer, Action::Kernel(Arrange::With(arrange), text))
            .numerics(|_| Numerics::Opaque)
            .attribute("axis", 1)
            .attribute("block_size", 0)
            .attribute("output_dtype", 0)
    };
    vec![
        (define("QuantizeLinear", "y", infer_quantized, there).attribute("saturate", 1))
            .attribute("precision", 0)
            .lower(quantize_to_form)
            .decompose(quantize),
        (define("DequantizeLinear", "x", infer_real, back).lower(dequantize_to_form))
            .decompose(dequantize),
        Definition::composite("DynamicQuantizeLinear", [data("x")], quantize_dynamically)
            .outputs(3),
    ]
}

pub(super) fn check_dtype(name: &str, dtype: DType, allowed: &[DType]) -> Result<()> {
    if allowed.contains(&dtype) {
        return Ok(());
    }
    let allowed: Vec<_> = allowed.iter().map(DType::to_string).collect();
    Err(Error::invalid(format!("{name} must be {}, but is {dtype}", allowed.join(" or "))))
}

/// `x - zero_point`, in a wider type.
pub(super) fn centred(
    b: &mut Builder<'_>,
    x: Value,
    zero_point: Option<Value>,
    wide: DType,
) -> Result<Value> {
    let x = b.cast(x, wide)?;
    let Some(zero_point) = zero_point else { return Ok(x) };
    let zero_point = b.cast(zero_point, wide)?;
    b.call("Sub", &[x, zero_point])
}

/// Rounds `float32` steps to even, adds the zero point, and clamps the sum to `dtype`.
pub(super) fn saturate(
    b: &mut Builder<'_>,
    steps: Value,
    zero_point: Option<Value>,
    dtype: DType,
) -> Result<Value> {
    check_dtype("the quantised type", dtype, QUANTIZED)?;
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
pub(super) fn single(b: &mut Builder<'_>, value: Value) -> Result<Value> {
    let scalar = b.ints([]);
    b.call("Reshape", &[value, scalar])
        .map_err(|error| error.context("a per-tensor scale or zero point"))
}

/// The axis along which a scale or zero point of the shape `own` varies, if it suits x's `sizes`.
fn spread_axis(op: &Op, own: &[i64], sizes: &[i64]) -> Result<usize> {
    let block = op.int("block_size");
    let axis = shape::axis(op.int("axis"), sizes.len())?;
    let mut wanted = if block > 0 { Dims::from(sizes) } else { smallvec![sizes[axis]] };
    if block > 0 && sizes[axis] != UNKNOWN {
        wanted[axis] = sizes[axis].unsigned_abs().div_ceil(block as u64) as i64;
    }
    let mut pairs = own.iter().zip(&wanted);
    if block < 0 || own.len() != wanted.len() || pairs.any(|(&a, &b)| shape::unify(a, b).is_none())
    {
        return Err(Error::invalid(format!(
            "for x {} with axis = {axis} and block_size = {block}, the scale and zero point must be \
             scalars or {}, not {}",
            Shown(sizes),
            Shown(&wanted),
            Shown(own)
        )));
    }
    Ok(axis)
}

/// X as the forms have it.
fn channels(site: &Site<'_>) -> Result<[i64; 3]> {
    let (x, mut sizes) = (site.input(0).shape, None);
    for list in site.inputs[1..].iter().flatten() {
        match list.shape {
            [] | [1] => {}
            [UNKNOWN] => sizes = Some([UNKNOWN; 3]),
            own => sizes = Some(spread_axis(site.op, own, x).map(|at| around(x, at..at + 1))?),
        }
    }
    Ok(sizes.unwrap_or([1, 1, shape::product(x)]))
}

fn arrange(site: &Site<'_>, _: &[i64]) -> Result<Arrangement> {
    let sizes = channels(site)?;
    let lists = site.inputs[1..].iter().map(|_| Feed::broadcast(sizes[1..2].into(), &sizes[1..2]));
    arrangement([Feed::reshape(&sizes)].into_iter().chain(lists), &sizes)
}

/// A scale or zero point for the whole of `x`, for each index of an axis, or for each block along
/// it, shaped to broadcast against `x`.
fn spread(b: &mut Builder<'_>, op: &Op, value: Value, x: Value) -> Result<Value> {
    let (own, sizes, block) =
        (b.ty(value)?.shape.clone(), b.ty(x)?.shape.clone(), op.int("block_size"));
    // Where there is no such axis, a length that is not known yet can only be 1.
    let is_lone = own[..] == [UNKNOWN] && shape::axis(op.int("axis"), sizes.len()).is_err();
    if is_lone || matches!(own[..], [] | [1]) {
        return single(b, value);
    }
    let axis = spread_axis(op, &own, &sizes)?;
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

fn quantized_dtype(site: &Site<'_>) -> Result<DType> {
    let stated = named_dtype(site.op, "output_dtype")?;
    let dtype = site.optional(2).map(|zero_point| zero_point.dtype).or(stated).unwrap_or(DType::U8);
    check_dtype("y_zero_point", dtype, &[stated.unwrap_or(dtype)])?;
    check_dtype("the quantised type", dtype, QUANTIZED).map(|()| dtype)
}

fn infer_quantized(site: &Site<'_>) -> Result<Types> {
    channels(site)?;
    Type::one(quantized_dtype(site)?, site.input(0).shape)
}

/// The steps of one op are kept in `float32`, so a 16-bit scale is widened unless `precision` is stated.
fn quantize_to_form(
    b: &mut Builder<'_>,
    op: &Op,
    inputs: &[Option<Value>],
) -> Result<Option<Values>> {
    let [x, scale] = required(inputs);
    let is_covered = op.int("block_size") == 0
        && REAL.contains(&b.dtype(x)?)
        && REAL.contains(&b.dtype(scale)?)
        && named_dtype(op, "precision")?.is_none_or(|precision| precision == DType::F32);
    match is_covered {
        false => quantize(b, op, inputs),
        true if is_half(b.dtype(scale)?) => with_single_scales(b, op.clone(), inputs, &[1]),
        true => Ok(None),
    }
}

/// Adds the op with these inputs cast to `float32`.
pub(super) fn with_single_scales(
    b: &mut Builder<'_>,
    op: Op,
    inputs: &[Option<Value>],
    scales: &[usize],
) -> Result<Option<Values>> {
    let mut inputs = inputs.to_vec();
    for &index in scales {
        inputs[index] = inputs[index].map(|scale| b.cast(scale, DType::F32)).transpose()?;
    }
    b.apply(op, &inputs).map(Some)
}

fn quantize(b: &mut Builder<'_>, op: &Op, inputs: &[Option<Value>]) -> Result<Option<Values>> {
    let ([x, scale], dtype) = (required(inputs), b.inspect(op, inputs, quantized_dtype)?);
    let zero_point = optional(inputs, 2).map(|value| spread(b, op, value, x)).transpose()?;
    let precision = named_dtype(op, "precision")?.unwrap_or(b.dtype(scale)?);
    let precision = if precision.is_float() { precision } else { DType::F64 };
    let scale = spread(b, op, scale, x)?;
    let pair = [b.cast(x, precision)?, b.cast(scale, precision)?];
    let steps = b.call("Div", &pair)?;
    let steps = b.cast(steps, DType::F32)?;
    gives(saturate(b, steps, zero_point, dtype))
}

fn real_dtype(site: &Site<'_>) -> Result<DType> {
    let dtype = site.input(0).dtype;
    check_dtype("x", dtype, &[QUANTIZED, &[DType::I32]].concat())?;
    site.optional(2).map_or(Ok(()), |given| check_dtype("x_zero_point", given.dtype, &[dtype]))?;
    let result = named_dtype(site.op, "output_dtype")?.unwrap_or(site.input(1).dtype);
    check_dtype("the result", result, REAL).map(|()| result)
}

fn infer_real(site: &Site<'_>) -> Result<Types> {
    let dtype = real_dtype(site)?;
    channels(site).and_then(|_| Type::one(dtype, site.input(0).shape))
}

fn dequantize_to_form(
    b: &mut Builder<'_>,
    op: &Op,
    inputs: &[Option<Value>],
) -> Result<Option<Values>> {
    if op.int("block_size") != 0 {
        return dequantize(b, op, inputs);
    }
    if b.dtype(required::<2>(inputs)[1])? == DType::F32 {
        return Ok(None);
    }
    let mut stated = op.clone();
    stated.set("output_dtype", dtype_to_onnx(b.inspect(op, inputs, real_dtype)?));
    with_single_scales(b, stated, inputs, &[1])
}

fn dequantize(b: &mut Builder<'_>, op: &Op, inputs: &[Option<Value>]) -> Result<Option<Values>> {
    let ([x, scale], result) = (required(inputs), b.inspect(op, inputs, real_dtype)?);
    let zero_point = optional(inputs, 2).map(|value| spread(b, op, value, x)).transpose()?;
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
    let zero_point = formula!(b, QuantizeLinear(below, scale))?;
    Ok(Some(smallvec![formula!(b, QuantizeLinear(x, scale, zero_point))?, scale, zero_point]))
}
