//! Random tensors. All are shaped from the uniform numbers of `plugbay.Random`.
//!
//! A node with a seed gives the same values in every run, on every device. That needs no state, so
//! it holds however many threads share a model. A node without one gets a new key for each call.

use std::f64::consts::TAU;
use std::hash::{BuildHasher, RandomState};
use std::time::Instant;

use smallvec::smallvec;

use super::sorting::sorting_order;
use super::statistics::positive;
use super::*;
use crate::ir::{dtype_from_onnx, dtype_to_onnx};

pub(super) fn ops() -> Vec<Definition> {
    let text = "shape and key [1], host-valued int64 → Y, of that shape, in float32 or float64. Element i is word i % 4 of \
                Philox4x64-10 with the counter (i / 4 + 1, 0, 0, 0) and the key (key, 0): its top 24 or 53 bits, as a \
                fraction below 1.";
    let arrange = Arrange::With(|site, output| {
        let key = site
            .optional(1)
            .map_or_else(|| Feed::Ints(smallvec![fresh_key()]), |_| Feed::reshape(&[1]));
        arrangement([Feed::Ints(output.into()), key], output)
    });
    let source = [host("shape"), host("key").optional()];
    let source = Definition::new("plugbay.Random", 1, source, infer, Action::Kernel(arrange, text));
    let seeded = |name, inputs: &[&str], rewrite| {
        Definition::composite(
            name,
            inputs.iter().map(|name| data(name)).collect::<Vec<_>>(),
            rewrite,
        )
        .with("seed", Presence::Optional, 0.0)
        .with("dtype", Presence::Optional, 0)
    };
    let shaped = |definition: Definition| {
        definition.with("shape", Presence::Required, Attribute::Ints(vec![]))
    };
    let uniform =
        |name, inputs| seeded(name, inputs, spread).attribute("low", 0.0).attribute("high", 1.0);
    let normal =
        |name, inputs| seeded(name, inputs, spread).attribute("mean", 0.0).attribute("scale", 1.0);
    let dropout_inputs = [
        data("data"),
        host("ratio").optional().attribute_before(12),
        host("training_mode").optional(),
    ];
    let ops = [
        source.attribute("dtype", 1),
        shaped(uniform("RandomUniform", &[])),
        uniform("RandomUniformLike", &["input"]),
        shaped(normal("RandomNormal", &[])),
        normal("RandomNormalLike", &["input"]),
        seeded("Bernoulli", &["input"], bernoulli),
        seeded("Multinomial", &["input"], multinomial)
            .attribute("sample_size", 1)
            .complete(|op| positive(op, "sample_size")),
        Definition::composite("Dropout", dropout_inputs, dropout)
            .untyped()
            .outputs(2)
            .with("seed", Presence::Optional, 0)
            .upgrade(10, |b, op, inputs| {
                // The mask had the input's type.
                let mut outputs = b.apply(op.clone(), inputs)?;
                if let [x, mask] = &mut outputs[..] {
                    *mask = b.call("CastLike", &[*mask, *x])?;
                }
                Ok(Some(outputs))
            }),
    ];
    ops.map(|definition| Definition { pure: false, ..definition }).into()
}

/// The process's id keeps a forked child from following its parent.
fn fresh_key() -> i64 {
    (RandomState::new().hash_one((std::process::id(), Instant::now())) >> 1) as i64
}

fn infer(site: &Site<'_>) -> Result<Types> {
    let dtype = dtype_from_onnx(site.op.int("dtype"))?;
    if !matches!(dtype, DType::F32 | DType::F64)
        || site.optional(1).is_some_and(|key| key.dtype != DType::I64)
    {
        return Err(Error::invalid(
            "the attribute dtype must be float32 or float64, and the key int64",
        ));
    }
    site.integer(1)?;
    match site.list(0)? {
        List::Known(sizes) => shape::byte_size(dtype, &sizes).and_then(|_| Type::one(dtype, sizes)),
        List::Unknown(rank) => Type::of_rank(dtype, rank),
        List::Absent => Type::of_rank(dtype, None),
    }
}

/// Numbers from 0 up to 1: of `float64` if `dtype` is, and otherwise of `float32`.
fn units(b: &mut Builder<'_>, op: &Op, sizes: Value, dtype: DType) -> Result<Value> {
    let key = op.get("seed").map(|seed| match *seed {
        Attribute::Float(seed) => b.ints([(seed as f32).to_bits().into()]),
        _ => b.ints([op.int("seed")]),
    });
    let inputs: Vec<_> = [sizes].into_iter().chain(key).collect();
    let dtype = dtype_to_onnx(if dtype == DType::F64 { dtype } else { DType::F32 });
    b.call_with("plugbay.Random", &inputs, &[("dtype", dtype.into())])
}

fn stated_dtype(op: &Op, default: DType) -> Result<DType> {
    op.get("dtype").map_or(Ok(default), |_| dtype_from_onnx(op.int("dtype")))
}

/// RandomUniform, RandomNormal, or the Like of either.
fn spread(b: &mut Builder<'_>, op: &Op, inputs: &[Option<Value>]) -> Result<Option<Values>> {
    let (sizes, default) = match optional(inputs, 0) {
        Some(like) => (formula!(b, Shape(like))?, b.dtype(like)?),
        None => (b.ints(op.ints("shape").unwrap_or_default()), DType::F32),
    };
    let dtype = stated_dtype(op, default)?;
    if !dtype.is_float() {
        return Err(Error::invalid(format!(
            "makes floating-point numbers, not {dtype}; set the attribute dtype"
        )));
    }
    let y = if op.definition.name.contains("Uniform") {
        let (low, high) = (op.float("low"), op.float("high"));
        formula!(b, Add(Mul({ units(b, op, sizes, dtype)? }, { high - low }), low))?
    } else {
        // Box and Muller's transform of two uniform tensors.
        let [zero, one, two] = [0, 1, 2].map(|at| b.ints([at]));
        let pair =
            b.along("Concat", &[two, sizes], 0).and_then(|sizes| units(b, op, sizes, dtype))?;
        let radius = formula!(b, Sqrt(Mul(Log(Sub(1.0, Slice(pair, zero, one))), { -2.0 })))?;
        let normal = formula!(b, Squeeze(Mul(radius, Cos(Mul(Slice(pair, one, two), TAU))), zero))?;
        formula!(b, Add(Mul(normal, { op.float("scale") }), { op.float("mean") }))?
    };
    gives(b.cast(y, dtype))
}

fn bernoulli(b: &mut Builder<'_>, op: &Op, inputs: &[Option<Value>]) -> Result<Option<Values>> {
    let (dtype, [chances]) = (b.takes(op, inputs, Takes::Floats)?, required(inputs));
    let sizes = formula!(b, Shape(chances))?;
    let hits = formula!(b, Less({ units(b, op, sizes, dtype)? }, { b.single(chances)? }))?;
    gives(b.cast(hits, stated_dtype(op, dtype)?))
}

/// Sorts the draws among the running totals of the chances. A draw's class is the number of totals
/// that come before it.
fn multinomial(b: &mut Builder<'_>, op: &Op, inputs: &[Option<Value>]) -> Result<Option<Values>> {
    let (dtype, result) = (b.takes(op, inputs, Takes::Floats)?, stated_dtype(op, DType::I32)?);
    if !matches!(result, DType::I32 | DType::I64) {
        return Err(Error::invalid(format!(
            "the attribute dtype must be int32 or int64, not {result}"
        )));
    }
    let scores = b.step(op, "check", inputs).reshape(|site| match site.input(0).shape {
        [_, 0] => Err(Error::invalid("there are no classes to choose from")),
        _ => site.expect_shape(0, &[UNKNOWN; 2]).and(site.unchanged()),
    })?;
    let (axis, end, classes) = (b.ints([1]), b.ints([i64::MAX]), b.extent(scores, 1)?);
    let totals = formula!(b, CumSum(Softmax({ b.single(scores)? }), axis))?;
    // The last total becomes exactly 1, which no draw reaches.
    let totals = formula!(b, Div(totals, ReduceMax(totals, axis)))?;
    let sizes = [b.extent(scores, 0)?, b.ints([op.int("sample_size")])];
    let draws = b.along("Concat", &sizes, 0).and_then(|sizes| units(b, op, sizes, dtype))?;
    let order = b.along("Concat", &[totals, draws], 1).and_then(|all| sorting_order(b, all))?;
    let is_total = formula!(b, Less(order, classes))?;
    let passed = formula!(b, CumSum({ b.cast(is_total, DType::I64)? }, axis))?;
    let unsorted = b.along("ScatterElements", &[passed, order, passed], 1)?;
    let chosen = formula!(b, Slice(unsorted, classes, end, axis))?;
    gives(b.cast(chosen, result))
}

fn dropout(b: &mut Builder<'_>, op: &Op, inputs: &[Option<Value>]) -> Result<Option<Values>> {
    let [x] = required(inputs);
    let is_zero = |value| {
        b.program
            .facts(value)
            .constant
            .as_ref()
            .is_some_and(|array| array.only_number() == Some(0.0))
    };
    if optional(inputs, 2).is_none_or(is_zero) || optional(inputs, 1).is_some_and(is_zero) {
        let mut outputs: Values = smallvec![x];
        if op.outputs > 1 {
            outputs.push(b.filled(x, DType::BOOL, 1.0)?);
        }
        return Ok(Some(outputs));
    }
    if b.program.operands(inputs).is_none() {
        return Ok(None);
    }
    let (dtype, x) = (b.takes(op, inputs, Takes::Floats)?, b.single(x)?);
    let ratio =
        b.step(op, "ratio", inputs).table(|_| Type::one(DType::F64, Dims::new()), dropped_share)?;
    let (ratio, sizes) = (b.cast(ratio, b.dtype(x)?)?, formula!(b, Shape(x))?);
    let kept = formula!(b, Not(Less({ units(b, op, sizes, dtype)? }, ratio)))?;
    let y = formula!(b, Div(Mul(x, CastLike(kept, x)), Sub(1.0, ratio)))?;
    Ok(Some([b.cast(y, dtype)?, kept][..op.outputs].into()))
}

/// The ratio, or 0 outside training.
fn dropped_share(site: &Site<'_>) -> Result<Option<Array>> {
    let values = |index| {
        site.optional(index).map_or(Some(Some(0.5)), |input| input.value.map(Array::only_number))
    };
    let (Some(ratio), Some(training)) = (values(1), values(2)) else { return Ok(None) };
    match (ratio, training) {
        (_, Some(0.0)) => Ok(Some(Array::scalar(0.0_f64))),
        (Some(ratio @ 0.0..1.0), Some(_)) => Ok(Some(Array::scalar(ratio))),
        (_, Some(_)) => Err(Error::invalid(format!(
            "ratio must be one number, at least 0 and below 1, but is {}",
            ratio.map_or_else(
                || Shown(site.input(1).shape).to_string(),
                |ratio| format!("{ratio:?}")
            )
        ))),
        _ => Err(Error::invalid("training_mode must be a single bool")),
    }
}
