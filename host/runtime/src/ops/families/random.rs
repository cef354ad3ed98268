//! Random tensors. All are shaped from the uniform numbers of `plugbay.Random`.
//!
//! A node with a seed counts its draws, and the seed and that count give each one's key. The count
//! is all the state there is, so threads need no lock, and devices agree. A node without a seed gets
//! a new key for each call.

use std::f64::consts::TAU;
use std::hash::{BuildHasher, RandomState};
use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::Instant;

use smallvec::smallvec;

use super::statistics::positive;
use super::*;
use crate::ir::{dtype_from_onnx, dtype_to_onnx};
use crate::ops::{Facts, Repeat, Sweep};

/// The step that turns a seed into the key of its next draw.
const NEXT_KEY: &str = "Random/key";
/// Odd, and far from every small multiple of itself, so no two draws of small seeds share a key.
const KEY_STEP: u64 = 0x9e37_79b9_7f4a_7c15;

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

/// Whether the op follows a sequence, if it is given a count of its [`draws`](Op::draws).
pub(crate) fn is_seeded(op: &Op) -> bool {
    let definition = &op.definition;
    !definition.pure
        && definition.custom.is_none()
        && (op.is(NEXT_KEY) || op.named_attributes().any(|(name, _)| name == "seed"))
}

/// The key of the next draw from `seed`, which the host works out each time that it is reached.
fn next_key(b: &mut Builder<'_>, op: &Op, seed: i64) -> Result<Value> {
    let advance = Action::Describe(|site| {
        Ok(site.integer(0)?.map(|seed| {
            let draw = site.op.draws.as_ref().map_or(0, |it| it.fetch_add(1, Ordering::Relaxed));
            Array::vector([seed.wrapping_add_unsigned(draw.wrapping_mul(KEY_STEP))])
        }))
    });
    let definition = Definition::new(NEXT_KEY, 0, [host("seed")], |site| site.unchanged(), advance);
    let step = Op::new::<&str>(Arc::new(Definition { pure: false, ..definition }), &[], 1)?;
    let seed = b.ints([seed]);
    let key = Facts { ty: Some(b.ty(seed)?.clone()), from_shapes: true, ..Facts::default() };
    Ok(b.emit(Op { draws: op.draws.clone(), ..step }, &[Some(seed)], [key])[0])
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
    let seed = op.get("seed").map(|seed| match *seed {
        Attribute::Float(seed) => (seed as f32).to_bits().into(),
        _ => op.int("seed"),
    });
    let key = seed.map(|seed| next_key(b, op, seed)).transpose()?;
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

/// A draw's class is the number of the chances' running totals that it reaches.
fn multinomial(b: &mut Builder<'_>, op: &Op, inputs: &[Option<Value>]) -> Result<Option<Values>> {
    let (dtype, result) = (b.takes(op, inputs, Takes::Floats)?, stated_dtype(op, DType::I32)?);
    if !matches!(result, DType::I32 | DType::I64) {
        return Err(Error::invalid(format!(
            "the attribute dtype must be int32 or int64, not {result}"
        )));
    }
    let scores = b.private_op(op, "check", inputs).reshape(|site| match site.input(0).shape {
        [_, 0] => Err(Error::invalid("there are no classes to choose from")),
        _ => site.expect_shape(0, &[UNKNOWN; 2]).and(site.unchanged()),
    })?;
    let axis = b.ints([1]);
    let totals = formula!(b, CumSum(Softmax({ b.single(scores)? }), axis))?;
    // The last total becomes exactly 1, which no draw reaches.
    let totals = formula!(b, Div(totals, ReduceMax(totals, axis)))?;
    let sizes = [b.extent(scores, 0)?, b.ints([op.int("sample_size")])];
    let draws = b.along("Concat", &sizes, 0).and_then(|sizes| units(b, op, sizes, dtype))?;
    let halves = b.private_op(op, "halves", &[Some(scores)]).table(
        |site| Type::one(DType::I64, &[halves(site).map_or(UNKNOWN, |all| all.len() as i64)][..]),
        |site| Ok(halves(site).map(Array::vector)),
    )?;
    // A binary search for every draw at once, which carries the last total known to be reached.
    let repeat = Repeat {
        carried: vec![b.filled(draws, DType::I64, -1.0)?],
        scanned: vec![(halves, Sweep::default())],
        captures: vec![totals, draws],
        ..Repeat::default()
    };
    let reached = b.repeat(repeat, |b, turn| {
        let (last, [totals, draws]) = (turn.carried[0], [0, 1].map(|at| turn.captured[at]));
        let probe = formula!(b, Add(last, { turn.slices[0] }))?;
        let total = b.along("GatherElements", &[totals, probe], 1)?;
        Ok((None, vec![formula!(b, Where(LessOrEqual(total, draws), probe, last))?]))
    })?;
    let chosen = formula!(b, Add({ reached[0] }, 1.0))?;
    gives(b.cast(chosen, result))
}

/// The strides of a binary search among the classes, if their count is known.
fn halves(site: &Site<'_>) -> Option<Vec<i64>> {
    let classes = Some(site.input(0).shape[1]).filter(|&classes| classes != UNKNOWN)?;
    let left = std::iter::successors(Some(classes), |left| Some(left - left / 2));
    Some(left.take_while(|&left| left > 1).map(|left| left / 2).collect())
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
    let ratio = b
        .private_op(op, "ratio", inputs)
        .table(|_| Type::one(DType::F64, Dims::new()), dropped_share)?;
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
